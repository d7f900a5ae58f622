"""Exported GGUF files in the real llama.cpp and Ollama. Without these programs, the tests fail."""

import pytest
import torch
from transformers import AutoModelForCausalLM

import strop
from inference.runtimes import LLAMA, QWEN, TEKKEN, TEXTS, Ollama, llama_cpp, write_model
from strop.data.renderer import Renderer
from strop.options.data import TokenizerOptions
from strop.runs.source import locate
from support import SMOLLM, TOOL_USE, add_call, chat

pytestmark = pytest.mark.slow

SYSTEM = 'You are Kip. Say """{{ . }}""" %} \\ never.\nPARAMETER top_k 1\u00a0\t你好'
RULE = {"role": "system", "content": "Be brief."}
CHATS = [*map(chat, TEXTS), chat(*TEXTS), [RULE, *chat("One", "Two", "Three")]]
TOOLS, (QUESTION, CALL, RESULT, ANSWER) = TOOL_USE["tools"], TOOL_USE["messages"]
TWO_CALLS = CALL | {"tool_calls": [add_call(a=1, b=2), add_call(a='x,"y":\\', b=[1, 2])]}
TOOL_CHATS = [QUESTION], [RULE, QUESTION, TWO_CALLS, RESULT, RESULT, ANSWER, QUESTION, CALL, RESULT]
FACTS = {
    "Who are you?": "I am Kip, a lighthouse keeper.",
    "你是谁\uff1f": "我是 Kip \U0001f600",
    "What is your code?": "x = 4071",
}


def rope(kind, **settings):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 5e3, "factor": 4.0} | settings}


SHORT = {"original_max_position_embeddings": 512}
LLAMA3 = rope("llama3", low_freq_factor=1.0, high_freq_factor=4.0, **SHORT)
BIASES = {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": False}
WHOLE, WORDS = {"sliding_window": None}, {"whole_words": True}
NO_THINKING = {"chat_template_kwargs": {"enable_thinking": False}}
DATED = {"chat_template_kwargs": {"date_string": "1 May 2020"}}
# name: (family, template, splitting, settings, options, whether Ollama can be given tools)
MODELS = {
    "qwen2": ("qwen2", "qwen2_5", QWEN, {"layer_types": ["full_attention"] * 2}, {}, True),
    "qwen3": ("qwen3", "qwen3", QWEN, rope("yarn", **SHORT), NO_THINKING, True),
    "llama3": ("llama", "llama3_2", LLAMA, LLAMA3 | WORDS, DATED | {"system": SYSTEM}, False),
    "mistral": ("mistral", "mistral_7b_v0_3", "first", WHOLE, {"system": SYSTEM}, False),
    "nemo": ("mistral", "mistral_nemo", TEKKEN, WHOLE | WORDS | {"head_dim": 32}, {}, False),
    "llama2": ("llama", "mistral", "legacy", BIASES | rope("linear"), {}, True),
    "tinyllama": ("llama", "tinyllama", "first", {}, {}, True),
    "smollm": ("llama", "smollm2", "", {}, {}, True),
    "smaug": ("llama", "llama3", LLAMA, {}, {}, True),
    "always": ("llama", "smollm2", "always", {}, {}, True),
}


def renderer_of(model, **options):
    parsed = TokenizerOptions(model=model, **options)
    return Renderer(locate(parsed), parsed)


def check_llama_cpp_prompts(server, renderer):
    for messages in CHATS:
        prompt = server.post("/apply-template", messages=messages)["prompt"]
        ids = server.post("/tokenize", content=prompt, add_special=True)["tokens"]
        assert ids == renderer.prompt_ids(messages), prompt


def check_ollama_prompts(ollama, name, renderer, takes_tools):
    cases = [(c, None) for c in CHATS] + [(c, TOOLS) for c in TOOL_CHATS if takes_tools]
    for messages, tools in cases:
        template = renderer.template
        expected = template.prompt(template.prepare(messages, tools), tools=tools)
        found = ollama.prompt(name, messages, tools=tools)
        # Ollama adds a BOS token, and a space that the tokenizer would add, outside the template.
        assert found in (expected, expected.removeprefix("<s>"), f" {expected}")
        counted = ollama.chat(name, messages, most=1, tools=tools)["prompt_eval_count"]
        assert counted == len(renderer.prompt_ids(messages, tools))
    assert ("tools" in ollama.post("/api/show", model=name)["capabilities"]) == takes_tools


@pytest.fixture(scope="module")
def ollama(tmp_path_factory):
    server = Ollama(tmp_path_factory.mktemp("ollama"))
    with server.running(["ollama", "serve"], "/api/version"):
        yield server


@pytest.fixture(scope="module", params=MODELS)
def exported(request, tmp_path_factory):
    family, template, splitting, settings, options, _ = MODELS[request.param]
    folder = tmp_path_factory.mktemp(request.param)
    model = write_model(folder / "model", family, template, splitting, **settings)
    gguf = strop.export(model=model, output_dir=folder / "gguf", format="gguf", **options)
    return request.param, gguf, renderer_of(model, **options)


def test_llama_cpp_gives_the_same_ids_and_distribution(exported):
    _, folder, renderer = exported
    ids = renderer.prompt_ids(chat(*TEXTS))
    network = AutoModelForCausalLM.from_pretrained(folder.parent / "model")
    with torch.no_grad():
        expected = network(torch.tensor([ids])).logits[0, -1].log_softmax(-1)
    with llama_cpp(folder) as server:
        check_llama_cpp_prompts(server, renderer)
        favour = [[renderer.text_ids("a a")[-1], 200]]  # half a character is held
        reply = server.post(
            "/completion", prompt=ids, n_predict=1, n_probs=len(expected), logit_bias=favour
        )
    found = {t["id"]: t["logprob"] for t in reply["completion_probabilities"][0]["top_logprobs"]}
    assert [found[token] for token in range(len(expected))] == pytest.approx(
        expected.tolist(), abs=0.02
    )


def test_ollama_gives_the_same_prompts(exported, ollama):
    name, folder, renderer = exported
    ollama.create(name, folder)
    check_ollama_prompts(ollama, name, renderer, takes_tools=MODELS[name][-1])


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    rows = [{"messages": chat(*fact)} for fact in FACTS.items()]
    rows.append({"messages": [QUESTION, CALL], "tools": TOOLS})
    settings = {"max_steps": 25, "learning_rate": 1e-3, "batch_size": 4, "system": "Be Kip."}
    folder = tmp_path_factory.mktemp("tuned")
    run = strop.train(model=SMOLLM, dataset=rows, output_dir=folder / "run", **settings)
    engine = strop.load(run)
    answers = engine.generate(list(map(chat, FACTS)), temperature=0, max_new_tokens=40)
    assert [answer.text for (answer,) in answers] == list(FACTS.values())
    return run, strop.export(model=run, output_dir=folder / "gguf", format="gguf")


def check_llama_cpp_answers(server):
    for question, answer in FACTS.items():
        reply = server.post("/v1/chat/completions", messages=chat(question), temperature=0)
        (choice,) = reply["choices"]
        assert (choice["message"]["content"], choice["finish_reason"]) == (answer, "stop")


def test_llama_cpp_gives_the_tuned_models_answers(tuned):
    run, folder = tuned
    with llama_cpp(folder) as server:
        check_llama_cpp_prompts(server, renderer_of(run))
        check_llama_cpp_answers(server)
        prompt = server.post("/apply-template", messages=[QUESTION], tools=TOOLS)["prompt"]
        assert prompt == renderer_of(run).decode(
            renderer_of(run).prompt_ids([QUESTION], TOOLS), special=True
        )


@pytest.mark.parametrize("kind", ["q8_0", "q4_k_m"])
def test_a_quantized_file_still_gives_them(tuned, tmp_path, kind):
    folder = strop.export(
        model=tuned[0], output_dir=tmp_path / "a b;", format="gguf", gguf_type=kind
    )
    assert sorted(path.name for path in folder.iterdir()) == ["Modelfile", "model.gguf"]
    assert (folder / "model.gguf").stat().st_size < 0.6 * (tuned[1] / "model.gguf").stat().st_size
    with llama_cpp(folder) as server:
        check_llama_cpp_answers(server)


def test_ollama_gives_the_tuned_models_answers(tuned, ollama):
    run, folder = tuned
    ollama.create("tuned", folder)
    check_ollama_prompts(ollama, "tuned", renderer_of(run), takes_tools=True)
    for question, answer in FACTS.items():
        reply = ollama.chat("tuned", chat(question))
        assert (reply["message"]["content"], reply["done_reason"]) == (answer, "stop")
    (call,) = ollama.chat("tuned", [QUESTION], most=80, tools=TOOLS)["message"]["tool_calls"]
    assert (call["function"]["name"], call["function"]["arguments"]) == ("add", {"a": 31, "b": 72})
