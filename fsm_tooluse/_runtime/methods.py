"""Decorated methods: the tool that each call is recorded under, and the instance that it runs on.

A method's tools enter the engine only when they have an instance. Until then no model is offered
them, replay skips their calls, and `resume` leaves their held calls in the store. A saved or logged
call runs only on an instance with the digest of the one that made it.
"""

import copy
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakKeyDictionary

from fsm_tooluse._core.context import ToolContext
from fsm_tooluse._core.errors import create_rejection_error
from fsm_tooluse._forks import ProcessLock
from fsm_tooluse._runtime.engine import Engine
from fsm_tooluse._tools.function import FunctionTool
lazy from fsm_tooluse._tools.instance_digest import compute_instance_digest, get_instance_digest

# A denied call never reports back, so the oldest instances are released past this count.
_MAX_HELD_INSTANCES = 10_000


def get_instance_parameter(function: Callable[..., Any]) -> str | None:
    """Return "self" or "cls" if `function` is defined in a class body with that first parameter."""
    source = inspect.unwrap(function)
    if inspect.ismethod(function) or not inspect.isfunction(source):
        return None
    owner = source.__qualname__.rpartition(".")[0]
    names = source.__code__.co_varnames[: source.__code__.co_argcount]
    is_in_class = owner and not owner.endswith("<locals>")
    return names[0] if is_in_class and names[:1] in (("self",), ("cls",)) else None


class Method:
    """One decorated method.

    Attributes:
        template: The tool from which that of each class and named instance is copied.
        owner_name: The name of the class that defines the method.
    """

    def __init__(self, template: FunctionTool, *, has_explicit_name: bool) -> None:
        source = inspect.unwrap(template.signature.function)
        owner, _, self._attribute = source.__qualname__.rpartition(".")
        self._owner = source.__module__, owner
        self._has_explicit_name = has_explicit_name
        self.template = template
        self.owner_name = owner.rpartition(".")[2]
        self.takes_class = get_instance_parameter(source) == "cls"
        self.bindings_by_class: WeakKeyDictionary[type, MethodBinding] = WeakKeyDictionary()
        # Each binding references its instance, so the id is never reused.
        self.bindings_by_instance_id: dict[int, MethodBinding] = {}

    def get_class(self, instance: object) -> type:
        return instance if self.takes_class and isinstance(instance, type) else type(instance)

    def is_defined_for(self, instance: object) -> bool:
        return any(map(self._is_owner, self.get_class(instance).__mro__))

    def is_overridden_in(self, instance_class: type) -> bool:
        definers = (base for base in instance_class.__mro__ if self._attribute in vars(base))
        definer = next(definers, None)
        return bool(definer and not self._is_owner(definer)) and any(
            map(self._is_owner, instance_class.__mro__)
        )

    def get_tool_name(self, instance_class: type | None, instance_name: str | None = None) -> str:
        """Return a name that does not depend on import order, because logs and stores keep it."""
        name = self.template.name
        if self._has_explicit_name:
            return f"{instance_name}.{name}" if instance_name else name
        if instance_class is None:
            return f"{self.owner_name}.{name}"
        if self.is_overridden_in(instance_class):
            name = f"{self.owner_name}.{name}"  # It is reached through `super()`.
        return f"{instance_name or instance_class.__name__}.{name}"

    def _is_owner(self, candidate: type) -> bool:
        return (candidate.__module__, candidate.__qualname__) == self._owner


class MethodBinding:
    """A method's tool under one name, and the default instance for calls that pass none."""

    def __init__(self, method: Method, name: str) -> None:
        self.method = method
        self.instance: object = None
        self.instance_digest: str | None = None
        self.is_named = False
        self.held_instances: dict[str, object] = {}
        self.tool = copy.copy(method.template)
        self.tool.name = name
        self.tool.invoke = self._invoke
        self.tool.instances = self

    def assign_instance(self, call: ToolContext, instance: object) -> None:
        call.instance = instance
        if instance is not self.instance:
            call.instance_digest = get_instance_digest(instance)

    def inherit_instance(self, fallback: ToolContext) -> None:
        instance = fallback.instance
        if instance is None or self.is_named or not self.method.is_defined_for(instance):
            fallback.instance = None
        else:
            self.assign_instance(fallback, instance)

    def require_instance(self, call: ToolContext) -> object:
        instance = self.held_instances.get(call.id)
        if instance is None and (
            call.instance_digest in (None, self.instance_digest)
            # The instance may have opened its client since it was bound.
            or call.instance_digest == compute_instance_digest(self.instance)
        ):
            instance = self.instance
        if instance is None:
            cause = "has no instance"
            if self.instance is not None:
                cause = "was called on an instance whose account or address is not the bound one's"
            message = f"{call.tool_name} {cause}; pass that instance to runtime.bind_instance()"
            raise create_rejection_error("unknown_instance", message)
        return instance

    def _invoke(self, call: ToolContext) -> Any:
        if call.instance is None:
            call.instance = self.require_instance(call)
            self.held_instances.pop(call.id, None)
        return self.method.template.invoke(call)


class MethodRegistry:
    """The decorated methods of one runtime."""

    def __init__(self, engine: Engine) -> None:
        self._bindings: dict[str, MethodBinding] = {}
        self._engine = engine
        self._methods: list[Method] = []
        self._replaceable_names: set[str] = set()
        self._lock = ProcessLock()

    def add(self, method: Method) -> None:
        self._get_named_binding(method, method.get_tool_name(None))
        self._methods.append(method)

    def get_binding(self, method: Method, instance: object) -> MethodBinding:
        """Return the binding under which a call of `method` on `instance` is recorded."""
        binding = method.bindings_by_instance_id.get(id(instance))
        if binding is None:
            instance_class = method.get_class(instance)
            binding = method.bindings_by_class.get(instance_class)
            if binding is None:
                binding = self._get_named_binding(method, method.get_tool_name(instance_class))
                method.bindings_by_class[instance_class] = binding
        return binding

    def bind_instance(self, instance: object, name: str | None, *, replace: bool) -> None:
        if name is not None and not (isinstance(name, str) and name):
            raise ValueError(f"name must be a non-empty string or None, not {name!r}")
        methods = [method for method in self._methods if method.is_defined_for(instance)]
        if not methods:
            raise TypeError(
                f"{type(instance).__name__} has no method decorated with this runtime's tool(); "
                "pass an instance of a class that has one"
            )
        with self._lock.lock:
            planned = []
            for method in methods:
                instance_class = method.get_class(instance)
                receiver = instance_class if method.takes_class else instance
                tool_name = method.get_tool_name(instance_class, name)
                binding = self._get_named_binding(method, tool_name)
                is_free = binding.instance is None or binding.instance is receiver
                if not (is_free or replace or tool_name in self._replaceable_names):
                    raise ValueError(
                        f"{tool_name} is already bound to another instance; "
                        "pass name= to bind both, or replace=True"
                    )
                planned.append((binding, receiver, method.is_overridden_in(instance_class)))
            for binding, receiver, is_overridden in planned:
                self._engine.add(binding.tool, listed=not is_overridden)
                self._replaceable_names.discard(binding.tool.name)
                self._set_instance(binding, receiver, is_named=name is not None)

    @contextmanager
    def isolate(self) -> Iterator[None]:
        """Let a test replace each bound instance once, and restore those instances afterwards."""
        saved = [
            (binding, binding.instance, binding.is_named) for binding in self._bindings.values()
        ]
        self._replaceable_names = set(self._bindings)
        try:
            yield
        finally:
            self._replaceable_names = set()
            for binding, instance, is_named in saved:
                if instance is not None:
                    self._set_instance(binding, instance, is_named=is_named)

    def keep_held_instance(self, call: ToolContext) -> None:
        """Let `resume` in this process run the held `call` on the instance that made it."""
        binding = self._bindings.get(call.tool_name)
        if binding is None:
            return  # A fallback that is not a method is held.
        with self._lock.lock:
            binding.held_instances[call.id] = call.instance
            if len(binding.held_instances) > _MAX_HELD_INSTANCES:
                binding.held_instances.pop(next(iter(binding.held_instances)), None)
            if binding.tool.name not in self._engine.resolved_tools:
                self._engine.add(binding.tool, listed=False)

    def _set_instance(self, binding: MethodBinding, instance: object, *, is_named: bool) -> None:
        named_bindings = binding.method.bindings_by_instance_id
        if named_bindings.get(id(binding.instance)) is binding:
            del named_bindings[id(binding.instance)]
        binding.instance = instance
        binding.instance_digest = get_instance_digest(instance)
        binding.is_named = is_named
        if is_named:
            named_bindings[id(instance)] = binding

    def _get_named_binding(self, method: Method, name: str) -> MethodBinding:
        with self._lock.lock:
            if name not in self._bindings and name not in self._engine.tools:
                self._bindings[name] = MethodBinding(method, name)
                self._engine.method_tools[name] = self._bindings[name].tool
            binding = self._bindings.get(name)
        if binding is None or binding.method is not method:
            raise ValueError(f"a tool named {name!r} is already registered; pass another name=")
        return binding
