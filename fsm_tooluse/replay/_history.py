"""The failed calls of a log, each with the related calls that decide whether it may run again."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cached_property

from fsm_tooluse._log_reader.call_filter import CallFilter
from fsm_tooluse._log_reader.reader import read_calls, require_single_call
from fsm_tooluse._log_reader.recorded_call import RecordedCall
from fsm_tooluse._log_reader.sources import LogSource, ProgressCallback
from fsm_tooluse._serialization.encryption import Cipher
from fsm_tooluse._serialization.snapshot import compute_fingerprint
from fsm_tooluse.replay._repeated_writes import RepeatedWrites

# A first call and its replays, oldest first. The log may lack any of them, even the first.
type Lineage = list[RecordedCall]
# (tool, fingerprint of the scope, idempotency key)
type KeyIdentity = tuple[str, str, str]


def get_root_id(call: RecordedCall) -> str:
    return call.replay_of or call.id


def get_template(lineage: Lineage) -> RecordedCall:
    """Return the call to copy: the first whose arguments are in the log."""
    return next((call for call in lineage if call.arguments is not None), lineage[0])


def get_key_identity(call: RecordedCall) -> KeyIdentity | None:
    """Return None unless `call` is deduplicated by a key that was not generated for it."""
    key = call.idempotency_key
    if not key or key == get_root_id(call) or call.effect == "read":
        return None
    if call.step and call.effect == "idempotent":
        return None  # Its flow derives the key, and has one record for the step.
    return call.tool, compute_fingerprint(call.scope) if call.scope else "", key


def is_tool_call(call: RecordedCall) -> bool:
    """False for a model request and for a cached result, neither of which can be replayed."""
    return not call.tool.startswith("model:") and not call.is_cached_result


class History:
    """Reads logs, and retains only the calls that a replay depends on.

    Attributes:
        last_successes: For each caller's key, the end time and id of its last successful call.
    """

    def __init__(
        self,
        logs: LogSource | Iterable[LogSource],
        call_filter: CallFilter,
        progress: ProgressCallback | None,
        cipher: Cipher | None,
    ) -> None:
        self.call_filter = call_filter
        self.last_successes: dict[KeyIdentity, tuple[float, str]] = {}
        self.repeated_writes = RepeatedWrites()
        self._parent_ids: set[str] = set()
        self.log = read_calls(
            logs, self._is_relevant, detail="summary", progress=progress, encryption_key=cipher
        )
        if self.log.undecrypted and all(call.defect for call in self.log.calls):
            raise ValueError(f"cannot replay the log: {self.log.key_problem}")
        self.calls = {call.id: call for call in self.log.calls}
        self.lineages: dict[str, Lineage] = {}
        self._fallbacks: dict[str, list[RecordedCall]] = defaultdict(list)
        self._children: dict[str, list[RecordedCall]] = defaultdict(list)
        self._siblings: dict[tuple[str, str], Siblings] = defaultdict(Siblings)
        for call in self.log.calls:
            lineage = self.lineages.setdefault(get_root_id(call), [])
            # The first call leads whatever time a replay's line claims, since it is the template.
            lineage.insert(len(lineage) if call.replay_of else 0, call)
            if call.fallback_for:
                self._fallbacks[call.fallback_for].append(call)
            elif call.parent_id:
                self._children[call.parent_id].append(call)
                if not call.replay_of:
                    self.get_siblings(call).calls.append(call)

    def select_lineages(self, *, require_unique_ids: bool) -> dict[str, Lineage]:
        """Return the lineages that the filter matches, by root id.

        Args:
            require_unique_ids: Whether an id prefix that matches several lineages is an error.
        """
        call_filter = self.call_filter
        for prefix in call_filter.calls:
            matches = (call for call in self.log.calls if call.id.startswith(prefix))
            root_ids = list(dict.fromkeys(map(get_root_id, matches)))
            if require_unique_ids or not root_ids:
                require_single_call(root_ids, prefix)

        def is_selected(call: RecordedCall) -> bool:
            return (call.state != "SUCCESS" or bool(call_filter.calls)) and call_filter.matches(
                call
            )

        return {
            root_id: lineage
            for root_id, lineage in self.lineages.items()
            if is_tool_call(lineage[0]) and any(map(is_selected, lineage))
        }

    def find_store_ids(self) -> set[str | None]:
        """Return the stores that the application's own calls name, up to the filter's `until`."""
        until = self.call_filter.until
        return {
            call.execution.store_id
            for call in self.log.calls
            if call.execution and not call.replay_of and (until is None or call.started <= until)
        }

    def get_fallbacks(self, call: RecordedCall) -> list[RecordedCall]:
        """Return the fallback calls made for `call`, recursively."""
        return list(_iter_descendants(call, self._fallbacks))

    def iter_nested_calls(self, call: RecordedCall) -> Iterator[RecordedCall]:
        """Yield the calls nested in `call`, at any depth. Reads may be missing."""
        return _iter_descendants(call, self._children)

    def get_siblings(self, call: RecordedCall) -> Siblings:
        """Return the calls of the same tool in the same run, or under the same parent lineage."""
        parent = self.calls.get(call.parent_id or "")
        return self._siblings[get_root_id(parent) if parent else call.parent_id or "", call.tool]

    def _is_relevant(self, call: RecordedCall) -> bool:
        self.repeated_writes.add_call(call)
        if call.state == "SUCCESS" and (identity := get_key_identity(call)):
            success = call.ended, call.id
            self.last_successes[identity] = max(success, self.last_successes.get(identity, success))
        is_relevant = (
            call.state != "SUCCESS"
            or call.replay_of is not None
            or call.fallback_for is not None
            or call.id in self._parent_ids
            or call.parent_id in self._parent_ids
            # Rotated files may come in any order, and overlooking a write could repeat it.
            or (call.parent_id is not None and call.effect != "read")
            or call.id.startswith(tuple(self.call_filter.calls))
        )
        if is_relevant and call.parent_id:
            self._parent_ids.add(call.parent_id)
        return is_relevant


class Siblings:
    """Calls of one tool under one parent, oldest first. One may be a repeat of another."""

    def __init__(self) -> None:
        self.calls: list[RecordedCall] = []

    def get_last_duplicate(self, call: RecordedCall) -> RecordedCall:
        """Among calls with equal arguments, return the last that may have run, or else the last."""
        return self._last_duplicates.get(compute_fingerprint(call.arguments), call)

    @cached_property
    def last_without_arguments(self) -> RecordedCall | None:
        return next((call for call in reversed(self.calls) if call.arguments is None), None)

    @cached_property
    def _last_duplicates(self) -> dict[str, RecordedCall]:
        # Masked arguments that look equal may have differed.
        complete = [call for call in self.calls if call.arguments is not None and not call.gaps]
        complete.sort(key=lambda call: (call.state == "SUCCESS", call.maybe_executed))
        return {compute_fingerprint(call.arguments): call for call in complete}


def _iter_descendants(
    call: RecordedCall, children_by_id: dict[str, list[RecordedCall]]
) -> Iterator[RecordedCall]:
    queue = [call]
    seen_ids = {call.id}
    for current in queue:
        for child in children_by_id.get(current.id, ()):
            if child.id not in seen_ids:
                seen_ids.add(child.id)
                queue.append(child)
                yield child
