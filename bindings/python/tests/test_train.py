"""`train`, and adapters."""

import numpy as np
import pytest

import tokscope

RECORDS = [{"prompt": f"The word {it} is", "completion": " blue."} for it in range(8)]


def test_records_teach_an_adapter_that_the_model_then_follows(tmp_path):
    result = tokscope.train("built-in", RECORDS, tmp_path, steps=30, lr=5e-3, targets=["q_proj"])
    assert len(result["losses"]) == 30 and result["losses"][-1] < result["losses"][0] / 2
    models = [
        tokscope.LLM("built-in", lora=tmp_path),
        tokscope.LLM(tmp_path),
        tokscope.LLM("built-in"),
    ]
    by_option, by_name, plain = (it.trace("The word 9 is")["logits"] for it in models)
    assert np.array_equal(by_option, by_name) and not np.allclose(by_option, plain)


def test_a_warning_names_the_callers_file(tmp_path):
    with pytest.warns(tokscope.TokscopeWarning, match="warm-up") as caught:
        tokscope.train("built-in", RECORDS, tmp_path, steps=2, warmup=5)
    assert {it.filename for it in caught} == {__file__}


def test_a_bad_setting_is_named_in_pythons_words(tmp_path):
    with pytest.raises(tokscope.TrainError, match="rank="):
        tokscope.train("built-in", RECORDS, tmp_path, method="full", rank=4)
    with pytest.raises(tokscope.ArgumentError, match="no data"):
        tokscope.train("built-in", [], tmp_path)
