"""Values that are secrets under any name: token formats, private keys, card and account numbers."""

import re
from collections.abc import Iterator

from fsm_tooluse._redaction.text_matcher import compile_matcher, encode_for_matcher

# Each pattern is valid both for `re` and for the prefilter's engine, which has no lookaround.
_TOKEN_FORMATS = (
    r"(?:[sr]k_(?:live|test)|whsec)_[A-Za-z0-9]{10,}",  # Stripe
    r"sk-(?:(?:proj|ant|svcacct|admin|or)-[\w-]{20,}|[A-Za-z0-9]{32,})",  # OpenAI, Anthropic
    r"(?:gh[pousr]|npm|hf|gsk|shp(?:at|ca|pa|ss)|dop_v1|lin_api|ntn)_[A-Za-z0-9]{20,}",
    r"(?:github_pat_|glpat-|pypi-AgE|hvs\.|ya29\.|GOCSPX-|sq0(?:atp|csp)-|AIza)[\w-]{20,}",
    r"(?:xox[abeprs]|xapp)-[0-9][\w-]{10,}",  # Slack
    r"A[KS]IA[A-Z0-9]{16}",  # AWS
    r"SG\.[\w-]{16,}\.[\w-]{16,}",  # SendGrid
    r"[0-9]{8,10}:AA[\w-]{30,}",  # Telegram
    r"eyJ[\w-]{8,}\.eyJ[\w-]{2,}\.[\w-]*",  # JSON Web Token
)
_PRIVATE_KEY_LABEL = r"[A-Z0-9 ]{0,20}PRIVATE KEY(?: BLOCK)?-----"
_WEBHOOK_PATH = r"/bot[0-9]+(?::|%3A)|/services/T\w+/B\w+/|/webhooks/[0-9]+/"
_WEBHOOK_KEY = re.compile(rf"(?:{_WEBHOOK_PATH})([\w-]{{16,}})")
# No collection name precedes these segments, so a random value there is not a resource id.
_KEY_PATH = r"/(?:v[0-9]+|(?:api|access|auth)?[_-]?(?:[Kk]ey|[Tt]oken)|secret)/"
_SOCIAL_SECURITY_NUMBER = r"[0-9]{3}-[0-9]{2}-[0-9]{4}"
_IBAN_COUNTRIES = (
    "A[DELTZ]|B[AEGHRY]|C[HRYZ]|D[EKO]|E[EGS]|F[IOR]|G[BEILRT]|H[RU]|I[ELQST]|JO|K[WZ]|L[BCITUV]"
    "|M[CDEKRTU]|N[LO]|P[KLST]|QA|R[OSU]|S[ACEIKMV]|T[LNR]|UA|V[AG]|XK"
)

_SHAPE = re.compile(
    rf"(?P<private_key>-----BEGIN {_PRIVATE_KEY_LABEL}(?s:.*?)(?:-----END {_PRIVATE_KEY_LABEL}|\Z))"
    rf"|(?:{_WEBHOOK_PATH})(?P<webhook>[\w-]{{16,}})"
    rf"|{_KEY_PATH}(?P<path_key>[\w-]{{16,}}+)(?![.:])"
    r"|(?:(?<![\w-])|(?<=\\[nrt])|(?<=%[0-9A-F]{2}))"
    rf"(?:(?P<token>{'|'.join(_TOKEN_FORMATS)})"
    # A number that is part of a decimal fraction, a path or a longer id is something else.
    r"|(?<![./])(?:"
    r"(?P<card>[2-6][0-9]{12,18}+|[2-6][0-9]{3}(?P<gap>[ -])"
    r"(?:[0-9]{6}(?P=gap)[0-9]{4,5}|[0-9]{4}(?P=gap)[0-9]{4}(?P=gap)[0-9]{4}))"
    rf"|(?P<ssn>{_SOCIAL_SECURITY_NUMBER})"
    rf"|(?P<iban>(?:{_IBAN_COUNTRIES})[0-9]{{2}}"
    r"(?:[A-Z0-9]{11,30}|(?: [A-Z0-9]{4}){2,7}(?: [A-Z0-9]{1,3})?))"
    r")(?![\w-]|\.[0-9]))",
    re.ASCII,
)
# Visa, Mastercard, American Express, Diners Club, JCB, Discover, UnionPay and Mir. Their rare
# 19-digit numbers are left out, because 64-bit ids have that length.
_ISSUED_CARD_NUMBER = re.compile(
    r"(?=.{16}$)(?:4|5[1-5]|2[2-7]|35|6[0245])|3[47].{13}$|3[068].{12}$"
)
_RANDOM_TOKEN = re.compile(r"(?=(?:\D*+\d++[A-Za-z]){2}|(?:.*?[a-z][A-Z]{2}){2})[\w.~+/=-]{16,}")
_UUID = re.compile(r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}", re.IGNORECASE)

_CARD_NAME = re.compile(r"card|(?:^|[\W_])(?:pan|cc)(?:$|[\W_])", re.IGNORECASE)
_IDENTIFIER_NAME = re.compile(
    r"(?:(?:^|[\W_]|(?-i:(?=[A-Z])))(?:u?u?id|ref|key|sku|ean|upc|gtin|isbn|imei|seed|nonce|ts)"
    r"|order|invoice|tracking|reference|serial|ticket|transaction|shipment|booking|receipt|barcode"
    r"|part|phone|timestamp|offset|sequence|version|hash|amount|total|count|size|bytes)"
    r"s?[\W_]*(?:number|num|no|code)?s?$",
    re.IGNORECASE,
)
# `token` qualifies because a secret token has already been masked by its name.
_CURSOR_NAME = re.compile(r"(?:cursor|token|page|next|after|before|marker)$", re.IGNORECASE)
_PRECEDING_NAME = re.compile(r"""(?<![\w-])([\w-]++)(?:\\*["'])?(?: ?[:=] ?| ?#| )(?:\\*["'])?\Z""")
_MAX_NAME_LENGTH = 60

# For the prefilter. A match of the first two follows a character that is not a letter or a digit.
WORD_PREFILTER = "|".join([*_TOKEN_FORMATS, rf"(?:{_IBAN_COUNTRIES})[0-9]{{2}} ?[A-Z0-9]{{4}}"])
NUMBER_PREFILTER = (
    r"[2-6][0-9]{3}(?:[0-9]{9}|[ -][0-9]{4}(?:[0-9]{2})?[ -][0-9]{4})|" + _SOCIAL_SECURITY_NUMBER
)
TEXT_PREFILTER = rf"PRIVATE KEY|(?:{_WEBHOOK_PATH}|{_KEY_PATH})[\w-]{{16}}"
_ANY_PREFILTER = f"{WORD_PREFILTER}|{NUMBER_PREFILTER}|{TEXT_PREFILTER}"
# The length of a Social Security number, the shortest format.
_MIN_SHAPE_LENGTH = 11


def may_have_shape(text: str) -> bool:
    """Prefilter for `find_shape_spans`: False guarantees that it finds nothing."""
    is_long_enough = len(text) >= _MIN_SHAPE_LENGTH
    return is_long_enough and compile_matcher(_ANY_PREFILTER)(encode_for_matcher(text))


def find_shape_spans(text: str, name: str = "") -> Iterator[tuple[int, int]]:
    """Yield the start and end offsets of each value in `text` that has the format of a secret.

    Args:
        name: The name under which `text` is stored. An order id or a page token can have such a
            format by chance, so a name, or the word before the value, can exempt it.
    """
    if not may_have_shape(text):
        return
    for match in _SHAPE.finditer(text):
        kind = match.lastgroup or ""
        start, end = match.span(kind)
        if end - start == len(text):
            value_name = name[-_MAX_NAME_LENGTH:]
        else:
            preceding = _PRECEDING_NAME.search(text, max(start - _MAX_NAME_LENGTH, 0), start)
            value_name = preceding[1] if preceding else ""
        if _is_secret_match(kind, match[kind], value_name):
            yield start, end


def find_webhook_keys(path: str) -> list[str]:
    """Return the Telegram, Slack and Discord keys in `path`. Other keys look like resource ids."""
    return _WEBHOOK_KEY.findall(path)


def is_random_token(value: str) -> bool:
    """Return whether `value` mixes characters as a generated key does. A UUID is an id."""
    return bool(_RANDOM_TOKEN.fullmatch(value[:200])) and not _UUID.search(value[:200])


def _is_secret_match(kind: str, value: str, name: str) -> bool:
    if kind == "path_key":
        return is_random_token(value)
    if kind == "token":
        is_cursor = value.startswith("eyJ") and name.lower() != "token"
        return not (is_cursor and _CURSOR_NAME.search(name))
    if kind in ("private_key", "webhook"):
        return True
    compact = value.replace(" ", "").replace("-", "")
    if kind == "card" and _CARD_NAME.search(name):
        return _passes_luhn_check(compact)
    if _IDENTIFIER_NAME.search(name) or _CURSOR_NAME.search(name):
        return False
    if kind == "card":
        return bool(_ISSUED_CARD_NUMBER.match(compact)) and _passes_luhn_check(compact)
    return kind == "ssn" or _passes_iban_check(compact)


def _passes_luhn_check(digits: str) -> bool:
    doubled = "".join(str(2 * int(digit)) for digit in digits[-2::-2])
    return sum(map(int, digits[::-2] + doubled)) % 10 == 0


def _passes_iban_check(iban: str) -> bool:
    return int("".join(str(int(character, 36)) for character in iban[4:] + iban[:4])) % 97 == 1
