"""Checks on a call's values that decide whether it may be approved by rule, retried or cached."""

from collections import deque
from collections.abc import AsyncIterator, Iterator, Mapping, Set
from typing import Any

from fsm_tooluse._core.context import ToolContext
from fsm_tooluse._serialization.snapshot import compute_fingerprint, take_snapshot
from fsm_tooluse._serialization.structure import SCALAR_TYPES, get_fields, is_flat_dict
lazy from fsm_tooluse._serialization import lossless
lazy from fsm_tooluse._tools.instance_digest import get_instance_digest


def contains_nan(arguments: Any) -> bool:
    snapshot = take_snapshot(arguments)
    return any(str(snapshot.get_value_at(path)).lower() == "nan" for path in snapshot.lost)


def contains_stream(arguments: Any) -> bool:
    """Whether there is an iterator or an open file, at any depth, that an attempt may consume."""
    if is_flat_dict(arguments):
        return False
    pending = [arguments]
    seen_ids = set()
    try:
        for value in pending:
            if type(value) in SCALAR_TYPES or id(value) in seen_ids:
                continue
            seen_ids.add(id(value))
            if isinstance(value, Mapping | Set | list | tuple | deque):
                pending += value.values() if isinstance(value, Mapping) else value
            elif isinstance(value, Iterator | AsyncIterator) or _is_file(value):
                return True
            else:
                pending += (get_fields(value) or {}).values()
    except Exception:
        return True  # A container that cannot be traversed may hold one.
    return False


def compute_cache_key(call: ToolContext) -> str | None:
    """Return a key that is equal only for one tool, and equal arguments, scope and instance."""
    instance_digest = call.instance_digest
    if instance_digest and call.instance is not None:
        instance_digest = get_instance_digest(call.instance, "cache")
    return compute_exact_fingerprint([call.tool_name, call.arguments, call.scope, instance_digest])


def compute_exact_fingerprint(value: Any) -> str | None:
    """Return a digest that is equal only for equal values, or None if `value` cannot be saved."""
    snapshot = take_snapshot(value)
    if not (snapshot.lost or snapshot.cut):
        return snapshot.compute_digest()
    # Different values can share a JSON approximation, as all byte strings of one length do.
    try:
        return compute_fingerprint(lossless.dumps_canonical(value))
    except TypeError:
        return None


def _is_file(value: Any) -> bool:
    """Also true for a temporary file's wrapper and a framework's upload, which do not iterate."""
    try:
        return callable(value.read) and callable(value.close)
    except Exception:
        return False
