"""Validation against Python types, with pydantic."""

import math
from contextlib import suppress
from functools import cached_property
from typing import Any

from pydantic import TypeAdapter, ValidationError
from pydantic.json_schema import GenerateJsonSchema
from pydantic_core import ErrorDetails

from fsm_tooluse._redaction import DEFAULT_MASKER, Masker
from fsm_tooluse._redaction.secret_types import find_secret_fields, is_secret_schema
from fsm_tooluse._serialization.structure import get_fields, is_plain_json
from fsm_tooluse._tools.argument_recording import (
    ArgumentRecorder,
    are_equivalent,
    remove_defaulted_keys,
)
from fsm_tooluse._tools.coercion import Coercion
from fsm_tooluse._tools.exact_types import compile_parameter_checks
from fsm_tooluse._tools.schema_view import Schema, SchemaView, resolve_reference
from fsm_tooluse._tools.validation_errors import (
    MAX_REPORTED_PROBLEMS,
    InvalidValueError,
    ValidationProblem,
)


class _SchemaGenerator(GenerateJsonSchema):
    """Omits field titles, and emits an empty schema for a type with no JSON equivalent."""

    ignored_warning_kinds = {"skipped-choice", "non-serializable-default"}  # noqa: RUF012

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    def handle_invalid_for_json_schema(self, schema: Any, error_info: str) -> Schema:
        return {}


class TypeValidator:
    """Validates a value and converts it to the annotated type."""

    def __init__(self, annotation: Any, masker: Masker = DEFAULT_MASKER) -> None:
        self._masker = masker
        self.adapter: TypeAdapter[Any] = TypeAdapter(annotation)
        if not self.adapter.pydantic_complete:
            self.adapter.rebuild(raise_errors=True)
        self.secret_fields = find_secret_fields(annotation)

    @cached_property
    def schema(self) -> Schema:
        schema = self.adapter.json_schema(schema_generator=_SchemaGenerator)
        if "$ref" in schema:
            schema = {**resolve_reference(schema["$ref"], schema), "$defs": schema["$defs"]}
        schema.pop("title", None)
        # Schemas are sent to models, so remove the defaults of secret properties.
        for definition in schema, *schema.get("$defs", {}).values():
            for name, member in definition.get("properties", {}).items():
                is_secret = self._masker.is_secret_name(name) or name in self.secret_fields
                is_secret = is_secret or is_secret_schema(member)
                if is_secret and not isinstance(member.get("default"), bool | None):
                    del member["default"]
        return schema

    @cached_property
    def view(self) -> SchemaView:
        return SchemaView(self.schema, self.schema)

    def validate(self, value: Any) -> Any:
        try:
            return self.adapter.validate_python(value)
        except ValidationError as error:
            details = error.errors(include_url=False)[: MAX_REPORTED_PROBLEMS + 1]
        raise InvalidValueError(map(self._convert_error, details))

    def _convert_error(self, error: ErrorDetails) -> ValidationProblem:
        path = error["loc"]
        message = error["msg"]
        if error["type"] == "missing":
            return self.view.at(path[:-1]).create_required_problem(str(path[-1]), path[:-1])
        _, should, expectation = message.partition(" should ")
        if should and error["type"] not in ("value_error", "assertion_error"):
            expectation = expectation.partition(", unable")[0]
            return ValidationProblem(path, f"should {expectation}", error["input"])
        return ValidationProblem(path, f"is invalid ({message.removeprefix('Value error, ')})")


class TypedParameters:
    """Tool parameters defined by a TypedDict, a dataclass or a pydantic model."""

    def __init__(
        self,
        annotation: Any,
        defaults: dict[str, Any] | None = None,
        masker: Masker = DEFAULT_MASKER,
    ) -> None:
        self._defaults = defaults
        self._validator = TypeValidator(annotation, masker)
        self._validate_python = self._validator.adapter.validator.validate_python
        self._recorder = ArgumentRecorder(self._validator.adapter.core_schema)
        self.generated = tuple(
            field.name for field in self._recorder.parameters if field.is_generated
        )
        self.secret_aliases = [
            field.key
            for field in self._recorder.aliased_fields
            if masker.is_secret_name(field.name)
        ]
        self.field_names = {field.key: field.name for field in self._recorder.parameters}
        # None if raw arguments always replay as they are. A wrapper forwards this attribute.
        self.recorded_parameters = self if self._recorder.is_needed else None
        self.secret_fields = self._validator.secret_fields
        self.has_secret_types = bool(self.secret_fields)
        self.exact_checks = (
            {}
            if self._recorder.reads_other_fields
            else compile_parameter_checks(self._validator.adapter.core_schema)
        )
        # Whether no argument has a container, a secret type or a generated default.
        self.has_only_scalars = self._recorder.has_only_scalars and not self.has_secret_types

    @property
    def schema(self) -> Schema:
        return self._validator.schema

    def validate(self, raw_arguments: dict[str, Any]) -> dict[str, Any]:
        try:
            arguments = self._validate_python(raw_arguments, strict=True, extra="forbid")
        except ValidationError:
            arguments = None
        # Outside `except`, so that no error is chained to one that holds unredacted input.
        if arguments is None:
            arguments = self._coerce_and_validate(raw_arguments)
        if type(arguments) is not dict:
            return get_fields(arguments) or {}
        return self._defaults | arguments if self._defaults else arguments

    def add_generated(self, raw: dict[str, Any], arguments: dict[str, Any]) -> dict[str, Any]:
        """Return `raw` with the top-level generated defaults of `arguments`."""
        return self._recorder.add_generated(raw, arguments)

    def record_arguments(self, raw: dict[str, Any], arguments: dict[str, Any]) -> dict[str, Any]:
        """Return the form of `raw` that replays to `arguments`. Neither is mutated."""
        recorder = self._recorder
        try:
            recorded = recorder.add_nested_generated(raw, arguments)
            # A validator may reorder items or transform a default, which defeats the merge.
            if recorded is not raw and not self._validates_to(recorded, arguments):
                recorded = recorder.replace_with_validated(raw, arguments)
            if is_plain_json(recorded, math.inf):
                return recorded
            converted: dict[str, Any] = recorder.convert_instances(recorded)
            needs_check = recorder.may_transform and converted is not recorded
            # A saved call keeps an unconverted instance exactly, and a log marks it approximated.
            if needs_check and not self._validates_to(converted, arguments, exactly=True):
                return recorded
            return converted
        except RecursionError:
            return raw  # A snapshot marks a circular reference as cut, so it is never replayed.

    def _validates_to(
        self, raw: dict[str, Any], arguments: dict[str, Any], *, exactly: bool = False
    ) -> bool:
        try:
            validated = self.validate(raw)
            return validated == arguments if exactly else are_equivalent(validated, arguments)
        except Exception:
            return False

    def _coerce_and_validate(self, raw_arguments: dict[str, Any]) -> Any:
        view = self._validator.view
        unmarked = raw_arguments
        if self._recorder.is_needed:
            with suppress(RecursionError):  # Coercion reports the excessive depth.
                unmarked = remove_defaulted_keys(raw_arguments, view)
        coercion = Coercion(closed=True)
        coerced = coercion.apply(unmarked, view)
        try:
            arguments = self._validator.validate(coerced)
        except InvalidValueError as error:
            raise InvalidValueError(coercion.problems + error.problems) from None
        if coercion.problems:
            raise InvalidValueError(coercion.problems)
        if unmarked is not raw_arguments:
            self._recorder.restore_unset_fields(raw_arguments, arguments)
        return arguments
