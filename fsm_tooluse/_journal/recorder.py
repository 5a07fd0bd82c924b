"""Sends each event to the journal, the observers and the application's log."""

import inspect
import logging
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import msgspec

from fsm_tooluse._core.context import ToolContext
from fsm_tooluse._journal.application_log import log_events, log_notice
from fsm_tooluse._journal.encrypted_event import encrypt_event
from fsm_tooluse._journal.events import BreakerEvent, ToolEvent, event_to_dict
from fsm_tooluse._journal.writer import Journal
from fsm_tooluse._serialization.encryption import Cipher

type Observer = Callable[[dict[str, Any]], object]

_encode_lines = msgspec.json.Encoder().encode_lines


class Recorder:
    """Isolates sink failures from other sinks and from the call, and logs each failure once."""

    def __init__(
        self, journal: Journal | None, observers: Iterable[Observer], cipher: Cipher | None
    ) -> None:
        self.journal = journal
        self.cipher = cipher
        self.observers = list(observers)
        for observer in self.observers:
            if not callable(observer) or inspect.iscoroutinefunction(observer):
                raise TypeError(f"an observer must be a synchronous callable, got {observer!r}")
        self._failed_sink_ids: set[int] = set()

    def publish(
        self,
        events: list[ToolEvent] | list[BreakerEvent],
        is_log_enabled: bool,
        call: ToolContext | None = None,
    ) -> bool:
        """Send `events` to every sink. Return False if the journal write failed.

        Args:
            call: The call that made the transitions; None for those of a breaker.
        """
        journaled = True
        encrypt = None
        if self.cipher and call is not None:
            encrypt = partial(encrypt_event, call=call, cipher=self.cipher)
        if self.journal:
            try:
                lines = [encrypt(event_to_dict(event)) for event in events] if encrypt else events
                self.journal.append(_encode_lines(lines), events[-1].trigger == "succeed")
                if self._failed_sink_ids:
                    self._failed_sink_ids.discard(id(self.journal))
            except Exception as error:
                journaled = False
                self._report_failure(
                    self.journal, "journal_failed", f"{self.journal.path}: {error}"
                )
        if self.observers:
            self._notify_observers(events)
        if is_log_enabled:
            try:
                log_events(events, call.effect if call else None, encrypt)
            except Exception as error:
                self._report_failure(log_events, "logging_failed", type(error).__name__)
        return journaled

    def _notify_observers(self, events: list[ToolEvent] | list[BreakerEvent]) -> None:
        for observer in self.observers:
            for event in events:
                try:
                    observer(event_to_dict(event))
                except Exception as error:
                    # Only the type is logged: the exception's message could contain secrets.
                    self._report_failure(observer, "observer_failed", type(error).__name__)

    def _report_failure(self, sink: object, event: str, cause: str) -> None:
        if id(sink) not in self._failed_sink_ids:
            self._failed_sink_ids.add(id(sink))
            log_notice(logging.ERROR, event, cause=cause)
