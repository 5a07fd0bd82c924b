"""Derives a record's id from a caller's idempotency key, and compares the calls that share one."""

import hashlib
import json
import math
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import msgspec

from fsm_tooluse._core.context import ToolContext
from fsm_tooluse._redaction import Masker
from fsm_tooluse._serialization import lossless
from fsm_tooluse._serialization.snapshot import take_snapshot
from fsm_tooluse._serialization.structure import is_plain_json
from fsm_tooluse._tools.tool import Tool
lazy from fsm_tooluse._tools.instance_digest import get_instance_digest

KEY_PREFIX = "key-"
# With its prefix, a hashed key has the length of a UUID, which is some upstreams' limit.
_HASHED_KEY_PREFIX = "sha-"
_HASHED_KEY_LENGTH = 36
_MAX_OBJECT_DEPTH = 5
# A shorter secret, such as a PIN, occurs in keys by chance, so it must match a whole word.
_MIN_EMBEDDED_SECRET_LENGTH = 8
# A longer secret is a generated token, which cannot be found by hashing candidates.
_MAX_GUESSABLE_SECRET_LENGTH = 40
_WORD_PATTERN = re.compile(r"[^\W_]{3,}")

_encode_sorted_json = msgspec.json.Encoder(order="sorted").encode


def compute_record_id(call: ToolContext) -> str:
    """Return the id that is shared by the calls with this tool, scope and idempotency key."""
    # A caller may pass the key, or the hashed form that an earlier call or a log shows.
    identity = [call.tool_name, call.scope, _hash_key(call.idempotency_key or "")]
    digest = compute_digest(identity) if call.scope else _hash_bytes(_encode_sorted_json(identity))
    return KEY_PREFIX + digest


def _hash_key(key: str) -> str:
    return key if _is_hashed_key(key) else _HASHED_KEY_PREFIX + _hash_bytes(key.encode())


def _is_hashed_key(key: str) -> bool:
    return len(key) == _HASHED_KEY_LENGTH and key.startswith(_HASHED_KEY_PREFIX)


def has_caller_key(call: ToolContext) -> bool:
    """Whether the call must be deduplicated by its key. A replay is claimed by its record's id."""
    is_original = call.replay_of is None and call.fallback_for is None
    return is_original and (call.execution_id or "").startswith(KEY_PREFIX)


def find_secret_arguments(call: ToolContext, tool_masker: Masker) -> tuple[str, ...]:
    """Return the values in the validated arguments that logs mask."""
    if not call.get_redacted_arguments().masked:
        return ()
    # Inherited secrets are ignored, so that the result does not depend on the enclosing call.
    return take_snapshot(call.arguments, tool_masker).secrets


def _contains_secret(key: str, secrets: tuple[str, ...]) -> bool:
    parts = {key, *_WORD_PATTERN.findall(key)}
    return any(
        secret in parts or (len(secret) >= _MIN_EMBEDDED_SECRET_LENGTH and secret in key)
        for secret in secrets
    )


def assign_key(call: ToolContext, key: str, tool_masker: Masker) -> None:
    """Give `call` the `key` that its tool's key function returned, and that key's record."""
    call.idempotency_key = key
    if call.fallback_for:
        call.key_record_id = compute_record_id(call)
    elif call.replay_of is None:
        call.execution_id = compute_record_id(call)
    _hash_secret_key(call, key, tool_masker)


def protect_caller_key(call: ToolContext, tool_masker: Masker) -> None:
    """Hash a key that the caller passed if it holds a secret argument, as for a derived key."""
    if (key := call.idempotency_key) and (has_caller_key(call) or call.effect == "read"):
        _hash_secret_key(call, key, tool_masker)


def _hash_secret_key(call: ToolContext, key: str, tool_masker: Masker) -> None:
    """Replace a `key` that holds a secret argument with its digest, because keys are logged.

    The record's id stays that of `key`. Which values are secret depends on the arguments and the
    tool's options, so an id that depended on them would let one key execute twice.
    """
    if (secrets := find_secret_arguments(call, tool_masker)) and _contains_secret(key, secrets):
        call.idempotency_key = _hash_key(key)


def compute_argument_digests(
    record_id: str, caller_arguments: Any, call: ToolContext, tool: Tool
) -> tuple[str, ...]:
    """Return digests of the raw and the validated arguments, salted with `record_id`.

    Raw arguments match despite generated defaults; validated ones, despite coercion. Calls of a
    method match if both are on the bound instance, or their instances have equal digests.
    """
    encoded = _encode_plain_arguments(caller_arguments)
    encodings = [encoded or compute_digest(caller_arguments).encode()]
    if not (encoded and lossless.is_same_value(caller_arguments, call.arguments)):
        encoded = _encode_plain_arguments(call.arguments)
        encodings.append(encoded or compute_digest(call.arguments).encode())
    salt = record_id.encode()
    if not encoded or (call.scope and not is_plain_json(call.scope, math.inf)):
        salt += "".join(sorted(_iter_object_digests([call.arguments, call.scope]))).encode()
    secrets = find_secret_arguments(call, tool.masker)
    if secrets and _is_hashed_key(call.idempotency_key or ""):
        # An upstream would not recognize a key that it has received unhashed, so they conflict.
        salt += _HASHED_KEY_PREFIX.encode()
    digests = dict.fromkeys(_hash_bytes(salt + each) for each in encodings)
    stored_digests = tuple(protect_digest(digest, secrets) for digest in digests)
    if tool.instances is None:
        return stored_digests
    bound_ids = tool.instances.instance_digest, "bound"
    instance_ids = (call.instance_digest,) if call.instance_digest else bound_ids
    return tuple(f"{digest}:{each}" for digest in stored_digests for each in instance_ids)


def _iter_object_digests(value: Any, depth: int = 0) -> Iterator[str]:
    """Yield a digest of each object that cannot be serialized: a snapshot has only its class."""
    try:
        lossless.dumps_canonical(value)
    except TypeError:
        if not isinstance(value, dict | list | tuple):
            yield get_instance_digest(value, "entity")
        elif depth < _MAX_OBJECT_DEPTH:
            for item in value.values() if isinstance(value, dict) else value:
                yield from _iter_object_digests(item, depth + 1)


def protect_digest(digest: str, secrets: tuple[str, ...]) -> str:
    """Return the stored form of `digest`, whose input has these `secrets`."""
    is_guessable = any(len(secret) <= _MAX_GUESSABLE_SECRET_LENGTH for secret in secrets)
    return _stretch_digest(digest) if is_guessable else digest


def _stretch_digest(digest: str) -> str:
    """Make each guess at the input of `digest` cost milliseconds and 1 MB of memory."""
    return hashlib.scrypt(digest.encode(), salt=b"fsm_tooluse", n=1024, r=8, p=1, dklen=16).hex()


def _encode_plain_arguments(arguments: Any) -> bytes | None:
    if is_plain_json(arguments, math.inf):
        with suppress(ValueError, RecursionError):
            return _encode_sorted_json(arguments)
    return None


def compute_digest(value: Any) -> str:
    """Return a digest that is the same in every process and release for equal values."""
    try:
        text = lossless.dumps_canonical(value)
    except TypeError:
        snapshot = take_snapshot(value)
        text = json.dumps([snapshot.value, sorted(snapshot.secrets)], sort_keys=True)
    return _hash_bytes(text.encode())


def _hash_bytes(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]
