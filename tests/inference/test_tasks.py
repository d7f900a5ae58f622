"""Embedders, classifiers and rerankers, against plain Transformers and against training."""

import json
import shutil

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from peft import LoraConfig, get_peft_model
from transformers import (
    AutoConfig,
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    AutoTokenizer,
    BertTokenizer,
)

import strop
from strop.inference.tasks import load_task, task_of
from strop.options.tasks import TaskOptions
from support import ROTARY, SIZES, byte_tokenizer, chat, write_tiny_model

TEXTS = ["a b c d e f g h", "b", "c d a e f g h", "", "a " * 20, "H g f e d c"]
WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *"abcdefghH"]
ENCODER = {
    "vocab_size": len(WORDS),
    "hidden_size": 32,
    "embedding_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "intermediate_size": 48,
    "max_position_embeddings": 40,
    "initializer_range": 0.2,
    "pad_token_id": 0,
}


def task(model, **options):
    return load_task(TaskOptions(model=str(model), **options))


def write_encoder(folder, loader=AutoModel, family="bert", **settings):
    network = loader.from_config(AutoConfig.for_model(family, **ENCODER | settings)).eval()
    with torch.no_grad():
        for parameter in network.parameters():
            parameter += 0.1 * torch.randn_like(parameter)  # biases start at 0
    network.save_pretrained(folder)
    tokenizer = BertTokenizer({word: i for i, word in enumerate(WORDS)}, do_lower_case=False)
    tokenizer.save_pretrained(folder)
    return network.requires_grad_(False), tokenizer


def one_by_one(network, tokenizer, *columns):
    rows = zip(*columns, strict=True)
    return [network(**tokenizer(*([t] for t in row), return_tensors="pt"))[0][0] for row in rows]


def assert_close(actual, expected, tolerance=1e-5):
    expected = torch.stack(list(expected)).detach().numpy()
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance)


def write_modules(folder, **modules):
    names = ["Transformer", *modules]
    paths = ["", *modules]
    listed = [{"path": p, "type": f"library.models.{n}"} for n, p in zip(names, paths, strict=True)]
    (folder / "modules.json").write_text(json.dumps(listed))
    for name, settings in modules.items():
        (folder / name).mkdir(exist_ok=True)
        (folder / name / "config.json").write_text(json.dumps(settings))


@pytest.mark.parametrize("family", ["bert", "roberta", "convbert"])
def test_a_bare_encoder_gives_its_mean_in_any_batch(tmp_path, family):
    """ConvBERT's convolutions would read padding, and RoBERTa loses a position to it."""
    network, tokenizer = write_encoder(tmp_path, family=family)
    states = one_by_one(network, tokenizer, TEXTS)
    embedder = task(tmp_path)
    assert_close(embedder.embed(TEXTS), [F.normalize(s.mean(0), dim=0) for s in states])
    assert embedder.embed([]).shape == (0, 32)
    longest = 39 if family == "roberta" else 40
    with pytest.raises(strop.StropError, match=rf"Input 1: .* 52 tokens; .* 1 to {longest}\."):
        embedder.embed(["a", "a " * 50])
    cut = embedder.embed("a " * 50, truncate=True)
    np.testing.assert_array_equal(cut, embedder.embed("a " * (longest - 2)))


def test_bad_inputs_and_modules_are_named(tmp_path):
    write_encoder(tmp_path)
    embedder = task(tmp_path)
    for item, cause in ([], "0 tokens"), ([99], "token id"), (7, "expected"), ("\ud800", "Unicode"):
        with pytest.raises(strop.StropError, match=cause):
            embedder.encode(item)
    for cause, modules in {
        "module LSTM": {"Pooling": {"pooling_mode": "cls"}, "LSTM": {}},
        "mode median": {"Pooling": {"pooling_mode": "median"}},
        "Dense/model.safetensors": {"Pooling": {"pooling_mode": "cls"}, "Dense": {"bias": True}},
        "no Pooling": {},
    }.items():
        write_modules(tmp_path, **modules)
        with pytest.raises(strop.StropError, match=cause):
            task(tmp_path)


@pytest.mark.parametrize("task_type", ["seq_cls", "reranker"])
def test_a_head_is_never_random(llama, tmp_path, task_type):
    write_encoder(tmp_path / "bert")
    strop.load(llama).renderer.save(tuned := shutil.copytree(llama, tmp_path / "tuned"))
    for model, cause in (tmp_path / "bert", "classifier"), (llama, "score"), (tuned, "score head"):
        with pytest.raises(strop.StropError, match=cause):
            task(model, task_type=task_type)


@pytest.mark.parametrize(
    ("problem", "activation"),
    [
        (None, lambda logits: logits.softmax(0)),
        ("multi_label_classification", torch.sigmoid),
        ("regression", torch.clone),
    ],
)
def test_an_encoder_classifies(tmp_path, problem, activation):
    settings = {"id2label": dict(enumerate("xyz")), "problem_type": problem}
    network, tokenizer = write_encoder(tmp_path, AutoModelForSequenceClassification, **settings)
    classifier = task(tmp_path)
    assert classifier.labels == ["x", "y", "z"]
    assert_close(classifier.classify(TEXTS), map(activation, one_by_one(network, tokenizer, TEXTS)))


def test_an_adapter_brings_an_encoder_its_head(tmp_path):
    _, tokenizer = write_encoder(tmp_path / "base")
    network = AutoModelForSequenceClassification.from_pretrained(tmp_path / "base", num_labels=3)
    tuned = get_peft_model(network, LoraConfig(task_type="SEQ_CLS", init_lora_weights=False)).eval()
    tuned.save_pretrained(tmp_path / "adapter")
    expected = [logits.softmax(0) for logits in one_by_one(tuned, tokenizer, TEXTS)]
    assert_close(task(tmp_path / "adapter").classify(TEXTS), expected)


@pytest.mark.parametrize("pad", [None, 1])
def test_a_decoder_that_others_trained_classifies(tmp_path, pad):
    config = AutoConfig.for_model("llama", **SIZES | ROTARY | {"pad_token_id": pad}, num_labels=1)
    network = AutoModelForSequenceClassification.from_config(config).eval()
    network.save_pretrained(tmp_path)
    (tokenizer := byte_tokenizer()).save_pretrained(tmp_path)
    chats = [chat("Hi", text or "?") for text in TEXTS]
    ids = [tokenizer.apply_chat_template(messages, return_dict=False) for messages in chats]
    expected = [network(torch.tensor([row])).logits[0] for row in ids]
    assert_close(task(tmp_path).classify(chats), expected, 1e-4)


def test_a_cross_encoder_reranks(tmp_path):
    network, tokenizer = write_encoder(tmp_path, AutoModelForSequenceClassification, num_labels=1)
    logits = torch.cat(one_by_one(network, tokenizer, ["c d"] * len(TEXTS), TEXTS))
    assert task_of(TaskOptions(model=str(tmp_path))) == "reranker"
    assert_close(task(tmp_path).rerank("c d", TEXTS), logits.sigmoid())
    assert_close(task(tmp_path, reranker_use_activation=False).rerank("c d", TEXTS), logits, 1e-4)


@pytest.mark.parametrize("tuner", ["lora", "full"])
@pytest.mark.parametrize("stage", ["rm", "sft"])
def test_scores_are_those_of_training(llama, tmp_path, stage, tuner):
    """The run's last validation loss is worked out again from the task's scores."""
    chats = [[chat(f"Say {i}", answer) for answer in ("yes", "no!")] for i in range(6)]
    if stage == "rm":
        rows = [{"chosen": good, "rejected": bad} for good, bad in chats]
    else:
        rows = [{"text": f"Text {i}", "label": "ab"[i % 2]} for i in range(4)]
        rows += [{"messages": chat("Ask"), "label": "c"}, {"messages": chats[0][0], "label": "c"}]
    run = strop.train(
        model=llama,
        output_dir=tmp_path,
        dataset=rows,
        val_dataset=rows,
        system="Be brief.",
        dtype="float32",
        max_steps=3,
        learning_rate=3e-3,
        stage=stage,
        tuner_type=tuner,
        task_type="seq_cls",
    )
    classifier = task(run.path)
    assert classifier.reader.model.decoder.name == "fused"
    if stage == "rm":
        good, bad = (classifier.classify(side)[:, 0] for side in zip(*chats, strict=True))
        loss = np.logaddexp(0, bad - good).mean()
        reranker = task(run.path, task_type="reranker", reranker_use_activation=False)
        assert reranker.rerank("Say 0", ["yes", "no!"]) == pytest.approx(
            [good[0], bad[0]], abs=1e-4
        )
    else:
        found = classifier.classify([row.get("text") or row["messages"] for row in rows])
        labels = [classifier.labels.index(row["label"]) for row in rows]
        loss = -np.log(found[range(len(rows)), labels]).mean()
    assert loss == pytest.approx(run.validation[-1]["loss"], abs=1e-5)
    assert abs(loss - run.validation[0]["loss"]) > 1e-2


@pytest.mark.parametrize("family", ["llama", "lfm2"])
def test_a_causal_model_embeds_its_last_token(tiny, family):
    assert task_of(TaskOptions(model=tiny(family))) == "causal_lm"
    network = AutoModel.from_pretrained(tiny(family))
    states = one_by_one(network, byte_tokenizer(), TEXTS)
    actual = task(tiny(family), task_type="embedding", max_step_tokens=30).embed(TEXTS)
    assert_close(actual, [F.normalize(s[-1], dim=0) for s in states])


@pytest.mark.parametrize("family", ["qwen3", "llama"])
def test_a_generative_reranker_weighs_yes_against_no(tmp_path, family):
    folder = write_tiny_model(tmp_path / "Qwen3-Reranker-tiny", family, vocab_size=270)
    with pytest.raises(strop.StropError, match="one token"):
        task(folder)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(["yes", "no", "<|im_start|>", "<|im_end|>"])
    tokenizer.save_pretrained(folder)
    system = (
        "Judge whether the Document meets the requirements based on the Query and the Instruct "
        'provided. Note that the answer can only be "yes" or "no".'
    )
    template = {
        "qwen3": "<|im_start|>system\n{}<|im_end|>\n<|im_start|>user\n{}<|im_end|>\n"
        "<|im_start|>assistant\n<think>\n\n</think>\n\n",
        "llama": "<s><|start|>system\n{}<|end|>\n<|start|>user\n{}<|end|>\n<|start|>assistant\n",
    }[family]
    network, expected = AutoModelForCausalLM.from_pretrained(folder), []
    for document in TEXTS:
        text = template.format(system, f"<Instruct>: Find it\n<Query>: c d\n<Document>: {document}")
        ids = tokenizer.encode(text, add_special_tokens=False)
        logits = network(torch.tensor([ids])).logits[0, -1]
        expected.append(logits[tokenizer.convert_tokens_to_ids(["no", "yes"])].softmax(0)[1])
    reranker = task(folder, system="Find it")
    assert_close(reranker.rerank("c d", TEXTS), expected)
    cut = reranker.encode(("c d", "é" * 900), truncate=True).token_ids
    assert 510 <= len(cut) <= 512
    assert tokenizer.decode(cut).endswith("é" + template.rpartition("{}")[2])


@pytest.mark.slow
@pytest.mark.parametrize("includes_prompt", [True, False])
def test_every_module_equals_sentence_transformers(tmp_path, includes_prompt):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules

    write_encoder(tmp_path / "base")
    modes = modules.Pooling.POOLING_MODES
    layers = [
        modules.Transformer(str(tmp_path / "base")),
        modules.Pooling(32, modes, include_prompt=includes_prompt),
        modules.Dense(32 * len(modes), 20),
        modules.Dense(20, 8, bias=False, activation_function=None, use_residual=True),
        modules.Normalize(),
    ]
    prompts = {"prompts": {"ask": "d e "}, "default_prompt_name": "ask"}
    SentenceTransformer(modules=layers, **prompts).save(str(tmp_path), create_model_card=False)
    settings = {"max_seq_length": 14, "do_lower_case": True}
    (tmp_path / "sentence_bert_config.json").write_text(json.dumps(settings))
    expected = SentenceTransformer(str(tmp_path)).encode(TEXTS, convert_to_tensor=True)
    assert_close(task(tmp_path).embed(TEXTS, truncate=True), expected)


SENTENCES = [
    "Berlin has about 3.7 million people.",
    "  How MANY live in Berlin? ",
    "柏林是德国的首都 🙂",
    "",
    "A river runs through the old town, past the mill. " * 60,
    *(f"The café opens at {hour}{' and stays open' * (hour % 4)}." for hour in range(12)),
]


@pytest.mark.slow
def test_embeddings_equal_sentence_transformers():
    from sentence_transformers import SentenceTransformer

    name = "sentence-transformers/all-MiniLM-L6-v2"
    expected = SentenceTransformer(name, device="cpu").encode(SENTENCES, convert_to_tensor=True)
    embedder = task(name)
    assert_close(embedder.embed(SENTENCES, truncate=True), expected)
    assert_close([embedder.embed(text, truncate=True)[0] for text in SENTENCES], expected)


@pytest.mark.slow
def test_rerank_scores_equal_the_cross_encoder():
    from sentence_transformers import CrossEncoder

    name, query = "cross-encoder/ms-marco-MiniLM-L6-v2", "How many people live in Berlin?"
    pairs = [(query, text) for text in SENTENCES]
    logits = CrossEncoder(name, device="cpu").predict(pairs, convert_to_tensor=True)
    raw = task(name, reranker_use_activation=False)
    assert_close(raw.rerank(query, SENTENCES, truncate=True), logits, 1e-4)
    assert_close(task(name).rerank(query, SENTENCES, truncate=True), logits.sigmoid())
