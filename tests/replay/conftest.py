import logging

import pytest

from tests.replay.shop import Shop


@pytest.fixture
def shop(journal, clock):
    return Shop(journal, clock)


@pytest.fixture
def app_log(tmp_path):
    """Starts the application's own log at some level, and gives its path."""
    path, logger = tmp_path / "app.log", logging.getLogger("fsm_tooluse")
    handler = logging.FileHandler(path)
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))

    def start(level):
        logger.addHandler(handler)
        logger.setLevel(level)
        return path

    yield start
    logger.removeHandler(handler)
    logger.setLevel(logging.NOTSET)
    handler.close()
