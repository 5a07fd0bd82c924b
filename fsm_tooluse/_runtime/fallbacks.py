"""Selects what answers for a failed call: another tool, or the last good result."""

import copy
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from fsm_tooluse._core.context import ToolContext
from fsm_tooluse._core.states import ToolState
from fsm_tooluse._policy.clock import Clock
from fsm_tooluse._policy.store import Table, get_value, swap_value
from fsm_tooluse._redaction import Masker
from fsm_tooluse._runtime.lifecycle import Lifecycle
from fsm_tooluse._runtime.nesting import get_caller_key
from fsm_tooluse._serialization.snapshot import find_secrets
from fsm_tooluse._stores.memory import MemoryStore
from fsm_tooluse._tools.tool import LastGood, Tool


class _CachedResult(NamedTuple):
    cached_at: float
    result: Any
    masker: Masker


# Results may hold secrets and any kind of object, so they stay in this process.
_RESULTS: Table[_CachedResult | None] = Table("last_good", Any, None, capacity=1024)


class FallbackChain:
    def __init__(self, clock: Clock, create_call: Callable[..., Lifecycle]) -> None:
        self._clock = clock
        self._create_call = create_call
        self._cache = MemoryStore(clock)

    def iter_fallbacks(self, lifecycle: Lifecycle, tried_tools: set[str]) -> Iterator[Lifecycle]:
        """Yield the fallback calls for `lifecycle`. Each must stop before the next is requested."""
        call = lifecycle.call
        tool = lifecycle.tool
        if call.state is ToolState.SUCCESS and tool.caches_last_good:
            self._cache_result(lifecycle)
        tried_tools.add(tool.name)
        for option in tool.fallback if lifecycle.may_fall_back() else ():
            target: str | Tool
            masker = call.masker
            deadline = None
            if isinstance(option, str) and option not in tried_tools:
                target = option
                if call.deadline is not None:
                    deadline = max((call.expires_at or 0) - lifecycle.get_time(), 0)
            elif isinstance(option, LastGood) and (cached := self._get_cached(lifecycle, option)):
                target = _create_cache_tool(tool, cached.result)
                masker = masker.merge(cached.masker)
            else:
                continue
            key = get_caller_key(call)
            arguments = call.original_arguments or call.raw_arguments
            fallback = self._create_call(target, arguments, deadline, key, call.scope)
            # It belongs to the same operation, so it runs under the same record. If its tool's
            # key function returns a key, it acquires the record of that key as well.
            lease = lifecycle.execution_lease
            fallback.set_execution_lease(lease)
            fallback.call.execution_id = lease.record_id if lease else None
            fallback.call.fallback_for = call.id
            fallback.call.parent_id = call.parent_id
            fallback.call.is_cached_result = isinstance(option, LastGood)
            fallback.call.step = call.step
            fallback.call.instance = call.instance
            if fallback.tool.instances:
                fallback.tool.instances.inherit_instance(fallback.call)
            fallback.call.shares_arguments = call.shares_arguments
            # It has the same arguments, so the same names are secret.
            fallback.call.base_masker = fallback.call.base_masker.merge(masker)
            yield fallback
            yield from self.iter_fallbacks(fallback, tried_tools)

    def _cache_result(self, lifecycle: Lifecycle) -> None:
        if key := lifecycle.cache_key:
            call = lifecycle.call
            secrets = find_secrets(call.result, call.masker).with_values(call.masker.credentials)
            # The caller is free to mutate its result, so the cache keeps a copy.
            with suppress(Exception):
                cached = _CachedResult(self._clock.monotonic(), copy.deepcopy(call.result), secrets)
                self._cache.update(_RESULTS, key, swap_value, cached)

    def _get_cached(self, lifecycle: Lifecycle, policy: LastGood) -> _CachedResult | None:
        key = lifecycle.cache_key
        cached = self._cache.update(_RESULTS, key, get_value, None) if key else None
        return (
            cached
            if cached and self._clock.monotonic() - cached.cached_at <= policy.max_age
            else None
        )


def _create_cache_tool(tool: Tool, result: Any) -> Tool:
    return Tool(
        lambda _: copy.deepcopy(result),
        tool.parameters,
        name=f"{tool.name}:last_good",
        effect="read",
        retry=None,
        breaker=None,
    )


def ends_fallback_chain(fallback: ToolContext) -> bool:
    """Whether `fallback` succeeded, was held or denied, or may have written."""
    if fallback.state is not ToolState.FAILURE or fallback.unsafe_to_repeat:
        return True
    is_denied = fallback.error is not None and fallback.error.code == "denied"
    return is_denied or fallback_may_have_written(fallback)


def fallback_may_have_written(call: ToolContext) -> bool:
    """If so, the original call must not be repeated: it would not carry the fallback's key."""
    return call.fallback_for is not None and call.effect != "read" and call.maybe_executed
