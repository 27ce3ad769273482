"""A local model needs no network."""

import subprocess
import sys

import pytest

from loadbay.models.llm.imports import import_transformers
from tests.support.engines import spec_for
from tests.support.llms import tiny

CHECK = """
import os, sys

def end_at_any_connection(event, arguments):
    if event in ("socket.getaddrinfo", "socket.connect"):
        print(event, arguments, flush=True)
        os._exit(3)

sys.addaudithook(end_at_any_connection)
import loadbay

assert loadbay.check(sys.argv[1]).ok
assert "transformers.models.gpt_neo.modeling_gpt_neo" in sys.modules
"""


def test_asking_for_flash_attention_fetches_no_kernel(monkeypatch):
    asked = []
    monkeypatch.setattr("kernels.get_kernel", lambda name, **_: asked.append(name))
    is_available = import_transformers().utils.is_flash_attn_2_available
    is_available.cache_clear()
    is_available(kernels_fallback_ok=True)
    assert asked == []


@pytest.mark.long
def test_a_model_that_deepspeed_cannot_split_asks_the_hub_for_nothing(tmp_path, monkeypatch):
    """In a new process, since a module is imported only once."""
    monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
    spec_for(tiny(tmp_path / "model", "gpt2"), ranks=2)
    done = subprocess.run([sys.executable, "-c", CHECK, tmp_path], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
