"""A killed call's secrets are erased once an operator resolves it as not executed."""

import os

import pytest

from fsm_tooluse import Runtime
from tests.stores.concurrency import FORK


@pytest.mark.integration
@pytest.mark.parametrize("approval", [False, True])
def test_killed_call_is_masked_when_resolved_as_not_executed(tmp_path, approval):
    runtime = Runtime(store=tmp_path / "state.db")

    @runtime.tool(effect="write", approval=approval)
    def log_in(user: str, password: str):
        os._exit(1)

    def call_and_approve():
        runtime.resume(runtime.call("log_in", {"user": "ann", "password": "typed-zq9"}).id, True)

    process = FORK.Process(target=call_and_approve)
    process.start()
    process.join()
    (execution,) = runtime.list_executions(status="in_doubt")
    assert execution.arguments["password"] == "typed-zq9"
    resolved = runtime.resolve_execution(execution.call_id, executed=False)
    assert resolved.arguments == {"user": "ann", "password": "***"}
    assert not any(b"typed-zq9" in path.read_bytes() for path in tmp_path.glob("state.db*"))
