"""Two real ranks under both frontends. A `sitecustomize` makes each fault while a file asks for it."""

import os
import signal
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest
import requests

from tests.support.archives import Archive, eventually, failure_of
from tests.support.engines import generated_text
from tests.support.llms import tiny
from tests.support.prometheus import PROMETHEUS, value

pytestmark = pytest.mark.long_under("torchserve")

SITECUSTOMIZE = """
import os, signal, time

if os.environ.get("LOCAL_RANK"):
    import torch

    def inject_fault(place):
        def asked(fault):
            return os.path.exists(f"{os.environ['FAULTS']}/{os.environ['LOCAL_RANK']}-{fault}-{place}")

        if asked("raise"):
            raise MemoryError("injected")
        if asked("crash"):
            os.kill(os.getpid(), signal.SIGSEGV)
        while asked("hang"):
            time.sleep(0.1)

    def before(module, inputs):
        if type(module).__name__.endswith("MLP"):
            inject_fault(type(module).__name__)

    torch.nn.modules.module.register_module_forward_pre_hook(before)
"""
RANKS = "parallelType: tp\ntorchrun: {nproc-per-node: 2, rdzv-backend: loadbay}\n"
LLM = "backend: deepspeed, task: text-generation, dtype: float32, max_new_tokens: 8"


class Faults:
    def __init__(self, folder):
        self.folder = folder
        Archive(folder).write("sitecustomize.py", SITECUSTOMIZE)
        path = os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))
        self.env = {"PYTHONPATH": path, "FAULTS": str(folder)}

    @contextmanager
    def on(self, rank, fault, place="LlamaMLP"):
        (flag := self.folder / f"{rank}-{fault}-{place}").touch()
        try:
            yield
        finally:
            flag.unlink()


def ranks_of(server):
    found = {}
    for process in server.processes():
        with suppress(psutil.Error):
            is_worker = "--sock-type" in process.cmdline() or "worker_main" in str(process.cmdline())
            if is_worker and "LOCAL_RANK" in process.environ():
                found[int(process.environ()["LOCAL_RANK"])] = process
    return found


def are_gone(processes):
    with suppress(psutil.NoSuchProcess):
        return all(not one.is_running() or one.status() == psutil.STATUS_ZOMBIE for one in processes)


def ask(server, model="chat"):
    return server.post(model, data=b"Hello there", headers={"Content-Type": "text/plain"})


def answer_after_restart(server):
    def answer():
        with suppress(requests.RequestException):
            return (reply := ask(server)).ok and reply

    return eventually(answer, 120).content


@pytest.fixture(scope="module")
def faults(tmp_path_factory):
    return Faults(tmp_path_factory.mktemp("faults"))


@pytest.fixture(scope="module")
def server(frontend, tmp_path_factory, faults):
    home = tmp_path_factory.mktemp("ranks")
    archive = Archive(home / "archive")
    archive.scaler("double.pt")
    tiny(archive.folder / "llama", max_shard_size="100KB")
    tiny(archive.folder / "neox", "gpt_neox")
    tiny(archive.folder / "gpt2", "gpt2")
    archive.config(
        f"{RANKS}responseTimeout: 15\nmodels:\n"
        f"  double: {{path: double.pt}}\n"
        f"  chat: {{path: llama, {LLM}}}\n"
        f"  whole: {{path: gpt2, load: lazy, ds_config: {{replace_with_kernel_inject: true}}, {LLM}}}\n"
        f"  raises: {{path: neox, load: lazy, {LLM}}}\n"
        f"  hangs: {{path: neox, load: lazy, load_timeout: 4, {LLM}}}\n"
        f"  crashes: {{path: neox, load: lazy, {LLM}}}\n"
    )
    with frontend.serve(archive.folder, home, env=faults.env, properties=PROMETHEUS) as running:
        running.wait_until_loaded()
        yield running


def settled(server, model):
    with suppress(requests.RequestException):
        ask(server, model)
    return server.wait(lambda report: report["models"][model]["state"] in ("ready", "failed"))["models"][
        model
    ]


def test_the_report_gives_ranks_communication_and_progress(server):
    chat = server.wait()["models"]["chat"]
    assert (chat["state"], chat["ranks"], chat["communication"]) == ("ready", 2, "shm"), chat
    assert chat["progress"]["shards_loaded"] == chat["progress"]["shards"] > 1
    assert "rank 1 has loaded shard 2 of" in server.log()
    assert server.post("double", json=[[1, 2]]).json() == [[2, 4]]


def test_gpt2_with_kernel_injection_runs_whole_on_rank_0_with_warnings(server, tmp_path):
    whole = settled(server, "whole")
    assert (whole["state"], whole.get("ranks")) == ("ready", 1), whole
    injection, split = [one["message"] for one in whole["failures"] if one["severity"] == "warning"]
    assert "without kernel injection" in injection and "whole on rank 0" in split
    assert ask(server, "whole").text == generated_text(tiny(tmp_path, "gpt2"), "Hello there", 8)
    assert "whole: rank 1" not in server.log()


def test_metrics_count_a_request_once_though_every_rank_gets_it(server):
    assert server.post("v1/completions", json={"model": "chat", "prompt": "Hi", "max_tokens": 2}).ok
    assert server.post("v1/completions", json={"model": "chat"}).status_code == 400
    eventually(lambda: value(server, "requests_total", model="chat", status="400") == 1)
    assert value(server, "requests_total", model="chat", status="200") == 1
    assert (value(server, "workers"), value(server, "model_state", model="chat", state="ready")) == (1, 1)


def test_ranks_listen_only_on_loopback(server):
    ranks = ranks_of(server)
    assert ask(server).ok and len(ranks) == 2
    sockets = [one for rank in ranks.values() for one in rank.net_connections() if one.status == "LISTEN"]
    assert {one.laddr.ip for one in sockets} <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}


def test_segments_are_mapped_but_gone_from_dev_shm(server):
    maps = Path(f"/proc/{ranks_of(server)[1].pid}/maps").read_text().splitlines()
    segments = [line for line in maps if "deepspeed_allreduce_buffer" in line]
    assert len(segments) == 2
    assert all(line.endswith("(deleted)") for line in segments)


@pytest.mark.parametrize("rank", [0, 1])
def test_a_rank_that_raises_in_mid_step_is_named_and_the_next_answer_is_right(server, faults, rank):
    before, pids = ask(server), {one.pid for one in ranks_of(server).values()}
    with faults.on(rank, "raise"):
        failed = ask(server)
    assert (before.status_code, failed.status_code) == (200, 500)
    assert f"Rank {rank}" in failed.text
    assert ask(server).content == before.content
    assert {one.pid for one in ranks_of(server).values()} == pids


def test_a_load_that_fails_on_one_rank_names_it_and_is_tried_again(server, faults):
    with faults.on(1, "raise", "GPTNeoXMLP"):
        (failure,) = settled(server, "raises")["failures"]
        assert (failure["kind"], failure["rank"]) == ("host_memory", 1)
        assert ask(server).ok
    eventually(lambda: ask(server, "raises").ok)


def test_a_load_that_hangs_on_one_rank_times_out_with_the_worker_alive(server, faults):
    before, pid = ask(server).content, server.wait()["workers"][0]["pid"]
    with faults.on(1, "hang", "GPTNeoXMLP"):
        (failure,) = settled(server, "hangs")["failures"]
        assert (failure["kind"], failure["rank"]) == ("timeout", 1)
        assert ask(server).content == before
    assert server.wait()["workers"][0]["pid"] == pid


@pytest.mark.long
def test_a_rank_that_dies_in_a_load_costs_one_restart_and_that_model(server, faults):
    before, old = ask(server).content, ranks_of(server).values()
    with faults.on(1, "crash", "GPTNeoXMLP"):
        with suppress(requests.RequestException):
            ask(server, "crashes")
        eventually(lambda: are_gone(old))
        assert answer_after_restart(server) == before
        settled(server, "crashes")
        failure = failure_of(ask(server, "crashes"))
    assert (failure["kind"], failure["rank"]) == ("crashed", 1)
    assert "Segmentation fault" in failure["message"]


@pytest.mark.parametrize(
    "number", [signal.SIGKILL, pytest.param(signal.SIGSTOP, marks=pytest.mark.long)], ids=["dies", "hangs"]
)
def test_a_lost_rank_leads_to_a_clean_restart(server, number):
    # A rank that is killed during a load would mark that model.
    before, old = answer_after_restart(server), ranks_of(server)
    os.kill(old[1].pid, number)
    with suppress(requests.RequestException):
        ask(server)
    eventually(lambda: are_gone(old.values()))
    assert answer_after_restart(server) == before


@pytest.mark.long
def test_ranks_with_no_language_model_and_a_broken_entry_still_serve(frontend, archive, tmp_path):
    archive.scaler("double.pt")
    archive.config(f"{RANKS}models:\n  double: {{path: double.pt}}\n  typo: {{pth: double.pt}}\n")
    with frontend.serve(archive.folder, tmp_path) as running:
        assert running.post("double", json=[[1, 2]]).json() == [[2, 4]]
        assert failure_of(running.post("typo", json=[[1]]))["kind"] == "config_invalid"
        assert len(running.wait()["workers"]) == 1
