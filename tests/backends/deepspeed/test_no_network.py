"""A local model needs no network. The check runs in a new process, since imports happen only once."""

import subprocess
import sys

from tests.engines import spec_for
from tests.llms import tiny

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


def test_a_model_that_deepspeed_cannot_split_asks_the_hub_for_nothing(tmp_path, monkeypatch):
    monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
    spec_for(tiny(tmp_path / "model", "gpt2"), ranks=2)
    done = subprocess.run([sys.executable, "-c", CHECK, tmp_path], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
