import gc
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path
from textwrap import dedent

import pytest
import torch

OPENING = """
from pathlib import Path
import torch
from loadbay.testing import Client
from tests.support.archives import Archive, entry_of, eventually
archive = Archive(Path({folder!r}))
client = Client(archive.folder)
"""


@pytest.fixture(autouse=True)
def clean_gpu():
    if not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")
    gc.collect()
    torch.cuda.empty_cache()


@pytest.fixture
def llm_extra():
    if not (find_spec("deepspeed") and find_spec("transformers")):
        pytest.skip("needs loadbay[llm]")


@pytest.fixture
def fresh_process(archive):
    """Runs code with `client` open on `archive`, where nothing else has touched CUDA. Gives its last line."""

    def run(code):
        command = [sys.executable, "-c", OPENING.format(folder=str(archive.folder)) + dedent(code)]
        done = subprocess.run(
            command, capture_output=True, text=True, cwd=Path(__file__).parents[2], timeout=90
        )
        assert done.returncode == 0, done.stderr[-3000:]
        return done.stdout.splitlines()[-1]

    return run
