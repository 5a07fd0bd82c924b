"""Converts a value that is not JSON to the closest JSON-like one, which pydantic validates back."""

import base64
import os
from collections import deque
from collections.abc import Callable, Mapping, Set
from datetime import date, time, timedelta
from decimal import Decimal
from enum import Enum
from functools import lru_cache
from operator import attrgetter
from typing import Any
from uuid import UUID

import msgspec

from fsm_tooluse._serialization.structure import get_field_reader

type Converter = Callable[[Any], Any]

_MAX_BASE64_BYTES = 48


def _convert_bytes(value: bytes | bytearray) -> str | bytes:
    try:
        return value.decode()
    except UnicodeDecodeError:
        is_long = len(value) > _MAX_BASE64_BYTES
        return f"<{len(value)} bytes>" if is_long else base64.b64encode(value)


def format_placeholder(value: Any) -> str:
    """Name the type of `value`. Its repr could expose secrets that it holds."""
    return f"<{type(value).__name__}>"


# The first row that matches applies.
_CONVERTERS: tuple[tuple[tuple[type, ...], Converter], ...] = (
    ((Enum,), attrgetter("value")),
    ((str,), "".join),
    ((bytes, bytearray), _convert_bytes),
    ((Mapping,), dict),
    ((list, Set, deque), list),
    ((date, time, timedelta), msgspec.to_builtins),
    ((int, float, Decimal, UUID), str),
    ((os.PathLike,), os.fspath),
)


@lru_cache(maxsize=1024)
def get_converter(value_class: type) -> Converter:
    """Return the function that approximates an instance of `value_class`. It is not recursive."""
    for base_classes, converter in _CONVERTERS:
        if issubclass(value_class, base_classes):
            return converter
    if getattr(value_class, "__pydantic_root_model__", False):
        return attrgetter("root")
    if read_fields := get_field_reader(value_class):
        return read_fields
    if value_class.__module__.startswith(("pydantic", "ipaddress")):
        return str
    return format_placeholder
