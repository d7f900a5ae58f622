"""Real servers for models that read, and for a real model that was tuned to call tools."""

import json
import signal
from concurrent.futures import ThreadPoolExecutor
from random import Random

import numpy as np
import openai
import pytest

import strop
from strop.inference.tasks import load_task
from strop.options.tasks import TaskOptions
from support import ADD, SMOLLM, add_call, chat

TEXTS = ["A cat sat on the mat.", "Paris is the capital of France.", "你好 \U0001f600"]


def vectors(reply):
    return np.array([item.embedding for item in reply.data])


def post(server, path, **body):
    return server.client.post(path, body=body, cast_to=object)


def test_embeddings_behind_an_api_key(serving, llama):
    with serving(llama, "--task_type", "embedding", key="sesame", waits=False) as server:
        task = load_task(TaskOptions(model=llama, task_type="embedding"))
        expected = task.embed(TEXTS)
        server.wait_until_ready()

        def embed(texts, **fields):
            return server.client.embeddings.create(model=llama, input=texts, **fields)

        for fields in {}, {"encoding_format": "float"}:
            reply = embed(TEXTS, **fields)
            np.testing.assert_allclose(vectors(reply), expected, atol=1e-5)
        assert reply.usage.prompt_tokens == sum(len(task.encode(text)) for text in TEXTS)
        with ThreadPoolExecutor(8) as pool:  # requests share batches, and a large one takes several
            counts = [200, 1, 2, 3] * 2
            for count, reply in zip(
                counts, pool.map(embed, [TEXTS * n for n in counts]), strict=True
            ):
                np.testing.assert_allclose(vectors(reply), np.tile(expected, (count, 1)), atol=1e-5)
        by_ids = vectors(embed(task.encode(TEXTS[0]).token_ids, dimensions=8))[0]
        start = expected[0, :8]
        scale = np.linalg.norm(expected[0]) / np.linalg.norm(start)
        np.testing.assert_allclose(by_ids, start * scale, atol=1e-4)

        with pytest.raises(openai.BadRequestError, match="Input 1: the input has 601 tokens"):
            embed(["a", "a" * 600])
        with pytest.raises(openai.BadRequestError, match="the input has over 1,024 tokens"):
            embed("a" * 2**21)
        assert embed("a" * 600, extra_body={"truncate": True}).usage.prompt_tokens == 512
        with pytest.raises(openai.BadRequestError, match="64 dimensions"):
            embed("a", dimensions=65)
        with pytest.raises(openai.BadRequestError, match="answers at /v1/embeddings"):
            server.client.chat.completions.create(model=llama, messages=chat("Hi"))

        with pytest.raises(openai.AuthenticationError):
            server.client.with_options(api_key="sesam").models.list()
        for header in b"", b"sesame", b"Basic sesame", b"Bearer \xff":
            assert server.http.get("/metrics", headers={"Authorization": header}).status_code == 401
        assert server.http.get("/health", headers={"Authorization": ""}).is_success
        assert server.http.get("/v1/models", headers={"Host": "proxy.example"}).is_success
        server.process.send_signal(signal.SIGINT)
        assert server.process.wait(60) == 0


@pytest.mark.slow
def test_embeddings_equal_sentence_transformers(serving):
    from sentence_transformers import SentenceTransformer

    name = "sentence-transformers/all-MiniLM-L6-v2"
    with serving(name) as server:
        found = vectors(server.client.embeddings.create(model=name, input=TEXTS))
    expected = SentenceTransformer(name, device="cpu").encode(TEXTS)
    np.testing.assert_allclose(found, expected, atol=1e-5)


@pytest.mark.slow
def test_ranks_equal_a_cross_encoders(serving):
    import torch
    from sentence_transformers import CrossEncoder

    name, query = "cross-encoder/ms-marco-MiniLM-L6-v2", "Where is Paris?"
    with serving(name) as server:
        results = post(server, "/rerank", model=name, query=query, documents=TEXTS)["results"]
        documents = [{"text": text} for text in TEXTS]
        best = post(
            server, "/rerank", query=query, documents=documents, top_n=1, return_documents=False
        )
    expected = CrossEncoder(name, device="cpu").rank(query, TEXTS, activation_fn=torch.nn.Sigmoid())
    for result, rank in zip(results, expected, strict=True):
        assert result["index"] == rank["corpus_id"]
        assert result["document"] == {"text": TEXTS[result["index"]]}
        assert result["relevance_score"] == pytest.approx(rank["score"], rel=1e-3)
    assert [(one["index"], "document" in one) for one in best["results"]] == [(1, False)]


@pytest.mark.slow
def test_a_tuned_classifier_gives_its_labels(serving, llama, tmp_path):
    rows = [{"messages": chat(text), "label": label} for text, label in [("aa", "x"), ("7", "y")]]
    settings = {"task_type": "seq_cls", "learning_rate": 1e-2, "max_steps": 30}
    run = strop.train(model=llama, dataset=rows, output_dir=tmp_path, **settings)
    task = load_task(TaskOptions(model=str(run.path)))
    with serving(run.path) as server:
        for row in rows:
            (found,) = post(server, "/classify", messages=row["messages"])["data"]
            assert found["label"] == row["label"]
        reply = post(server, "/classify", input=TEXTS)
    assert reply["labels"] == ["x", "y"]
    probabilities = [item["probs"] for item in reply["data"]]
    np.testing.assert_allclose(probabilities, task.classify(TEXTS), atol=1e-5)


@pytest.mark.slow
def test_smollm_tuned_on_tool_calls_returns_them_parsed(serving, tmp_path):
    tools, random = [{"type": "function", "function": ADD}], Random(0)
    rows = []
    for a, b in (random.sample(range(10, 100), 2) for _ in range(96)):
        call = {"role": "assistant", "content": "", "tool_calls": [add_call(a=a, b=b)]}
        result = {"role": "tool", "content": str(a + b)}
        answer = {"role": "assistant", "content": f"The sum is {a + b}."}
        rows.append(
            {"tools": tools, "messages": [*chat(f"Add {a} and {b}."), call, result, answer]}
        )
    settings = {"learning_rate": 1e-3, "batch_size": 4, "num_train_epochs": 1}
    run = strop.train(model=SMOLLM, dataset=rows, output_dir=tmp_path, **settings)

    with serving(SMOLLM, "--adapters", f"adder={run.path}") as server:
        completions = server.client.chat.completions
        fields = {"model": "adder", "tools": tools, "temperature": 0, "max_tokens": 64}
        for a, b in (7, 58), (123, 40):
            question = chat(f"Add {a} and {b}.")
            (whole,) = completions.create(messages=question, **fields).choices
            stream = completions.create(messages=question, stream=True, **fields)
            streamed = [c for chunk in stream for c in chunk.choices[0].delta.tool_calls or ()]
            assert (whole.finish_reason, whole.message.content) == ("tool_calls", None)
            for (call,) in whole.message.tool_calls, streamed:
                assert call.function.name == "add"
                assert json.loads(call.function.arguments) == {"a": a, "b": b}
            result = {"role": "tool", "tool_call_id": call.id, "content": str(a + b)}
            reply = completions.create(messages=[*question, whole.message, result], **fields)
            assert reply.choices[0].message.content == f"The sum is {a + b}."
        # The base model was never taught, but it can be forced.
        forced = fields | {"model": SMOLLM, "tool_choice": tools[0] | {"function": {"name": "add"}}}
        (call,) = completions.create(messages=question, **forced).choices[0].message.tool_calls
        assert isinstance(json.loads(call.function.arguments)["a"], int)
