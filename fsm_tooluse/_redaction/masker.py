"""Masks secrets in text."""

import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any
from urllib.parse import unquote

from fsm_tooluse._redaction.secret_names import (
    ASSIGNMENT_OPERATOR,
    compile_prefilter,
    get_field_name,
    get_value_check,
    is_common_secret_name,
    is_credential_name,
    is_flag_option,
    is_secret_query_name,
    may_assign_secret,
    normalize_name,
)
from fsm_tooluse._redaction.secret_shapes import find_shape_spans
from fsm_tooluse._redaction.secret_values import EMPTY_SECRET_SET
from fsm_tooluse._redaction.text_matcher import Matcher, compile_matcher, encode_for_matcher

MASK = "***"

_ASSIGNMENT = re.compile(rf"(?<![\w-])(?P<name>[\w-]++){ASSIGNMENT_OPERATOR}\s*+")
# A block ends before a character that `_ASSIGNMENT` cannot match.
_BLOCK = re.compile(r".{1,1024}[^,.;]*+", re.DOTALL)
_ASSIGNED_VALUE = re.compile(
    r"""(?P<escaped>\\++["'])(?P<a>.*?)(?=(?P=escaped)|\Z)
      | [bu]?"(?P<b>(?:[^"\\]|\\.)*+)
      | [bu]?'(?P<c>(?:[^'\\]|\\.)*+)
      | [“‘](?P<d>[^”’]*+)
      | (?P<e>[\[{].*)
      | (?P<f>(?i:(?:bearer|basic|digest|token)[ ]++)?[^\s&,;"'})]++)""",
    re.VERBOSE | re.DOTALL,
)
_SCALAR_VALUE = re.compile(r"""(?:\\{0,8}["'])?([\w.~+/=%-]{1,200})""")
_REST_OF_LINE = re.compile(r"""(?P<a>[^\r\n"'\\\[{][^\r\n]*+)""")
_POSITIONAL_SECRET = re.compile(
    r"(?<=\b[Bb]earer )(?=[A-Za-z]*+[0-9._~+/=-][\w.~+/=-])[\w.~+/=-]{8,}+"
    # Userinfo without a password may be an API key, except in schemes such as ssh://git@host.
    r"|(?<=://)(?!(?:(?<=ssh://)|(?<=git://)|(?<=sftp://)|(?<=abfss://)|(?<=docker://))"
    r"[\w.-]++@[^\s/?#@]*+(?!@))[^\s/?#\"']+(?=@)"
)
_POSITIONAL_PREFILTER = r"""[Bb]earer [^ ]{8}|://[^ /#"']+@"""
_XML_ELEMENT = re.compile(
    r"(?P<opening><(?P<name>[\w:.-]++)(?:\s[^<>]*+)?(?<!/)>)(?:<!\[CDATA\[[^\]]*+|[^<\s][^<]*+)"
)
# A command-line option and its value, in a command or in a list of arguments. A short lowercase
# word is prose, as in "the --token option".
_OPTION = re.compile(
    r"""(?<![\w-])(?P<name>--[\w-]++)(?: ++|["'], ?(?=["']))"""
    r"""(?!["']?[-$<]|[&|>;]|[a-z]{1,9}+[,.]?(?!\S))"""
    r"""(?="(?P<a>[^"]{1,4096}+)|'(?P<b>[^']{1,4096}+)|(?P<c>[^\s"']\S*+))"""
)
_WORD = re.compile(r"[\w-]+")
_CARD_NUMBER_NAME = re.compile(r"card|number|payment|\b(?:pan|cc)\b", re.IGNORECASE)
_MIN_CARD_NUMBER = 10**12
_MAX_SECRET_LENGTH = 16384


class Masker:
    """Masks common credential names, plus the given names and values. Immutable.

    Attributes:
        credentials: The secrets of a tool or the application, which a model must never receive.
        values: `credentials`, plus the secrets masked only in logs, such as a call's arguments.
    """

    __slots__ = ("_prefilter", "credentials", "names", "values")

    def __init__(
        self,
        names: Iterable[str] = (),
        credentials: Iterable[str] = (),
        log_secrets: Iterable[str] = (),
    ) -> None:
        self.names = frozenset(map(normalize_name, names))
        self.credentials = EMPTY_SECRET_SET.union(credentials)
        self.values = self.credentials.union(log_secrets)
        self._prefilter: Matcher | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.names, list(self.credentials), list(self.values))

    def with_values(
        self, credentials: Collection[str] = (), log_secrets: Iterable[str] = ()
    ) -> Masker:
        """Return a masker that also masks `credentials`, and masks `log_secrets` in logs."""
        all_credentials = self.credentials.union(credentials)
        if self.values is self.credentials and not log_secrets:
            values = all_credentials
        else:
            values = self.values.union(log_secrets).union(credentials)
        if values is self.values and all_credentials is self.credentials:
            return self
        extended = Masker.__new__(Masker)
        extended.names = self.names
        extended._prefilter = self._prefilter
        extended.credentials = all_credentials
        extended.values = values
        return extended

    def merge(self, other: Masker) -> Masker:
        """Return a masker that masks the names and values of both maskers."""
        merged = self.with_values(other.credentials, other.values)
        if other.names <= self.names:
            return merged
        return Masker(self.names | other.names).with_values(merged.credentials, merged.values)

    def restrict_to_text(self, text: str) -> Masker:
        """Return a masker for only the values that occur in `text`, in any encoding."""
        found = {value for _, _, value in self.values.find_spans(text)}
        return DEFAULT_MASKER.with_values([v for v in found if v in self.credentials], found)

    def is_secret_name(self, name: str) -> bool:
        """Return whether a value stored under `name` is a secret."""
        return normalize_name(name := name[-100:]) in self.names or is_common_secret_name(name)

    def is_secret_field(self, name: str, value: object) -> bool:
        """Return whether `value` is a secret because it is stored under `name`."""
        if self.is_secret_name(name):
            return True
        check = get_value_check(name[-100:])
        is_scalar = type(value) is str or (type(value) is int and value.bit_length() < 64)
        return bool(check and is_scalar and check(str(value)))

    def may_name_secret(self, name: str) -> bool:
        """Return whether `is_secret_field` is true of `name` and any value."""
        return self.is_secret_name(name) or get_value_check(name[-100:]) is not None

    def has_secret_shape(self, text: str, name: str) -> bool:
        """Return whether the whole of `text`, stored under `name`, has the format of a secret."""
        if len(text) > _MAX_SECRET_LENGTH or not text.isascii():
            return False
        return next(find_shape_spans(text, name), None) == (0, len(text))

    def is_secret_number(self, number: float, path: Sequence[object]) -> bool:
        """Return whether `number`, which is stored at `path`, is a secret."""
        if self.values.segments and str(number) in self.values:
            return True
        if number <= _MIN_CARD_NUMBER:
            return False
        # Large integers are nearly always ids or measurements, so the name must suggest a card.
        name = get_field_name(path)
        return bool(_CARD_NUMBER_NAME.search(name)) and self.has_secret_shape(str(number), name)

    def may_contain_secret(self, text: str | bytes) -> bool:
        """Prefilter plain text or encoded JSON: False guarantees that there is nothing to mask."""
        if (prefilter := self._prefilter) is None:
            prefilter = self._prefilter = compile_prefilter(self.names)
        if prefilter(text if text.isascii() else encode_for_matcher(text)):
            return True
        if not self.values.segments:
            return False
        return bool(self.values.find_spans(text if isinstance(text, str) else text.decode()))

    def mask_text(self, text: str, name: str = "") -> str:
        """Return `text`, which is stored under `name`, with every secret replaced by `MASK`."""
        if not self.may_contain_secret(text):
            return text
        text = self._mask_assignments(self._mask_values_and_shapes(text, name))
        if "</" in text:
            text = _XML_ELEMENT.sub(self._mask_element, text)
        return _mask_positional_secrets(text)

    def mask_values(self, text: str) -> str:
        """Mask only known values, for `text` that must otherwise stay usable."""
        return _mask_spans(text, [span[:2] for span in self.values.find_spans(text)])

    def mask_certain_secrets(self, text: str) -> str:
        """Mask `text` that a program may inspect: prose such as "token: expired" is kept."""
        if not self.may_contain_secret(text):
            return text
        text = self._mask_assignments(self._mask_values_and_shapes(text, ""), urls_only=True)
        return _mask_positional_secrets(text)

    def mask_unparsed_text(self, text: str) -> str:
        """Mask malformed `text`, including everything after the first secret name."""
        text = self.mask_text(text)
        if self.may_contain_secret(text):
            for word in _WORD.finditer(text):
                if self.is_secret_name(word[0]):
                    return f"{text[: word.end()]} {MASK}"
        return text

    def _mask_element(self, element: re.Match[str]) -> str:
        content = element[0].removeprefix(element["opening"])
        is_secret = self.is_secret_field(element["name"], content)
        return element["opening"] + MASK if is_secret else element[0]

    def _mask_values_and_shapes(self, text: str, name: str) -> str:
        value_spans = [span[:2] for span in self.values.find_spans(text)]
        option_spans = self._iter_option_spans(text) if "--" in text else ()
        return _mask_spans(text, [*value_spans, *find_shape_spans(text, name), *option_spans])

    def _iter_option_spans(self, text: str) -> Iterator[tuple[int, int]]:
        for option in _OPTION.finditer(text):
            name = option["name"]
            group = option.lastgroup
            if group and self.is_secret_field(name, option[group]) and not is_flag_option(name):
                yield option.span(group)

    def _iter_candidate_assignments(self, text: str) -> Iterator[re.Match[str]]:
        for block in _BLOCK.finditer(text):
            if may_assign_secret(block[0], self.names):
                yield from _ASSIGNMENT.finditer(text, *block.span())

    def _mask_assignments(self, text: str, *, urls_only: bool = False) -> str:
        pieces: list[str] = []
        position = 0
        for assignment in self._iter_candidate_assignments(text):
            start = assignment.start()
            name = assignment["name"]
            in_url = start > 0 and text[start - 1] in "?&"
            if start < position or (urls_only and not in_url):
                continue
            if not (self.is_secret_name(name) or (in_url and is_secret_query_name(name))):
                check = get_value_check(name[-100:])
                scalar = check and _SCALAR_VALUE.match(text, assignment.end())
                if not (check and scalar and check(unquote(scalar[1]))):
                    continue
            is_header = not in_url and name.lower().endswith(("cookie", "authorization"))
            value = _REST_OF_LINE.match(text, assignment.end()) if is_header else None
            value = value or _ASSIGNED_VALUE.match(text, assignment.end())
            if value and value.lastgroup and value[value.lastgroup]:
                pieces += text[position : value.start(value.lastgroup)], MASK
                position = value.end(value.lastgroup)
        return "".join(pieces) + text[position:]


class WholeValueMasker(Masker):
    """Masks named fields and known values, but applies no patterns inside strings."""

    def mask_text(self, text: str, name: str = "") -> str:
        return self.mask_values(text)

    def is_secret_name(self, name: str) -> bool:
        """An approver must see the account that a payment goes to."""
        return normalize_name(name := name[-100:]) in self.names or is_credential_name(name)

    def has_secret_shape(self, text: str, name: str) -> bool:
        return False

    def is_secret_number(self, number: float, path: Sequence[object]) -> bool:
        """An approver must see an amount even if it equals a secret."""
        return False


def _mask_positional_secrets(text: str) -> str:
    if not compile_matcher(_POSITIONAL_PREFILTER)(encode_for_matcher(text)):
        return text
    return _POSITIONAL_SECRET.sub(MASK, text)


def _mask_spans(text: str, spans: list[tuple[int, int]]) -> str:
    pieces: list[str] = []
    position = 0
    for start, end in sorted(spans):
        # Overlapping secrets share one mask.
        pieces += (text[position:start], MASK) if start >= position else ()
        position = max(position, end)
    return "".join(pieces) + text[position:]


DEFAULT_MASKER = Masker()
