"""The real llama.cpp and Ollama as servers on loopback, and tokenizers of the kinds they take."""

import json
import os
import shutil
import socket
import subprocess
import time
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path

import httpx
from tokenizers import (
    AddedToken,
    Regex,
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
)
from tokenizers.trainers import BpeTrainer
from transformers import PreTrainedTokenizerFast

from support import write_tiny_model

TEMPLATES = Path(find_spec("trl").origin).parent / "chat_templates"
TEXTS = [
    "Hello, world! It's 2024, and I'LL pay $1234567.89 for that .",
    "你好\uff0c世界。今天天气怎么样\uff1f",
    "Emoji \U0001f600\U0001f468\u200d\U0001f469\u200d\U0001f467 and café, naïve, Привет",
    "def add(a, b):\n    if a  >= 10:\n\t\treturn {'sum': a+b}  # ok\n\n\n",
    "  spaces   before  12 345\r\nand after  ",
]
_WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|%s| ?[^\s\p{L}\p{N}]+[\r\n]*"
QWEN, LLAMA = (_WORDS % n + r"|\s*[\r\n]+|\s+(?!\S)|\s+" for n in (r"\p{N}", r"\p{N}{1,3}"))
TEKKEN = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+|[^\r\n\p{L}\p{N}]?"
    r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_SPECIAL = """
    <s> </s> <unk> <|im_start|> <|im_end|> <|start_header_id|> <|end_header_id|> <|eot_id|>
    [INST] [/INST]
"""


def write_model(folder, family, template, splitting, whole_words=False, **settings):
    """`splitting` is a regex of byte-level BPE (empty for SmolLM's way), or where SentencePiece
    adds a space."""
    tokenizer = (
        _sentencepiece(splitting) if splitting.isalpha() else _byte_level(splitting, whole_words)
    )
    tokenizer.add_special_tokens(_SPECIAL.split())
    tokenizer.add_tokens([AddedToken(f"<{end}tool_call>", normalized=False) for end in ("", "/")])
    if splitting != QWEN:
        tokenizer.post_processor = processors.TemplateProcessing(
            "<s> $A", special_tokens=[("<s>", 0)]
        )
    sizes = {"vocab_size": tokenizer.get_vocab_size() + 3, "max_position_embeddings": 2048}
    write_tiny_model(folder, family, eos=[1], **sizes | settings)
    text = (TEMPLATES / f"{template}.jinja").read_text()
    wrapped = PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>", chat_template=text
    )
    wrapped.save_pretrained(folder)
    return folder


def _learn(tokenizer, **settings):
    corpus = [*TEXTS[:-1] * 3, *Path(json.__file__).read_text().splitlines(keepends=True)]
    trainer = BpeTrainer(vocab_size=900, show_progress=False, **settings)
    tokenizer.train_from_iterator(corpus, trainer)


def _byte_level(regex, whole_words):
    tokenizer = Tokenizer(models.BPE(ignore_merges=whole_words))
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    # It learns merges across digits and words, so that a wrong split shows.
    tokenizer.pre_tokenizer = as_bytes
    _learn(tokenizer, special_tokens=_SPECIAL.split(), initial_alphabet=as_bytes.alphabet())
    if regex:
        steps = [pre_tokenizers.Split(Regex(regex), "isolated"), as_bytes]
    else:
        steps = [pre_tokenizers.Digits(True), pre_tokenizers.ByteLevel(add_prefix_space=False)]
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def _sentencepiece(scheme):
    learner = Tokenizer(models.BPE())
    learner.pre_tokenizer = pre_tokenizers.Metaspace()
    fixed = [*_SPECIAL.split(), *(f"<0x{byte:02X}>" for byte in range(256))]
    _learn(learner, special_tokens=fixed, limit_alphabet=70)
    vocabulary = learner.get_vocab()
    # As Transformers converts such a model: any two tokens that make a third are a merge.
    merges = [
        (token[:cut], token[cut:])
        for token in sorted(vocabulary.keys() - set(fixed), key=vocabulary.get)
        for cut in range(1, len(token))
        if token[:cut] in vocabulary and token[cut:] in vocabulary
    ]
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, byte_fallback=True, unk_token="<unk>"))
    if scheme == "legacy":
        steps = [normalizers.Prepend("\u2581"), normalizers.Replace(" ", "\u2581")]
        tokenizer.normalizer = normalizers.Sequence(steps)
    else:
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace("\u2581", " "), decoders.ByteFallback()]
    )
    return tokenizer


class Server:
    def __init__(self, home):
        with socket.socket() as listener:
            listener.bind(("127.0.0.1", 0))
            self.port = listener.getsockname()[1]
        self.log = home / "server.log"
        self.environment = {"PATH": os.environ["PATH"], "HOME": str(home)}
        url = f"http://127.0.0.1:{self.port}"
        self.client = httpx.Client(base_url=url, timeout=300, trust_env=False)

    def post(self, path, **body):
        response = self.client.post(path, json=body)
        assert response.is_success, response.text
        return response.json()

    @contextmanager
    def running(self, command, health):
        assert shutil.which(command[0]), f"{command[0]} is not on PATH. Use `make test-slow`."
        with self.log.open("wb") as log, self.client:
            process = subprocess.Popen(command, env=self.environment, stdout=log, stderr=log)
            try:
                self._wait(process, health)
                yield self
            finally:
                process.terminate()
                process.wait()

    def _wait(self, process, health):
        deadline = time.monotonic() + 300
        while process.poll() is None and time.monotonic() < deadline:
            with suppress(httpx.TransportError):
                if self.client.get(health).is_success:
                    return
            time.sleep(0.1)
        raise AssertionError(self.log.read_text(errors="replace")[-3000:])


def llama_cpp(folder):
    server = Server(folder.parent)
    place = ["--model", folder / "model.gguf", "--port", str(server.port)]
    flags = "--host 127.0.0.1 --offline --no-webui --threads 1 --ctx-size 2048 --parallel 1"
    return server.running(["llama-server", *place, *flags.split()], "/health")


class Ollama(Server):
    def __init__(self, home):
        super().__init__(home)
        self.environment |= {
            "OLLAMA_HOST": f"127.0.0.1:{self.port}",
            "OLLAMA_MODELS": str(home / "models"),
            "OLLAMA_NO_CLOUD": "1",
        }

    def create(self, name, folder):
        command = ["ollama", "create", name, "--file", folder / "Modelfile"]
        result = subprocess.run(command, env=self.environment, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr

    def chat(self, name, messages, most=40, **body):
        options = {"temperature": 0, "num_predict": most, "num_thread": 1, "num_ctx": 2048}
        body |= {"model": name, "messages": messages, "options": options, "stream": False}
        return self.post("/api/chat", **body)

    def prompt(self, name, messages, **body):
        reply = self.chat(name, messages, _debug_render_only=True, **body)
        return reply["_debug_info"]["rendered_template"]
