"""The stored form of a submitted call, and the reducers by which a worker claims and saves it.

A message only names a job, so it may arrive twice, late or early: its worker finds the job
finished, owned, not yet due, or free. The job's lease decides which worker continues the call.
Whether that call may attempt a write is decided by the execution log.
"""

import dataclasses

import msgspec
from msgspec import field
from msgspec.structs import replace

from fsm_tooluse._policy.store import Table


class JobRecord(msgspec.Struct, frozen=True, omit_defaults=True):
    """One submitted call, with its fallback calls. Times are the store's.

    Attributes:
        calls: Saved calls by tool name, the submitted one first.
        decision: For a call that was held: whether it was approved, and by whom.
        due_at: When it may continue.
        saved_at: When `calls` was last written.
        owner: The delivery that is running it, until `lease_expires_at`.
        is_suspect: Whether the owner's lease has expired once without a renewal.
        final_tool: Once it has finished, the tool whose call the submitter receives.
        may_have_run: Whether the store may have lost an earlier delivery's progress.
        has_external_caller: Whether the call was held outside Celery. Its caller, such as a flow,
            then reads the result from the execution record.
    """

    calls: dict[str, str] = field(name="calls", default={})
    decision: tuple[bool, str | None] | None = field(name="decision", default=None)
    decision_reason: str | None = field(name="decision_reason", default=None)
    due_at: float = field(name="due", default=0.0)
    saved_at: float = field(name="saved_at", default=0.0)
    owner: str | None = field(name="owner", default=None)
    lease_expires_at: float = field(name="lease_ends", default=0.0)
    is_suspect: bool = field(name="suspect", default=False)
    final_tool: str | None = field(name="answer", default=None)
    succeeded: bool = field(name="succeeded", default=False)
    may_have_run: bool = field(name="may_have_run", default=False)
    has_external_caller: bool = field(name="external", default=False)


class LeaseRequest(msgspec.Struct, frozen=True):
    """One delivery's token, and the seconds for which each renewal holds the job."""

    owner: str
    seconds: float


class JobProgress(msgspec.Struct, frozen=True):
    """What an owner saves. With a `countdown` or a `final_tool`, it also releases the job."""

    lease: LeaseRequest
    calls: dict[str, str]
    countdown: float | None = None
    final_tool: str | None = None
    succeeded: bool = False
    may_have_run: bool = False


JOBS: Table[JobRecord] = Table("jobs.v1", JobRecord, JobRecord(), lifetime=30 * 86400)


def create_finished_jobs_table(lifetime: float) -> Table[JobRecord]:
    return dataclasses.replace(JOBS, lifetime=lifetime)


def insert_job(_previous: JobRecord, job: JobRecord, now: float) -> tuple[JobRecord, None]:
    return replace(job, due_at=now, saved_at=now), None


def withdraw_job(job: JobRecord, inserted: JobRecord, _now: float) -> tuple[JobRecord | None, bool]:
    """Delete a job that was just inserted, unless a worker has already claimed it."""
    is_unchanged = replace(job, due_at=0.0, saved_at=0.0) == inserted
    return None if is_unchanged else job, is_unchanged


def claim_job(
    job: JobRecord, lease: LeaseRequest, now: float
) -> tuple[JobRecord, tuple[JobRecord, float]]:
    """Take the job if it is free and due. The result also has the seconds until it is due."""
    if not job.calls or job.final_tool:
        return job, (job, 0.0)
    if job.owner is None and now < job.due_at:
        # It is written back, so that the record cannot expire during a long wait.
        return replace(job), (job, job.due_at - now)
    if job.owner and now >= job.lease_expires_at and not job.is_suspect:
        # The store itself may have been unavailable, so a live owner gets time to renew.
        job = replace(job, is_suspect=True, lease_expires_at=now + lease.seconds / 2)
    if job.owner and now < job.lease_expires_at:
        return job, (job, job.lease_expires_at - now)
    job = replace(job, owner=lease.owner, lease_expires_at=now + lease.seconds, is_suspect=False)
    return job, (job, job.due_at - now)


def renew_lease(job: JobRecord, lease: LeaseRequest, now: float) -> tuple[JobRecord, None]:
    if job.owner != lease.owner:
        return job, None
    return replace(job, lease_expires_at=now + lease.seconds, is_suspect=False), None


def save_progress(job: JobRecord, progress: JobProgress, now: float) -> tuple[JobRecord, bool]:
    """Store an owner's progress. The result is False if the job is no longer that owner's."""
    lease = progress.lease
    # A worker that was presumed dead may still report a success, which is better than a guess.
    if job.owner != lease.owner and not (progress.succeeded and job.calls and not job.succeeded):
        # An earlier update may have been applied although its reply was lost.
        return job, job.owner is None and job.calls == progress.calls
    job = JobRecord(
        progress.calls,
        saved_at=now,
        may_have_run=progress.may_have_run,
        has_external_caller=job.has_external_caller,
    )
    if progress.final_tool:
        return replace(job, final_tool=progress.final_tool, succeeded=progress.succeeded), True
    if progress.countdown is not None:
        return replace(job, due_at=now + progress.countdown), True
    return replace(job, due_at=now, owner=lease.owner, lease_expires_at=now + lease.seconds), True
