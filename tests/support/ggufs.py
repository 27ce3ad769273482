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
params.model.path, params.n_ctx, params.n_parallel, params.api_keys = sys.argv[1], 512, 1, [secrets.token_hex()]
params.cpuparams.n_threads = params.cpuparams_batch.n_threads = 1
server, texts = xllamacpp.Server(params), []
for body in json.load(sys.stdin):
    if "messages" in body:
        texts.append(server.handle_chat_completions(body | {"cache_prompt": False})["choices"][0]["message"]["content"])
    else:
        texts.append(server.handle_completions(body | {"cache_prompt": False})["choices"][0]["text"])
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
