"""Relates the logged calls that have one idempotency key, but no common execution record.

Each process with a memory store has its own record of a key, and release 0.1.0 had none.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import NamedTuple

from fsm_tooluse._executions.idempotency import KEY_PREFIX
from fsm_tooluse._runtime.replay_outcomes import Skip
from fsm_tooluse.replay import _rules as rules
from fsm_tooluse.replay._claims import ReplayClaim
from fsm_tooluse.replay._history import History, KeyIdentity, Lineage, get_key_identity

_MAY_HAVE_RUN_REASONS = frozenset({"unsafe", "running", "held", "unproven"})
_SETTLED_REASONS = frozenset({"done", "discarded"})


class _KeyUsage(NamedTuple):
    """What the calls with one key did.

    Attributes:
        settled_at: When the call `settled_call_id` used the key up. Infinite if it is in doubt.
        replay_call_id, replay_record_id: The last call that could be replayed, and its claim.
    """

    settled_at: float
    settled_call_id: str
    replay_call_id: str
    replay_record_id: str


class SharedKeys:
    def __init__(
        self, history: History, locate_claim: Callable[[Lineage], ReplayClaim], now: float
    ) -> None:
        self._history = history
        self._locate_claim = locate_claim
        self._now = now
        self._lineages: dict[KeyIdentity, list[Lineage]] = defaultdict(list)
        self._usages: dict[KeyIdentity, _KeyUsage] = {}
        for lineage in history.lineages.values():
            if identity := get_key_identity(lineage[0]):
                self._lineages[identity].append(lineage)

    def iter_skips(self, lineage: Lineage, claim: ReplayClaim, key_ttl: float) -> Iterator[Skip]:
        """Yield the evidence that another call with the key of `lineage` does its work."""
        first_call = lineage[0]
        if claim.record_id.startswith(KEY_PREFIX):
            return
        for call in first_call, *self._history.get_fallbacks(first_call):
            if (identity := get_key_identity(call)) is None:
                continue
            if identity not in self._usages:
                self._usages[identity] = self._compute_usage(identity)
            usage = self._usages[identity]
            if usage.settled_at > call.started - key_ttl:
                detail = (
                    f"{usage.settled_call_id} has the same idempotency key, and may have executed"
                )
                yield Skip("superseded", detail, forceable=True)
            elif usage.replay_call_id and usage.replay_record_id != claim.record_id:
                detail = (
                    f"{usage.replay_call_id} has the same idempotency key, and is the one to replay"
                )
                yield Skip("superseded", detail, forceable=True)

    def _compute_usage(self, identity: KeyIdentity) -> _KeyUsage:
        history = self._history
        settled = history.last_successes.get(identity, (-math.inf, ""))
        replayable = "", ""
        lineages = self._lineages[identity]
        for lineage in lineages if len(lineages) > 1 else ():
            call = lineage[0]
            if len(lineage) == 1 and call.is_refused_duplicate:
                continue  # It only reports another call's status.
            claim = self._locate_claim(lineage)
            skips = (
                *rules.iter_outcome_skips(history, lineage, claim, self._now),
                *rules.iter_input_skips(call),
                *rules.iter_safety_skips(history, lineage, claim, call.effect),
            )
            reasons = {skip.reason for skip in skips}
            if reasons & _SETTLED_REASONS:
                ended_at = claim.execution.updated_at if claim.execution else lineage[-1].ended
                settled = max(settled, (ended_at, call.id))
            elif reasons & _MAY_HAVE_RUN_REASONS:
                settled = math.inf, call.id
            elif not reasons:
                replayable = call.id, claim.record_id
        return _KeyUsage(*settled, *replayable)
