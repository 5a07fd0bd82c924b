"""Writes that a call's tasks and threads make after the call has failed."""

import asyncio
import copy
import pickle
import threading
from contextlib import suppress
from multiprocessing.pool import ThreadPool

import pytest

from fsm_tooluse import NetworkError, Retry, Runtime, ToolError, current_call
from fsm_tooluse.replay import replay
from fsm_tooluse.testing import FakeClock

REFUSED = NetworkError("connection refused", maybe_executed=False)


@pytest.fixture(params=[False, True], ids=["memory", "sqlite"])
def runtime(request, tmp_path):
    return Runtime(store=tmp_path / "state.db" if request.param else None, retry=None)


@pytest.mark.parametrize(("effect", "status"), [("write", "in_doubt"), ("read", "failed")])
def test_late_call_of_a_task(runtime, effect, status):
    tasks = []

    @runtime.tool(effect=effect)
    async def send_email():
        return "sent"

    async def send_after_failure():
        await tasks[0]
        return await send_email()

    @runtime.tool(effect="idempotent")
    async def update_order():
        tasks.append(asyncio.create_task(send_after_failure()))
        raise REFUSED

    async def run_calls():
        tasks.append(asyncio.create_task(runtime.acall("update_order", idempotency_key="k")))
        return await tasks[0], await tasks[1]

    call, result = asyncio.run(run_calls())
    assert (result, runtime.get_execution(call.id).status) == ("sent", status)


@pytest.mark.parametrize("is_repeated_first", [False, True])
def test_late_write_of_a_thread(runtime, is_repeated_first):
    has_failed = threading.Event()
    threads = []
    emails = []
    get_address = runtime.tool(name="get_address", effect="read")(lambda: "address")
    send_email = runtime.tool(name="send_email", effect="write")(lambda to: emails.append(to))

    def send_after_failure():
        has_failed.wait(10)
        send_email(get_address())

    @runtime.tool(effect="idempotent")
    def update_order():
        if not threads:
            threads.append(threading.Thread(target=send_after_failure))
            threads[0].start()
            raise REFUSED

    runtime.call("update_order", idempotency_key="k")
    if is_repeated_first:
        runtime.call("update_order", idempotency_key="k")
    has_failed.set()
    threads[0].join()
    duplicate = runtime.call("update_order", idempotency_key="k")
    assert emails == ["address"]
    assert duplicate.stop_reason == (None if is_repeated_first else "unsafe_to_repeat")


def test_failed_call_can_be_copied_and_pickled(runtime):
    @runtime.tool(effect="write")
    def update_order():
        raise REFUSED

    call = runtime.call("update_order", idempotency_key="k")
    assert copy.deepcopy(call).id == pickle.loads(pickle.dumps(call)).id == call.id


class Mailer:
    """Starts threads that each send one email when they are released."""

    def __init__(self, runtime):
        self.emails = []
        self._threads = []
        self.send = runtime.tool(name="send", effect="write")(lambda to: self.emails.append(to))

    def start_thread(self, to="ann"):
        def send_when_released():
            released.wait(10)
            with suppress(ToolError):
                self.send(to)

        released = threading.Event()
        self._threads.append((released, threading.Thread(target=send_when_released)))
        self._threads[-1][1].start()

    def finish_thread(self, index):
        released, thread = self._threads[index]
        released.set()
        thread.join()


@pytest.mark.parametrize("repeat", ["retry", "key", "replay"])
@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
@pytest.mark.parametrize("store", [None, "state.db"])
def test_threads_of_two_runs_make_a_write_once(tmp_path, journal, store, order, repeat):
    retry = Retry(base=0.001) if repeat == "retry" else None
    runtime = Runtime(journal, store=store and tmp_path / store, retry=retry)
    mailer = Mailer(runtime)
    faults = [REFUSED]

    @runtime.tool(effect="idempotent")
    def update_order():
        mailer.start_thread()
        if faults:
            raise faults.pop()

    key = "k" if repeat == "key" else None
    runtime.call("update_order", idempotency_key=key)
    if repeat == "key":
        runtime.call("update_order", idempotency_key=key)
    elif repeat == "replay":
        assert replay(runtime, journal).counts == {"succeeded": 1}
    for index in order:
        mailer.finish_thread(index)
    assert mailer.emails == ["ann"]


def test_retry_may_make_one_write_twice_and_a_late_thread_another():
    runtime = Runtime(clock=FakeClock())
    mailer = Mailer(runtime)

    @runtime.tool(effect="idempotent")
    def update_order():
        if current_call().attempts == 1:
            mailer.start_thread("bob")
            raise REFUSED
        mailer.send("ann")
        mailer.start_thread("ann")

    update_order()
    mailer.finish_thread(0)
    mailer.finish_thread(1)
    assert mailer.emails == ["ann", "bob", "ann"]


@pytest.mark.parametrize("effect", ["read", "write"])
@pytest.mark.parametrize("store", [None, "state.db"])
def test_late_write_of_a_thread_prevents_a_replay(tmp_path, journal, store, effect):
    runtime = Runtime(journal, store=store and tmp_path / store, retry=None)
    mailer = Mailer(runtime)

    @runtime.tool(effect=effect)
    def update_order():
        mailer.start_thread()
        raise REFUSED

    runtime.call("update_order")
    mailer.finish_thread(0)
    assert [entry.reason for entry in replay(runtime, journal).entries] == ["unsafe"]


@pytest.mark.parametrize("is_write_late", [False, True])
@pytest.mark.parametrize("has_nested_call_failed", [False, True])
def test_task_of_a_finished_nested_call_marks_its_ancestor(
    runtime, is_write_late, has_nested_call_failed
):
    tasks = []
    released = asyncio.Event()

    @runtime.tool(effect="write")
    async def send_email(): ...

    async def send_when_released():
        await released.wait()
        await send_email()

    async def finish_task():
        released.set()
        await tasks[0]

    @runtime.tool(effect="read")
    async def schedule_email():
        tasks.append(asyncio.create_task(send_when_released()))
        if has_nested_call_failed:
            raise REFUSED

    @runtime.tool(effect="idempotent", retry=Retry(attempts=1 if is_write_late else 2, base=0.001))
    async def update_order():
        await runtime.acall("schedule_email")
        if not is_write_late:
            await finish_task()
        raise REFUSED

    async def run_calls():
        call = await runtime.acall("update_order", idempotency_key="k")
        await finish_task()
        return call

    call = asyncio.run(run_calls())
    assert (call.attempts, runtime.get_execution(call.id).status) == (1, "in_doubt")


@pytest.mark.parametrize("method", ["apply", "map", "starmap", "imap", "imap_unordered"])
def test_write_through_an_existing_multiprocessing_pool_is_nested(method):
    with ThreadPool(1) as pool:
        runtime = Runtime(clock=FakeClock())
        mailer = Mailer(runtime)

        @runtime.tool(effect="idempotent")
        def update_order():
            arguments = [("ann",)] if method == "starmap" else ["ann"]
            list(getattr(pool, method)(mailer.send, arguments) or ())
            raise REFUSED

        assert runtime.call("update_order").stop_reason == "unsafe_to_repeat"
    assert mailer.emails == ["ann"]
