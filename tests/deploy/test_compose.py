"""The compose files, as Compose itself resolves them."""

import json
import os
import shutil
import subprocess
from functools import cache
from pathlib import Path

import pytest

from tests.deploy.dockerfile import ROOT, last, stages, variables
from tests.deploy.proxy import CONFIG

pytestmark = pytest.mark.skipif(not shutil.which("docker-compose"), reason=".ci/run installs docker-compose.")

LLM, MODELS = ("--profile", "llm"), ("--profile", "models")
STANDALONE = ("--profile", "standalone")
ALL = (*LLM, *MODELS, *STANDALONE)
GPU = ("-f", "compose.yaml", "-f", "compose.gpu.yaml", *ALL)
EXAMPLES = [((), "demo"), (LLM, "llm"), (GPU, "demo"), (GPU, "llm")]
SERVERS = [*EXAMPLES, (MODELS, "models"), (GPU, "models")]
HOME = variables("server")["HOME"]


@cache
def resolved(flags, **env):
    command = ["docker-compose", "--env-file", os.devnull, *flags, "config", "--format", "json"]
    env |= {"PATH": os.environ["PATH"], "HOME": str(Path.home())}
    done = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stderr) == (0, ""), done.stderr
    return json.loads(done.stdout)["services"]


def test_the_llm_starts_only_with_its_profile():
    assert resolved(()).keys() == {"demo-archive", "demo"}
    assert resolved(LLM).keys() == {"demo-archive", "demo", "llm-archive", "llm"}


@pytest.mark.parametrize(("flags", "name"), EXAMPLES)
def test_an_example_waits_for_its_archive_and_shares_its_volumes(flags, name):
    server, builder = resolved(flags)[name], resolved(flags)[f"{name}-archive"]

    assert (builder["command"][:2], server["command"]) == (["build-archive", name], ["serve", f"{name}.mar"])
    assert server["depends_on"][f"{name}-archive"]["condition"] == "service_completed_successfully"
    for service in (server, builder):
        assert service["build"]["target"] in {"server", "llm"} & stages().keys()
        assert {(one["type"], one["source"], one["target"]) for one in service["volumes"]} == {
            ("volume", "examples", f"{HOME}/model_store"),
            ("volume", "cache", f"{HOME}/.cache"),
        }


@pytest.mark.parametrize("flags", [MODELS, GPU])
def test_your_own_archive_is_read_from_the_model_store_of_the_checkout(flags):
    server = resolved(flags)["models"]
    store = server["volumes"][0]
    assert (server["command"], "depends_on" in server) == (["serve", "models.mar"], False)
    assert (store["source"], store["target"]) == (str(ROOT / "model_store"), f"{HOME}/model_store")
    assert store["read_only"]

    chosen = resolved(flags, LOADBAY_ARCHIVE="my zoo.tar.gz", LOADBAY_MEMORY="12g")["models"]
    assert (chosen["command"], int(chosen["mem_limit"])) == (["serve", "my zoo.tar.gz"], 12 << 30)


def test_the_own_server_takes_its_key_and_archive_from_the_shell_and_has_time_to_drain():
    server, models = resolved(ALL)["standalone"], resolved(ALL)["models"]
    assert server["command"] == json.loads(last(server["build"]["target"], "CMD"))
    assert all(server[key] == models[key] for key in ("volumes", "healthcheck", "mem_limit", "shm_size"))
    assert server["stop_grace_period"] == "2m15s"

    chosen = resolved(STANDALONE, LOADBAY_KEY="chosen", LOADBAY_ARCHIVE="my zoo.mar")["standalone"]
    assert chosen["command"][2] == "model_store/my zoo.mar"
    assert chosen["environment"] == {"LOADBAY_KEY": "chosen"}


@pytest.mark.parametrize(("flags", "name"), SERVERS)
def test_a_server_is_bounded_probed_and_given_time_to_stop(flags, name):
    server = resolved(flags)[name]
    assert int(server["mem_limit"]) > int(server["shm_size"]) >= 1 << 30
    assert server["healthcheck"]["test"] == ["CMD", "loadbay", "status", "--local"]
    assert server["stop_grace_period"] == "30s"


@pytest.mark.parametrize("flags", [(), ALL, GPU])
def test_ports_are_on_loopback_with_keys_on_and_management_stays_inside(flags):
    services = resolved(flags).values()
    ports = [port for service in services for port in service.get("ports", [])]

    assert {port["host_ip"] for port in ports} == {"127.0.0.1"}
    assert len({port["published"] for port in ports}) == len(ports)
    assert {str(port["target"]) for port in ports} == set(last("server", "EXPOSE").split())
    assert variables("server")["TS_MANAGEMENT_ADDRESS"].startswith("http://127.0.0.1:")
    for environment in (variables("server"), *(service.get("environment", {}) for service in services)):
        assert "TS_DISABLE_TOKEN_AUTHORIZATION" not in environment


def test_only_the_override_asks_for_cuda_and_a_gpu():
    assert last("build", "ARG").endswith("/cpu")
    assert not any("args" in one["build"] or "deploy" in one for one in resolved(ALL).values())

    services = resolved(GPU)
    assert all(service["build"]["args"] == {"TORCH_INDEX": ""} for service in services.values())
    assert services["llm-archive"]["command"][2:] == ["--ranks", "1"]
    for name in ("demo", "llm", "models", "standalone"):
        devices = services[name]["deploy"]["resources"]["reservations"]["devices"]
        assert devices == [{"driver": "nvidia", "count": 1, "capabilities": ["gpu"]}]


REPLICAS = ("-f", "compose.replicas.yaml")


def test_only_the_proxy_reaches_the_replicas_which_take_no_key():
    services = resolved(REPLICAS, LOADBAY_KEY="chosen")
    assert services.keys() == {"proxy", "replica"}
    proxy, replica = services["proxy"], services["replica"]

    assert proxy["networks"].keys() == replica["networks"].keys() == {"replicas"}
    assert [port["host_ip"] for port in proxy["ports"]] == ["127.0.0.1"]
    assert ("ports" in replica, replica["deploy"]["replicas"]) == (False, 3)
    assert replica["environment"] == {"TS_DISABLE_TOKEN_AUTHORIZATION": "true"}
    assert proxy["environment"]["LOADBAY_KEY"] == "chosen"
    assert proxy["environment"]["LOADBAY_REPLICAS"] == "replica:8080"
    assert [volume["source"] for volume in proxy["volumes"]] == [str(CONFIG)]
    assert all(replica[key] == resolved(MODELS)["models"][key] for key in ("build", "command", "volumes"))


def test_the_replicas_do_not_start_without_a_key():
    with pytest.raises(AssertionError, match="LOADBAY_KEY"):
        resolved(REPLICAS)
