"""A scripted model server, and one conversation interface over each real framework.

`send` and `resume` return the names of the tools for which the framework has paused. A paused
conversation is saved in `directory`, so every `resume` starts from serialized state.
"""

import asyncio
import json
import os
import sqlite3
from contextlib import closing

lazy import agents
lazy import openai
lazy import pydantic_ai
lazy from langchain.agents import create_agent
lazy from langchain_openai import ChatOpenAI
lazy from langgraph.checkpoint.sqlite import SqliteSaver
lazy from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver
lazy from langgraph.graph import START, MessagesState, StateGraph
lazy from langgraph.prebuilt import ToolNode, tools_condition
lazy from langgraph.types import Command
lazy from pydantic_ai.models.openai import OpenAIChatModel
lazy from pydantic_ai.providers.openai import OpenAIProvider

lazy from fsm_tooluse.integrations.langchain import create_tools as create_langchain_tools
lazy from fsm_tooluse.integrations.openai_agents import create_tools as create_openai_tools
lazy from fsm_tooluse.integrations.pydantic_ai import create_toolset

os.environ.update(
    OPENAI_AGENTS_DISABLE_TRACING="1", LANGSMITH_TRACING="false", LANGCHAIN_TRACING_V2="false"
)


class ScriptedChat:
    """A Chat Completions endpoint. A turn is a list of (tool, arguments), or None for text."""

    def __init__(self, server):
        self.url = server.url
        self.turns = []
        self.reuses_call_ids = False
        self.finish_reason = "tool_calls"
        self._server = server
        server.add("POST /chat/completions", self._reply)

    def get_messages(self):
        return self._server.requests[-1].json["messages"]

    def get_results(self):
        """Return the tool results in the last request."""
        messages = self.get_messages()
        return [message["content"] for message in messages if message["role"] == "tool"]

    def _reply(self, _request):
        turn_index = len(self._server.requests)
        prefix = "call" if self.reuses_call_ids else f"call_{turn_index}"
        calls = self.turns.pop(0) if self.turns else None
        message = {"role": "assistant", "content": None if calls else "Done."}
        if calls:
            message["tool_calls"] = [
                {
                    "id": f"{prefix}_{index}",
                    "type": "function",
                    "function": {"name": name, "arguments": json.dumps(arguments)},
                }
                for index, (name, arguments) in enumerate(calls)
            ]
        finish_reason = self.finish_reason if calls else "stop"
        return {
            "id": f"reply_{turn_index}",
            "object": "chat.completion",
            "created": 1,
            "model": "scripted",
            "choices": [{"index": 0, "finish_reason": finish_reason, "message": message}],
        }


class Conversation:
    def __init__(self, runtime, url, directory, **options):
        self.runtime = runtime
        self.url = url
        self.options = options
        self.path = directory / "conversation"
        directory.mkdir(exist_ok=True)

    def create_client(self):
        return openai.AsyncOpenAI(base_url=self.url, api_key="dummy")


class PydanticConversation(Conversation):
    def send(self, prompt="Go."):
        return asyncio.run(self._run(prompt))

    def resume(self, *decisions):
        """The last decision also applies to any further paused calls."""
        call_ids = json.loads(self.path.with_suffix(".ids").read_text())
        approvals = dict.fromkeys(call_ids, decisions[-1])
        approvals.update(zip(call_ids, decisions, strict=False))
        return asyncio.run(self._run(None, pydantic_ai.DeferredToolResults(approvals=approvals)))

    async def _run(self, prompt, results=None):
        history = None
        if self.path.exists():
            history = pydantic_ai.ModelMessagesTypeAdapter.validate_json(self.path.read_bytes())
        async with self.create_client() as client:
            agent = pydantic_ai.Agent(
                OpenAIChatModel("scripted", provider=OpenAIProvider(openai_client=client)),
                toolsets=[create_toolset(self.runtime, **self.options)],
                output_type=[str, pydantic_ai.DeferredToolRequests],
            )
            self.result = await agent.run(
                prompt, message_history=history, deferred_tool_results=results
            )
        self.path.write_bytes(self.result.all_messages_json())
        approvals = getattr(self.result.output, "approvals", [])
        self.path.with_suffix(".ids").write_text(json.dumps([c.tool_call_id for c in approvals]))
        return [call.tool_name for call in approvals]


class OpenAIConversation(Conversation):
    def send(self, prompt="Go."):
        return asyncio.run(self._run(prompt))

    def resume(self, *decisions):
        return asyncio.run(self._run(None, decisions))

    async def _run(self, run_input, decisions=()):
        async with self.create_client() as client:
            agent = agents.Agent(
                name="shop",
                model=agents.OpenAIChatCompletionsModel("scripted", client),
                tools=create_openai_tools(self.runtime, **self.options),
            )
            if decisions:
                run_input = await agents.RunState.from_string(agent, self.path.read_text())
                for index, item in enumerate(run_input.get_interruptions()):
                    is_approved = decisions[min(index, len(decisions) - 1)]
                    (run_input.approve if is_approved else run_input.reject)(item)
            with closing(agents.SQLiteSession("1", self.path.with_suffix(".db"))) as session:
                result = await agents.Runner.run(agent, run_input, session=session)
        if result.interruptions:
            self.path.write_text(result.to_state().to_string())
        return [item.tool_name for item in result.interruptions]


class LangChainConversation(Conversation):
    """`create_agent`, which runs each call as a task of its own."""

    is_async = False

    def send(self, prompt="Go."):
        return self._run({"messages": [("user", prompt)]})

    def resume(self, decision):
        return self._run(Command(resume=decision))

    def create_graph(self, model, tools, checkpointer):
        return create_agent(model, tools, checkpointer=checkpointer)

    def _run(self, graph_input):
        model = ChatOpenAI(model="scripted", base_url=self.url, api_key="dummy")
        tools = create_langchain_tools(self.runtime, **self.options)
        config = {"configurable": {"thread_id": str(self.path)}}

        async def ainvoke_graph():
            async with AsyncSqliteSaver.from_conn_string(str(self.path)) as saver:
                return await self.create_graph(model, tools, saver).ainvoke(graph_input, config)

        if self.is_async:
            self.result = asyncio.run(ainvoke_graph())
        else:
            with closing(sqlite3.connect(self.path, check_same_thread=False)) as connection:
                graph = self.create_graph(model, tools, SqliteSaver(connection))
                self.result = graph.invoke(graph_input, config)
        return [each.value["tool"] for each in self.result.get("__interrupt__", [])]


class ToolNodeConversation(LangChainConversation):
    """A graph whose `ToolNode` runs all the calls of a turn in one task."""

    def create_graph(self, model, tools, checkpointer):
        model = model.bind_tools(tools)
        graph = StateGraph(MessagesState)
        graph.add_node("model", lambda state: {"messages": [model.invoke(state["messages"])]})
        graph.add_node("tools", ToolNode(tools))
        graph.add_edge(START, "model")
        graph.add_conditional_edges("model", tools_condition)
        graph.add_edge("tools", "model")
        return graph.compile(checkpointer)


class AsyncLangChainConversation(LangChainConversation):
    is_async = True


class AsyncToolNodeConversation(ToolNodeConversation):
    is_async = True


FRAMEWORKS = {
    "pydantic_ai": PydanticConversation,
    "openai_agents": OpenAIConversation,
    "create_agent": LangChainConversation,
    "create_agent_async": AsyncLangChainConversation,
    "tool_node": ToolNodeConversation,
    "tool_node_async": AsyncToolNodeConversation,
}
