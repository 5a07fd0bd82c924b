"""The error funnel: maps any exception to a network, protocol or semantic `ToolError`.

Exceptions are recognized by class name and by structure, so no client library is imported.
"""

import builtins
import inspect
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache
from opcode import opmap
from traceback import walk_tb
from types import FrameType
from typing import Any

from fsm_tooluse._core.client_responses import (
    create_stream_error_response,
    extract_error_response,
    is_model_error,
)
from fsm_tooluse._core.database_errors import DATABASE_PACKAGES, classify_database_error
from fsm_tooluse._core.errors import SemanticError, ToolError
from fsm_tooluse._core.grpc_errors import classify_grpc_error
from fsm_tooluse._core.http_status import classify_status
from fsm_tooluse._core.introspection import get_class_names, get_package
from fsm_tooluse._core.resend_detection import has_earlier_request
from fsm_tooluse._core.transport_errors import find_transport_rule, may_match_transport_rule
from fsm_tooluse._serialization.structure import SCALAR_TYPES

type Classifier = Callable[[BaseException], ToolError | None]

_MAX_CHAIN_LENGTH = 20
# Some errors of these packages are classified by their class name and `args` alone.
_STRUCTURED_ERROR_PACKAGES = {"urllib3", *DATABASE_PACKAGES}
# Raised in an `except` block, these indicate a bug in the handler, not a translated exception.
_PROGRAMMING_ERRORS = (
    ArithmeticError,
    AssertionError,
    AttributeError,
    ImportError,
    IndexError,
    KeyError,
    NameError,
    TypeError,
)


def classify(exception: BaseException, classifiers: Sequence[Classifier] = ()) -> ToolError:
    """Return the `ToolError` for `exception`, with `exception` as its `__cause__`.

    Recognizes connection errors, any exception that has an HTTP status, gRPC errors and transient
    database errors, also when another exception wraps them. `classifiers` are tried first. Anything
    else is a `SemanticError`. `maybe_executed` applies only to the request that failed.

    The chain is followed until `from None`, or a bug in an `except` block such as a KeyError. A web
    framework's own `HTTPException` is not an upstream's HTTP error.
    """
    if isinstance(exception, ToolError):
        return exception
    notes: list[str] = []
    if classifiers or not is_standalone(exception):
        for chain in _iter_chains(exception):
            if error := _apply_classifiers(classifiers, chain, notes) or _classify_chain(chain):
                break
    elif _is_unclassifiable(type(exception).__mro__):
        error = None
    else:
        error = _classify_chain([exception])
    error = error or SemanticError(_format_exception(exception))
    error.__cause__ = exception
    for note in notes:
        error.message += f" ({note})"
    return error


def validate_classifiers(classifiers: Iterable[Classifier]) -> tuple[Classifier, ...]:
    """Return `classifiers` as a tuple. Raise TypeError unless each is a sync callable."""
    if isinstance(classifiers, Iterable):
        functions = tuple(classifiers)
        if all(callable(item) and not inspect.iscoroutinefunction(item) for item in functions):
            return functions
    raise TypeError(f"classifiers must be a list of sync functions, not {classifiers!r}")


def classify_reported_error(body: Any) -> ToolError:
    """Classify the parsed error `body` that a model API returned with status 200."""
    return classify_status(create_stream_error_response(body))


def is_standalone(exception: BaseException) -> bool:
    """Whether `exception` certainly wraps no other exception, and has no instance attributes."""
    return (
        exception.__cause__ is None
        and exception.__context__ is None
        and not exception.__dict__
        and SCALAR_TYPES.issuperset(map(type, exception.args))
        and not isinstance(exception, BaseExceptionGroup)
    )


def iter_causes(exception: BaseException) -> list[BaseException]:
    """Return `exception` and every exception that it explicitly wraps, outermost first."""
    chain = [exception]
    for cause in chain:
        members = cause.exceptions if isinstance(cause, BaseExceptionGroup) else ()
        # requests keeps the reason in `args`; urllib3, urllib and azure-core use an attribute.
        reasons = map(cause.__dict__.get, ("reason", "inner_exception"))
        for inner in (cause.__cause__, *reasons, *cause.args, *members):
            if isinstance(inner, BaseException) and len(chain) < _MAX_CHAIN_LENGTH:
                chain.append(inner)
    return chain


def iter_classified_exceptions(exception: BaseException) -> Iterator[BaseException]:
    """Yield the exceptions that `classify` examines, including those in `__context__`."""
    for chain in _iter_chains(exception):
        yield from chain
        if chain[-1].__context__ is None or _classify_chain(chain):
            return


def _iter_chains(exception: BaseException) -> Iterator[list[BaseException]]:
    """Yield the explicit causes of `exception`, then those of each exception that it translates.

    The chains are separate because a context can belong to another request: a refused connection
    must not explain the timeout of a second request that its handler made.
    """
    frames: set[FrameType] = set()
    for _ in range(_MAX_CHAIN_LENGTH):
        chain = iter_causes(exception)
        yield chain
        innermost = chain[-1]
        context = innermost.__context__
        if context is None or innermost.__suppress_context__ or _is_programming_error(innermost):
            return
        frames.update(frame for cause in chain for frame, _ in walk_tb(cause.__traceback__))
        # A traceback starts at the frame that caught it. Outside `frames`, that is a caller
        # which invoked the failed code from its own `except` block.
        if context.__traceback__ and context.__traceback__.tb_frame not in frames:
            return
        exception = context


def _is_programming_error(exception: BaseException) -> bool:
    """Whether `exception` has the type of a bug, or did not come from a `raise` statement."""
    if isinstance(exception, _PROGRAMMING_ERRORS):
        return True
    traceback = exception.__traceback__
    if traceback is None:
        return False
    while traceback.tb_next:
        traceback = traceback.tb_next
    return traceback.tb_frame.f_code.co_code[traceback.tb_lasti] != opmap["RAISE_VARARGS"]


def _apply_classifiers(
    classifiers: Sequence[Classifier], chain: list[BaseException], notes: list[str]
) -> ToolError | None:
    for cause in chain:
        for classifier in classifiers:
            try:
                error: object = classifier(cause)
            except Exception as exception:
                problem = f"raised {type(exception).__name__}"
            else:
                if isinstance(error, ToolError):
                    return error.copy()  # The classifier may return one instance for every call.
                if error is None:
                    continue
                problem = f"returned {type(error).__name__}, not a ToolError or None"
            name = getattr(classifier, "__name__", type(classifier).__name__)
            if (note := f"classifier {name} was ignored: it {problem}") not in notes:
                notes.append(note)
    return None


def _classify_chain(chain: list[BaseException]) -> ToolError | None:
    try:
        error = _find_structured_error(chain)
        if error is None and (rule := find_transport_rule(chain)):
            error = rule.create_error(_format_exception(chain[0]))
        if error and not error.maybe_executed:
            error.maybe_executed = _has_several_requests(chain) or has_earlier_request(chain)
    except Exception:
        return None  # An unknown library's attributes may have any type.
    return error


def _find_structured_error(chain: list[BaseException]) -> ToolError | None:
    for index, cause in enumerate(chain):
        if isinstance(cause, ToolError):
            return cause.copy()
        is_plain = not cause.__dict__ and _is_plain_class(type(cause).__mro__)
        if is_plain or find_transport_rule([cause]):
            continue
        if error := classify_grpc_error(cause) or classify_database_error(cause):
            return error
        if response := extract_error_response(cause):
            error = classify_status(response)
            if response.status == 409 and is_model_error(cause):
                # These APIs report a lock timeout as 409, and their SDKs retry it.
                error.retryable = response.headers.get("x-should-retry") != "false"
            # A wrapper that assigns a status to a timeout has no proof of non-execution.
            rule = find_transport_rule(chain[index + 1 :])
            error.maybe_executed |= bool(rule and rule.maybe_executed)
            return error
    return None


@lru_cache(maxsize=256)
def _is_plain_class(classes: tuple[type, ...]) -> bool:
    """Whether neither the attributes nor the names of `classes` can identify a structured error."""
    for cls in classes:
        if getattr(builtins, cls.__name__, None) is cls:
            continue
        if get_package(cls.__module__) in _STRUCTURED_ERROR_PACKAGES:
            return False
        if any(not name.startswith("__") or name.startswith("__getattr") for name in vars(cls)):
            return False
    return True


@lru_cache(maxsize=256)
def _is_unclassifiable(classes: tuple[type, ...]) -> bool:
    """Whether no built-in rule matches any standalone exception with these base `classes`."""
    return _is_plain_class(classes) and not may_match_transport_rule(classes)


def _has_several_requests(chain: list[BaseException]) -> bool:
    for cause in chain:
        if isinstance(cause, BaseExceptionGroup) and len(cause.exceptions) > 1:
            return True
        # A group wrapped by a client's error is one request tried at several IP addresses.
        if find_transport_rule([cause]):
            break
    return False


def _format_exception(exception: BaseException) -> str:
    name = type(exception).__name__
    try:
        if "pydantic_core.ValidationError" in get_class_names(exception):
            # Its message quotes a truncated copy of the input, which masking by value would miss.
            problems = exception.errors()  # type: ignore[attr-defined]
            text = "; ".join(f"{'.'.join(map(str, p['loc']))}: {p['msg']}" for p in problems)
        else:
            text = str(exception)
    except Exception:
        return name
    return f"{name}: {text}" if text else name
