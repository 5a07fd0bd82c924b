"""Converts events to spans and metrics, by the GenAI semantic conventions."""

import json
import threading
from collections import OrderedDict
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

from opentelemetry import context, metrics, trace

from fsm_tooluse._runtime.engine import Engine
from fsm_tooluse.otel._gauges import SCOPE, get_state_gauges

_MODEL_PREFIX = "model:"
_PROVIDERS_BY_HOST = {"api.openai.com": "openai", "api.anthropic.com": "anthropic"}
# Bounds memory: the span of a held call, or one that moves to another process, never ends.
_MAX_OPEN_SPANS = 50_000
_DURATION_BUCKETS = [0.01 * 2**power for power in range(14)]
_CALL_FIELDS = ("effect", "upstream", "parent_id", "replay_of", "fallback_for", "stop_reason")
_TRANSITION_FIELDS = ("source", "dest", "attempt", "reason", "delay")


@dataclass
class _OpenSpan:
    span: trace.Span
    start_time: float
    labels: dict[str, Any]
    # The context to restore when the current attempt ends.
    parent_context: context.Context | None = None


class OpenTelemetry:
    """An observer for `Runtime(observers=[...])`.

    A call's span is a child of the caller's span, and the parent of the tool's own spans. It stays
    current between transitions, so with `Runtime.advance`, step one call at a time in each thread
    or task. A call that continues in another process gets its span where it ends. A model request's
    span has `gen_ai.request.model`, `gen_ai.provider.name`, `server.address` and
    `fsm_tooluse.call_id`.

    In metrics, unknown tools are counted as `_OTHER`, and a process counts as `due` only its own
    tools' executions. While the store is unavailable, the execution gauges are absent and the
    breaker gauge is per process.

    Args:
        tracer_provider, meter_provider: Default to the global providers.
        content: Whether spans include the arguments and result, redacted as in the journal.
    """

    def __init__(
        self,
        *,
        tracer_provider: trace.TracerProvider | None = None,
        meter_provider: metrics.MeterProvider | None = None,
        content: bool = False,
    ) -> None:
        self._content = content
        self._tracer = trace.get_tracer(SCOPE, tracer_provider=tracer_provider)
        self._open_spans: OrderedDict[str, _OpenSpan] = OrderedDict()
        self._lock = threading.Lock()

        meter = metrics.get_meter(SCOPE, meter_provider=meter_provider)
        self._calls = meter.create_counter("fsm_tooluse.calls", "{call}", "Completed calls")
        self._attempts = meter.create_counter("fsm_tooluse.attempts", "{attempt}", "Attempts made")
        self._durations = {
            operation: meter.create_histogram(
                name, "s", description, explicit_bucket_boundaries_advisory=_DURATION_BUCKETS
            )
            for operation, name, description in (
                ("execute_tool", "gen_ai.execute_tool.duration", "Tool execution duration"),
                ("chat", "gen_ai.client.operation.duration", "GenAI operation duration"),
            )
        }
        is_global = meter_provider is metrics.get_meter_provider()
        self._gauges = get_state_gauges(None if is_global else meter_provider)

    def _attach_engine(self, engine: Engine) -> None:
        """Each runtime that has this observer calls this once."""
        self._gauges.add_engine(engine)

    def __call__(self, event: dict[str, Any]) -> None:
        if event["event"] == "breaker_transition":
            self._gauges.set_breaker_state(event["upstream"], event["dest"])
            return
        current = self._open_spans.get(event["call_id"]) or self._start_span(event)
        span = current.span
        self._record_transition(span, event)

        # Observers run in the call's thread or task, immediately before and after each attempt.
        # `context.detach` is not used, because a stepped call may change tasks in between.
        if event["dest"] == "CALLING":
            self._attempts.add(1, current.labels)
            current.parent_context = context.get_current()
            context.attach(trace.set_span_in_context(span))
        elif current.parent_context is not None and trace.get_current_span() is span:
            context.attach(current.parent_context)
        if event["dest"] in ("SUCCESS", "FAILURE"):
            self._end_span(current, event)

    def _start_span(self, event: dict[str, Any]) -> _OpenSpan:
        labels = _build_labels(event["tool"], self._get_upstream(event))
        is_chat = labels["gen_ai.operation.name"] == "chat"
        id_attribute = "fsm_tooluse.call_id" if is_chat else "gen_ai.tool.call.id"
        span = self._tracer.start_span(
            f"{labels['gen_ai.operation.name']} {event['tool'].removeprefix(_MODEL_PREFIX)}",
            kind=trace.SpanKind.CLIENT if is_chat else trace.SpanKind.INTERNAL,
            attributes=labels | {id_attribute: event["call_id"]},
            start_time=_get_timestamp_ns(event),
        )
        current = _OpenSpan(span, event["ts"], labels)
        with self._lock:
            self._open_spans[event["call_id"]] = current
            if len(self._open_spans) > _MAX_OPEN_SPANS:
                self._open_spans.popitem(last=False)[1].span.end()
        return current

    def _get_upstream(self, event: dict[str, Any]) -> str:
        # A call that began in another process has no start event here to name its upstream.
        for engine in self._gauges.list_engines() if event["seq"] else ():
            tool = engine.tools.get(event["tool"])
            if tool and isinstance(tool.upstream, str):
                return tool.upstream
        return str(event.get("upstream", event["tool"]))

    def _record_transition(self, span: trace.Span, event: dict[str, Any]) -> None:
        if not span.is_recording():
            return
        attributes = _get_attributes(event, _TRANSITION_FIELDS)
        if error := event.get("error"):
            attributes |= {"error.type": error["code"], "fsm_tooluse.error.layer": error["layer"]}
        span.add_event(f"fsm_tooluse.{event['trigger']}", attributes, _get_timestamp_ns(event))
        span.set_attributes(_get_attributes(event, _CALL_FIELDS))
        if event["tool"].startswith(_MODEL_PREFIX):
            _record_model_result(span, event.get("result"))
            return
        for field in ("arguments", "result") if self._content else ():
            if field in event:
                text = json.dumps(event[field], ensure_ascii=False)
                span.set_attribute(f"gen_ai.tool.call.{field}", text)

    def _end_span(self, current: _OpenSpan, event: dict[str, Any]) -> None:
        with self._lock:
            self._open_spans.pop(event["call_id"], None)
        span = current.span
        labels = current.labels
        if error := event.get("error"):
            # Unknown tool names come from a model, and would make metric cardinality unbounded.
            if error["code"] == "unknown_tool" and not event["attempt"]:
                labels = _build_labels("_OTHER", "_OTHER")
            labels = labels | {"error.type": error["code"]}
            span.set_attribute("error.type", error["code"])
            # The error message may quote an argument.
            span.set_status(trace.StatusCode.ERROR, error["message" if self._content else "code"])
        span.set_attribute("fsm_tooluse.attempts", event["attempt"])
        span.end(_get_timestamp_ns(event))
        duration = self._durations[labels["gen_ai.operation.name"]]
        duration.record(max(event["ts"] - current.start_time, 0), labels)
        self._calls.add(1, {**labels, "fsm_tooluse.state": event["dest"]})


def _build_labels(tool: str, upstream: str) -> dict[str, Any]:
    labels = {"fsm_tooluse.upstream": upstream}
    if not tool.startswith(_MODEL_PREFIX):
        return labels | {
            "gen_ai.operation.name": "execute_tool",
            "gen_ai.tool.name": tool,
            "gen_ai.tool.type": "function",
        }
    labels["gen_ai.operation.name"] = "chat"
    labels["gen_ai.request.model"] = tool.removeprefix(_MODEL_PREFIX)
    if upstream.startswith(f"{tool}@"):
        host = urlsplit(f"//{upstream.rpartition('@')[2]}").hostname or ""
        labels["server.address"] = host
        labels["gen_ai.provider.name"] = _PROVIDERS_BY_HOST.get(host, host)
    return labels


def _record_model_result(span: trace.Span, result: object) -> None:
    if not isinstance(result, dict):
        return
    for name in "input_tokens", "output_tokens":
        if isinstance(result.get(name), int):
            span.set_attribute(f"gen_ai.usage.{name}", result[name])
    if finish_reason := result.get("ending"):
        span.set_attribute("gen_ai.response.finish_reasons", [finish_reason])


def _get_attributes(event: dict[str, Any], names: tuple[str, ...]) -> dict[str, Any]:
    return {f"fsm_tooluse.{name}": event[name] for name in names if name in event}


def _get_timestamp_ns(event: dict[str, Any]) -> int:
    return int(event["ts"] * 1e9)
