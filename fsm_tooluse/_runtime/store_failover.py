"""Access to upstream state that fails over to process-local state during a store outage."""

import logging
import math
import threading
import time
import weakref
from collections import defaultdict

from msgspec.structs import replace

from fsm_tooluse._forks import register_fork_reset
from fsm_tooluse._journal.application_log import log_notice
from fsm_tooluse._policy import upstream
from fsm_tooluse._policy.clock import Clock
from fsm_tooluse._policy.store import (
    Reducer,
    Store,
    StoreUnavailableError,
    Table,
    get_value,
    swap_value,
)
from fsm_tooluse._policy.upstream import UPSTREAMS, UPSTREAMS_V1, UpstreamState
from fsm_tooluse._runtime.thread_pool import start_daemon_thread
from fsm_tooluse._stores.memory import MemoryStore

# A slot in a durable store is renewed while it is held, and expires soon after its process dies.
_SLOT_LEASE_SECONDS = 6.0
_RENEW_INTERVAL_SECONDS = 1.5
# Memory ends with its process, so there a lease only covers a call that is never finished.
_LOCAL_SLOT_LEASE_SECONDS = 86400.0
_RECONNECT_INTERVAL_SECONDS = 0.5
# A success is not reported within this time of reading a state that it would leave unchanged. It
# then counts as having ended at that read, before any failure that another process reported since.
_MAX_HEALTH_AGE_SECONDS = 0.02

# A store that is full, locked or read-only still answers reads, so the health check is a write.
_HEALTH_CHECK: Table[float] = Table("pulse.v1", float, 0.0, lifetime=60, capacity=1, durable=False)


class StoreFailover:
    def __init__(self, store: Store, clock: Clock) -> None:
        self._clock = clock
        self.set_store(store)
        register_fork_reset(self)

    def set_store(self, store: Store) -> None:
        self.store = store
        self.is_durable = store.durable
        self.slot_lease_seconds = (
            _SLOT_LEASE_SECONDS if store.durable else _LOCAL_SLOT_LEASE_SECONDS
        )
        self._local_store = MemoryStore(self._clock) if store.durable else store
        self._last_known_states: dict[str, UpstreamState] = {}
        # For each upstream that was healthy at its latest read: when that began, and the state.
        self._healthy_reads: dict[str, tuple[float, UpstreamState]] = {}
        # Converts the monotonic clock to the store's time, for updates of local state.
        self._clock_offset = self._clock.get_unix_offset()
        self.reset()

    def reset(self) -> None:
        self._lock = threading.Lock()
        self._held_slots: dict[tuple[str, str], Store] = {}
        self._is_renewing = False
        self._store_unavailable = False

    def update[Event, Result](
        self,
        name: str,
        reducer: Reducer[UpstreamState, Event, Result],
        event: Event,
        previous_store: Store | None = None,
    ) -> tuple[Store, Result]:
        """Apply `reducer` to upstream `name`. Return the store that was used, and the result.

        Args:
            previous_store: The store that admitted the attempt. A local lease is settled locally.
        """
        if (
            self.is_durable
            and not self._store_unavailable
            and previous_store is not self._local_store
        ):
            try:
                return self.store, self.update_shared(name, reducer, event)
            except StoreUnavailableError as error:
                self.begin_failover(str(error))
        if self._store_unavailable:
            self._seed_local_state(name)
        return self._local_store, self._local_store.update(
            UPSTREAMS,
            name,
            lambda state, event, _: reducer(state, event, self.get_local_time()),
            event,
        )

    def get_local_time(self) -> float:
        """Return the time for updates of local state. No step of the wall clock affects it."""
        return self._clock.monotonic() + self._clock_offset

    def start_renewing(self, name: str, slot: str, store: Store) -> None:
        """Renew the lease on `slot` until `stop_renewing`."""
        if not self.is_durable:
            return
        with self._lock:
            self._held_slots[name, slot] = store
            if not self._is_renewing:
                self._is_renewing = True
                start_daemon_thread("leases", self._renew_slots)

    def stop_renewing(self, name: str, slot: str) -> None:
        with self._lock:
            self._held_slots.pop((name, slot), None)

    def is_available(self) -> bool:
        return not self._store_unavailable

    def get_healthy_state(self, name: str, since: float = -math.inf) -> UpstreamState | None:
        """Return the state if it was just found healthy, by a read that began after `since`."""
        if read := self._healthy_reads.get(name):
            read_at, state = read
            if read_at > since and self._clock.monotonic() - read_at < _MAX_HEALTH_AGE_SECONDS:
                return state
        return None

    def try_reconnect(self) -> bool:
        try:
            self.store.update(_HEALTH_CHECK, "pulse", swap_value, time.time())
        except StoreUnavailableError:
            return False
        self._store_unavailable = False
        log_notice(logging.INFO, "store_rejoined")
        return True

    def update_shared[Event, Result](
        self, name: str, reducer: Reducer[UpstreamState, Event, Result], event: Event
    ) -> Result:
        """Apply `reducer` in the durable store. Raise StoreUnavailableError if that fails."""
        if name not in self._last_known_states:
            v1_state = self.store.update(UPSTREAMS_V1, name, get_value, None)
            if v1_state != UPSTREAMS_V1.default:
                self.store.update(UPSTREAMS, name, upstream.import_v1_state, v1_state)

        def reduce_and_observe(
            state: UpstreamState, event: Event, now: float
        ) -> tuple[UpstreamState | None, tuple[Result, UpstreamState | None, float]]:
            new_state, result = reducer(state, event, now)
            return new_state, (result, new_state, now)

        # The Redis store identifies a reducer through `__wrapped__`.
        reduce_and_observe.__wrapped__ = reducer  # type: ignore[attr-defined]
        read_at = self._clock.monotonic()
        result, state, now = self.store.update(UPSTREAMS, name, reduce_and_observe, event)
        self._clock_offset = now - self._clock.monotonic()
        states = self._last_known_states
        if name not in states and len(states) >= (UPSTREAMS.capacity or 0):
            states.clear()
            self._healthy_reads.clear()
        state = state or UPSTREAMS.default
        states[name] = state
        if state.is_healthy():
            self._healthy_reads[name] = read_at, state
        else:
            self._healthy_reads.pop(name, None)
        return result

    def _seed_local_state(self, name: str) -> None:
        """Start from the last known shared state, so that an open breaker stays open."""
        with self._lock:
            if state := self._last_known_states.pop(name, None):
                # Other processes' probes and slots are dropped: their release would never arrive.
                circuit = state.circuit
                circuit = replace(circuit, probe=None, until=0.0) if circuit.probe else circuit
                now = self.get_local_time() + state.clock_offset
                expiry = now + _SLOT_LEASE_SECONDS
                slots = {slot: expiry for held_name, slot in self._held_slots if held_name == name}
                state = replace(state, circuit=circuit, slots=slots, queue={})
                self._local_store.update(UPSTREAMS, name, swap_value, state)

    def _renew_slots(self) -> None:
        while True:
            time.sleep(_RENEW_INTERVAL_SECONDS)
            slots_by_upstream = defaultdict(list)
            with self._lock:
                for (name, slot), store in self._held_slots.items():
                    slots_by_upstream[name, store].append(slot)
                if not slots_by_upstream:
                    self._is_renewing = False
                    return
            for (name, store), slots in slots_by_upstream.items():
                self.update(name, upstream.renew_slots, (slots, _SLOT_LEASE_SECONDS), store)

    def begin_failover(self, cause: str) -> None:
        with self._lock:
            if self._store_unavailable:
                return
            self._store_unavailable = True
            self._healthy_reads.clear()
        log_notice(logging.WARNING, "store_unavailable", cause=cause, protection="local")
        start_daemon_thread("reconnect", _poll_store, weakref.ref(self))


def _poll_store(reference: weakref.ref[StoreFailover]) -> None:
    """Poll the store until it recovers, so that no call has to. Stops with its runtime."""
    while True:
        time.sleep(_RECONNECT_INTERVAL_SECONDS)
        failover = reference()
        if failover is None or failover.try_reconnect():
            return
        del failover
