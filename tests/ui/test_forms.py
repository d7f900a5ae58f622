"""From a form's values to a job's arguments, without a browser."""

import shlex

import pytest
import yaml

from strop import StropError
from strop.cli import COMMANDS
from strop.cli.parser import parse_command
from strop.options import TrainOptions, parse_options
from strop.options.base import _expand_path
from strop.options.ui import UiOptions
from strop.ui import choices
from strop.ui.fields import default_of, shown
from strop.ui.filling import BlankForm
from strop.ui.folders import CODE, DATASETS, MODELS, Folders
from strop.ui.tabs.train import WITHOUT
from support import sums, write_rows

ENOUGH = {"model": "owner/name", "dataset": ["more/rows.jsonl"]}
WITH_FORMS = "train", "eval", "export", "serve", "rollout"


def blank(folders, command="train"):
    schema = COMMANDS[command].schema
    names = [name for name in schema.model_fields if command != "train" or name not in WITHOUT]
    return BlankForm(command, schema, folders, names)


def resolved_by_the_command(filled):
    call = parse_command(COMMANDS, shlex.split(filled.command_line.replace(" \\\n  ", " "))[1:])
    return parse_options(COMMANDS[call.name].schema, call.options)


@pytest.mark.parametrize("command", WITH_FORMS)
def test_an_untouched_form_sets_nothing_and_every_path_is_checked(folders, command):
    fields = (form := blank(folders, command)).schema.model_fields
    held = {name: shown(name, fields[name], default_of(fields[name])) for name in form.names}
    assert form.filled(held).values == {}
    checked = {*MODELS, *DATASETS, *CODE, "dataset_dir", "output_dir"}
    paths = {
        name
        for name, info in fields.items()
        if _expand_path.__name__ in repr(info) or "Callable" in repr(info)
    }
    assert paths <= checked
    assert "model" in paths


def test_the_command_and_the_yaml_resolve_to_the_forms_options(folders):
    held = ENOUGH | {"stage": "grpo", "reward_funcs": ["more/rewards.py:f", "regex"], "top_k": "-1"}
    held |= {"dataset": ["listed#2", "more/*.jsonl", "owner/set:part@test"], "shuffle": False}
    held |= {"reward_weights": ["1", "-0.5"], "stop": ["--", " a\nb "], "system": " '$HOME' "}
    held |= {"learning_rate": " 1e-4", "fsdp": "false", "quantization_bit": "4", "run_name": "007"}
    filled = (form := blank(folders)).filled(held | {"simpo_gamma": "not for this stage"})
    assert filled.problems == {}
    options = filled.options
    assert (options.stop, options.system, options.fsdp) == (["--", " a\nb "], " '$HOME' ", False)
    assert options.dataset == [
        "listed#2",
        f"{folders.datasets}/more/*.jsonl",
        "owner/set:part@test",
    ]
    assert options.dataset_dir == str(folders.datasets)
    assert dict(resolved_by_the_command(filled)) == dict(options)
    config = yaml.safe_load(filled.yaml)
    assert dict(parse_options(TrainOptions, config)) == dict(options)
    assert dict(form.filled(form.holding(config)[0]).options) == dict(options)


def test_another_tools_yaml_gives_the_run_that_the_command_would(folders):
    config = {"model_name_or_path": "owner/name", "stage": "sft", "finetuning_type": "lora"}
    config |= {"dataset": "listed", "cutoff_len": 99, "per_device_train_batch_size": 2}
    config |= {"gradient_accumulation_steps": 3, "template": "qwen", "bf16": True}
    held, notes = (form := blank(folders)).holding(config)
    found, wanted = form.filled(held).options, parse_options(TrainOptions, config)
    assert dict(found) == dict(wanted) | {"dataset_dir": str(folders.datasets)}
    assert "LLaMA-Factory" in notes[0]
    with pytest.raises(StropError, match="Did you mean 'lora_rank'"):
        form.holding({"lora_rnak": 8})


def test_a_mistake_is_put_at_its_field(folders):
    form = blank(folders)
    assert form.filled({"batch_size": "0"}).problems.keys() == {"model", "dataset", "batch_size"}
    assert form.filled(ENOUGH | {"stage": "ppo"}).problems.keys() == {"reward_funcs"}


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(
            ("dataset", [d])
            for d in (
                "private/rows.jsonl",
                "private",
                "../private/*",
                "more@/../../private",
                "private#1",
                "private@train",
                "*/../../private/*",
            )
        ),
        *(("model", m) for m in ("private", "./private", "../private", "~", "a\0b")),
        ("chat_template", "private/rows.jsonl"),
        ("dataset_dir", "private"),
        ("eval_metrics", ["private/rewards.py:f"]),
        ("eval_metrics", ["more/rows.jsonl:f"]),
        ("eval_metrics", ["code_tests"]),
        ("trust_remote_code", True),
        *(("output_dir", d) for d in ("..", ".", "../data/run", ".jobs/run")),
    ],
)
def test_nothing_outside_the_given_folders_is_reached(folders, tmp_path, name, value):
    held = ENOUGH | {"val_size": "1", name: value}
    assert blank(folders).filled(held).problems.keys() == {name}
    with pytest.raises(StropError, match="may reach"):
        folders.resolved("adapters", [f"name={tmp_path / 'private'}"])


def test_neither_commas_nor_a_config_get_past_the_checks(folders):
    held = ENOUGH | {"stage": "grpo", "reward_funcs": ["accuracy,code_tests"]}
    assert blank(folders).filled(held).problems.keys() == {"reward_funcs"}
    for config in {"system": "private/note.txt"}, {"external_plugins": ["private/rewards.py"]}:
        with pytest.raises(StropError, match="outside the folders"):
            blank(folders).holding({"train_type": "lora"} | config)


def test_a_config_loses_nothing_in_silence(folders):
    for name in "resume", "dry_run":
        with pytest.raises(StropError, match=f"The form has no {name}"):
            blank(folders).holding({name: True})
    config = {
        "system": "",
        "top_k": 5,
        "reward_regex": "Answer: ",
        "stop": "x",
        "eval_metrics": "regex",
    }
    held, notes = blank(folders).holding(config)
    assert notes == ["These are empty or don't apply, and are left out: system, top_k."]
    values = blank(folders).filled(held).values
    assert values == {"reward_regex": "Answer: ", "stop": ["x"], "eval_metrics": ["regex"]}


def test_a_model_is_not_taken_for_a_run_of_its_name(folders, tmp_path):
    for folder in "models/same", "runs/same", "models/other":
        (tmp_path / folder).mkdir(parents=True)
        (tmp_path / folder / "config.json").touch()
    folders = Folders(UiOptions(model_dir="models"))
    path = str(tmp_path / "models/same")
    assert choices.models(folders)[:2] == ["other", path]
    assert blank(folders).holding({"model": path})[0]["model"] == path


def test_code_can_be_allowed(folders):
    filled = blank(Folders(UiOptions(allow_code=True))).filled(ENOUGH | {"trust_remote_code": True})
    assert filled.options.trust_remote_code


def test_a_key_is_in_no_command(folders):
    filled = blank(folders, "serve").filled({"model": "owner/name", "api_key": "-secret"})
    assert filled.options.api_key == "-secret"
    assert "secret" not in f"{filled.arguments}{filled.command_line}{filled.config}"


def test_datasets_are_offered_for_the_stages_that_they_fit(folders, tmp_path):
    write_rows(tmp_path / "data/pairs.jsonl", [{"prompt": "a", "chosen": "b", "rejected": "c"}])
    write_rows(tmp_path / "data/prompts.jsonl", [{"prompt": "a"}])
    (tmp_path / "data/\udcd6\udcd0.jsonl").write_bytes((tmp_path / "data/pairs.jsonl").read_bytes())
    (tmp_path / "data/broken.parquet").write_text("no")
    upload = folders.keep_upload(tmp_path / write_rows(tmp_path / "dataset_info.json", sums(1)))
    assert (
        upload.startswith("uploads/") and not (tmp_path / "runs/uploads/dataset_info.json").exists()
    )
    assert choices.datasets(folders, "dpo") == ["pairs.jsonl"]
    assert {"listed", upload, "more/rows.jsonl"} <= {*choices.datasets(folders, "sft")} - {
        "prompts.jsonl"
    }
    assert "prompts.jsonl" in {*choices.datasets(folders, "grpo")} - {
        *choices.datasets(folders, "sft")
    }
