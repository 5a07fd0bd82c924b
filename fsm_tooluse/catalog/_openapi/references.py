"""Resolve `$ref`s within a document and to the files in its directory tree.

Every referenced file is read when the resolver is created, so tools do not depend on the file
system later. A failure is raised only when its `$ref` is resolved. No URL is ever fetched.

A `$ref` may end in a JSON Pointer or an `$anchor`; `$id` and `$self` are ignored. Absolute paths,
and paths or symbolic links that leave the tree, are rejected.
"""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import yaml

from fsm_tooluse._tools.documents import MAX_BYTES, Document, read_document

MAX_FILES = 10_000
# Counted after YAML alias expansion, which the limit on bytes does not bound.
MAX_COLLECTIONS = 2_000_000
MAX_CHAIN_LENGTH = 50

_FILE_SUFFIXES = (".json", ".yaml", ".yml")
_URL_OR_ABSOLUTE_PATH = re.compile(r"[A-Za-z][A-Za-z0-9+.-]*:|[/\\]")


class UnsupportedOperationError(Exception):
    """No valid request can be built for an operation."""


@dataclass
class _SourceFile:
    name: str
    path: Path
    document: Document

    @cached_property
    def anchors(self) -> dict[str, Any]:
        nodes = _iterate_collections(self.document.value)
        return {node["$anchor"]: node for node in nodes if _has_string(node, "$anchor")}

    @cached_property
    def reference_lines(self) -> dict[str, int]:
        """The first line of each `$ref`. `Document.get_line` would reparse the file for each."""
        lines: dict[str, int] = {}
        events: Iterator[Any] = yaml.parse(self.document.text, yaml.CBaseLoader)
        with suppress(yaml.YAMLError):
            for key, value in pairwise(events):
                if getattr(key, "value", None) == "$ref" and isinstance(value, yaml.ScalarEvent):
                    lines.setdefault(value.value, key.start_mark.line + 1)
        return lines


class _NestedReference(str):
    """A `$ref` in a file other than the root document. It is relative to `source`."""

    source: _SourceFile


class ReferenceResolver:
    """Holds a root document and the files that it references, directly or indirectly."""

    def __init__(self, document: Document) -> None:
        root_path = Path(document.name)
        self._directory = root_path.parent.resolve()
        self._root = _SourceFile(document.name, self._directory / root_path.name, document)
        self._files = {self._root.path: self._root}
        # (directory of the referring file, path in the `$ref`) -> the file, or why it is unusable.
        self._targets: dict[tuple[Path, str], _SourceFile | str] = {}
        self._parse_errors: dict[Path, str] = {}
        # Without this cache, pointers that pass through other `$ref`s take exponential time.
        self._nodes: dict[tuple[Path, str], Any] = {}
        self._byte_count = 0
        self._collection_count = 0
        pending = [(self._root, self._register_references(self._root))]
        for source, relative_paths in pending:
            for relative_path in relative_paths:
                if (key := (source.path.parent, relative_path)) not in self._targets:
                    try:
                        path = self._resolve_path(*key)
                        if path not in self._files:
                            file = self._files[path] = self._read_file(path)
                            pending.append((file, self._register_references(file)))
                        self._targets[key] = self._files[path]
                    except OSError as error:
                        self._targets[key] = f"cannot be read: {error.strerror}"
                    except ValueError as error:
                        self._targets[key] = str(error)

    def contains_text(self, text: str) -> bool:
        return any(text in file.document.text for file in self._files.values())

    def get_target_id(self, reference: str) -> tuple[Path, str]:
        """Return the file and fragment of `reference`, which are the same for every spelling."""
        file = self._get_target_file(reference)
        if isinstance(file, str):
            return self._get_source(reference).path, reference
        return file.path, unquote(reference.partition("#")[2])

    def resolve_reference(self, reference: str, depth: int = 0) -> Any:
        """Return the target of `reference`. `depth` counts the `$ref`s that led to it."""
        if depth >= MAX_CHAIN_LENGTH:
            reason = f"is circular, or in a chain of more than {MAX_CHAIN_LENGTH} references"
            raise self._create_error(reference, reason)
        if isinstance(file := self._get_target_file(reference), str):
            raise self._create_error(reference, file)
        fragment = reference.partition("#")[2]
        if (file.path, fragment) in self._nodes:
            return self._nodes[file.path, fragment]
        anchor, *segments = fragment.split("/")
        node: Any = file.anchors.get(unquote(anchor)) if anchor else file.document.value
        for segment in segments:
            key = unquote(segment).replace("~1", "/").replace("~0", "~")
            # Split documents replace whole sections, such as `schemas`, with a `$ref`.
            while _has_string(node, "$ref") and key not in node:
                depth += 1
                node = self.resolve_reference(node["$ref"], depth)
            if isinstance(node, list):
                is_index = key.isdecimal() and len(key) < 10 and int(key) < len(node)
                node = node[int(key)] if is_index else None
            else:
                node = node.get(key) if isinstance(node, dict) else None
        if node is None:
            location = "the document" if file is self._root else file.name
            raise self._create_error(reference, f"is not defined in {location}")
        self._nodes[file.path, fragment] = node
        return node

    def follow_references(self, node: Any) -> Any:
        """Follow a chain of `$ref`s from `node`. Sibling keys override those of the target."""
        depth = 0
        while _has_string(node, "$ref"):
            target = self.resolve_reference(node["$ref"], depth)
            siblings = {key: value for key, value in node.items() if key != "$ref"}
            node = target | siblings if siblings and isinstance(target, dict) else target
            depth += 1
        return node

    def _get_source(self, reference: str) -> _SourceFile:
        return reference.source if isinstance(reference, _NestedReference) else self._root

    def _get_target_file(self, reference: str) -> _SourceFile | str:
        source = self._get_source(reference)
        relative_path = reference.partition("#")[0]
        return self._targets[source.path.parent, relative_path] if relative_path else source

    def _create_error(self, reference: str, reason: str) -> UnsupportedOperationError:
        source = self._get_source(reference)
        line = source.reference_lines.get(reference)
        location = f"{source.name}, line {line}" if line else source.name
        return UnsupportedOperationError(f"{location}: $ref {reference} {reason}")

    def _register_references(self, file: _SourceFile) -> list[str]:
        """Associate each `$ref` in `file` with it, and return the file paths that they name."""
        relative_paths = []
        for node in _iterate_collections(file.document.value):
            self._collection_count += 1
            if _has_string(node, "$ref"):
                if file is not self._root:
                    node["$ref"] = _NestedReference(node["$ref"])
                    node["$ref"].source = file
                relative_paths.append(node["$ref"].partition("#")[0])
        return list(filter(None, relative_paths))

    def _resolve_path(self, directory: Path, relative_path: str) -> Path:
        """Return the real path of a referenced file. Raise ValueError if it is not allowed."""
        if _URL_OR_ABSOLUTE_PATH.match(decoded_path := unquote(relative_path)):
            raise ValueError(
                "is a URL or an absolute path; save the file in the document's directory "
                "and use a relative path"
            )
        path = Path(os.path.normpath(directory / decoded_path))
        if path == self._root.path:
            return path  # The caller chose this file, so it may be a symbolic link.
        if not path.is_relative_to(self._directory):
            raise ValueError("is outside the document's directory")
        if not (real_path := path.resolve()).is_relative_to(self._directory):
            raise ValueError("follows a symbolic link to outside the document's directory")
        if path.suffix.lower() not in _FILE_SUFFIXES:
            raise ValueError("does not name a .json, .yaml or .yml file")
        return real_path

    def _read_file(self, path: Path) -> _SourceFile:
        if path in self._parse_errors:
            raise ValueError(self._parse_errors[path])
        size = path.stat().st_size
        if not path.is_file():
            raise ValueError("is not a regular file")
        if len(self._files) + len(self._parse_errors) > MAX_FILES:
            raise ValueError(f"exceeds the limit of {MAX_FILES:,} referenced files")
        if self._byte_count + size > MAX_BYTES:
            raise ValueError(f"exceeds the limit of {MAX_BYTES // 2**20} MiB of referenced files")
        if self._collection_count > MAX_COLLECTIONS:
            raise ValueError(f"exceeds the limit of {MAX_COLLECTIONS:,} objects and arrays")
        self._byte_count += size
        name = path.relative_to(self._directory).as_posix()
        try:
            return _SourceFile(name, path, read_document(path, unique_keys=False))
        except ValueError as error:
            self._parse_errors[path] = f"cannot be read: {str(error).replace(str(path), name)}"
            raise ValueError(self._parse_errors[path]) from None


def _has_string(node: Any, key: str) -> bool:
    return isinstance(node, dict) and isinstance(node.get(key), str) and node[key] != ""


def _iterate_collections(value: Any) -> Iterator[Any]:
    pending = [value] if type(value) in (dict, list) else []
    for node in pending:
        yield node
        children = node.values() if type(node) is dict else node
        pending += [child for child in children if type(child) in (dict, list)]
