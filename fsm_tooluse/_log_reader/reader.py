"""Reconstructs calls from logs, in one streaming pass.

A call is filtered when its final event is read. A discarded call leaves an eight-byte id hash, so
that a duplicate of its first events is not mistaken for an unfinished call. Conditions that depend
on other calls are applied after the last file.
"""

import sys
from array import array
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from operator import attrgetter

import msgspec

from fsm_tooluse._journal.encrypted_event import decrypt_event
from fsm_tooluse._journal.events import BreakerEvent, Defect, ToolEvent
from fsm_tooluse._log_reader.call_filter import MATCH_ALL, CallFilter
from fsm_tooluse._log_reader.call_status import StatusResolver
from fsm_tooluse._log_reader.call_table import CallTable, CompressedCallTable
from fsm_tooluse._log_reader.event_validation import LogEvent
from fsm_tooluse._log_reader.file_decoder import FileDecoder
from fsm_tooluse._log_reader.recorded_call import DetailLevel, RecordedCall
from fsm_tooluse._log_reader.sources import (
    STDIN,
    LogFiles,
    LogSource,
    ProgressCallback,
)
from fsm_tooluse._serialization.encryption import (
    MISSING_KEY_MESSAGE,
    Cipher,
    DecryptionError,
    EncryptionKey,
    UnknownKeyError,
    load_cipher,
)
lazy from fsm_tooluse._executions.log import ExecutionLog

_MAX_PROBLEMS = 3
_UNENCRYPTED = Defect("unproven", "its record is not encrypted, so it cannot be authenticated")
_NO_EVENTS_HINT = (
    "Set Runtime(journal='calls.jsonl'), or write the 'fsm_tooluse' logger as UTF-8 text with its "
    "complete message or all structlog fields: at level ERROR for failures, or INFO for every call."
)


@dataclass
class Log:
    """The result of reading logs.

    Attributes:
        calls: The calls that match the filter, ordered by start time.
        breaker_events: Every breaker transition in time order, regardless of the filter.
        events: The number of events read, including duplicates.
        unreadable: The number of fsm_tooluse lines that could not be decoded.
        problems: The location and cause of the first few of them, and of each file's first.
        undecrypted: The number of events that are encrypted with a key that is not configured.
        key_problem: Which key the first of those needs.
        has_application_log: Whether any source is not a journal.
    """

    calls: list[RecordedCall] = field(default_factory=list)
    breaker_events: list[BreakerEvent] = field(default_factory=list)
    events: int = 0
    unreadable: int = 0
    problems: list[str] = field(default_factory=list)
    undecrypted: int = 0
    key_problem: str | None = None
    has_application_log: bool = False


def read_calls(
    sources: LogSource | Iterable[LogSource],
    filter: CallFilter | Callable[[RecordedCall], bool] = MATCH_ALL,
    *,
    detail: DetailLevel = "events",
    progress: ProgressCallback | None = None,
    encryption_key: EncryptionKey | Cipher | None = None,
) -> Log:
    """Read calls from journals and application logs.

    In a JSON entry, any key may hold the event if `name`, `logger` or `logger_name` is
    "fsm_tooluse". A CSV delimiter is a comma, semicolon, tab or "|". An event nested over 16 levels
    is unreadable. A failure with no checksum is not replayed if a log shipper re-encoded numbers
    that a double may round.

    Args:
        sources: Files (optionally compressed), directories, or "-" for standard input.
        filter: Selects calls. Memory use depends on those calls, not on the size of the logs.
        detail: What each call's `events` contain. "payloads" adds the journal's responses and
            results; "summary" keeps no events, and uses a third of the memory.
        progress: Called periodically with the bytes read, and the total if it is known.
        encryption_key: Decrypts events, as in `Runtime`. Without the key, calls have no arguments.

    Raises:
        OSError: A source cannot be opened.
        ValueError: The sources are not empty, but contain no readable event.
    """
    reader = LogReader(filter, detail, encryption_key)
    reader.read_sources(sources, progress)
    return reader.collect_calls()


def get_single_call(log: Log, prefix: str) -> RecordedCall:
    """Return the call whose id starts with `prefix`. Raise ValueError unless there is just one."""
    found = [call for call in log.calls if call.id.startswith(prefix)]
    require_single_call([call.id for call in found], prefix)
    return found[0]


def require_single_call(ids: list[str], prefix: str) -> None:
    """Raise ValueError unless `ids`, the matches for `prefix`, has exactly one element."""
    if not ids:
        raise ValueError(f"no call's id begins with {prefix!r}")
    if len(ids) > 1:
        examples = ", ".join(ids[:3]) + ", ..." * (len(ids) > 3)
        raise ValueError(
            f"{len(ids):,} ids begin with {prefix!r} ({examples}); use a longer prefix"
        )


class LogReader:
    """Call `read_sources`, and then either `iter_calls` or `collect_calls`, once.

    Args:
        executions: Supplies the current status of each call that did not succeed.
        compress: Whether to hold the calls compressed, for a consumer of `iter_calls`.
    """

    def __init__(
        self,
        call_filter: CallFilter | Callable[[RecordedCall], bool] = MATCH_ALL,
        detail: DetailLevel = "events",
        encryption_key: EncryptionKey | Cipher | None = None,
        *,
        executions: ExecutionLog | None = None,
        compress: bool = False,
    ) -> None:
        self._cipher = (
            encryption_key if isinstance(encryption_key, Cipher) else load_cipher(encryption_key)
        )
        self._filter = call_filter if isinstance(call_filter, CallFilter) else MATCH_ALL
        prefilter = self._filter.create_prefilter()
        self._matches = prefilter.matches if isinstance(call_filter, CallFilter) else call_filter
        self._is_prefilter_exact = prefilter == self._filter
        self._detail = detail
        self._resolver = StatusResolver(executions, tracks_runs=bool(self._filter.runs))
        self._reported_files: set[str] = set()
        self.log = Log()
        self._pending_events: dict[str, list[ToolEvent]] = {}
        self._selected_calls = CompressedCallTable() if compress else CallTable()
        self._discarded_id_hashes = array("q")
        self._last_discarded_id = ""
        self._breaker_events: dict[tuple[object, ...], BreakerEvent] = {}

    @property
    def candidate_count(self) -> int:
        """An upper bound on the number of calls that `iter_calls` will yield."""
        return len(self._selected_calls)

    def read_sources(
        self, sources: LogSource | Iterable[LogSource], progress: ProgressCallback | None = None
    ) -> None:
        files = LogFiles(sources, progress)
        has_content = False
        for file in files.files:
            decoder = FileDecoder(file, partial(self._record_problem, file))
            self._add_events(decoder.decode_events(files.read_chunks(file)))
            has_content |= decoder.has_content
            self.log.has_application_log |= not decoder.is_journal
        self._finalize_pending_calls()
        log = self.log
        log.breaker_events = sorted(self._breaker_events.values(), key=attrgetter("ts"))
        if not log.events and (has_content or log.unreadable or not files.files):
            names = ", ".join(map(_format_source_name, files.names)) or "an empty list of logs"
            cause = _NO_EVENTS_HINT
            if log.problems:
                cause = f"Unreadable lines: {log.unreadable:,}. {'; '.join(log.problems)}"
            raise ValueError(f"no events of fsm_tooluse in {names}. {cause}")

    def iter_calls(self) -> Iterator[RecordedCall]:
        """Yield the calls that match the filter, in order of start time."""
        calls = filter(self._resolve_and_match, self._selected_calls.drain_calls())
        limit = self._filter.limit
        return calls if limit is None else iter(deque(calls, limit))

    def collect_calls(self) -> Log:
        self.log.calls = list(self.iter_calls())
        return self.log

    def _resolve_and_match(self, call: RecordedCall) -> bool:
        self._resolver.resolve_call(call)
        return self._is_prefilter_exact or self._filter.matches(call)

    def _finalize_pending_calls(self) -> None:
        if self._pending_events:
            ended = set(map(hash, self._pending_events)).intersection(self._discarded_id_hashes)
            for call_id in list(self._pending_events):
                if hash(call_id) not in ended or self._selected_calls.get_call(call_id):
                    self._finalize_call(call_id)

    def _add_events(self, new_events: Iterable[LogEvent]) -> None:
        for event in new_events:
            self.log.events += 1
            if isinstance(event, BreakerEvent):
                self._breaker_events[msgspec.structs.astuple(event)] = event
                continue
            if self._cipher or event.encrypted is not None:
                event = self._authenticate_event(event)
            call_id = event.call_id
            events = self._pending_events.setdefault(call_id, [])
            events.append(event)
            # A success event lacks the fields to filter on, so it waits for the start event.
            if event.trigger == "fail" or (event.trigger == "succeed" and not events[0].seq):
                self._finalize_call(call_id)
            elif call_id == self._last_discarded_id:
                del self._pending_events[call_id]  # A duplicate line, as two log handlers produce.

    def _authenticate_event(self, event: ToolEvent) -> ToolEvent:
        """Return the decrypted event, or else `event` with a defect."""
        if event.encrypted is None:
            if event.defect is None or event.defect.reason == "unproven":
                event.defect = _UNENCRYPTED
            return event
        try:
            if self._cipher is None:
                raise UnknownKeyError(MISSING_KEY_MESSAGE)
            return decrypt_event(event.encrypted, self._cipher)
        except DecryptionError as error:
            if isinstance(error, UnknownKeyError):
                self.log.undecrypted += 1
                self.log.key_problem = self.log.key_problem or str(error)
            event.arguments = msgspec.UNSET
            event.defect = Defect("incomplete", f"its record cannot be read: {error}")
            return event

    def _finalize_call(self, call_id: str) -> None:
        events = self._pending_events.pop(call_id)
        known_call = self._selected_calls.get_call(call_id)
        call = known_call or RecordedCall(call_id, sys.intern(events[0].tool), events[0].ts)
        call.merge_events(events, self._detail)
        is_selected = known_call is not None or self._matches(call)
        if call.replay_of or call.parent_id:
            self._resolver.add_call(call, is_selected=is_selected)
        if not is_selected:
            self._last_discarded_id = call_id
            self._discarded_id_hashes.append(hash(call_id))
            return
        self._last_discarded_id = ""
        self._selected_calls.put_call(call)
        limit = self._filter.limit
        if limit is not None and self._is_prefilter_exact:
            self._discard_oldest_calls(limit)

    def _discard_oldest_calls(self, limit: int) -> None:
        if (excess := len(self._selected_calls) - limit) <= limit + 1000:
            return
        calls = self._selected_calls.drain_calls()
        self._selected_calls = type(self._selected_calls)()
        for index, call in enumerate(calls):
            if index < excess:
                self._discarded_id_hashes.append(hash(call.id))
            else:
                self._selected_calls.put_call(call)

    def _record_problem(self, file: str, line: int, error: Exception) -> None:
        self.log.unreadable += 1
        if len(self.log.problems) < _MAX_PROBLEMS or file not in self._reported_files:
            self._reported_files.add(file)
            self.log.problems.append(f"{_format_source_name(file)}, line {line}: {error}")


def _format_source_name(file: str) -> str:
    return "standard input" if file == STDIN else file
