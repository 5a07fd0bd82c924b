"""Decodes the events of one file, which holds lines of text, a JSON export or a CSV export."""

import itertools
import re
from collections.abc import Callable, Iterator

import msgspec

from fsm_tooluse._journal.events import ToolEvent
from fsm_tooluse._log_reader.container_logs import (
    CONTAINER_PREFIXES,
    DOCKER_FRAGMENT_BYTES,
    ContainerLogDecoder,
    remove_fragment_timestamps,
)
from fsm_tooluse._log_reader.csv_export import find_csv_header, parse_csv_rows
from fsm_tooluse._log_reader.event_validation import (
    EventDecodeError,
    LogEvent,
    ValidatedToolEvent,
    build_routine_event,
)
from fsm_tooluse._log_reader.extraction import TRUNCATED_MESSAGE, extract_events, remove_colors
from fsm_tooluse._log_reader.json_export import JSONExportParser, is_json_export
from fsm_tooluse._log_reader.logfmt import parse_pairs
from fsm_tooluse._log_reader.sources import MAX_LINE_BYTES, UnreadableFileError, split_lines

_JOURNAL_PREFIX = b'{"event":"tool_transition"'
# A truncated line may lack the event name, which structlog's JSON renderer puts last. The last
# two alternatives are "_transition" as journalctl's byte array, and a message that it omitted.
_EVENT_MARKER = re.compile(
    r"(?:tool|breaker)_transition|call_id\W+[0-9a-f]{24}\W+seq\b"
    r'|95,\s*116,\s*114,\s*97,\s*110,\s*115,\s*105,\s*116|"MESSAGE" ?: ?null'
)

_decode_event = msgspec.json.Decoder(ValidatedToolEvent).decode


class FileDecoder:
    """Decodes one file.

    Args:
        on_error: Receives the line number and the error for each undecodable event.

    Attributes:
        has_content: Whether the file has anything but white space or an empty JSON array.
        is_journal: Whether it begins as a journal does, and so has no line of another program.
    """

    def __init__(self, file: str, on_error: Callable[[int, Exception], object]) -> None:
        self.has_content = True
        self.is_journal = False
        self._file = file
        self._on_error = on_error
        self._line_number = 1

    def decode_events(self, chunks: Iterator[bytes]) -> Iterator[LogEvent]:
        try:
            head = next(chunks)
            chunks = itertools.chain([head], chunks)
            self.has_content = bool(head.strip(b"[] \t\r\n"))
            self.is_journal = head.startswith(_JOURNAL_PREFIX) or not self.has_content
            if is_json_export(head):
                yield from self._decode_json_export(chunks)
            elif header := find_csv_header(self._file, head):
                for self._line_number, cells in parse_csv_rows(chunks, header):
                    if any(map(_EVENT_MARKER.search, cells.values())):
                        yield from self._decode_entry(cells)
            else:
                yield from self._decode_lines(chunks)
        except UnreadableFileError as error:
            self._on_error(self._line_number, error)

    def _decode_json_export(self, chunks: Iterator[bytes]) -> Iterator[LogEvent]:
        parser = JSONExportParser(chunks)
        try:
            for entry, source_text in parser.parse_entries():
                if _EVENT_MARKER.search(source_text):
                    self._line_number = parser.line_number
                    yield from self._decode_entry([entry])
        finally:
            self._line_number = parser.line_number

    def _decode_lines(self, chunks: Iterator[bytes]) -> Iterator[LogEvent]:
        container_decoder = ContainerLogDecoder()
        line_count = 0
        for lines in split_lines(chunks):
            for line_number, line in enumerate(lines, line_count + 1):
                if len(line) > DOCKER_FRAGMENT_BYTES and not line.startswith(b"{"):
                    line = remove_fragment_timestamps(line)
                if line.startswith(CONTAINER_PREFIXES):
                    line = container_decoder.unwrap_line(line)
                if event := _decode_common_format(line):
                    yield event
                elif _may_contain_event(line):
                    self._line_number = line_number
                    yield from self._decode_line(line)
            line_count += len(lines)
            self._line_number = line_count + 1
        self._line_number = line_count
        for line in container_decoder.get_incomplete_lines():
            yield from self._decode_line(line)

    def _decode_line(self, line: bytes) -> Iterator[LogEvent]:
        # Invalid UTF-8 is harmless in a prefix, and fails validation inside an event.
        text = line.decode(errors="surrogateescape")
        text = text.removeprefix("MESSAGE=")  # `journalctl -o export` writes a field a line.
        if not (_EVENT_MARKER.search(text) or _is_truncated_prefix(line)):
            return
        if len(line) < MAX_LINE_BYTES:
            yield from self._decode_entry(text)
        else:
            cause = f"the line is longer than {MAX_LINE_BYTES >> 20} MiB"
            self._on_error(self._line_number, EventDecodeError(cause))

    def _decode_entry(self, entry: object) -> Iterator[LogEvent]:
        is_empty = True
        for extracted in extract_events(entry):
            is_empty = False
            if isinstance(extracted, EventDecodeError):
                self._on_error(self._line_number, extracted)
            else:
                yield extracted
        if is_empty:
            self._on_error(self._line_number, EventDecodeError(TRUNCATED_MESSAGE))


def _may_contain_event(line: bytes) -> bool:
    """A cheap test that spares most lines of other programs the search for `_EVENT_MARKER`."""
    return (
        line.find(b"_transition") >= 0
        or line.find(b"call_id") >= 0
        or line.find(b'"MESSAGE"') >= 0
        or _is_truncated_prefix(line)
    )


def _is_truncated_prefix(line: bytes) -> bool:
    return len(fragment := line.strip()) > 1 and _JOURNAL_PREFIX.startswith(fragment)


def _decode_common_format(line: bytes) -> ToolEvent | None:
    """The fast path: decode a journal line, or an event that cannot start a replay."""
    try:
        if line.startswith(_JOURNAL_PREFIX):
            event = _decode_event(line)
            if event.trigger != "fail":
                return event
            is_logged = event.arguments is msgspec.UNSET or line.find(b'"record') >= 0
            return None if is_logged else event
        if line.find(b"call_id") < 0:
            return None
        if (start := line.find(b'{"')) < 0:
            return build_routine_event(parse_pairs(remove_colors(line.decode())))
        # structlog may rename the "event" key, so a default is prepended; a later one overrides it.
        event = _decode_event(b"%b,%b" % (_JOURNAL_PREFIX, line[start + 1 :]))
    except ValueError, TypeError, RecursionError:
        return None
    if event.trigger == "fail" or event.response:
        return None
    return event if event.arguments is event.result is event.returned is msgspec.UNSET else None
