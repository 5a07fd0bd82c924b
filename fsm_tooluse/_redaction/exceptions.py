"""Removes secrets from what a traceback prints: exception messages, notes and frame locals."""

from contextlib import suppress
from traceback import clear_frames
from types import CodeType
from typing import Any, NamedTuple

lazy from pydantic_core import PydanticCustomError, PydanticKnownError, ValidationError

from fsm_tooluse._redaction.masker import DEFAULT_MASKER, Masker

_OS_ERROR_ATTRIBUTES = ("strerror", "filename", "filename2")
_MAX_INSPECTED_CODE_COUNT = 1024
# Each problem of a ValidationError may repeat the whole input.
_MAX_INSPECTED_INPUT_LENGTH = 1_000_000


class _InspectedCode(NamedTuple):
    code: CodeType  # The reference keeps its id from being reused.
    has_secret_name: bool


# The key is an id, because hashing a code object reads all of its bytecode.
_inspected_code: dict[int, _InspectedCode] = {}


class RedactedCauseError(Exception):
    """Replaces a chained exception whose message has a secret and cannot be changed."""


def redact_exception(exception: BaseException, masker: Masker, has_secrets: bool) -> BaseException:
    """Mask `exception` and every exception chained to it, in place.

    Handlers and retry rules depend on these objects, so one without a secret is not changed.
    Frame locals are cleared if `has_secrets` is true or a local variable has a secret name.

    Returns:
        `exception`, or its replacement if its class does not let its message be masked.
    """
    chain = _collect_chain(exception)
    has_secrets = has_secrets or _has_secret_local(chain)
    if not (has_secrets or _may_print_secret(chain, masker)):
        return exception
    replacements: dict[int, BaseException] = {}
    # Innermost first, because a message may quote the exception that it wraps.
    for link in reversed(chain):
        if has_secrets:
            clear_frames(link.__traceback__)
        with suppress(Exception):  # `__str__` may raise, and then prints nothing.
            if replacement := _mask_message(link, masker):
                replacements[id(link)] = replacement
    for link in (*chain, *replacements.values()) if replacements else ():
        for attribute in "__cause__", "__context__":
            if replacement := replacements.get(id(getattr(link, attribute))):
                object.__setattr__(link, attribute, replacement)
        if isinstance(link, BaseExceptionGroup):
            _replace_group_members(link, replacements)
    return replacements.get(id(exception), exception)


def _collect_chain(exception: BaseException) -> list[BaseException]:
    chain = [exception]
    seen_ids = {id(exception)}
    for link in chain:
        members = link.exceptions if isinstance(link, BaseExceptionGroup) else ()
        for inner in link.__cause__, link.__context__, *link.args, *members:
            if inner is None or type(inner) is str:
                continue  # The usual cases, for which `isinstance` is slow.
            if isinstance(inner, BaseException) and id(inner) not in seen_ids:
                seen_ids.add(id(inner))
                chain.append(inner)
    return chain


def _may_print_secret(chain: list[BaseException], masker: Masker) -> bool:
    """Prefilter the text of the whole `chain` in one pass, since most failures have no secret."""
    texts = []
    try:
        for link in chain:
            texts.append(f"{link!s} {link!r}")
            if notes := link.__dict__.get("__notes__"):
                texts.append(str(notes))
    except Exception:
        return True
    return masker.may_contain_secret("\n".join(texts))


def _has_secret_local(chain: list[BaseException]) -> bool:
    for link in chain:
        # The first frame caught the exception, and is this library's.
        traceback = link.__traceback__
        while traceback is not None and (traceback := traceback.tb_next) is not None:
            code = traceback.tb_frame.f_code
            if (_inspected_code.get(id(code)) or _inspect_code(code)).has_secret_name:
                return True
    return False


def _inspect_code(code: CodeType) -> _InspectedCode:
    if len(_inspected_code) >= _MAX_INSPECTED_CODE_COUNT:
        _inspected_code.clear()
    names = code.co_varnames + code.co_cellvars + code.co_freevars
    inspected = _InspectedCode(code, any(map(DEFAULT_MASKER.is_secret_name, names)))
    _inspected_code[id(code)] = inspected
    return inspected


def _replace_group_members(
    group: BaseExceptionGroup[Any], replacements: dict[int, BaseException]
) -> None:
    """Override `exceptions`, which is read-only, and which tracebacks print."""
    if not replacements.keys().isdisjoint(map(id, group.exceptions)):
        members = tuple(replacements.get(id(member), member) for member in group.exceptions)
        with suppress(TypeError):
            _override_message(group, str(group), exceptions=members)


def _mask_message(exception: BaseException, masker: Masker) -> BaseException | None:
    """Mask the text of `exception`. Return a replacement if its class does not allow that."""
    mask = masker.mask_certain_secrets
    if notes := exception.__dict__.get("__notes__"):
        notes[:] = [mask(str(note)) for note in notes]
    if hasattr(type(exception), "from_exception_data") and isinstance(exception, ValidationError):
        return _mask_validation_error(exception, masker)
    text = f"{exception} {exception!r}"
    if mask(text) == text:
        return None

    def mask_argument(argument: Any) -> Any:
        original = argument if type(argument) is str else repr(argument)
        masked = mask(original)
        return argument if masked == original or isinstance(argument, BaseException) else masked

    object.__setattr__(exception, "args", tuple(map(mask_argument, exception.args)))
    source_attributes = ("text",) if isinstance(exception, SyntaxError) else ()
    for name in *_OS_ERROR_ATTRIBUTES, *source_attributes, "message", "detail", "msg":
        if type(value := getattr(exception, name, None)) is str:
            with suppress(AttributeError):
                object.__setattr__(exception, name, mask(value))
    text = f"{exception} {exception!r}"
    if mask(text) == text:
        return None
    try:
        _override_message(exception, mask(str(exception)))
    except TypeError:
        message = f"{type(exception).__name__}: {mask(str(exception))}"
        return _copy_chain(exception, RedactedCauseError(message))
    return None


def _mask_validation_error(error: Any, masker: Masker) -> BaseException | None:
    """Return a copy of pydantic's immutable `error` that prints no input, if one is secret."""
    mask = masker.mask_certain_secrets
    problems = error.errors(include_url=False)
    text = "\n".join(f"{each['loc']} {each['msg']}" for each in problems)
    if mask(text) == text and not _may_have_secret_input(problems, masker):
        return None
    masked_problems = [_mask_problem(problem, masker) for problem in problems]
    copy = type(error).from_exception_data(error.title, masked_problems, hide_input=True)
    return _copy_chain(error, copy)


def _mask_problem(problem: dict[str, Any], masker: Masker) -> dict[str, Any]:
    """Return the details from which pydantic builds `problem` with its printed parts masked."""
    mask = masker.mask_certain_secrets
    message = mask(problem["msg"])
    location = tuple(mask(key) if type(key) is str else key for key in problem["loc"])
    context = problem.get("ctx")
    with suppress(KeyError, TypeError):  # The type is a custom one.
        if PydanticKnownError(problem["type"], context).message() == message:
            return problem | {"loc": location}
    # A custom error's message is a template, into which pydantic would insert unmasked values.
    context = context and {key: context[key] for key in context if f"{{{key}}}" not in message}
    custom_type = PydanticCustomError(problem["type"], message, context)
    return {"type": custom_type, "loc": location, "input": problem["input"]}


def _may_have_secret_input(problems: list[dict[str, Any]], masker: Masker) -> bool:
    """Inspect whole inputs: the error prints them truncated, which masking by value would miss."""
    inputs = {}
    for problem in problems:
        # A missing field's input is its parent.
        name = problem["loc"][-1] if problem["loc"] and problem["type"] != "missing" else ""
        inputs[name, id(problem["input"])] = problem["input"]
    remaining_length = _MAX_INSPECTED_INPUT_LENGTH
    for (name, _), value in inputs.items():
        with suppress(Exception):  # `__repr__` may raise, and then prints nothing.
            text = f"{name}={value!r}"
            remaining_length -= len(text)
            if remaining_length < 0 or masker.mask_text(text) != text:
                return True
    return False


def _override_message(exception: BaseException, message: str, **attributes: Any) -> None:
    """Give `exception` a subclass that prints `message`, so that `except` clauses still match."""
    base = type(exception)

    def reduce_to_base(self: BaseException) -> tuple[Any, ...]:
        constructor, *state = tuple(base.__reduce__(self))
        return base if constructor is type(self) else constructor, *state

    namespace = {
        "__slots__": (),
        "__module__": base.__module__,
        "__str__": lambda _: message,
        "__repr__": lambda _: f"{base.__name__}({message!r})",
        "__reduce__": reduce_to_base,
        **attributes,
    }
    object.__setattr__(exception, "__class__", type(base.__name__, (base,), namespace))


def _copy_chain(exception: BaseException, replacement: BaseException) -> BaseException:
    """Give `replacement` the traceback, chain and attributes of `exception`, and return it."""
    replacement.__cause__ = exception.__cause__
    replacement.__context__ = exception.__context__
    replacement.__suppress_context__ = exception.__suppress_context__
    vars(replacement).update(vars(exception))
    if notes := vars(exception).get("__notes__"):
        replacement.__notes__ = list(notes)
    return replacement.with_traceback(exception.__traceback__)
