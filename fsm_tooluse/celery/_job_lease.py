"""One delivery's lease on a job: claims it, renews it, and saves its progress."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from fsm_tooluse._core.context import ToolContext
from fsm_tooluse._core.states import ToolState
from fsm_tooluse._policy.store import Store, StoreUnavailableError, Table
from fsm_tooluse._runtime.thread_pool import THREAD_POOL
from fsm_tooluse.celery import _jobs as jobs
from fsm_tooluse.celery._jobs import JOBS, JobProgress, JobRecord, LeaseRequest
from fsm_tooluse.celery._retrying_store import RetryingStore


class JobLostError(Exception):
    """Progress could not be saved: the store stayed unavailable, or the job has another owner."""


class JobLease:
    def __init__(
        self, store: Store, job_id: str, lease: float, finished_jobs: Table[JobRecord]
    ) -> None:
        self.retrying_store = RetryingStore(store)
        self._store = store
        self._job_id = job_id
        self._lease = LeaseRequest(os.urandom(8).hex(), lease)
        self._finished_jobs = finished_jobs
        self.job, self.due_in = store.update(JOBS, job_id, jobs.claim_job, self._lease)
        self.is_owner = self.job.owner == self._lease.owner

    @contextmanager
    def keep_alive(self) -> Iterator[None]:
        ended = threading.Event()

        def renew_until_ended() -> None:
            while not ended.wait(self._lease.seconds / 5):
                with suppress(StoreUnavailableError):
                    self._store.update(JOBS, self._job_id, jobs.renew_lease, self._lease)

        THREAD_POOL.submit(renew_until_ended)
        try:
            yield
        finally:
            ended.set()

    def save_progress(
        self,
        calls: dict[str, str],
        countdown: float | None = None,
        final_call: ToolContext | None = None,
        may_have_run: bool = False,
    ) -> None:
        """Raise JobLostError if the job was not saved. Nothing more may then be run."""
        progress = JobProgress(self._lease, calls, countdown, may_have_run=may_have_run)
        table = JOBS
        if final_call:
            progress = JobProgress(
                self._lease,
                calls,
                None,
                final_call.tool_name,
                final_call.state is ToolState.SUCCESS,
            )
            table = JOBS if final_call.awaiting_approval else self._finished_jobs
        with suppress(StoreUnavailableError):
            if self.retrying_store.update(table, self._job_id, jobs.save_progress, progress):
                return
        raise JobLostError
