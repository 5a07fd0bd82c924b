"""`fsm-tooluse diagram`."""

import sys
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Literal

from typer import Option

from fsm_tooluse._cli.filters import ParsedFilters, add_filter_options, read_logs
from fsm_tooluse._cli.options import AsJson
from fsm_tooluse._cli.output import print_json_line
from fsm_tooluse._cli.output_file import check_output_path, open_output_file, report_output_status
lazy from fsm_tooluse._core.timeline import to_single_line
lazy from fsm_tooluse._log_reader.call_filter import MATCH_ALL
lazy from fsm_tooluse._log_reader.reader import get_single_call
lazy from fsm_tooluse._review.changes import compare_settings
lazy from fsm_tooluse._review.policy_snapshot import take_policy_snapshot, validate_settings
lazy from fsm_tooluse._review.settings import format_setting
lazy from fsm_tooluse._runtime.runtime import get_engine
lazy from fsm_tooluse._views.call_graphs import (
    TransitionStatistics,
    build_heat_graph,
    build_path_graph,
)
lazy from fsm_tooluse._views.flow_graph import build_flow_graph
lazy from fsm_tooluse._views.formats import DiagramFormat, choose_format, is_current, render_graph
lazy from fsm_tooluse._views.graph import Graph
lazy from fsm_tooluse._views.machine_graphs import build_breaker_graph, build_lifecycle_graph
lazy from fsm_tooluse._views.metadata import read_metadata
lazy from fsm_tooluse._views.policy_graph import build_policy_graph
lazy from fsm_tooluse._views.topology_graph import build_topology_graph
lazy from fsm_tooluse.catalog import load_runtime
lazy from fsm_tooluse.flows import Flow

_MAX_LISTED_TOOLS = 20


@add_filter_options
def draw_diagram(
    machine: Annotated[
        Literal["lifecycle", "breaker", "tools"] | None,
        Option("--of", help="A machine, or how all --tools connect.  [default: lifecycle]"),
    ] = None,
    tools: Annotated[
        str | None,
        Option("--tools", metavar="TOOLS", help="Draw the policy of the tool that --tool names."),
    ] = None,
    logs: Annotated[
        list[str] | None,
        Option("--log", metavar="LOG", help="Draw a heat map; with --call, that call's path."),
    ] = None,
    flow: Annotated[
        Path | None, Option(metavar="FILE", help="Draw this flow; with --log, its outcomes too.")
    ] = None,
    requested_format: Annotated[
        Literal["mermaid", "dot", "svg", "png"] | None,
        Option("--format", help="Default: inferred from the output's suffix, else Mermaid."),
    ] = None,
    output: Annotated[
        Path | None,
        Option("--output", "-o", metavar="FILE", help="A .md, .mmd, .dot, .svg or .png to write."),
    ] = None,
    check: Annotated[
        bool, Option("--check", help="Write nothing, and exit with 1 if the output is stale.")
    ] = False,
    as_json: AsJson = False,
    *,
    filters: ParsedFilters,
) -> None:
    """Draw a machine, a tool's policy, a call's path, a log's heat map, or a flow.

    Unused transitions are dashed, and frequent ones are wide. A heat map counts only logged
    transitions. In a policy diagram, an excluded transition is marked "never".

    --check prints each changed setting; with --json, "status" is current, stale or missing. It
    ignores line endings. For SVG and PNG it verifies an embedded digest, so an image optimizer
    makes the file stale. -o never overwrites a log or an input.
    """
    diagram_format = choose_format(requested_format, output)
    if output:
        check_output_path(output, [tools, flow, *(logs or ())])
    elif check:
        raise ValueError("--check requires a file to check: add -o FILE")
    graph = _build_graph(machine, tools, logs, flow, filters)

    if output is None:
        _print_diagram(render_graph(graph, diagram_format), diagram_format, as_json)
        return
    if not check:
        content = render_graph(graph, diagram_format)
        with open_output_file(output) as file:
            file.write(content)
        status = "written"
    elif not output.exists():
        status = "missing"
    else:
        status = "current" if is_current(output.read_bytes(), graph, diagram_format) else "stale"
    differences = _list_policy_changes(output, graph) if status == "stale" else []
    report_output_status(output, status, differences, as_json)


def _list_policy_changes(path: Path, graph: Graph) -> list[str]:
    """Compare the settings that are embedded in a policy diagram with the current ones."""
    if not graph.metadata:
        return []
    try:
        validate_settings(settings := read_metadata(path.read_bytes()))
    except ValueError:
        return []  # The file is not a policy diagram, or release 0.1.0 wrote it.
    return [
        to_single_line(
            f"{change.setting}: {format_setting(change.old)} -> {format_setting(change.new)}"
            f" ({change.grade})"
        )
        for change in compare_settings("", settings, graph.metadata)
    ]


def _build_graph(
    machine: str | None,
    tools: str | None,
    logs: list[str] | None,
    flow_path: Path | None,
    filters: ParsedFilters,
) -> Graph:
    if machine == "breaker" and (tools or logs or flow_path):
        raise ValueError("--of breaker cannot be combined with --tools, --log or --flow")
    if machine == "tools":
        if not tools or logs or flow_path or filters != MATCH_ALL:
            raise ValueError("--of tools requires --tools, and takes no --log, --flow or filter")
        return build_topology_graph(take_policy_snapshot(load_runtime(tools)))
    if tools and logs and not flow_path:
        raise ValueError("--tools draws a policy and --log draws recorded calls; pass only one")
    if not logs and (replace(filters, tools=()) if tools else filters) != MATCH_ALL:
        raise ValueError("--tool requires --tools or --log, and the other filters require --log")
    if flow_path:
        flow = Flow.load(flow_path)
        calls = read_logs(logs, replace(filters, with_related=True)).calls if logs else None
        return build_flow_graph(flow, calls)
    if logs:
        return _load_call_graph(logs, filters)
    if tools:
        return _load_policy_graph(tools, list(filters.tools))
    return build_breaker_graph() if machine == "breaker" else build_lifecycle_graph()


def _load_policy_graph(target: str, tool_names: list[str]) -> Graph:
    runtime = load_runtime(target)
    engine = get_engine(runtime)
    available = list(engine.resolve_all_tools())
    tool_names = tool_names or available
    if len(tool_names) != 1:
        listed = ", ".join(available[:_MAX_LISTED_TOOLS]) or "none"
        suffix = ", ..." if len(available) > _MAX_LISTED_TOOLS else ""
        raise ValueError(f"select one tool with --tool; {target} has {listed}{suffix}")
    if tool_names[0] not in available:
        raise engine.create_unknown_tool_error(tool_names[0])
    return build_policy_graph(tool_names[0], take_policy_snapshot(runtime)[tool_names[0]])


def _load_call_graph(logs: list[str], filters: ParsedFilters) -> Graph:
    log = read_logs(logs, filters)
    if len(filters.calls) == 1:
        return build_path_graph(get_single_call(log, *filters.calls).events)
    if not log.calls:
        raise ValueError("no call matches the filters, so there is nothing to draw")
    return build_heat_graph(TransitionStatistics(call.events for call in log.calls))


def _print_diagram(content: bytes, diagram_format: DiagramFormat, as_json: bool) -> None:
    if diagram_format == "png" and (as_json or sys.stdout.isatty()):
        raise ValueError("a PNG cannot be printed as text: add -o FILE.png")
    if as_json:
        print_json_line({"format": diagram_format, "diagram": content.decode()})
    else:
        sys.stdout.buffer.write(content)
