"""`fsm-tooluse replay`."""

import json
import sys
import threading
import time
from collections import Counter
from contextlib import nullcontext, redirect_stdout
from typing import Annotated

from typer import Exit, Option

from fsm_tooluse._cli.filters import (
    LogPaths,
    ParsedFilters,
    add_filter_options,
    parse_duration_option,
    print_unreadable_lines,
)
from fsm_tooluse._cli.options import AsJson, JournalPath, StoreTarget, ToolsTarget, parse_pairs
from fsm_tooluse._cli.output import escape_for_terminal, format_count, print_stderr, print_stdout
from fsm_tooluse._cli.progress_bar import show_progress
lazy from fsm_tooluse import Runtime, ToolContext
lazy from fsm_tooluse._cli.offline_replay import compare_calls
lazy from fsm_tooluse._core.timeline import (
    format_duration,
    format_error,
    to_single_line,
    truncate_text,
)
lazy from fsm_tooluse._log_reader.recorded_call import RecordedCall
lazy from fsm_tooluse._runtime.runtime import get_engine
lazy from fsm_tooluse.catalog import load_runtime
lazy from fsm_tooluse.replay import Replayed, ReplayReport
lazy from fsm_tooluse.replay._history import History
lazy from fsm_tooluse.replay._live import Replay

_MAX_LINE_LENGTH = 300
_OPTIONAL_OUTCOMES = {"held": "held for approval", "planned": "not finished"}


@add_filter_options
def replay_calls(
    logs: LogPaths,
    tools: ToolsTarget,
    dry_run: Annotated[bool, Option("--dry-run", help="Print the plan, and run nothing.")] = False,
    offline: Annotated[
        bool, Option("--offline", help="Run the current tools against the recorded responses.")
    ] = False,
    force: Annotated[
        bool, Option("--force", help="With --call: run it even though it may have run already.")
    ] = False,
    pairs: Annotated[
        list[str] | None,
        Option("--set", metavar="NAME=VALUE", help="Supply a masked, truncated or lossy argument."),
    ] = None,
    concurrency: Annotated[int, Option(metavar="N", min=1, help="Concurrent call limit.")] = 8,
    key_life: Annotated[
        str | None, Option(metavar="DURATION", help="Overrides each tool's idempotency key TTL.")
    ] = None,
    max_wait: Annotated[
        str, Option(metavar="DURATION", help="How long to wait for an open breaker.")
    ] = "5m",
    journal: JournalPath = None,
    store: StoreTarget = None,
    as_json: AsJson = False,
    *,
    filters: ParsedFilters,
) -> None:
    """Run failed calls again, each at most once, and report why the others are skipped.

    Exit status 1 means that a replay failed, or with --offline that a call would fail now.

    --set NAME:=JSON passes a JSON value, and --set scope.NAME=VALUE a scope value. It never
    replaces a recorded value. With no approver and no durable store, approval is asked at the
    terminal. With --offline, limits and breakers behave as recorded.
    """
    values = parse_pairs(pairs, "--set")
    key_ttl = None if key_life is None else parse_duration_option(key_life, "--key-life")
    max_wait_seconds = parse_duration_option(max_wait, "--max-wait")
    if offline and force:
        raise ValueError("--force cannot be combined with --offline, which runs no tool")
    runtime = load_runtime(tools, journal=None if offline or dry_run else journal, store=store)
    if offline:
        raise Exit(compare_calls(runtime, logs, filters, values, as_json))

    with show_progress("Reading") as progress:
        history = History(logs, filters, progress, get_engine(runtime).recorder.cipher)
    print_unreadable_lines(history.log)
    may_prompt = _install_terminal_approver(runtime)
    durable = get_engine(runtime).store.durable
    replay = Replay(runtime, history, force=force, values=values, key_ttl=key_ttl, can_hold=durable)
    for entry in replay.report.entries:
        if dry_run or entry.outcome == "skipped":
            print(format_entry(entry, as_json))
        if dry_run and not as_json:
            print(_format_plan_details(entry.recorded))
    try:
        if not dry_run:
            _run_replay(replay, concurrency, max_wait_seconds, as_json, show_bar=not may_prompt)
    finally:
        _print_summary(replay.report, dry_run, as_json)
    raise Exit(0 if replay.report.ok else 1)


def _install_terminal_approver(runtime: Runtime) -> bool:
    """Prompt for calls that would be held in memory and lost. Return whether a prompt may occur."""
    engine = get_engine(runtime)
    if engine.approver or engine.store.durable or not sys.stdin.isatty():
        return False
    prompt_lock = threading.Lock()

    def prompt_for_approval(call: ToolContext) -> bool:
        with prompt_lock:
            print_stderr(to_single_line(f"Run {call.tool_name} {call.shown_for_approval()}? [y/N]"))
            return sys.stdin.readline().strip().lower() in ("y", "yes")

    engine.approver = prompt_for_approval
    return any(tool.approval for tool in runtime.tools.values())


def _run_replay(
    replay: Replay, concurrency: int, max_wait: float, as_json: bool, show_bar: bool
) -> None:
    lock = threading.Lock()
    completed_count = 0
    original_stdout = sys.stdout

    def print_entry(entry: Replayed) -> None:
        nonlocal completed_count
        with lock:
            # Flushing preserves the line if the process is killed.
            stream = original_stdout if as_json else sys.stdout
            print(format_entry(entry, as_json), file=stream, flush=True)
            entry.call = None  # A million results would not fit in memory.
            completed_count += 1
            if show_bar:
                progress(completed_count, len(replay.tasks))

    # Text that a tool prints must not corrupt the JSON output.
    redirection = redirect_stdout(sys.stderr) if as_json else nullcontext()
    with redirection, show_progress("Replaying") as progress:
        replay.run(concurrency, max_wait, print_entry)


def format_entry(entry: Replayed, as_json: bool) -> str:
    if as_json:
        fields = {
            "call_id": entry.recorded.id,
            "tool": entry.recorded.tool,
            "outcome": entry.outcome,
            "reason": entry.reason,
            "detail": entry.detail,
            "forceable": entry.forceable,
            "replay_id": entry.call and entry.call.id,
            "arguments": entry.recorded.arguments,
            "error": entry.recorded.error,
            "age": round(time.time() - entry.recorded.ended, 3),
            "store": entry.store,
        }
        return json.dumps(fields)
    outcome = "would run" if entry.outcome == "planned" else entry.outcome
    reason = ": ".join(filter(None, (entry.reason, entry.detail)))
    line = f"{outcome:<9}  {entry.recorded.id}  {entry.recorded.tool}  {reason}".rstrip()
    return escape_for_terminal(to_single_line(truncate_text(line, _MAX_LINE_LENGTH)))


def _format_plan_details(call: RecordedCall) -> str:
    error = format_error(call.error) if call.error else "no error recorded"
    age = format_duration(max(time.time() - call.ended, 0))
    lines = [json.dumps(call.arguments, ensure_ascii=False), f"{age} ago: {error}"]
    return "\n".join(
        f"{'':<11}{escape_for_terminal(to_single_line(truncate_text(line, _MAX_LINE_LENGTH)))}"
        for line in lines
    )


def _print_summary(report: ReplayReport, dry_run: bool, as_json: bool) -> None:
    print_line = print_stderr if as_json else print_stdout
    if not report.entries:
        print_line("No failed call matches.")
        return
    counts = report.counts
    if dry_run:
        parts = [f"{counts['planned']:,} would run"]
    else:
        parts = [f"{counts['succeeded']:,} succeeded", f"{counts['failed']:,} failed"]
        parts += (
            f"{counts[key]:,} {text}" for key, text in _OPTIONAL_OUTCOMES.items() if counts[key]
        )
    skipped = [entry for entry in report.entries if entry.outcome == "skipped"]
    reasons = Counter(entry.reason for entry in skipped)
    totals = ", ".join(f"{count:,} {reason}" for reason, count in reasons.most_common())
    parts.append(f"{len(skipped):,} skipped ({totals})" if skipped else "0 skipped")
    print_line(f"{format_count(len(report.entries), 'call')}: {', '.join(parts)}")
    if dry_run:
        for store in sorted(
            {entry.store or "" for entry in report.entries if entry.outcome == "planned"}
        ):
            print_line(f"Claims will be kept in {store}.")
    if reasons["incomplete"]:
        print_line("Supply a masked, truncated or lossy argument with --set NAME=VALUE.")
    if any(entry.forceable for entry in skipped):
        print_line("After you verify that a call in doubt did not run, use --call ID --force.")
