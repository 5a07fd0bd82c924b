"""A flow as a graph, optionally with the outcome of each step in a log."""

import re
import textwrap
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace

from fsm_tooluse._log_reader.recorded_call import RecordedCall
from fsm_tooluse._tools.result_paths import MISSING
from fsm_tooluse._views.graph import Edge, Graph, Node, Tone
from fsm_tooluse.flows._definition import Step
from fsm_tooluse.flows._flow import Flow, get_steps

# Call counts by final state, for the index of each step that was reached.
type _StepOutcomes = dict[int, Counter[str]]

_LABEL_WIDTH = 48
_MAX_LABEL_LINES = 6
_CLAUSE_SEPARATOR = re.compile(r"\s+(?=(?:and|or|&&|\|\|)\s)")
# The label and tone of each state, most severe first.
_STATE_STYLES: dict[str, tuple[str, Tone]] = {
    "FAILURE": ("failed", "bad"),
    "IN_DOUBT": ("in doubt", "bad"),
    "UNFINISHED": ("unfinished", "bad"),
    "HELD": ("held", "active"),
    "SUCCESS": ("succeeded", "good"),
}


def build_flow_graph(flow: Flow, calls: Iterable[RecordedCall] | None = None) -> Graph:
    """Graph the steps and their dependencies. With `calls`, add outcomes summed over all runs.

    The order that effects add is omitted, and a failed condition shows as neither branch taken.

    Raises:
        ValueError: `flow` is invalid, or none of `calls` is one of its steps.
    """
    flow.check()
    steps = get_steps(flow)
    outcomes = None if calls is None else _count_outcomes(steps, calls)
    graph = Graph(flow.name or "flow", [Node("start", shape="start")])
    dependencies = {index for step in steps for index in step.needs}
    for step in steps:
        if step.kind != "end" or step.index in dependencies:
            graph.nodes.append(_build_node(step, outcomes))
            graph.edges += _build_incoming_edges(step, steps, outcomes)
    return graph


def _count_outcomes(steps: Sequence[Step], calls: Iterable[RecordedCall]) -> _StepOutcomes:
    steps_by_name = {step.name: step for step in steps if step.kind == "call"}
    original_tools: dict[str, str] = {}
    latest_states = {}
    for call in sorted(calls, key=lambda call: call.started):
        step = steps_by_name.get((call.step or "").partition("#")[0])
        # The tool name distinguishes steps of the same name in other flows.
        original_tools[call.id] = original_tools.get(call.fallback_for or "", call.tool)
        if step and original_tools[call.id] == step.tool:
            # A resume, a replay or a fallback supersedes the earlier call.
            latest_states[call.parent_id, call.step] = step, call.state
    if not latest_states:
        raise ValueError("none of the calls in the log is a step of this flow")
    outcomes: _StepOutcomes = defaultdict(Counter)
    for step, state in latest_states.values():
        outcomes[step.index][state] += 1
        for decision, _ in step.iter_enclosing_branches():
            outcomes[decision.index] = Counter()
    # A log contains only calls, so an `if` is inferred from its branch or from a dependent step.
    dependencies = {index for reached in outcomes for index in steps[reached].needs}
    ready_decisions: _StepOutcomes = {}
    for step in steps:
        if step.decision and (step.decision.index in outcomes or step.index in dependencies):
            outcomes[step.index] = outcomes[step.decision.index] = Counter()
        elif step.kind == "decision" and not step.within and _have_succeeded(step.needs, outcomes):
            ready_decisions[step.index] = Counter()
    return ready_decisions | outcomes


def _have_succeeded(indexes: Iterable[int], outcomes: _StepOutcomes) -> bool:
    return all(index in outcomes and outcomes[index].keys() <= {"SUCCESS"} for index in indexes)


def _build_node(step: Step, outcomes: _StepOutcomes | None) -> Node:
    has_id = "[" not in step.name
    tone: Tone = "plain" if outcomes is None or step.index in outcomes else "faint"
    if step.condition:
        clauses = _CLAUSE_SEPARATOR.split(" ".join(step.condition.text[:2000].split()))
        lines = [line for clause in clauses for line in textwrap.wrap(clause, _LABEL_WIDTH)]
        if len(lines) > _MAX_LABEL_LINES:
            lines[_MAX_LABEL_LINES:] = ["..."]
        label = "\n".join([step.name, *lines] if has_id else lines)
        return Node(str(step.index), label, "decision", tone)
    if step.decision:
        return Node(str(step.index), f"end of {step.name}", "note", tone)
    # A reference identifies a step by its id or, at the top level, by its index.
    is_named = step.name != step.tool and (has_id or not step.within)
    lines = [f"{step.name}: {step.tool}" if is_named else step.tool]
    if step.for_each is not MISSING:
        lines.append("for each item")
    if outcomes is not None:
        counts = outcomes.get(step.index, Counter())
        rows = [(*style, counts[state]) for state, style in _STATE_STYLES.items() if counts[state]]
        labels = [f"{count} {label}" if counts.total() > 1 else label for label, _, count in rows]
        lines.append(", ".join(labels) or "not run")
        tone = rows[0][1] if rows else tone
    return Node(str(step.index), "\n".join(lines), "box", tone)


def _build_incoming_edges(
    step: Step, steps: Sequence[Step], outcomes: _StepOutcomes | None
) -> list[Edge]:
    def build_edge(source: int | str, label: str = "") -> Edge:
        is_taken = outcomes is None or (
            step.index in outcomes and (source == "start" or source in outcomes)
        )
        return Edge(str(source), str(step.index), label, "plain" if is_taken else "faint")

    if decision := step.decision:
        branches = decision.branches
        edges = [build_edge(body[-1].index) for body in branches.values() if body]
        bypasses = [build_edge(decision.index, name) for name, body in branches.items() if not body]
        # If the other branch made a call, the log has no evidence that an empty branch was taken.
        if outcomes and any(index in outcomes for index in range(decision.index + 1, step.index)):
            bypasses = [replace(edge, tone="faint") for edge in bypasses]
        return edges + bypasses
    referenced = {reference.slot for _, reference in step.references if reference.step is not None}
    dependencies = list(step.needs)
    edges = []
    if step.within:
        decision, branch = step.within
        dependencies.remove(decision.index)
        # A step that depends on another in its branch is connected through that step.
        if not any(steps[index].within == step.within for index in dependencies):
            edges.append(build_edge(decision.index, branch))
    edges += [build_edge(index, "" if index in referenced else "after") for index in dependencies]
    return edges or [build_edge("start")]
