"""The admission controllers of one runtime. Executes the `Admit` and `Settle` commands."""

import threading

from fsm_tooluse._forks import register_fork_reset
from fsm_tooluse._journal.events import build_breaker_event
from fsm_tooluse._journal.recorder import Recorder
from fsm_tooluse._policy.breaker import BreakerTransition
from fsm_tooluse._policy.clock import Clock
from fsm_tooluse._policy.store import Reducer, Store, get_value
from fsm_tooluse._policy.upstream import UPSTREAMS, Admission, UpstreamState
from fsm_tooluse._runtime.admission_controller import AdmissionController
from fsm_tooluse._runtime.lifecycle import Lifecycle
from fsm_tooluse._runtime.store_failover import StoreFailover
from fsm_tooluse._tools.tool import Tool


class AdmissionRegistry:
    def __init__(self, store: Store, clock: Clock, recorder: Recorder) -> None:
        self._clock = clock
        self._recorder = recorder
        self.failover = StoreFailover(store, clock)
        self._controllers: dict[str, AdmissionController] = {}
        # Upstreams that no registered tool declares, oldest first. Their number is bounded.
        self._evictable_names: dict[str, None] = {}
        self.reset()
        register_fork_reset(self)

    def reset(self) -> None:
        self._lock = threading.Lock()
        for controller in self._controllers.values():
            controller.reset()

    def set_store(self, store: Store) -> None:
        self.failover.set_store(store)
        self.reset()

    def get_controller(
        self, name: str, tool: Tool | None = None, *, permanent: bool = False
    ) -> AdmissionController:
        """Return the controller of upstream `name`, after applying the limits of `tool` to it."""
        with self._lock:
            if name not in self._controllers:
                self._controllers[name] = AdmissionController(name, self.failover)
                self._evictable_names[name] = None
            controller = self._controllers[name]
            if tool:
                controller.apply_limits(tool)
            if permanent:
                self._evictable_names.pop(name, None)
            if len(self._evictable_names) > (UPSTREAMS.capacity or 0):
                oldest = next(iter(self._evictable_names))
                del self._evictable_names[oldest], self._controllers[oldest]
            return controller

    def admit(self, lifecycle: Lifecycle) -> None:
        tool = lifecycle.tool
        now = self._clock.monotonic()
        if lifecycle.abandoned_attempt and lifecycle.would_overlap_write():
            wait = Admission(wait="slot", delay=1.0)
            lifecycle.handle_admission(
                wait, now + lifecycle.unix_offset, wakeup=lifecycle.abandoned_attempt
            )
            return
        name = lifecycle.call.upstream or tool.name
        controller = self._controllers.get(name)
        if controller is None or tool.interval or tool.max_concurrency:
            controller = self.get_controller(name, tool)
        admission, lease = controller.admit(lifecycle, now)
        if admission.transitions:
            self._record_transitions(name, admission.transitions)
        if self.failover.is_durable:
            now = self._clock.monotonic()
        unix_time = now + lifecycle.unix_offset
        if lease is not None:
            lifecycle.handle_admission(admission, unix_time, lease)
        elif admission.wait == "circuit":
            may_wait = controller.should_wait_for_breaker(lifecycle, admission, now)
            lifecycle.handle_admission(admission, unix_time, may_wait=may_wait)
        else:
            wakeup = None if admission.is_paced else controller.get_wakeup(lifecycle)
            may_wait = admission.wait == "pause" and controller.should_wait_for_pause(
                lifecycle, admission, now
            )
            lifecycle.handle_admission(admission, unix_time, wakeup=wakeup, may_wait=may_wait)

    def settle(self, lifecycle: Lifecycle) -> None:
        breaker_wait = self.release(lifecycle)
        if lifecycle.call.error is None:
            lifecycle.handle_settlement(False, None)
            return
        controller = self._controllers.get(lifecycle.call.upstream or "")
        if breaker_wait and controller:
            now = self._clock.monotonic()
            may_wait = controller.should_wait_for_breaker(lifecycle, breaker_wait, now)
            controller.remove_waiting_call(lifecycle)  # It is counted again if it retries.
            # The breaker already limits retries, so they use no budget.
            lifecycle.handle_settlement(not may_wait, None)
        else:
            budget = controller.budget if controller else None
            lifecycle.handle_settlement(breaker_wait is not None, budget)

    def release(self, lifecycle: Lifecycle) -> Admission | None:
        """Release the call's lease or queue position. Return the breaker's wait for a retry."""
        lease = lifecycle.take_lease()
        if lease is None:
            if controller := self._controllers.get(lifecycle.call.upstream or ""):
                controller.cancel_wait(lifecycle)
            return None
        controller = self._controllers.get(lease.upstream) or self.get_controller(lease.upstream)
        breaker_wait, transitions = controller.settle(lifecycle, lease)
        if transitions:
            self._record_transitions(lease.upstream, transitions)
        return breaker_wait

    def get_upstream_state(self, name: str) -> UpstreamState:
        """Read the state of upstream `name`. Raise StoreUnavailableError if that fails."""
        return self.get_controller(name).apply_override(get_value, None)

    def override_breaker[Event](
        self,
        name: str,
        reducer: Reducer[UpstreamState, Event, tuple[BreakerTransition, ...]],
        event: Event,
    ) -> None:
        """Open or reset the breaker of upstream `name` manually."""
        self._record_transitions(name, self.get_controller(name).apply_override(reducer, event))

    def _record_transitions(self, name: str, transitions: tuple[BreakerTransition, ...]) -> None:
        now = self._clock.now()
        events = [build_breaker_event(name, transition, now) for transition in transitions]
        self._recorder.publish(events, True)
