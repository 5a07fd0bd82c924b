"""The wrapper that `@runtime.tool` returns in place of the decorated function or method."""

import functools
import inspect
from collections.abc import Callable, Mapping
from types import MethodType
from typing import Any, Concatenate, Protocol, Self, cast, overload

from fsm_tooluse._core.context import ToolContext
from fsm_tooluse._core.errors import ToolError
from fsm_tooluse._core.states import ToolState
from fsm_tooluse._runtime.engine import Engine
from fsm_tooluse._runtime.lifecycle import Lifecycle
from fsm_tooluse._runtime.methods import Method, MethodRegistry, get_instance_parameter
from fsm_tooluse._tools.function import FunctionTool, create_function_tool
from fsm_tooluse._tools.schema_view import Schema
from fsm_tooluse._tools.tool import ToolOptions
lazy from fsm_tooluse._tools.signature import FunctionSignature

type _Scope = Mapping[str, Any] | None

# Bypasses `_MethodProxy.__getattribute__`, which would cost each call about a microsecond.
_get_slot = object.__getattribute__
_SUCCESS = ToolState.SUCCESS


class BoundToolFunction[**P, R](Protocol):
    """A decorated function, or a decorated method of an instance."""

    __name__: str
    __qualname__: str

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R: ...

    def with_options(
        self,
        *,
        deadline: float | None = None,
        idempotency_key: str | None = None,
        scope: _Scope = None,
    ) -> Callable[P, R]:
        """Return the function with these options of `Runtime.call` applied to each call."""


class ToolFunction[**P, R](BoundToolFunction[P, R], Protocol):
    """What `@runtime.tool` returns. In a class body, it binds like a method."""

    @overload
    def __get__(self, instance: None, owner: type, /) -> Self: ...

    @overload
    def __get__[Instance, **Rest](
        self: ToolFunction[Concatenate[Instance, Rest], R],
        instance: Instance,
        owner: type | None = None,
        /,
    ) -> BoundToolFunction[Rest, R]: ...


def decorate_function[**P, R](
    engine: Engine,
    methods: MethodRegistry,
    function: Callable[P, R],
    parameters: Schema | type | None,
    options: ToolOptions,
) -> ToolFunction[P, R]:
    """Register `function` as a tool, and return its wrapper."""
    is_method = get_instance_parameter(function) is not None
    signature = FunctionSignature(function, is_method=is_method)
    tool = create_function_tool(signature, parameters, options)
    if is_method:
        method = Method(tool, has_explicit_name="name" in options)
        methods.add(method)
        with_options = functools.partial(_wrap_method, engine, methods, method)
    else:
        engine.add(tool)
        with_options = functools.partial(_wrap_function, engine, tool)
    wrapper: Any = with_options()
    wrapper.with_options = with_options
    return cast(ToolFunction[P, R], _MethodProxy(wrapper) if is_method else wrapper)


def _wrap_function(
    engine: Engine,
    tool: FunctionTool,
    *,
    deadline: float | None = None,
    idempotency_key: str | None = None,
    scope: _Scope = None,
) -> Callable[..., Any]:
    name = tool.name
    bind_arguments = tool.signature.bind_arguments
    escapes_keywords = bool(tool.signature.escaped_keywords)

    def create_call(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Lifecycle:
        arguments = bind_arguments(args, kwargs) if args or escapes_keywords else kwargs
        return engine.create_call(
            name, arguments, deadline, idempotency_key, scope, shares_arguments=True
        )

    return _create_wrapper(engine, tool, create_call, _handle_failure)


def _wrap_method(
    engine: Engine,
    methods: MethodRegistry,
    method: Method,
    *,
    deadline: float | None = None,
    idempotency_key: str | None = None,
    scope: _Scope = None,
) -> Callable[..., Any]:
    signature = method.template.signature
    has_options = (deadline, idempotency_key, scope) != (None, None, None)

    def create_call(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Lifecycle:
        # Through `classmethod` or another decorator, `with_options` is not bound.
        if not args or (has_options and not method.is_defined_for(args[0])):
            expected = "class" if method.takes_class else "instance"
            raise TypeError(f"{signature.name}() takes its {expected} as the first argument here")
        binding = methods.get_binding(method, args[0])
        arguments = signature.bind_arguments(args[1:], kwargs)
        lifecycle = engine.create_call(
            binding.tool, arguments, deadline, idempotency_key, scope, shares_arguments=True
        )
        binding.assign_instance(lifecycle.call, args[0])
        return lifecycle

    def handle_failure(lifecycle: Lifecycle, final_call: ToolContext) -> Any:
        if final_call.awaiting_approval:
            methods.keep_held_instance(final_call)
        return _handle_failure(lifecycle, final_call)

    return _create_wrapper(engine, method.template, create_call, handle_failure)


def _create_wrapper(
    engine: Engine,
    tool: FunctionTool,
    create_call: Callable[[tuple[Any, ...], dict[str, Any]], Lifecycle],
    handle_failure: Callable[[Lifecycle, ToolContext], Any],
) -> Callable[..., Any]:
    # The arguments are deleted because error reporters show the locals of each frame.
    def call(*args: Any, **kwargs: Any) -> Any:
        lifecycle = create_call(args, kwargs)
        del args, kwargs
        final_call = engine.run(lifecycle)
        if final_call.state is _SUCCESS:
            return final_call.result
        return handle_failure(lifecycle, final_call)

    async def acall(*args: Any, **kwargs: Any) -> Any:
        lifecycle = create_call(args, kwargs)
        del args, kwargs
        final_call = await engine.arun(lifecycle)
        if final_call.state is _SUCCESS:
            return final_call.result
        return handle_failure(lifecycle, final_call)

    # An async function under a plain decorator is still awaited by its callers.
    is_async = tool.is_async or inspect.iscoroutinefunction(inspect.unwrap(tool.signature.source))
    return functools.wraps(tool.signature.function)(acall if is_async else call)


class _MethodProxy:
    """Stands for a method's wrapper, so that `instance.method.with_options` has the instance.

    A bound method forwards attribute access to its function, which would lose the instance. The
    proxy reports itself as a function, for `inspect`, `mock.create_autospec` and pydantic models.
    """

    __slots__ = "_function", "_instance"

    def __init__(self, function: Any, instance: object = None) -> None:
        self._function = function
        self._instance = instance

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        function = _get_slot(self, "_function")
        if instance is None:
            return function
        return MethodType(_MethodProxy(function, instance), instance)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return _get_slot(self, "_function")(*args, **kwargs)

    def with_options(self, **options: Any) -> Any:
        function = self._function.with_options(**options)
        return function if self._instance is None else MethodType(function, self._instance)

    def __getattribute__(self, name: str) -> Any:
        if name in ("_function", "_instance", "with_options", "__get__"):
            return _get_slot(self, name)
        return getattr(_get_slot(self, "_function"), name)

    def __eq__(self, other: object) -> bool:
        return bool(self._function == getattr(other, "_function", other))

    def __hash__(self) -> int:
        return hash(self._function)


def _handle_failure(lifecycle: Lifecycle, final_call: ToolContext) -> Any:
    """Raise the function's own exception, or else a ToolError; or return its error response."""
    if final_call.state is not ToolState.FAILURE or final_call.error is None:
        return final_call.unwrap()
    response = final_call.response
    if final_call is lifecycle.call and response and response.raw is not None:
        return response.raw  # The function itself returned this error response.
    exception = (lifecycle.exception if final_call is lifecycle.call else None) or final_call.error
    try:
        if isinstance(exception, ToolError):
            if exception.tool_name in (None, final_call.tool_name):
                exception.call_id = final_call.id
            if not exception.maybe_executed:
                exception.tool_name = final_call.tool_name
        elif (cause := final_call.error.__cause__) is not None and type(cause) is type(exception):
            if lifecycle.parent and cause is not exception:
                lifecycle.parent.nested_calls.mark_failure(cause)
            exception = cause  # It is a masked copy if `exception` is immutable.
        exception.add_note(
            f"fsm_tooluse: call {final_call.id} of {final_call.tool_name} stopped after "
            f"{final_call.attempts} attempt(s): {final_call.stop_reason}"
        )
    except AttributeError:
        pass  # The exception is frozen.
    raise exception
