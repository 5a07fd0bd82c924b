"""Describes a rule that is a function: its source, and the values and helpers that it reads.

No user function runs. Attributes are read statically, so a property appears as its source.

A secret is masked by its name, its shape, or its presence in a secret environment variable. An
attribute that only looks like a generated key appears as a digest, so that its change is seen.
"""

import functools
import hashlib
import inspect
import re
import sys
from argparse import Namespace
from collections import ChainMap, UserDict, deque
from collections.abc import Mapping, Sequence
from contextlib import suppress
from contextvars import Context, ContextVar
from dataclasses import is_dataclass
from enum import Enum
from types import (
    BuiltinFunctionType,
    FunctionType,
    GetSetDescriptorType,
    LazyImportType,
    MappingProxyType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any

from fsm_tooluse._redaction import MASK, Masker
from fsm_tooluse._redaction.secret_shapes import is_random_token
from fsm_tooluse._review.function_scope import (
    find_global_names,
    get_defaults,
    get_variables,
    is_library_module,
    mangle_name,
    resolve_local_imports,
)
from fsm_tooluse._review.function_source import (
    compute_code_digest,
    find_function_node,
    format_source,
    is_named_pair,
    iter_attribute_chains,
)

_MAX_DEPTH = 12
_MAX_VALUE_LENGTH = 2000
_MISSING = object()
_NAMESPACE_TYPES = (SimpleNamespace, Namespace)
# The modules whose types have a `repr` that shows the whole value and no memory address.
_VALUE_MODULES = frozenset({"datetime", "decimal", "fractions", "ipaddress", "pathlib", "uuid"})


def describe_rule(name: str, rule: object, masker: Masker) -> dict[str, str]:
    """Return the source of `rule` under `name`, and what it reads under `name.NAME`."""
    describer = _RuleDescriber(rule, masker)
    source = describer.format_value(rule, "", 0)
    references = sorted(describer.references.items())
    return {name: source} | {f"{name}.{reference}": text for reference, text in references}


def format_constant(value: object, name: str, masker: Masker) -> str:
    """Return deterministic, masked text for `value`, which is stored under `name`."""
    return _RuleDescriber(None, masker).format_value(value, name, 0)


class _RuleDescriber:
    def __init__(self, rule: object, masker: Masker) -> None:
        self.references: dict[str, str] = {}
        self._masker = masker
        self._visited: dict[tuple[int, int], tuple[object, object]] = {}
        self._ancestor_ids: set[int] = set()
        self._formatted_instances: dict[int, object] = {}
        self._described_classes: set[type] = set()
        while isinstance(rule, functools.partial):
            rule = rule.func
        # The application may itself be installed, so the rule's own package is never a library.
        self._package = str(getattr(rule, "__module__", "")).partition(".")[0]

    def format_value(self, value: Any, name: str, depth: int) -> str:
        if self._is_secret(name, value):
            return MASK
        if isinstance(value, Enum):
            member_value = self.format_value(value.value, name, depth + 1)
            return f"{type(value).__name__}.{value.name} ({member_value})"
        if isinstance(value, str):
            return repr(self._masker.mask_text(str.__str__(value), name))
        if value is None or isinstance(value, int | float | complex | range):
            return repr(value)
        if isinstance(value, re.Pattern):
            return f"re.compile({self.format_value(value.pattern, name, depth)}, {value.flags})"
        if isinstance(value, bytes) or type(value).__module__.partition(".")[0] in _VALUE_MODULES:
            return self._masker.mask_text(repr(value))
        if depth > _MAX_DEPTH or id(value) in self._ancestor_ids:
            return "..."
        self._ancestor_ids.add(id(value))
        try:
            return self._format_compound(value, depth + 1)
        finally:
            self._ancestor_ids.discard(id(value))

    def _is_secret(self, name: str, value: object) -> bool:
        is_public = isinstance(value, FunctionType | MethodType | type | property | bool)
        return bool(name) and not is_public and self._masker.is_secret_field(name, value)

    def _format_attribute(self, value: object, name: str, owners: Sequence[str], depth: int) -> str:
        """Mask a string that only its format, or a name in `owners`, shows to be a secret."""
        text = self.format_value(value, name, depth)
        if not isinstance(value, str | bytes) or text == MASK:
            return text
        if any(map(self._masker.is_secret_name, owners)):
            return MASK
        if isinstance(value, str) and MASK not in text and is_random_token(value):
            # It may be an id instead, so a change must still be visible.
            return f"{MASK} (sha256 {_compute_digest(value)})"
        return text

    def _format_compound(self, value: Any, depth: int) -> str:
        if isinstance(value, FunctionType):
            return self._format_function(value, _MISSING, depth)
        if isinstance(value, MethodType) and isinstance(value.__func__, FunctionType):
            return self._format_function(value.__func__, value.__self__, depth)
        if isinstance(value, functools.partial):
            return self._format_partial(value, depth)
        if isinstance(value, BuiltinFunctionType):
            owner = value.__self__
            if owner is None or isinstance(owner, ModuleType):
                return value.__qualname__
            return f"{self.format_value(owner, '', depth)}.{value.__name__}"
        if isinstance(value, ModuleType):
            return self._format_module(value, depth)
        if isinstance(value, property):
            return self.format_value(value.fget, "", depth)
        if isinstance(value, functools.cached_property):
            return self.format_value(value.func, "", depth)
        if isinstance(value, ContextVar):
            with suppress(LookupError):
                default = self.format_value(Context().run(value.get), value.name, depth)
                return f"ContextVar(default={default})"
        if isinstance(value, type):
            return self._format_class(value, depth)
        # Not any Mapping: `os.environ` must never be listed, and others may do I/O.
        if isinstance(value, dict | frozendict | MappingProxyType | ChainMap | UserDict):
            items = (
                f"{self.format_value(key, '', depth)}: "
                + self.format_value(item, key if isinstance(key, str) else "", depth)
                for key, item in value.items()
            )
            return "{" + ", ".join(sorted(items)) + "}"
        if isinstance(value, set | frozenset):
            return "{" + ", ".join(sorted(self.format_value(v, "", depth) for v in value)) + "}"
        if isinstance(value, list | tuple | deque):
            names = getattr(value, "_fields", [""] * len(value))
            if (
                len(value) == 2
                and is_named_pair(*value)
                and not self._is_secret(names[1], value[1])
            ):
                names = [names[0], value[0]]  # As in `("api_key", value)`.
            elements = map(self.format_value, value, names, [depth] * len(value), strict=True)
            return f"[{', '.join(elements)}]"
        return self._format_instance(value, depth)

    def _format_partial(self, partial: functools.partial[Any], depth: int) -> str:
        names: list[str] = []
        with suppress(TypeError, ValueError):
            names = list(inspect.signature(partial.func).parameters)
        names += [f"argument{index}" for index in range(len(names), len(partial.args))]
        for name, value in [*zip(names, partial.args, strict=False), *partial.keywords.items()]:
            self._add_reference(name, self.format_value(value, name, depth))
        return self.format_value(partial.func, "", depth)

    def _format_module(self, module: ModuleType, depth: int) -> str:
        """Any attribute may be read. Strings are omitted: one that is not read may be a secret."""
        if self._is_user_code(module.__name__):
            for name, value in list(vars(module).items()):
                if isinstance(value, int | float) and not name.startswith("__"):
                    text = self.format_value(value, name, depth)
                    self._add_reference(f"{module.__name__}.{name}", text)
        return f"<module {module.__name__}>"

    def _format_class(self, value: type, depth: int) -> str:
        if not self._is_user_code(value.__module__):
            return value.__qualname__
        self._described_classes.add(value)
        members: dict[str, object] = {}
        for base in reversed(value.__mro__):
            if self._is_user_code(base.__module__):
                members |= {
                    name: member
                    for name, member in vars(base).items()
                    if self._is_declared_member(name, member)
                }
        members |= vars(value).get("_field_defaults", {})
        # A pydantic model, such as an application's settings, keeps its defaults apart.
        fields = vars(value).get("__pydantic_fields__", {})
        members |= {name: field.default for name, field in fields.items()}
        return f"class {value.__name__}({self._format_fields(members, '', depth)})"

    def _is_declared_member(self, name: str, member: object) -> bool:
        """False for what Python or a library adds to a class, except a generated `__init__`."""
        if not name.startswith("__"):
            is_reserved = name == "_abc_impl" or (name.startswith("_") and name.endswith("_"))
            return self._is_user_member(member) and not is_reserved
        if not isinstance(member, FunctionType) or name.startswith("__annotate"):
            return False
        is_generated = member.__code__.co_filename.startswith("<")
        module = str(member.__globals__.get("__name__"))
        return self._is_user_code(module) and (name == "__init__" or not is_generated)

    def _format_instance(self, value: Any, depth: int) -> str:
        value_type = type(value)
        if (wrapped := _get_attribute(value, "__wrapped__")) is not _MISSING:
            return self.format_value(wrapped, "", depth)
        if value_type.__module__ == "operator":
            return self._masker.mask_text(repr(value))
        is_user_type = self._is_user_code(value_type.__module__)
        if not (is_user_type or is_dataclass(value) or value_type in _NAMESPACE_TYPES):
            return f"<{value_type.__name__}>"
        if isinstance(call := _get_attribute(value_type, "__call__"), FunctionType):
            return self._format_function(call, value, depth)
        if id(value) in self._formatted_instances:
            return f"{value_type.__name__}(...)"  # Repeating shared objects can be exponential.
        self._formatted_instances[id(value)] = value
        # The whole object is passed on, so any method or class attribute may be used.
        if is_user_type and value_type not in self._described_classes:
            self._add_reference(value_type.__name__, self._format_class(value_type, depth))
        fields = dict(getattr(value, "__dict__", {}))
        for base in value_type.__mro__:
            for name, member in vars(base).items():
                if isinstance(member, MemberDescriptorType) and not name.startswith("__"):
                    fields[name] = _get_attribute(value, name)
        return f"{value_type.__name__}({self._format_fields(fields, value_type.__name__, depth)})"

    def _format_fields(self, fields: Mapping[str, object], owner: str, depth: int) -> str:
        return ", ".join(
            f"{name}={self.format_value(getattr(value, '__func__', value), name, depth)}"
            if isinstance(value, staticmethod | classmethod)
            else f"{name}={self._format_attribute(value, name, [owner], depth)}"
            for name, value in sorted(fields.items())
            if value is not _MISSING
        )

    def _format_function(self, function: FunctionType, instance: object, depth: int) -> str:
        code = function.__code__
        module = str(function.__globals__.get("__name__"))
        variables = get_variables(function)
        if instance is not _MISSING and code.co_argcount:
            variables[code.co_varnames[0]] = instance
        if not self._is_user_code(module):
            if wrapped := getattr(function, "__wrapped__", None):
                # The overloads of `functools.singledispatch`.
                for overload_type, overload in getattr(function, "registry", {}).items():
                    name = f"{function.__name__}[{overload_type.__name__}]"
                    self._add_reference(name, self.format_value(overload, "", depth))
                return self.format_value(wrapped, "", depth)
            # Its source belongs to another project, but its closure holds the user's settings.
            for name in code.co_freevars:
                self._follow_chain([name], variables, depth)
            is_catalog_rule = module.startswith("fsm_tooluse.catalog")
            return "catalog rule" if is_catalog_rule else f"{module}.{function.__qualname__}"

        global_names = find_global_names(code) & function.__globals__.keys()
        variables = {name: function.__globals__[name] for name in global_names} | variables
        node = find_function_node(function)
        if (key := (id(function), id(instance))) not in self._visited:
            self._visited[key] = function, instance  # The references keep the ids unique.
            chains = [[name] for name in sorted(variables)]
            if node:
                variables |= resolve_local_imports(node, function)
                chains = [[name] for name in get_defaults(function)]
                for statement in node.body if isinstance(node.body, list) else [node.body]:
                    chains += iter_attribute_chains(statement)
            for chain in dict.fromkeys(map(tuple, chains)):
                self._follow_chain([mangle_name(name, code) for name in chain], variables, depth)
            if "super" in code.co_names and "__class__" in variables:
                self._follow_super(variables["__class__"], code.co_names, instance, depth)
        if node is None:
            return f"{code.co_name} (no source; bytecode {compute_code_digest(code, self._masker)})"
        return format_source(node, self._masker)

    def _follow_super(
        self, owner: type, names: tuple[str, ...], instance: object, depth: int
    ) -> None:
        """Record the methods that `super()` can reach from a method of `owner`."""
        bases = type(instance).__mro__ if owner in type(instance).__mro__ else owner.__mro__
        for base in bases[bases.index(owner) + 1 :]:
            for name in names:
                method = vars(base).get(name)
                if isinstance(method, FunctionType) and self._is_user_member(method):
                    text = self._format_function(method, instance, depth + 1)
                    self._add_reference(f"{base.__name__}.{name}", text)

    def _follow_chain(self, chain: list[str], variables: dict[str, Any], depth: int) -> None:
        """Record the value of the longest prefix of `chain` that is known without running code."""
        owner: object = _MISSING
        value = _resolve_import(variables.get(chain[0], _MISSING))
        length = 1
        while value is not _MISSING and length < len(chain) and self._has_user_attributes(value):
            attribute = _resolve_import(_get_attribute(value, chain[length]))
            if attribute is _MISSING or not self._is_user_member(attribute):
                break
            owner = value
            value = attribute
            length += 1
        if value is _MISSING or (isinstance(value, ModuleType) and length < len(chain)):
            return
        if isinstance(value, property):
            value = value.fget
        elif isinstance(value, functools.cached_property):
            value = value.func
        elif isinstance(value, classmethod | staticmethod):
            owner = owner if isinstance(value, classmethod) else _MISSING
            value = value.__func__
        if isinstance(value, FunctionType) and not isinstance(owner, ModuleType):
            text = self._format_function(value, owner, depth + 1) if depth < _MAX_DEPTH else "..."
        elif owner is not _MISSING:
            owners = [*chain[: length - 1], type(owner).__name__]
            text = self._format_attribute(value, chain[length - 1], owners, depth)
        else:
            text = self.format_value(value, chain[length - 1], depth)
        if text.rpartition(".")[2] != chain[length - 1]:  # An imported name adds nothing.
            self._add_reference(".".join(chain[:length]), text)

    def _add_reference(self, name: str, text: str) -> None:
        if len(text) > _MAX_VALUE_LENGTH and "\n" not in text:
            digest = _compute_digest(text)
            text = f"{text[:200]}... ({len(text):,} characters, sha256 {digest})"
        key = name
        count = 1
        # Two helpers can use one name for different values.
        while self.references.setdefault(key, text) != text:
            count += 1
            key = f"{name}#{count}"

    def _has_user_attributes(self, value: object) -> bool:
        if isinstance(value, ModuleType):
            return self._is_user_code(value.__name__)
        if isinstance(value, Enum):
            return False
        if isinstance(value, FunctionType):
            return self._is_user_code(value.__module__ or "")
        value_type = value if isinstance(value, type) else type(value)
        return value_type in _NAMESPACE_TYPES or self._is_user_code(value_type.__module__)

    def _is_user_member(self, attribute: object) -> bool:
        """False for an inherited method such as `dict.get`, which reads the whole object."""
        if isinstance(attribute, FunctionType):
            return self._is_user_code(attribute.__module__)
        if isinstance(attribute, GetSetDescriptorType):
            return False
        return not (inspect.ismethoddescriptor(attribute) and hasattr(attribute, "__objclass__"))

    def _is_user_code(self, module_name: str) -> bool:
        package = module_name.partition(".")[0]
        is_builtin = package == "fsm_tooluse" or package in sys.stdlib_module_names
        if package == self._package and not is_builtin:
            return True
        return not is_library_module(sys.modules.get(module_name))


def _compute_digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:12]


def _get_attribute(owner: object, name: str) -> Any:
    value = inspect.getattr_static(owner, name, _MISSING)
    is_slot = isinstance(value, MemberDescriptorType) or type(value).__name__ == "_tuplegetter"
    return getattr(owner, name, _MISSING) if is_slot and not isinstance(owner, type) else value


def _resolve_import(value: Any) -> Any:
    if isinstance(value, LazyImportType):
        with suppress(Exception):
            return value.resolve()
        return _MISSING
    return value
