"""One real engine, reached from several threads and several models."""

import ctypes
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from loadbay.models.llm.generation import Generation, Prompt
from loadbay.models.llm.sampling import Sampling
from loadbay.models.llm.scheduler import scheduler_for
from tests.support.engines import engine_for, greedy
from tests.support.llms import tiny

PROMPTS = {key: [key + 3, 2 * key, 40 + key][: 1 + key % 3] for key in range(12)}


@pytest.fixture
def engine(tmp_path):
    """Its cache holds only three generations, so the others have to wait their turn."""
    return engine_for(tiny(tmp_path / "model"), max_length=11, cache_tokens=33)


def start(scheduler, key):
    generation = Generation(
        Prompt(PROMPTS[key], 8, Sampling(), b"a client"), lambda tokens: "." * len(tokens), ()
    )
    scheduler.add(generation)
    return generation


def written(generation):
    return generation.tokens[len(generation.prompt.tokens) :]


def test_threads_that_add_drop_and_step_each_get_their_own_tokens(engine):
    expected = greedy(engine, PROMPTS)[0]

    def generate(key):
        scheduler = scheduler_for(f"model-{key}", engine)
        dropped, kept = start(scheduler, 11 - key), start(scheduler, key)
        scheduler.step()
        scheduler.drop([dropped])
        scheduler.finish([kept])
        return scheduler, written(kept)

    with ThreadPoolExecutor(6) as threads:
        schedulers, answers = zip(*threads.map(generate, PROMPTS), strict=True)
    assert list(answers) == list(expected.values())
    [scheduler] = set(schedulers)
    scheduler.step()
    assert (scheduler.busy, engine.held()) == (False, [scheduler.kept_tokens])


def test_a_caller_that_is_interrupted_in_a_step_loses_only_its_own_generation(engine, monkeypatch):
    expected, scheduler = greedy(engine, PROMPTS)[0], scheduler_for("chat", engine)
    interrupted, other = start(scheduler, 1), start(scheduler, 2)
    real_step = engine.step

    def step_and_interrupt(tokens):
        monkeypatch.undo()
        logits = real_step(tokens)
        ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(caller.ident), ctypes.py_object(SystemExit))
        return logits

    def wait():
        with pytest.raises(SystemExit):
            scheduler.finish([interrupted])

    monkeypatch.setattr(engine, "step", step_and_interrupt)
    (caller := threading.Thread(target=wait)).start()
    caller.join()
    scheduler.finish([other])
    assert written(other) == expected[2]
    assert not interrupted.done


def test_generations_of_a_closed_engine_fail(engine):
    generation = start(scheduler := scheduler_for("chat", engine), 1)
    scheduler.step()
    engine.close()
    scheduler.finish([generation])
    assert "unloaded" in str(generation.error)
