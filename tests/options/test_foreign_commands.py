"""Other tools' keys in the commands that use a model."""

import pytest

from options.commands import parsed, picked
from strop import StropError
from strop.cli import COMMANDS
from strop.options.foreign import translate

CHAT = """\
model_name_or_path: owner/base
adapter_name_or_path: saves/run
template: qwen3_nothink
infer_backend: huggingface
"""
EXPORT = "export_dir: merged\nexport_size: 2\nexport_device: cpu\nexport_legacy_format: false\n"
SAMPLED = {"temperature": 0.95, "top_p": 0.7, "top_k": 50, "max_new_tokens": 1024}


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("command", "flags", "config", "expected"),
    [
        ("chat", "", CHAT, SAMPLED | {"adapter": "saves/run", "infer_backend": "auto"}),
        ("chat", "--do_sample true", CHAT, SAMPLED),
        ("chat", "--do_sample false", CHAT + "temperature: 2", {"temperature": 0, "top_k": 0}),
        ("chat", "--temperature 2", CHAT + "do_sample: false", {"temperature": 2}),
        ("chat", "--num_beams 2 --length_penalty 1.0", CHAT, {"num_beams": 2, "top_p": 1}),
        ("chat", "--model m --do_sample", None, {"temperature": 1}),
        ("serve", "", CHAT, {"chat_template_kwargs": {"enable_thinking": False}}),
        ("serve", "--model m --adapters a=x --system b.txt", None, {"system": "b.txt"}),
        (
            "infer",
            "--adapters run --infer_backend pt --stream true --max_new_tokens 9 --stop_words a b",
            None,
            {"model": "run", "max_new_tokens": 9, "stop": ["a", "b"], "temperature": None},
        ),
        (
            "infer",
            "--eval_dataset x,y --cutoff_len 64 --do_predict --predict_with_generate",
            CHAT,
            {"val_dataset": ["x", "y"], "dataset_dir": "data", "max_length": 64, "truncate": True},
        ),
        ("infer", "--dataset a.jsonl", CHAT, {"max_length": None, "truncate": False}),
        (
            "eval",
            "--ckpt_dir run --eval_dataset a.jsonl --eval_limit 5 --eval_output_dir out",
            None,
            {"model": "run", "max_samples": 5, "output_dir": "out"},
        ),
        ("export", "", CHAT + EXPORT, {"output_dir": "merged", "max_shard_size": "2GB"}),
        ("export", "--output_dir o --infer_dtype bf16", CHAT + EXPORT, {"dtype": "bfloat16"}),
        (
            "export",
            "--adapters run/ --merge_lora true --to_ollama true --exist_ok --device cpu",
            None,
            {"model": "run/", "output_dir": "run-merged", "format": "gguf"},
        ),
        ("train", "--dataset a.jsonl", CHAT + EXPORT, {"output_dir": None}),
    ],
)
def test_keys_are_honoured(command, flags, config, expected):
    assert picked(parsed(flags, config, command), expected) == expected


@pytest.mark.parametrize(
    ("command", "key"),
    [
        ("export", "export_quantization_bit 4"),
        ("export", "quant_bits 8"),
        ("export", "export_legacy_format true"),
        ("export", "merge_lora false"),
        ("export", "export_hub_model_id me/mine"),
        ("export", "rope_scaling yarn"),
        ("export", "export_size big"),
        ("export", "gguf_type q8_0"),
        ("chat", "length_penalty 2"),
        ("chat", "skip_special_tokens false"),
        ("chat", "infer_backend ktransformers"),
        ("infer", "split_dataset_ratio 0.1"),
        ("infer", "truncation_strategy right"),
        ("infer", "load_data_args true"),
        ("eval", "task mmlu_test"),
        ("serve", "ssl_keyfile key.pem"),
        ("serve", "max_new_tokens 9"),
        ("serve", "do_sample false"),
    ],
)
def test_keys_that_would_change_the_result_are_refused_by_name(command, key):
    with pytest.raises(StropError, match=key.split()[0]):
        parsed(f"--{key}", CHAT + EXPORT * (command == "export"), command)


@pytest.mark.parametrize("command", ["chat", "infer", "eval", "serve", "export"])
def test_the_table_leaves_a_commands_own_options_alone(command):
    schema = COMMANDS[command].schema
    for name in schema.model_fields:
        translation = translate(schema, {}, {"model": "m", name: "value"})
        assert {n: s.value for n, s in translation.settings.items()} == {
            "model": "m",
            name: "value",
        }
        assert not (translation.tool or translation.refusals or translation.without_effect)
