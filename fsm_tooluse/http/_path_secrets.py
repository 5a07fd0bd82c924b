"""Detects credentials in the path of a client's request, such as a bot token or a webhook key.

Nothing marks such a segment, and masking a resource id would prevent its request's replay. The
evidence is how random the segment is, what precedes it, and whether the request has another
credential: if it has none, only its URL can authorize it.
"""

import re

from fsm_tooluse._redaction.secret_shapes import find_webhook_keys

_WEBHOOK_WORD = re.compile(
    r"hook|\bbots?(?![a-z])|trigger|callback|incoming|ingest|\bping\b|\bpush\b"
)
_UUID = re.compile(r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}", re.IGNORECASE)
# Letters of both cases, in an order that a name such as getUserProfileSettings does not have.
_MIXED_CASE_KEY = re.compile(
    r"(?=.*[a-z])(?=.*[A-Z])(?=(?:\D*+\d++[A-Za-z]){2}|(?:.*?[a-z\d][A-Z][A-Z\d]){2}).{20,}"
)
_RANDOM_RUN = re.compile(r"(?<![A-Za-z\d])(?=(?:[A-Za-z]*+\d++[A-Za-z]){2})[A-Za-z\d]{16}")
# Unlike a name such as customer-17, it has a letter directly after a digit.
_SHORT_KEY = re.compile(r".*\d[A-Za-z]")
# An id with a type prefix, as in ch_3MmlLr, or a file name.
_RESOURCE_NAME = re.compile(r"[a-z]{2,8}_[A-Za-z\d]+|.*\.[a-z][a-z\d]{1,4}")
_COLLECTION_NAME = re.compile(r"[A-Za-z_-]+s")
# A segment after one of these is an id, however random it is.
_RESOURCE_TYPE = re.compile(
    r"_(?:doc|create|update)|(?:account|article|blob|booking|cart|comment|commit|contact|customer"
    r"|device|document|group|id|invoice|issue|item|job|member|object|order|payment|post|product"
    r"|profile|project|record|run|shipment|task|team|tenant|ticket|trace|transaction|tx|user)s?",
    re.IGNORECASE,
)
_TIME_OR_VERSION = re.compile(r"\d{4}-\d\d-\d\dT[\d:.%AZ+-]*|v\d+(?:alpha|beta)\d*")
_CANDIDATE = re.compile(r"[\dA-Z]")
_MIN_KEY_LENGTH = 6
_MAX_INSPECTED_LENGTH = 200


def find_path_secrets(origin: str, path: str, *, has_credentials: bool) -> list[str]:
    """Return the segments of `path` to mask.

    Args:
        has_credentials: Whether the request has a credential in a header or in its query.
    """
    if keys := find_webhook_keys(path):
        return keys
    previous = ""
    follows_webhook_word = bool(_WEBHOOK_WORD.search(origin))
    for segment in path.split("/"):
        follows_webhook_word = follows_webhook_word or bool(_WEBHOOK_WORD.search(segment.lower()))
        if len(segment) >= _MIN_KEY_LENGTH and _CANDIDATE.search(segment):
            text = segment[:_MAX_INSPECTED_LENGTH]
            if follows_webhook_word:
                is_key = _MIXED_CASE_KEY.match(text) if has_credentials else _may_be_key(text)
                is_key = is_key and not (has_credentials and _RESOURCE_NAME.fullmatch(segment))
            else:
                is_key = not has_credentials and _is_unguessable(text, previous)
            if is_key:
                keys.append(segment)
        previous = segment
    return keys


def _may_be_key(segment: str) -> bool:
    if _TIME_OR_VERSION.fullmatch(segment):
        return False
    return bool(_SHORT_KEY.match(segment) or _MIXED_CASE_KEY.match(segment))


def _is_unguessable(segment: str, previous: str) -> bool:
    """Whether `segment` is random, and is not the id of a member of the collection `previous`."""
    if _UUID.fullmatch(segment) or _RESOURCE_TYPE.fullmatch(previous):
        return not previous
    is_member = _COLLECTION_NAME.fullmatch(previous)
    if _RESOURCE_NAME.fullmatch(segment) and (is_member or "." in segment):
        return False
    return bool(_MIXED_CASE_KEY.match(segment) or (_RANDOM_RUN.search(segment) and not is_member))
