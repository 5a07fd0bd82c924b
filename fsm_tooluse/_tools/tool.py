"""The `Tool` class and the options that all tool factories accept."""

import inspect
import math
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum
from functools import cached_property
from typing import Any, Literal, NamedTuple, Protocol, TypedDict, Unpack, get_args

from fsm_tooluse._core.context import ToolContext
from fsm_tooluse._core.response import Response
from fsm_tooluse._core.states import Effect
from fsm_tooluse._policy.breaker import Breaker
from fsm_tooluse._policy.limits import parse_rate_limit
from fsm_tooluse._policy.redrive import Redrive
from fsm_tooluse._policy.retry import Retry, require_at_least
from fsm_tooluse._redaction import DEFAULT_MASKER, Masker
from fsm_tooluse._tools.lookup import Lookup
from fsm_tooluse._tools.parameters import Parameters, find_secret_names
from fsm_tooluse._tools.result_contract import Fields, ResultContract
from fsm_tooluse._tools.schema_view import Schema
from fsm_tooluse._tools.validation_errors import format_suggestion


class Inherit(Enum):
    """Sentinel for an option that inherits the runtime's value; `None` disables the option."""

    FROM_RUNTIME = "from the runtime"


INHERIT: Literal[Inherit.FROM_RUNTIME] = Inherit.FROM_RUNTIME

# How long upstreams commonly remember an idempotency key.
IDEMPOTENCY_KEY_TTL_SECONDS = 86400.0

_EFFECT_HELP = """must declare its effect, for retrying an attempt that may have executed:
  effect="read"        has no side effects: retried
  effect="idempotent"  repeating it has no further effect: retried
  effect="write"       repeating it duplicates the side effect: not retried"""


@dataclass(frozen=True)
class LastGood:
    """A fallback for reads that returns the cached result for the same arguments and scope.

    Attributes:
        max_age: Seconds after which a cached result expires.
    """

    max_age: float

    def __post_init__(self) -> None:
        require_at_least("LastGood(max_age=)", self.max_age, 0)


class ToolOptions(TypedDict, total=False):
    """Keyword options that every tool factory accepts."""

    name: str
    description: str
    effect: Effect
    retry: Retry | None
    breaker: Breaker | None
    timeout: float | None
    rate_limit: str | None
    max_concurrency: int | None
    upstream: str | Callable[[ToolContext], str] | None
    approval: bool | Callable[[ToolContext], object]
    fallback: str | LastGood | Sequence[str | LastGood] | None
    check: Callable[[Any], object] | None
    fields: Fields | None
    returns: Any
    secrets: Iterable[str]
    single_request: bool
    idempotency_key: Callable[[ToolContext], object] | None
    idempotency_key_ttl: float
    reconcile: Callable[[ToolContext], Any] | str | Lookup | None
    reconcile_delay: float
    redrive: Redrive | None


class WriteTarget(NamedTuple):
    """What a call changes. Of the calls with one `key`, a newer one supersedes an older one.

    Attributes:
        is_repeatable: If true, a failed call that can be replayed supersedes no other.
        modified_key: A target that the call changes in part. Success supersedes older calls of it.
    """

    key: str | None
    is_repeatable: bool = False
    modified_key: str | None = None


class InstanceSource(Protocol):
    """Provides the instance for the calls of a decorated method.

    Attributes:
        instance_digest: The digest of the bound instance, if there is one.
    """

    instance_digest: str | None

    def assign_instance(self, call: ToolContext, instance: object) -> None:
        """Make `call` run on `instance`."""

    def inherit_instance(self, fallback: ToolContext) -> None:
        """Keep the failed call's instance, which `fallback` has, only if the method applies."""

    def require_instance(self, call: ToolContext) -> object:
        """Return the instance for a call that has none, or raise ToolError."""


class Tool:
    """A tool definition, as created by `function_tool`, `http_tool` and the other factories.

    Args:
        invoke: Executes one attempt. It returns the result or raises, and never retries.
        is_async: Whether `invoke` returns an awaitable.
        invoke_async: Replaces `invoke` under asyncio. It uses one socket, and enforces
            `call.time_limit` itself.
        enforces_timeout: Whether `invoke` enforces `call.time_limit` itself.
        decode: Decodes the body of a successful `Response`, if `invoke` returns one.
        credentials: Values to redact wherever they occur.
        renews_credentials: Whether a retry after HTTP 401 would use refreshed credentials.
        get_endpoint_key: Names a call's endpoint, so that a breaker blocks only those that fail.
        get_write_target: Names what a validated call changes, which may rule out older replays.
        remote: Whether a Retry-After hint pauses all calls, as it does if `upstream` is set.
        keyed: Whether the tool is idempotent only because retries reuse one idempotency key.
        resumes: Takes a call id and returns whether a replay would resume from a checkpoint.
        success_statuses: The `Response` status codes that transition to PARSING.
        get_effect: Returns one call's effect from its raw arguments, if it varies by call.
    """

    # Every call reads many of these, and a slot is faster to read than a large dict.
    __slots__ = (
        "__dict__",
        "__weakref__",
        "approval",
        "breaker",
        "caches_last_good",
        "contract",
        "credentials",
        "decode",
        "description",
        "effect",
        "enforces_timeout",
        "fallback",
        "get_effect",
        "get_endpoint_key",
        "idempotency_key",
        "idempotency_key_ttl",
        "interval",
        "invoke",
        "invoke_async",
        "is_async",
        "keyed",
        "max_concurrency",
        "name",
        "parameters",
        "rate_limit",
        "reconcile",
        "reconcile_delay",
        "redrive",
        "renews_credentials",
        "resumes",
        "retry",
        "secrets",
        "shares_retry_after",
        "single_request",
        "success_statuses",
        "timeout",
        "upstream",
    )

    def __init__(
        self,
        invoke: Callable[[ToolContext], Any],
        parameters: Parameters,
        *,
        is_async: bool = False,
        invoke_async: Callable[[ToolContext], Awaitable[Any]] | None = None,
        enforces_timeout: bool = False,
        decode: Callable[[Response], Any] | None = None,
        credentials: Iterable[str] = (),
        renews_credentials: bool = False,
        remote: bool = False,
        keyed: bool = False,
        resumes: Callable[[str], bool] | None = None,
        success_statuses: range = range(200, 300),
        get_effect: Callable[[Any], Effect] | None = None,
        get_endpoint_key: Callable[[ToolContext], str] | None = None,
        get_write_target: Callable[[ToolContext], WriteTarget | None] | None = None,
        **options: Unpack[ToolOptions],
    ) -> None:
        _validate_options(options)
        self.invoke = invoke
        self.parameters = parameters
        self.is_async = is_async
        self.invoke_async = invoke_async
        self.enforces_timeout = enforces_timeout
        self.decode = decode
        self.keyed = keyed
        self.resumes = resumes
        self.success_statuses = success_statuses
        self.get_effect = get_effect
        self.get_endpoint_key = get_endpoint_key
        self.get_write_target = get_write_target
        self.renews_credentials = renews_credentials
        self.credentials = tuple(credentials)
        self.instances: InstanceSource | None = None

        self.name = options["name"]
        self.description = options.get("description", "")
        self.effect = options["effect"]
        self.single_request = options.get("single_request", False)
        self.retry = options.get("retry", INHERIT)
        self.breaker = options.get("breaker", INHERIT)
        self.timeout = None if options.get("timeout") == math.inf else options.get("timeout")
        self.rate_limit = options.get("rate_limit")
        self.interval = None if self.rate_limit is None else parse_rate_limit(self.rate_limit)
        self.max_concurrency = options.get("max_concurrency")
        self.upstream = options.get("upstream")
        self.shares_retry_after = remote or self.upstream is not None
        self.approval = options.get("approval", False)
        self.idempotency_key = options.get("idempotency_key")
        self.idempotency_key_ttl = options.get("idempotency_key_ttl", IDEMPOTENCY_KEY_TTL_SECONDS)
        reconcile = options.get("reconcile")
        self.reconcile = Lookup(reconcile) if isinstance(reconcile, str) else reconcile
        self.reconcile_delay = options.get("reconcile_delay", 60.0)
        self.redrive = options.get("redrive")
        self.fallback: tuple[str | LastGood, ...] = to_tuple(options.get("fallback"))
        self.caches_last_good = any(isinstance(entry, LastGood) for entry in self.fallback)
        self.secrets: tuple[str, ...] = to_tuple(options.get("secrets"))
        contract = options.get("check"), options.get("fields"), options.get("returns")
        has_contract = any(option is not None for option in contract)
        self.contract = ResultContract(*contract) if has_contract else None

    @property
    def schema(self) -> Schema:
        """The JSON Schema of the arguments."""
        return self.parameters.schema

    @cached_property
    def masker(self) -> Masker:
        """The masker for this tool's credentials and secret argument names."""
        names = {*self.secrets, *find_secret_names(self.schema)}
        names.update(filter(None, getattr(self.parameters, "secret_fields", ())))
        if self.contract:
            names |= self.contract.find_secret_names(Masker(names))
        return Masker(names, self.credentials) if names or self.credentials else DEFAULT_MASKER

    def conceal(self, *credentials: str) -> None:
        """Redact `credentials` in all subsequent calls of this tool."""
        self.credentials += credentials
        self.__dict__.pop("masker", None)

    def __repr__(self) -> str:
        return f"<Tool {self.name!r}, {self.effect}>"


def to_tuple(option: Any) -> tuple[Any, ...]:
    """Normalize None, a single value or an iterable to a tuple. A string is a single value."""
    if isinstance(option, Iterable) and not isinstance(option, str):
        return tuple(option)
    return () if option is None else (option,)


def validate_policies(owner: str, retry: object, breaker: object) -> None:
    """Raise TypeError, prefixed with `owner`, if `retry` or `breaker` has the wrong type."""
    for option, value, policy_type in ("retry", retry, Retry), ("breaker", breaker, Breaker):
        if not isinstance(value, policy_type | None):
            raise TypeError(
                f"{owner}: {option} must be a {policy_type.__name__}(...) or None, not {value!r}"
            )


def _validate_options(options: ToolOptions) -> None:
    name = options.get("name")
    if not isinstance(name, str) or not name:
        raise ValueError(f"a tool name must be a non-empty string, not {name!r}")
    label = f"tool {name!r}"
    for option in options:
        if option not in ToolOptions.__annotations__:
            suggestion = format_suggestion(option, ToolOptions.__annotations__)
            raise TypeError(f"{label} has no option {option!r}{suggestion}")
    if "effect" not in options:
        raise TypeError(f"{label} {_EFFECT_HELP}")
    effect = options["effect"]
    if effect not in get_args(Effect):
        raise ValueError(f"{label} has effect={effect!r}, but {_EFFECT_HELP}")
    validate_policies(label, options.get("retry"), options.get("breaker"))
    if not isinstance(single_request := options.get("single_request", False), bool):
        raise TypeError(f"{label}: single_request must be True or False, not {single_request!r}")
    if not isinstance(options.get("fields"), Mapping | None):
        raise TypeError(f'{label}: fields is a mapping, such as {{"temperature": "main.temp"}}')
    for option in "check", "upstream", "approval", "idempotency_key":
        if inspect.iscoroutinefunction(options.get(option)):
            raise TypeError(f"{label}: {option} is never awaited, so it cannot be async")
    if (key := options.get("idempotency_key")) is not None and not callable(key):
        raise TypeError(f"{label}: idempotency_key is a function of the call, not {key!r}")
    require_at_least(f"{label}: idempotency_key_ttl", options.get("idempotency_key_ttl", 1), 0.001)
    reconcile = options.get("reconcile")
    if not (isinstance(reconcile, str | Lookup | None) or callable(reconcile)):
        raise TypeError(f"{label}: reconcile is a function of the call or a read tool's name")
    require_at_least(f"{label}: reconcile_delay", options.get("reconcile_delay", 0), 0)
    if not isinstance(redrive := options.get("redrive"), Redrive | None):
        raise TypeError(f"{label}: redrive must be a Redrive(...) or None, not {redrive!r}")
    for option, minimum in ("timeout", 0.001), ("max_concurrency", 1):
        if options.get(option) is not None:
            require_at_least(f"{label}: {option}", options.get(option), minimum)
    for fallback in to_tuple(options.get("fallback")):
        if not isinstance(fallback, str | LastGood):
            raise TypeError(f"{label}: a fallback is a tool's name or LastGood(max_age=...)")
        if isinstance(fallback, LastGood) and effect != "read":
            raise ValueError(f"{label}: LastGood is valid only for a read, not effect={effect!r}")
