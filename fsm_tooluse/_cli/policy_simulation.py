"""`fsm-tooluse policy simulate`."""

import json
import math
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from fsm_tooluse._cli.filters import read_logs
from fsm_tooluse._cli.options import AsJson, ToolsTarget
from fsm_tooluse._cli.output import format_count, print_json_line, print_stderr, print_stdout
from fsm_tooluse._cli.output_file import check_output_path, open_output_file
lazy from fsm_tooluse._cli.policy_source import LoadedPolicy, load_policy
lazy from fsm_tooluse._log_reader.call_filter import MATCH_ALL
lazy from fsm_tooluse._review.policy_snapshot import PolicySnapshot
lazy from fsm_tooluse._review.recorded_workload import create_recorded_workload
lazy from fsm_tooluse._review.scenarios import (
    SCENARIOS,
    Scenario,
    create_scenario_workload,
    select_entry_tools,
)
lazy from fsm_tooluse._review.simulation_summary import compute_time_series, summarize_result
lazy from fsm_tooluse._review.simulator import list_assumptions, run_simulation
lazy from fsm_tooluse._review.workload import Workload
lazy from fsm_tooluse._tools.validation_errors import format_suggestion
lazy from fsm_tooluse._views.simulation_report import (
    SimulationReport,
    SimulationSide,
    render_chart,
    render_html,
    render_markdown,
)

_DEFAULT_RATE = 20.0
_MIN_RATE = 0.01
_MAX_CALLS = 2_000_000
_OUTPUT_SUFFIXES = (".md", ".svg", ".html", ".json")


def simulate_policy(
    target: ToolsTarget,
    against: Annotated[
        str | None,
        Option(metavar="OLD", help="A --tools target or a JSON snapshot to compare with."),
    ] = None,
    scenario: Annotated[
        str | None,
        Option(metavar="NAME", help="brownout, outage, rate-limit, bad-ids or overload."),
    ] = None,
    logs: Annotated[
        list[str] | None,
        Option("--log", metavar="JOURNAL", help="Take arrivals, latencies and failures from it."),
    ] = None,
    tool_names: Annotated[
        list[str] | None, Option("--tool", metavar="NAME", help="Call only this tool.")
    ] = None,
    calls: Annotated[
        int | None,
        Option(min=1, max=_MAX_CALLS, help="With --scenario.  [default: 120 s of arrivals]"),
    ] = None,
    rate: Annotated[
        float | None, Option(min=_MIN_RATE, help="With --scenario: calls a second.  [default: 20]")
    ] = None,
    seed: Annotated[int, Option(help="Equal seeds give equal results.")] = 0,
    output: Annotated[
        Path | None,
        Option("--output", "-o", metavar="FILE", help="Also write a .md, .svg, .html or .json."),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Run the policies against a fault, or a journal's traffic, in virtual time.

    In a scenario, each response takes 0.1 s, and calls arrive at random. Without --tool, they are
    spread over all tools except flows and fallbacks. Retry(when=) runs, except from a JSON
    snapshot. A call that is unfinished 900 s after the last arrival counts as failed.
    """
    if bool(scenario) == bool(logs):
        raise ValueError("pass either --scenario NAME or --log JOURNAL")
    if logs and (calls or rate):
        raise ValueError("--calls and --rate require --scenario; a journal has its own arrivals")
    if output:
        if output.suffix.lower() not in _OUTPUT_SUFFIXES:
            raise ValueError(f"{output} must end in one of {', '.join(_OUTPUT_SUFFIXES)}")
        check_output_path(output, [target, against, *(logs or ())])
    policies = {"old": load_policy(against)} if against else {}
    policies["new"] = load_policy(target)
    snapshots = [policy.snapshot for policy in policies.values()]
    tools = list(dict.fromkeys(tool_names or ()))
    for name in tools:
        _validate_tool_name(name, snapshots)
    if logs:
        tools = tools or [name for name in snapshots[0] if name in snapshots[-1]]
        workload = create_recorded_workload(read_logs(logs, MATCH_ALL).calls, set(tools), seed)
    else:
        if not (tools := tools or select_entry_tools(snapshots)):
            raise ValueError(
                "there is no tool to simulate; with --against, it must be on both sides"
            )
        settings = _parse_scenario(scenario or "", calls, rate or _DEFAULT_RATE, seed)
        workload = create_scenario_workload(settings, tools, snapshots[0])

    report = _create_report(policies, workload, seed)
    if output:
        with open_output_file(output) as file:
            file.write(_render_file(report, output.suffix.lower()).encode())
        print_stderr(f"Wrote {output}.")
    if as_json:
        print_json_line(_convert_to_json(report))
    else:
        print_stdout(render_markdown(report).rstrip("\n"))


def _validate_tool_name(name: str, snapshots: list[PolicySnapshot]) -> None:
    for snapshot in snapshots:
        if name not in snapshot:
            raise ValueError(f"there is no tool named {name!r}{format_suggestion(name, snapshot)}")
        if snapshot[name]["kind"] == "flow":
            raise ValueError(f"{name} is a flow; pass the tools of its steps to --tool")


def _parse_scenario(text: str, call_count: int | None, rate: float, seed: int) -> Scenario:
    name = text.lower().replace("_", "-").replace(" ", "-")
    if name not in SCENARIOS:
        raise ValueError(f"there is no scenario {text!r}; choose from {', '.join(SCENARIOS)}")
    if not math.isfinite(rate):
        raise ValueError(f"--rate must be a finite number, not {rate}")
    call_count = call_count or math.ceil(rate * Scenario.period)
    if call_count > _MAX_CALLS:
        raise ValueError(f"--rate {rate:g} implies over {_MAX_CALLS:,} calls; pass --calls")
    # A short run is compressed in time, so that it still includes the fault.
    scale = min(call_count / rate / Scenario.period, 1)
    times = (scale * time for time in (Scenario.period, Scenario.fault_start, Scenario.fault_end))
    return Scenario(name, call_count, rate, seed, *times)


def _create_report(
    policies: dict[str, LoadedPolicy], workload: Workload, seed: int
) -> SimulationReport:
    sides = {}
    assumptions = list(workload.assumptions)
    for side, (snapshot, retry_rules) in policies.items():
        result = run_simulation(snapshot, workload, seed, retry_rules)
        series = compute_time_series(result, workload.arrivals[-1].time)
        sides[side] = SimulationSide(summarize_result(result), series)
        assumptions += list_assumptions(snapshot, workload, retry_rules)
    assumptions.append("All calls come from one process, and a successful response is valid.")
    title = f"{workload.title}: {format_count(len(workload.arrivals), 'call')}, seed {seed}"
    return SimulationReport(title, sides, workload.failure_periods, [*dict.fromkeys(assumptions)])


def _convert_to_json(report: SimulationReport) -> dict[str, Any]:
    sides = {
        name: side.summary | {"series": side.series._asdict()}
        for name, side in report.sides.items()
    }
    return {
        "version": 1,
        "title": report.title,
        **sides,
        "failure_periods": report.failure_periods,
        "assumptions": report.assumptions,
    }


def _render_file(report: SimulationReport, suffix: str) -> str:
    if suffix == ".json":
        return json.dumps(_convert_to_json(report)) + "\n"
    return {".md": render_markdown, ".svg": render_chart, ".html": render_html}[suffix](report)
