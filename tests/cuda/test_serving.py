"""Queues and isolated models on a real GPU."""

import os

import pytest
import torch

from tests.support.archives import entry_of, eventually
from tests.support.llms import tiny

GIB = 1 << 30
CLASSES = """
    import ctypes, threading
    meeting = threading.Barrier(2)

    class Meets(Model):
        '''Its calls end only while another model's call is running.'''

        def inference(self, inputs):
            meeting.wait(30)
            outputs = super().inference(inputs)
            meeting.wait(30)
            return list(outputs)

    class Risky(Model):
        def load(self):
            self.ballast = torch.empty(4 << 30, dtype=torch.uint8, device=self.device)

        def preprocess(self, request):
            return request.text

        def inference(self, inputs):
            if "segfault" in inputs:
                ctypes.string_at(0)
            if "hang" in inputs:
                torch.cuda._sleep(10**11)
                torch.cuda.synchronize()
            return [[os.getpid(), str(self.ballast.device)] for _ in inputs]

    class Via(Model):
        def inference(self, inputs):
            outputs = self.uses["net"].inference([one + 1 for one in inputs])
            return [
                [(out + one).tolist(), str(one.device), str(out.device), os.getpid()]
                for one, out in zip(inputs, outputs)
            ]
"""


def test_two_models_compute_at_once_and_each_request_gets_its_own_answer(archive):
    archive.scaler("a.pt", 2, width=1024)
    archive.scaler("b.pt", 3, width=1024)
    archive.classes(CLASSES)
    archive.config("""
        models:
          a: {path: a.pt}
          b: {path: b.pt}
          meets_a: {path: a.pt, class: "mine:Meets"}
          meets_b: {path: b.pt, class: "mine:Meets"}
    """)
    client = archive.client()
    assert {entry_of(client, name)["device"] for name in ("a", "b", "meets_a", "meets_b")} == {"cuda:0"}
    for turn in range(10):
        names = ["meets_a", "meets_b", *["a", "b"] * 16]
        asked = [(name, torch.arange(1024.0)[None] + 100 * turn + n) for n, name in enumerate(names)]
        replies = client.batch([(name, row.tolist()) for name, row in asked])
        expected = [(row * (2 if name.endswith("a") else 3)).tolist() for name, row in asked]
        assert [reply.json() for reply in replies] == expected


@pytest.mark.whole_gpu
def test_crash_and_hung_kernel_cost_an_isolated_model_alone_and_its_memory_returns(archive):
    archive.scaler("net.pt")
    archive.classes(CLASSES)
    archive.config("models: {net: {path: net.pt}, risky: {class: 'mine:Risky', isolate: true, timeout: 5}}")
    client = archive.client()
    pids, free = {os.getpid()}, torch.cuda.mem_get_info()[0]

    def answers_from_a_new_process():
        pid, device = client.post("risky", "hi").json()
        assert (pid in pids, device) == (False, "cuda:0")
        pids.add(pid)

    answers_from_a_new_process()
    for fault, error in [("segfault", "ModelCrashed"), ("hang", "InferenceTimeout")]:
        failed, beside = client.batch([("risky", fault), ("net", [[1, 2]])])
        assert (failed.json()["type"], beside.json()) == (error, [[2, 4]])
        answers_from_a_new_process()
    eventually(lambda: torch.cuda.mem_get_info()[0] > free - GIB, 20)
    assert entry_of(client, "net")["failures"] == []
    client.close()
    eventually(lambda: torch.cuda.mem_get_info()[0] > free + 3 * GIB, 20)


@pytest.mark.parametrize("isolated", ["net", "via"])
def test_pipeline_passes_cuda_tensors_between_processes(archive, isolated):
    archive.scaler("net.pt")
    archive.classes(CLASSES)
    net, via = (name == isolated for name in ("net", "via"))
    archive.config(f"""
        models:
          net: {{path: net.pt, isolate: {net}}}
          via: {{class: "mine:Via", uses: net, isolate: {via}}}
    """)
    client = archive.client()
    *answer, pid = client.post("via", json=[[1, 2]]).json()
    assert answer == [[[5, 8]], "cuda:0", "cuda:0"]
    assert (entry_of(client, "net")["isolated"], pid != os.getpid()) == (net, via)


def test_isolated_language_model_writes_what_it_does_in_the_worker(archive, llm_extra):
    tiny(archive.folder / "llm")
    entry = "path: llm, max_new_tokens: 8"
    archive.config(f"models: {{inside: {{{entry}}}, apart: {{{entry}, isolate: true}}}}")
    client = archive.client()
    inside, apart = client.batch([("inside", "Hi"), ("apart", "Hi")])
    assert (apart.status_code, apart.text) == (200, inside.text)
    assert entry_of(client, "apart").items() >= {"isolated": True, "device": "cuda:0"}.items()
