"""Detects a failed write with no idempotency key that its caller has since made again."""

from fsm_tooluse._log_reader.recorded_call import RecordedCall
from fsm_tooluse._runtime.replay_outcomes import Skip
from fsm_tooluse._serialization.snapshot import compute_fingerprint


class RepeatedWrites:
    """Indexes the writes that may have executed, by tool, scope and arguments.

    An identical write that executed once, after the failure, is probably the caller's retry. If
    identical writes executed several times, as for a counter, each call is a separate operation.
    """

    def __init__(self) -> None:
        # The start time and id of the only such write, or None if there were several.
        self._only_writes: dict[str, tuple[float, str] | None] = {}

    def add_call(self, call: RecordedCall) -> None:
        if call.replay_of or not call.attempts or not call.maybe_executed:
            return
        if fingerprint := _compute_write_fingerprint(call):
            write = call.started, call.id
            if self._only_writes.setdefault(fingerprint, write) != write:
                self._only_writes[fingerprint] = None

    def find_skip(self, call: RecordedCall, key_ttl: float) -> Skip | None:
        """Return the reason not to replay `call`, if a later call has probably done its work.

        After `key_ttl` seconds even a call with the same key would be a new operation.
        """
        write = self._only_writes.get(_compute_write_fingerprint(call))
        if write is None:
            return None
        start_time, call_id = write
        if call_id == call.id or not 0 <= start_time - call.ended < key_ttl:
            return None
        detail = f"{call_id} came after it with the same arguments, and may have executed"
        return Skip("superseded", detail, forceable=True)


def _compute_write_fingerprint(call: RecordedCall) -> str:
    """Return "" for a call that its effect, its key or its parent already relates to others."""
    is_related = call.idempotency_key or call.parent_id or call.fallback_for
    if call.effect != "write" or is_related or call.arguments is None:
        return ""
    return compute_fingerprint([call.tool, call.instance_digest, call.scope, call.arguments])
