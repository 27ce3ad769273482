"""Writes GGUF files from Hugging Face folders of Llama or Qwen3. The tests use it too."""

import json
import os
from pathlib import Path

import gguf
from safetensors.torch import load_file

_FILE_TYPES = {"F32": gguf.LlamaFileType.ALL_F32, "Q8_0": gguf.LlamaFileType.MOSTLY_Q8_0}


def cached_gguf(folder: Path, cache: Path, kind: str) -> Path:
    file = cache / f"{folder.name}-{kind}.gguf"
    if not file.exists():
        cache.mkdir(parents=True, exist_ok=True)
        write_gguf(folder, file.with_suffix(f".{os.getpid()}.part"), kind).rename(file)
    return file


def write_gguf(folder: Path, file: Path, kind="F32", *, family="llama", change=None, **splitting) -> Path:
    """`change` is given the writer before the file is written."""
    config = json.loads((folder / "config.json").read_text())
    heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    writer = gguf.GGUFWriter(file, family, **splitting)
    writer.add_file_type(_FILE_TYPES[kind])
    add_sizes(writer, config)
    writer.add_head_count_kv(heads["k_proj"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config.get("rope_parameters", config)["rope_theta"])
    _add_tokenizer(writer, folder)

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN3, config["num_hidden_layers"])
    for name, weight in load_file(folder / "model.safetensors").items():
        count = heads.get(name.split(".")[-2])
        if count and family == "llama":  # llama.cpp rotates neighbours, not a head's two halves.
            weight = weight.view(count, 2, -1, weight.shape[1]).transpose(1, 2).reshape(weight.shape)
        stored = gguf.GGMLQuantizationType[kind if weight.ndim == 2 else "F32"]
        data = gguf.quantize(weight.float().numpy(), stored)
        writer.add_tensor(names.get_name(name, [".weight"]), data, raw_dtype=stored)
    if change:
        change(writer)
    write_and_close(writer)
    return file


def add_sizes(writer: gguf.GGUFWriter, config: dict) -> None:
    """Those that every family has in its config.json."""
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])


def write_and_close(writer: gguf.GGUFWriter) -> None:
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _add_tokenizer(writer: gguf.GGUFWriter, folder: Path) -> None:
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    added = tokenizer["added_tokens"]
    kinds = {token["content"]: "CONTROL" if token["special"] else "USER_DEFINED" for token in added}
    vocabulary = tokenizer["model"]["vocab"] | {token["content"]: token["id"] for token in added}
    tokens = sorted(vocabulary, key=vocabulary.get)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types([gguf.TokenType[kinds.get(one, "NORMAL")] for one in tokens])
    rest = gguf.SpecialVocab(folder, load_merges=True)
    rest.merges = rest.merges or ["Ā Ā"]  # llama.cpp wants one, even if it makes no token.
    rest.add_to_gguf(writer)
