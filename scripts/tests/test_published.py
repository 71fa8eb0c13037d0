"""The engine runs each published config.json, shrunk, as transformers does."""

import pytest

from scripts.checks.check_published import LIMIT, PUBLISHED, error_of
from scripts.common import build


@pytest.mark.parametrize("config", PUBLISHED, ids=lambda path: path.stem)
def test_a_published_configuration_gives_transformers_logits(config, tmp_path):
    assert error_of(build(), config, tmp_path) <= LIMIT
