import pytest

from scripts.common import ROOT
from scripts.measure.measure_gate import MOVED, SLOWER


@pytest.mark.parametrize(("file", "old"), [edit[:2] for edit in MOVED + SLOWER])
def test_the_engine_still_has_the_text_that_is_patched(file, old):
    assert (ROOT / "engine/src" / file).read_text().count(old) == 1
