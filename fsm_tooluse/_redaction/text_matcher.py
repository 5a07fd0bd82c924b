"""Regular expressions on pydantic's engine, which tests all alternatives in one pass.

It is many times faster than `re`, but has no lookaround and reports no offsets.
"""

from collections.abc import Callable
from functools import lru_cache

lazy from pydantic_core import SchemaValidator

# Whether a pattern occurs in text. Bytes must be UTF-8.
type Matcher = Callable[[str | bytes], bool]


@lru_cache(maxsize=256)
def compile_matcher(pattern: str) -> Matcher:
    # This engine's `\w` includes all of Unicode, which would make the automaton very large.
    pattern = pattern.replace(r"\w", "[0-9A-Za-z_]")
    return SchemaValidator({"type": "str", "pattern": pattern}).isinstance_python


def encode_for_matcher(text: str | bytes) -> bytes:
    """Replace each lone surrogate with "?": a matcher reports no match in a string with one."""
    return text if isinstance(text, bytes) else text.encode(errors="replace")
