"""Loads language models straight into an engine, and compares them with plain transformers."""

import torch
import transformers
import yaml

from loadbay.config import CONFIG_NAME
from loadbay.models.backends.deepspeed.loading import load
from tests.support.configs import read_config

PROMPTS = {1: [5, 9, 200, 31, 7, 7, 80, 3, 11, 150, 42], 2: [17], 3: [99, 98, 97, 4]}


def spec_for(model, ranks=1, folder=None, **keys):
    folder = folder or model.parent
    entry = {
        "path": str(model),
        "backend": "deepspeed",
        "task": "text-generation",
        "dtype": "float32",
        **keys,
    }
    launch = {"parallelType": "tp", "torchrun": {"nproc-per-node": ranks}} if ranks > 1 else {}
    (folder / CONFIG_NAME).write_text(yaml.safe_dump({**launch, "models": {"chat": entry}}))
    return read_config(folder, CONFIG_NAME, lambda _: {}).specs["chat"]


def engine_for(model, ranks=1, device="cpu", **keys):
    return load(spec_for(model, ranks, **keys), torch.device(device))


def compare_on_two_ranks(model, folder):
    engine = engine_for(model, ranks=2, folder=folder)
    assert_equals_transformers(engine, model)
    engine.step({7: [1, 2, 3]})
    assert engine.held() == [3, 3]
    engine.close()
    return engine.facts()


def generated_text(model, text, tokens):
    """What transformers' `generate` writes after the text."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    prompt = torch.tensor([tokenizer.encode(text)])
    plain = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    output = plain.generate(
        prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=tokens, do_sample=False
    )
    return tokenizer.decode(output[0, prompt.shape[1] :], skip_special_tokens=True)


def greedy(engine, prompts=PROMPTS, steps=8, chunk=4):
    """Each prompt's next tokens and last logits. Prompts go in `chunk` at a time, beside others' decoding."""
    unread = {key: list(prompt) for key, prompt in prompts.items()}
    written, last = {key: [] for key in prompts}, {}
    while keys := [key for key in prompts if len(written[key]) < steps][: engine.max_sequences]:
        rows = engine.step({key: unread[key][:chunk] for key in keys})
        for key, row in zip(keys, rows, strict=True):
            unread[key] = unread[key][chunk:]
            if not unread[key]:
                unread[key], last[key] = [int(row.argmax())], row
                written[key] += unread[key]
        engine.free([key for key in keys if len(written[key]) == steps])
    return written, last


def assert_equals_transformers(engine, model, prompts=PROMPTS, steps=8, tolerance=2e-3):
    written, last = greedy(engine, prompts, steps)
    plain = transformers.AutoModelForCausalLM.from_pretrained(
        model, dtype=torch.float32, attn_implementation="eager"
    )
    for key, prompt in prompts.items():
        with torch.inference_mode():
            logits = plain(torch.tensor([prompt + written[key][:-1]])).logits[0, len(prompt) - 1 :]
        assert written[key] == logits.argmax(-1).tolist()
        torch.testing.assert_close(last[key], logits[-1], atol=tolerance, rtol=tolerance)
