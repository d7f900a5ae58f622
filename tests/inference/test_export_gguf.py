"""GGUF files, read by the `gguf` library. test_export_runtimes.py runs them."""

import pytest
import torch
from gguf import GGUFReader, dequantize
from transformers import AutoModelForCausalLM

import strop
from inference.runtimes import LLAMA, QWEN, write_model
from support import END, EOS, TEMPLATE, sums, write_tiny_model


def export(model, folder, **options):
    strop.export(model=model, output_dir=folder / "out", format="gguf", **options)
    reader = GGUFReader(folder / "out/model.gguf")
    fields = {name: field.contents() for name, field in reader.fields.items()}
    return fields, {tensor.name: tensor for tensor in reader.tensors}


@pytest.mark.parametrize(
    ("rate", "kind", "stored"),
    [(1e-2, "auto", "F16"), (1e-6, "auto", "F32"), (1e-2, "q8_0", "Q8_0")],
)
def test_the_file_holds_the_merged_weights(llama, tmp_path, rate, kind, stored):
    settings = {"max_steps": 2, "learning_rate": rate, "dtype": "float32"}
    run = strop.train(model=llama, dataset=sums(4), output_dir=tmp_path / "run", **settings)
    fields, tensors = export(run, tmp_path, gguf_type=kind)
    up = tensors["blk.1.ffn_up.weight"]
    found = torch.tensor(dequantize(up.data, up.tensor_type))
    tuned, base = (
        AutoModelForCausalLM.from_pretrained(folder).model.layers[1].mlp.up_proj.weight
        for folder in (strop.export(model=run, output_dir=tmp_path / "hf"), llama)
    )
    assert up.tensor_type.name == stored
    assert found.dist(tuned) < 0.1 * base.dist(tuned)
    assert "output.weight" not in tensors  # it is tied
    assert [fields[f"tokenizer.ggml.{role}_token_id"] for role in ("eos", "eot")] == [EOS, END]
    assert str(tmp_path.parent) not in f"{fields}{(tmp_path / 'out/Modelfile').read_text()}"


def test_an_update_of_unknown_size_stays_in_float32(llama, tmp_path):
    merged = strop.export(model=llama, output_dir=tmp_path / "hf")
    assert {tensor.tensor_type.name for tensor in export(merged, tmp_path)[1].values()} == {"F32"}


def test_the_context_ends_where_a_sliding_window_would_start(tiny, tmp_path):
    assert export(tiny("mistral"), tmp_path)[0]["llama.context_length"] == 9


def test_a_template_that_ollama_cannot_follow_gets_no_modelfile(tmp_path, capsys):
    numbered = TEMPLATE.replace("{{ m.role }}", "{{ m.role }} {{ loop.index }}")
    export(write_tiny_model(tmp_path / "model", "llama", numbered), tmp_path)
    assert [path.name for path in (tmp_path / "out").iterdir()] == ["model.gguf"]
    assert "no Modelfile" in capsys.readouterr().err


DYNAMIC = {"rope_parameters": {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 2.0}}


@pytest.mark.parametrize(
    ("family", "splitting", "settings", "words"),
    [
        ("gemma2", QWEN, {}, "model type gemma2"),
        ("llama", QWEN, DYNAMIC, "rope_type dynamic"),
        ("llama", QWEN, {"hidden_act": "gelu"}, "hidden_act gelu"),
        ("llama", LLAMA.replace("{1,3}", "{1,2}"), {}, "the pre-tokenizer"),
    ],
)
def test_what_llama_cpp_would_run_differently_is_refused(
    tmp_path, family, splitting, settings, words
):
    model = write_model(tmp_path / "model", family, "smollm2", splitting, **settings)
    with pytest.raises(strop.StropError, match=words):
        export(model, tmp_path)
    assert not (tmp_path / "out").exists()


def test_q4_k_m_needs_its_program(llama, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(strop.StropError, match="llama-quantize, which is not on PATH"):
        export(llama, tmp_path, gguf_type="Q4_K_M")
