"""Modules as people export them, served through the test client."""

from base64 import b64encode

import pytest
import torch
from torch import Tensor, nn

from loadbay import Request
from loadbay.cli.load_check import load_each
from tests.models.tasks.test_image import PHOTO
from tests.models.tasks.test_image import saved as image_file
from tests.models.tasks.test_text import FILES, WORDS
from tests.support.archives import entry_of, failure_of
from tests.support.configs import inspect
from tests.support.scripted import saved

pytestmark = pytest.mark.filterwarnings("ignore")
PNG, OTHER_PNG = image_file(PHOTO), image_file(PHOTO.rotate(180))
TENSOR = "task: tensor"
IMAGE = "task: image-classification, size: 8"
TEXT = "task: text-classification, tokenizer: tokenizer.json"
PIXELS = torch.ones(1, 3, 8, 8)


def classifier(*last, classes=3):
    """Its logits are small, so that they lie between 0 and 1 as scores do."""
    torch.manual_seed(0)
    linear = nn.Linear(3 * 8 * 8, classes)
    linear.weight.data /= 20
    linear.bias.data = torch.linspace(0.3, 0.7, classes)
    return nn.Sequential(nn.Flatten(), linear, *last).eval()


def scripted(module, folder, example=PIXELS):
    return f"path: {saved(module, folder / 'm.pt').name}"


def traced(module, folder, example=PIXELS):
    return scripted(torch.jit.trace(module, (example,), strict=False), folder)


def frozen(module, folder, example=PIXELS):
    return scripted(torch.jit.freeze(torch.jit.trace(module, (example,))), folder)


def exported(module, folder, example=PIXELS):
    torch.export.save(torch.export.export(module, (example,)), folder / "m.pt2")
    return "path: m.pt2"


def eager(module, folder, example=PIXELS):
    torch.save(module, folder / "m.pt")
    (folder / "whole.py").write_text(
        "import torch, loadbay\nclass Whole(loadbay.Model):\n"
        "    def load(self): return torch.load(self.path, weights_only=False)\n"
    )
    return "path: m.pt, class: 'whole:Whole'"


def serving(archive, *keys, more=""):
    archive.write("tokenizer.json", FILES["tokenizer.json"])
    archive.config(f"models:\n  m: {{{', '.join(keys)}}}\n  {more}")
    return archive.client()


def scores(reply):
    assert reply.status_code == 200, reply.text
    return [one["score"] for one in sorted(reply.json(), key=lambda one: one["label"])]


@pytest.fixture(scope="module")
def pixels(assemble):
    task, _ = assemble(None, task="image-classification", size=8)
    return task.preprocess(Request(PNG))[None]


class Named(nn.Module):
    __constants__ = ("key",)

    def __init__(self, key):
        super().__init__()
        self.net, self.key = classifier(), key

    def forward(self, x):
        logits = self.net(x)
        return {"gate": logits.sigmoid().reshape(-1, 3), self.key: logits}


@pytest.mark.parametrize(
    ("save", "module", "finish"),
    [
        (traced, classifier(nn.Softmax(1)), nn.Identity()),
        (traced, classifier(nn.Sigmoid()), nn.Identity()),
        (exported, classifier(nn.Sigmoid()), nn.Identity()),
        (eager, classifier(nn.Sigmoid(), classes=1), nn.Identity()),
        (scripted, classifier(nn.LogSoftmax(1)), torch.exp),
        (scripted, classifier(), nn.Softmax(1)),
        (eager, classifier(classes=1), torch.sigmoid),
        (scripted, Named("logits"), lambda output: output["logits"].softmax(1)),
        (eager, Named("logits"), lambda output: output["logits"].softmax(1)),
        (scripted, Named("other"), lambda output: output["gate"]),
    ],
)
def test_a_classifier_gets_an_activation_only_if_it_has_none(archive, pixels, save, module, finish):
    client = serving(archive, save(module, archive.folder), IMAGE)
    assert scores(client.post("m", PNG)) == pytest.approx(finish(module(pixels))[0].tolist(), abs=1e-6)


@pytest.mark.parametrize(
    ("last", "wanted"), [("Softmax", [0.5, 0.5]), ("Sigmoid", [0.598688] * 2), ("Abs", [0.5, 0.5])]
)
def test_an_onnx_classifier_keeps_its_own_scores(archive, last, wanted):
    from tests.support.onnx_graphs import graph, save

    nodes = f"flat = Flatten(x)  logits = Gemm(flat, w, b)  scores = {last}(logits)  y = Identity(scores)"
    net = graph(
        f"(float[n, 3, 8, 8] x) => (float[n, 2] y) {{ {nodes} }}",
        w=torch.zeros(192, 2),
        b=torch.full([2], 0.4),
    )
    save(net, archive.folder / "m.onnx")
    assert scores(serving(archive, "path: m.onnx", IMAGE).post("m", PNG)) == pytest.approx(wanted, abs=1e-6)


class Words(nn.Module):
    def __init__(self, last):
        super().__init__()
        self.table, self.last = nn.Embedding(len(WORDS), 2), last
        self.table.weight.data[WORDS.index("a")] = torch.tensor([0.25, 0.75])

    def forward(self, input_ids):
        return self.last(self.table(input_ids[:, 0]))


@pytest.mark.parametrize(
    ("last", "wanted"),
    [
        (nn.Softmax(1), [0.37754, 0.62246]),
        (nn.Identity(), [0.37754, 0.62246]),
        (nn.Sigmoid(), [0.56218, 0.67918]),
    ],
)
def test_logits_that_add_up_to_one_by_chance_are_still_logits(archive, last, wanted):
    torch.manual_seed(0)
    client = serving(archive, scripted(Words(last), archive.folder), TEXT)
    assert scores(client.post("m", "a")) == pytest.approx(wanted, abs=1e-5)


@pytest.mark.parametrize(
    ("save", "dtype"),
    [
        (traced, torch.half),
        (frozen, torch.half),
        (exported, torch.half),
        (eager, torch.bfloat16),
        (traced, torch.double),
    ],
)
def test_an_image_is_cast_to_the_type_of_the_weights(archive, pixels, save, dtype):
    module = classifier(nn.Softmax(1)).to(dtype)
    client = serving(archive, save(module, archive.folder, PIXELS.to(dtype)), IMAGE)
    assert scores(client.post("m", PNG)) == pytest.approx(module(pixels.to(dtype))[0].tolist(), abs=1e-6)


class Scales(nn.Module):
    def __init__(self):
        super().__init__()
        self.factor = nn.Parameter(torch.ones(2).half())

    def forward(self, x):
        return x * self.factor


def test_a_tensor_is_cast_only_for_a_module_that_needs_it(archive):
    linear = nn.Linear(2, 1, bias=False).half()
    linear.weight.data.fill_(2)
    saved(Scales(), archive.folder / "scales.pt")
    client = serving(archive, scripted(linear, archive.folder), more="scales: {path: scales.pt}")
    assert client.post("m", json=[[1, 2, 3]]).status_code == 400
    assert client.post("m", json=[[1, 2]]).json() == [[6]]
    assert "out of range for the model's float16" in client.post("m", json=[[1e6, 2]]).json()["message"]
    assert client.post("scales", json=[1e6, 2049]).json() == [1e6, 2049]


class Detector(nn.Module):
    def forward(self, images: list[Tensor]):
        return [image.sum() for image in images]


class Encoder(nn.Module):
    @torch.jit.export
    def encode(self, x):
        return x + 1


class ReadsText(nn.Module):
    def forward(self, x, mode: str):
        return x if mode == "same" else -x


class TakesNothing(nn.Module):
    def forward(self):
        return torch.ones(1)


class TwoImages(nn.Module):
    def forward(self, left, right):
        return left - right


@pytest.mark.parametrize(
    ("task", "save", "module", "says"),
    [
        (TENSOR, scripted, Detector(), "forward(images: List[Tensor])"),
        (IMAGE, scripted, Detector(), "forward(images: List[Tensor])"),
        (TENSOR, exported, Detector(), "forward(images: List[Tensor])"),
        (TEXT, scripted, ReadsText(), "forward(x: Tensor, mode: str)"),
        (TENSOR, scripted, ReadsText(), "forward(x: Tensor, mode: str)"),
        (TEXT, eager, TakesNothing(), "forward()"),
        (TENSOR, scripted, Encoder(), "Its methods are `encode`"),
        (IMAGE, eager, Encoder(), "Its methods are `encode`"),
    ],
)
def test_a_module_that_its_task_cannot_call_fails_at_load(archive, task, save, module, says):
    failure = failure_of(serving(archive, save(module, archive.folder, [PIXELS]), task).post("m", json=[1]))
    assert (failure["stage"], says in failure["message"], "`class`" in failure["hint"]) == (
        "load",
        True,
        True,
    )


def test_an_image_model_cannot_need_a_second_input(archive):
    client = serving(archive, scripted(TwoImages(), archive.folder), IMAGE, more="t: {path: m.pt}")
    assert "gives it one tensor" in failure_of(client.post("m", PNG))["message"]
    assert client.post("t", json={"left": [3], "right": [1]}).json() == [2]


def test_a_state_dict_in_place_of_a_module_fails_at_load(archive):
    client = serving(archive, eager(classifier().state_dict(), archive.folder))
    assert "load_state_dict" in failure_of(client.post("m", json=[1]))["hint"]


def test_a_class_or_a_pipeline_may_call_the_module_in_its_own_way(archive):
    saved(Detector(), archive.folder / "detector.pt")
    archive.classes("""
        class Lists(Model):
            def preprocess(self, request): return [torch.tensor(one) for one in request.json()]
        class Encodes(Model):
            def inference(self, inputs): return [self.uses["m"].module.encode(one) for one in inputs]
    """)
    more = "lists: {path: detector.pt, class: 'mine:Lists'}\n  encodes: {class: 'mine:Encodes', uses: m}"
    client = serving(archive, scripted(Encoder(), archive.folder), more=more)
    assert client.post("lists", json=[[1, 2], [3]]).json() == [3, 3]
    assert client.post("encodes", json=[1]).json() == [2]
    assert [one["severity"] for one in entry_of(client, "m")["failures"]] == ["warning"]


@pytest.mark.parametrize(
    ("names", "says"), [('["a", "b"]', "has 2 labels, but the model scores 3"), ("{,}", "cannot be read")]
)
def test_an_unused_index_to_name_gets_a_warning(archive, names, says):
    archive.write("index_to_name.json", names)
    entry = entry_of(serving(archive, scripted(classifier(), archive.folder), IMAGE), "m")
    [warning] = entry["failures"]
    assert (entry["state"], warning["severity"]) == ("ready", "warning")
    assert f"index_to_name.json {says}" in warning["message"]


def test_a_check_that_loads_reports_the_warnings_of_the_load(archive):
    archive.write("index_to_name.json", '["a"]')
    archive.config(f"models: {{m: {{{scripted(classifier(), archive.folder)}, {IMAGE}}}}}")
    [warning] = load_each(inspect(archive.folder))
    assert (warning.model, warning.severity, "has 1 labels" in warning.message) == ("m", "warning", True)


def test_a_second_input_is_refused_and_a_note_is_not(archive):
    archive.scaler("t.pt")
    archive.classes("""
        class Both(Model):
            def preprocess(self, request):
                return super().preprocess(request) - super().preprocess(Request(request.files["data2"]))
    """)
    keys = scripted(classifier(), archive.folder), IMAGE
    client = serving(
        archive, *keys, more=f"t: {{path: t.pt}}\n  both: {{{', '.join(keys)}, class: 'mine:Both'}}"
    )
    first, second = b64encode(PNG).decode(), b64encode(OTHER_PNG).decode()
    for name, request in [
        ("m", {"files": {"data": PNG, "data2": OTHER_PNG}}),
        ("m", {"files": {"data": PNG, "copy": PNG}}),
        ("m", {"files": {"image": PNG, "data": OTHER_PNG}}),
        ("m", {"data": {"data": first, "mask": second}}),
        ("m", {"json": {"image": first, "right": second}}),
        ("m", {"json": {"inputs": {"image": first, "others": [second]}}}),
        ("t", {"files": {"data": "[[1, 2]]", "more": "[[3, 4]]"}}),
    ]:
        reply = client.post(name, **request)
        assert (reply.status_code, "would ignore" in reply.text) == (400, True), request.keys()
    wanted = client.post("m", PNG).json()
    assert client.post("m", files={"data": PNG, "id": "x" * 400}).json() == wanted
    assert client.post("m", json={"image": first, "request_id": 7}).json() == wanted
    assert client.post("t", files={"data": "[[1, 2]]", "user": "x"}).json() == [[2, 4]]
    assert client.post("both", files={"data": PNG, "data2": OTHER_PNG}).status_code == 200
