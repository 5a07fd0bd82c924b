"""`Runtime`, the public entry point: registers tools and makes calls."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from types import MappingProxyType
from typing import Any, Unpack
from weakref import WeakSet

from fsm_tooluse._core.classification import Classifier, validate_classifiers
from fsm_tooluse._core.context import ToolContext
from fsm_tooluse._journal.recorder import Observer, Recorder
from fsm_tooluse._journal.writer import Journal
from fsm_tooluse._policy.breaker import Breaker
from fsm_tooluse._policy.clock import Clock
from fsm_tooluse._policy.retry import Retry
from fsm_tooluse._policy.store import Store
from fsm_tooluse._runtime.batches import map_in_tasks, map_in_threads
from fsm_tooluse._runtime.decorator import ToolFunction, decorate_function
from fsm_tooluse._runtime.definition_mode import DefinitionEngine, is_definition_mode
from fsm_tooluse._runtime.driver_services import Approver, DriverServices
from fsm_tooluse._runtime.encrypted_store import open_encrypted_store
from fsm_tooluse._runtime.engine import Engine
from fsm_tooluse._runtime.lifecycle import Lifecycle
from fsm_tooluse._runtime.methods import MethodRegistry
from fsm_tooluse._runtime.operator_methods import OperatorMethods
from fsm_tooluse._runtime.thread_context import install_thread_hooks
from fsm_tooluse._serialization.encryption import EncryptionKey, load_cipher
from fsm_tooluse._tools.schema_view import Schema
from fsm_tooluse._tools.tool import Tool, ToolOptions, validate_policies
lazy from fsm_tooluse._runtime.asyncio_driver import run_in_thread

type Arguments = Mapping[str, Any] | str | bytes | None
type Scope = Mapping[str, Any] | None

_runtimes: WeakSet[Runtime] = WeakSet()


class Runtime(OperatorMethods):
    """Holds tools, and runs each call through the state machine. Thread-safe.

    Args:
        journal: A file to which every transition is appended.
        retry: For tools that set none. None makes one attempt only.
        breaker: For tools that set none. None turns it off.
        approver: Asked about each call that needs approval. Without one, such calls are held.
        observers: Each is called with every event, as a masked dict.
        classifiers: Each maps a function's exception to a `ToolError`, or to None for the next one.
            They are tried before the built-in rules.
        clock: The source of time, sleep and randomness.
        store: Where breakers, limits, held calls and claims live: this process's memory, the
            path of an SQLite file, or a `redis://` URL.
        encryption_key: Encrypts and authenticates logged events and stored values: 32 random bytes
            in URL-safe base64, or a list whose first key encrypts. The default is the environment
            variable FSM_TOOLUSE_ENCRYPTION_KEY.
    """

    def __init__(
        self,
        journal: str | os.PathLike[str] | None = None,
        *,
        retry: Retry | None = Retry(),  # noqa: B008 - immutable
        breaker: Breaker | None = Breaker(),  # noqa: B008
        approver: Approver | None = None,
        observers: Iterable[Observer] = (),
        classifiers: Iterable[Classifier] = (),
        clock: Clock | None = None,
        store: str | os.PathLike[str] | Store | None = None,
        encryption_key: EncryptionKey | None = None,
    ) -> None:
        validate_policies("Runtime", retry, breaker)
        classifiers = validate_classifiers(classifiers)
        clock = clock or Clock()
        cipher = load_cipher(encryption_key)
        engine_class = Engine
        if is_definition_mode.get():
            engine_class = DefinitionEngine
            journal = None
            store = None
        recorder = Recorder(None if journal is None else Journal(journal), observers, cipher)
        services = DriverServices(
            open_encrypted_store(store, clock, cipher), clock, recorder, approver
        )
        self._engine = engine_class(services, retry, breaker, classifiers)
        self._methods = MethodRegistry(self._engine)
        for observer in recorder.observers:
            # The OpenTelemetry observer also reads gauges from the store.
            if attach_engine := getattr(type(observer), "_attach_engine", None):
                attach_engine(observer, self._engine)
        _runtimes.add(self)
        install_thread_hooks()

    @property
    def tools(self) -> Mapping[str, Tool]:
        """The registered tools, by name."""
        return MappingProxyType(self._engine.tools)

    def add(self, *tools: Tool) -> None:
        """Register tools. Raises ValueError if a name is taken."""
        for tool in tools:
            self._engine.add(tool)

    def tool[**P, R](
        self,
        *function_args: Any,
        parameters: Schema | type | None = None,
        **options: Unpack[ToolOptions],
    ) -> Callable[[Callable[P, R]], ToolFunction[P, R]]:
        """Register a function as a tool. Calling the decorated function goes through the machine.

        It keeps its signature and its exceptions, and raises `ToolError` only where the runtime
        ended the call. A method is named `Class.method`, and its `self` is not an argument.
        """

        def register(function: Callable[P, R]) -> ToolFunction[P, R]:
            return decorate_function(self._engine, self._methods, function, parameters, options)

        # `@runtime.tool` with no parentheses gets the error that explains `effect`.
        return register(*function_args) if function_args else register

    def bind_instance(
        self, instance: object, *, name: str | None = None, replace: bool = False
    ) -> None:
        """Register the decorated methods of `instance` for `call`, replay, approval and models.

        A held call resumes on its original instance, or on the bound one in another process.

        Args:
            name: Takes the class's place in the tool names, to tell several instances apart.
            replace: Whether to replace an instance that is already bound under that name.
        """
        self._methods.bind_instance(instance, name, replace=replace)

    def call(
        self,
        name: str,
        arguments: Arguments = None,
        *,
        deadline: float | None = None,
        idempotency_key: str | None = None,
        scope: Scope = None,
    ) -> ToolContext:
        """Call a tool. Its failure is in the returned context, and is never raised here.

        Args:
            arguments: A mapping, or JSON text as a model wrote it.
            deadline: Seconds for the whole call, overriding the retry policy's. It also
                limits an attempt that can be interrupted.
            idempotency_key: Calls of this tool with the same key and scope execute once. An
                idempotent tool also sends it upstream.
            scope: Data such as the tenant. It is logged, and separates pauses and cached results.
        """
        engine = self._engine
        return engine.run(engine.create_call(name, arguments, deadline, idempotency_key, scope))

    async def acall(
        self,
        name: str,
        arguments: Arguments = None,
        *,
        deadline: float | None = None,
        idempotency_key: str | None = None,
        scope: Scope = None,
    ) -> ToolContext:
        """`call`, for asyncio. A sync tool runs in a thread; waits hold none."""
        engine = self._engine
        return await engine.arun(
            engine.create_call(name, arguments, deadline, idempotency_key, scope)
        )

    def call_many(
        self,
        calls: Iterable[tuple[str, Arguments]],
        *,
        concurrency: int = 8,
        deadline: float | None = None,
        scope: Scope = None,
    ) -> list[ToolContext]:
        """Make each `(name, arguments)` call, `concurrency` at a time. Results are in order."""
        engine = self._engine
        create_call = self._bind_call_options(deadline, scope)
        return map_in_threads(
            engine,
            lambda pair, driver: engine.run(create_call(pair), driver),
            _validate_pairs(calls),
            concurrency,
        )

    async def acall_many(
        self,
        calls: Iterable[tuple[str, Arguments]],
        *,
        concurrency: int = 8,
        deadline: float | None = None,
        scope: Scope = None,
    ) -> list[ToolContext]:
        """`call_many`, for asyncio."""
        create_call = self._bind_call_options(deadline, scope)
        return await map_in_tasks(
            lambda pair: self._engine.arun_isolated(create_call(pair)),
            _validate_pairs(calls),
            concurrency,
        )

    def start(
        self,
        name: str,
        arguments: Arguments = None,
        *,
        deadline: float | None = None,
        idempotency_key: str | None = None,
        scope: Scope = None,
    ) -> ToolContext:
        """Create a call in IDLE, to be advanced with `advance`."""
        return self._engine.create_call(
            name, _copy_arguments(arguments), deadline, idempotency_key, scope
        ).call

    async def astart(self, name: str, arguments: Arguments = None, **options: Any) -> ToolContext:
        """`start`, for asyncio."""
        return self.start(name, arguments, **options)

    def advance(self, call: ToolContext) -> ToolContext:
        """Make the call's next transition, if it has not ended and is not held. Return it."""
        self._engine.advance(self._engine.restore_lifecycle(call))
        return call

    async def aadvance(self, call: ToolContext) -> ToolContext:
        """`advance`, for asyncio."""
        await self._engine.aadvance(self._engine.restore_lifecycle(call))
        return call

    def pending(self) -> list[ToolContext]:
        """Return the calls that are held for approval, oldest first."""
        return self._engine.approvals.list_held_calls()

    async def apending(self) -> list[ToolContext]:
        """`pending`, for asyncio."""
        return await run_in_thread(self.pending)

    def resume(
        self, call_id: str, approve: bool, by: str | None = None, *, reason: str | None = None
    ) -> ToolContext:
        """Decide on a held call, and continue it. Only `True` approves.

        Args:
            by, reason: Who decided, and why. The error of a denied call quotes `reason`.

        Raises:
            ToolError: No such call is held, as after an earlier `resume`. Nothing runs.
        """
        return self._engine.resume(call_id, approve, by, reason)

    async def aresume(
        self, call_id: str, approve: bool, by: str | None = None, *, reason: str | None = None
    ) -> ToolContext:
        """`resume`, for asyncio."""
        return await self._engine.aresume(call_id, approve, by, reason)

    def _bind_call_options(
        self, deadline: float | None, scope: Scope
    ) -> Callable[[tuple[str, Arguments]], Lifecycle]:
        return lambda pair: self._engine.create_call(*pair, deadline=deadline, scope=scope)


def get_engine(runtime: Runtime) -> Engine:
    """Return the interface through which the other packages of this library use `runtime`."""
    return runtime._engine


@contextmanager
def isolate_runtimes(clock: Clock) -> Iterator[None]:
    """Run every existing runtime on empty state, and on `clock` unless it has its own."""
    with ExitStack() as stack:
        for runtime in list(_runtimes):
            engine = runtime._engine
            stack.enter_context(
                engine.isolate(clock if type(engine.clock) is Clock else engine.clock)
            )
            stack.enter_context(runtime._methods.isolate())
        yield


def _validate_pairs(calls: Iterable[tuple[str, Arguments]]) -> list[tuple[str, Arguments]]:
    pairs = []
    for index, pair in enumerate(calls):
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise TypeError(f"calls[{index}] must be a pair of a tool's name and its arguments")
        pairs.append((pair[0], _copy_arguments(pair[1])))
    return pairs


def _copy_arguments(arguments: Arguments) -> Arguments:
    """Copy the mapping: the call is validated later, and the caller may reuse it meanwhile."""
    return dict(arguments) if isinstance(arguments, Mapping) else arguments
