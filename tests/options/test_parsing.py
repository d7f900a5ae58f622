import json
from pathlib import Path

import pytest
import yaml

import strop
from options.commands import GRPO, LLAMA_FACTORY, NATIVE, parsed, picked
from strop import StropError
from strop.options import EngineOptions, TrainOptions, parse_options


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_yaml_json_and_keywords_agree():
    values = yaml.safe_load(LLAMA_FACTORY)
    Path("config.json").write_text(json.dumps(values, indent="\t"), encoding="utf-8-sig")
    clean = parsed(config=LLAMA_FACTORY)
    assert parsed(config="\ufeff" + LLAMA_FACTORY.replace("\n", "\r\n")) == clean
    assert parsed(config=LLAMA_FACTORY.replace("null", "None")) == clean
    assert parsed("config.json") == clean
    assert parse_options(TrainOptions, values) == clean


@pytest.mark.parametrize(
    ("flags", "config"),
    [("", LLAMA_FACTORY), (GRPO + "--stop None --add_tokens a,b --chat_template none", None)],
)
def test_a_runs_own_config_parses_unchanged_and_in_silence(flags, config, capsys):
    written = parsed(flags, config).model_dump()
    capsys.readouterr()
    assert parsed(config=yaml.safe_dump(written)).model_dump() == written
    assert not capsys.readouterr().err


def test_a_comma_in_a_files_name_does_not_split_it():
    Path("a,b.jsonl").touch()
    assert parsed("--model m --dataset a,b.jsonl#3").dataset == ["a,b.jsonl#3"]
    assert parsed("--model m --dataset a,c.jsonl#3").dataset == ["a", "c.jsonl#3"]


def test_two_spellings_may_agree():
    assert parsed(NATIVE + "--lr 1e-4 --learning_rate 0.0001").learning_rate == 1e-4


@pytest.mark.parametrize(
    ("name", "text", "words"),
    [
        ("a.json", '{"seed": 1, "seed": 2}', "sets 'seed' twice"),
        ("a.json", '{"seed": 1,}', "not valid JSON"),
        ("a.yaml", "lora-rank: 1\nlora_rank: 2", "sets 'lora_rank' twice"),
    ],
)
def test_bad_files(name, text, words):
    Path(name).write_text(text)
    with pytest.raises(StropError, match=words):
        parsed(name)


@pytest.mark.parametrize("stage", ["dpo", "kto", "rm", "ppo"])
def test_data_takes_any_training_command(stage, capsys):
    flags = f"--stage {stage} --learning_rate 1 --use_galore --pref_beta 0.3 --report_to a b --fp16"
    options = parsed(flags, LLAMA_FACTORY, command="data")
    assert (options.stage, options.max_length) == (stage, 512)
    assert options.truncation_strategy == ("drop" if stage == "ppo" else "balanced")
    assert "logging_steps" not in capsys.readouterr().err


def test_data_refuses_what_would_change_the_tokens():
    with pytest.raises(StropError, match="does not support tool_format"):
        parsed("--tool_format glm4", LLAMA_FACTORY, command="data")


def test_load_takes_the_model_keys_of_a_config(monkeypatch, capsys):
    monkeypatch.setattr("strop.engine.load_engine", lambda options: options)
    Path("chat.yaml").write_text(
        "model_name_or_path: base\nadapter_name_or_path: tuned\ntemplate: qwen3_nothink\n"
        "infer_backend: huggingface\nfinetuning_type: lora\nexport_size: 2"
    )
    assert strop.load(config="chat.yaml").model_dump(exclude_defaults=True) == {
        "model": "base",
        "adapter": "tuned",
        "chat_template_kwargs": {"enable_thinking": False},
    }
    assert "finetuning_type, export_size." in capsys.readouterr().err
    assert strop.load("other", config="chat.yaml").model == "other"


def test_load_does_not_swallow_a_sampling_keyword():
    with pytest.raises(StropError, match="Unknown option 'temperature'"):
        parse_options(EngineOptions, {"model": "m", "temperature": 0})


def test_a_saved_web_form():
    form = {
        "top.model_name": "A Label",
        "top.finetuning_type": "lora",
        "top.checkpoint_path": [],
        "top.quantization_bit": "none",
        "train.training_stage": "Pre-Training",
        "train.dataset": ["text"],
        "train.batch_size": 2,
        "train.gradient_accumulation_steps": 4,
        "train.compute_type": "pure_bf16",
        "train.learning_rate": "2e-5",
        "train.lora_target": "",
        "train.extra_args": json.dumps({"optim": "adamw_torch", "seed": 7}),
        "eval.batch_size": 99,
    }
    expected = {"stage": "pt", "batch_size": 8, "learning_rate": 2e-5, "seed": 7}
    assert picked(parsed("--model m", yaml.safe_dump(form)), expected) == expected


def test_help_lists_only_native_options(capsys):
    with pytest.raises(SystemExit):
        parsed("--cutoff_len 5 --help")
    shown = capsys.readouterr().out
    assert "docs/migrating.md" in shown
    assert "cutoff_len" not in shown
