"""Several ranks give one rank's weights."""

from unittest.mock import patch

import pytest

import rank_jobs
import strop
from rank_jobs import assert_same_run, train_all, weights_of
from strop.errors import Stopped
from strop.runs.checkpoints import saved_steps
from support import FAMILIES, ROTARY, sums

PAIRS = [
    {"prompt": f"Q{i}", "chosen": f"good {i}" * i, "rejected": f"bad {i}"} for i in range(1, 8)
]
FULL = {"tuner_type": "full"}
DPO = {"stage": "dpo", "dataset": PAIRS}
RL = {"stage": "grpo", "reward_funcs": rank_jobs.checksum, "max_completion_length": 6}
RL |= {"num_generations": 3}
# Of five rows in batches of four, every second batch leaves a rank with nothing.
COMMON = {"dataset": sums(7), "val_size": 2, "batch_size": 4, "max_steps": 4, "eval_steps": 4}
# Adam would blow a gradient that is only rounding up to a whole step.
COMMON |= {
    "dtype": "float32",
    "micro_batch_tokens": 60,
    "learning_rate": 3e-3,
    "adam_epsilon": 1e-4,
}
CORE = {
    "sft": {},
    "sft-full": FULL,
    "dpo": DPO,
    "dpo-full": DPO | FULL,
    "grpo": RL | {"reward_funcs": rank_jobs.only_one_row},
    "grpo-full": RL | FULL | {"beta": 0.1, "num_iterations": 2, "top_k": 40},
}
OTHERS = {
    "pt": {"stage": "pt", "dataset": [{"text": "word " * i} for i in range(1, 8)], "packing": True},
    "kto": {"stage": "kto", "dataset": PAIRS} | FULL,
    "rm": {"stage": "rm", "dataset": PAIRS, "model": "qwen2"} | FULL,
    "ppo": RL | {"stage": "ppo", "target_kl": 1},
    "ppo-full": RL | FULL | {"stage": "ppo", "sleep_level": 2},
    "resampled": RL | {"dynamic_sample": True, "reward_funcs": rank_jobs.only_one_row},
    "offloaded": RL | FULL | {"beta": 0.1, "offload_model": True, "offload_optimizer": True},
    "episodes": RL
    | {
        "environment": rank_jobs.Echo,
        "reward_funcs": [],
        "max_turns": 2,
        "stop": list("aeiou0123456789"),
    },
    "freeze": {"tuner_type": "freeze", "freeze_trainable_layers": 1},
    "prefix": {"tuner_type": "prefix"},
    "dora": {"use_dora": True, "additional_target": "lm_head", "model": "qwen2"},
    "tokens": {"add_tokens": ["What"]},
    "tokens-full": {"add_tokens": ["What"]} | FULL,
    "recomputed": FULL | {"gradient_checkpointing": True, "model": "qwen3"},
    "attention": FULL | {"model": "gpt2", "gradient_checkpointing": True},
    "padded": FULL | {"model": "lfm2"},
    "fallen back": {"model": "bloom"},
    "experts": FULL | {"model": "mixtral"},
    "adapted experts": RL | {"model": "mixtral"},
    "best": FULL | {"load_best_model_at_end": True, "eval_steps": 1, "eval_metrics": "length"},
}
OTHERS["best"] |= {"max_completion_length": 4}
MODES = {"ddp": {"fsdp": False}, "fsdp": {"fsdp": True}}


@pytest.fixture(scope="module")
def options(tiny, tmp_path_factory):
    experts = ROTARY | {"num_local_experts": 4, "num_experts_per_tok": 2}
    with patch.dict(FAMILIES, mixtral=("attention", experts)):
        tiny("mixtral")

    def of(settings):
        folder = str(tmp_path_factory.mktemp("run"))
        model = tiny(settings.get("model", "llama"))
        return COMMON | {"output_dir": folder} | settings | {"model": model}

    return of


def compare(cases, options, count):
    runs = {(n, m): options(case | MODES[m]) for n, case in cases.items() for m in MODES}
    found = train_all(runs, count)
    for name, case in cases.items():
        expected = strop.train(**options(case))
        assert any(step["grad_norm"] for step in expected.metrics)
        for mode in MODES:
            print(name, mode)
            assert_same_run(found[name, mode], expected)
            assert found[name, mode].status["path"] == expected.status["path"]
            assert found[name, mode].config["fsdp"] == (mode == "fsdp")
    return found


def test_sft_dpo_and_grpo(options):
    found = compare(CORE, options, 2)
    assert 0 in [step["grad_norm"] for step in found["grpo", "fsdp"].metrics]  # no rank had work


@pytest.mark.slow
def test_other_stages_and_methods_on_three_ranks(options):
    compare(OTHERS, options, 3)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_half_precision_keeps_fp32_masters(options, dtype):
    case = FULL | {"dtype": dtype, "learning_rate": 1e-6}
    start = weights_of(strop.train(**options(case | {"learning_rate": 0})))
    expected = weights_of(strop.train(**options(case)))
    for run in train_all({m: options(case | MODES[m]) for m in MODES}, 2).values():
        for name, found in weights_of(run).items():
            update = expected[name] - start[name]
            assert (found - expected[name]).norm() < 0.1 * update.norm()


@pytest.mark.slow
def test_a_checkpoint_resumes_on_any_number_of_ranks(options):
    case = RL | FULL | {"beta": 0.1, "steps_per_generation": 2, "max_steps": 5, "batch_size": 2}
    stops, fails = ({"reward_funcs": f} for f in (rank_jobs.asking_to_stop, rank_jobs.failing))
    runs = {(m, end): options(case | stops | MODES[m]) for m in MODES for end in (*MODES, "alone")}
    runs |= {(m, "failed"): options(case | fails | MODES[m]) for m in MODES}
    for (_, end), error in train_all(runs, 2).items():
        assert "KeyError: 'odd row'" in str(error) if end == "failed" else type(error) is Stopped
    mended = {"resume": True, "reward_funcs": RL["reward_funcs"]}
    again = {key: run | mended | MODES.get(key[1], {}) for key, run in runs.items()}
    resumed = {key: strop.train(**again.pop(key)) for key in runs if key[1] == "alone"}
    expected = strop.train(**options(case))
    for (mode, end), run in (resumed | train_all(again, 3)).items():
        print(mode, end)
        assert saved_steps(run.path) == [2 if end == "failed" else 3]
        assert_same_run(run, expected)
