"""Really running out of a GPU's memory. These tests fill the first GPU, which should be idle."""

import json

import pytest
import torch

from tests.support.archives import failure_of

pytestmark = pytest.mark.whole_gpu

MIB = 1 << 20
CLASSES = """
    def take(size):
        return torch.empty(int(size), dtype=torch.uint8, device="cuda")

    class Huge(Model):
        def load(self):
            return take(2 * torch.cuda.mem_get_info()[1])

    class Hog(Model):
        def load(self):
            self.ballast = take(torch.cuda.mem_get_info()[0] - (400 << 20))

    class Hungry(Model):
        def load(self):
            self.room = torch.cuda.mem_get_info()[0]

        def preprocess(self, request):
            return float(request.text)

        def inference(self, shares):
            take(self.room * sum(shares))
            return [len(shares)] * len(shares)

    class Comb(Model):
        '''Leaves most of the GPU idle, in blocks that each have a small tensor at one end.'''

        def load(self):
            self.block = torch.cuda.mem_get_info()[0] // 9 >> 21 << 21  # in whole pages of 2 MiB
            blocks = [take(self.block) for _ in range(8)]
            self.teeth = []
            while blocks:
                blocks.pop()
                gap = take(self.block - (32 << 20))
                self.teeth.append((gap, take(32 << 20)))
            self.teeth = [tooth for _, tooth in self.teeth]

    class Wide(Model):
        def load(self):
            self.weights = take(3 * self.uses["comb"].block)
"""


def test_model_too_big_fails_alone_with_the_numbers(archive):
    archive.scaler("net.pt")
    archive.classes(CLASSES)
    archive.config("models: {net: {path: net.pt}, huge: {class: 'mine:Huge'}}")
    client = archive.client()
    failure = failure_of(client.post("huge", json=[1]))
    details, total = failure["details"], torch.cuda.mem_get_info()[1]
    assert (failure["kind"], details["fragmented"]) == ("device_memory", False)
    assert details["requested_bytes"] > details["total_bytes"] > details["free_bytes"] > 0
    assert details["reserved_bytes"] > 0 and abs(details["total_bytes"] - total) < 16 * MIB
    assert details["held_bytes"] == {"net": 16}
    assert client.post("net", json=[[1, 2]]).json() == [[2, 4]]


def test_file_that_cannot_fit_is_refused_and_names_who_holds_the_gpu(archive, fresh_process):
    archive.scaler("big.pt", width=12_000)
    archive.classes(CLASSES)
    archive.config("models: {hog: {class: 'mine:Hog'}, big: {path: big.pt, load: lazy}}")
    failure = json.loads(fresh_process("print(client.post('big', json=[1]).text)"))["failures"][0]
    details = failure["details"]
    assert (failure["kind"], details["requested_bytes"]) == ("device_memory", 4 * 12_000**2)
    assert details["total_bytes"] > details["reserved_bytes"] >= details["held_bytes"]["hog"] > 400 * MIB
    assert "cuda:0 holds hog" in failure["message"]


def test_batch_too_big_is_halved_and_a_request_too_big_fails_alone(archive):
    archive.scaler("net.pt")
    archive.classes(CLASSES)
    archive.config("models: {net: {path: net.pt}, hungry: {class: 'mine:Hungry'}}")
    client = archive.client()
    assert [reply.text for reply in client.batch([("hungry", "0.4")] * 8)] == ["2"] * 8
    reply = client.post("hungry", "1.5")
    [failure] = reply.json()["failures"]
    assert (reply.status_code, failure["kind"]) == (500, "device_memory")
    assert failure["details"]["held_bytes"] == {"net": 16}
    assert client.post("net", json=[[1, 2]]).json() == [[2, 4]]


def test_fragmented_pool_is_named_and_its_hint_cures_it(archive, fresh_process):
    archive.classes(CLASSES)
    models = "models: {comb: {class: 'mine:Comb'}, wide: {class: 'mine:Wide', uses: comb}}"
    ask = "print(client.get('_ready/wide').text)"
    archive.config(models)
    failure = json.loads(fresh_process(ask))["failures"][0]
    assert (failure["kind"], failure["details"]["fragmented"]) == ("device_memory", True)
    assert failure["details"]["held_bytes"] == {"comb": 8 * 32 * MIB}
    assert "PYTORCH_CUDA_ALLOC_CONF" in failure["hint"]

    archive.config(f"{failure['hint'].split('`')[1]}\n{models}")
    assert json.loads(fresh_process(ask)) == {"ready": True}


def test_setting_that_torch_refuses_fails_every_model(archive, fresh_process):
    archive.scaler("net.pt")
    archive.config("{loadbay: {allocator: {no_such_setting: 1}}, models: {net: {path: net.pt}}}")
    failures = json.loads(fresh_process("print(client.post('net', json=[1]).text)"))["failures"]
    assert [(f["kind"], "no_such_setting" in f["cause"]) for f in failures] == [("config_invalid", True)]
