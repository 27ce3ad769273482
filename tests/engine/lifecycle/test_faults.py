"""Each load fault is named, and its neighbour answers."""

import pytest
import torch

from tests.support.archives import WARMUP, failure_of


def beside_a_healthy_model(archive, entry):
    archive.scaler("good.pt")
    archive.config(f"models:\n  bad: {entry}\n  good: {{path: good.pt}}\n")
    client = archive.client()
    assert client.post("good", json=[[1, 2]]).json() == [[2, 4]]
    assert client.get("_status").json()["state"] == "degraded"
    failure = failure_of(client.post("bad", json=[[1, 2]]))
    assert (failure["model"], failure["where"]) == ("bad", "model-config.yaml:2")
    assert "Traceback" not in str(failure)
    return failure


def test_missing_file_fails_alone(archive):
    assert beside_a_healthy_model(archive, "{path: gone.pt}")["kind"] == "artifact_missing"


def test_truncated_file_fails_alone(archive):
    archive.truncated("bad.pt")
    assert beside_a_healthy_model(archive, "{path: bad.pt}")["kind"] == "artifact_corrupt"


@pytest.mark.parametrize("entry", ["{path: bad.pt}", "{path: bad.pt, class: 'mine:Plain'}"])
def test_state_dict_is_the_wrong_format_unless_a_class_loads_it(archive, entry):
    torch.save(torch.nn.Linear(2, 2).state_dict(), archive.folder / "bad.pt")
    archive.classes("class Plain(Model): pass")
    assert beside_a_healthy_model(archive, entry)["kind"] == "artifact_format"


@pytest.mark.parametrize(
    ("body", "kind"),
    [
        ("torch.empty(2**60, dtype=torch.uint8)", "host_memory"),
        ("bytearray(2**60)", "host_memory"),
        ("import absent_package", "dependency_missing"),
        ("from torch import absent_name", "version_mismatch"),
        ("open('absent.txt')", "artifact_missing"),
        ("torch.nn.Linear(2, 2, device='meta').to('cpu')", "meta_tensor"),
        ("return torch.nn.Linear(2, 2, device='meta')", "meta_tensor"),
        ("self.head = torch.nn.Linear(2, 2, device='meta')", "meta_tensor"),
        ("torch.nn.Linear(2, 2).load_state_dict({})", "weights_mismatch"),
        ("sys.exit(3)", "unknown"),
        ("raise KeyboardInterrupt", "unknown"),
        ("raise ValueError('\\ud800 is no character')", "unknown"),
    ],
)
def test_whatever_a_load_raises_becomes_a_failure(archive, body, kind):
    archive.classes(f"class Bad(Model):\n    def load(self):\n        {body}\n")
    failure = beside_a_healthy_model(archive, "{class: 'mine:Bad'}")
    assert (failure["kind"], failure["stage"]) == (kind, "load")


def test_allocation_failure_gives_its_size(archive):
    archive.classes("class Bad(Model):\n    def load(self): torch.empty(2**60, dtype=torch.uint8)")
    assert beside_a_healthy_model(archive, "{class: 'mine:Bad'}")["details"]["requested_bytes"] == 2**60


def test_model_that_cannot_answer_its_sample_fails_at_warm_up(archive):
    archive.scaler("bad.pt", width=3)
    assert beside_a_healthy_model(archive, f"{{path: bad.pt, warmup: {WARMUP}}}")["stage"] == "warmup"


@pytest.mark.parametrize("name", ["Absent", "NotAModel"])
def test_class_must_be_a_model_that_exists(archive, name):
    archive.classes("class NotAModel: pass")
    assert beside_a_healthy_model(archive, f"{{class: 'mine:{name}'}}")["kind"] == "config_invalid"


@pytest.mark.parametrize(
    "config", ["- a list", "models: 3", "loadbay: {on_failur: exit}\nmodels: {a: {path: a.pt}}"]
)
def test_invalid_config_leaves_a_worker_that_says_why(archive, config):
    archive.scaler("a.pt")
    archive.config(config)
    client = archive.client()
    report = client.get("_status").json()
    assert (report["state"], report["failures"][0]["kind"]) == ("failed", "config_invalid")
    for route in ("a", "_ready", "_ready/a"):
        assert failure_of(client.post(route, json=[[1, 2]]))["kind"] == "config_invalid"


def test_on_failure_exit_fails_the_registration_for_required_models_only(archive):
    archive.scaler("a.pt")
    config = "loadbay: {on_failure: exit}\nmodels: {a: {path: a.pt}, b: {path: gone.pt, required: %s}}"
    archive.config(config % "false")
    assert archive.client().get("_ready").status_code == 200
    archive.config(config % "true")
    with pytest.raises(RuntimeError, match="b failed"):
        archive.client()


def test_check_that_raises_costs_one_model(archive):
    assert "too long" in beside_a_healthy_model(archive, f"{{path: {'x' * 300}}}")["cause"]
