"""Tells apart objects that act for different accounts, with a digest that suits every process.

A service creates a client for each request or process, and each has its own counters, ids and
tokens. So only an attribute whose name denotes an account or an address counts.
"""

import hashlib
import re
import weakref
from collections.abc import Iterator, Mapping
from contextlib import suppress
from enum import Enum
from functools import lru_cache
from pathlib import PurePath
from typing import Any, Literal
lazy from uuid import UUID

# "account" reads account attributes only. "entity" adds the object's own id and name. "cache" adds
# tokens and every other scalar, because a false match there returns another user's result.
type Purpose = Literal["account", "entity", "cache"]

_MAX_DEPTH = 5

_ACCOUNT_NAME = re.compile(
    r"(?!_*(?:last|next)_)(?:.*[_-])?(?:url|uri|dsn|host|endpoint|database|bucket|region|account"
    r"|tenant|org|organization|project|workspace|customer|merchant|shop|user|api.?key)"
    r"(?:[_-]?(?:id|name))?"
)
_ENTITY_NAME = re.compile(r"_?(?:id|pk|name|slug)")
_TOKEN_NAME = re.compile(r"auth|token|credential|secret|key")
_TRACE_NAME = re.compile(r"(?:request|correlation|trace|span).?id")
# The name, or the class name, of a member that may have account attributes of its own.
_CLIENT_NAME = re.compile(r"(?:client|session|engine|requestor|config|settings|options|headers)\b")
# The digest is logged, so it must not help to guess a password.
_URL_PASSWORD = re.compile(r"(?<=:)[^:/@\s]+@|password=\S+")

# By `id`, since an instance may be unhashable, or equal to one of another account.
_digests: dict[tuple[int, Purpose], str] = {}


def get_instance_digest(instance: object, purpose: Purpose = "account") -> str:
    """Return the digest that `instance` had when it was first read."""
    key = id(instance), purpose
    if digest := _digests.get(key):
        return digest
    digest = compute_instance_digest(instance, purpose)
    with suppress(TypeError):  # An object without weak references is read each time.
        weakref.finalize(instance, _digests.pop, key, None).atexit = False
        _digests[key] = digest
    return digest


def compute_instance_digest(instance: object, purpose: Purpose = "account") -> str:
    if isinstance(instance, type):
        settings = [instance.__name__]
    else:
        values = _iter_settings(instance, purpose, 0, is_entity=purpose == "entity")
        settings = [type(instance).__name__, *sorted(values)]
    return hashlib.sha256(repr(settings).encode()).hexdigest()[:16]


def _iter_settings(
    owner: object, purpose: Purpose, depth: int, *, is_entity: bool
) -> Iterator[str]:
    for name, value in _get_members(owner).items():
        if value is None or type(name) is not str:
            continue
        is_selected = _is_selected(name, purpose, is_entity)
        value_type: type = type(value)
        if _is_scalar_type(value_type):
            if is_selected or (purpose == "cache" and not _TRACE_NAME.search(name)):
                yield f"{name}={_URL_PASSWORD.sub('', str(value))}"
        elif depth < _MAX_DEPTH and (is_selected or _is_client(name, value_type.__name__)):
            for setting in _iter_settings(value, purpose, depth + 1, is_entity=is_selected):
                yield f"{name}.{setting}"


def _get_members(value: Any) -> dict[Any, Any]:
    with suppress(Exception):  # A mapping runs its own code, which must not fail the call.
        if issubclass(type(value), Mapping):
            return dict(value.items())
        if issubclass(type(value), tuple):
            return dict(value._asdict())
        state: Any = object.__getstate__(value) or {}
        return (state[0] or {}) | state[1] if isinstance(state, tuple) else dict(state)
    return {}


@lru_cache(maxsize=4096)
def _is_selected(name: str, purpose: Purpose, is_entity: bool) -> bool:
    name = name.lower()
    return bool(
        _ACCOUNT_NAME.fullmatch(name)
        or (is_entity and _ENTITY_NAME.fullmatch(name))
        or (purpose == "cache" and _TOKEN_NAME.search(name))
    )


@lru_cache(maxsize=4096)
def _is_client(name: str, class_name: str) -> bool:
    return bool(_CLIENT_NAME.search(f"{name} {class_name}".lower()))


@lru_cache(maxsize=1024)
def _is_scalar_type(value_type: type) -> bool:
    return (
        value_type in (str, bytes, int, tuple)
        or issubclass(value_type, Enum | PurePath | UUID)
        or value_type.__name__.endswith(("URL", "Url"))
    )
