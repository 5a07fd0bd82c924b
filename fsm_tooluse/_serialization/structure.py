"""Checks on the structure of a value, at a cost bounded by the objects that they visit."""

import dataclasses
import gc
import math
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Set
from contextlib import suppress
from enum import Enum
from functools import lru_cache
from typing import Any

from fsm_tooluse._redaction.secret_types import is_secret_type

# JSON repeats a container for each reference to it, so n shared lists can expand to 2**n items.
MAX_REPEATED_OBJECTS = 2_000_000
SHARING_LIMIT_DESCRIPTION = (
    f"shared containers that repeat more than {MAX_REPEATED_OBJECTS:,} objects"
)
SCALAR_TYPES = frozenset({str, int, float, bool, type(None)})
JSON_TYPES = SCALAR_TYPES | {dict, list}

_BUILTIN_CONTAINER_TYPES = frozenset({dict, list, tuple})
_MAX_PLAIN_DEPTH = 1000
# Up to this many objects, expanding a value is cheaper than checking it for shared containers.
_MAX_UNCHECKED_OBJECTS = 100_000


def get_fields(value: Any) -> dict[str, Any] | None:
    """Return the fields of a dataclass or a pydantic model, or None for any other `value`."""
    value_type: type = type(value)
    read_fields = get_field_reader(value_type)
    return read_fields(value) if read_fields else None


@lru_cache(maxsize=1024)
def get_field_reader(value_type: type) -> Callable[[Any], dict[str, Any]] | None:
    """Return the function that implements `get_fields` for `value_type`, if it has fields."""
    if dataclasses.is_dataclass(value_type):
        names = [field.name for field in dataclasses.fields(value_type)]
        return lambda value: {name: getattr(value, name) for name in names}
    if hasattr(value_type, "__pydantic_fields__"):
        return lambda value: dict(iter(value))
    return None


def is_flat_dict(value: Any) -> bool:
    return type(value) is dict and SCALAR_TYPES.issuperset(map(type, value.values()))


def have_identical_members(first: Any, second: Any) -> bool:
    """Return whether two dicts hold the same objects under the same keys."""
    return (
        type(first) is type(second) is dict
        and first.keys() == second.keys()
        and all(member is second[key] for key, member in first.items())
    )


def is_flat_json_object(value: Any) -> bool:
    """Return whether `value` is a dict of scalars under string keys. Numbers may be non-finite."""
    if type(value) is not dict:
        return False
    # A dict's keys are among its referents unless all of them are exactly `str`.
    members = gc.get_referents(value)
    return len(members) == len(value) and SCALAR_TYPES.issuperset(map(type, members))


def get_container_members(values: list[Any], member_count: int) -> list[Any] | None:
    """Return the items of the lists and the values of the dicts in `values`, in any order.

    Return None if a key may not be exactly `str`. `member_count` is the sum of their lengths.
    """
    if len(values) == 1 and type(values[0]) is list:
        return values[0]
    # A dict's keys are among its referents unless all of them are exactly `str`.
    members = gc.get_referents(*values)
    return members if len(members) == member_count else None


def is_plain_json(value: Any, max_object_count: float) -> bool:
    """Return whether `value` has only exact JSON types, string keys and finite numbers.

    Each nesting level is processed by a few calls into C, which is several times faster than
    decoding the value's JSON and comparing it.
    """
    level = [value]
    object_count = 0
    is_sharing_checked = False
    for _ in range(_MAX_PLAIN_DEPTH):
        types = set(map(type, level))
        if not types <= JSON_TYPES:
            return False
        if float in types:
            floats = level if len(types) == 1 else filter(float.__instancecheck__, level)
            if not math.isfinite(sum(floats)):
                return False
        if types <= SCALAR_TYPES:
            return True
        containers = level if types.isdisjoint(SCALAR_TYPES) else filter(gc.is_tracked, level)
        member_count = sum(map(len, containers))
        object_count += member_count
        if object_count > max_object_count:
            return False
        if object_count > _MAX_UNCHECKED_OBJECTS and not is_sharing_checked:
            if _count_repeated_objects(value) > MAX_REPEATED_OBJECTS:
                return False
            is_sharing_checked = True
        if (members := get_container_members(level, member_count)) is None:
            return False
        level = members
    return False


def exceeds_sharing_limit(value: Any) -> bool:
    """Return whether expanding `value` would repeat more than `MAX_REPEATED_OBJECTS` objects."""
    if is_flat_dict(value) or _expands_within_limit(value):
        return False
    return _count_repeated_objects(value) > MAX_REPEATED_OBJECTS


def _expands_within_limit(value: Any) -> bool:
    """The fast path: whether `value` is built-in containers of at most `MAX_REPEATED_OBJECTS`."""
    level = [value]
    object_count = 0
    for _ in range(_MAX_PLAIN_DEPTH):
        containers = [item for item in level if type(item) not in SCALAR_TYPES]
        if not containers:
            return True
        if not _BUILTIN_CONTAINER_TYPES.issuperset(map(type, containers)):
            return False
        object_count += sum(map(len, containers))
        if object_count > MAX_REPEATED_OBJECTS:
            return False
        level = gc.get_referents(*containers)
    return False


def _count_repeated_objects(value: Any) -> int:
    # id -> (object, expanded size). The reference keeps the id from being reused.
    sizes: dict[int, tuple[Any, int]] = {}
    repeated_count = 0

    def measure_size(container: Any) -> int:
        nonlocal repeated_count
        if known := sizes.get(id(container)):
            repeated_count += known[1]
            return known[1]
        sizes[id(container)] = container, MAX_REPEATED_OBJECTS + 1  # A cycle has no finite size.
        size = 1
        with suppress(Exception):  # What cannot be traversed here cannot be expanded either.
            for member in _get_members(container):
                size += 1 if type(member) in SCALAR_TYPES else measure_size(member)
        sizes[id(container)] = container, size
        return size

    measure_size(value)
    return repeated_count


def _get_members(value: Any) -> Iterable[Any]:
    if type(value) is dict:
        return value.values()
    if isinstance(value, list | tuple | Set | deque):
        return value
    if isinstance(value, Mapping):
        return value.values()
    if isinstance(value, Enum):
        return [value.value]
    if is_secret_type(type(value)):
        return [value.get_secret_value()]
    return (get_fields(value) or {}).values()
