"""Pauses the OpenAI Agents SDK for a held step of a flow or a sub-agent.

The only tool that can pause once it has started is an agent. So such a tool runs inside an agent
whose model is code: it advances the tool, and requests `approve_step` for each step that is held.
"""

import json
import os
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NamedTuple, Never

import agents
from openai.types.responses import (
    ResponseFunctionToolCall,
    ResponseOutputMessage,
    ResponseOutputText,
)

from fsm_tooluse.integrations._adapter import ToolAnswer

_APPROVAL_TOOL_NAME = "approve_step"


class StepDecision(NamedTuple):
    """The decision about the held call `call_id`. `rejection` is the message if it was rejected."""

    call_id: str | None
    rejection: str | None


type AdvanceTool = Callable[[StepDecision | None], Awaitable[ToolAnswer]]


@dataclass
class _Invocation:
    advance_tool: AdvanceTool
    is_approved: bool = False
    answer: ToolAnswer | None = None


_invocation: ContextVar[_Invocation] = ContextVar("fsm_tooluse.openai_invocation")


class _StepModel(agents.Model):
    async def get_response(
        self, system_instructions: str | None, input: Any, *_args: Any, **_kwargs: Any
    ) -> agents.ModelResponse:
        invocation = _invocation.get()
        decision = None
        if calls := [item for item in input if item.get("type") == "function_call"]:
            rejection = None if invocation.is_approved else str(input[-1].get("output"))
            decision = StepDecision(json.loads(calls[-1]["arguments"])["call_id"], rejection)
        answer = await invocation.advance_tool(decision)
        invocation.is_approved = False
        item_id = os.urandom(12).hex()
        item: ResponseFunctionToolCall | ResponseOutputMessage
        if answer.approval_request:
            item = ResponseFunctionToolCall(
                type="function_call",
                call_id=item_id,
                name=_APPROVAL_TOOL_NAME,
                arguments=json.dumps(answer.approval_request),
            )
        else:
            invocation.answer = answer
            text = ResponseOutputText(type="output_text", text="done", annotations=[])
            item = ResponseOutputMessage(
                type="message", id=item_id, role="assistant", status="completed", content=[text]
            )
        return agents.ModelResponse([item], agents.Usage(), None)

    def stream_response(self, *_args: Any, **_kwargs: Any) -> Never:
        raise NotImplementedError("an agent tool without on_stream is never streamed")


async def _record_approval(_context: object, _arguments: str) -> str:
    _invocation.get().is_approved = True
    return "approved"


class StepApprovalAgent:
    """Wraps one tool.

    Attributes:
        tool: The SDK's tool, of which the caller sets the schema and the callbacks.
    """

    def __init__(self, name: str, description: str) -> None:
        approval_tool = agents.FunctionTool(
            name=_APPROVAL_TOOL_NAME,
            description=f"A step of {name} that needs approval.",
            params_json_schema={"type": "object"},
            on_invoke_tool=_record_approval,
            strict_json_schema=False,
            needs_approval=True,
        )
        agent = agents.Agent(name=f"{name} steps", model=_StepModel(), tools=[approval_tool])
        self.tool = agent.as_tool(
            name,
            description,
            # The caller's configuration could replace the model.
            run_config=agents.RunConfig(tracing_disabled=True),
            max_turns=100_000,
            failure_error_function=None,
        )
        self._run_agent = self.tool.on_invoke_tool

    async def run_tool(self, context: Any, advance_tool: AdvanceTool) -> ToolAnswer | None:
        """Return the tool's answer, or None if the run pauses."""
        invocation = _Invocation(advance_tool)
        with _invocation.set(invocation):
            await self._run_agent(context, '{"input": "run"}')
        return invocation.answer
