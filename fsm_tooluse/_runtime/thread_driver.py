"""The driver for blocking code: it executes commands in the caller's thread."""

import inspect
from concurrent.futures import CancelledError, Future, wait
from types import CoroutineType
from typing import Any, Protocol

from fsm_tooluse._core.current_call import running_call
from fsm_tooluse._core.errors import create_timeout_error
from fsm_tooluse._runtime.commands import INVOKE, Sleep
from fsm_tooluse._runtime.dispatch import dispatch_commands
from fsm_tooluse._runtime.driver_services import DriverServices
from fsm_tooluse._runtime.lifecycle import Lifecycle
from fsm_tooluse._runtime.nesting import running_deadline
lazy from fsm_tooluse._runtime.background_loop import BACKGROUND_LOOP


class CallHooks(Protocol):
    """Lets the owner of a call persist its progress around the driver's steps."""

    def before_attempt(self, lifecycle: Lifecycle) -> bool:
        """Return False after aborting the attempt."""

    def before_hold(self, lifecycle: Lifecycle) -> None: ...

    def before_sleep(self, lifecycle: Lifecycle, command: Sleep) -> bool:
        """Return False to suspend the call instead of waiting."""

    def after_change(self, lifecycle: Lifecycle) -> None:
        """Called after validation and after each attempt."""


class ThreadDriver:
    """Executes commands against the runtime's tools, store and sinks.

    Args:
        cancellation: Completing it cancels this driver's calls before their next attempt.
    """

    def __init__(
        self,
        services: DriverServices,
        cancellation: Future[None] | None = None,
        hooks: CallHooks | None = None,
    ) -> None:
        self.cancellation = cancellation
        self._services = services
        self._hooks = hooks
        # Where this driver adds nothing to a step, the dispatch loop calls the step directly.
        self.validate = self._validate_with_hooks if hooks else Lifecycle.validate
        self.admit = self._admit_unless_cancelled if cancellation else services.admission.admit
        self.invoke = self._invoke_with_hooks if hooks else self._run_attempt
        self.settle = services.admission.settle

    def drive(self, lifecycle: Lifecycle, single_step: bool = False) -> None:
        """Run the call until it stops, or for one transition. An interrupt cancels it."""
        try:
            dispatch_commands(lifecycle, self, single_step)
        except BaseException as exception:
            lifecycle.handle_cancellation(exception)
            self.release(lifecycle)
            raise
        finally:
            self._services.flush_transitions(lifecycle)

    def release(self, lifecycle: Lifecycle) -> None:
        self._services.admission.release(lifecycle)

    def flush_transitions(self, lifecycle: Lifecycle) -> None:
        self._services.flush_transitions(lifecycle)

    def acquire(self, lifecycle: Lifecycle) -> None:
        self._services.executions.acquire(lifecycle)

    def request_approval(self, lifecycle: Lifecycle) -> None:
        services = self._services
        lifecycle.request_approval()
        if self._hooks and services.approver is None:
            self._hooks.before_hold(lifecycle)
        services.record_transitions(lifecycle)
        if services.approver is None:
            services.hold_call(lifecycle)

    def await_decision(self, lifecycle: Lifecycle) -> None:
        approver = self._services.approver
        assert approver
        try:
            decision = approver(lifecycle.call)
            if inspect.isawaitable(decision):
                decision = BACKGROUND_LOOP.submit(decision)[0].result()
        except Exception as exception:
            decision = exception
        lifecycle.handle_decision(decision)

    def reconcile(self, lifecycle: Lifecycle) -> None:
        reconciler = self._services.reconciler
        if lookup := reconciler.begin_inline_lookup(lifecycle):
            ThreadDriver(self._services, self.cancellation).drive(lookup)
            reconciler.finish_inline_lookup(lifecycle, lookup)
            if self._hooks:
                self._hooks.after_change(lifecycle)

    def sleep(self, lifecycle: Lifecycle, command: Sleep) -> bool:
        if self._hooks and not self._hooks.before_sleep(lifecycle, command):
            return False
        self._services.prepare_sleep(lifecycle)
        self._services.clock.sleep(command.seconds, command.wakeup or self.cancellation)
        lifecycle.handle_wakeup()
        return True

    def _validate_with_hooks(self, lifecycle: Lifecycle) -> None:
        assert self._hooks
        lifecycle.validate()
        self._hooks.after_change(lifecycle)

    def _admit_unless_cancelled(self, lifecycle: Lifecycle) -> None:
        if self.cancellation and self.cancellation.done():
            raise CancelledError
        self._services.admission.admit(lifecycle)

    def _invoke_with_hooks(self, lifecycle: Lifecycle) -> None:
        assert self._hooks
        if self._hooks.before_attempt(lifecycle):
            self._run_attempt(lifecycle)
        self._hooks.after_change(lifecycle)

    def _run_attempt(self, lifecycle: Lifecycle) -> None:
        if not self._services.prepare_attempt(lifecycle):
            return
        tool = lifecycle.tool
        deadline = lifecycle.attempt_deadline
        call_token = running_call.set(lifecycle.call)
        deadline_token = deadline and running_deadline.set(deadline)
        try:
            if tool.timeout is None or tool.is_async or tool.enforces_timeout:
                value = tool.invoke(lifecycle.call)
            elif attempt := self._services.attempt_threads.start_attempt(lifecycle):
                value = self._wait_for_attempt(lifecycle, attempt)
            else:
                return
            if type(value) is CoroutineType or (tool.is_async and lifecycle.command is INVOKE):
                value = self._wait_for_attempt(lifecycle, *BACKGROUND_LOOP.submit(value))
        except Exception as exception:
            lifecycle.handle_exception(exception)
        else:
            if lifecycle.command is INVOKE:
                lifecycle.handle_result(value)
        finally:
            running_call.reset(call_token)
            if deadline_token:
                running_deadline.reset(deadline_token)

    def _wait_for_attempt(
        self, lifecycle: Lifecycle, attempt: Future[Any], cancellation: Future[None] | None = None
    ) -> Any:
        """Return the attempt's result, or None after aborting it on a timeout."""
        time_limit = lifecycle.call.time_limit
        try:
            wait([attempt], time_limit)
        finally:
            if timed_out := not attempt.done():
                self._services.attempt_threads.abandon_attempt(lifecycle, attempt)
                if cancellation:
                    cancellation.set_result(None)
        if timed_out:
            return lifecycle.abort_attempt(create_timeout_error(time_limit or 0))
        return attempt.result()
