"""A compile takes about a minute, so `scripts/bench --aoti` runs the test that needs one."""

import json
import os
import platform
from zipfile import ZipFile

import pytest
import torch

from loadbay import check


class Swap(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("weight", torch.tensor([[0.0, 2.0], [2.0, 0.0]]))

    def forward(self, x):
        return x @ self.weight + 1


@pytest.mark.skipif(not os.environ.get("LOADBAY_TEST_AOTI"), reason="scripts/bench --aoti runs it")
def test_a_package_answers_and_refuses_what_it_was_not_compiled_for(archive):
    from torch._inductor import aoti_compile_and_package

    sizes = [{0: torch.export.Dim("rows", max=4)}]
    program = torch.export.export(Swap(), (torch.ones(3, 2),), dynamic_shapes=sizes)
    aoti_compile_and_package(program, package_path=str(archive.folder / "net.pt2"))
    assert check(archive.folder).ok
    client = archive.client()
    for rows in (1, 4):
        assert client.post("net", json=[[1, 2]] * rows).json() == [[5, 3]] * rows
    for body in ([[1, 2]] * 5, [[1]], [1, 2], [[[1], [2]]]):
        reply = client.post("net", json=body)
        assert reply.status_code == 400 and "float32 [1 to 4, 2]" in reply.json()["message"], reply.text
    entry = client.get("_status").json()["models"]["net"]
    assert (entry["warmup"], entry["bytes"]) == ("passed", entry["estimated_bytes"])


@pytest.mark.parametrize(
    ("facts", "keys", "kinds"),
    [
        ({"AOTI_MACHINE": platform.machine()}, "", []),
        ({"AOTI_MACHINE": "s390"}, "", ["device_unavailable"]),
        ({"AOTI_DEVICE_KEY": "cuda"}, "", ["device_unavailable"]),
        ({}, "optimize: true", ["config_invalid"]),
        ([], "", ["artifact_corrupt"]),
    ],
)
def test_the_check_reads_what_a_package_was_compiled_for(facts, keys, kinds, archive):
    with ZipFile(archive.folder / "net.pt2", "w") as package:
        package.writestr("net/archive_format", "pt2")
        for ending, content in {".so": "", ".cpp": "", "_metadata.json": json.dumps(facts)}.items():
            package.writestr(f"net/data/aotinductor/model/a.wrapper{ending}", content)
    archive.config(f"models: {{net: {{path: net.pt2, device: cpu, {keys}}}}}")
    assert [failure.kind for failure in check(archive.folder).failures] == kinds
