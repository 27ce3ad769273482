"""GGUF files for the tests, and what llama.cpp's bare server writes from them."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from safetensors.torch import load_file, save_file

from tests.support import llms

pytest.importorskip("xllamacpp")

import gguf

from benchmarks.gguf_files import add_sizes, cached_gguf, write_and_close, write_gguf
from benchmarks.workloads import chat

__all__ = ["ascii_model", "bare_server_texts", "gguf", "smol", "write_bert", "write_gguf"]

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


def write_bert(folder: Path, file: Path, *, token_types: int = 2) -> Path:
    """An embedder that pools by the mean, or a ranker."""
    config, weights = (
        json.loads((folder / "config.json").read_text()),
        load_file(folder / "model.safetensors"),
    )
    writer = gguf.GGUFWriter(file, "bert")
    add_sizes(writer, config)
    writer.add_layer_norm_eps(config["layer_norm_eps"])
    writer.add_causal_attention(False)
    if "classifier.weight" not in weights:
        writer.add_pooling_type(gguf.PoolingType.MEAN)

    vocabulary = json.loads((folder / "tokenizer.json").read_text())["model"]["vocab"]
    tokens = sorted(vocabulary, key=vocabulary.get)
    special = {one for one in tokens if one.startswith("[") and one.endswith("]")}
    # llama.cpp marks a word's first piece, where BERT marks the others.
    writer.add_token_list([one if one in special else f"▁{one}".removeprefix("▁##") for one in tokens])
    writer.add_token_types([gguf.TokenType["CONTROL" if one in special else "NORMAL"] for one in tokens])
    writer.add_tokenizer_model("bert")
    writer.add_token_type_count(token_types)
    for name, token in {
        "bos": "CLS",
        "eos": "SEP",
        "sep": "SEP",
        "unk": "UNK",
        "pad": "PAD",
        "mask": "MASK",
    }.items():
        getattr(writer, f"add_{name}_token_id")(vocabulary[f"[{token}]"])
    writer.add_add_eos_token(True)
    writer.add_add_sep_token(False)

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.BERT, config["num_hidden_layers"])
    heads = {"pooler.dense": "cls", "classifier": "cls.output"} if "classifier.weight" in weights else {}
    for name, weight in weights.items():
        layer, _, kind = name.removeprefix("bert.").rpartition(".")
        if layer in heads or not (layer.startswith("pooler") or kind == "position_ids"):
            data = weight[:token_types] if "token_type" in layer else weight
            writer.add_tensor(f"{heads.get(layer) or names.get_name(layer)}.{kind}", data.float().numpy())
    write_and_close(writer)
    return file


def smol() -> Path:
    return cached_gguf(chat().folder, Path.home() / ".cache/loadbay-tests", "Q8_0")


def bare_server_texts(file: Path, bodies: list[dict]) -> list[str]:
    command = [sys.executable, "-c", _BARE_SERVER, file]
    output = subprocess.run(
        command, input=json.dumps(bodies).encode(), capture_output=True, check=True
    ).stdout
    return json.loads(output.partition(b"TEXTS")[2].splitlines()[0])
