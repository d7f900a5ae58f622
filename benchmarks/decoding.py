"""What speculation and int8 weights gain over Strop's plain decoding, and what int8 costs."""

import argparse
import time
from pathlib import Path

import numpy as np

import strop
from strop.data.sample import make_sample
from strop.engine import Engine
from workloads import Messages, Workload, conversations

BUDGET = 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="JSON Lines of `question` and `answer`")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--draft", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    arguments = parser.parse_args()
    chats = conversations(Workload("generate", (), rows=50), arguments.data)
    solve = [chat[:-1] for chat in chats]
    edit = [
        [{"role": "user", "content": f"Fix any typos in this text:\n\n{chat[1]['content']}"}]
        for chat in chats
    ]
    ways = {
        "plain": {},
        "ngram": {"speculative_model": "ngram"},
        "draft": {"speculative_model": arguments.draft},
        "int8": {"int8_weights": True},
        "int8, ngram": {"int8_weights": True, "speculative_model": "ngram"},
    }
    print("| Tokens/s | Solve, one at a time | Edit, one at a time | Solve, 32 at once |")
    print("|---|--:|--:|--:|")
    for name, options in ways.items():
        engine = strop.load(arguments.model, device="cpu", **options)
        engine.generate(["Warm up."], max_new_tokens=8)
        batches = [[one] for one in solve[:4]], [[one] for one in edit[:4]], [solve[:32]]
        print(f"| {name} | {' | '.join(f'{speed(engine, b):.1f}' for b in batches)} |", flush=True)
    print("\n| Model | Perplexity | In int8 | Mean log-prob gap | Token accuracy | In int8 |")
    print("|---|--:|--:|--:|--:|--:|")
    for model in (arguments.draft, arguments.model):
        print(f"| {model} | {int8_cost(model, chats)} |", flush=True)


def speed(engine: Engine, batches: list[list[Messages]]) -> float:
    engine.update_weights()  # empties the prefix cache
    start = time.perf_counter()
    results = [engine.generate(batch, temperature=0, max_new_tokens=96) for batch in batches]
    seconds = time.perf_counter() - start
    return sum(len(group[0].token_ids) for groups in results for group in groups) / seconds


def int8_cost(name: str, chats: list[Messages]) -> str:
    """On the reference answers."""
    model, samples = strop.load(name, device="cpu").model, []
    for chat in chats:
        prompt = model.renderer.prompt_ids(chat[:-1])
        ids = prompt + model.renderer.tokenizer.encode(
            chat[-1]["content"], add_special_tokens=False
        )
        samples.append(make_sample(0, ids, [(len(prompt), len(ids))]))
    (exact, right), (rounded, still_right) = (
        map(np.concatenate, one.read(samples, BUDGET, "logprobs", "is_likeliest"))
        for one in (model, model.in_int8())
    )
    return (
        f"{np.exp(-exact.mean()):.3f} | {np.exp(-rounded.mean()):.3f} | "
        f"{np.abs(exact - rounded).mean():.3f} | {right.mean():.1%} | {still_right.mean():.1%}"
    )


if __name__ == "__main__":
    main()
