"""Tiny random models, and plain Transformers as the oracle."""

import json
import re
from itertools import groupby

import numpy as np
import torch
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from devices import DEVICE
from strop.data.preparation import Preparation
from strop.data.renderer import Renderer
from strop.data.sample import Sample
from strop.model import load_model
from strop.options import DataOptions, TrainOptions
from strop.runs.source import locate

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
BOS, EOS, START, END = range(4)
VOCABULARY = 260
TEMPLATE = (
    "<s>{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant{{ '\\n' }}{% endif %}"
)
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "initializer_range": 0.1,  # sharp enough attention that a wrong mask shows
    "bos_token_id": BOS,
    "eos_token_id": EOS,
    "pad_token_id": EOS,
}
ROTARY = {"intermediate_size": 96, "num_key_value_heads": 2, "max_position_embeddings": 512}
MIXED = {"sliding_window": 9, "layer_types": ["sliding_attention", "full_attention"]}
LONGROPE = {
    "rope_type": "longrope",
    "rope_theta": 1e4,
    "short_factor": [1.0] * 8,
    "long_factor": [4.0] * 8,
    "original_max_position_embeddings": 30,
}
# family: (the path that it should take, its settings)
FAMILIES = {
    "llama": ("fused", ROTARY | {"tie_word_embeddings": True}),
    "mistral": ("fused", ROTARY | {"sliding_window": 9}),
    "qwen2": ("fused", ROTARY | MIXED | {"use_sliding_window": True}),
    "qwen3": ("fused", ROTARY | {"head_dim": 24}),
    "gemma2": (
        "attention",
        ROTARY
        | MIXED
        | {"head_dim": 16, "attn_logit_softcapping": 0.2, "final_logit_softcapping": 2.0},
    ),
    "gpt2": ("attention", {"n_positions": 512}),
    "granite": ("attention", ROTARY | {"residual_multiplier": 0.5, "logits_scaling": 2.0}),
    "lfm2": ("padded", ROTARY | {"layer_types": ["conv", "full_attention"]}),
    "bloom": ("padded", {}),
    "phi3": (
        "padded",
        ROTARY | {"rope_parameters": LONGROPE, "original_max_position_embeddings": 30},
    ),
}


def byte_tokenizer(template=TEMPLATE):
    names = ["<s>", "</s>", "<|start|>", "<|end|>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({name: i for i, name in enumerate(names)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.post_processor = processors.TemplateProcessing(
        "<s> $A", special_tokens=[("<s>", BOS)]
    )
    tokenizer.add_special_tokens(names[:4])
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        bos_token="<s>",
        eos_token="</s>",
        pad_token="</s>",
        chat_template=template,
    )


def write_tiny_model(folder, family, template=TEMPLATE, eos=(EOS, END), **settings):
    """By default it is a chat model: its generation config knows the end-of-turn token."""
    with torch.random.fork_rng(), torch.no_grad():
        torch.manual_seed(0)
        config = AutoConfig.for_model(family, **SIZES | FAMILIES[family][1] | settings)
        network = AutoModelForCausalLM.from_config(config)
        for parameter in network.parameters():
            if parameter.dim() == 1:  # norms start at 1 and biases at 0, which would hide mistakes
                parameter += 0.1 * torch.randn_like(parameter)
    network.generation_config.eos_token_id = list(eos)
    network.save_pretrained(folder)
    byte_tokenizer(template).save_pretrained(folder)
    return str(folder)


def prepare(model, rows, **settings):
    """The prepared data, its renderer, and its problems."""
    options = DataOptions(model=str(model), dataset=rows, **settings)
    preparation, renderer = Preparation(options), Renderer(locate(options), options)
    return preparation.run(renderer), renderer, list(preparation.problems)


def samples_of(model, rows, **settings):
    return [s for example in prepare(model, rows, **settings)[0].train for s in example.samples]


def marked(sample, renderer):
    """A sample as text, with its loss tokens in brackets."""
    runs = groupby(zip(sample.token_ids.tolist(), sample.weights, strict=True), lambda t: t[1])
    texts = ((weight, renderer.decode([t for t, _ in run], special=True)) for weight, run in runs)
    return "".join(f"[{text}]" if weight else text for weight, text in texts)


def shown(model, rows, **settings):
    data, renderer, _ = prepare(model, rows, **settings)
    return [marked(sample, renderer) for example in data.train for sample in example.samples]


def brief(model, rows, **settings):
    """`shown`, with the tiny models' template cut down to `role: text;`."""
    texts = (re.sub(r"<\|start\|>(\w+)\n", r"\1:", t) for t in shown(model, rows, **settings))
    return [re.sub(r"<\|end\|>(\]?)\n?", r";\1", text).removeprefix("<s>") for text in texts]


def train_options(model, **options):
    defaults = {"dataset": [{}], "dtype": "float32", "device": DEVICE.type}
    return TrainOptions(model=model, **defaults | options)


def trainable_model(name, **options):
    """A new adapter gets a random B, since one of zeros would hide mistakes."""
    parsed = train_options(name, **options)
    model = load_model(locate(parsed), Renderer(locate(parsed), parsed), parsed)
    generator = torch.Generator().manual_seed(0)
    for parameter_name, master in model.weights.masters.items():
        if "lora_B" in parameter_name:
            master.data.copy_(torch.empty(master.shape).normal_(std=0.02, generator=generator))
    model.weights.publish()
    return model


def plain_twin(model):
    """The same weights in an untouched Transformers (and PEFT) model, in fp32."""
    from peft import get_peft_model

    name = model.network.config.name_or_path
    network = AutoModelForCausalLM.from_pretrained(
        name, dtype=torch.float32, attn_implementation="eager"
    )
    network.resize_token_embeddings(model.network.config.vocab_size, mean_resizing=False)
    if model.adapter:
        get_peft_model(network, model.adapter.active_peft_config)
    network.load_state_dict(model.network.state_dict())
    return network.eval()


def plain_logprobs(network, sample):
    ids, indices = torch.from_numpy(sample.token_ids).long(), sample.loss_indices
    logits = network(ids[None, : indices[-1]], use_cache=False).logits[0]
    return logits[indices - 1].log_softmax(-1).gather(1, ids[indices, None])[:, 0]


def take_gradients(named):
    found = {name: tensor.grad.cpu() for name, tensor in named.items() if tensor.grad is not None}
    for tensor in named.values():
        tensor.grad = None
    return found


@st.composite
def sample_trees(draw, most=7):
    """Samples that branch off one another anywhere, with loss on any of their tokens."""
    random = np.random.default_rng(draw(st.integers(0, 1000)))
    samples, ids = [], np.empty(0, np.int32)
    for row in range(draw(st.integers(1, most))):
        if samples:
            parent = draw(st.sampled_from(samples)).token_ids
            ids = parent[: len(parent) - draw(st.integers(0, len(parent)))]
        own = draw(st.integers(max(0, 2 - len(ids)), 40)) + (
            0 if samples else draw(st.integers(0, 40))
        )
        ids = np.concatenate([ids, random.integers(VOCABULARY, size=own)]).astype(np.int32)
        weights = (random.choice([0, 0.5, 1, 1], size=len(ids))).astype(np.float32)
        first = len(ids) - draw(st.integers(1, len(ids) - 1))
        weights[:first], weights[first] = 0, 1
        samples.append(Sample(row, ids, weights))
    return samples


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    return str(path)


def chat(*contents):
    roles = "user", "assistant"
    return [{"role": roles[i % 2], "content": content} for i, content in enumerate(contents)]


def sums(count):
    return [
        {"question": f"What is {i} + {i * 7 % 10}?", "answer": str(i + i * 7 % 10)}
        for i in range(count)
    ]


def add_call(**arguments):
    return {"type": "function", "function": {"name": "add", "arguments": arguments}}


NUMBER = {"type": "integer", "description": "A number"}
ADD = {
    "name": "add",
    "description": "Adds numbers",
    "parameters": {"type": "object", "properties": {"a": NUMBER, "b": NUMBER}, "required": ["a"]},
}
TOOL_USE = {
    "tools": [{"type": "function", "function": ADD}],
    "messages": [
        {"role": "user", "content": "Sum?"},
        {"role": "assistant", "content": "", "tool_calls": [add_call(a=31, b=72)]},
        {"role": "tool", "content": "103"},
        {"role": "assistant", "content": "It is 103."},
    ],
}
