"""Distributes the arguments of an HTTP tool over the URL, the query and the body."""

from collections.abc import Mapping
from typing import Any

from fsm_tooluse._core.context import ToolContext
from fsm_tooluse._tools.parameters import create_parameters
from fsm_tooluse._tools.schema_view import Schema, SchemaView
from fsm_tooluse._tools.validation_errors import format_suggestion
from fsm_tooluse.http._encoding import encode_form, encode_json_body
from fsm_tooluse.http._endpoint import OutgoingRequest
from fsm_tooluse.http._origins import parse_query
from fsm_tooluse.http._template import UrlTemplate, create_value_error

_METHODS_WITHOUT_BODY = ("GET", "HEAD", "DELETE")
_CONTENT_TYPES = {"json": "application/json", "form": "application/x-www-form-urlencoded"}


class RequestBuilder:
    """Builds a call's request. It also implements `Parameters`, to reject unsendable arguments."""

    def __init__(
        self,
        method: str,
        url: str,
        parameters: Schema | type | None,
        query: Mapping[str, Any],
        body_format: str,
    ) -> None:
        if body_format not in _CONTENT_TYPES:
            raise ValueError(f'body must be "json" or "form", not {body_format!r}')
        self._template = UrlTemplate(url)
        self._body_format = None if method in _METHODS_WITHOUT_BODY else body_format
        url_names = self._template.names
        if parameters is None:
            parameters = _create_default_schema(url_names)
        self._parameters = create_parameters(parameters)
        self.generated = self._parameters.generated
        self.recorded_parameters = getattr(self._parameters, "recorded_parameters", None)
        self._is_typed = not isinstance(parameters, dict)
        fields = getattr(parameters, "__pydantic_fields__", {})
        self._aliases = {name: field.alias for name, field in fields.items() if field.alias}
        self._reserved_names = set() if self._body_format else {*query, *dict(parse_query(url))}
        self._reserved_names -= set(url_names)
        parameter_names = SchemaView(self.schema, self.schema).names if url_names else {}
        for name in url_names:
            if name not in parameter_names:
                suggestion = format_suggestion(name, parameter_names)
                raise ValueError(f"the URL has {{{name}}}, which is not a parameter{suggestion}")

    @property
    def schema(self) -> Schema:
        return self._parameters.schema

    def validate(self, raw_arguments: dict[str, Any]) -> dict[str, Any]:
        arguments = self._parameters.validate(raw_arguments)
        self._template.expand_url(self._select_fields(arguments, raw_arguments))
        if conflicts := self._reserved_names.intersection(raw_arguments):
            raise create_value_error(min(conflicts), "is set by the tool itself")
        return arguments

    def build_request(self, call: ToolContext) -> OutgoingRequest:
        fields = self._select_fields(call.arguments, call.raw_arguments)
        url = self._template.expand_url(fields)
        fields = {name: value for name, value in fields.items() if name not in self._template.names}
        if self._body_format is None:
            return OutgoingRequest(url, encode_form(fields) if fields else "")
        is_json = self._body_format == "json"
        body = _encode_json_fields(fields, call) if is_json else encode_form(fields).encode()
        return OutgoingRequest(url, "", {"Content-Type": _CONTENT_TYPES[self._body_format]}, body)

    def _select_fields(
        self, arguments: dict[str, Any], raw_arguments: dict[str, Any]
    ) -> dict[str, Any]:
        """Apply aliases, and omit unset None fields: sent as null, they would erase data."""
        if not self._is_typed:
            return arguments
        fields = ((self._aliases.get(name, name), value) for name, value in arguments.items())
        return {name: value for name, value in fields if value is not None or name in raw_arguments}


def _encode_json_fields(fields: dict[str, Any], call: ToolContext) -> bytes:
    """Reuse the call's snapshot if it is of these same values. Only exact JSON is `encoded`."""
    snapshot = call.redacted_snapshot
    raw_arguments = call.raw_arguments
    is_same = list(fields) == list(raw_arguments) and all(
        value is raw_arguments[name] for name, value in fields.items()
    )
    return (
        snapshot.encoded if snapshot and snapshot.encoded and is_same else encode_json_body(fields)
    )


def _create_default_schema(url_names: list[str]) -> Schema:
    properties = {name: {"type": ["string", "number"]} for name in url_names}
    return {"type": "object", "properties": properties, "required": url_names}
