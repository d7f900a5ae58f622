"""Times embedding and reranking beside sentence-transformers, which must be installed."""

import argparse
import time
from collections.abc import Callable
from pathlib import Path

import strop  # isort: skip  (before torch, as in the command)
from sentence_transformers import CrossEncoder, SentenceTransformer

from workloads import Workload, conversations

EMBEDDER, RERANKER = "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"
PEER_BATCH_SIZES = 8, 32


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="JSON Lines of `question` and `answer`")
    chats = conversations(Workload("generate", (), rows=500), parser.parse_args().data)
    texts = [chat[1]["content"] for chat in chats]
    pairs = [(texts[0], text) for text in texts]
    embedder, reranker = (strop.load_task(name, device="cpu") for name in (EMBEDDER, RERANKER))
    encoder, cross = (
        SentenceTransformer(EMBEDDER, device="cpu"),
        CrossEncoder(RERANKER, device="cpu"),
    )
    contests = {
        "embedding": (
            lambda: embedder.embed(texts),
            lambda size: encoder.encode(texts, batch_size=size),
        ),
        "reranking": (
            lambda: reranker.rerank(texts[0], texts),
            lambda size: cross.predict(pairs, batch_size=size),
        ),
    }
    print(
        "| Work | Strop, texts/s | sentence-transformers | Strop's speed ratio |\n|---|--:|--:|--:|"
    )
    for name, (own, peer) in contests.items():
        ours, theirs = seconds(own), min(seconds(peer, size) for size in PEER_BATCH_SIZES)
        speeds = f"{len(texts) / ours:.0f} | {len(texts) / theirs:.0f}"
        print(f"| {name} | {speeds} | {theirs / ours:.2f}x |")


def seconds(work: Callable[..., object], *arguments: int) -> float:
    work(*arguments)  # warms up
    start = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - start


if __name__ == "__main__":
    main()
