"""The stored format of a call, as `ToolContext.to_json` writes it.

Enums, dataclasses and pydantic models are restored as plain values unless their class is imported.
"""

from collections.abc import Callable, Mapping
from operator import attrgetter
from typing import Any

from fsm_tooluse._core.errors import ToolError
from fsm_tooluse._core.response import Headers, Response
from fsm_tooluse._core.states import ToolState
from fsm_tooluse._core.transition import Transition
from fsm_tooluse._redaction import Masker
from fsm_tooluse._serialization import lossless
from fsm_tooluse._serialization.snapshot import find_secrets

_VERSION = 1

# Stored name -> `ToolContext` attribute. An attribute that is not listed here is not saved.
_ATTRIBUTES = {
    "id": "id",
    "tool_name": "tool_name",
    "arguments": "arguments",
    "given": "raw_arguments",
    "scope": "scope",
    "effect": "effect",
    "deadline": "deadline",
    "idempotency_key": "idempotency_key",
    "parent_id": "parent_id",
    "replay_of": "replay_of",
    "fallback_for": "fallback_for",
    "step": "step",
    "upstream": "upstream",
    "state": "state",
    "attempts": "attempts",
    "result": "result",
    "response": "response",
    "error": "error",
    "stop_reason": "stop_reason",
    "maybe_executed": "maybe_executed",
    "unsafe_to_repeat": "unsafe_to_repeat",
    "history": "history",
    "repairs": "repairs",
    "awaiting_approval": "awaiting_approval",
    "decided_by": "decided_by",
    "expires_at": "expires_at",
    "time_limit": "time_limit",
    "fallbacks": "fallbacks",
    "waits_for_breaker": "waits_for_breaker",
}
# These are omitted unless set, so that a call without them is also readable by release 0.1.0.
_OPTIONAL_ATTRIBUTES = {
    "execution_id": "execution_id",
    "duplicate_of": "duplicate_of",
    "cached": "is_cached_result",
    "bound_context": "bound_context",
    "reconciled": "reconciled_error",
    "instance": "instance_digest",
    "key_record": "key_record_id",
}
_ALL_ATTRIBUTES = _ATTRIBUTES | _OPTIONAL_ATTRIBUTES
# For any other name, a false value of one of these types is the attribute's default.
_REQUIRED_NAMES = frozenset({"arguments", "result", "history"})
_OMITTED_TYPES = frozenset({type(None), bool, list, tuple})

_get_attribute_values = attrgetter(*_ATTRIBUTES.values())


def encode_call(call: object, masker: Masker) -> str:
    """Serialize a `ToolContext`, with the secrets of `masker` that its values already contain."""
    return lossless.dumps(_build_saved_call(call, masker))


def encode_compact_call(call: object, masker: Masker) -> str:
    """`encode_call`, without defaults or a second copy of the arguments. 0.1.0 cannot read it."""
    saved = _build_saved_call(call, masker)
    raw_arguments = saved.pop("given")
    text = lossless.dumps(
        {
            name: value
            for name, value in saved.items()
            if name in _REQUIRED_NAMES or value or type(value) not in _OMITTED_TYPES
        }
    )
    if lossless.is_same_value(saved["arguments"], raw_arguments):
        return text
    return f'{text.removesuffix("}")},"given":{lossless.dumps(raw_arguments)}}}'


def _build_saved_call(call: object, masker: Masker) -> dict[str, Any]:
    saved = dict(zip(_ATTRIBUTES, _get_attribute_values(call), strict=True))
    for name, attribute in _OPTIONAL_ATTRIBUTES.items():
        if value := getattr(call, attribute):
            saved[name] = value
    saved["state"] = saved["state"].value
    saved["error"] = saved["error"] and saved["error"].to_dict()
    saved["history"] = [_encode_transition(transition) for transition in saved["history"]]
    saved["response"] = saved["response"] and _encode_response(saved["response"], masker)
    secrets = find_secrets([saved["given"], saved["scope"], saved["result"]], masker)
    has_secrets = bool(secrets.values.segments)
    saved["secret_names"] = sorted(masker.names)
    saved["secret_values"] = sorted(secrets.values) if has_secrets else []
    saved["credentials"] = sorted(secrets.credentials) if has_secrets else []
    return {"v": _VERSION, **saved}


def decode_call[Call](text: str | bytes, call_class: Callable[..., Call]) -> Call:
    """Deserialize the output of either encoder. Raise ValueError for any other `text`."""
    try:
        saved = lossless.loads(text)
        if (version := saved.pop("v")) != _VERSION:
            raise ValueError(f"unsupported format version {version}; upgrade fsm_tooluse")
        saved["state"] = ToolState(saved["state"])
        if "given" not in saved:
            saved["given"] = lossless.loads(text)["arguments"]
        if error := saved.get("error"):
            saved["error"] = ToolError.from_dict(error).copy(
                tool_name=saved["tool_name"], call_id=saved["id"]
            )
        saved["history"] = [_decode_transition(row) for row in saved["history"]]
        saved["response"] = saved.get("response") and _decode_response(saved["response"])
        secret_names = saved.pop("secret_names", ())
        secret_values = saved.pop("secret_values", ())
        credentials = saved.pop("credentials", ())
        attributes = {_ALL_ATTRIBUTES[name]: value for name, value in saved.items()}
        if secret_names or secret_values:
            attributes["base_masker"] = Masker(secret_names, credentials, secret_values)
        return call_class(**attributes)
    except (AttributeError, KeyError, TypeError, ValueError) as cause:
        raise ValueError(f"text is not a valid saved call: {cause!r}") from cause


def _encode_transition(transition: Transition) -> list[Any]:
    row = [
        transition.seq,
        transition.source.value,
        transition.dest.value,
        transition.trigger,
        transition.ts,
        transition.attempt,
        transition.reason,
        transition.delay,
    ]
    return [*row, transition.error.to_dict()] if transition.error else row


def _decode_transition(row: list[Any]) -> Transition:
    seq, source, dest, trigger, ts, attempt, reason, delay, *errors = row
    error = ToolError.from_dict(errors[0]) if errors else None
    return Transition(
        seq, ToolState(source), ToolState(dest), trigger, ts, attempt, reason, delay, error
    )


def _encode_response(response: Response, masker: Masker) -> dict[str, Any]:
    # A server may echo the tool's credentials, which must not be saved with the call.
    return {
        "status": response.status,
        "headers": {name: masker.mask_values(value) for name, value in response.headers.items()},
        "body": masker.mask_values(response.body.decode(errors="surrogateescape")),
        "url": masker.mask_values(response.url),
        "redirected": response.redirected,
    }


def _decode_response(saved: Mapping[str, Any]) -> Response:
    return Response(
        status=saved["status"],
        headers=Headers(saved["headers"].items()),
        body=saved["body"].encode(errors="surrogateescape"),
        url=saved["url"],
        redirected=saved["redirected"],
    )
