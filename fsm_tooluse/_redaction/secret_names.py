"""Names that identify secrets, and a fast prefilter for text that may contain one."""

import re
from collections.abc import Callable, Sequence
from functools import lru_cache

from fsm_tooluse._redaction import secret_shapes
from fsm_tooluse._redaction.text_matcher import Matcher, compile_matcher, encode_for_matcher

# Patterns over normalized names. "~" marks where a separator may occur between words.
_SECRET_SUFFIXES = (
    r"pass~word(?:s|\d+|hash|confirm(?:ation)?|old|new|value|plain(?:text)?)?|passwd|pass~phrase"
    r"|pwd|secret(?:s|string|value)?|(?:api~key|(?:access|auth|api|refresh)~token)(?:\d|value)"
    r"|credentials?|authorization|cookies?|jwt|(?:db|user|admin|smtp|ftp|proxy)~pass"
    r"|(?:api|access|secret|private|signing|auth|subscription|license|encryption|session|master"
    r"|app|application|client|consumer|developer|admin|service|account|webhook|hmac|aes|ssh|deploy"
    r"|decryption|recovery|stripe|openai|anthropic|sendgrid|mailgun|twilio|aws)~keys?"
    r"|private~key~(?:pem|data)|mnemonic~phrase|(?:seed|recovery)~phrase|pass~code"
    r"|(?:card|cc)~(?:number|num|no)s?|(?:cvv|cvc)2?|card~verification~value"
    r"|(?:otp|mfa|2fa|two~factor|one~time|verification|security|sms|auth|authorization|recovery"
    r"|backup|cvv|cvc)~codes?|otp"
)
# Masked in logs, but shown to an approver, who must see whom a payment or a change affects.
_PERSONAL_SUFFIXES = (
    r"ssn|social~security(?:~(?:number|no))?|(?:national|tax|taxpayer)~id(?:~number)?|aadhaar"
    r"|(?:passport|national~insurance|drivers?~licen[cs]e|account|routing|iban|ssn|aadhaar)"
    r"~(?:number|num|no)s?|iban|sort~code"
)
_EXACT_NAMES = "x?auth|pass|bearer"
_QUERY_NAMES = "(?:ws|user)?key|app~id|sig|signature|x~amz~signature"
# A name that ends in "token" is secret unless one of these words directly precedes it.
_NON_SECRET_TOKEN_PREFIXES = (
    "nextpage|page|paging|pagination|next|prev|previous|continuation|cursor|sync"
    "|idempotency|max|min|per|stop|eos|bos|pad"
)

_SECRET_NAME = re.compile(f"(?:{_SECRET_SUFFIXES}|token)$|^(?:{_EXACT_NAMES})$".replace("~", ""))
_SECRET_QUERY_NAME = re.compile(_QUERY_NAMES.replace("~", ""))
# Matches whole words only, since "admin" ends in "min" and "developer" in "per".
_NON_SECRET_NAME = re.compile(
    rf"(?:^|[\W_]|(?<=[a-z0-9])(?=[A-Z]))(?i:(?:{_NON_SECRET_TOKEN_PREFIXES})[\W_]*token)$"
)
# An ISSN identifies a periodical.
_PERSONAL_NAME = re.compile(f"(?:{_PERSONAL_SUFFIXES})(?<!issn)$".replace("~", ""))
# These names are secret only with a matching value: a `pin` may be a GPIO pin, and most names that
# end in "key" identify a record.
_PIN_NAME = re.compile(r"(?:^|[\W_]|(?<=[a-z])(?=P))(?i:pin(?:[_-]?(?:code|number))?)$")
_PIN = re.compile(r"[0-9]{4,8}")
_KEY_NAME = re.compile(r"[A-Za-z0-9](?:[_.-](?i:key)|Key)$")
_LOOKUP_KEY_NAME = re.compile(
    r"(?:idempoten(?:cy|ce|t)|dedupe?|deduplication|public|publishable|site|cache|sort|partition"
    r"|shard|hash|range|primary|foreign|unique|lookup|row|record|item|entity|object|s3|blob|file"
    r"|storage|bucket|routing|ordering|message|group|project|issue|order|request|lock|redis|page"
    r"|next|start|end|last|evaluated|continuation|cursor|resource|document|thread|flag)key$"
)
_NON_SECRET_RESULT_VERBS = re.compile(
    r"(?i:is|has|check|validate|verify|revoke|delete|remove|set|store|save|put|send|count)(?![a-z])"
)
# A command-line option such as --show-token takes no value.
_FLAG_OPTION = re.compile(
    r"--(?:no|ask|prompt|show|hide|print|include|exclude|skip|ignore|allow|require|enable|disable"
    r"|without|generate)-"
)
_TOOL_NAME_QUALIFIER = re.compile(
    r"(?:[_-](?:for|by|from)[_-]|(?:For|By|From)[A-Z]).*|[_-]?[vV]\d+$"
)
_NON_ALPHANUMERIC = re.compile(r"[\W_]+")

# What follows a name in text that assigns it a value. It is valid for both regex engines.
ASSIGNMENT_OPERATOR = r"""(?:\\*["'”’\]])?[ \t]*(?:=>|[:=：]|%3[Dd])"""

# A separator between words, in plain text or in encoded JSON.
_JSON_ESCAPE = r"\\[bfnrt]|\\u[0-9a-f]{4}"
_SEPARATOR = f"(?:[^a-z0-9]|{_JSON_ESCAPE})"


@lru_cache(maxsize=4096)
def normalize_name(name: str) -> str:
    """Map `api_key`, `API-Key` and `apiKey` to one spelling."""
    return _NON_ALPHANUMERIC.sub("", name).lower()


def get_field_name(path: Sequence[object]) -> str:
    """Return the last key in `path`. A generic key is qualified by its parent: `card.number`."""
    names = [segment for segment in path if type(segment) is str]
    return ".".join(names[-2:] if names[-1:] == ["number"] else names[-1:])


@lru_cache(maxsize=4096)
def is_credential_name(name: str) -> bool:
    return bool(_SECRET_NAME.search(normalize_name(name))) and not _NON_SECRET_NAME.search(name)


@lru_cache(maxsize=4096)
def is_common_secret_name(name: str) -> bool:
    return is_credential_name(name) or bool(_PERSONAL_NAME.search(normalize_name(name)))


@lru_cache(maxsize=4096)
def get_value_check(name: str) -> Callable[[str], object] | None:
    """Return the check that makes a value under `name` a secret, if that depends on the value."""
    if _PIN_NAME.search(name):
        return _PIN.fullmatch
    if _KEY_NAME.search(name) and not _LOOKUP_KEY_NAME.search(normalize_name(name)):
        return secret_shapes.is_random_token
    return None


def is_flag_option(option: str) -> bool:
    """Return whether the argument after the command-line `option` is not that option's value."""
    return "=" in option or bool(_FLAG_OPTION.match(option))


def is_secret_query_name(name: str) -> bool:
    """Return whether `name` is secret as a URL query parameter, although not elsewhere."""
    return bool(_SECRET_QUERY_NAME.fullmatch(normalize_name(name)))


@lru_cache(maxsize=4096)
def is_secret_source(tool_name: str) -> bool:
    """Return whether a tool named `tool_name`, such as `get_access_token`, returns a secret."""
    name = _TOOL_NAME_QUALIFIER.sub("", tool_name.rpartition(".")[2])
    return is_common_secret_name(name) and not _NON_SECRET_RESULT_VERBS.match(name)


def may_assign_secret(text: str, declared_names: frozenset[str]) -> bool:
    """Prefilter: False guarantees that no name before an `ASSIGNMENT_OPERATOR` can be secret."""
    normalized = text.replace("_", "").replace("-", "").lower()
    return _compile_assignment_prefilter(declared_names)(encode_for_matcher(normalized))


@lru_cache(maxsize=256)
def _compile_assignment_prefilter(declared_names: frozenset[str]) -> Matcher:
    names = [_SECRET_SUFFIXES, _PERSONAL_SUFFIXES, _EXACT_NAMES, _QUERY_NAMES, *declared_names]
    names.append("token|key|pin(?:code|number)?")
    return compile_matcher(f"(?i)(?:{'|'.join(names)}){ASSIGNMENT_OPERATOR}".replace("~", ""))


@lru_cache(maxsize=256)
def compile_prefilter(declared_names: frozenset[str]) -> Matcher:
    """Compile a predicate that is true for all text with a secret that a name or format reveals."""
    # Paginated responses have keys such as "next_page_token", which must stay on the fast path.
    prefixes = [*_NON_SECRET_TOKEN_PREFIXES.split("|"), "next_page"]
    exempt_prefixes = [f'"{prefix}{separator}' for prefix in prefixes for separator in ("", "_")]
    names = [
        _SECRET_SUFFIXES,
        _PERSONAL_SUFFIXES,
        rf"(?:^|{_SEPARATOR})(?:{_EXACT_NAMES})",
        rf"(?:[?&]|\\u0026)~(?:{_QUERY_NAMES})",
        r"pin(?:[_-]?(?:code|number))?|[a-z0-9](?:[_.-]key|(?-i:Key))",
    ]
    alternatives = [
        rf"(?:{'|'.join(names)})(?:[^a-z0-9]|$)",
        rf"(?:^|{_SEPARATOR}|%[0-9a-f]{{2}})(?-i:{secret_shapes.WORD_PREFILTER})",
        # The digits of a decimal fraction must not match.
        rf"(?:^|[^a-z0-9.]|{_JSON_ESCAPE}|%[0-9a-f]{{2}})(?:{secret_shapes.NUMBER_PREFILTER})",
        f"(?-i:{secret_shapes.TEXT_PREFILTER})",
        rf'token(?:[^a-z0-9"]|$)|{_build_negative_lookbehind(exempt_prefixes)}token"',
        r""":(?:\\*/){2}[^ /#"']+@""",
        *map("~".join, declared_names),
    ]
    pattern = "|".join(alternatives).replace("~", f"{_SEPARATOR}*")
    return compile_matcher(f"(?i){pattern}")


def _build_negative_lookbehind(words: list[str]) -> str:
    """Emulate `(?<!word)` for each of `words`, for a regex engine without lookbehind."""
    stems_by_ending: dict[str, list[str]] = {}
    for word in words:
        stems_by_ending.setdefault(word[-1], []).append(word[:-1])
    longer = [
        _build_negative_lookbehind(stems) + last
        for last, stems in stems_by_ending.items()
        if all(stems)
    ]
    return f"(?:{'|'.join(['^', '[^' + ''.join(stems_by_ending) + ']', *longer])})"
