import json
import shutil
import sys
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file
from sentencepiece import SentencePieceProcessor

import dump
import unpickle
from gguf_model import GgufModel
from gguf_tokenizer import encoder
from loading import open_model
from problems import InputError
from text_fixtures import awkward_texts

FIXTURES = Path(__file__).parents[2] / "fixtures"


@pytest.fixture
def run(tmp_path, monkeypatch):
    def run_dump(*arguments):
        output = tmp_path / "new folder" / "trace.safetensors"
        monkeypatch.setattr(sys, "argv", ["dump.py", *map(str, arguments), "-o", str(output)])
        return dump.main(), output

    return run_dump


def test_gguf_weights_replace_the_checkpoints(run):
    expected = load_file(FIXTURES / "traces/llama-mixed.safetensors")
    tokens = ",".join(map(str, expected["tokens"].tolist()))
    weights = FIXTURES / "llama-mixed.gguf"
    status, output = run("-m", FIXTURES / "llama-biased", "--weights", weights, "--tokens", tokens)
    assert status == 0
    torch.testing.assert_close(load_file(output), expected, atol=1e-4, rtol=1e-4)
    with safe_open(output, "pt") as file:
        assert file.metadata()["format"] == "tokscope-trace"


@pytest.mark.parametrize("rows", [120, 140])
def test_gguf_weights_may_have_fewer_or_more_padding_rows(run, tmp_path, rows):
    folder = Path(shutil.copytree(FIXTURES / "llama-biased", tmp_path / "model"))
    settings = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(settings | {"pad_token_id": 130}))
    whole, resized = GgufModel(FIXTURES / "llama-mixed.gguf"), tmp_path / "resized.gguf"
    writer = gguf.GGUFWriter(resized, "llama")
    for key in ["attention.head_count", "attention.head_count_kv"]:
        writer.add_uint32(f"llama.{key}", whole.setting(key))
    for tensor in whole.tensors:
        data = tensor.data
        if tensor.name in ("token_embd.weight", "output.weight"):
            data = np.resize(data, (rows, data.shape[1]))
        writer.add_tensor(tensor.name, data, raw_dtype=tensor.tensor_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    expected, found = (
        load_file(run("-m", folder, "--weights", it, "--tokens", "1,2,3")[1])["logits"].clone()
        for it in [whole.path, resized]
    )
    assert found.shape == (3, rows)
    torch.testing.assert_close(found[:, :120], expected[:, :120])


def test_gguf_rows_come_back_in_the_checkpoints_order():
    original = open_model(str(FIXTURES / "llama-biased")).weights.state()
    converted = open_model(str(FIXTURES / "llama-mixed.gguf")).weights.state()
    for part in ["k_proj.weight", "k_proj.bias", "q_proj.bias"]:
        name = f"model.layers.1.self_attn.{part}"
        assert torch.equal(converted[name], original[name].float())


def test_a_gguf_files_tokenizer_agrees_with_its_tokenizer_json():
    source = open_model(str(FIXTURES / "builtin/model.gguf"))
    for case in json.loads((FIXTURES / "builtin/expected.json").read_text())["encodings"]:
        assert source.encode(case["text"], None) == case["tokens"]


def test_a_windows_config_and_a_named_shard_are_read(run, tmp_path):
    folder = Path(shutil.copytree(FIXTURES / "llama-odd", tmp_path / "model"))
    config = folder / "config.json"
    config.write_text(config.read_text(), encoding="utf-8-sig", newline="\r\n")
    shard = folder / "model-00002-of-00002.safetensors"
    status, output = run("-m", shard, "--tokens", "1,2,3", "--last-positions", "900")
    assert status == 0
    assert load_file(output)["positions"].tolist() == [0, 1, 900]


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        (["-m", "missing.gguf", "--tokens", "1"], "no such file"),
        (["-m", FIXTURES / "llama-odd", "--tokens", "97"], "0 to 96"),
        (["-m", FIXTURES / "llama-odd", "-p", "text"], "tokenizer.json"),
        (["-m", FIXTURES / "builtin/model.gguf", "-p", ""], "no tokens"),
        (["-m", FIXTURES / "builtin/expected.json", "--tokens", "1"], "a GGUF file"),
        (
            [
                "-m",
                FIXTURES / "llama-odd",
                "--weights",
                FIXTURES / "llama-mixed.gguf",
                "--tokens",
                "1",
            ],
            "same model",
        ),
    ],
)
def test_bad_input_is_status_2_and_writes_nothing(run, capsys, arguments, reason):
    status, output = run(*arguments)
    assert (status, output.exists()) == (2, False)
    assert reason in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "settings", "reason"),
    [
        ("adapter_config.json", {"peft_type": "LORA"}, "LoRA adapter"),
        ("config.json", {"quantization_config": {"quant_method": "hqq"}}, "quantized checkpoint"),
    ],
)
def test_adapters_and_quantized_checkpoints_are_named(
    run, capsys, tmp_path, name, settings, reason
):
    folder = Path(shutil.copytree(FIXTURES / "llama3", tmp_path / "model"))
    (folder / name).write_text(json.dumps(settings))
    assert run("-m", folder, "--tokens", "1")[0] == 2
    assert reason in capsys.readouterr().err


def test_pickled_weights_dump_and_convert_like_safetensors(run, tmp_path):
    folder = Path(shutil.copytree(FIXTURES / "qwen2", tmp_path / "model"))
    state = load_file(FIXTURES / "qwen2/model.safetensors")
    (folder / "model.safetensors").unlink()
    pickled = folder / "pytorch_model.bin"
    torch.save(state | {"lm_head.weight": state["model.embed_tokens.weight"]}, pickled)
    logits = [
        load_file(run("-m", model, "--tokens", "1,2,3")[1])["logits"].clone()
        for model in [folder, FIXTURES / "qwen2"]
    ]
    assert torch.equal(*logits)
    (tmp_path / "empty").mkdir()
    unpickle.convert([pickled], tmp_path / "empty")
    converted = load_file(tmp_path / "empty/model-00001-of-00001.safetensors")
    torch.testing.assert_close(converted, state, atol=0, rtol=0)


def test_code_in_a_checkpoint_is_not_run(tmp_path):
    class Trap:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    torch.save({"weight": Trap()}, tmp_path / "pytorch_model.bin")
    with pytest.raises(InputError, match="more than weights"):
        unpickle.read_pickle(tmp_path / "pytorch_model.bin")
    assert not (tmp_path / "ran").exists()


def test_the_dumps_sentencepiece_agrees_with_the_library():
    library = SentencePieceProcessor(model_file=str(FIXTURES / "tokenizers/sentencepiece.model"))
    path = FIXTURES / "tokenizers/sentencepiece.gguf"
    encode = encoder(path, GgufModel(path).get)
    for text in awkward_texts(300, ["x"]):
        assert encode(text) == library.encode(text, add_bos=True)


def test_text_gets_the_tokens_that_a_folders_settings_add(tmp_path):
    cases = json.loads((FIXTURES / "tokenizers/expected.json").read_text())["folders"]
    cases = {name: case for name, case in cases.items() if "tokenizer.json" in case["files"]}
    assert len(cases) > 3
    for name, case in cases.items():
        folder = Path(shutil.copytree(FIXTURES / "llama3", tmp_path / name))
        for file, contents in case["files"].items():
            (folder / file).write_text(json.dumps(contents), "utf-8-sig")
        assert open_model(str(folder)).encode(case["text"], None) == case["tokens"], name
