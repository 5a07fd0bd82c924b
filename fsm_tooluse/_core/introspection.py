"""Inspects other libraries' objects without importing those libraries."""

from functools import lru_cache
from typing import Any


def get_class_names(instance: object) -> frozenset[str]:
    """Return "package.Class" for the class of `instance` and for each of its base classes."""
    return format_class_names(type(instance).__mro__)


def get_package(module_name: object) -> str:
    """Return the top-level package of a module. httpx2 is treated as httpx."""
    package = str(module_name).partition(".")[0]
    return "httpx" if package == "httpx2" else package


def find_attribute(instance: object, names: str, expected_type: Any = object) -> Any:
    """Return the first attribute among the space-separated `names` that has `expected_type`."""
    if instance is None:
        return None
    for name in names.split():
        try:
            value = getattr(instance, name, None)
        except Exception:  # A property may raise anything, as httpx's `request` does when unset.
            continue
        if value is not None and isinstance(value, expected_type):
            return value
    return None


@lru_cache(maxsize=256)
def format_class_names(classes: tuple[type, ...]) -> frozenset[str]:
    """Return "package.Class" for each of `classes`."""
    return frozenset(f"{get_package(cls.__module__)}.{cls.__name__}" for cls in classes)
