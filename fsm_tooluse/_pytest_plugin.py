"""The pytest plugin. pytest loads it in every project, so it does nothing until it is asked to."""

import sys
import time
from collections.abc import Iterator

import pytest

_INI_OPTION = "fsm_tooluse_isolate"


def pytest_addoption(parser: pytest.Parser) -> None:
    help_text = "give every test fresh fsm_tooluse runtime state, and remove waits"
    parser.addini(_INI_OPTION, help_text, type="bool", default=False)


def pytest_configure(config: pytest.Config) -> None:
    if config.getini(_INI_OPTION):
        config.pluginmanager.register(_AutouseIsolation())


@pytest.fixture
def isolated_runtimes() -> Iterator[object]:
    """Give each existing `Runtime` an empty memory store and one `FakeClock`, which is returned.

    A runtime keeps its tools, journal, observers and approver, and a clock of its own. A test may
    bind other instances; the originals are restored after it.
    """
    # pytest reads every global of a plugin, which would resolve a module-level `lazy` import.
    from fsm_tooluse._runtime.runtime import isolate_runtimes
    from fsm_tooluse.testing import FakeClock

    clock = FakeClock(time.time())
    with isolate_runtimes(clock):
        yield clock


class _AutouseIsolation:
    @pytest.fixture(autouse=True)
    def _isolate_fsm_tooluse_runtimes(self, request: pytest.FixtureRequest) -> None:
        if "fsm_tooluse._runtime.runtime" in sys.modules:
            request.getfixturevalue("isolated_runtimes")
