"""Tiny language models with seeded random weights, saved as Hugging Face folders."""

import json
from itertools import pairwise
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers

END = "<|end|>"
CHAT_TEMPLATE = (
    "{% for message in messages %}{{ message.role }}: {{ message.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)
# Tools, calls and results as Hermes and Qwen write them
TOOLS_TEMPLATE = (
    "{% for tool in tools or [] %}tool: {{ tool.function.name }}<|end|>{% endfor %}"
    "{% for message in messages %}{{ message.role }}: {{ message.content }}"
    "{% for call in message.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}"
    "<|end|>{% endfor %}{% if add_generation_prompt %}{{ speaker or 'assistant' }}: {% endif %}"
)
# The wide initial weights keep greedy text from settling on one token.
FAMILIES = {
    "llama": {"intermediate_size": 128, "num_key_value_heads": 2, "initializer_range": 0.3},
    "opt": {"ffn_dim": 128, "word_embed_proj_dim": 64, "init_std": 0.3},
    "gpt_neox": {"intermediate_size": 128, "initializer_range": 0.3},
    "mixtral": {"intermediate_size": 32, "num_key_value_heads": 2, "num_local_experts": 2},
    "gpt2": {"initializer_range": 0.3},
}


def tokenizer():
    """One token for each byte, and END as 256."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({char: number for number, char in enumerate(alphabet)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    core.add_special_tokens([END])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token=END, chat_template=CHAT_TEMPLATE
    )


def tiny(folder, family="llama", *, config=None, safe_serialization=True, **save_options):
    """Saves a model of 2 layers and 256 positions. `config` overrides its settings. Returns the folder."""
    folder = Path(folder)
    shape = {
        "hidden_size": 64,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "max_position_embeddings": 256,
    }
    tokens = {"vocab_size": 257, "bos_token_id": 256, "eos_token_id": 256, "pad_token_id": None}
    settings = transformers.AutoConfig.for_model(family, **shape | tokens | FAMILIES[family] | (config or {}))
    with torch.random.fork_rng():
        torch.manual_seed(0)
        transformers.AutoModelForCausalLM.from_config(settings).save_pretrained(folder, **save_options)
    tokenizer().save_pretrained(folder)
    if not safe_serialization:
        _as_pickles(folder)
    return folder


def tool_caller(folder, answer):
    """A model with tools in its template, whose generation_config.json makes `answer` its reply to "Go"."""
    tiny(folder, config={"max_position_embeddings": 1024})
    (folder / "chat_template.jinja").write_text(TOOLS_TEMPLATE)
    cue = tokenizer().encode(f"Go{END}assistant: ")
    tokens = cue + tokenizer().encode(answer + END)
    biases = [[tokens[: end + 1], 100.0] for end in range(len(cue), len(tokens))]
    (folder / "generation_config.json").write_text(json.dumps({"sequence_bias": biases}))
    return folder


def word_chain(folder, chains):
    """A model with tools in its template. Each word of a chain is one token, and is followed by the next.

    It is all in the weights, so it converts to other formats. Any other token is followed by END.
    """
    words = tokenizer()
    words.add_tokens(
        [AddedToken(word, normalized=False) for chain in chains for word in chain if len(word) > 1]
    )
    tiny(folder, config={"vocab_size": len(words), "max_position_embeddings": 1024})
    words.chat_template = TOOLS_TEMPLATE
    words.save_pretrained(folder)
    weights = {
        name: one * 0 + ("norm" in name) for name, one in load_file(folder / "model.safetensors").items()
    }
    embedding, head = weights["model.embed_tokens.weight"], weights["lm_head.weight"]
    embedding[:, 0], head[words.eos_token_id, 0] = 1, 10
    for column, pair in enumerate((pair for chain in chains for pair in pairwise(chain)), 1):
        word, following = words.convert_tokens_to_ids(list(pair))
        embedding[word] = torch.eye(embedding.shape[1])[column]
        head[following, column] = 10
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder


def _as_pickles(folder):
    """transformers 5 no longer writes .bin files."""

    def renamed(name):
        return "pytorch_" + name.replace(".safetensors", ".bin")

    for path in list(folder.glob("*.safetensors")):
        torch.save(load_file(path), folder / renamed(path.name))
        path.unlink()
    if (index := folder / "model.safetensors.index.json").exists():
        files = {key: renamed(name) for key, name in json.loads(index.read_text())["weight_map"].items()}
        (folder / renamed(index.name)).write_text(json.dumps({"metadata": {}, "weight_map": files}))
        index.unlink()
