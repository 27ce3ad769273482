"""Placement, and parity with the CPU, on a real GPU."""

import io

import pytest
import torch
from PIL import Image

import loadbay
from tests.support.archives import WARMUP, failure_of
from tests.support.llms import tiny

WHERE = """
    class Where(Model):
        def inference(self, inputs):
            return [[str(self.device), str(inputs[0].device)]]

    class Own(Model):
        def load(self):
            return torch.nn.Linear(2, 1).cuda()

        def inference(self, inputs):
            return [self.module(one.cuda()).device.type for one in inputs]
"""


def devices(client):
    return {name: model.get("device") for name, model in client.get("_status").json()["models"].items()}


def test_cpu_and_gpu_models_share_a_worker(archive):
    archive.scaler("net.pt")
    archive.classes(WHERE)
    archive.config(f"""
        models:
          auto: {{path: net.pt, warmup: {WARMUP}}}
          cpu: {{path: net.pt, device: cpu}}
          cuda: {{path: net.pt, device: cuda}}
          first: {{path: net.pt, device: "cuda:0"}}
          absent: {{path: net.pt, device: "cuda:99"}}
          where: {{class: "mine:Where"}}
          own: {{class: "mine:Own", device: none}}
    """)
    client = archive.client()
    on_gpu = dict.fromkeys(["auto", "cuda", "first", "where"], "cuda:0")
    assert devices(client) == {**on_gpu, "cpu": "cpu", "absent": None, "own": "none"}
    for name in ("auto", "cpu", "cuda", "first"):
        assert client.post(name, json=[[1, 2]]).json() == [[2, 4]]
    assert client.post("where", json=[1]).json() == ["cuda:0", "cuda:0"]
    assert client.post("own", json=[1, 2]).text == "cuda"
    failure = failure_of(client.post("absent", json=[[1, 2]]))
    assert (failure["kind"], failure["stage"]) == ("device_unavailable", "check")
    planned = loadbay.check(archive.folder)["plan"]["models"]
    assert (planned["auto"]["device"], planned["cpu"]["device"]) == ("cuda", "cpu")


def test_language_model_on_the_cpu_creates_no_context(archive, fresh_process, llm_extra):
    tiny(archive.folder / "llm")
    archive.config("models: {chat: {path: llm, max_new_tokens: 2, device: cpu}}")
    said = fresh_process("""
        assert (reply := client.post("chat", "Hello")).status_code == 200, reply.text
        print(torch._C._cuda_hasPrimaryContext(0))
    """)
    assert said == "False"


@pytest.mark.parametrize(("device", "has_context"), [("cpu", False), ("auto", True)])
def test_only_a_gpu_model_creates_a_context(archive, fresh_process, device, has_context):
    archive.scaler("net.pt")
    archive.classes("class Broken(Model):\n    def load(self): raise ValueError")
    archive.config(f"""
        loadbay: {{device: {device}, allocator: {{max_split_size_mb: 128}}}}
        models:
          net: {{path: net.pt}}
          broken: {{class: "mine:Broken"}}
    """)
    said = fresh_process("""
        assert client.post("net", json=[[1, 2]]).json() == [[2, 4]]
        print(torch._C._cuda_hasPrimaryContext(0), torch.get_float32_matmul_precision())
    """)
    assert said == f"{has_context} highest"


def test_float32_answers_equal_the_cpus(archive):
    torch.manual_seed(0)
    dense = torch.nn.Sequential(torch.nn.Linear(512, 512), torch.nn.ReLU(), torch.nn.Linear(512, 64))
    torch.jit.trace(dense, torch.ones(1, 512)).save(str(archive.folder / "dense.pt"))
    archive.config("models: {gpu: {path: dense.pt}, cpu: {path: dense.pt, device: cpu}}")
    client, rows = archive.client(), torch.randn(64, 512).tolist()

    def gap():
        gpu, cpu = (torch.tensor(client.post(name, json=rows).json()) for name in ("gpu", "cpu"))
        return float((gpu - cpu).abs().max())

    assert gap() < 1e-5
    if torch.cuda.get_device_capability() >= (8, 0):
        torch.set_float32_matmul_precision("high")  # as BaseHandler leaves it
        try:
            assert gap() > 1e-4
        finally:
            torch.set_float32_matmul_precision("highest")


def test_image_is_classified_as_on_the_cpu(archive):
    torch.manual_seed(0)
    layers = torch.nn.Conv2d(3, 16, 3), torch.nn.ReLU(), torch.nn.Flatten(), torch.nn.Linear(16 * 30 * 30, 5)
    torch.jit.trace(torch.nn.Sequential(*layers), torch.ones(1, 3, 32, 32)).save(
        str(archive.folder / "net.pt")
    )
    entry = "path: net.pt, task: image-classification, size: 32"
    archive.config(f"models: {{gpu: {{{entry}}}, cpu: {{{entry}, device: cpu}}}}")
    Image.radial_gradient("L").save(picture := io.BytesIO(), "PNG")
    client = archive.client()
    gpu, cpu = (client.post(name, picture.getvalue()).json() for name in ("gpu", "cpu"))
    assert gpu == [{**one, "score": pytest.approx(one["score"], abs=1e-3)} for one in cpu]


def test_language_model_writes_what_it_does_on_the_cpu(archive, llm_extra):
    tiny(archive.folder / "llm")
    archive.config("models: {gpu: {path: llm}, cpu: {path: llm, device: cpu}}")
    client = archive.client()
    assert devices(client) == {"gpu": "cuda:0", "cpu": "cpu"}
    asked = {"prompt": "Once upon", "max_tokens": 16, "temperature": 0}
    gpu, cpu = (client.post("v1/completions", json={"model": name, **asked}) for name in ("gpu", "cpu"))
    assert gpu.json()["choices"] == cpu.json()["choices"]


@pytest.mark.whole_gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_worker_with_two_gpus_puts_a_model_on_the_emptier(archive):
    archive.scaler("net.pt")
    archive.config("{parallelType: tp, torchrun: {nproc-per-node: 2}, models: {net: {path: net.pt}}}")
    ballast = torch.empty(torch.cuda.mem_get_info(0)[0] // 10 * 9, dtype=torch.uint8, device="cuda:0")
    assert devices(archive.client()) == {"net": "cuda:1"}
    del ballast


def test_program_exported_on_the_cpu_moves_to_the_gpu(archive):
    class Shifted(torch.nn.Linear):
        def forward(self, x):
            return super().forward(x) + torch.arange(2)

    net, row = Shifted(2, 2).eval(), torch.tensor([[1.0, 2.0]])
    torch.export.save(torch.export.export(net, (row,)), archive.folder / "net.pt2")
    archive.config("models: {net: {path: net.pt2}}")
    client = archive.client()
    assert devices(client) == {"net": "cuda:0"}
    torch.testing.assert_close(torch.tensor(client.post("net", json=row.tolist()).json()), net(row))
