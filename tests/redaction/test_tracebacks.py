"""Tracebacks show no secret, in messages or in frame locals."""

import io
import pickle
import subprocess
import traceback
from typing import Annotated

import pydantic
import pytest
import rich.console
import rich.traceback
import structlog

from fsm_tooluse import NetworkError, Retry, Runtime, ToolError, function_tool
from fsm_tooluse.http import http_tool
from fsm_tooluse.testing import FakeClock, FlakyServer

SECRET = "zq9" + "Xk7Lm2Vb8"


class VendorError(Exception):
    def __init__(self, key):
        self.request = {"key": key}

    def __str__(self):
        return f"rejected {self.request}"


def raise_with_note(key):
    error = LookupError("unknown")
    error.add_note(f"sent {key}")
    raise error


def raise_with_context(key):
    try:
        {}[key]
    except KeyError:
        raise RuntimeError("lookup failed")  # noqa: B904


def create_raiser(create_exception):
    def raise_exception(key):
        raise create_exception(key)

    return raise_exception


def raise_validation_error_in_group(key):
    try:
        pydantic.TypeAdapter(int).validate_python(key * 20)
    except ValueError as error:
        raise ExceptionGroup("all", [error]) from None


class DecodedError(Exception):
    @classmethod
    def from_exception_data(cls, message):
        return cls(message)


class UnprintableInput:
    def __repr__(self):
        raise RuntimeError


def reject_in_validator(key):
    def reject(value):
        raise ValueError(f"template {{error}} has {value}")

    pydantic.TypeAdapter(Annotated[str, pydantic.AfterValidator(reject)]).validate_python(key)


FAILURES = {
    "method named like pydantic's": create_raiser(DecodedError.from_exception_data),
    "validator message with a placeholder": reject_in_validator,
    "validation beside an unprintable input": lambda key: pydantic.TypeAdapter(
        list[int]
    ).validate_python([UnprintableInput(), key]),
    "message": create_raiser(lambda key: ValueError(f"bad key {key}")),
    "structured argument": create_raiser(lambda key: ValueError({"sent": [key]})),
    "file name": create_raiser(lambda key: FileNotFoundError(2, "missing", key)),
    "custom text": create_raiser(VendorError),
    "command": create_raiser(lambda key: subprocess.CalledProcessError(1, ["login", key])),
    "group": create_raiser(lambda key: ExceptionGroup("all", [ValueError(key)])),
    "tool error": create_raiser(lambda key: ToolError(key, detail=key)),
    "locals only": create_raiser(lambda key: ValueError()),
    "note": raise_with_note,
    "context": raise_with_context,
    "validation": lambda key: pydantic.TypeAdapter(int).validate_python(key * 20),
    "validation in a group": raise_validation_error_in_group,
    "syntax": lambda key: compile(f"{key} 1", "query", "eval"),
}


def render_tracebacks(error):
    """Return what the standard library, structlog and rich print for `error`."""
    console = rich.console.Console(file=io.StringIO(), width=300)
    console.print(
        rich.traceback.Traceback.from_exception(
            type(error), error, error.__traceback__, show_locals=True, extra_lines=0
        )
    )
    event = structlog.processors.dict_tracebacks(None, "error", {"exc_info": error})
    return "".join([*traceback.format_exception(error), str(event), console.file.getvalue()])


def get_unwrap_error(call):
    with pytest.raises(ToolError) as raised:
        call.unwrap()
    return raised.value


@pytest.mark.integration
@pytest.mark.parametrize("case_name", FAILURES)
def test_unwrap_traceback_has_no_secret_argument(driver, case_name):
    runtime = Runtime(retry=None)
    runtime.tool(name="t", effect="read")(lambda api_key: FAILURES[case_name](api_key))

    error = get_unwrap_error(driver.call(runtime, "t", {"api_key": SECRET}))

    assert "zq9" not in render_tracebacks(error)


@pytest.mark.integration
@pytest.mark.parametrize("fault", ["reset", 500])
def test_traceback_has_no_http_credential(driver, fault):
    runtime = Runtime(retry=None)
    with FlakyServer() as server:
        server.script(fault)
        runtime.add(http_tool("t", "GET", server.url, auth=SECRET))
        error = get_unwrap_error(driver.call(runtime, "t"))
    assert "zq9" not in render_tracebacks(error)


@pytest.mark.integration
def test_secret_known_only_to_function_is_masked():
    def fetch():
        token = SECRET
        raise ValueError(f"500 for https://shop.example/a?api_key={token}")

    runtime = Runtime()
    runtime.add(function_tool(fetch, effect="read"))
    assert "zq9" not in render_tracebacks(get_unwrap_error(runtime.call("fetch")))


def test_masked_cause_still_matches_retry_rule():
    retry = Retry(attempts=2, base=0, when=lambda error: isinstance(error.__cause__, VendorError))
    runtime = Runtime(retry=retry)
    runtime.tool(name="t", effect="read")(lambda api_key: FAILURES["custom text"](api_key))

    call = runtime.call("t", {"api_key": SECRET})

    assert call.attempts == 2
    assert call.error.__cause__.request == {"key": SECRET}
    assert b"VendorError" in pickle.dumps(call.error.__cause__)


def test_exception_without_secret_keeps_message_and_locals():
    @Runtime().tool(effect="read")
    def check(city):
        raise ValueError("invalid token: expired")

    with pytest.raises(ValueError, match="invalid token: expired") as raised:
        check("Paris")
    assert raised.traceback[-1].locals == {"city": "Paris"}


class Login(pydantic.BaseModel):
    user: str
    password: str = pydantic.Field(max_length=8)


@pytest.mark.parametrize("fields", [{"user": "ann"}, {}], ids=["too long", "missing field"])
@pytest.mark.parametrize("is_argument", [True, False])
def test_decorated_function_raises_validation_error_without_secret(fields, is_argument):
    @Runtime().tool(effect="read")
    def log_in(api_key):
        Login(**fields, password=api_key or SECRET)

    with pytest.raises(pydantic.ValidationError) as raised:
        log_in(SECRET if is_argument else None)
    assert "zq9" not in "".join(traceback.format_exception(raised.value))
    problem = raised.value.errors()[-1]
    assert (problem["type"], problem["loc"]) == ("string_too_long", ("password",))
    assert (problem["input"], problem["ctx"]) == (SECRET, {"max_length": 8})


def test_validation_error_without_secret_prints_its_input():
    @Runtime().tool(effect="read")
    def log_in(api_key):
        Login(user=["ann"], password="short")

    with pytest.raises(pydantic.ValidationError, match=r"input_value=\['ann'\]"):
        log_in(SECRET)


def test_copy_of_validation_error_keeps_problems_attributes_and_context():
    originals = []

    @Runtime().tool(effect="read")
    def log_in(api_key):
        try:
            try:
                raise KeyError("user")
            except KeyError:
                Login(user=7, password=api_key)
        except pydantic.ValidationError as error:
            error.row_index = 3
            originals.append(error)
            raise

    with pytest.raises(pydantic.ValidationError) as raised:
        log_in(SECRET)
    assert raised.value.errors() == originals[0].errors()
    assert raised.value.row_index == 3
    assert raised.value.__context__ is originals[0].__context__
    assert "zq9" not in "".join(traceback.format_exception(raised.value))


def test_enclosing_call_does_not_retry_the_copy_of_a_nested_validation_error():
    def classify_validation_error(exception):
        return NetworkError("invalid") if isinstance(exception, pydantic.ValidationError) else None

    runtime = Runtime(clock=FakeClock(), breaker=None, classifiers=[classify_validation_error])
    log_in = runtime.tool(name="log_in", effect="read")(lambda password: Login(password=password))
    runtime.tool(name="outer", effect="read")(lambda: log_in(SECRET))
    assert runtime.call("outer").attempts == 1
