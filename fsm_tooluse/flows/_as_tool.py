"""Wraps a flow as a tool."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from fsm_tooluse._core.context import ToolContext
from fsm_tooluse._core.errors import ToolError
from fsm_tooluse._runtime.engine import Engine
from fsm_tooluse._runtime.nesting import report_held_call
from fsm_tooluse._tools.parameters import create_parameters
from fsm_tooluse._tools.schema_view import Schema, SchemaView
from fsm_tooluse._tools.tool import Tool, ToolOptions, to_tuple
from fsm_tooluse.flows._bound_flow import BoundFlow, get_strongest_effect
from fsm_tooluse.flows._definition import FlowDefinition
from fsm_tooluse.flows._references import USER_INPUT_SLOT, Reference
from fsm_tooluse.flows._results import FlowRun, StepResult
from fsm_tooluse.flows._run_store import get_manifest, has_manifest
from fsm_tooluse.flows._runner import FlowRunner
from fsm_tooluse.flows._templates import iter_placeholders, iter_references
from fsm_tooluse.flows._text_templates import TextTemplate
lazy from fsm_tooluse._runtime.asyncio_driver import run_in_thread


class FlowTool(Tool):
    flow: BoundFlow


def create_flow_tool(engine: Engine, flow: BoundFlow, options: ToolOptions) -> Tool:
    definition = flow.definition
    if options.get("retry") is not None:
        raise TypeError("retry is not supported for a flow: its steps use their own retry policies")
    effect = get_strongest_effect(flow.effects)
    declared_effect = options.get("effect", effect)
    if get_strongest_effect([effect, declared_effect]) != declared_effect:
        raise ValueError(f"effect={declared_effect!r} is weaker than its steps' effect={effect!r}")
    if "name" not in options and not definition.name:
        raise ValueError("the tool has no name: pass name=, or set name in the flow's definition")
    defaults: ToolOptions = {
        "name": definition.name or "",
        "description": definition.description,
        "effect": effect,
        "retry": None,
        "breaker": None,
    }
    options["secrets"] = [*to_tuple(options.get("secrets")), *_iter_secret_names(flow, engine)]

    def create_runner(call: ToolContext) -> FlowRunner:
        # As a read step of another flow, it must observe that flow's writes since its last pass.
        is_read_step = call.step is not None and call.effect == "read"
        # `replay` sets this flag, and must not repeat a refused write, such as a declined card.
        is_replay = call.waits_for_breaker
        runner = FlowRunner(
            engine, flow, reuse_reads=not is_read_step, repeat_rejected=not is_replay
        )
        # A replay resumes the original run, under the same execution records as `Flow.resume`.
        if call.replay_of and has_manifest(engine.store, call.replay_of):
            manifest = get_manifest(engine.store, call.replay_of)
            if manifest.is_legacy != definition.is_legacy:
                reparsed = FlowDefinition(definition.source, is_legacy=manifest.is_legacy)
                runner.flow = BoundFlow(reparsed, engine.tools)
            runner.restore_run(manifest)
            if is_read_step:
                runner.replace_input(call.arguments, call.scope)
        else:
            runner.create_run(call.arguments, None, call.replay_of or call.id, call.idempotency_key)
        return runner

    def invoke(call: ToolContext) -> Any:
        return _unwrap_run(create_runner(call).run(), call, engine)

    async def ainvoke(call: ToolContext) -> Any:
        runner = await run_in_thread(create_runner, call)
        return await run_in_thread(_unwrap_run, await runner.arun(), call, engine)

    is_async = any(engine.tools[step.tool].is_async for step in definition.steps if step.tool)
    tool = FlowTool(
        ainvoke if is_async else invoke,
        flow.parameters or create_parameters(_infer_schema(flow, engine)),
        is_async=is_async,
        resumes=lambda run_id: has_manifest(engine.store, run_id),
        **defaults | options,
    )
    tool.flow = flow
    return tool


def _unwrap_run(run: FlowRun, flow_call: ToolContext, engine: Engine) -> Any:
    # The flow's call logs the output too, so it must mask the same values as the steps.
    flow_call.register_secrets((), run._masker.values)
    if run.ok:
        return run.output
    steps = [step for step in run.walk() if not step.steps]
    executed = any(_may_have_written(step, engine) for step in steps)
    if not engine.store.durable:
        # Deny the held calls: approving one would execute a step of a run that cannot be resumed.
        for call in run.pending:
            with suppress(ToolError):
                engine.run(engine.claim_held_call(call.id, False, None))
    if run.error:
        failed_step = next((step.name for step in steps if step.status == "failure"), "its output")
        message = f"the flow failed at {failed_step}: {run.error.message}"
        is_retryable = run.error.retryable and not executed
        # `executed` covers every step, so the error is attributed to the flow, not to one tool.
        raise run.error.copy(
            message=message, retryable=is_retryable, maybe_executed=executed, tool_name=None
        )
    held_steps = ", ".join(step.name for step in steps if step.status == "held")
    if engine.store.durable:
        for call in run.pending:
            report_held_call(call)
        # The remaining steps run on resume, so calling the flow again could execute them twice.
        message = f"{held_steps} is held for approval; approve or deny it, then resume run {run.id}"
        raise ToolError(message, code="awaiting_approval", maybe_executed=True)
    message = f"{held_steps} needs approval, so this tool requires an approver or a durable store"
    raise ToolError(message, code="denied", maybe_executed=executed)


def _may_have_written(step: StepResult, engine: Engine) -> bool:
    if step.call:
        return step.call.effect != "read" and step.call.maybe_executed
    tool = engine.tools.get(step.tool or "")
    return tool is not None and tool.effect != "read" and step.status != "skipped"


def _iter_secret_names(flow: BoundFlow, engine: Engine) -> Iterator[str]:
    """Yield the steps' secret names, and the input keys that are passed to a secret argument."""
    for step in flow.definition.steps:
        if tool := engine.tools.get(step.tool):
            yield from tool.secrets
            for path, reference in iter_references(step.input, ()):
                is_secret = any(tool.masker.is_secret_name(str(key)) for key in path)
                if is_secret and reference.slot == USER_INPUT_SLOT:
                    yield from [key for key in reference.path if isinstance(key, str)][-1:]


def _infer_schema(flow: BoundFlow, engine: Engine) -> Schema:
    """Infer the flow's parameters from its references to `$.user_input`."""
    properties: dict[str, Schema] = {}
    required: dict[str, None] = {}
    schema: Schema = {"type": "object", "properties": properties}
    for _, reference in flow.definition.iter_references():
        if reference.slot == USER_INPUT_SLOT and reference.path:
            properties[str(reference.path[0])] = {}
        elif reference.slot == USER_INPUT_SLOT:
            schema["additionalProperties"] = True
    for step in flow.definition.steps:
        for path, node in iter_placeholders(step.input):
            if type(node) is TextTemplate and not step.within:
                inputs = (ref for ref in node.references if ref.slot == USER_INPUT_SLOT)
                required |= {str(ref.path[0]): None for ref in inputs if ref.path}
            if type(node) is not Reference or node.slot != USER_INPUT_SLOT or not node.path:
                continue
            name = str(node.path[0])
            tool_schema = engine.tools[step.tool].schema
            view = SchemaView(tool_schema, tool_schema)
            if len(node.path) == 1 and not node.selects_many:
                properties[name] = properties[name] or _summarize_schema(view.at(path))
            is_required = path and path[-1] in view.at(path[:-1]).required
            if (is_required or flow.is_write[step.index]) and not step.within:
                required[name] = None
    return {**schema, "required": list(required)}


def _summarize_schema(view: SchemaView) -> Schema:
    """Return an argument's type, description and enum, which need no `$ref`."""
    summary: Schema = {}
    if types := view.describe_type():
        summary["type"] = types.split(" or ") if " or " in types else types
    for node in view.nodes:
        if "description" in node:
            summary.setdefault("description", node["description"])
    if len(view.nodes) == 1 and "enum" in view.nodes[0]:
        summary["enum"] = view.nodes[0]["enum"]
    return summary
