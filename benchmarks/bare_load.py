"""Loads TorchScript files in this fresh process, and prints the time and private memory that it took.

python -m benchmarks.bare_load loadbay|stock FILE...
"""

import json
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import torch

from loadbay.checks.config_entries import read_config
from loadbay.config import CONFIG_NAME
from loadbay.models.backends.registry import named


def private_bytes() -> int:
    """Anonymous pages. Mapped weights are not among them unless something has written to them."""
    return int(Path("/proc/self/status").read_text().partition("RssAnon:")[2].split()[0]) * 1024


def loader(contender: str, file: str, scratch: Path):
    if contender == "stock":
        return partial(torch.jit.load, file)
    (scratch / CONFIG_NAME).write_text(json.dumps({"models": {"model": {"path": file}}}))
    spec = read_config(scratch, CONFIG_NAME, lambda folder: {}).specs["model"]
    return partial(named("torchscript").load, spec, torch.device("cpu"))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        loaders = [loader(sys.argv[1], file, Path(temporary)) for file in sys.argv[2:]]
        before, started = private_bytes(), time.perf_counter()
        modules = [load() for load in loaders]
        seconds = time.perf_counter() - started
        print(json.dumps({"seconds": seconds, "private_bytes": private_bytes() - before}))
