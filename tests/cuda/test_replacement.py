"""Replacing and evicting models on a real GPU, and the memory that comes back."""

import json

import pytest
import torch

from tests.support.archives import entry_of, eventually

WIDTH = 4096
SIZE = 4 * WIDTH**2


def factor(client, name):
    reply = client.post(name, json=[[1] * WIDTH])
    assert reply.status_code == 200, reply.text
    [value] = set(reply.json()[0])
    return value


def test_swap_frees_the_old_version_and_a_refused_one_leaves_nothing(archive):
    path = archive.scaler("net.pt", 2, WIDTH)
    archive.config(f"models: {{net: {{path: net.pt, warmup: {{shape: [1, {WIDTH}]}}}}}}")
    client = archive.client()
    assert (factor(client, "net"), entry_of(client, "net")["device"]) == (2, "cuda:0")
    allocated, reserved = torch.cuda.memory_allocated(), torch.cuda.memory_reserved()

    def holds_one_version():
        return (
            torch.cuda.memory_allocated() < allocated + SIZE // 2
            and torch.cuda.memory_reserved() < reserved + SIZE // 2
        )

    for new in (3, 4, 5):
        archive.scaler(".new.pt", new, WIDTH).replace(path)
        eventually(lambda new=new: factor(client, "net") == new)
        eventually(holds_one_version, 10)

    archive.scaler(".new.pt", 6, WIDTH + 1).replace(path)
    [warning] = eventually(lambda: entry_of(client, "net")["failures"])
    assert (warning["stage"], warning["severity"], factor(client, "net")) == ("warmup", "warning", 5)
    eventually(holds_one_version, 10)


@pytest.mark.whole_gpu
def test_lazy_models_take_turns_on_a_gpu_that_holds_one(archive, fresh_process):
    archive.scaler("a.pt", 2, 12_000)
    archive.scaler("b.pt", 3, 12_000)
    archive.config("models: {a: {path: a.pt, load: lazy}, b: {path: b.pt, load: lazy}}")
    said = fresh_process("""
        torch.ones(2, 2, device="cuda") @ torch.ones(2, 2, device="cuda")  # cuBLAS takes memory of its own
        ballast = torch.empty(torch.cuda.mem_get_info()[0] - (1000 << 20), dtype=torch.uint8, device="cuda")
        replies = [client.post(name, json=[[1] * 12_000]) for name in "aba"]
        assert all(reply.status_code == 200 for reply in replies), [reply.text[:900] for reply in replies]
        print([[reply.json()[0][0] for reply in replies], [entry_of(client, n)["evictions"] for n in "ab"]])
    """)
    assert json.loads(said) == [[2, 3, 2], [1, 1]]
