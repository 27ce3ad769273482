import os
import re
import socket
import subprocess

import pytest

from demo.models import ROOT


def run_demo(frontend, tmp_path, *flags):
    """TorchServe is the demo's default. The own server's demo must neither look for Java nor install it."""
    command, env = [ROOT / "scripts" / "demo", *flags, "--once", "--port", "0"], dict(os.environ)
    if frontend == "loadbay":
        command += ["--frontend", "loadbay"]
        for program in ("java", "apt-get", "sudo"):
            (tmp_path / program).write_text(f"#!/bin/sh\ntouch '{tmp_path}/called'\nexit 127\n")
            (tmp_path / program).chmod(0o755)
        env["PATH"] = f"{tmp_path}{os.pathsep}{env['PATH']}"
        env.pop("JAVA_HOME", None)
    run = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True, timeout=600)

    assert run.returncode == 0, run.stdout + run.stderr
    assert not (tmp_path / "called").exists()
    port = int(re.search(r"curl http://127\.0\.0\.1:(\d+)/predictions/(demo|llm)/1\.0/", run.stdout)[1])
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.1", port))
    return run.stdout


@pytest.mark.parametrize("frontend", ["torchserve", pytest.param("loadbay", marks=pytest.mark.long)])
def test_the_demo_shows_its_commands_and_every_answer_then_stops(frontend, tmp_path):
    printed = run_demo(frontend, tmp_path)

    commands = {
        "torchserve": r"\$ torch-model-archiver .*--handler handlers/multi_handler\.py"
        r".*\$ torchserve --start --models demo=demo\.mar",
        "loadbay": r"\$ loadbay serve ",
    }
    assert re.search(commands[frontend], printed, re.DOTALL)
    assert re.search(r"worker pids: \d+\)", printed)
    for shown in (
        "cat",
        "POSITIVE",
        "382 more",
        "LOC",
        "colours",
        "food and drink",
        "ModelLoadFailure",
        "artifact_corrupt",
    ):
        assert shown in printed.partition("Answers")[2]
    assert re.search(r"scorer-v1 \d+, scorer-v2 \d+\n.*no request failed", printed, re.DOTALL)
    canary = " ".join(printed.partition("A bad canary")[2].split())
    assert re.search(r"`scorer-v3` is withdrawn.*list indices.*next 200 requests, 0 failed", canary)


@pytest.mark.parametrize("frontend", ["torchserve", "loadbay"])
def test_the_llm_demo_holds_a_streamed_chat_and_answers_from_documents(frontend, tmp_path):
    printed = run_demo(frontend, tmp_path, "--llm")

    assert re.search(r"assistant: .*Paris.*\nuser: .*\nassistant: \w+", printed)
    assert re.search(r'best: +The Eiffel Tower stands.*\nanswer: +\{"city": "Paris"\}', printed)
