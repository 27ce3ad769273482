"""Random requests, swaps, evictions and faults on several threads."""

import random
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from loadbay.engine.lifecycle import load_queue, manager
from loadbay.engine.lifecycle.load_sequence import Loaded
from tests.support.archives import eventually

CLASSES = """
    import threading
    violations = []

    class Guarded(Model):
        '''Answers with the number in its file, which may also tell its load to fail or to be slow.'''

        is_closed = False

        def load(self):
            self.inside = threading.Lock()
            text = self.path.read_text().strip()
            time.sleep(0.03 * text.startswith("+"))
            self.version = int(text)

        def inference(self, inputs):
            if not self.inside.acquire(blocking=False):
                violations.append("entered twice")
                return inputs
            try:
                time.sleep(0.001)
                for peer in self.uses.values():
                    peer.inference(inputs)
                if self.is_closed:
                    violations.append("closed")
                return [self.version] * len(inputs)
            finally:
                self.inside.release()
"""
USES = {"a": [], "b": [], "c": [], "d": [], "ab": ["a", "b"], "ba": ["b", "a"], "top": ["ab"]}
BYTES = 10


@pytest.mark.parametrize("seed", range(3))
def test_no_class_is_entered_twice_no_lease_sees_a_closed_model_and_nothing_deadlocks(
    archive, monkeypatch, seed
):
    monkeypatch.setattr(manager, "_TICK_SECONDS", 0.005)
    monkeypatch.setattr(load_queue, "SLOW_SECONDS", 0.01)
    monkeypatch.setattr(load_queue, "FURTHER_SECONDS", 0.005)
    monkeypatch.setattr(
        "loadbay.engine.lifecycle.store.reclaim", lambda **_: None
    )  # Collections would take most of the time.
    monkeypatch.setattr("loadbay.engine.lifecycle.manager.reclaim", lambda: None)
    monkeypatch.setattr(Loaded, "close", lambda loaded: setattr(loaded.model, "is_closed", True))
    writing, written = threading.Lock(), {name: set() for name in USES}

    def write(name, text):
        with writing:
            written[name].add(text.lstrip("+"))
            archive.replace(f"{name}.txt", text.ljust(BYTES).encode())

    archive.classes(CLASSES)
    entries = ""
    for name, uses in USES.items():
        write(name, "0")
        load = "eager" if name == "a" else "lazy"
        entries += f"  {name}: {{class: 'mine:Guarded', path: {name}.txt, uses: {uses}, load: {load}}}\n"
    archive.config(f"loadbay: {{memory_budget: {5 * BYTES}}}\nmodels:\n{entries}")
    models = archive.client()._engine._manager
    import mine

    def answer(name):
        if lease := models.lease(name, patience=60):
            with lease, models.calls.running(lease.revision):
                return lease.revision.loaded.model.inference([None])[0]
        assert models.store[name].state != "loading" or models.store[name].wanted_since
        return None

    def act(thread):
        choose, answered = random.Random(f"{seed} {thread}"), 0
        for step in range(1, 61):
            name, action = choose.choice(list(USES)), choose.random()
            if action < 0.15:
                write(name, choose.choice([str(step), f"+{step}", "broken"]))
            elif action < 0.2:
                models.store.evict(models.store.evictable()[:1])
            elif (version := answer(name)) is not None:
                assert str(version) in written[name]
                answered += 1
        return answered

    with ThreadPoolExecutor(4) as pool:
        assert sum(pool.map(act, range(4), timeout=240)) > 40
    for name in USES:
        write(name, "777")
    for name in USES:
        eventually(lambda name=name: answer(name) == 777)
    eventually(lambda: not any(revision.is_retired for revision in models.store.open_revisions()))
    assert sum(revision.estimate.bytes for revision in models.store.open_revisions()) <= 5 * BYTES
    assert mine.violations == []
