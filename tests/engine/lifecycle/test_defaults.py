"""What would have been a wrong answer with status 200."""

import numpy
import pytest
import torch
from typer.testing import CliRunner

from loadbay.checks.model_id import model_id
from loadbay.cli import app
from tests.support.archives import entry_of, eventually, failure_of, zeroed
from tests.support.configs import read_config

DROPOUTS = """
    class Holder:
        def __init__(self): self.net = torch.nn.Dropout()

    GLOBAL = torch.nn.Dropout()

    class Keeps(Model):
        def load(self):
            way, layer = self.options["way"], torch.nn.Dropout()
            if way == "traced":
                layer = torch.jit.trace(layer, torch.ones(64), check_trace=False)
            if way == "set apart":
                layer = torch.nn.Sequential(layer).eval()
                layer[0].train()
            if way == "plain list":
                self.net = torch.nn.Identity()
                self.net.steps = [layer]
            ways = {"list": [layer], "object": Holder(), "global": None, "plain list": None}
            self.kept = (ways | {"closure": lambda x: layer(x), "method": layer.forward}).get(way, layer)

        def inference(self, inputs):
            layer = {"list": lambda: self.kept[0], "object": lambda: self.kept.net, "global": lambda: GLOBAL}
            layer["plain list"] = lambda: self.net.steps[0]
            layer = layer.get(self.options["way"], lambda: self.kept)()
            return [layer(torch.ones(64)).min().item() for _ in inputs]
"""


def test_a_module_that_a_class_keeps_is_put_in_eval_mode_or_refused_unless_it_is_meant_to_train(archive):
    archive.classes(DROPOUTS)
    ways = ["attribute", "list", "object", "global", "traced", "set apart", "plain list", "closure", "method"]
    entries = [f"{way[:3]}: {{class: 'mine:Keeps', options: {{way: {way}}}}}" for way in ways]
    entries += [
        f"on-{way[:3]}: {{class: 'mine:Keeps', training: true, options: {{way: {way}}}}}"
        for way in ["attribute", "traced"]
    ]
    torch.jit.script(torch.nn.Dropout()).save(str(archive.folder / "scripted.pt"))
    entries += ["file: {path: scripted.pt}", "on-file: {path: scripted.pt, training: true}"]
    archive.config(f"models: {{{', '.join(entries)}}}")
    client = archive.client()
    assert [
        client.post(name, json=[1]).json() for name in ("att", "lis", "obj", "glo", "pla", "clo", "met")
    ] == [1] * 7
    for name in ("tra", "set"):
        assert "training: true" in failure_of(client.post(name, json=[1]))["hint"]
    assert [client.post(name, json=[1]).json() for name in ("on-att", "on-tra")] == [0, 0]
    assert [min(client.post(name, json=[1] * 64).json()) for name in ("file", "on-file")] == [1, 0]


def test_a_class_that_seeds_a_shared_generator_in_a_request_is_isolated_first(archive):
    archive.classes("""
        import numpy, random

        class Seeds(Model):
            def load(self):
                torch.manual_seed(1)

            def inference(self, inputs):
                eval(self.options["call"])
                return [os.getpid() for _ in inputs]
    """)
    calls = {"a": "torch.manual_seed(7)", "b": "numpy.random.seed(7)", "c": "random.seed(7)", "d": "None"}
    archive.config(
        "models:\n"
        + "".join(f"  {n}: {{class: 'mine:Seeds', options: {{call: '{c}'}}}}\n" for n, c in calls.items())
    )
    client, before = archive.client(), numpy.random.get_state()[1].tolist()
    assert [client.post(name, json=[1]).status_code for name in calls] == [200] * 4
    assert [entry_of(client, name)["isolated"] for name in calls] == [True, True, True, False]
    assert (torch.initial_seed(), numpy.random.get_state()[1].tolist()) == (1, before)


def test_a_damaged_weight_is_refused_at_its_first_load_and_by_pack(archive, tmp_path):
    archive.write("a.pt", zeroed(archive.scaler("a.pt", width=8).read_bytes()))
    archive.config("models: {a: {path: a.pt}}")
    assert "CRC" in failure_of(archive.client().post("a", json=[1] * 8))["message"]
    packed = CliRunner().invoke(app, ["pack", str(archive.folder), "--export-path", str(tmp_path / "store")])
    assert (packed.exit_code, "CRC" in packed.output, (tmp_path / "store").exists()) == (1, True, False)


@pytest.mark.parametrize(
    "imports",
    [
        "from parts.limits import LIMIT",
        "try:\n    from parts.limits import LIMIT\nexcept ImportError:\n    LIMIT = 0",
        "import importlib\nLIMIT = importlib.import_module('parts.' + 'limits').LIMIT",
    ],
)
def test_an_edit_of_a_module_that_a_class_imports_is_a_new_revision(archive, imports):
    archive.write("parts/limits.py", "LIMIT = 1")
    archive.classes(
        f"{imports}\nclass Limit(Model):\n    def inference(self, inputs): return [LIMIT for _ in inputs]"
    )
    archive.config("models: {m: {class: 'mine:Limit', isolate: false}}")
    client = archive.client()
    first = client.post("m", json=[1]).headers["X-Model-Revision"]
    archive.write("parts/limits.py", "LIMIT = 22")
    eventually(lambda: client.post("m", json=[1]).json() == 22)
    assert client.post("m", json=[1]).headers["X-Model-Revision"] != first


@pytest.mark.parametrize(
    "config",
    [
        "model: {a: {path: a.pt, class: 'mine:A'}}",
        "Models: {a: {path: a.pt}}",
        "model: {path: a.pt}",
        "serve: [{path: a.pt}]",
        "class: 'mine:A'",
    ],
)
def test_entries_outside_models_are_an_error(archive, config):
    archive.scaler("a.pt")
    archive.config(config)
    assert "no `models` section" in failure_of(archive.client().post("a", json=[1, 1]))["message"]


def test_a_classs_options_are_read_as_yaml_1_2_or_refused(archive):
    archive.classes(
        "class Shows(Model):\n    def inference(self, inputs): return [self.options for _ in inputs]"
    )
    clear = "{rate: 1e-3, deep: [{up: +2E3}], flag: false, word: 'no', zip: '01234', zero: 0, half: 0.5}"
    unclear = ["{a: no}", "{a: [On]}", "{a: 01234}", "{a: 12:30}", "{yes: 1}"]
    entries = {"clear": clear} | {f"m{number}": options for number, options in enumerate(unclear)}
    archive.config(
        "models:\n" + "".join(f"  {n}: {{class: 'mine:Shows', options: {o}}}\n" for n, o in entries.items())
    )
    client = archive.client()
    wanted = {"rate": 0.001, "deep": [{"up": 2000}], "flag": False, "word": "no", "zip": "01234"}
    assert client.post("clear", json=[1]).json() == wanted | {"zero": 0, "half": 0.5}
    for number in range(len(unclear)):
        assert failure_of(client.post(f"m{number}", json=[1]))["where"] == f"model-config.yaml:{number + 3}"


@pytest.mark.parametrize(
    ("entry", "file"),
    [
        ("path: m.pt, task: image-classification", "index_to_name.json"),
        ("path: m.pt, task: text-embedding, tokenizer: tok/tokenizer.json", "tok/tokenizer_config.json"),
        ("path: m.pt, task: text-embedding, tokenizer: tok", "tok/spiece.model"),
        ("path: adapter, task: text-generation", "base/model.safetensors"),
    ],
)
def test_a_file_that_an_entry_only_implies_is_part_of_its_revision(archive, entry, file):
    archive.write("adapter/adapter_config.json", '{"base_model_name_or_path": "base"}')
    for name in ("m.pt", "tok/tokenizer.json", "base/config.json", file):
        archive.write(name, "{}")
    archive.config(f"models: {{m: {{{entry}}}}}")
    spec = read_config(archive.folder, "model-config.yaml", lambda _: {}).specs["m"]
    before = model_id(spec)
    archive.write(file, "[]")
    assert model_id(spec) != before
