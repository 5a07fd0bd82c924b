"""Selects what to mask in the arguments that an approver reads."""

import re
from typing import Any

from fsm_tooluse._redaction import Masker, WholeValueMasker
from fsm_tooluse._serialization.snapshot import find_secrets, take_snapshot

# A caller could hide any text from the approver by also passing it as a password. So a copy of a
# secret is masked only if it is one long word, and is not an amount.
_MASKABLE_COPY = re.compile(r"(?![-+]?[\d.,]{,12}\Z)[^\s;&|`<>()]{8,}")
# An inherited secret has lost its name, and one of this format may be a bank account.
_ACCOUNT_IDENTIFIER = re.compile(r"[A-Z\d./-]+")


def build_approval_preview(arguments: Any, call_masker: Masker) -> Any:
    """Return a JSON-safe copy of `arguments`, with credentials and their copies masked."""
    names = call_masker.names
    credentials = call_masker.credentials
    named_secrets = take_snapshot(arguments, WholeValueMasker(names, credentials)).secrets
    inherited_secrets = set(find_secrets(arguments, call_masker).values).difference(
        take_snapshot(arguments, Masker(names)).secrets
    )
    unnamed_secrets = [
        each for each in inherited_secrets if not _ACCOUNT_IDENTIFIER.fullmatch(each)
    ]
    copies = filter(_MASKABLE_COPY.fullmatch, [*named_secrets, *unnamed_secrets])
    return take_snapshot(arguments, WholeValueMasker(names, credentials, list(copies))).value
