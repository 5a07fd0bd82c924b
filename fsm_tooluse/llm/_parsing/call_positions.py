"""Recognizes a call in any model's markup by a registered tool's name in a call position.

Such a call is never executed, so only its name is located and its arguments are not parsed.

The positions are: after a control token or a call tag (`[TOOL_CALLS]name`); in a call tag's
attribute, or as a recipient (`to=functions.name`); after `Action:`; and at the start of a line, in
a reply that ends as a call does (`[name(path="a")]`). Only English wording is recognized.
"""

import re
from collections.abc import Iterator
from functools import cache

from fsm_tooluse.llm._schemas.names import ToolNameResolver

# Only this much text on each side of a name is examined, which keeps the search linear.
_CONTEXT_LENGTH = 160

_IDENTIFIER = re.compile(r"\w[\w-]*+(?:\.\w[\w-]*+)*+")
_NAMESPACE = re.compile(r"\A(?:default_api|tools?)\.|\.call\Z")
_CALL_WORD = r"(?:tool|function|invoke|call|action)"
_LINE_START = r"(?:^ {0,3}|>\s*+)"


def _compile_position(before: str, after: str) -> tuple[re.Pattern[str], re.Pattern[str]]:
    flags = re.IGNORECASE | re.MULTILINE
    return re.compile(rf"(?:{before})\Z", flags), re.compile(after, flags)


# The text before and after a name, for markup that prose does not contain.
_MARKED_POSITIONS = (
    # After a control token: `[TOOL_CALLS]name[ARGS]`, `<|tool_call_begin|>name:0`.
    _compile_position(
        rf"(?:<(?!/)(?=[|｜]|[^<>\s]*{_CALL_WORD})[^<>\n]*+>|\[(?=\w*{_CALL_WORD})\w++\]|✿:)"
        r"\s*+(?:call:|\[|<name>|print\()?",
        r"(?::\d++)?(?:</\w++>\s*+[<{]|[ \t]*+(?:<(?!/\w*+>)|</tool_call>|[\[{(`]|\r?$))",
    ),
    # In a tag's attribute: `<function=name>`, `<invoke name="name">`.
    _compile_position(
        rf"<(?=[^<>\s]*{_CALL_WORD})[^<>\s=]++(?:[^<>\n]*\sname)?=[\"']?", r"[\"']?[\s>/{(]"
    ),
    _compile_position(r"\bcall:(?:\w++:)?", r"\{"),
    # As a message's recipient: `to=functions.name <|constrain|>json`.
    _compile_position(r"\bto=", r"\s*+(?:<\||json|code|\{)"),
)
# Positions that an explanation can also contain. See `is_sample`.
_UNMARKED_POSITIONS = (
    _compile_position(r"^Action:\s*+", r"\s*+Action Input:|[(\[]|\s*+\{"),
    _compile_position(
        rf"{_LINE_START}(?:\[?\{{\s*+|\{{\s*+\"tool_uses\":\s*+\[\s*+\{{\s*+)"
        r"\"(?:action|recipient_name)\":\s*+\"",
        r"\",\s*+\"(?:action_input|parameters)\"",
    ),
    _compile_position(r">\s*+\[?\{\s*+\"", r"\":\s*+\{"),
)
# These are calls only at the end of a reply: `[name(city="Oslo")]`, `name{"city": …}`, `<name>`.
_FINAL_POSITIONS = (
    _compile_position(
        rf"{_LINE_START}(?:\[|print\()?|[.:!]\s++\["
        r"|\b(?:(?:I will|I['’]ll|let me) (?:now )?(?:call|use|run)|calling) ",
        r"\(\s*+(?:\w++\s*+=|[{\"'\d]|\)[)\]]*+\s*+\Z)|\s*+\{\s*+[\"'}]",
    ),
    _compile_position(r"^<", r">\s*+[<{]|\s++\w++=\""),
)
_CALL_END = re.compile(r"[)\]}>;]\s*+\Z")

_CODE = re.compile(
    r"(?<!`)(?P<fence>`{3,}+|(?<!~)~{3,}+)(?P<language>[\w+-]*+)(?P<body>.*?)(?:(?P=fence)|\Z)"
    r"|(?<!`)`{1,2}+[^`\n]++`{1,2}+|^>[ ][^\n]*+",
    re.DOTALL | re.MULTILINE,
)
_CALL_LANGUAGES = ("tool", "tool_call", "tool_calls", "tool_code", "tool_use")
_DATA_LANGUAGES = ("", "json", "json5", "jsonc", "xml")
_SAMPLE_INTRODUCTION = re.compile(
    r"\b(?:examples?|for instance|e\.g|such as|like (?:this|so)|looks? like|syntax|usage|format is"
    r"|signature|you (?:can|could|would)|to (?:call|use|invoke) (?:it|this)|show you|how to)\b",
    re.IGNORECASE,
)
_CALL_INTRODUCTION = re.compile(r"\b(?:let me|I['’]ll|I will|I need to|calling)\b", re.IGNORECASE)


def mask_code_samples(text: str) -> str:
    """Replace code samples and block quotes with filler of the same length.

    A fence is no sample if its language marks a call, or if it holds data, ends the reply, and
    either is the whole reply or follows an announcement such as "Let me check".
    """
    text_end = len(text.rstrip())

    def mask_span(span: re.Match[str]) -> str:
        if span["fence"]:
            language = span["language"].lower()
            introduction = _get_preceding_text(text, span.start()).strip()
            is_announced = not introduction or _CALL_INTRODUCTION.search(introduction)
            is_final_data = language in _DATA_LANGUAGES and span.end() >= text_end
            is_call = language in _CALL_LANGUAGES or (is_final_data and is_announced)
            if is_call and not is_sample(text, span.start()):
                opener = "\n" * (span.start("body") - span.start())
                return (opener + span["body"]).ljust(len(span[0]))
        return "#" * len(span[0])

    return _CODE.sub(mask_span, text)


def is_sample(text: str, index: int) -> bool:
    """Whether the text before `index` introduces an example."""
    return bool(_SAMPLE_INTRODUCTION.search(_get_preceding_text(text, index)))


def find_call_position(text: str, names: ToolNameResolver) -> tuple[int, str] | None:
    """Return the start index and tool name of the first call in `text`, whose code is masked."""
    positions = _UNMARKED_POSITIONS + (_FINAL_POSITIONS if _CALL_END.search(text) else ())
    for identifier, name in iter_tool_names(text, names):
        start = _match_position(identifier, _MARKED_POSITIONS)
        if start is None:
            start = _match_position(identifier, positions)
            if start is None or is_sample(text, start):
                continue
        return start, name
    return None


def iter_tool_names(text: str, names: ToolNameResolver) -> Iterator[tuple[re.Match[str], str]]:
    """Yield each identifier in `text` that names a tool, and that tool's registered name."""

    @cache
    def find_name(identifier: str) -> str | None:
        return names.find_name(identifier) or names.find_name(_NAMESPACE.sub("", identifier))

    for identifier in _IDENTIFIER.finditer(text):
        if name := find_name(identifier[0]):
            yield identifier, name


def _match_position(
    identifier: re.Match[str], positions: tuple[tuple[re.Pattern[str], re.Pattern[str]], ...]
) -> int | None:
    text = identifier.string
    start, end = identifier.span()
    for before, after in positions:
        if after.match(text, end, end + _CONTEXT_LENGTH) and (
            opener := before.search(text, max(0, start - _CONTEXT_LENGTH), start)
        ):
            return opener.start()
    return None


def _get_preceding_text(text: str, index: int) -> str:
    return text[max(0, index - _CONTEXT_LENGTH) : index]
