"""Registers each fault of the matrix under a plain handler, for the comparison in contributing/testing.md."""

import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

import requests

from tests.support.archives import Archive
from tests.support.faults import FAULTS, IMPORTS, cramped_host
from tests.support.torchserve import serve

HANDLER = """
from ts.torch_handler.base_handler import BaseHandler
class Plain(BaseHandler):
    path = Path({path!r})
    def load(self):
        {load}
    def initialize(self, context):
        self.model = self.load()
"""


def register(fault, server, home):
    """What the management API says of one synchronous registration."""
    path = home / f"{fault.name}.pt"
    if fault.file:
        fault.file(path)
    handler = home / f"plain_{fault.name}.py"
    load = fault.load or "return torch.jit.load(self.path)"
    handler.write_text(IMPORTS + HANDLER.format(path=str(path), load=load))
    archiver = [Path(sys.executable).with_name("torch-model-archiver"), "--model-name", fault.name, "-v", "1"]
    store = next(home.glob(".torchserve-*/store"))
    subprocess.run(
        [*archiver, "--handler", handler, "--export-path", store], env={"TMPDIR": home}, check=True
    )
    query = {"url": f"{fault.name}.mar", "initial_workers": 1, "synchronous": "true", "startup_timeout": 15}
    answer = requests.post(f"{server.management}/models", params=query, timeout=120)
    requests.delete(f"{server.management}/models/{fault.name}", timeout=120)
    if answer.ok:
        return "Loads, and is taken for healthy"
    return f"{answer.status_code} `{answer.json()['message'].partition(' for model')[0]}`"


def main():
    with ExitStack() as stack:
        home = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        archive = Archive(home / "archive")
        archive.scaler("healthy.pt")
        env, _ = stack.enter_context(cramped_host(home))
        server = stack.enter_context(
            serve(archive.folder, home, env=env, properties={"enable_model_api": "true"})
        )
        print("| Fault | loadbay | Restarts | Stock TorchServe |\n|---|---|---|---|")
        for fault in FAULTS:
            has_equal = not fault.entry.keys() - {"load_timeout"}
            stock = register(fault, server, home) if has_equal else "No such setting"
            print(f"| {fault.what} | `{fault.kind}` | {int(fault.fatal)} | {stock} |", flush=True)


if __name__ == "__main__":
    main()
