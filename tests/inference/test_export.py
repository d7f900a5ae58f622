"""Exports of all that Strop trains, read by plain Transformers, against the unmerged model."""

import json
import shutil

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    AutoTokenizer,
    BitsAndBytesConfig,
    GenerationConfig,
)

import strop
from strop.cli import main
from strop.inference.export import hf, merging
from strop.inference.tasks import load_task, task_of
from strop.model.scores import save_head
from strop.options.tasks import TaskOptions
from support import END, EOS, ROTARY, SIZES, TEMPLATE, byte_tokenizer, chat, sums, write_tiny_model

QUICK = {"max_steps": 2, "batch_size": 2, "learning_rate": 1e-2, "dtype": "float32"}
MARKED = [{"question": f"<new> {i}", "answer": f"{i} <new>"} for i in range(4)]


def trained(model, folder, dataset=None, **options):
    return strop.train(
        model=model, dataset=dataset or sums(4), output_dir=folder, **QUICK | options
    )


def logits(network, ids=(0, 2, 50, 60, 70, 3, 80, 90)):
    with torch.no_grad():
        return network.eval()(torch.tensor([ids])).logits[0]


def plain(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def check_answers(run, folder, prompt="What is 1 + 7?"):
    """Transformers gives the export the log-probs that Strop's engine gives the run."""
    engine = strop.load(run, dtype="float32")
    ((answer,),) = engine.generate([chat(prompt)], max_new_tokens=6, min_new_tokens=0, seed=0)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    ids = tokenizer.apply_chat_template(chat(prompt), add_generation_prompt=True, return_dict=False)
    rows = logits(plain(folder), [*ids, *answer.token_ids])[len(ids) - 1 : -1].log_softmax(-1)
    assert rows[range(len(rows)), answer.token_ids].tolist() == pytest.approx(
        answer.logprobs, abs=1e-3
    )


def peft_adapter(base, folder, deviation=0.05, **settings):
    """As other tools save them: with no tokenizer, and no run around them."""
    adapter = get_peft_model(plain(base), LoraConfig(task_type="CAUSAL_LM", **settings))
    for name, parameter in adapter.named_parameters():
        if "lora_B" in name or "lora_embedding_A" in name or "modules_to_save" in name:
            parameter.data += deviation * torch.randn_like(parameter)
    adapter.save_pretrained(folder, save_embedding_layers=False)
    return adapter


@pytest.fixture(scope="module")
def run(llama, tmp_path_factory):
    return trained(llama, tmp_path_factory.mktemp("run"))


@pytest.fixture(scope="module")
def half(llama, tmp_path_factory):
    folder = shutil.copytree(llama, tmp_path_factory.mktemp("half") / "base")
    plain(llama).bfloat16().save_pretrained(folder)
    return str(folder)


@pytest.mark.parametrize(
    ("family", "options", "is_tied"),
    [
        ("llama", {"use_rslora": True, "additional_target": "norm"}, True),
        ("qwen3", {"use_dora": True}, False),
        ("gpt2", {}, True),
        ("llama", {"additional_target": "embed_tokens"}, True),
        ("llama", {"add_special_tokens": "<new>"}, True),
        ("qwen2", {"add_tokens": "<new>"}, False),
        ("llama", {"tuner_type": "full", "add_tokens": "<new>"}, True),
        ("llama", {"tuner_type": "freeze", "freeze_trainable_layers": 1}, True),
    ],
)
def test_an_export_answers_as_its_run_does(tiny, tmp_path, family, options, is_tied):
    run = trained(tiny(family), tmp_path / "run", MARKED, **options)
    folder = strop.export(model=run, output_dir=tmp_path / "out")
    check_answers(run, folder, "<new> 2")
    network = plain(folder)
    assert (logits(network)[:, :260] - logits(plain(tiny(family)))).abs().max() > 0.05
    ends = network.get_input_embeddings(), network.get_output_embeddings()
    assert network.config.tie_word_embeddings == (ends[0].weight is ends[1].weight) == is_tied
    assert END in GenerationConfig.from_pretrained(folder).eos_token_id


def test_stacked_adapters_and_experts_are_merged(tmp_path):
    experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
    config = AutoConfig.for_model("qwen3_moe", **SIZES | ROTARY | experts)
    AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path / "base")
    byte_tokenizer().save_pretrained(tmp_path / "base")
    below = trained(tmp_path / "base", tmp_path / "below", lora_rank=2)
    above = trained(below, tmp_path / "above", create_new_adapter=True, lora_rank=4)
    check_answers(above, folder := strop.export(model=above, output_dir=tmp_path / "out"))
    before, after = (plain(f).model.layers[0].mlp.experts for f in (tmp_path / "base", folder))
    assert not torch.equal(before.down_proj, after.down_proj)


def test_qlora_is_merged_onto_the_unquantized_base(llama, tmp_path):
    run = trained(llama, tmp_path / "run", quantization_bit=8)
    folder = strop.export(model=run, output_dir=tmp_path / "out")
    expected = logits(PeftModel.from_pretrained(plain(llama), run.path / "final"))
    torch.testing.assert_close(logits(plain(folder)), expected, atol=1e-4, rtol=0)


@pytest.mark.filterwarnings("ignore:Model has `tie_word_embeddings")
@pytest.mark.parametrize(
    "settings",
    [
        {"target_modules": ["embed_tokens", "q_proj"]},
        {"target_modules": ["lm_head"]},
        {"target_modules": ["v_proj"], "modules_to_save": ["embed_tokens", "lm_head"]},
        {"target_modules": ["lm_head"], "modules_to_save": ["embed_tokens"]},
    ],
)
def test_an_adapter_on_one_end_of_a_tied_model_unties_it(llama, tmp_path, settings):
    expected = logits(peft_adapter(llama, tmp_path / "adapter", **settings))
    network = plain(strop.export(model=tmp_path / "adapter", output_dir=tmp_path / "out"))
    torch.testing.assert_close(logits(network), expected, atol=1e-4, rtol=0)
    assert not network.config.tie_word_embeddings


@pytest.mark.parametrize(
    "options", [{"stage": "rm"}, {"stage": "rm", "tuner_type": "full"}, {"task_type": "seq_cls"}]
)
def test_scoring_models_load_as_classifiers(tiny, tmp_path, options):
    pairs = [{"prompt": f"Q{i}", "chosen": "yes", "rejected": "no"} for i in range(4)]
    labelled = [{"text": f"Text {i}", "label": "abc"[i % 3]} for i in range(4)]
    run = trained(
        tiny("qwen2"), tmp_path / "run", pairs if "stage" in options else labelled, **options
    )
    folder = strop.export(model=run, output_dir=tmp_path / "out")
    network, report = AutoModelForSequenceClassification.from_pretrained(
        folder, output_loading_info=True
    )
    assert not any(report.values())
    scores = logits(network, ids := [0, 50, 60, 70])
    if "task_type" in options:
        assert network.config.id2label == dict(enumerate("abc"))
        scores = scores.softmax(-1)
    for model in run, folder:
        task = load_task(TaskOptions(model=model, dtype="float32", task_type="seq_cls"))
        assert task.run([task.encode(ids)])[0] == pytest.approx(scores.numpy(), abs=1e-4)
    with pytest.raises(strop.StropError, match="reward model or classifier"):
        strop.export(model=run, output_dir=tmp_path / "gguf", format="gguf")


@pytest.mark.filterwarnings("ignore:Model has `tie_word_embeddings")
def test_llamafactorys_resized_vocabulary_is_kept(llama, tmp_path):
    (network := plain(llama)).resize_token_embeddings(320, mean_resizing=False)
    network.save_pretrained(tmp_path / "resized")
    whole = {"target_modules": ["q_proj"], "modules_to_save": ["embed_tokens", "lm_head"]}
    adapter = peft_adapter(tmp_path / "resized", tmp_path / "adapter", **whole)
    (tokenizer := byte_tokenizer()).add_tokens(["<new>"])
    tokenizer.save_pretrained(tmp_path / "adapter")
    folder = strop.export(model=llama, adapter=tmp_path / "adapter", output_dir=tmp_path / "out")
    ids = AutoTokenizer.from_pretrained(folder).encode("<new>")
    assert ids == [0, 260]
    torch.testing.assert_close(logits(plain(folder), ids), logits(adapter, ids), atol=1e-4, rtol=0)


def test_llamafactorys_value_head_is_kept(llama, tmp_path, capsys):
    peft_adapter(llama, tmp_path / "adapter", target_modules=["q_proj"])
    head = {"v_head.summary.weight": torch.randn(1, 64), "v_head.summary.bias": torch.randn(1)}
    save_file(head, tmp_path / "adapter/value_head.safetensors")
    folder = strop.export(model=tmp_path / "adapter", output_dir=tmp_path / "out")
    torch.testing.assert_close(load_file(folder / "value_head.safetensors"), head)
    for model in tmp_path / "adapter", folder:  # the file does not say whether PPO wrote it
        assert [task_of(TaskOptions(model=model)) for _ in range(2)] == ["seq_cls"] * 2
        assert " ".join(capsys.readouterr().err.split()).count("--task_type causal_lm") == 1
        assert task_of(TaskOptions(model=model, task_type="causal_lm")) == "causal_lm"


def test_another_tools_classifier_gives_the_same_once_exported(tmp_path):
    base = write_tiny_model(
        tmp_path / "base", "llama", None, problem_type="multi_label_classification"
    )
    network = AutoModelForSequenceClassification.from_pretrained(base, num_labels=3)
    adapter = get_peft_model(network, LoraConfig(task_type="SEQ_CLS", init_lora_weights=False))
    adapter.save_pretrained(tmp_path / "adapter")
    folder = strop.export(model=tmp_path / "adapter", output_dir=tmp_path / "out")
    before, after = (strop.load_task(model) for model in (tmp_path / "adapter", folder))
    items = ["hi", chat("Q", "A"), ids := [0, 50, EOS]]
    assert after.labels == before.labels
    assert (found := after.classify(items)) == pytest.approx(before.classify(items), abs=1e-5)
    assert found[2] == pytest.approx(logits(adapter, ids).sigmoid().numpy(), abs=1e-5)


@pytest.mark.parametrize("tuner", ["lora", "full"])
def test_a_template_that_ends_in_the_pad_token_is_scored_there(tmp_path, tuner, monkeypatch):
    template = TEMPLATE.replace("<|end|>{{ '\\n' }}", "</s>")
    base = write_tiny_model(tmp_path / "base", "llama", template, eos=(EOS,))
    pairs = [{"prompt": "Q", "chosen": "yes", "rejected": "no"}] * 2
    run = trained(base, tmp_path / "run", pairs, stage="rm", tuner_type=tuner)
    folder = run.path / "final"
    if tuner == "lora":
        folder = strop.export(model=run, output_dir=tmp_path / "out")
        monkeypatch.setattr(hf, "save_head", lambda *given: save_head(*given[:3], []))
        with pytest.raises(strop.StropError, match="last token"):
            strop.export(model=run, output_dir=tmp_path / "padded")
    answered = chat("Q", "yes")
    ids = AutoTokenizer.from_pretrained(folder).apply_chat_template(answered, return_dict=False)
    score = logits(AutoModelForSequenceClassification.from_pretrained(folder), ids).item()
    assert ids[-1] == EOS
    assert score == pytest.approx(strop.load_task(run).classify([answered]).item(), abs=1e-4)


def test_an_exports_system_prompt_can_be_replaced_or_removed(llama, tmp_path):
    first = strop.export(model=llama, output_dir=tmp_path / "first", system="SECRET\n{#")
    for system in "", "New":
        again = strop.export(model=first, output_dir=tmp_path / f"again{system}", system=system)
        assert not any(b"SECRET" in path.read_bytes() for path in again.iterdir())
        messages = [{"role": "system", "content": system}] * bool(system) + chat("Q")
        given = {"add_generation_prompt": True, "return_dict": False}
        expected = byte_tokenizer().apply_chat_template(messages, **given)
        tokenizer = AutoTokenizer.from_pretrained(again)
        assert tokenizer.apply_chat_template(chat("Q"), **given) == expected
        assert strop.load(first, system=system).renderer.prompt_ids(chat("Q")) == expected
    further = trained(first, tmp_path / "further", system="New")
    assert "SECRET" not in AutoTokenizer.from_pretrained(further.path / "final").chat_template


@pytest.mark.parametrize(("deviation", "dtype"), [(0.05, torch.bfloat16), (1e-6, torch.float32)])
def test_the_base_models_dtype_is_kept_unless_it_loses_the_update(half, tmp_path, deviation, dtype):
    peft_adapter(half, tmp_path / "adapter", deviation, target_modules="all-linear")
    folder = strop.export(model=tmp_path / "adapter", output_dir=tmp_path / "out")
    assert {tensor.dtype for tensor in load_file(folder / "model.safetensors").values()} == {dtype}
    assert AutoConfig.from_pretrained(folder).dtype == dtype
    assert not torch.equal(logits(plain(folder)), logits(plain(half)))


def test_a_small_update_survives_in_full_tuning_and_above_a_large_one(half, tmp_path):
    slight = {"learning_rate": 4e-6, "max_steps": 1}
    full = trained(half, tmp_path / "full", tuner_type="full", **slight)
    further = trained(trained(half, tmp_path / "first"), tmp_path / "second", **slight)
    for name, dtype in (full.path, "float32"), (further.path, "float32"), ("first", "bfloat16"):
        folder = strop.export(model=tmp_path / name, output_dir=f"{tmp_path / name}-out")
        assert json.loads((folder / "config.json").read_text())["dtype"] == dtype
    with pytest.raises(strop.StropError, match="no nearer to the tuned one"):
        strop.export(model=full, output_dir=tmp_path / "out", dtype="bfloat16")


def test_other_runtimes_get_the_runs_system_prompt_and_variables(tmp_path):
    template = TEMPLATE + "{{ 'off' if think is false }}{{ extra | tojson }}"
    base = write_tiny_model(tmp_path / "base", "llama", template)
    variables = {"think": False, "extra": {"list": [None, 1.5, "\\n"], "inner": {}}}
    system = 'Say "{{ 7 * 7 }}" %} \\ \r\n\t你好 \U0001f600'
    run = trained(base, tmp_path / "run", system=system, chat_template_kwargs=variables)
    first = strop.export(model=run, output_dir=tmp_path / "first")
    again = strop.export(model=first, output_dir=tmp_path / "again")
    renderer, tokenizer = strop.load(run).renderer, AutoTokenizer.from_pretrained(again)
    assert tokenizer.chat_template == AutoTokenizer.from_pretrained(first).chat_template
    own = [{"role": "system", "content": "Mine"}, *chat("Q")]
    for messages, given in (chat("Q", "A", "R"), {}), (own, {}), (chat("Q"), {"think": True}):
        assert renderer.prompt_ids(messages, **given) == tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, return_dict=False, **given
        )


def test_an_exported_base_model_stops_at_the_end_of_its_turn(tmp_path):
    base = write_tiny_model(tmp_path / "base", "llama", eos=[EOS])
    settings = {"max_steps": 20, "lr_scheduler_type": "constant"}
    run = trained(base, tmp_path / "run", [{"messages": chat("Q", "A")}], **settings)
    folder = strop.export(model=run, output_dir=tmp_path / "out")
    tokenizer = AutoTokenizer.from_pretrained(folder)
    prompt = tokenizer.apply_chat_template(
        chat("Q"), add_generation_prompt=True, return_tensors="pt"
    )
    (ids,) = plain(folder).generate(**prompt, max_new_tokens=5)
    assert tokenizer.decode(ids).endswith("assistant\nA<|end|>")


def test_no_file_names_a_local_path_or_the_data(run, llama, tmp_path):
    folder = strop.export(model=run, output_dir=tmp_path / "out", max_shard_size="100KB")
    assert len(list(folder.glob("model-*.safetensors"))) > 1
    for path in folder.iterdir():
        assert str(tmp_path.parent).encode() not in path.read_bytes(), path
        assert path.stat().st_mode == (folder / "config.json").stat().st_mode
    card = (folder / "README.md").read_text()
    assert "`tuner_type` | lora" in card
    assert "What is" not in card


def test_files_in_the_folder_survive(run, tmp_path):
    mine = {"README.md": "mine", "notes.txt": "too", "other.safetensors": "also"}
    for name, text in mine.items():
        (tmp_path / name).write_text(text)
    command = ["export", "--model", str(run.path), "--output_dir", str(tmp_path)]
    assert main(command) == 0
    (tmp_path / "config.json").write_text("edited")
    assert main(command) == 2
    assert main([*command, "--overwrite_output_dir"]) == 0
    assert main([*command, "--format", "gguf"]) == 0
    assert {name: (tmp_path / name).read_text() for name in mine} == mine
    assert (tmp_path / "old-1/config.json").read_text() == "edited"
    assert (tmp_path / "MODEL_CARD.md").exists()
    assert not list(tmp_path.glob(".*"))
    with pytest.raises(strop.StropError, match="holds the model to export"):
        strop.export(model=run, output_dir=run.path / "final", overwrite_output_dir=True)


@pytest.mark.parametrize("kind", ["hf", "gguf"])
def test_a_merge_that_loses_the_adapter_is_caught(run, tmp_path, monkeypatch, kind):
    monkeypatch.setattr(merging, "fold", lambda network, adapter, name: adapter.unload())
    with pytest.raises(strop.StropError, match="failed its check"):
        strop.export(model=run, output_dir=tmp_path / "new/out", format=kind)
    assert not list(tmp_path.iterdir())


def test_what_cannot_be_merged_is_refused_by_name(llama, tmp_path):
    prefix = trained(llama, tmp_path / "prefix", tuner_type="prefix", max_steps=1)
    quantized = shutil.copytree(llama, tmp_path / "quantized")
    config = AutoConfig.from_pretrained(llama)
    config.quantization_config = BitsAndBytesConfig(load_in_4bit=True)
    config.save_pretrained(quantized)
    for model, message in (prefix, "is a prefix"), (quantized, "stored quantized"):
        with pytest.raises(strop.StropError, match=message):
            strop.export(model=model, output_dir=tmp_path / "out")
    assert not (tmp_path / "out").exists()
