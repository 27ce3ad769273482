import sys

import pytest
import torch

from tests.support.archives import WARMUP, Archive, failure_of

PIPELINE = """
    class Both(Model):
        def load(self):
            assert all(peer.module is not None for peer in self.uses.values())

        def preprocess(self, request):
            return request

        def inference(self, inputs):
            return self.uses["triple"].inference(self.uses["double"].predict(inputs))

        def postprocess(self, output):
            return {self.options["key"]: output}
"""
CONFIG = """
    models:
      both: {class: "mine:Both", uses: [double, triple], options: {key: product}}
      double: {path: double.pt}
      triple: {path: triple.pt, load: lazy}
"""


def test_pipeline_loads_after_the_models_that_it_uses(archive):
    archive.scaler("double.pt", 2)
    archive.scaler("triple.pt", 3)
    archive.classes(PIPELINE)
    archive.config(CONFIG)
    assert archive.client().post("both", json=[[1, 2]]).json() == {"product": [[6, 12]]}


def test_pipeline_over_a_failed_model_names_it(archive):
    archive.scaler("double.pt")
    archive.classes(PIPELINE)
    archive.config(CONFIG)
    failure = failure_of(archive.client().post("both", json=[[1, 2]]))
    assert (failure["kind"], failure["details"]) == ("upstream_failed", {"upstream": "triple"})


def test_class_serves_an_eager_model_from_a_state_dict_in_eval_mode(archive):
    torch.save({"0.weight": torch.eye(2) * 5}, archive.folder / "weights.pth")
    archive.classes("""
        class Eager(Model):
            def load(self):
                net = torch.nn.Sequential(torch.nn.Linear(2, 2, bias=False), torch.nn.Dropout(0.99))
                net.load_state_dict(torch.load(self.path))
                return net.to(self.device)
    """)
    archive.config("models: {eager: {class: 'mine:Eager', path: weights.pth}}")
    client = archive.client()
    assert client.post("eager", json=[[1, 2]]).json() == [[5, 10]]
    assert client.get("_status").json()["models"]["eager"]["bytes"] == 16


def test_two_archives_may_each_have_a_module_of_one_name(archive, tmp_path):
    replies = []
    for one in (archive, Archive(tmp_path / "other")):
        one.write("facts.py", f"NAME = {one.folder.name!r}")
        one.classes("import facts\nclass Who(Model):\n    def postprocess(self, output): return facts.NAME")
        one.config("models: {who: {class: 'mine:Who'}}")
        with one.client() as client:
            replies.append(client.post("who", json=[1]).text)
    assert replies == ["archive", "other"]


def test_file_named_like_a_standard_module_is_told_so(archive, monkeypatch):
    monkeypatch.setattr("sys.path", list(sys.path))  # Spawned processes would inherit the folder.
    archive.classes("class Mine(Model): pass", module="tokenize")
    archive.config("models: {a: {class: 'tokenize:Mine'}}")
    assert "Rename the file" in failure_of(archive.client().post("a", json=[1]))["message"]


def served(archive, methods, name="mine:Mine"):
    archive.scaler("double.pt")
    archive.classes("class Mine(Model):\n" + "".join(f"    def {method}\n" for method in methods))
    archive.config(f"models:\n  a: {{class: '{name}', path: double.pt, warmup: {WARMUP}}}")
    return archive.client().post("a", json=[[1, 2]])


@pytest.mark.parametrize(
    "methods",
    [
        ["load(self): torch.jit.load(self.path)"],
        ["load(self): super().load()", "postprocess(self, output): return output.tolist()"],
        ["load(self): self.net = torch.jit.load(self.path)"],
    ],
)
def test_load_that_forgets_its_return_fails_and_does_not_echo_requests(archive, methods):
    failure = failure_of(served(archive, methods))
    assert (failure["kind"], failure["where"]) == ("config_invalid", "model-config.yaml:2")
    assert "returned nothing" in failure["message"]


@pytest.mark.parametrize(
    "step",
    ["postprocess(self, output): return self.net(output)", "inference(self, xs): return map(self.net, xs)"],
)
def test_class_may_keep_its_module_for_a_step_of_its_own(archive, step):
    assert served(archive, ["load(self): self.net = super().load()", step]).json() == [[2, 4]]


def test_inference_that_miscounts_at_warm_up_is_told_to_return_a_list(archive):
    failure = failure_of(served(archive, ["inference(self, inputs): return inputs[0], inputs[0]"]))
    assert (failure["kind"], failure["stage"]) == ("config_invalid", "warmup")
    assert "Return a list" in failure["hint"]


def test_unknown_error_in_a_class_is_placed_at_its_line(archive):
    failure = failure_of(served(archive, ["load(self): self.fail()", "fail(self): int('x')"]))
    assert failure["hint"].startswith("See mine.py:5.")


def test_colours_are_left_out_of_a_cause(archive):
    failure = failure_of(served(archive, ["load(self): raise ValueError('\\x1b[1mbold\\x1b[0m')"]))
    assert failure["cause"] == "ValueError: bold"


def test_class_may_be_named_by_its_file(archive):
    assert served(archive, ["load(self): return super().load()"], "mine.py:Mine").json() == [[2, 4]]
