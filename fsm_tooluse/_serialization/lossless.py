"""Lossless JSON encoding of Python values, for saved calls and runs.

A value that JSON cannot represent is written as `{"$type": tag, "value": ...}`. Decoding never
imports a module or calls an application's constructor: an enum, URL, dataclass or pydantic model
is rebuilt only if its class is already loaded, and otherwise decodes to its plain value or fields.
"""

import base64
import dataclasses
import json
import marshal
import math
import sys
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum
from pathlib import Path
from typing import Any
from uuid import UUID
from zoneinfo import ZoneInfo

import msgspec
lazy from pydantic import SecretBytes, SecretStr

from fsm_tooluse._redaction import DEFAULT_MASKER
from fsm_tooluse._redaction.secret_types import is_secret_type
from fsm_tooluse._serialization.snapshot import take_snapshot
from fsm_tooluse._serialization.structure import (
    SHARING_LIMIT_DESCRIPTION,
    exceeds_sharing_limit,
    get_fields,
    is_plain_json,
)

_TAG_KEY = "$type"
# The modules that define URL and IP address types, which round-trip through `str`.
_STRING_TYPE_MODULES = ("ipaddress", "pydantic.networks", "pydantic_core._pydantic_core")
# JSON holds every value of these types, so a container's encoder copies them without a call.
_EXACT_TYPES = frozenset({str, bool, type(None)})
_KEY_TYPES = frozenset({str})

_encode_plain_json = msgspec.json.Encoder().encode
_encode_compact_json = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode
_encode_sorted_json = json.JSONEncoder(sort_keys=True, check_circular=False).encode


def _encode_datetime(value: datetime) -> list[Any]:
    return [value.isoformat(), getattr(value.tzinfo, "key", None)]


def _decode_datetime(saved: list[Any]) -> datetime:
    value = datetime.fromisoformat(saved[0])
    zone = saved[1]
    return value.astimezone(ZoneInfo(zone)) if zone else value


def _sort_members(members: Iterable[Any]) -> list[Any]:
    """Order a set identically in every process, so that equal sets have one encoding."""
    return sorted(members, key=repr)


def _decode_secret(value: str | bytes) -> Any:
    return SecretStr(value) if isinstance(value, str) else SecretBytes(value)


# Stored tag -> (class, encoder, decoder). A subclass must precede its base class.
_CODECS: dict[str, tuple[type, Callable[[Any], Any], Callable[[Any], Any]]] = {
    "float": (float, lambda number: repr(float(number)), float),
    "int": (int, hex, lambda digits: int(digits, 16)),
    "str": (str, "".join, str),
    "bytes": (bytes, lambda data: base64.b64encode(data).decode(), base64.b64decode),
    "list": (list, list, list),
    "tuple": (tuple, list, tuple),
    "set": (set, _sort_members, set),
    "frozenset": (frozenset, _sort_members, frozenset),
    "deque": (deque, list, deque),
    "dict": (Mapping, lambda mapping: [list(pair) for pair in mapping.items()], dict),
    "datetime": (datetime, _encode_datetime, _decode_datetime),
    "date": (date, date.isoformat, date.fromisoformat),
    "time": (time, time.isoformat, time.fromisoformat),
    "timedelta": (
        timedelta,
        lambda delta: [delta.days, delta.seconds, delta.microseconds],
        lambda parts: timedelta(*parts),
    ),
    "decimal": (Decimal, str, Decimal),
    "uuid": (UUID, str, UUID),
    "path": (Path, str, Path),
}


def dumps(value: Any) -> str:
    """Encode `value`. Raise TypeError, with the path, if part of it is not serializable."""
    if is_plain_json(value, math.inf):
        # A lone surrogate, a huge integer or excessive nesting is left to the general encoder.
        with suppress(ValueError, RecursionError):
            encoded = _encode_plain_json(value)
            if _TAG_KEY.encode() not in encoded:
                return encoded.decode() if encoded.isascii() else _encode_compact_json(value)
    return _dump_with(_encode_compact_json, value)


def is_same_value(saved_value: Any, other: Any) -> bool:
    """Return whether `other` certainly has the encoding of `saved_value`, which `dumps` accepts."""
    try:
        if type(saved_value) is type(other) is dict and list(saved_value) == list(other):
            return all(map(_is_exact_copy, saved_value.values(), other.values(), strict=True))
        return _is_exact_copy(saved_value, other)
    except Exception:
        return False


def _is_exact_copy(first: Any, second: Any) -> bool:
    # `==` ignores order and types, as in 1 == True. Version 2 of marshal ignores only identity.
    return first is second or (
        first == second and marshal.dumps(first, 2) == marshal.dumps(second, 2)
    )


def dumps_canonical(value: Any) -> str:
    """Encode `value` with sorted keys, for a digest. Raise TypeError as `dumps` does."""
    text = _dump_with(_encode_sorted_json, value)
    if '"dict"' in text:
        return _encode_sorted_json(json.loads(text, object_hook=_sort_mapping_items))
    return text


def _sort_mapping_items(saved: dict[str, Any]) -> dict[str, Any]:
    """A mapping whose keys are not all strings is encoded as a list, in insertion order."""
    if saved.get(_TAG_KEY) == "dict":
        saved["value"].sort(key=lambda item: _encode_sorted_json(item[0]))
    return saved


def _dump_with(encode_json: Callable[[Any], str], value: Any) -> str:
    if exceeds_sharing_limit(value):
        raise TypeError(
            f"cannot save a value with a circular reference or {SHARING_LIMIT_DESCRIPTION}"
        )
    try:
        return encode_json(_encode_value(value, ""))
    except RecursionError:
        raise TypeError("cannot save a value with excessive nesting") from None


def loads(text: str | bytes) -> Any:
    """Decode the output of `dumps`."""
    return json.loads(text, object_hook=_decode_object)


def _encode_value(value: Any, path: str) -> Any:
    value_type = type(value)
    if (
        value_type in _EXACT_TYPES
        or (value_type is int and value.bit_length() < 1000)
        or (value_type is float and math.isfinite(value))
    ):
        return value
    if value_type is list:
        return [item if type(item) in _EXACT_TYPES else _encode_value(item, path) for item in value]
    if value_type is dict and _TAG_KEY not in value and _KEY_TYPES.issuperset(map(type, value)):
        return {
            key: item if type(item) in _EXACT_TYPES else _encode_value(item, f"{path}.{key}")
            for key, item in value.items()
        }
    if value_type is tuple:
        return {_TAG_KEY: "tuple", "value": _encode_value(list(value), path)}

    class_name = f"{value_type.__module__}:{value_type.__qualname__}"
    if isinstance(value, Enum):
        return {_TAG_KEY: "enum", "class": class_name, "value": _encode_value(value.value, path)}
    if is_secret_type(value_type):
        return {_TAG_KEY: "secret", "value": _encode_value(value.get_secret_value(), path)}
    if (fields := get_fields(value)) is not None:
        if dataclasses.is_dataclass(value_type):
            fields = _get_derived_attributes(value) | fields
        # A pydantic model distinguishes explicitly set fields from defaults.
        fields_set = sorted(getattr(value, "model_fields_set", ()))
        return {
            _TAG_KEY: "record",
            "class": class_name,
            "value": _encode_value(fields, path),
            "set": fields_set,
        }
    if isinstance(value, tuple) and hasattr(value_type, "_fields"):
        return {_TAG_KEY: "named", "class": class_name, "value": _encode_value(tuple(value), path)}
    for tag, (base, encode, _) in _CODECS.items():
        if isinstance(value, base):
            return {_TAG_KEY: tag, "value": _encode_value(encode(value), path)}
    if value_type.__module__ in _STRING_TYPE_MODULES:
        return {_TAG_KEY: "text", "class": class_name, "value": str(value)}
    if value_type.__module__.startswith("pydantic"):
        return str(value)  # Validation restores the type.
    location = path.lstrip(".") or "the value"
    raise TypeError(f"cannot save {location}: type {value_type.__name__} is not serializable")


def _get_derived_attributes(record: Any) -> dict[str, Any]:
    """Return the attributes set by `__post_init__` that are plain JSON and contain no secret."""
    derived = {}
    for name, attribute in getattr(record, "__dict__", {}).items():
        if name not in record.__dataclass_fields__ and get_fields(attribute) is None:
            snapshot = take_snapshot({name: attribute}, DEFAULT_MASKER)
            if not (snapshot.masked or snapshot.cut or snapshot.lost):
                derived[name] = attribute
    return derived


def _decode_object(saved: dict[str, Any]) -> Any:
    if _TAG_KEY not in saved:
        return saved
    tag = saved[_TAG_KEY]
    value = saved["value"]
    if tag in _CODECS:
        return _CODECS[tag][2](value)
    if tag == "secret":
        return _decode_secret(value)
    value_type = _find_loaded_class(saved["class"])
    if value_type is None:
        return value
    if issubclass(value_type, Enum) or (
        value_type.__module__ in _STRING_TYPE_MODULES and isinstance(value, str)
    ):
        return value_type(value)
    if hasattr(value_type, "model_construct"):
        return value_type.model_construct(_fields_set=set(saved["set"]), **value)
    if issubclass(value_type, tuple):
        return tuple.__new__(value_type, value)
    if dataclasses.is_dataclass(value_type):
        record = object.__new__(value_type)
        for name, field in value.items():
            object.__setattr__(record, name, field)
        return record
    return value


def _find_loaded_class(name: str) -> type | None:
    module, _, qualified = name.partition(":")
    found: Any = sys.modules.get(module)
    for part in qualified.split("."):
        found = getattr(found, "__dict__", {}).get(part)
    return found if isinstance(found, type) else None
