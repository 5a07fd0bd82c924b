"""Joins a runtime to a Celery app: submitting calls, and the task that serves them."""

import logging
import math
import threading
from functools import cached_property, partial
from typing import Any
from weakref import WeakKeyDictionary

from fsm_tooluse._core.context import ToolContext
from fsm_tooluse._core.errors import ToolError, create_rejection_error
from fsm_tooluse._extras import require_extra
from fsm_tooluse._journal.application_log import log_notice
from fsm_tooluse._policy.retry import require_at_least
from fsm_tooluse._policy.store import StoreUnavailableError, get_value, require_store
from fsm_tooluse._runtime.asyncio_driver import run_in_thread
from fsm_tooluse._runtime.driver_services import notify_ancestors_of_write
from fsm_tooluse._runtime.operator_methods import DEFAULT_REDRIVE_RATE
from fsm_tooluse._runtime.redriver import Redriver
from fsm_tooluse._runtime.runtime import Arguments, Runtime, Scope, get_engine
from fsm_tooluse.celery import _jobs as jobs
from fsm_tooluse.celery._driver import QUEUE_GRACE_SECONDS, JobDelivery, keep_key_record
from fsm_tooluse.celery._handle import Handle
from fsm_tooluse.celery._job_lease import JobLease, JobLostError
from fsm_tooluse.celery._jobs import JOBS, JobRecord

with require_extra("celery"):
    from celery.exceptions import Reject  # type: ignore[import-untyped]
    from celery.utils.quorum_queues import detect_quorum_queues  # type: ignore[import-untyped]

MESSAGE_VERSION = 1

# A delayed message waits unacknowledged in a worker, and brokers redeliver it after a timeout.
_MAX_COUNTDOWN_SECONDS = 300.0

# Celery would silently keep the first of two tasks with one name.
_task_names: WeakKeyDictionary[Any, set[str]] = WeakKeyDictionary()


class CeleryWorkers:
    """Runs a runtime's calls on Celery workers. Submitters and workers create it identically.

    An ended call is stored with its secrets masked. A waiting or held call is kept for 30 days
    after its last change. A worker retries a failed store update for 2 minutes. If it cannot load a
    call, it logs `worker_failed` and requeues the call after `lease` seconds. If a worker that was
    presumed dead succeeds, the handle returns that success.

    A worker stays occupied while an `approver` decides, and while an idempotent function's
    timed-out thread runs. A call polls for a concurrency slot within 2 s, so direct calls take
    priority. `Runtime.resume` runs a held call in its own process; the handle then gets the
    outcome, without the later `history` or `response`.

    Args:
        runtime: Its store must be one that they all share.
        app: The `celery.Celery` app. It needs no result backend.
        name: The name of the task that is registered with `app`.
        queue: Where messages go, in place of the app's own routing.
        lease: A worker is presumed dead after about 1.5 times this many seconds with no renewal.
        keep_results: Seconds for which a call that has ended stays in the store.
    """

    def __init__(
        self,
        runtime: Runtime,
        app: Any,
        *,
        name: str = "fsm_tooluse.call",
        queue: str | None = None,
        lease: float = 20.0,
        keep_results: float = 86400.0,
    ) -> None:
        self._engine = get_engine(runtime)
        if not self._engine.store.durable:
            raise ValueError(
                'workers need a store that they share: Runtime(store="postgresql://...")'
            )
        require_at_least("lease", lease, 0.1)
        require_at_least("keep_results", keep_results, 1)
        if name in _task_names.setdefault(app, set()):
            raise ValueError(f"the app already has a task named {name!r}; pass another name=")
        _task_names[app].add(name)
        self._app = app
        self._queue = queue
        self._lease = lease
        self._finished_jobs = jobs.create_finished_jobs_table(keep_results)

        def handle_message(call_id: str, v: int) -> None:
            if v != MESSAGE_VERSION:
                raise ValueError(f"the message for {call_id} is version {v}; upgrade fsm_tooluse")
            self._handle_delivery(call_id)

        self._task = app.task(
            handle_message,
            name=name,
            shared=False,
            serializer="json",
            ignore_result=True,
            # A delivery that ends prematurely, for any reason, must be redelivered.
            acks_late=True,
            reject_on_worker_lost=True,
            acks_on_failure_or_timeout=False,
        )

    def submit(
        self,
        name: str,
        arguments: Arguments = None,
        *,
        deadline: float | None = None,
        idempotency_key: str | None = None,
        scope: Scope = None,
    ) -> Handle:
        """Have a worker make a call. The arguments are those of `Runtime.call`.

        A `deadline` passed here starts now. The retry policy's deadline excludes time in the queue.
        A result that cannot be serialized fails with `invalid_result`.

        Raises:
            ToolError: The store or the broker did not take the call. It will not run, unless the
                error says `maybe_executed`.
            TypeError: An argument has no saved form.
        """
        lifecycle = self._engine.create_call(name, arguments, deadline, idempotency_key, scope)
        call = lifecycle.call
        call.error = None  # Whether there is such a tool is for the worker to say.
        job = JobRecord({call.tool_name: call.to_json()})
        lifecycle.require_time_for_handoff()
        notify_ancestors_of_write(lifecycle, self._engine.executions)
        self._reserve_key(call, job)
        handle = self._enqueue_job(call.id, job)
        lifecycle.handle_handoff()
        return handle

    async def asubmit(self, name: str, arguments: Arguments = None, **options: Any) -> Handle:
        """`submit`, for asyncio."""
        return await run_in_thread(partial(self.submit, name, arguments, **options))

    def resume(
        self, call_id: str, approve: bool, by: str | None = None, *, reason: str | None = None
    ) -> Handle:
        """Decide on a held call, and have a worker continue it. Only `True` approves.

        Raises:
            ToolError: No such call is held, or the store or the broker did not take the decision.
        """
        call = self._engine.approvals.get_held_call(call_id)
        with require_store():
            held_job = self._engine.store.update(
                JOBS, call.fallback_for or call.id, get_value, None
            )
        job = JobRecord(
            {call.tool_name: call.to_json()},
            decision=(approve is True, by and str(by)),
            decision_reason=reason and str(reason),
            has_external_caller=held_job.has_external_caller or not held_job.calls,
        )
        lease = self._engine.approvals.acquire_record(
            call, write_started=False, decided_by=by, reason=reason
        )
        lease.suspend(call, QUEUE_GRACE_SECONDS)
        keep_key_record(self._engine, lease)
        try:
            return self._enqueue_job(call.id, job)
        except ToolError as error:
            if not error.maybe_executed:
                lease.release()
            raise

    async def aresume(
        self, call_id: str, approve: bool, by: str | None = None, *, reason: str | None = None
    ) -> Handle:
        """`resume`, for asyncio."""
        return await run_in_thread(partial(self.resume, call_id, approve, by, reason=reason))

    def handle(self, call_id: str) -> Handle:
        """The handle of a call that was submitted earlier, by any process."""
        return Handle(self._engine.executions.log, call_id)

    def schedule_redrive(
        self, interval: float = 30.0, *, rate: str = DEFAULT_REDRIVE_RATE, concurrency: int = 8
    ) -> None:
        """Have `celery beat` start `Runtime.redrive_executions` every `interval` seconds."""
        require_at_least("interval", interval, 0.1)
        redriver = Redriver(self._engine, rate, concurrency)
        pass_lock = threading.Lock()

        def run_pass() -> None:
            if not pass_lock.acquire(blocking=False):
                return  # The previous pass is still running in this process.
            try:
                redriver.run_pass()
            except StoreUnavailableError as error:
                log_notice(logging.WARNING, "redrive_failed", cause=str(error))
            finally:
                pass_lock.release()

        name = f"{self._task.name}.redrive"
        task = self._app.task(run_pass, name=name, shared=False, ignore_result=True)
        routing = {"queue": self._queue} if self._queue else {}
        self._app.add_periodic_task(interval, task.s(), name=name, expires=interval, **routing)

    def recover(self) -> int:
        """Send a new message for every unfinished call, and return their count.

        It is for a broker that has lost messages, and is harmless at any other time.
        """
        try:
            unfinished = [key for key, job in self._engine.store.items(JOBS) if not job.final_tool]
        except StoreUnavailableError as error:
            raise create_rejection_error("store_unavailable", str(error)) from None
        for call_id in unfinished:
            self._send_message(call_id)
        return len(unfinished)

    def _reserve_key(self, call: ToolContext, job: JobRecord) -> None:
        """Keep the record of the call's key, if it has one, until a worker has taken the job."""
        tool = self._engine.tools.get(call.tool_name)
        record_id = call.execution_id
        if record_id is None and tool and tool.idempotency_key:
            # A key function needs validated arguments, and validation does no I/O.
            saved_call = ToolContext.from_json(job.calls[call.tool_name])
            self._engine.restore_lifecycle(saved_call).validate()
            record_id = saved_call.execution_id
        if record_id:
            with require_store():
                self._engine.executions.log.add_queued_call(record_id, call.id)

    def _enqueue_job(self, call_id: str, job: JobRecord) -> Handle:
        store = self._engine.store
        is_reachable = False
        try:
            # A read distinguishes an unavailable store from one that may have stored the job.
            store.update(JOBS, call_id, get_value, None)
            is_reachable = True
            store.update(JOBS, call_id, jobs.insert_job, job)
        except StoreUnavailableError as error:
            if is_reachable:
                self._withdraw_job(call_id, job)
            raise create_rejection_error("store_unavailable", str(error)) from None
        try:
            self._send_message(call_id)
        except Exception as error:
            # The message may have gone out all the same.
            if self._withdraw_job(call_id, job):
                message = f"the broker did not take the call ({type(error).__name__})"
                raise create_rejection_error("broker_unavailable", message) from error
        return self.handle(call_id)

    def _withdraw_job(self, call_id: str, job: JobRecord) -> bool:
        try:
            return self._engine.store.update(JOBS, call_id, jobs.withdraw_job, job)
        except StoreUnavailableError as error:
            raise ToolError(f"call {call_id} may yet run: {error}", code="in_doubt") from None

    def _handle_delivery(self, call_id: str) -> None:
        """Every message that finds its call unfinished is followed by exactly one more."""
        try:
            wait = self._run_job(call_id)
        except StoreUnavailableError, JobLostError:
            wait = self._lease / 10
        except Exception as error:
            # Only the type: the message could quote an argument.
            log_notice(logging.ERROR, "worker_failed", call_id=call_id, cause=type(error).__name__)
            wait = self._lease
        if wait is not None:
            try:
                self._send_message(call_id, wait)
            except Exception as error:
                raise Reject(type(error).__name__, requeue=True) from None

    def _run_job(self, call_id: str) -> float | None:
        """Run the job if it is free and due. Return the seconds until it needs a worker again."""
        job_lease = JobLease(self._engine.store, call_id, self._lease, self._finished_jobs)
        if job_lease.is_owner:
            with job_lease.keep_alive():
                return JobDelivery(self._engine, job_lease).run()
        if not job_lease.job.calls:
            log_notice(logging.ERROR, "unknown_call", call_id=call_id)
        return job_lease.due_in or None

    @cached_property
    def _uses_quorum_queues(self) -> bool:
        with self._app.connection_for_write() as connection:
            return bool(detect_quorum_queues(self._app, connection.transport.driver_type)[0])

    def _send_message(self, call_id: str, wait: float = 0.0) -> None:
        settings = self._app.conf
        if settings.task_always_eager:
            self._engine.clock.sleep(wait)  # Eager tasks ignore a countdown.
        elif wait and self._uses_quorum_queues:
            wait = math.ceil(wait)  # Their delayed delivery takes whole seconds, and at least one.
        visibility = settings.broker_transport_options.get("visibility_timeout", math.inf)
        self._task.apply_async(
            kwargs={"call_id": call_id, "v": MESSAGE_VERSION},
            countdown=min(wait, visibility / 2, _MAX_COUNTDOWN_SECONDS) or None,
            **({"queue": self._queue} if self._queue else {}),
        )
