"""A set of known secret values, searchable in text under common encodings."""

import base64
import html
import json
import re
from collections.abc import Iterable, Iterator
from functools import cached_property, lru_cache
from itertools import chain
from urllib.parse import quote, quote_plus

# Shorter values occur by chance in ordinary text.
_MIN_SECRET_LENGTH = 4
# The n-gram index is faster above the first size for short text, and above the second for any text.
_SMALL_SEGMENT_SIZE = 16
_MAX_UNINDEXED_SIZE = 400
_NEVER_ESCAPED = re.compile(r"[A-Za-z0-9_.~-]+")

# The start offset, end offset and original value of one occurrence.
SecretSpan = tuple[int, int, str]


class SecretSet:
    """An immutable set of secrets that is cheap to extend and search at any size.

    A bulk call may have thousands of secrets, and each nested call adds a few. A derived set
    therefore shares its parent's segments, and only segments of similar size are merged.

    Args:
        inherited_count: The number of leading segments that belong to another call. They are
            never merged, because each nested call would repeat that work.
    """

    def __init__(self, segments: tuple[_Segment, ...] = (), inherited_count: int = 0) -> None:
        self.segments = segments
        self._inherited_count = inherited_count
        self._count = sum([len(segment.values) for segment in segments])

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[str]:
        return chain.from_iterable(segment.values for segment in self.segments)

    def __contains__(self, value: object) -> bool:
        return any(value in segment.values for segment in self.segments)

    def find_missing(self, values: Iterable[str]) -> frozenset[str]:
        """Return the `values` that are not in this set and are long enough to mask."""
        if isinstance(values, SecretSet):
            unshared = [segment for segment in values.segments if segment not in self.segments]
            values = SecretSet(tuple(unshared))
        missing = frozenset([value for value in values if len(value) >= _MIN_SECRET_LENGTH])
        for segment in self.segments:
            missing -= segment.values
        return missing

    def union(self, values: Iterable[str]) -> SecretSet:
        if isinstance(values, SecretSet) and len(values) > len(self):
            return SecretSet(values.segments, len(values.segments)).union(self)
        if not (values and (added := self.find_missing(values))):
            return self
        segments = list(self.segments)
        while len(segments) > self._inherited_count and len(segments[-1].values) <= 2 * len(added):
            added |= segments.pop().values
        create_segment = _get_cached_segment if len(added) <= _SMALL_SEGMENT_SIZE else _Segment
        segments.append(create_segment(added))
        return SecretSet(tuple(segments), self._inherited_count)

    def find_spans(self, text: str) -> list[SecretSpan]:
        spans: list[SecretSpan] = []
        for segment in self.segments:
            # A substring search runs in C, whereas the index lookup runs in Python.
            size = len(segment.values)
            if size > _SMALL_SEGMENT_SIZE and size > min(len(text), _MAX_UNINDEXED_SIZE):
                spans += segment.find_indexed_spans(text)
                continue
            for form, value in segment.forms:
                if form in text:
                    spans += _find_form_spans(text, form, value)
        return spans


class _Segment:
    def __init__(self, values: frozenset[str]) -> None:
        self.values = values

    def find_indexed_spans(self, text: str) -> list[SecretSpan]:
        return [
            (start, start + len(form), value)
            for index in range(len(text))
            for offset, form, value in self._index.get(text[index : index + _MIN_SECRET_LENGTH], ())
            if (start := index - offset) >= 0 and text.startswith(form, start)
        ]

    @cached_property
    def forms(self) -> list[tuple[str, str]]:
        return [(form, value) for value in self.values for form in _compute_encoded_forms(value)]

    @cached_property
    def _index(self) -> dict[str, list[tuple[int, str, str]]]:
        """Map n-grams to (offset, form, value). Each form is in its least populated bucket."""
        index: dict[str, list[tuple[int, str, str]]] = {}
        for form, value in self.forms:
            buckets = []
            for offset in range(len(form) - _MIN_SECRET_LENGTH, -1, -1):
                bucket = index.setdefault(form[offset : offset + _MIN_SECRET_LENGTH], [])
                buckets.append((len(bucket), offset, bucket))
                if not bucket:
                    break
            _, offset, bucket = min(buckets)
            bucket.append((offset, form, value))
        return index


# Consecutive calls usually conceal the same token.
_get_cached_segment = lru_cache(maxsize=64)(_Segment)


def _find_form_spans(text: str, form: str, value: str) -> Iterator[SecretSpan]:
    start = -len(form)
    while (start := text.find(form, start + len(form))) >= 0:
        yield start, start + len(form), value


@lru_cache(maxsize=256)
def _compute_encoded_forms(value: str) -> set[str]:
    raw = value.encode(errors="replace")
    base64_forms = {
        base64.b64encode(raw).decode().rstrip("="),
        base64.urlsafe_b64encode(raw).decode().rstrip("="),
    }
    if _NEVER_ESCAPED.fullmatch(value):
        return {value, *base64_forms}
    url_forms = {quote(raw), quote(raw, safe=""), quote_plus(raw), quote(quote(raw, safe=""))}
    json_form = json.dumps(value)[1:-1]
    forms = {
        value,
        *url_forms,
        *(re.sub("%..", lambda escape: escape[0].lower(), form) for form in url_forms),
        json_form,
        json_form.replace("/", "\\/"),
        repr(value)[1:-1],
        html.escape(value),
        *base64_forms,
    }
    # In encoded JSON, each form is escaped once more.
    return forms | {json.dumps(form, ensure_ascii=False)[1:-1] for form in forms}


EMPTY_SECRET_SET = SecretSet()
