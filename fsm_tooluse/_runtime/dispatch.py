"""The dispatch loop for blocking code. Live calls, Celery and offline replay all run through it."""

from typing import Protocol

from fsm_tooluse._runtime.commands import (
    ACQUIRE,
    ADMIT,
    AWAIT_DECISION,
    INVOKE,
    RECONCILE,
    REQUEST_APPROVAL,
    SETTLE,
    STOP,
    VALIDATE,
    Sleep,
)
from fsm_tooluse._runtime.lifecycle import Lifecycle


class CommandExecutor(Protocol):
    """Executes each command, and reports its outcome to the lifecycle."""

    def validate(self, lifecycle: Lifecycle) -> None: ...
    def acquire(self, lifecycle: Lifecycle) -> None: ...
    def request_approval(self, lifecycle: Lifecycle) -> None: ...
    def await_decision(self, lifecycle: Lifecycle) -> None: ...
    def admit(self, lifecycle: Lifecycle) -> None: ...
    def invoke(self, lifecycle: Lifecycle) -> None: ...
    def settle(self, lifecycle: Lifecycle) -> None: ...
    def reconcile(self, lifecycle: Lifecycle) -> None: ...
    def sleep(self, lifecycle: Lifecycle, command: Sleep) -> bool:
        """Return False to suspend the call instead of waiting."""


def dispatch_commands(
    lifecycle: Lifecycle, executor: CommandExecutor, single_step: bool = False
) -> None:
    """Execute commands until the call stops or is suspended, or for one transition."""
    initial_count = lifecycle.transition_count
    if lifecycle.command is VALIDATE:  # Only ever a call's first command.
        executor.validate(lifecycle)
    while not single_step or lifecycle.transition_count == initial_count:
        command = lifecycle.command
        if command is ADMIT:
            executor.admit(lifecycle)
        elif command is INVOKE:
            executor.invoke(lifecycle)
        elif command is SETTLE:
            executor.settle(lifecycle)
        elif command is STOP:
            return
        elif type(command) is Sleep:
            if not executor.sleep(lifecycle, command):
                return
        elif command is ACQUIRE:
            executor.acquire(lifecycle)
        elif command is REQUEST_APPROVAL:
            executor.request_approval(lifecycle)
        elif command is AWAIT_DECISION:
            executor.await_decision(lifecycle)
        else:
            assert command is RECONCILE
            executor.reconcile(lifecycle)
