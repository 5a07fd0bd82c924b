"""`fsm-tooluse report`."""

import json
import math
import shlex
from pathlib import Path
from typing import Annotated

from typer import Option

from fsm_tooluse._cli.filters import (
    LogPaths,
    ParsedFilters,
    StatusStore,
    add_filter_options,
    open_execution_log,
    read_with_progress,
)
from fsm_tooluse._cli.options import AsJson
from fsm_tooluse._cli.output import format_count, print_json_line, print_stdout
from fsm_tooluse._cli.output_file import check_output_path, open_output_file
from fsm_tooluse._cli.progress_bar import show_progress
lazy from fsm_tooluse._log_reader.reader import LogReader
lazy from fsm_tooluse._redaction import DEFAULT_MASKER
lazy from fsm_tooluse._serialization.snapshot import take_snapshot
lazy from fsm_tooluse._views.report import render_report
lazy from fsm_tooluse._views.report.time_chart import format_time


@add_filter_options
def write_report(
    logs: LogPaths,
    output: Annotated[
        Path, Option("--output", "-o", metavar="FILE.html", help="The page to write.")
    ] = Path("report.html"),
    tools: Annotated[
        str | None,
        Option("--tools", metavar="TOOLS", help="The --tools value in the page's commands."),
    ] = None,
    store: StatusStore = None,
    title: Annotated[str, Option(metavar="TEXT", help="The page's heading.")] = "Tool calls",
    as_json: AsJson = False,
    *,
    filters: ParsedFilters,
) -> None:
    """Write a self-contained HTML report of the calls in logs.

    The call list needs JavaScript, and searches the first 1,000 characters of each call's arguments
    and error. Its filters do not change the summaries. The chart shows the ten breakers that were
    open longest. Percentiles are by nearest rank.

    --tools is not loaded, and a store's URL is never written to the page. Run the page's commands
    in a POSIX shell, from this directory.
    """
    check_output_path(output, [*logs, tools, store])
    reader = LogReader(filters, executions=open_execution_log(store), compress=True)
    read_with_progress(reader, logs)
    with show_progress("Writing") as progress:
        chunks, call_count = render_report(
            reader,
            logs,
            title=title,
            tools=tools,
            store=store,
            filter_options=_format_filter_options(filters),
            progress=progress,
        )
    # The page contains journal data, so it gets the journal's permissions.
    with open_output_file(output, 0o600) as file:
        file.writelines(chunk.encode() for chunk in chunks)
    log = reader.log
    if as_json:
        print_json_line({"output": str(output), "calls": call_count, "unreadable": log.unreadable})
    else:
        print_stdout(f"Wrote {output}, with {format_count(call_count, 'call')}.")


def _format_filter_options(filters: ParsedFilters) -> str:
    """Format `filters` as command-line options, with absolute times and masked secrets."""
    times = {"since": filters.since, "until": filters.until}
    entries = {"scope": filters.scope, "argument": filters.arguments, "context": filters.context}
    values_by_option = {
        **{name: [_format_time(time)] for name, time in times.items() if math.isfinite(time)},
        "tool": filters.tools,
        "state": [state.lower() for state in filters.states],
        "layer": filters.layers,
        "code": filters.codes,
        **{
            option: [
                f"{name}={value}" if isinstance(value, str) else f"{name}:={json.dumps(value)}"
                for name, value in take_snapshot(values, DEFAULT_MASKER).value.items()
            ]
            for option, values in entries.items()
        },
        "run": filters.runs,
        "call": filters.calls,
        "limit": [] if filters.limit is None else [str(filters.limit)],
    }
    return " ".join(
        f"--{option} {shlex.quote(value)}"
        for option, values in values_by_option.items()
        for value in values
    )


def _format_time(timestamp: float) -> str:
    return format_time(timestamp).replace(" ", "T") + "Z"
