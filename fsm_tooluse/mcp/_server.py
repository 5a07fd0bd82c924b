"""Serves a runtime's tools as an MCP server."""

import inspect
import re
from collections.abc import Awaitable, Callable, Mapping
from importlib.metadata import version
from typing import Any

from mcp import types
from mcp.server import Server, ServerRequestContext

from fsm_tooluse._core.context import AGENT_RUN_PREFIX
from fsm_tooluse._redaction import DEFAULT_MASKER
from fsm_tooluse._runtime.lifecycle import Lifecycle
from fsm_tooluse._runtime.runtime import Runtime, get_engine
from fsm_tooluse._serialization.snapshot import compute_fingerprint
from fsm_tooluse._tools.json_schema import SchemaValidator
from fsm_tooluse._tools.tool import Tool
from fsm_tooluse.llm._agent.rounds import generate_agent_run_id
from fsm_tooluse.llm._schemas.names import to_portable_name
from fsm_tooluse.mcp._approval import ClientApproval
from fsm_tooluse.mcp._output_schemas import create_output_validator
from fsm_tooluse.mcp._repeats import GuardedRunner, compute_client_id
from fsm_tooluse.mcp._results import IDEMPOTENCY_META_KEY, build_tool_result

type Scope = Mapping[str, Any] | None
type ScopeSource = Scope | Callable[[ServerRequestContext[Any]], Scope | Awaitable[Scope]]

_VALID_TOOL_NAME = re.compile(r"[A-Za-z0-9._-]{1,128}")


def mcp_server(
    runtime: Runtime, *, ask_client: bool = False, scope: ScopeSource = None
) -> Server[Any]:
    """Create an SDK low-level `Server` for the tools currently registered in `runtime`.

    `structuredContent` is wrapped as `{"result": ...}` unless it is an object. There is no
    `outputSchema` for a string, a bare dict or list, or a tool with a fallback tool; a result that
    violates one arrives inside an `invalid_result` error. A POST with `idempotency_header` has no
    `idempotentHint`, because a client's repeat would get a new key.

    A repeat of a write that is running waits for it. Replay skips a write that the client may have
    repeated: one followed by an equal call, or over stdio by any call of its tool. The caller must
    validate the `Origin` header.

    Args:
        ask_client: Whether the client's user may approve calls, through elicitation.
        scope: The scope of every call, or a sync or async function that takes a request's context
            and returns its scope. If the function raises, the call is not made.
    """
    if not (scope is None or isinstance(scope, Mapping) or callable(scope)):
        raise TypeError(f"scope must be a mapping or a function, not {type(scope).__name__}")
    handlers = _RequestHandlers(runtime, ClientApproval(runtime) if ask_client else None, scope)
    return Server(
        "fsm-tooluse",
        version=version("fsm-tooluse"),
        on_list_tools=handlers.list_tools,
        on_call_tool=handlers.call_tool,
        # Without it, the SDK lists every tool again for each call over HTTP.
        get_tool_input_schema=handlers.get_input_schema,
    )


class _RequestHandlers:
    def __init__(
        self, runtime: Runtime, approval: ClientApproval | None, scope: ScopeSource
    ) -> None:
        self._runtime = runtime
        self._approval = approval
        self._scope = scope
        self._runner = GuardedRunner(get_engine(runtime))
        self._output_validators: dict[str, SchemaValidator | None] = {}
        # A client's model may repeat a failed call. Replay detects that within one agent run.
        self._run_id = generate_agent_run_id()
        self._tools = {
            name if _VALID_TOOL_NAME.fullmatch(name) else to_portable_name(name): tool
            for name, tool in runtime.tools.items()
        }

    def get_input_schema(self, name: str) -> dict[str, Any] | None:
        tool = self._tools.get(name)
        return _build_input_schema(tool) if tool else None

    async def list_tools(self, _context: object, _params: object) -> types.ListToolsResult:
        # Use a single page, because many clients do not paginate.
        return types.ListToolsResult(
            tools=[
                _describe_tool(name, tool, self._get_output_validator(name))
                for name, tool in self._tools.items()
            ]
        )

    async def call_tool(
        self, context: ServerRequestContext[Any], params: types.CallToolRequestParams
    ) -> types.CallToolResult | types.InputRequiredResult:
        approval = self._approval
        scope = await self._resolve_scope(context)
        client_id = compute_client_id(context, scope, is_scope_per_client=callable(self._scope))
        if approval and params.request_state:
            was_held = True
            outcome = await approval.handle_reply(context, params, client_id)
        else:
            lifecycle = self._create_call(params, scope, is_shared=context.request is not None)
            outcome = await self._runner.run_call(lifecycle, client_id)
            was_held = outcome.awaiting_approval
            if approval:
                outcome = await approval.request_approval(context, outcome, client_id)
        if isinstance(outcome, types.InputRequiredResult):
            return outcome
        if was_held:
            await self._runner.record_delivery(outcome, client_id)
        tool = self._runtime.tools.get(outcome.tool_name)
        masker = tool.masker if tool else DEFAULT_MASKER
        return build_tool_result(outcome, masker, self._get_output_validator(params.name))

    def _get_output_validator(self, name: str) -> SchemaValidator | None:
        if name in self._tools and name not in self._output_validators:
            self._output_validators[name] = create_output_validator(self._tools[name])
        return self._output_validators.get(name)

    async def _resolve_scope(self, context: ServerRequestContext[Any]) -> dict[str, Any]:
        scope = self._scope(context) if callable(self._scope) else self._scope
        return dict((await scope if inspect.isawaitable(scope) else scope) or {})

    def _create_call(
        self, params: types.CallToolRequestParams, scope: Scope, *, is_shared: bool
    ) -> Lifecycle:
        engine = get_engine(self._runtime)
        tool = self._tools.get(params.name)
        key = (params.meta or {}).get(IDEMPOTENCY_META_KEY)
        key = key if isinstance(key, str) and key.isprintable() else None
        lifecycle = engine.create_call(
            tool.name if tool else params.name, params.arguments, None, key, scope
        )
        lifecycle.call.parent_id = self._run_id
        if is_shared:  # With multiple clients, only an identical call counts as a repeat.
            fingerprint = compute_fingerprint([self._run_id, params.name, params.arguments])
            lifecycle.call.parent_id = AGENT_RUN_PREFIX + fingerprint
        if tool is None:
            lifecycle.call.error = engine.create_unknown_tool_error(lifecycle.call.tool_name)
        return lifecycle


def _describe_tool(name: str, tool: Tool, output_validator: SchemaValidator | None) -> types.Tool:
    output_schema: Any = output_validator and output_validator.schema
    is_read = tool.effect == "read"
    return types.Tool(
        name=name,
        description=tool.description or None,
        input_schema=_build_input_schema(tool),
        output_schema=output_schema,
        annotations=types.ToolAnnotations(
            read_only_hint=is_read,
            destructive_hint=not is_read,
            # A client's second call would get a second key, and so have a second effect.
            idempotent_hint=tool.effect != "write" and not tool.keyed,
        ),
    )


def _build_input_schema(tool: Tool) -> dict[str, Any]:
    return {**tool.schema, "type": "object"}
