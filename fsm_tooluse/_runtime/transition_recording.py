"""Publishes a lifecycle's new transitions to the journal, the observers and the application log."""

from logging import ERROR, INFO

from msgspec import UNSET

from fsm_tooluse._journal.application_log import is_log_level_enabled
from fsm_tooluse._journal.events import build_tool_events
from fsm_tooluse._journal.recorder import Recorder
from fsm_tooluse._runtime.execution_coordinator import ExecutionCoordinator
from fsm_tooluse._runtime.lifecycle import Lifecycle


class TransitionRecorder:
    def __init__(self, recorder: Recorder, executions: ExecutionCoordinator) -> None:
        self._recorder = recorder
        self._executions = executions

    def record_transitions(self, lifecycle: Lifecycle) -> bool:
        """Publish the transitions that are not yet recorded. Return False if the journal failed."""
        call = lifecycle.call
        recorder = self._recorder
        is_routine = call.error is None and lifecycle.wait_reason is None
        is_logged = is_log_level_enabled(INFO if is_routine else ERROR)
        if not (is_logged or recorder.journal or recorder.observers):
            lifecycle.is_unobserved = is_routine
            return True
        lifecycle.is_unobserved = False
        count = lifecycle.take_unrecorded_count()
        if not count:
            return True
        needs_payloads = recorder.journal is not None or bool(recorder.observers)
        if call.effect not in ("read", None) or lifecycle.execution_lease:
            call.execution_reference = self._executions.get_reference(lifecycle)
        returned = lifecycle.returned_value if lifecycle.tool.contract else UNSET
        events = build_tool_events(
            call,
            call.history[-count:],
            lifecycle.are_arguments_replayable,
            needs_payloads,
            returned,
        )
        return recorder.publish(events, is_logged, call)
