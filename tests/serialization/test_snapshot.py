"""Snapshots of long lists, whose items are encoded in batches."""

import dataclasses
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fsm_tooluse._redaction import DEFAULT_MASKER
from fsm_tooluse._serialization.snapshot import take_snapshot


@dataclasses.dataclass
class Point:
    x: int


@given(st.integers(1, 100), st.sets(st.integers(0, 99), max_size=4), st.integers(0, 99))
def test_paths_index_the_original_list(row_count, secret_indexes, point_index):
    rows = [{"id": index, "at": {"x": 1}} for index in range(row_count)]
    expected = json.loads(json.dumps(rows))
    secret_indexes = sorted({index % row_count for index in secret_indexes})
    for index in secret_indexes:
        rows[index]["password"] = "hunter2"
        expected[index]["password"] = "***"
    rows[point_index % row_count]["at"] = Point(1)
    snapshot = take_snapshot({"rows": rows}, DEFAULT_MASKER)
    assert snapshot.value == {"rows": expected}
    assert snapshot.masked == tuple(("rows", index, "password") for index in secret_indexes)
    assert snapshot.lost == (("rows", point_index % row_count, "at"),)


@given(st.integers(1, 1000))
def test_truncated_list_is_a_prefix_and_is_listed_once(limit):
    numbers = list(range(1000, 1300))
    snapshot = take_snapshot(numbers, DEFAULT_MASKER, limit)
    assert snapshot.value == numbers[: len(snapshot.value)]
    assert limit // 6 - 1 <= len(snapshot.value) <= limit // 5 + 1
    assert snapshot.cut == ((),)


def test_values_beside_an_encoded_part_are_exact():
    numbers = (1 << 13_990, -0.0, 1e300, 2**64)
    snapshot = take_snapshot({"rows": [{"a": 1}], "numbers": numbers, "mixed": [(), numbers[0]]})
    assert repr(snapshot.value["numbers"]) == repr(list(numbers))
    assert snapshot.value["mixed"] == [[], numbers[0]]


def test_tuple_key_is_stored_as_text():
    assert take_snapshot({(1, "a"): 2}).value == {"[1, 'a']": 2}


@pytest.mark.parametrize("parents", [("order_id", "note"), ("note", "order_id")])
def test_key_with_secret_shape_is_judged_under_each_parent(parents):
    value = {parent: {"4000056655665556": (1,)} for parent in parents}
    assert take_snapshot(value, DEFAULT_MASKER).value == {
        "order_id": {"4000056655665556": [1]},
        "note": {"***": [1]},
    }
