"""Writes events to the application's log: through structlog if configured, else `logging`.

Results and bodies are never logged, and arguments only on a failure, inside its `record` field.
"""

import logging
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from fsm_tooluse._journal.events import BreakerEvent, ToolEvent, event_to_dict
from fsm_tooluse._journal.failure_record import encode_ascii_json, encode_record

type EventEncryptor = Callable[[dict[str, Any]], dict[str, Any]]

_LOGGER_NAME = "fsm_tooluse"
_LEVELS = {"fail": logging.ERROR, "wait": logging.WARNING, "trip": logging.WARNING}
_PAYLOAD_FIELDS = ("response", "returned", "result")

_logger = logging.getLogger(_LOGGER_NAME)


class _StructlogAdapter:
    """Caches the bound logger of one structlog configuration; binding costs as much as a call."""

    current: _StructlogAdapter | None = None

    def __init__(self, config: dict[str, Any]) -> None:
        self.config = config
        self._logger = sys.modules["structlog"].get_logger(_LOGGER_NAME).bind()
        # Looked up on the class: the generic logger treats any attribute name as a log method.
        logger_class = type(self._logger)
        self._level_check = getattr(logger_class, "is_enabled_for", None) or getattr(
            logger_class, "isEnabledFor", None
        )

    def is_enabled_for(self, level: int) -> bool:
        try:
            return self._level_check is None or self._level_check(self._logger, level)
        except AttributeError:
            return True  # The wrapped logger has no levels.

    def log(self, level: int, event: str, **fields: Any) -> None:
        getattr(self._logger, logging.getLevelName(level).lower())(event, **fields)


def is_log_level_enabled(level: int) -> bool:
    """Return whether a record at `level` would be logged."""
    if adapter := _get_structlog_adapter():
        return adapter.is_enabled_for(level)
    # With no handler, `logging` would print warnings to stderr.
    return _logger.isEnabledFor(level) and _logger.hasHandlers()


def log_events(
    events: list[ToolEvent] | list[BreakerEvent], effect: str | None, encrypt: EventEncryptor | None
) -> None:
    """Log `events` without results or responses, and with arguments only on a failure."""
    for event in events:
        level = _LEVELS.get(event.trigger, logging.INFO)
        if is_log_level_enabled(level):
            fields = _get_loggable_fields(event)
            if event.trigger == "wait" and effect:
                fields["effect"] = effect  # At WARNING, a call that recovers has no other event.
            if encrypt:
                fields = encrypt(fields)
            if event.trigger == "fail" and isinstance(event, ToolEvent):
                _add_failure_record(fields)
            _emit_record(level, fields)


def log_notice(level: int, event: str, **fields: Any) -> None:
    """Log an operational event of the library, such as a store outage."""
    with suppress(Exception):  # A logging failure cannot be reported anywhere.
        if is_log_level_enabled(level):
            _emit_record(level, {"event": event, **fields})


def _emit_record(level: int, fields: dict[str, Any]) -> None:
    if adapter := _get_structlog_adapter():
        adapter.log(level, **fields)
    else:
        _logger.log(level, encode_ascii_json(fields))


def _get_loggable_fields(event: ToolEvent | BreakerEvent) -> dict[str, Any]:
    fields = event_to_dict(event)
    omitted = _PAYLOAD_FIELDS if event.trigger == "fail" else (*_PAYLOAD_FIELDS, "arguments")
    for name in omitted:
        fields.pop(name, None)
    if "error" in fields:
        fields["error"].pop("detail", None)
    for gap in "masked", "cut", "lost":
        if gap in fields and (paths := [p for p in fields.pop(gap) if p[0] not in omitted]):
            fields[gap] = paths
    return fields


def _add_failure_record(fields: dict[str, Any]) -> None:
    fields["record"] = encode_record(fields)
    # If `record` is dropped, this shows that an `arguments` field is the application's own.
    fields["record_format"] = 2
    fields.pop("arguments", None)
    fields.pop("encrypted", None)


def _get_structlog_adapter() -> _StructlogAdapter | None:
    # structlog is slow to import, and an application that has not imported it cannot use it.
    structlog = sys.modules.get("structlog")
    try:
        if structlog is None or not structlog.is_configured():
            return None
        config = structlog.get_config()
        current = _StructlogAdapter.current
        if current is None or current.config != config:
            current = _StructlogAdapter.current = _StructlogAdapter(config)
    except Exception:
        return None  # structlog is partially imported, or cannot create a logger.
    return current
