"""A single-pass scanner for the tool calls in a model's text.

JSON values are consumed whole, so a marker or think tag inside a string is plain text. An
ambiguous call is reported as an `UnreadableCall` and is not executed.
"""

import re
from collections.abc import Iterable
from typing import Any

from fsm_tooluse._runtime.runtime import Runtime
from fsm_tooluse._tools.argument_text import MAX_ARGUMENT_TEXT_LENGTH, describe_parse_error
from fsm_tooluse._tools.repair import RepairError, RepairParser
from fsm_tooluse.llm._parsing import dialects, envelopes
from fsm_tooluse.llm._parsing.call_positions import find_call_position, mask_code_samples
from fsm_tooluse.llm._parsing.parsed_text import ParsedItem, ParsedText, UnreadableCall
from fsm_tooluse.llm._schemas.names import ToolNameResolver
from fsm_tooluse.llm._schemas.specs import ToolCollection

_MAX_CALLS = 1000

_TRAILING_CONTENT = "more follows its last brace"
_UNSUPPORTED_FORM = f"the call is not in a form that can be read: {envelopes.FORMAT_HINT}"


def parse_tool_calls(
    text: str, tools: ToolCollection | Iterable[str] | ToolNameResolver | None = None
) -> ParsedText:
    """Split `text` into calls, unreadable calls and prose.

    Calls between `[TOOL_CALL]` or `<tool_call>` markers are always parsed. Unmarked JSON is a call
    only if it names one of `tools`. A call to one of `tools` in any other markup is an unreadable
    call. Reasoning blocks are ignored.

    A call has its name under `name` or `tool`, and its arguments under `arguments`, `parameters`,
    `args` or `input`. Any other field, such as `dry_run`, makes it unreadable and is never dropped.
    The closing marker is optional after complete JSON. Calls inside a JSON string or a
    `[TOOL_RESULT]` block are ignored. `tools` is a runtime, tools or names.
    """
    if len(text) > MAX_ARGUMENT_TEXT_LENGTH:
        message = f"the reply is longer than {MAX_ARGUMENT_TEXT_LENGTH >> 20} MiB"
        return ParsedText([UnreadableCall(message)], "")
    tools = tools.tools if isinstance(tools, Runtime) else tools
    names = tools if isinstance(tools, ToolNameResolver) else ToolNameResolver(tools or ())
    parsed = _Scanner(text, names).scan()
    if names and (position := find_call_position(mask_code_samples(parsed.text), names)):
        start, name = position
        problem = UnreadableCall(_UNSUPPORTED_FORM, name=name, raw=parsed.text[start:])
        return ParsedText([*parsed.items, problem], parsed.text[:start].strip())
    return parsed


class _Scanner:
    """Each `_scan_<group>` method handles one group of `TOKEN` and returns the next position."""

    def __init__(self, text: str, names: ToolNameResolver) -> None:
        self._text = text
        self._names = names
        self._items: list[ParsedItem] = []
        self._hidden: list[tuple[int, int]] = []  # The spans that are not prose, in order.
        self._fence: re.Match[str] | None = None
        self._seen_reasoning = False
        self._may_have_result_closer = True

    def scan(self) -> ParsedText:
        text = self._text
        position = 0
        while token := dialects.TOKEN.search(text, position):
            position = getattr(self, f"_scan_{token.lastgroup}")(token)
            if len(self._items) > _MAX_CALLS:
                return ParsedText([UnreadableCall(f"the reply holds over {_MAX_CALLS} calls")], "")
        edges = [0, *(edge for span in self._hidden for edge in span), len(text)]
        prose = (text[start:end] for start, end in zip(edges[::2], edges[1::2], strict=True))
        return ParsedText(self._items, "".join(prose).strip())

    def _hide_span(self, start: int, end: int) -> int:
        if self._hidden and not self._text[self._hidden[-1][1] : start].strip():
            start = self._hidden.pop()[0]
        self._hidden.append((start, end))
        return end

    def _scan_fence(self, fence: re.Match[str]) -> int:
        opening = self._fence
        self._fence = None if opening else fence
        if opening and self._hidden and self._hidden[-1][0] >= opening.end():
            start, end = self._hidden[-1]
            if not (self._text[opening.end() : start] + self._text[end : fence.start()]).strip():
                self._hidden[-1] = opening.start(), fence.end()
        return fence.end()

    def _scan_stray(self, closer: re.Match[str]) -> int:
        return self._hide_span(*closer.span())

    def _scan_result(self, opener: re.Match[str]) -> int:
        """Skip a tool result that the model quoted or fabricated."""
        text = self._text
        position = opener.end()
        if self._may_have_result_closer and (closer := dialects.END_RESULT.search(text, position)):
            return closer.end()
        self._may_have_result_closer = False
        if not text.startswith(("\n", "\r", "{"), position):
            return position
        if self._items and self._may_end_reasoning(rest := text[position:]):
            message = "a tool result in the reply is never closed"
            self._add_problem(UnreadableCall(message, raw=rest))
        return len(text)

    def _scan_think(self, opener: re.Match[str]) -> int:
        self._seen_reasoning = True
        for token in dialects.IN_REASONING.finditer(self._text, opener.end()):
            if token["end"]:
                return self._hide_span(opener.start(), token.end())
        message = "the reply was cut off inside its reasoning"
        self._items.append(UnreadableCall(message, truncated=True))
        return self._hide_span(opener.start(), len(self._text))

    def _scan_end_think(self, closer: re.Match[str]) -> int:
        """Treat all preceding text as reasoning: some chat templates insert the opening tag."""
        self._items = []
        self._hidden = []
        self._fence = None
        self._seen_reasoning = True
        return self._hide_span(0, closer.end())

    def _scan_marked(self, opener: re.Match[str]) -> int:
        text = self._text
        start, position = opener.span()
        if not dialects.CALL_START.match(text, position) and (
            text[position : position + 2] in ("` ", "`.", "`,") or not self._is_closed(position)
        ):
            return position  # The marker is only mentioned.
        before = _match_optional(dialects.BEFORE_VALUE, text, position)
        if before["inner"]:
            return self._hide_span(start, before.end())
        position = before.end()
        while len(self._items) <= _MAX_CALLS:
            parser = RepairParser(text, position, dialects.CALL_TERMINATOR)
            try:
                value = parser.value()
                after = self._scan_after_value(parser)
            except RepairError as error:
                end = self._find_end(error, position, parser, marked=True)
                self._add_malformed(error, position, end)
                return self._hide_span(start, end)
            self._add_calls(envelopes.extract_envelopes(value), parser, position)
            position = after.end() if after["close"] or after["another"] else parser.position
            if not after["another"]:
                break
        return self._hide_span(start, position)

    def _scan_after_value(self, parser: RepairParser) -> re.Match[str]:
        self._reject_trailing_member(parser)
        after = _match_optional(dialects.AFTER_VALUE, self._text, parser.position)
        ends_here = after["close"] or after["another"]
        if not ends_here and (after["comma"] or self._is_closed(after.end())):
            raise RepairError(_TRAILING_CONTENT, parser.position)
        if after["extra"]:
            parser.position = after.end("extra")
            parser.repairs["extra_closers"] = None
        return after

    def _reject_trailing_member(self, parser: RepairParser) -> None:
        """Reject a call whose premature closing brace would drop an argument like `dry_run`."""
        if dialects.TRAILING_MEMBER.match(self._text, parser.position):
            raise RepairError(_TRAILING_CONTENT, parser.position)

    def _is_closed(self, position: int) -> bool:
        following = dialects.NEXT_MARKER.search(self._text, position)
        return bool(following and following["close"])

    def _scan_bare(self, head: re.Match[str]) -> int:
        text = self._text
        start = head.start()
        is_code = self._fence and self._fence[0].lstrip("`").lower() not in dialects.CALL_FENCES
        parser = RepairParser(text, start, dialects.CALL_TERMINATOR)
        try:
            candidates = envelopes.extract_envelopes(parser.value())
            self._reject_trailing_member(parser)
        except RepairError as error:
            end = self._find_end(error, start, parser, marked=False)
            names_tool = not is_code and self._names.find_name(self._peek_name(start) or "")
            # Malformed JSON is prose, unless an unbalanced quote made it consume a token.
            hides_drafts = self._items and self._may_end_reasoning(text[start:end])
            if names_tool or hides_drafts or dialects.OPENER.search(text, start, end):
                self._add_malformed(error, start, end)
                self._hide_span(start, end)
            return end
        if is_code or not any(envelopes.is_call(each, self._names) for each in candidates):
            return parser.position
        self._add_calls(candidates, parser, start)
        return self._hide_span(start, parser.position)

    def _scan_xml(self, head: re.Match[str]) -> int:
        """Parse the XML dialect of Qwen and Llama, which some servers leave in the text."""
        text = self._text
        raw_name = head[0].rstrip()[len("<function=") : -1]
        arguments, position = dialects.parse_xml_arguments(text, head.end())
        closer = dialects.XML_END.search(text, position)
        end = closer.end() if closer else len(text)
        name = self._names.find_name(raw_name)
        rest = text[position : end - len("</function>")]
        raw = text[head.start() : end]
        is_json = not arguments and rest.startswith("{")
        if name and closer and (is_json or not rest):
            envelope = {"name": name, "arguments": rest or arguments}
            item = envelopes.parse_envelope(envelope, self._names, ["xml_call"], raw)
        else:
            item = UnreadableCall(_UNSUPPORTED_FORM, not closer, name or raw_name, raw)
        if isinstance(item, UnreadableCall):
            self._add_problem(item)
        else:
            self._items.append(item)
        return self._hide_span(head.start(), end)

    def _add_calls(self, candidates: list[Any], parser: RepairParser, start: int) -> None:
        raw = self._text[start : parser.position]
        for envelope in candidates[: _MAX_CALLS + 1]:
            item = envelopes.parse_envelope(envelope, self._names, list(parser.repairs), raw)
            self._items.append(item)

    def _add_malformed(self, error: RepairError, start: int, end: int) -> None:
        message = describe_parse_error(error, "the call", start)
        if not error.truncated:
            message += f"; {envelopes.FORMAT_HINT}"
        name = self._peek_name(start)
        name = name and self._names.normalize_name(name)[0]
        self._add_problem(UnreadableCall(message, error.truncated, name, self._text[start:end]))

    def _add_problem(self, problem: UnreadableCall) -> None:
        if self._may_end_reasoning(problem.raw):
            self._items = []  # The preceding calls may be drafts inside a reasoning block.
        self._items.append(problem)

    def _may_end_reasoning(self, unparsed: str) -> bool:
        return not self._seen_reasoning and bool(dialects.END_THINK.search(unparsed))

    def _find_end(self, error: RepairError, start: int, parser: RepairParser, marked: bool) -> int:
        if error.truncated:
            return len(self._text)
        return max(parser.position, dialects.find_malformed_end(self._text, start, marked=marked))

    def _peek_name(self, start: int) -> str | None:
        named = dialects.LEADING_NAME.match(self._text, start)
        return named[1] if named else None


def _match_optional(pattern: re.Pattern[str], text: str, position: int) -> re.Match[str]:
    match = pattern.match(text, position)
    assert match, "every part of the pattern is optional"
    return match
