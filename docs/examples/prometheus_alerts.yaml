# Prometheus alert rules. The metric names are those that OpenTelemetry's exporters generate by default.
groups:
  - name: fsm_tooluse
    rules:
      - alert: WriteInDoubt
        expr: max by (job) (fsm_tooluse_executions_oldest_age_seconds{fsm_tooluse_status="in_doubt"}) > 900
        annotations: {summary: "Run: fsm-tooluse executions list --status in_doubt"}
      - alert: ApprovalOverdue
        expr: max by (job) (fsm_tooluse_executions_oldest_age_seconds{fsm_tooluse_status="held"}) > 3600
        annotations: {summary: "Run: fsm-tooluse approvals list"}
      - alert: RedriveStalled
        expr: max by (job) (fsm_tooluse_executions{fsm_tooluse_status="due"}) > 0
        for: 15m
      - alert: BreakerOpen
        expr: max by (job, fsm_tooluse_upstream) (fsm_tooluse_breaker_state) > 0
        for: 5m
      - alert: CallsFailing
        expr: |
          sum by (job, fsm_tooluse_upstream) (rate(fsm_tooluse_calls_total{fsm_tooluse_state="FAILURE"}[5m]))
            / sum by (job, fsm_tooluse_upstream) (rate(fsm_tooluse_calls_total[5m])) > 0.05
        for: 10m
      - alert: ExecutionMetricsAbsent
        expr: absent(fsm_tooluse_executions)
        for: 5m
        annotations: {summary: "The store is unavailable, or no process exports metrics"}
