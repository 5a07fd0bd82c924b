"""Container arguments of a decorated function, which pydantic need not rebuild."""

import enum
from decimal import Decimal
from typing import Annotated, Any, Literal, NotRequired, TypedDict

import pydantic
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fsm_tooluse import Runtime, ToolError
from fsm_tooluse._tools.exact_types import compile_parameter_checks


class Row(TypedDict):
    a: int
    b: NotRequired[list[Literal["a", "b"]] | None]


@pydantic.with_config(str_to_upper=True)
class UppercaseRow(TypedDict):
    a: str


Size = enum.StrEnum("Size", "a")
ANNOTATIONS = [
    list[int],
    list[float | None],
    list[int | str],
    list[dict],
    list[Row],
    dict[str, float],
    dict[str, list[bool]],
    dict[str, Any],
]
SCALARS = st.sampled_from([None, True, 1, 1.0, 10**400, "a", "c", "\ud800", Size.a, Decimal(1)])
VALUES = st.recursive(
    SCALARS,
    lambda members: (
        st.lists(members, max_size=2)
        | st.tuples(members)
        | st.dictionaries(st.sampled_from(["a", "b", "c", 1]), members, max_size=2)
    ),
    max_leaves=4,
)


def create_adapter(annotation):
    return pydantic.TypeAdapter(TypedDict("Arguments", {"value": annotation}))


ADAPTERS = list(map(create_adapter, ANNOTATIONS))


@given(VALUES)
def test_value_that_passes_check_is_unchanged_by_pydantic(member):
    for adapter in ADAPTERS:
        check = compile_parameter_checks(adapter.core_schema)["value"]
        for value in member, [member], {"a": member}, [{"a": 1, "b": member}], [{"a": member}]:
            if check([value]):
                validated = adapter.validate_python({"value": value}, strict=True, extra="forbid")
                assert validated == {"value": value}


@pytest.mark.parametrize(
    "annotation",
    [
        Annotated[list[int], pydantic.Field(min_length=1)],
        Annotated[list[int] | None, pydantic.Field(max_length=1)],
        Annotated[list[int], pydantic.Field(alias="other")],
        Annotated[list[int], pydantic.AfterValidator(sorted)],
        list[pydantic.PositiveInt],
        list[pydantic.FiniteFloat],
        list[pydantic.SecretStr],
        list[UppercaseRow],
        dict[int, str],
    ],
)
def test_constraint_or_conversion_is_left_to_pydantic(annotation):
    assert compile_parameter_checks(create_adapter(annotation).core_schema) == {}


def test_function_receives_exact_container_beside_converted_arguments():
    @Runtime().tool(effect="read")
    def echo(rows: list[Row], prices: list[float], count: int):
        return rows, prices, count

    rows = [{"a": 1}, {"a": 2, "b": ["a"]}]
    received_rows, prices, count = echo(rows, [Decimal("1.5")], "3")
    assert received_rows is rows
    assert (type(prices[0]), count) == (float, 3)


@pytest.mark.parametrize("row", [{}, {"a": True}, {"a": 1, "c": 1}, {"a": 1, "b": ["c"]}])
def test_invalid_row_is_rejected(row):
    @Runtime().tool(effect="read")
    def count_rows(rows: list[Row]):
        return len(rows)

    with pytest.raises(ToolError, match=r"rows\[1\]"):
        count_rows([{"a": 1}, row])


def test_validator_and_default_factory_see_other_arguments():
    def add_item_count(value, info):
        return value + len(info.data["items"])

    runtime = Runtime()

    @runtime.tool(effect="read")
    def add(items: list[int], total: Annotated[int, pydantic.AfterValidator(add_item_count)]):
        return total

    count_field = pydantic.Field(default_factory=lambda data: len(data["items"]))

    @runtime.tool(effect="read")
    def get_count(items: list[int], count: int = count_field):
        return count

    assert add([1, 2], 10) == 12
    assert get_count([1, 2]) == 2
