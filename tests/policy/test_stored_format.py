"""The stored names of `upstreams.v2`. A change to these values requires a new table name."""

import msgspec

from fsm_tooluse._policy.upstream import UPSTREAMS

EVENT_TYPES = {event_type.stored_name: event_type for event_type in UPSTREAMS.event_types}


def assert_round_trips(document, value_type):
    data = msgspec.json.encode(document)
    assert msgspec.json.encode(msgspec.json.decode(data, type=value_type)) == data


def test_event_names_are_stable():
    expected_names = {"admit", "settle", "release", "renew", "open_by_hand", "reset_by_hand"}
    assert set(EVENT_TYPES) == expected_names


def test_state_field_names_are_stable():
    circuit = {
        "state": "HALF_OPEN",
        "period": 2,
        "failures": 3,
        "failing_since": 4.0,
        "failure_rate": 0.5,
        "cooldown": 6.0,
        "until": 7.0,
        "probe": "a",
        "opened_at": 1.0,
        "failed_calls": ["d"],
        "endpoints": ["e/"],
        "probed_at": 8.0,
        "failure_seconds": 9.0,
    }
    sample = {"accepted": 1.0, "throttled": 2.0, "seconds": 3.0, "busy_seconds": 4.0, "runs": 5}
    rate = {
        "interval": 1.0,
        "throttled_at": 2.0,
        "next_start": 3.0,
        "started": 4,
        "throttled_index": 5,
        "blocked_seconds": 6.0,
        "pause_seconds": 6.5,
        "accepted": 7,
        "previous_accepted": 8,
        "sample": sample,
        "throttled_interval": 8.5,
        "anomaly_score": 9.0,
        "trial_threshold": 10,
        "queued": 11,
        "required_gain": 12.0,
        "trial": sample,
        "tolerance": [0.5, 13.0],
        "speedup": 14.0,
    }
    ramp = {"started_at": 1.0, "expires_at": 2.0, "window": 3.0, "threshold": 4.0, "timeouts": 5}
    state = {
        "circuit": circuit,
        "pauses": {"tenant": [8.0, 9.0]},
        "next_start": 10.0,
        "slots": {"b": 11.0},
        "queue": {"c": 12.0},
        "slow_start": ramp,
        "rates": {"tenant": rate},
        "updated_at": 13.0,
        "clock_offset": 14.0,
    }
    assert_round_trips(state, UPSTREAMS.value_type)


def test_event_field_names_are_stable():
    request = {
        "token": "a",
        "breaker": {
            "failures": 1,
            "cooldown": 2.0,
            "max_cooldown": 3.0,
            "when_open": "wait",
            "grace_period": 4.0,
        },
        "scope": "tenant",
        "probe_lease": 4.0,
        "interval": 5.0,
        "max_concurrency": 6,
        "slot_lease": 7.0,
        "time_left": 8.0,
        "has_turn": True,
        "outer_token": "b",
        "outer_slot": "c",
        "endpoint": "e/",
    }
    admission = {
        "period": 9,
        "slot": "a",
        "tests_pause": True,
        "moves": [{"trigger": "probe", "source": "OPEN", "dest": "HALF_OPEN", "cooldown": None}],
        "wait": "slot",
        "delay": 10.0,
        "slot_count": 1,
        "paced_start": [2.0, 3.0, 4],
        "paced": True,
        "opened_at": 4.0,
        "outage_seconds": 5.0,
    }
    report = {
        "request": request,
        "admission": admission,
        "outcome": "answered",
        "older": 11,
        "pause": 12.0,
        "slot": "a",
        "timed_out": True,
        "throttled": True,
        "recent_count": 13,
        "refused": True,
        "queued_count": 14,
        "seconds": 15.0,
        "outage": True,
        "endpoint_pause": True,
    }
    assert_round_trips(request, EVENT_TYPES["admit"].payload_type)
    assert_round_trips(report, EVENT_TYPES["settle"].payload_type)
