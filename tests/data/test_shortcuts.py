"""The fast ways to render and tokenize give what Transformers gives."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import AddedToken, Regex, normalizers, pre_tokenizers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from strop import StropError
from strop.data import pieces
from strop.data.pieces import PieceTokenizer
from strop.data.words import splits_at_words
from support import SMOLLM, TEMPLATE, shown, sums

LLAMA_3 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
BLOOM = r" ?[^(\s|[.,!?])]+"  # it leaves ", ," in one piece
# name: (its changes to SmolLM2's tokenizer, whether words can be looked up)
KINDS = {
    "as it is": ({}, True),
    "Llama 3's pattern": ({"pattern": LLAMA_3}, True),
    "composing accents": ({"pattern": LLAMA_3, "normalizer": normalizers.NFC()}, True),
    "tokens of spaces": ({"token": AddedToken("   ")}, True),
    "a token that eats spaces before it": ({"token": AddedToken("<x>", lstrip=True)}, True),
    "a token that eats spaces after it": ({"token": AddedToken("<x>", rstrip=True)}, False),
    "a token of two words": ({"token": AddedToken("the cat")}, False),
    "a token around a marker": ({"token": AddedToken("a<|im_end|>", normalized=False)}, True),
    "Bloom's pattern": ({"pattern": BLOOM}, False),
    "a prefix": ({"normalizer": normalizers.Prepend("_")}, False),
}
PARTS = [" ", " ", "  ", "\n", "\r\n", "\t", "\u00a0", "a", "the", "cat", "'s", "12", ".", ","]
PARTS += [
    "\u0301",
    "\u4e2d",
    "\U0001f600",
    "<|im_end|>",
    "<|im_start|>",
    "<x>",
    "<",
    "\x1c",
    "_",
    "/",
    "T",
]
TEXTS = st.lists(st.sampled_from(PARTS) | st.text(max_size=2), max_size=25).map("".join)


def changed_tokenizer(pattern=None, normalizer=None, token=None):
    backend = AutoTokenizer.from_pretrained(SMOLLM).backend_tokenizer
    if pattern:
        to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        split = pre_tokenizers.Split(Regex(pattern), "isolated")
        backend.pre_tokenizer = pre_tokenizers.Sequence([split, to_bytes])
    backend.normalizer = normalizer
    backend.add_tokens([token] if token else [])
    backend.enable_truncation(5)  # some published files have this
    return PreTrainedTokenizerFast(tokenizer_object=backend)


@pytest.mark.parametrize("kind", KINDS)
def test_pieces_and_words(kind, monkeypatch):
    changes, has_words = KINDS[kind]
    monkeypatch.setattr(pieces, "CHARACTERS_BEFORE_WORDS", 1)
    tokenizer, oracle = changed_tokenizer(**changes), changed_tokenizer(**changes)
    fast = PieceTokenizer(tokenizer, [1, 2], "<|im_start|>a b<|im_end|>\n")
    assert splits_at_words(tokenizer.backend_tokenizer) == has_words

    @settings(max_examples=300)
    @given(TEXTS)
    def check(text):
        assert fast.encode([text])[0].tolist() == oracle.encode(text, add_special_tokens=False)

    check()


@pytest.mark.parametrize("escape", ["messages.__class__.__name__", "messages[0].clear()"])
def test_templates_stay_in_their_sandbox(llama, tmp_path, escape):
    (tmp_path / "t.jinja").write_text(f"{{{{ {escape} }}}}{TEMPLATE}")
    with pytest.raises(StropError, match="unsafe"):
        shown(llama, sums(1), chat_template=tmp_path / "t.jinja")
