"""CPUs, log lines and traces of two real ranks under real TorchServe."""

import json
import os
import re
import sys

import psutil
import pytest

from tests.support.archives import WARMUP, Archive
from tests.support.llms import tiny
from tests.support.torchserve import serve

SITECUSTOMIZE = """
import logging, os, sys

if os.environ.get("LOCAL_RANK"):
    import torch

    def note_fork(event, _):
        if event in ("os.fork", "os.forkpty"):
            print("FORKED")

    sys.addaudithook(note_fork)
    spoken = []

    def speak(module, inputs):
        from loadbay.engine.crash.native_output import capture

        # Rank 0's check runs a twin of the model before any load begins.
        if type(module).__name__ == "LlamaMLP" and capture._loads and not spoken:
            spoken.append(module)
            logging.getLogger("theirs").warning("by a logger\\nin two lines")
            logging.getLogger("DeepSpeed").warning("by DeepSpeed")
            os.write(2, b"by native code\\n")

    torch.nn.modules.module.register_module_forward_pre_hook(speak)
"""
# Undoes the variables with which `loadbay serve` closes torchrun's ports.
PLAIN_TORCHSERVE = {"PET_STANDALONE": "0", "PET_RDZV_CONF": "", "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "0"}
MODELS = f"""
models:
  double: {{path: double.pt, warmup: {WARMUP}}}
  chat: {{path: llama, backend: deepspeed, task: text-generation, dtype: float32, max_new_tokens: 8}}
"""


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    return tmp_path_factory.mktemp("processes")


@pytest.fixture(scope="module")
def server(home):
    archive = Archive(home / "archive")
    archive.scaler("double.pt")
    tiny(archive.folder / "llama")
    Archive(home / "site").write("sitecustomize.py", SITECUSTOMIZE)
    trace = f"loadbay: {{trace: {{dir: {home / 'traces'}, requests: 2}}}}"
    archive.config(
        f"parallelType: tp\ntorchrun: {{nproc-per-node: 2, rdzv-backend: loadbay}}\n{trace}{MODELS}"
    )
    env = PLAIN_TORCHSERVE | {"PYTHONPATH": os.pathsep.join([str(home / "site"), *sys.path])}
    with serve(archive.folder, home, env=env) as running:
        assert running.wait_until_loaded()["state"] == "ready"
        yield running


def test_each_rank_writes_a_trace_and_the_answers_are_the_same(server, home):
    assert server.post("double", json=[[1, 2]]).json() == [[2, 4]]
    traced, plain = (server.post("chat", data="Hi", headers={"Content-Type": "text/plain"}) for _ in "ab")
    assert traced.ok and traced.content == plain.content

    leader, follower = (
        [event["name"] for event in json.loads(file.read_bytes())["traceEvents"]]
        for file in sorted((home / "traces").iterdir())
    )
    assert {"check chat", "lock wait chat", "load chat", "warm-up chat", "request double"} <= set(leader)
    assert {"load chat", "aten::linear"} <= set(follower)
    assert leader.count("step chat") == follower.count("step chat") == 8


@pytest.mark.parametrize("words", ["by a logger", "in two lines", "by DeepSpeed", "by native code"])
def test_each_ranks_line_is_logged_once_with_its_model(server, words):
    lines = [line for line in server.log().splitlines() if words in line]
    assert sorted(re.findall(rf"\[rank(\d) chat\]: {words}$", "\n".join(lines), re.M)) == ["0", "1"]
    assert len(lines) == 2


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two CPUs")
def test_ranks_have_separate_cpus(server):
    ranks = [one for one in server.processes() if "LOCAL_RANK" in one.environ() and "-u" in one.cmdline()]
    first, second = ({cpu for t in one.threads() for cpu in os.sched_getaffinity(t.id)} for one in ranks)
    assert not first & second


def test_ranks_under_plain_torchserve_listen_only_on_loopback(server):
    [torchrun] = [one for one in server.processes() if "--rdzv-backend" in one.cmdline()]
    sockets = [
        each for one in (torchrun, *torchrun.children(recursive=True)) for each in one.net_connections()
    ]
    assert {one.laddr.ip for one in sockets if one.status == psutil.CONN_LISTEN} == {"127.0.0.1"}


def test_no_rank_forks(server):
    assert "FORKED" not in server.log()
