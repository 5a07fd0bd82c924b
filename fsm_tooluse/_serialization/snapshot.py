"""Copies any value into JSON types, listing each path at which the copy differs."""

import functools
import hashlib
import math
import operator
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import msgspec

from fsm_tooluse._redaction import DEFAULT_MASKER, MASK, Masker, WholeValueMasker
from fsm_tooluse._redaction.secret_names import get_field_name, is_flag_option
from fsm_tooluse._redaction.secret_shapes import may_have_shape
from fsm_tooluse._redaction.secret_types import is_secret_type
from fsm_tooluse._serialization.approximation import format_placeholder, get_converter
from fsm_tooluse._serialization.structure import (
    SCALAR_TYPES,
    exceeds_sharing_limit,
    is_flat_json_object,
    is_plain_json,
)
from fsm_tooluse._serialization.structure import get_fields as get_fields

MAX_DEPTH = 100
_TRUNCATION_MARKER = "…[cut]"

# Masking scans this many characters past a truncation point, to find a secret that spans it.
_MASK_LOOKAHEAD = 8192
# Python refuses to print much longer integers.
_MAX_INTEGER_BITS = 14000
# The fast path is tried down to this depth. Each level may encode the value once more.
_MAX_FAST_PATH_DEPTH = 4
# The items of a list take the fast path this many at a time.
_BATCH_SIZE = 32
# The fast path gains nothing on a part that fails or is smaller than this many bytes. After the
# first few such attempts, one more is allowed each time that many bytes have been copied.
_MIN_PART_BYTES = 256
_INITIAL_ATTEMPT_COUNT = 16
# A larger copy is checked for shared containers, which could make its size exponential.
_MAX_UNCHECKED_BYTES = 100_000
_UNLIMITED_BYTES = 2**62
_MIN_UNNAMED_SECRET_LENGTH = 8
# A shorter member of an object such as `credentials` is a user or a region, unless it is named.
_MIN_UNNAMED_MEMBER_LENGTH = 20
_VALUE_KEY_SUFFIXES = ("value", "Value")

_encode_json = msgspec.json.Encoder().encode
_decode_json = msgspec.json.Decoder().decode
# A missing attribute is slow to look up on a pydantic model's class.
_is_secret_type = functools.lru_cache(maxsize=1024)(is_secret_type)
_get_name_masker = functools.lru_cache(maxsize=256)(WholeValueMasker)

type ValuePath = tuple[str | int, ...]


class Snapshot(msgspec.Struct, gc=False):
    """A JSON-safe copy of a value.

    Attributes:
        encoded: The copy as JSON, if the fast path produced it, which proves that it is exact.
        masked: The paths of masked secrets.
        cut: The paths at which the size or depth limit was reached.
        lost: The paths of values that JSON can only approximate.
        secrets: The masked values, so that they can be masked elsewhere too.
        partly_encoded: The copy with `msgspec.Raw` members, if the fast path produced only those.
    """

    value: Any
    encoded: bytes = b""
    masked: tuple[ValuePath, ...] = ()
    cut: tuple[ValuePath, ...] = ()
    lost: tuple[ValuePath, ...] = ()
    secrets: tuple[str, ...] = ()
    partly_encoded: Any = None

    if not TYPE_CHECKING:  # A type checker would otherwise accept any attribute name.

        def __getattr__(self, name: str) -> Any:
            """Decode `value` on first use. The journal needs only `get_encodable`."""
            if name != "value":
                raise AttributeError(name)
            self.value = _decode_json(self.encoded or _encode_json(self.partly_encoded))
            return self.value

    def __reduce__(self) -> tuple[Any, ...]:
        # The inherited method reads the slots directly, and fails if `value` is not yet decoded.
        return Snapshot, tuple(getattr(self, name) for name in self.__struct_fields__)

    def get_encodable(self) -> Any:
        """Return an object that msgspec encodes as the copy, without decoding any part of it."""
        if self.encoded:
            return msgspec.Raw(self.encoded)
        return self.value if self.partly_encoded is None else self.partly_encoded

    def get_value_at(self, path: ValuePath) -> Any:
        """Return the part of the copy at `path`."""
        return functools.reduce(operator.getitem, path, self.value)

    def compute_digest(self) -> str:
        canonical = msgspec.json.encode([self.value, ascii(self.secrets)], order="sorted")
        return hashlib.blake2b(canonical, digest_size=16).hexdigest()

    def __repr__(self) -> str:
        return f"Snapshot({self.value!r})"


def take_snapshot(value: Any, masker: Masker | None = None, limit: float = math.inf) -> Snapshot:
    """Copy `value`, masked and then truncated to about `limit` bytes. Never raises.

    Without a `masker`, only values of a secret type such as `SecretStr` are masked.
    """
    is_flat = is_flat_json_object(value)
    if encoded := _encode_plain_json(value, masker, limit, is_flat):
        if is_flat:
            return Snapshot(value.copy(), encoded)
        snapshot = Snapshot(None, encoded)
        del snapshot.value
        return snapshot
    builder = _SnapshotBuilder(value, masker, limit)
    snapshot = Snapshot(
        builder.copy_value(value, ()),
        b"",
        tuple(builder.masked),
        tuple(builder.cut),
        tuple(builder.lost),
        tuple(builder.secrets),
    )
    if builder.has_encoded_parts:
        snapshot.partly_encoded = snapshot.value
        del snapshot.value
    return snapshot


def _encode_plain_json(
    value: Any, masker: Masker | None, remaining_bytes: float, is_flat: bool = False
) -> bytes | None:
    """The fast path: return None unless `value` is plain JSON with nothing to mask or truncate."""
    try:
        if type(value) is str and len(value) > remaining_bytes:
            return None
        # Each member of a container takes at least two bytes.
        if not (is_flat or is_plain_json(value, remaining_bytes / 2)):
            return None
        encoded = _encode_json(value)
        if len(encoded) > remaining_bytes:
            return None
        if masker and masker.may_contain_secret(encoded):
            return None
        # msgspec encodes a non-finite float as null.
        if is_flat and encoded.find(b"null") >= 0 and not is_plain_json(value, math.inf):
            return None
    except Exception:
        return None  # The slow path locates the value that cannot be encoded.
    return encoded


def to_safe_text(text: str, masker: Masker | None, limit: int) -> str:
    """Mask `text`, truncate it to `limit` bytes, and replace lone surrogates."""
    if _is_plain_text(text, masker, limit):
        return text
    return _SnapshotBuilder(text, masker, limit).copy_text(text, ())


def _is_plain_text(text: str, masker: Masker | None, limit: float) -> bool:
    fits = len(text) <= limit and text.isascii()
    return fits and not (masker and masker.may_contain_secret(text))


def find_secrets(value: Any, masker: Masker) -> Masker:
    """Return a masker for the values of `masker` that occur anywhere in `value`."""
    if not masker.values.segments:
        return DEFAULT_MASKER
    snapshot = take_snapshot(value)
    encoded = _encode_json(snapshot.get_encodable())
    return masker.restrict_to_text("\n".join([encoded.decode(), *snapshot.secrets]))


def compute_fingerprint(value: Any) -> str:
    """Hash the JSON form and the secrets of `value`. The hash is stored, so it must be stable."""
    return take_snapshot(value).compute_digest()


def find_result_secrets(result: Any, masker: Masker) -> list[str]:
    """Return the values to mask in the `result` of a tool that returns a secret."""
    snapshot = take_snapshot({"secret": result}, masker)
    if isinstance(result, str | bytes | int):
        return list(snapshot.secrets)
    # Short members of a structure are metadata, such as `"token_type": "Bearer"`.
    long_values = [value for value in snapshot.secrets if len(value) >= _MIN_UNNAMED_SECRET_LENGTH]
    return [*long_values, *take_snapshot(result, masker).secrets]


def find_named_credentials(value: Any, names: frozenset[str], limit: int) -> list[str]:
    """Return the credentials that a name or a type reveals in the first `limit` bytes of `value`.

    Args:
        names: The secret names that a tool declares, beside the common ones.
    """
    masker = _get_name_masker(names)
    if _encode_plain_json(value, masker, limit, is_flat_json_object(value)):
        return []
    builder = _SnapshotBuilder(value, masker, limit)
    builder.min_member_length = _MIN_UNNAMED_MEMBER_LENGTH
    builder.copy_value(value, ())
    return [secret for secret in builder.secrets if len(secret) >= _MIN_UNNAMED_SECRET_LENGTH]


def take_result_snapshot(result: Any, masker: Masker, limit: float = math.inf) -> Snapshot:
    """Like `take_snapshot`, but also mask each secret where `result` repeats it, as in a link."""
    snapshot = take_snapshot(result, masker, limit)
    if not snapshot.secrets:
        return snapshot
    long_values = [value for value in snapshot.secrets if len(value) >= _MIN_UNNAMED_SECRET_LENGTH]
    copied_text = _encode_json(snapshot.get_encodable()).decode()
    found = DEFAULT_MASKER.with_values((), long_values).restrict_to_text(copied_text)
    return take_snapshot(result, masker.merge(found), limit) if found.values else snapshot


def _get_pair_name(mapping: dict[Any, Any], value_key: str) -> object:
    """Return the name in a pair such as `{"Name": ..., "Value": ...}` that has `value_key`."""
    prefix = value_key[: -len("value")]
    suffixes = ("Name", "Key") if value_key.endswith("Value") else ("name", "key")
    name = mapping.get(prefix + suffixes[0]) or mapping.get(prefix + suffixes[1])
    # A number beside a name such as "Chocolate Cookie" is a quantity or a price.
    is_quantity = type(mapping.get(value_key)) in (int, float) and type(name) is str and " " in name
    return None if is_quantity and value_key != "value" else name


def _is_option_without_value(option: str, next_argument: Any) -> bool:
    is_option_next = type(next_argument) is str and next_argument.startswith("-")
    return is_option_next or is_flag_option(option)


class _SnapshotBuilder:
    """The slow path, which visits each member that it cannot encode as part of a larger one.

    Attributes:
        has_encoded_parts: Whether the copy may hold `msgspec.Raw` objects.
        min_member_length: A shorter string in a masked object is in `secrets` only if it is named.
    """

    min_member_length = 0

    def __init__(self, root: Any, masker: Masker | None, limit: float) -> None:
        self.masker = masker
        self.remaining_bytes = min(limit, _UNLIMITED_BYTES)
        self._root = root
        self._sharing_check_threshold = self.remaining_bytes - _MAX_UNCHECKED_BYTES
        self._masked_containers: dict[int, Any] = {}
        self.masked: list[ValuePath] = []
        self.cut: list[ValuePath] = []
        self.lost: list[ValuePath] = []
        self.secrets: list[str] = []
        self.has_encoded_parts = False
        self._visited: dict[int, Any] = {}
        self._cycle_count = 0
        self._visits_once = False
        self._attempt_threshold = self.remaining_bytes + _INITIAL_ATTEMPT_COUNT * _MIN_PART_BYTES
        # The keys that are copied unchanged -> whether they may make their value a secret.
        self._known_keys: dict[str, bool] = {}

    def copy_value(self, value: Any, path: ValuePath) -> Any:
        value_type: type = type(value)
        masker = self.masker
        if value_type is str:
            if not _is_plain_text(value, masker, self.remaining_bytes):
                if masker and masker.has_secret_shape(value, get_field_name(path)):
                    return self._mask_secret(value, path)
                return self.copy_text(value, path)
            self.remaining_bytes -= len(value) + 3
            return value
        self.remaining_bytes -= 6
        if value is None or value_type is bool:
            return value
        if (value_type is int and value.bit_length() < _MAX_INTEGER_BITS) or (
            value_type is float and math.isfinite(value)
        ):
            is_secret = masker and masker.is_secret_number(value, path)
            return self._mask_secret(value, path) if is_secret else value
        if self.remaining_bytes < self._sharing_check_threshold:
            self._check_sharing()
        if (is_cycle := id(value) in self._visited) or len(path) > MAX_DEPTH:
            self._cycle_count += is_cycle
            self.cut.append(path)
            return _TRUNCATION_MARKER
        self._visited[id(value)] = value
        cycles_before = self._cycle_count
        try:
            if value_type is dict:
                if path and (part := self._encode_part(value, len(path))):
                    return msgspec.Raw(part)
                return self._copy_mapping(value, path)
            if value_type is list:
                return self._copy_sequence(value, path)
            if _is_secret_type(value_type):
                return self._mask_secret(value.get_secret_value(), path)
            self.lost.append(path)
            if isinstance(value, tuple):
                return self._copy_sequence(list(value), path, getattr(value, "_fields", ()))
            return self.copy_value(get_converter(value.__class__)(value), path)
        except Exception:
            self.lost.append(path)
            return format_placeholder(value)
        finally:
            # Objects in a cycle stay marked as visited, to avoid exponential time.
            if self._cycle_count == cycles_before and not self._visits_once:
                del self._visited[id(value)]

    def _check_sharing(self) -> None:
        self._sharing_check_threshold = -math.inf
        self._visits_once = exceeds_sharing_limit(self._root)

    def _encode_part(self, part: Any, depth: int) -> bytes | None:
        """Try the fast path for `part`, a dict or a batch of list items in the root value."""
        is_worthwhile = self.remaining_bytes < self._attempt_threshold or len(part) >= _BATCH_SIZE
        if not is_worthwhile or depth > _MAX_FAST_PATH_DEPTH:
            return None
        if self.remaining_bytes < self._sharing_check_threshold:
            self._check_sharing()
        if self._cycle_count or self._visits_once:
            return None
        if encoded := _encode_plain_json(part, self.masker, self.remaining_bytes):
            self.remaining_bytes -= len(encoded)
            self.has_encoded_parts = True
        if not encoded or len(encoded) < _MIN_PART_BYTES:
            self._attempt_threshold -= _MIN_PART_BYTES
        return encoded

    def copy_text(self, text: str, path: ValuePath) -> str:
        remaining_bytes = max(self.remaining_bytes, 0)
        scanned = text[: int(min(len(text), remaining_bytes + _MASK_LOOKAHEAD))]
        redacted = self.masker.mask_text(scanned, get_field_name(path)) if self.masker else scanned
        if redacted != scanned:
            self.masked.append(path)
        if len(scanned) < len(text):
            remaining_bytes = min(remaining_bytes, max(len(redacted) - _MASK_LOOKAHEAD, 0))
        encoded = redacted.encode(errors="replace")
        self.remaining_bytes -= len(encoded) + 3
        if len(encoded) > remaining_bytes:
            self.cut.append(path)
            return encoded[: int(remaining_bytes)].decode(errors="ignore") + _TRUNCATION_MARKER
        if not redacted.isascii() and (decoded := encoded.decode()) != redacted:
            self.lost.append(path)
            return decoded
        return redacted

    def _copy_mapping(self, mapping: dict[Any, Any], path: ValuePath) -> dict[str, Any]:
        copy = {}
        for key, value in mapping.items():
            if self.remaining_bytes <= 0:
                self.cut.append(path)
                break
            may_name_secret = self._known_keys.get(key) if type(key) is str else None
            if may_name_secret is None:
                name = self._copy_key(key, path)
            else:
                name = key
                self.remaining_bytes -= len(key) + 3
            if may_name_secret is False:
                copy[name] = self.copy_value(value, (*path, name))
                continue
            effective_name: object = name
            if name.endswith(_VALUE_KEY_SUFFIXES) and not self._is_secret(name, value):
                effective_name = _get_pair_name(mapping, name)
            copy[name] = self._copy_named_value(effective_name, value, (*path, name))
        return copy

    def _copy_key(self, key: Any, path: ValuePath) -> str:
        name = self.copy_value(key, path)
        if not isinstance(name, str):
            self.lost.append(path)
            is_scalar = type(name) in SCALAR_TYPES
            return str(name if is_scalar else _decode_json(_encode_json(name)))
        # Whether a key that has the shape of a secret is masked depends on `path`.
        if type(key) is str and name == key and not (self.masker and may_have_shape(key)):
            is_candidate = self.masker is not None and self.masker.may_name_secret(key)
            self._known_keys[key] = is_candidate or key.endswith(_VALUE_KEY_SUFFIXES)
        return name

    def _copy_named_value(self, name: object, value: Any, path: ValuePath) -> Any:
        # `has_password: true` and `token: null` reveal nothing.
        if value is not None and not isinstance(value, bool) and self._is_secret(name, value):
            return self._mask_secret(value, path)
        return self.copy_value(value, path)

    def _is_secret(self, name: object, value: Any) -> bool:
        masker = self.masker
        if type(name) is bytes:
            name = name.decode("latin-1")  # As in the raw headers of ASGI and httpx.
        return type(name) is str and masker is not None and masker.is_secret_field(name, value)

    def _copy_sequence(
        self, items: list[Any], path: ValuePath, names: Sequence[object] = ()
    ) -> list[Any]:
        if not names and len(items) == 2 and path and type(path[-1]) is int:
            names = None, items[0]  # A (name, value) pair in a list, such as a header.
        copy: list[Any] = []
        index = 0
        while index < len(items):
            if self.remaining_bytes <= 0:
                self.cut.append(path)
                break
            if names:
                copy.append(self._copy_named_value(names[index], items[index], (*path, index)))
            elif index and type(option := items[index - 1]) is str and option[:2] == "--":
                name = None if _is_option_without_value(option, items[index]) else option
                copy.append(self._copy_named_value(name, items[index], (*path, index)))
            elif index % _BATCH_SIZE == 0 and (
                batch := self._encode_part(items[index : index + _BATCH_SIZE], len(path) + 1)
            ):
                # Without its brackets, the batch is encoded as consecutive items of `copy`.
                copy.append(msgspec.Raw(batch[1:-1]))
                index += _BATCH_SIZE - 1
            else:
                copy.append(self.copy_value(items[index], (*path, index)))
            index += 1
        return copy

    def _mask_secret(self, secret: Any, path: ValuePath) -> str:
        self.masked.append(path)
        if type(secret) is str and secret.isascii():
            self._add_secret(secret)
            return MASK
        if id(secret) in self._masked_containers:
            return MASK
        if self.masker and type(secret) not in SCALAR_TYPES:
            self._masked_containers[id(secret)] = secret
        inner = take_snapshot(secret)
        self.secrets += inner.secrets
        pending = [(inner.value, True)]
        for value, has_secret_name in pending:
            if isinstance(value, dict):
                pending += [(item, self._is_secret(name, item)) for name, item in value.items()]
            elif isinstance(value, list):
                pending += [(item, has_secret_name) for item in value]
            # A number such as a token's `expires_in` is not a secret: any amount could equal it.
            elif (has_secret_name and type(value) in (str, int, float)) or (
                type(value) is str and len(value) >= self.min_member_length
            ):
                self._add_secret(str(value))
        return MASK

    def _add_secret(self, secret: str) -> None:
        # "Bearer abc" is a secret, and so is "abc".
        self.secrets += secret, secret.rpartition(" ")[2]
