"""Checks that an engine writes the same text whatever its cache has kept."""

import random

import torch
import transformers

from loadbay.models.llm.generation import Generation, Prompt
from loadbay.models.llm.sampling import Sampling
from loadbay.models.llm.scheduler import scheduler_for
from tests.support.engines import engine_for

CACHE_TOKENS = 200


def generation_of(tokens, count, scope=b"a client"):
    return Generation(Prompt(tokens, count, Sampling(), scope), lambda tokens: "." * len(tokens), ())


def compare_warm_with_cold(model, ranks=1, **keys):
    """Returns how many tokens came from the cache."""
    engine = engine_for(model, ranks, max_length=100, cache_tokens=CACHE_TOKENS, **keys)
    engine.max_step_tokens = 60
    scheduler, draw = scheduler_for("chat", engine), random.Random(0)
    plain = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    finished = []

    def fresh(count):
        return [draw.randrange(256) for _ in range(count)]

    def run(*prompts):
        generations = [generation_of(prompt, 4) for prompt in prompts]
        for generation in generations:
            scheduler.add(generation)
        while scheduler.busy:
            scheduler.step()
            assert len(held := set(engine.held())) == 1
            assert held.pop() <= CACHE_TOKENS
        assert set(engine.held()) == {scheduler.kept_tokens}
        finished.extend(generations)
        return [generation.cached_tokens for generation in generations]

    first = fresh(20)
    cached = run(first) + run(first) + run(finished[0].tokens + fresh(5)) + run(first[:9] + fresh(3))
    shared = fresh(50)
    cached += run(shared + fresh(2), shared + fresh(3), first)
    cached += run(fresh(96), fresh(96)) + run(first)
    if engine.shares_prefixes:
        assert cached == [0, 19, 23, 9, 0, 50, 19, 0, 0, 0], cached
    for _ in range(6):  # Several at once continue recent sequences from any token, in a cache that is full.
        recent = [draw.choice(finished[-5:]).tokens for _ in range(3)]
        run(*(tokens[: draw.randrange(1, 90)] + fresh(draw.randrange(6)) for tokens in recent))
    engine.close()

    for generation in finished:
        read = len(generation.prompt.tokens)
        with torch.inference_mode():
            logits = plain(torch.tensor([generation.tokens[:-1]])).logits[0, read - 1 :]
        assert (generation.error, generation.tokens[read:]) == (None, logits.argmax(-1).tolist())
    return sum(generation.cached_tokens for generation in finished)
