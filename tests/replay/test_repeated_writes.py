"""Replay does not repeat a failed write that the caller has retried without a key."""

import pytest

from fsm_tooluse import NetworkError, Runtime
from fsm_tooluse.replay import CallFilter, replay


@pytest.fixture
def bank(journal, tmp_path):
    class Bank:
        runtime = Runtime(journal, retry=None, breaker=None, store=tmp_path / "store.db")
        charges = []  # noqa: RUF012
        next_outcome = "success"

        def charge(self, outcome, cents=100, scope=None):
            self.next_outcome = outcome
            call = self.runtime.call("charge", {"cents": cents}, scope=scope)
            self.next_outcome = "success"
            return call

    bank = Bank()

    @bank.runtime.tool(effect="write")
    def charge(cents: int):
        if bank.next_outcome == "refused":
            raise NetworkError("refused", maybe_executed=False)
        bank.charges.append(cents)
        if bank.next_outcome == "lost_reply":
            raise NetworkError("reset")

    return bank


@pytest.mark.parametrize("retry_outcome", ["success", "lost_reply"])
def test_failures_before_a_retry_that_executed_are_superseded(bank, journal, retry_outcome):
    failed_ids = [bank.charge("refused").id for _ in range(2)]
    retry = bank.charge(retry_outcome)

    entries = replay(bank.runtime, journal).entries

    assert [entry.reason for entry in entries[:2]] == ["superseded"] * 2
    assert retry.id in entries[0].detail
    assert bank.charges == [100]
    replay(bank.runtime, journal, filter=CallFilter(calls=failed_ids[0]), force=True)
    assert bank.charges == [100, 100]


@pytest.mark.parametrize(
    "outcomes",
    [
        ["success", "refused"],
        ["success", "refused", "success"],
        ["refused", "success", "success"],
        ["refused", "refused"],
    ],
)
def test_identical_writes_are_separate_without_evidence_of_a_retry(bank, journal, outcomes):
    for outcome in outcomes:
        bank.charge(outcome)
    assert replay(bank.runtime, journal).ok
    assert len(bank.charges) == len(outcomes)


@pytest.mark.parametrize("difference", [{"cents": 200}, {"scope": {"tenant": "b"}}])
def test_later_write_with_other_input_supersedes_nothing(bank, journal, difference):
    bank.charge("refused")
    bank.charge("success", **difference)
    assert replay(bank.runtime, journal).counts == {"succeeded": 1}


def test_identical_write_after_the_key_ttl_supersedes_nothing(journal, clock):
    runtime = Runtime(journal, retry=None, clock=clock)
    faults = [NetworkError("refused", maybe_executed=False)]

    @runtime.tool(effect="write")
    def bill_month(customer: str):
        if faults:
            raise faults.pop()

    runtime.call("bill_month", {"customer": "ann"})
    clock.advance(30 * 86400)
    bill_month("ann")
    assert replay(runtime, journal).counts == {"succeeded": 1}


def test_overlapping_logs_count_a_retry_once(bank, journal, tmp_path):
    bank.charge("refused")
    bank.charge("success")
    copy = tmp_path / "copy.jsonl"
    copy.write_bytes(journal.read_bytes())
    assert replay(bank.runtime, [journal, copy]).counts == {"skipped": 1}
