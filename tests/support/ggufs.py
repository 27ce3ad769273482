"""GGUF files for the tests, and what llama.cpp's bare server writes from them."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from safetensors.torch import load_file, save_file

from tests.support import llms

pytest.importorskip("xllamacpp")

from benchmarks.gguf_files import cached_gguf, write_gguf
from benchmarks.workloads import chat

__all__ = ["ascii_model", "bare_server_texts", "smol", "write_gguf"]

_BARE_SERVER = """
import json, secrets, sys, xllamacpp
params = xllamacpp.CommonParams()
params.model.path, params.api_keys = sys.argv[1], [secrets.token_hex()]
params.n_ctx, params.n_parallel = 512, 1
params.cpuparams.n_threads = params.cpuparams_batch.n_threads = 1
server, texts = xllamacpp.Server(params), []
for body in json.load(sys.stdin):
    handle = server.handle_chat_completions if "messages" in body else server.handle_completions
    [choice] = handle(body | {"cache_prompt": False})["choices"]
    texts.append(choice["message"]["content"] if "messages" in body else choice["text"])
print("TEXTS", json.dumps(texts), flush=True)
"""


def ascii_model(folder: Path, **config) -> Path:
    """A tiny Llama whose likeliest token is always a printable character, so that greedy text never ends."""
    llms.tiny(folder, config=config)
    weights = load_file(folder / "model.safetensors")
    weights["lm_head.weight"][94:] = 0
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder


def smol() -> Path:
    return cached_gguf(chat().folder, Path.home() / ".cache/loadbay-tests", "Q8_0")


def bare_server_texts(file: Path, bodies: list[dict]) -> list[str]:
    command = [sys.executable, "-c", _BARE_SERVER, file]
    output = subprocess.run(
        command, input=json.dumps(bodies).encode(), capture_output=True, check=True
    ).stdout
    return json.loads(output.partition(b"TEXTS")[2].splitlines()[0])
