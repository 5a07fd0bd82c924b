"""The retry budget, which keeps retries from multiplying the load on a failing upstream."""

from dataclasses import dataclass

from fsm_tooluse._policy.retry import Retry

# The reserve covers every retry of this many calls, so the budget never limits light traffic.
_RESERVE_CALL_COUNT = 5
# Unused tokens expire after about this long, which limits retry bursts.
_WINDOW_SECONDS = 5.0
_SECONDS_PER_FREE_TOKEN = 30.0


@dataclass(slots=True)
class RetryBudget:
    """A token bucket: each call adds `Retry.budget` tokens, and each retry removes one token.

    The ratio is the same in every process, so the budget is not stored. It has no lock: a lost
    update changes the balance by at most one token.
    """

    balance: float = 0.0
    window_tokens: float = 0.0
    window_start: float = 0.0

    def deposit_tokens(self, tokens: float, now: float) -> None:
        """Add `tokens` for a call's first attempt."""
        if (elapsed := now - self.window_start) > _WINDOW_SECONDS:
            max_balance = max(min(self.balance, self.window_tokens), 0.0)
            self.balance = min(self.balance + elapsed / _SECONDS_PER_FREE_TOKEN, max_balance)
            self.window_tokens = 0.0
            self.window_start = now
        self.balance += tokens
        self.window_tokens += tokens

    def withdraw_token(self, retry: Retry) -> bool:
        """Remove one token. Return False if the balance and the reserve are exhausted."""
        if self.balance + _RESERVE_CALL_COUNT * (retry.attempts - 1) < 1:
            return False
        self.balance -= 1
        return True
