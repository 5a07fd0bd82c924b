"""Checks tool definitions for problems that make a model select or call them incorrectly.

The rules read English, and Chinese descriptions. A verb that is not in the word list passes if the
description starts with it and an article, as in "Braid a rope". Two descriptions are too alike if
they share 85% of their words.
"""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from fsm_tooluse._core.errors import ToolError
from fsm_tooluse._tools.json_schema import SchemaValidator
from fsm_tooluse._tools.schema_view import Schema, SchemaView
from fsm_tooluse._tools.tool import Tool
from fsm_tooluse.llm._schemas.portable import build_portable_schema, list_nodes
from fsm_tooluse.llm._schemas.specs import ToolCollection, list_tools
from fsm_tooluse.llm._schemas.tokenizer import split_name, tokenize_text
from fsm_tooluse.llm._schemas.verbs import CANONICAL_VERBS, is_verb

_NAMESPACE = re.compile(r"[.:/]|__")
_USAGE_HINT = re.compile(
    r"\b(?:when(?:ever)?|if|before|after|useful|(?:use|call)d?\s+(?:\w+\s+){0,2}(?:to|for))\b"
    r"|当|如果|时[，,]?(?:使用|调用)|用于|适用|用来",
    re.IGNORECASE,
)
_EXAMPLE_HINT = re.compile(
    r"\b(?:e\.?g\b|examples?\b|such as\b|for instance\b|like\b|as in\b|one of\b)"
    r"|(?<!\w)(['\"`])\S.{0,80}?\1|“|例如|比如|示例|如[：:]",
    re.IGNORECASE,
)
_PLURAL_SUFFIX = re.compile(r"(?<=[cs]h)es$|s$")
_STOPWORDS = frozenset(
    {"a", "an", "the", "this", "that", "it", "its", "is", "are", "of", "for", "to", "in", "and"}
    | {"or", "with", "s", "use", "when", "tool", "user", "asked", "asks", "given", "specified"}
)
# The Jaccard similarity of word sets at which two descriptions are reported as too alike.
_MIN_SIMILARITY = 0.85


class LintFinding(NamedTuple):
    tool: str
    rule: str
    message: str


def lint_tools(tools: ToolCollection) -> list[LintFinding]:
    tool_list = list_tools(tools)
    duplicates = _find_duplicates(tool_list)
    findings = []
    for tool in tool_list:
        violations = [*_check_name(tool), *_check_description(tool), *_check_parameters(tool)]
        if duplicate := duplicates.get(tool.name):
            message = f"is hard to tell from {duplicate}: say how they differ"
            violations.append(("too-alike", message))
        findings += [LintFinding(tool.name, *finding) for finding in violations]
    return findings


def _check_name(tool: Tool) -> Iterator[tuple[str, str]]:
    first_words = [word for part in _NAMESPACE.split(tool.name) for word in tokenize_text(part)[:1]]
    opening = tokenize_text(tool.description[:100])[:2]
    # A description such as "Braid the ..." identifies a verb that the word list lacks.
    verbs = opening[:1] if opening[1:] in (["a"], ["an"], ["the"]) else []
    if not any(is_verb(word) or word in verbs or not word.isascii() for word in first_words):
        yield "name-verb", "its name should start with a verb, as get_weather does"


def _check_description(tool: Tool) -> Iterator[tuple[str, str]]:
    if not tool.description.strip():
        yield "description", "has no description: say what it does and when to use it"
    elif not _USAGE_HINT.search(tool.description):
        yield "when-to-use", 'its description should say when to use it ("Use when ...")'


def _check_parameters(tool: Tool) -> Iterator[tuple[str, str]]:
    try:
        SchemaValidator(tool.schema).compiled  # noqa: B018
    except ToolError as error:
        yield "schema", error.message
        return
    schema = build_portable_schema(tool)
    for name, parameter in schema["properties"].items():
        if not SchemaView(schema, parameter).describe_type():
            yield "parameter-type", f"parameter {name} has no type"
        if not parameter.get("description", "").strip():
            yield "parameter-description", f"parameter {name} has no description"
        elif not any(map(_has_example, list_nodes(parameter))):
            yield "parameter-example", f'parameter {name} has no example ("such as ...")'


def _has_example(node: Schema) -> bool:
    return bool(
        node.keys() & {"examples", "enum", "const"}
        or node.get("default") not in (None, "", [], {})
        or node.get("type") == "boolean"
        or _EXAMPLE_HINT.search(node.get("description", ""))
    )


def _find_duplicates(tools: list[Tool]) -> dict[str, str]:
    """Map each tool that is too similar to an earlier tool to that tool's name."""
    word_sets = {tool.name: _normalize_words(tool.description) for tool in tools}
    frequency = Counter(word for words in word_sets.values() for word in words)
    duplicates: dict[str, str] = {}
    by_spelling: dict[str, str] = {}
    by_word: defaultdict[str, list[str]] = defaultdict(list)
    for name, words in word_sets.items():
        # Prefix filtering: similar sets must share one of their rarest words.
        prefix_length = len(words) - math.ceil(len(words) * _MIN_SIMILARITY) + 1
        rarest = sorted(words, key=lambda word: (frequency[word], word))[:prefix_length]
        candidates = (other for word in rarest for other in by_word[word])
        similar = (other for other in candidates if _are_similar(words, word_sets[other]))
        duplicate = next(similar, by_spelling.setdefault(split_name(name), name))
        if duplicate != name:
            duplicates[name] = duplicate
        else:
            for word in rarest:
                by_word[word].append(name)
    return duplicates


def _normalize_words(description: str) -> frozenset[str]:
    words = set(tokenize_text(description)) - _STOPWORDS
    stems = (_PLURAL_SUFFIX.sub("", word) for word in words)
    return frozenset(CANONICAL_VERBS.get(stem, stem) for stem in stems)


def _are_similar(first: frozenset[str], second: frozenset[str]) -> bool:
    return len(first & second) >= _MIN_SIMILARITY * len(first | second)
