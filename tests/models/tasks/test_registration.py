import os
import sys
from typing import Annotated

import pytest
import torch
from pydantic import AfterValidator

import loadbay
from loadbay.checks.model_id import model_id
from loadbay.cli.json_schema import json_schema
from loadbay.models.tasks import Task, register
from loadbay.models.tasks.registry import TASKS
from loadbay.testing import Client
from tests.support.configs import read_config

THRESHOLD = f"{__name__}:Threshold"


class Threshold(Task):
    def preprocess(self, request):
        return torch.tensor(request.json(), dtype=torch.float32)

    def inference(self, module, inputs):
        return [module(one) for one in inputs]

    def postprocess(self, output):
        return {"above": (output > self.spec.task_keys["above"]).tolist(), "pid": os.getpid()}


@pytest.fixture(autouse=True)
def threshold(archive):
    def rules(spec):
        if spec.task_keys["above"] < 0:
            yield "above", "No score is negative."

    # Neither a local function nor a lambda can be pickled for an isolated model's process.
    rounded = Annotated[float, AfterValidator(lambda value: round(value, 3))]
    before = dict(TASKS)
    register("threshold", THRESHOLD, new_keys={"above": (rounded, 0.5)}, keys=("top_k",), rules=rules)
    archive.scaler("net.pt", 2)
    yield
    TASKS.clear()
    TASKS.update(before)


def read(archive, **entries):
    archive.config("models:\n" + "".join(f"  {k}: {{path: net.pt, {v}}}\n" for k, v in entries.items()))
    return read_config(archive.folder)


def test_new_task_reads_its_key_in_the_worker_and_in_a_process_of_its_own(archive):
    read(archive, here="task: threshold", apart="task: Threshold, above: 3, isolate: true")
    with Client(archive.folder) as client:
        here, apart = (client.post(name, json=[[1, 2]]).json() for name in ("here", "apart"))
    assert here == {"above": [[True, True]], "pid": os.getpid()}
    assert apart["above"] == [[False, True]]
    assert apart["pid"] != os.getpid()


@pytest.mark.parametrize(
    ("entry", "says"),
    [
        ("task: threshold, above: high", "`above` should be a valid number"),
        ("task: threshold, abov: 1", "Did you mean `above`?"),
        ("task: threshold, above: -1", "No score is negative."),
        ("task: treshold", "Did you mean `threshold`?"),
        ("above: 1", "Unknown key `above`."),
        ("top_k: 1", "or threshold, but this model's is tensor."),
        ("task: threshold, labels: [a]", "`labels` belongs to the task"),
        ("task: threshold, backend: deepspeed", "The backend deepspeed cannot run the task threshold."),
    ],
)
def test_entry_is_held_to_what_its_task_declares(archive, entry, says):
    [failure] = read(archive, good="task: threshold, top_k: 1", bad=entry).failures
    assert (failure.model, failure.where) == ("bad", "model-config.yaml:3")
    assert says in failure.message


def test_exception_in_a_rule_costs_its_own_entry_only(archive):
    register("faulty", THRESHOLD, rules=lambda spec: 1 / 0)
    config = read(archive, bad="task: faulty", good="task: tensor")
    [failure] = config.failures
    assert (failure.model, failure.where, list(config.specs)) == ("bad", "model-config.yaml:2", ["good"])
    assert "ZeroDivisionError" in failure.message


def test_check_names_a_missing_package_without_importing_the_task(archive):
    register("needy", "this:Task", requires={"no_such_module": "no-such-package"})
    read(archive, net="task: needy")
    [failure] = [one for one in loadbay.check(archive.folder).failures if one.model]
    assert failure.message == "The task needy needs no-such-package, which is not installed."
    assert "this" not in sys.modules


def test_another_value_of_a_new_key_makes_another_model(archive):
    specs = read(archive, a="task: threshold, above: 1", b="task: threshold, above: 2").specs
    assert model_id(specs["a"]) != model_id(specs["b"])


def test_required_key_is_required_of_its_own_task_only(archive):
    register("strict", THRESHOLD, new_keys={"level": (int, ...)})
    [failure] = read(archive, bad="task: strict", good="task: threshold").failures
    assert (failure.model, failure.message) == ("bad", "`level` is missing.")
    schema = json_schema()["$defs"]["ModelSpec"]
    assert "strict" in schema["properties"]["task"]["enum"]
    assert {"above", "level"} <= schema["properties"].keys()
    assert "required" not in schema


@pytest.mark.parametrize(
    ("name", "declared", "says"),
    [
        ("tensor", {}, "`tensor` is taken"),
        ("new", {"backends": ()}, "one or more of torchscript"),
        ("new", {"backends": ("absent",)}, "one or more of torchscript"),
        ("new", {"new_keys": {"size": (int, 1)}}, "`size` already has a meaning"),
        ("new", {"new_keys": {"folder": (str, "")}}, "`folder` already has a meaning"),
    ],
)
def test_registration_that_could_not_work_is_refused(name, declared, says):
    with pytest.raises(ValueError, match=says):
        register(name, THRESHOLD, **declared)
