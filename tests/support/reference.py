"""What plain transformers generates."""

from functools import cache
from itertools import cycle

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer


@cache
def _loaded(name):
    return AutoTokenizer.from_pretrained(name), AutoModelForCausalLM.from_pretrained(
        name, dtype=torch.float32
    )


@cache
def greedy(name, prompt, count, *, chat=False):
    tokenizer, model = _loaded(str(name))
    if chat:
        turns = zip(cycle(["user", "assistant"]), [prompt] if isinstance(prompt, str) else prompt)
        messages = [{"role": role, "content": content} for role, content in turns]
        inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    else:
        inputs = tokenizer(prompt, return_tensors="pt")
    tokens = model.generate(**inputs, max_new_tokens=count, do_sample=False)[0]
    new = tokens[inputs["input_ids"].shape[1] :]
    return tokenizer.decode(new, skip_special_tokens=True, clean_up_tokenization_spaces=False)
