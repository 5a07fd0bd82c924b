"""A model's request for a call, with the state that the loop keeps until it is settled."""

from collections.abc import Iterator
from typing import Any

import msgspec
from msgspec import field
from msgspec.structs import astuple, replace

from fsm_tooluse._core.context import ToolContext
from fsm_tooluse._serialization.snapshot import take_snapshot
from fsm_tooluse.llm._agent.images import ResultImage
from fsm_tooluse.llm._providers.turns import ToolCallRequest

_OPTIONAL_FIELDS = ("guarded_call", "decision_reason", "nested", "images")


class TrackedRequest(ToolCallRequest):
    """Stored in saved runs.

    Attributes:
        guarded_call_id: The id under which the repeat guard knows the call, or "".
        nested: The calls that were held inside `call`, which has ended without them.
        images: The images that were extracted from the result.
    """

    guarded_call_id: str = field(default="", name="guarded_call")
    decision_reason: str | None = field(default=None, name="decision_reason")
    nested: list[TrackedRequest] = field(default_factory=list, name="nested")
    images: list[ResultImage] = field(default_factory=list, name="images")

    def copy(self) -> TrackedRequest:
        return replace(self, nested=[request.copy() for request in self.nested])

    def to_saved(self) -> dict[str, Any]:
        """Return JSON types. `call` becomes its id, but a nested call is saved whole."""
        nested = [replace(request, call=serialize_call(request.call)) for request in self.nested]
        saved = msgspec.to_builtins(replace(self, call=self.call and self.call.id, nested=nested))
        return {key: value for key, value in saved.items() if value or key not in _OPTIONAL_FIELDS}

    def restore_calls(self, calls: dict[str, ToolContext]) -> None:
        """Reverse the conversions of `to_saved`."""
        self.call = self.call and calls[self.call]
        for request in self.nested:
            request.call = ToolContext.from_json(request.call)


def track_requests(requests: list[ToolCallRequest]) -> list[TrackedRequest]:
    return [TrackedRequest(*astuple(request)) for request in requests]


def iter_held_requests(requests: list[TrackedRequest]) -> Iterator[TrackedRequest]:
    """Yield the requests, nested ones included, whose call is held for approval."""
    for request in requests:
        if not request.settled and request.call and request.call.awaiting_approval:
            yield request
        yield from iter_held_requests(request.nested)


def get_pending_calls(requests: list[TrackedRequest]) -> list[ToolContext]:
    held = iter_held_requests(requests)
    return list({r.call.id: r.call for r in held if r.decision is None}.values())


def serialize_call(call: ToolContext) -> str:
    try:
        return call.to_json()
    except TypeError:
        # The model already has the result, so a lossy snapshot is enough to resume.
        result = take_snapshot(call.result).value
        arguments = take_snapshot(call.arguments).value
        return replace(call, result=result, arguments=arguments).to_json()
