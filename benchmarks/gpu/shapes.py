"""Models with random weights in real shapes, and rows for them. None of it needs a network."""

from pathlib import Path
from random import Random
from string import ascii_letters

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

SIZES = "hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads"
# The family, `SIZES`, the size of a head, the vocabulary, and whether the embeddings are tied.
SHAPES = {
    "Qwen2.5-0.5B": ("qwen2", (896, 4864, 24, 14, 2), 64, 151936, True),
    "Qwen3-1.7B": ("qwen3", (2048, 6144, 28, 16, 8), 128, 151936, True),
    "Llama-3-8B": ("llama", (4096, 14336, 32, 32, 8), 128, 128256, False),
    "tiny": ("qwen2", (64, 96, 2, 4, 2), 16, 512, True),
}
EOS = 0
# The 64 quantiles of a log-normal distribution (median 200, sigma 0.8), cut at 1,024 and shuffled.
LENGTHS = [
    185, 179, 158, 210, 223, 720, 152, 262, 96, 174, 819, 56, 67, 77, 281, 312,
    101, 650, 29, 487, 41, 301, 271, 110, 114, 124, 336, 138, 1024, 91, 981, 461,
    230, 397, 143, 62, 291, 416, 87, 246, 216, 597, 254, 72, 324, 128, 82, 554,
    105, 238, 147, 191, 133, 437, 380, 163, 197, 203, 119, 49, 168, 518, 350, 364,
]  # fmt: skip


def write_model(shape: str, folder: Path, device: str) -> None:
    family, sizes, head_size, vocabulary, is_tied = SHAPES[shape]
    config = AutoConfig.for_model(
        family,
        **dict(zip(SIZES.split(), sizes, strict=True)),
        head_dim=head_size,
        vocab_size=vocabulary,
        tie_word_embeddings=is_tied,
        max_position_embeddings=8192,
        bos_token_id=None,
        eos_token_id=EOS,
        pad_token_id=None,  # its row would be zero, and Strop would train it
    )
    torch.manual_seed(0)
    with torch.device(device):
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    tokens = ["</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokens += [f"t{index}" for index in range(len(tokens), vocabulary)]
    # Without merges, a letter is one token.
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        eos_token="</s>",
        pad_token="</s>",
        chat_template="{% for m in messages %}{{ m.content }}"
        "{% if m.role == 'assistant' %}</s>{% endif %}{% endfor %}",
    ).save_pretrained(folder)


def conversations(prompt_length: int, answer_lengths: list[int]) -> list[list[dict[str, str]]]:
    """An answer's length includes the token that ends it."""
    random = Random(0)

    def turn(role: str, length: int) -> dict[str, str]:
        return {"role": role, "content": "".join(random.choices(ascii_letters, k=length))}

    return [[turn("user", prompt_length), turn("assistant", n - 1)] for n in answer_lengths]
