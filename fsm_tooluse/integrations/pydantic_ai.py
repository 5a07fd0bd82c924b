"""A runtime's tools as a pydantic-ai toolset."""

import base64
from collections.abc import Iterable
from typing import Any

from fsm_tooluse._executions.idempotency import compute_digest
from fsm_tooluse._extras import require_extra
from fsm_tooluse._runtime.io_steps import IoSteps, arun_io_steps
from fsm_tooluse._runtime.runtime import Runtime
from fsm_tooluse.integrations._adapter import (
    ConversationOption,
    FrameworkAdapter,
    FrameworkRequest,
    ScopeOption,
)
from fsm_tooluse.llm._agent.feedback import MAX_RESULT_CHARS

with require_extra("pydantic-ai"):
    from pydantic_ai import ApprovalRequired, BinaryContent, RunContext, ToolDefinition
    from pydantic_ai.exceptions import ToolFailed
    from pydantic_ai.messages import ModelResponse, ToolReturnPart
    from pydantic_ai.toolsets import AbstractToolset, ToolsetTool
    from pydantic_core import SchemaValidator, core_schema

__all__ = ["create_toolset"]

# The runtime validates the arguments, so that a rejection is logged and comes with advice.
_PASSTHROUGH_VALIDATOR = SchemaValidator(core_schema.any_schema())


def create_toolset(
    runtime: Runtime,
    *,
    tools: Iterable[str] | None = None,
    scope: ScopeOption[RunContext[Any]] = None,
    conversation_id: ConversationOption[RunContext[Any]] = None,
    max_result_chars: int = MAX_RESULT_CHARS,
) -> AbstractToolset[Any]:
    """Create a toolset for `pydantic_ai.Agent(toolsets=[...])`.

    The `metadata` of each approval request has `tool`, the held call's `call_id` and `arguments`,
    and the tool call id that it is `queued_behind`.

    Args:
        tools: The names of the tools to offer (default: all that are registered now).
        scope: Passed to every call. A mapping, or a function of the `RunContext`.
        conversation_id: A string, or a function of the `RunContext` (default: the run's own).
        max_result_chars: Longer results are truncated, with a notice.
    """
    adapter = FrameworkAdapter(runtime, tools, scope, conversation_id, max_result_chars)
    return _RuntimeToolset(adapter)


class _RuntimeToolset(AbstractToolset[Any]):
    def __init__(self, adapter: FrameworkAdapter[RunContext[Any]]) -> None:
        self._adapter = adapter

    @property
    def id(self) -> str | None:
        return None

    async def get_tools(self, ctx: RunContext[Any]) -> dict[str, ToolsetTool[Any]]:
        await arun_io_steps(self._apply_denials(ctx))
        return {
            name: ToolsetTool(
                toolset=self,
                tool_def=ToolDefinition(
                    name=name,
                    description=tool.description or None,
                    parameters_json_schema=tool.schema,
                    sequential=tool.is_ordered,
                ),
                max_retries=ctx.max_retries,
                args_validator=_PASSTHROUGH_VALIDATOR,
            )
            for name, tool in self._adapter.tools.items()
        }

    async def call_tool(
        self, name: str, tool_args: dict[str, Any], ctx: RunContext[Any], tool: ToolsetTool[Any]
    ) -> str | list[str | BinaryContent]:
        adapter = self._adapter
        turn_id = _compute_turn_id(ctx)
        conversation_id = adapter.get_conversation_id(ctx, ctx.conversation_id)
        if conversation_id is None:
            lookup = adapter.find_anonymous_conversation(adapter.tools[name], (), turn_id)
            conversation_id = await arun_io_steps(lookup)
        request = FrameworkRequest(
            tool=adapter.tools[name],
            arguments=tool_args,
            scope=adapter.get_scope(ctx),
            conversation_id=conversation_id,
            turn_id=turn_id,
            tool_call_id=ctx.tool_call_id or "",
            request_id=f"{turn_id}:{ctx.tool_call_id}",
            is_truncated=_is_truncated(ctx),
        )
        steps = adapter.answer_request(request, is_approved=ctx.tool_call_approved)
        answer = await arun_io_steps(steps)
        if answer.approval_request:
            raise ApprovalRequired(answer.approval_request)
        if answer.is_error:
            raise ToolFailed(answer.content)
        images = [
            BinaryContent(base64.b64decode(image.base64_data), media_type=image.media_type)
            for image in answer.images
        ]
        return [answer.content, *images] if images else answer.content

    def _apply_denials(self, ctx: RunContext[Any]) -> IoSteps[None]:
        """The framework delivers no denied call, so read the denials before the next request."""
        denials = {}
        for message in reversed(ctx.messages):
            if isinstance(message, ModelResponse):
                break
            for part in message.parts:
                if isinstance(part, ToolReturnPart) and part.outcome == "denied":
                    denials[part.tool_call_id] = str(part.content)
        if denials:
            turn_id = _compute_turn_id(ctx)
            for pause in (yield from self._adapter.load_pauses(turn_id)).pauses:
                if pause.tool_call_id in denials and pause.tool_name in self._adapter.tools:
                    yield from self._adapter.deny_pause(turn_id, pause, denials[pause.tool_call_id])


def _is_truncated(ctx: RunContext[Any]) -> bool:
    response = next((m for m in reversed(ctx.messages) if isinstance(m, ModelResponse)), None)
    if response is None or response.finish_reason != "length":
        return False
    return [call.tool_call_id for call in response.tool_calls[-1:]] == [ctx.tool_call_id]


def _compute_turn_id(ctx: RunContext[Any]) -> str:
    """Identify the last response. Some servers use the same tool call ids in every response."""
    for message in reversed(ctx.messages):
        if isinstance(message, ModelResponse):
            call_ids = [call.tool_call_id for call in message.tool_calls]
            return compute_digest([message.run_id, message.timestamp.timestamp(), call_ids])
    return compute_digest([ctx.run_id, ctx.run_step])
