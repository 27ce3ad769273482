"""Builds small archive folders from real modules."""

import io
import time
import zipfile
from contextlib import ExitStack
from textwrap import dedent

import torch

WARMUP = "{shape: [1, 2]}"


def scaler(factor, width=2):
    """A traced linear layer that multiplies its input by `factor`."""
    layer = torch.nn.Linear(width, width, bias=False)
    layer.weight.data = torch.eye(width) * factor
    return torch.jit.trace(layer.eval(), torch.zeros(1, width))


class Archive:
    def __init__(self, folder, clients=None):
        self.folder = folder
        self._clients = clients or ExitStack()
        folder.mkdir(parents=True, exist_ok=True)

    def write(self, name, content):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else dedent(content).lstrip("\n").encode())
        return path

    def config(self, text):
        return self.write("model-config.yaml", text)

    def classes(self, source, module="mine"):
        """Write a module of `Model` classes, with the usual imports."""
        imports = "import os, sys, time, torch\nfrom loadbay import BadRequest, Model, Request\n"
        return self.write(f"{module}.py", imports + dedent(source))

    def scaler(self, name, factor=2, width=2):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        scaler(factor, width).save(str(path))
        return path

    def replace(self, name, content):
        """By rename, with bytes or with a scaler of that factor."""
        new = self.write(".new", content) if isinstance(content, bytes) else self.scaler(".new.pt", content)
        new.replace(self.folder / name)

    def truncated(self, name):
        path = self.scaler(name)
        return self.write(name, path.read_bytes()[:-200])

    def client(self):
        from loadbay.testing import Client

        return self._clients.enter_context(Client(self.folder))


def failure_of(reply):
    """The first failure of a 503."""
    assert (reply.status_code, reply.json().get("type")) == (503, "ModelLoadFailure"), reply.text
    return reply.json()["failures"][0]


def eventually(condition, seconds=60):
    """The first true result of `condition`."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.05)
    return result


def entry_of(client, name):
    """A model's part of the report."""
    return client.get("_status").json()["models"][name]


def zeroed(content):
    """A model file with a part of its weights zeroed, and its headers sound."""
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        start = content.index(weights := archive.read(next(n for n in archive.namelist() if "/data/" in n)))
    return content[:start] + bytes(len(weights) // 2) + content[start + len(weights) // 2 :]
