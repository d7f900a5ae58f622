import io
import json
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

from strop.cli import COMMANDS, main
from strop.cli.parser import parse_command
from strop.options import TrainOptions, parse_options
from support import END, sums, write_rows

ROOT = Path(__file__).parents[2]


def parsed(*arguments):
    call = parse_command(COMMANDS, ["train", *map(str, arguments)])
    return parse_options(TrainOptions, call.options, call.config)


@pytest.mark.parametrize(
    "arguments", [["--help"], ["train", "--help"], ["train", "--model", "m", "--dataset", "absent"]]
)
def test_help_and_early_errors_import_nothing_heavy(arguments):
    command = [sys.executable, "-X", "importtime", "-m", "strop", *arguments]
    result = subprocess.run(command, capture_output=True, text=True)
    imported = {line.rpartition("| ")[2].strip() for line in result.stderr.splitlines()}
    assert "pydantic" in imported
    assert not imported & {"torch", "transformers", "numba"}
    assert "Traceback" not in result.stderr


def test_every_option_has_a_flag_and_help(capsys):
    with pytest.raises(SystemExit):
        main(["train", "--help"])
    shown = capsys.readouterr().out
    for name, info in TrainOptions.model_fields.items():
        assert f"--{name} " in shown
        assert info.description


def test_flags_override_the_config(tmp_path):
    config = tmp_path / "run.yaml"
    config.write_text(
        "\ufeffmodel: m\r\ndataset: a.jsonl\r\nlearning-rate: 1e-4\r\nseed: 1\r\nshuffle: no\r\n"
    )
    options = parsed(config, "--seed=2", "--lora-rank", 4, "--dataset", "b", "c", "--dataset", "d")
    assert (options.learning_rate, options.seed, options.lora_rank) == (1e-4, 2, 4)
    assert (options.dataset, options.shuffle) == (["b", "c", "d"], False)


@pytest.mark.parametrize(
    ("words", "value"), [([], True), (["true"], True), (["false"], False), (["False"], False)]
)
def test_booleans(words, value):
    options = parsed("--gradient_checkpointing", *words, "--model", "m", "--dataset", "d")
    assert options.gradient_checkpointing is value


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--lerning_rate 1e-4", "Did you mean 'learning_rate'?"),
        ("--lora-rnak=4", "Did you mean 'lora_rank'?"),
        ("--learning_rate fast", "learning_rate should be a valid number"),
        ("--learning_rate nan", "learning_rate should be a finite number"),
        ("--batch_size 0", "batch_size should be greater than 0"),
        ("--stage grop", "'ppo' or 'grpo', not 'grop'"),
        ("--stage grpo", "needs reward_funcs"),
        ("--reward_funcs accuracy", "needs stage grpo"),
        ("--stage grpo --reward_funcs accuracy --temperature 0", "greedy"),
        ("--stage grpo --reward_funcs acuracy", "Did you mean 'accuracy'?"),
        ("--device gpu", "device should be auto"),
        ("--chat_template_kwargs {x}", "should be a JSON object"),
        ("--lr_scheduler_type cosine_with_min_lr", "lr_scheduler_kwargs"),
        ("--dataset absent.jsonl", "Can't read the dataset absent.jsonl"),
        ("--warmup_steps 1", "learning rate of 0"),
        ("--seed", "expected one argument"),
    ],
)
def test_mistakes_are_refused_before_a_model_loads(
    llama, tmp_path, monkeypatch, capsys, arguments, message
):
    monkeypatch.delattr("strop.model.loading._Loading")
    monkeypatch.chdir(tmp_path)
    data = write_rows(tmp_path / "rows.jsonl", sums(2))
    assert main(["train", "--model", llama, "--dataset", data, *arguments.split()]) == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "runs").exists()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("modle: m", "Did you mean 'model'?"),
        ("seed: 1\nseed: 2", "line 2 sets 'seed' again"),
        ("- a", "option: value"),
        ("a: [", "not valid YAML"),
    ],
)
def test_bad_configs(tmp_path, capsys, text, message):
    (tmp_path / "run.yaml").write_text(text)
    assert main(["train", str(tmp_path / "run.yaml")]) == 2
    assert message in capsys.readouterr().err


def test_data_as_json(llama, tmp_path, capsys):
    config = tmp_path / "run.yaml"
    config.write_text(f"model: {llama}\nlearning_rate: 1")
    assert (
        main(
            [
                "data",
                str(config),
                "--dataset",
                write_rows(tmp_path / "rows.jsonl", sums(2)),
                "--json",
            ]
        )
        == 0
    )
    first, second = map(json.loads, capsys.readouterr().out.splitlines())
    assert (first["row"], second["row"]) == (0, 1)
    ids = first["input_ids"]
    assert first["labels"] == [-100] * (len(ids) - 3) + [ids[-3], END, -100]


def test_data_reports_lengths_sharing_and_every_problem(llama, tmp_path, capsys):
    rows = [*sums(2), {"question": "?"}, {"question": "q" * 600, "answer": "a"}, {"id": 4}]
    data = write_rows(tmp_path / "rows.jsonl", rows)
    assert main(["data", "--model", llama, "--dataset", data]) == 2
    shown = capsys.readouterr().out
    for text in "line 3: skipped: nothing", "line 4: dropped: it has 623", "line 5: skipped":
        assert f"{data}, {text}" in shown
    assert re.search(r"37 - +37 +2 #+", shown)
    assert "prefix sharing saves 21% of the tokens" in shown  # 15 of 2 x 35
    assert main(["data", "--model", llama, "--dataset", data, "--skip_bad_rows"]) == 0


def test_a_bad_row_stops_training_before_the_model_loads(llama, tmp_path, monkeypatch, capsys):
    data = write_rows(tmp_path / "rows.jsonl", [*sums(2), {"question": "?"}])
    command = ["train", "--model", llama, "--dataset", data, "--output_dir", str(tmp_path / "run")]
    with monkeypatch.context() as patch:
        patch.delattr("strop.model.loading._Loading")
        assert main(command) == 2
    assert f"{data}, line 3: nothing to train on" in capsys.readouterr().err
    assert main([*command, "--skip_bad_rows"]) == 0
    assert f"Skipped 1 of 3 rows (malformed): {data}, line 3" in capsys.readouterr().err
    assert json.loads((tmp_path / "run/problems.jsonl").read_text())["row"] == 2


def test_data_stays_text_in_the_terminal(llama, tmp_path, capsys):
    data = write_rows(tmp_path / "rows.jsonl", [{"question": "[/red]", "answer": "\x1b[2J"}])
    assert main(["data", "--model", llama, "--dataset", data]) == 0
    shown = capsys.readouterr().out
    assert "[/red]" in shown
    assert "⟦\\x1b[2J<|end|>⟧" in shown


def test_data_on_an_output_that_is_not_utf8(llama, tmp_path, monkeypatch):
    data = write_rows(tmp_path / "rows.jsonl", [{"question": "Who?", "answer": "Zoë"}])
    output = io.TextIOWrapper(io.BytesIO(), encoding="ascii", write_through=True)
    monkeypatch.setattr(sys, "stdout", output)
    assert main(["data", "--model", llama, "--dataset", data]) == 0
    assert b"Zo\\xeb" in output.buffer.getvalue()


def test_the_demos_files_are_what_its_generator_writes(tmp_path):
    runpy.run_path(ROOT / "examples/sums/make_data.py")["main"](tmp_path)
    options = parsed(ROOT / "examples/sums/grpo.yaml")
    for path in map(Path, options.dataset + options.val_dataset):
        assert (ROOT / path).read_text() == (tmp_path / path.name).read_text()
