from pathlib import Path

import pytest

from options.commands import GRPO, LLAMA_FACTORY, NATIVE, SWIFT, parsed, picked
from strop import StropError
from strop.options import TrainOptions, parse_options
from strop.options.foreign import table
from strop.options.foreign.names import has_no_effect, is_known


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_a_llama_factory_config_gets_its_meaning_and_defaults(capsys):
    assert parsed(config=LLAMA_FACTORY).model_dump(exclude_defaults=True) == {
        "model": "owner/base",
        "dataset": ["greetings", "sums"],
        "dataset_dir": "data",
        "max_length": 512,
        "truncation_strategy": "balanced",
        "batch_size": 6,
        "dtype": "bfloat16",
        "lora_rank": 8,
        "learning_rate": 5e-5,
        "num_train_epochs": 3,
    }
    defaults, without_effect = capsys.readouterr().err.splitlines()
    assert "LLaMA-Factory" in defaults
    assert "learning_rate 5e-05" in defaults
    assert without_effect.endswith("template (the model's own is used), logging_steps.")


def test_swift_flags_get_its_defaults(capsys):
    options = parsed(SWIFT + "--torch_dtype bfloat16 --split_dataset_ratio 0.1 --dataset b#5")
    assert options.model_dump(exclude_defaults=True) == {
        "model": "m",
        "dataset": ["a.jsonl", "b#5"],
        "val_size": 0.1,
        "dtype": "bfloat16",
        "lora_rank": 8,
        "lora_alpha": 32,
        "lora_dropout": 0.05,
        "learning_rate": 1e-4,
        "lr_scheduler_type": "cosine",
        "weight_decay": 0.1,
        "adam_beta2": 0.95,
        "num_train_epochs": 3,
    }
    (notice,) = capsys.readouterr().err.splitlines()
    assert "ms-swift" in notice
    assert "lora_dropout 0.05" in notice


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--model other --max_steps 2", {"model": "other", "max_steps": 2}),
        ("--max_length 64", {"max_length": 64, "truncation_strategy": "balanced"}),
        ("--truncation_strategy drop", {"truncation_strategy": "drop"}),
        ("--batch_size 5", {"batch_size": 5}),
        ("--per_device_train_batch_size 4", {"batch_size": 12}),
        ("--gradient-accumulation-steps=1", {"batch_size": 2}),
        ("--compute_type fp32", {"dtype": "float32"}),
        ("--bf16 false", {"dtype": "float32"}),
        ("--fp16 false", {"dtype": "bfloat16"}),
        ("--dtype auto", {"dtype": "auto"}),
        ("--train_type full", {"tuner_type": "full", "learning_rate": 5e-5}),
        ("--stage pt", {"packing": True}),
        ("--stage pt --packing false", {"packing": False}),
        ("--packing false --neat_packing", {"packing": True}),
        ("--dataset data/rows.jsonl", {"dataset_dir": None}),
        ("--eval_dataset x,y", {"val_dataset": ["x", "y"]}),
        ("--add_tokens a,b", {"add_tokens": ["a", "b"]}),
        ("--adapter_name_or_path saves/a", {"adapter": "saves/a"}),
        ("--disable_shuffling", {"shuffle": False}),
        ("--max_steps -1 --max_samples None", {"max_steps": None, "max_samples": None}),
        ("--warmup_steps 0.1", {"warmup_steps": 0, "warmup_ratio": 0.1}),
        ("lr=1e-3 cutoff_len=99", {"learning_rate": 1e-3, "max_length": 99}),
        ("--mix_strategy interleave_over", {"dataset_weights": [1, 1]}),
        (
            "--mix_strategy interleave_under --interleave_probs 0.9,0.1",
            {"dataset_weights": [0.9, 0.1], "stopping_strategy": "first_exhausted"},
        ),
        (
            """--template qwen3_nothink --enable_thinking --chat_template_kwargs '{"a": 1}'""",
            {"chat_template_kwargs": {"a": 1, "enable_thinking": False}},
        ),
    ],
)
def test_flags_on_a_llama_factory_config(flags, expected):
    assert picked(parsed(flags, LLAMA_FACTORY), expected) == expected


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (SWIFT + "--per_device_train_batch_size 5", {"batch_size": 20}),
        (SWIFT + "--gradient_accumulation_steps 4", {"batch_size": 4}),
        (SWIFT + "--truncation_strategy delete", {"truncation_strategy": "drop"}),
        (SWIFT + "--loss_scale last_round", {"mask_history": True}),
        (SWIFT + "--adapters out --target_modules all-linear", {"adapter": "out"}),
        (SWIFT + "--torch_dtype auto --bf16 true", {"dtype": "bfloat16"}),
        (NATIVE + "--train_type full", {"learning_rate": 1e-5}),
        (NATIVE + "--tuner_type lora --target_modules all-linear", {"lora_alpha": 32}),
        (GRPO, {"beta": 0.04, "temperature": 0.9, "truncation_strategy": "left"}),
        (GRPO + "--per_device_train_batch_size 16", {"batch_size": 2}),
        (GRPO + "--gradient_accumulation_steps 12 --num_generations 4", {"batch_size": 3}),
        (GRPO + "--dataset_shuffle false", {"shuffle": False}),
    ],
)
def test_swift_flags(flags, expected):
    assert picked(parsed(flags), expected) == expected


@pytest.mark.parametrize(
    ("flags", "config", "expected"),
    [
        (NATIVE + "--per_device_train_batch_size 4", None, {"batch_size": 4}),
        (NATIVE + "--tuner_type lora --torch_dtype float32", None, {"dtype": "float32"}),
        ("--model_name_or_path m --dataset a.jsonl --stage sft", None, {}),
        ("--train_type lora", "model: m\ndataset: a.jsonl", {}),
        (
            "--cutoff_len 9",
            "model: m\ndataset: a.jsonl\ntruncation_strategy: drop",
            {"max_length": 9, "truncation_strategy": "balanced"},
        ),
    ],
)
def test_a_borrowed_name_brings_no_defaults(flags, config, expected, capsys):
    changed = parsed(flags, config).model_dump(exclude_defaults=True)
    assert changed == {"model": "m", "dataset": ["a.jsonl"], **expected}
    assert not capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--model a --model_name_or_path b", "model and model_name_or_path contradict"),
        ("--bf16 --fp16", "bf16 and fp16 contradict"),
        ("--batch_size 4 --per_device_train_batch_size 2", "batch_size and per_device_train"),
        ("--batch_size 4 --gradient_accumulation_steps 3", "batch_size and per_device_train"),
        (
            """--enable_thinking --chat_template_kwargs '{"enable_thinking": false}'""",
            "chat_template_kwargs and enable_thinking contradict",
        ),
        ("--cutoff_len long", "cutoff_len should be a valid integer"),
        ("--finetuning_type oft", "finetuning_type should be 'lora'"),
        ("--gradient_accumulation_steps 0", "gradient_accumulation_steps should be a whole"),
        ("--per_device_train_batch_size", "per_device_train_batch_size should be a whole"),
        ("--bf16 maybe", "bf16 should be true or false"),
        ("--eval_dataset x --val_size 0.1", "eval_dataset sets val_dataset"),
        ("--adapter_name_or_path a,b", "adapter_name_or_path names 2 adapters"),
        ("--use_galore", "does not support use_galore"),
        ("--use_pissa true", "does not support use_pissa"),
        ("--optim sgd", "Set it to adamw_torch"),
        ("--do_train false", "does not support do_train"),
        ("--mix_strategy interleave_once", "does not support mix_strategy"),
        ("--cutof_len 4", "Did you mean 'cutoff_len'?"),
        ("lerning_rate=null", "Did you mean 'learning_rate'?"),
    ],
)
def test_mistakes_name_the_key_that_was_written(flags, words, capsys):
    with pytest.raises(StropError) as error:
        parsed(flags, LLAMA_FACTORY)
    assert words in str(error.value)
    assert not capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (NATIVE + "--gradient_accumulation_steps 2", "Give both, or only batch_size"),
        (GRPO + "--per_device_train_batch_size 6", "num_generations 8 does not divide"),
        (GRPO + "--external_plugins absent.py", "can't read absent.py"),
    ],
)
def test_incomplete_commands(flags, words):
    with pytest.raises(StropError, match=words):
        parsed(flags)


def test_a_lacking_feature_passes_when_off_in_any_spelling():
    config = LLAMA_FACTORY + "pissa_init: true\nquantization_bit: none\nlora_dropout: 0.0"
    assert parsed("--use_pissa false", config) == parsed(config=LLAMA_FACTORY)


def test_a_key_that_becomes_an_option_is_no_longer_foreign(capsys):
    class Later(TrainOptions):
        pissa_init: bool = False
        logging_steps: int = 5

    values = {"model": "m", "dataset": "a", "use_pissa": True, "logging_steps": 2}
    options = parse_options(Later, values)
    assert (options.pissa_init, options.logging_steps) == (True, 2)
    assert not capsys.readouterr().err


def test_the_table_gives_each_name_one_fate():
    targets = {*table.RENAMED.values(), *(name for name, *_ in table.SWITCHES.values())}
    assert not [name for name in targets if not is_known(name)]
    assert not [name for name in table.LACKING if has_no_effect(name)]
    assert not table.RENAMED.keys() & {*table.LACKING, *table.NO_EFFECT.split()}


def test_plugins_rewards_are_named_by_file():
    Path("one.py").write_text("orms['short'] = Short\nlog = {'accuracy': 1}")
    Path("two.py").write_text('orms["format"] = Mine')
    options = parsed(GRPO + "--reward_funcs short format --external_plugins one.py two.py")
    assert options.reward_funcs == ["accuracy", "one.py:short", "two.py:format"]
    with pytest.raises(StropError, match=r"external_plugins two\.py"):
        parsed(GRPO + "--reward_funcs short --external_plugins one.py two.py")


def test_swift_reads_a_system_prompt_from_a_file():
    Path("prompt.txt").write_text("Be brief.")
    assert parsed(SWIFT + "--system prompt.txt").system == "Be brief."


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--rlhf_type simpo", {"stage": "dpo", "loss_type": "simpo", "sft_weight": 1}),
        ("--stage dpo --pref_loss orpo --pref_ftx 0.5", {"loss_type": "orpo", "sft_weight": 0.5}),
        (
            "--stage ppo --reward_model r --ppo_epochs 2 --kl_coef 0.3",
            {"num_iterations": 2, "beta": 0.3},
        ),
        (
            "--rlhf_type grpo --reward_funcs accuracy --importance_sampling_level sequence",
            {"loss_type": "gspo"},
        ),
        ("--resume_from_checkpoint true --output_dir d", {"resume": True}),
    ],
)
def test_keys_of_the_other_stages(flags, expected):
    options = parsed(f"--model m --dataset d.jsonl {flags}")
    assert {name: getattr(options, name) for name in expected} == expected
