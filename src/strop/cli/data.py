"""`strop data`: what would be trained on."""

import json
from itertools import groupby

from rich.console import Console
from rich.text import Text

from strop.console import printable
from strop.data.conversation import read_conversations
from strop.data.dataset import encode
from strop.options import DataOptions
from strop.runs.source import locate

SHOWN_ROWS = 3


def show_data(options: DataOptions, as_json: bool) -> None:
    conversations = read_conversations(options.dataset, options.stage)
    from strop.data.renderer import Renderer

    renderer = Renderer(locate(options.model, options.trust_remote_code), options)
    examples = encode(conversations, renderer, options).examples
    samples = [sample for example in examples for sample in example.samples]
    if as_json:
        for sample in samples:
            ids, labels = sample.token_ids.tolist(), sample.labels.tolist()
            print(json.dumps({"row": sample.row, "input_ids": ids, "labels": labels}))
        return

    console = Console(highlight=False, soft_wrap=True)
    for example in examples[:SHOWN_ROWS]:
        for sample in example.samples:
            console.print(Text(printable(example.conversation.place), "bold"))
            shown = Text()
            tokens = zip(sample.token_ids.tolist(), sample.weights != 0, strict=True)
            for trained, run in groupby(tokens, key=lambda token: token[1]):
                text = printable(renderer.decode([token for token, _ in run], special=True))
                shown.append(f"⟦{text}⟧" if trained else text, "green" if trained else "dim")
            console.print(shown, end="\n\n")
    total = sum(len(sample.token_ids) for sample in samples)
    with_loss = sum(len(sample.loss_indices) for sample in samples)
    loss = f"{with_loss:,} have loss (shown in ⟦ ⟧)" if with_loss else "all are prompt"
    longest = max(example.length for example in examples)
    print(
        f"{len(examples):,} rows, the longest of {longest:,} tokens. Of {total:,} tokens, {loss}."
    )
