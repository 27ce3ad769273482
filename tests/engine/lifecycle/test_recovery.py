import time

import pytest

from loadbay.engine.crash.marks import mark_of
from loadbay.engine.lifecycle import retries
from loadbay.failures import Failure
from loadbay.host import backoff
from tests.support.archives import Archive, entry_of, eventually, failure_of
from tests.support.configs import read_config


def state(client, name):
    return client.get("_status").json()["models"][name]["state"]


def spec_of(archive, entry="{path: a.pt, class: 'mine:A'}"):
    archive.config(f"models: {{a: {entry}}}")
    return read_config(archive.folder, "model-config.yaml", lambda folder: {}).specs["a"]


def test_model_and_its_pipeline_recover_once_the_file_is_fixed(archive):
    archive.truncated("a.pt")
    archive.classes(
        "class Via(Model):\n    def inference(self, inputs): return self.uses['a'].inference(inputs)"
    )
    archive.config("models: {a: {path: a.pt}, via: {class: 'mine:Via', uses: [a]}}")
    client = archive.client()
    assert failure_of(client.post("via", json=[[1, 1]]))["kind"] == "upstream_failed"
    archive.scaler("a.pt", 4)
    eventually(lambda: state(client, "via") == "ready")
    assert client.post("via", json=[[1, 1]]).json() == [[4, 4]]
    assert client.get("_status").json()["models"]["a"]["failures"] == []


def test_class_recovers_once_its_source_is_fixed(archive):
    archive.classes("class A(Model):\n    def load(self): raise ValueError")
    archive.config("models: {a: {class: 'mine:A'}}")
    client = archive.client()
    assert state(client, "a") == "failed"
    archive.classes("class A(Model): pass")
    eventually(lambda: state(client, "a") == "ready")


def test_retryable_failure_is_retried_and_says_so(archive, tmp_path):
    archive.classes("""
        class A(Model):
            def load(self):
                torch.empty(1 if os.path.exists(self.options["room"]) else 2**60, dtype=torch.uint8)
    """)
    archive.config(f"models: {{a: {{class: 'mine:A', options: {{room: '{tmp_path}/room'}}}}}}")
    client = archive.client()
    assert client.post("a", json=[1]).headers["Retry-After"].isdecimal()
    (tmp_path / "room").touch()
    eventually(lambda: state(client, "a") == "ready")


def test_retries_are_bounded_and_then_follow_requests(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(backoff, "time", type("Clock", (), {"monotonic": lambda: now[0]}))
    plan, tries = retries.Retries(), []
    failures = [Failure("host_memory", "Full.", retryable=True)]
    plan.failed("a", failures)
    for now[0] in range(500):
        if now[0] == 400:
            plan.requested("a")
        if plan.take_due():
            tries.append(now[0])
            plan.failed("a", failures)
    assert tries == [1, 3, 7, 15, 31, 63, 400]


@pytest.mark.parametrize("ending", ["raise ValueError", "while True: time.sleep(0.01)"])
def test_failed_load_lets_go_of_what_it_took(archive, ending):
    archive.classes(f"""
        import weakref
        taken = []
        class A(Model):
            def load(self):
                self.big = local = torch.zeros(1000)
                taken.append(weakref.ref(local))
                {ending}
    """)
    archive.config("models: {a: {class: 'mine:A', load_timeout: 1}}")
    assert state(archive.client(), "a") == "failed"
    import mine

    [taken] = mine.taken
    eventually(lambda: taken() is None)


def test_native_output_of_a_load_names_its_failure_and_still_reaches_the_log(archive, capfd):
    archive.classes("""
        class A(Model):
            def load(self):
                os.write(2, b"ERROR  TDRV:dmem_alloc  Failed to alloc HOST memory: 2097152\\n")
                raise RuntimeError("Could not load the model status=4 message=Allocation Failure")
    """)
    archive.config("models: {a: {class: 'mine:A'}}")
    failure = failure_of(archive.client().post("a", json=[1]))
    assert (failure["kind"], failure["details"]["requested_bytes"]) == ("host_memory", 2097152)
    assert "TDRV:dmem_alloc" in capfd.readouterr().err


def test_a_marks_name_follows_content_and_not_place_or_time(archive, tmp_path):
    def of(folder, weights=b"1" * 5_000_000, source="A = 1", entry="{path: a.pt, class: 'mine:A'}"):
        one = Archive(tmp_path / folder)
        one.write("a.pt", weights)
        one.write("mine.py", source)
        return mark_of(spec_of(one, entry))

    first = of("here")
    time.sleep(0.01)
    assert of("there") == first
    changed = [
        of("a", weights=b"1" * 1_234_567 + b"2" + b"1" * 3_765_432),
        of("b", source="A = 2"),
        of("c", entry="{path: a.pt}"),
    ]
    assert first not in changed


def test_the_first_checks_error_gives_way_to_that_of_a_later_load(archive):
    archive.config("models: {a: {path: a.pt}}")
    client = archive.client()
    assert failure_of(client.post("a", json=[1, 1]))["kind"] == "artifact_missing"
    archive.truncated("a.pt")
    eventually(lambda: entry_of(client, "a")["failures"][0]["kind"] == "artifact_corrupt")
    assert len(entry_of(client, "a")["failures"]) == 1
