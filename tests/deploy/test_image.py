"""The image's own scripts, under real TorchServe, with the commands of compose.yaml and the manifest."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from datetime import datetime, timedelta, timezone
from importlib.metadata import version
from pathlib import Path

import psutil
import pytest
import requests
import yaml
from huggingface_hub.constants import HF_HUB_CACHE
from packaging.utils import canonicalize_name

from demo import models
from loadbay.cli.archiver import pack
from tests.deploy.dockerfile import PINS, ROOT, last
from tests.deploy.image import CUDA, NETWORK, SYSTEM_PATH, Image, hand_over, link
from tests.support.archives import eventually

SERVICES = yaml.safe_load((ROOT / "compose.yaml").read_text())["services"]
POD = next(yaml.safe_load_all((ROOT / "deploy/kubernetes.yaml").read_text()))["spec"]["template"]["spec"]
QUICK = {"TS_DISABLE_SYSTEM_METRICS": "true"}  # Its collector imports torch.
slow = pytest.mark.skipif(
    os.environ.get("LOADBAY_TEST_IMAGE") != "full", reason="Takes minutes. Set LOADBAY_TEST_IMAGE=full."
)


@pytest.fixture(scope="module")
def image():
    minor = "{}.{}".format(*sys.version_info)
    if not last("server", "FROM").startswith(f"python:{minor}."):
        pytest.skip("pins.txt is for the image's Python.")
    if version("torch").partition("+")[0] != PINS["torch"]:
        pytest.skip("The image's torch is not the installed one, and would be a download of gigabytes.")
    probe = (
        f"command -v tini && command -v java && python3 -c 'import ensurepip' && python3 -V | grep {minor}"
    )
    if subprocess.run(probe, shell=True, env={"PATH": SYSTEM_PATH}, capture_output=True).returncode:
        pytest.skip(f"Needs the system's Python {minor}, Java and tini. .ci/run installs them.")
    # Not under pytest's folder, which only its owner may enter.
    with tempfile.TemporaryDirectory(prefix="image-") as root:
        built = Image(Path(root))
        built.build()
        yield built


def predict(image, route, key=None, **body):
    url = f"{image.env['TS_INFERENCE_ADDRESS']}/predictions/{route}"
    return requests.post(url, headers={"Authorization": f"Bearer {key}"} if key else {}, timeout=60, **body)


def stops_cleanly(image, container):
    container.terminate()
    assert container.wait(60) == 0
    eventually(lambda: not image.processes())
    assert not image.is_healthy()


def test_every_package_is_pinned(image):
    listed = json.loads(image.run("python", "-m", "pip", "list", "--format=json").stdout)
    installed = {canonicalize_name(one["name"]): one["version"].partition("+")[0] for one in listed}
    ours = {name for name in installed if not CUDA.fullmatch(name)}
    assert {name: installed[name] for name in ours - {"pip", "loadbay"}} == PINS


def test_the_libraries_for_onnx_sound_video_and_remote_files_import(image):
    done = image.run("python", "-c", "import aiohttp, av, onnx, onnxruntime, s3fs", ORT_DISABLE_TELEMETRY="1")
    assert done.returncode == 0, done.stderr


def test_keys_guard_the_server_and_a_start_after_a_kill_is_fresh(image, archive):
    archive.scaler("double.pt")
    pack(archive.folder, image.store, "models")
    command = ["serve", "models.mar"]

    def status(key):
        return predict(image, "models", key, json=[[1, 2]]).status_code

    with image.started(command, TS_TOKEN_EXPIRATION_TIME_MIN="2880"):  # The block's end kills every process.
        assert all(0 not in one.uids() for one in image.processes())
        listening = [one.laddr for one in image.jvm().net_connections() if one.status == psutil.CONN_LISTEN]
        assert {(ip.removeprefix("::ffff:"), port) for ip, port in listening} == {
            ("127.0.0.1", port) for port in image.ports[:5]
        }
        key = image.key()
        assert [status(key), status(None), status("wrong")] == [200, 400, 400]
        assert key not in (image.root / "container.log").read_text()
        assert requests.get(f"{image.env['TS_METRICS_ADDRESS']}/metrics", timeout=60).ok

        second = image.run(*command)
        assert (second.returncode, "already running" in second.stderr, image.key()) == (2, True, key)

        keys = json.loads((image.run_dir / "key_file.json").read_text())
        expiry = datetime.fromisoformat(keys["inference"]["expiration time"])
        assert expiry > datetime.now(timezone.utc) + timedelta(days=1)
        keys["inference"]["expiration time"] = "2020-01-01T00:00:00.123456789Z"
        (image.run_dir / "key_file.json").write_text(json.dumps(keys))
        renewed = image.key()
        assert [status(key), status(renewed)] == [400, 200]
        replaced = image.key("--renew")
        assert [status(renewed), status(replaced)] == [400, 200]
        [unpacked] = (image.run_dir / "models").iterdir()
    assert not image.is_healthy()

    with image.started(command, **QUICK) as container:
        assert not unpacked.exists()
        assert status(replaced) == 400
        assert predict(image, "models", image.key(), json=[[1, 2]]).json() == [[2, 4]]
        stops_cleanly(image, container)


def test_a_folder_is_served_with_keys_off_and_no_port_of_torchruns_until_the_jvm_dies(image, archive):
    archive.scaler("double.pt")
    archive.config("parallelType: tp\ntorchrun: {nproc-per-node: 1}")
    pack(archive.folder, image.store, "models", "no-archive")
    with image.started(["serve", "models/"], TS_DISABLE_TOKEN_AUTHORIZATION="true", **QUICK) as container:
        assert predict(image, "models", json=[[1, 2]]).json() == [[2, 4]]
        pids = {
            one.pid for one in image.processes()
        }  # One may end meanwhile, such as the metrics' collector.
        sockets = [one for one in psutil.net_connections() if one.pid in pids]
        listening = {
            one.laddr.ip.removeprefix("::ffff:") for one in sockets if one.status == psutil.CONN_LISTEN
        }
        assert listening == {"127.0.0.1"}
        assert "There is no key" in image.run("key").stderr
        image.jvm().kill()
        assert container.wait(60) == 1


def test_the_demo_is_packed_with_one_broken_model(image, tmp_path):
    cache = image.cache / "borrowed"
    config = yaml.safe_load((models.assemble(tmp_path) / "model-config.yaml").read_text())
    traced = models.traced("resnet")
    shutil.copytree(traced, cache / "demo" / traced.relative_to(models.CACHE), copy_function=link)
    for name in ("sentiment", "embed", "names"):
        folder = f"models--{config['models'][name]['path'].replace('/', '--')}"
        shutil.copytree(Path(HF_HUB_CACHE, folder), cache / "huggingface/hub" / folder, symlinks=True)
    hand_over(cache)
    built = image.run(*SERVICES["demo-archive"]["command"], XDG_CACHE_HOME=str(cache))
    assert (built.returncode, "Downloading" in built.stdout) == (0, False), built.stderr
    packed = f"model_store/{SERVICES['demo']['command'][1]}"
    checked = image.run("loadbay", "check", packed, "--json", XDG_CACHE_HOME=str(cache))
    errors = [one["model"] for one in json.loads(checked.stdout)["failures"] if one["severity"] == "error"]
    assert errors == ["truncated"]


@slow
def test_compose_up_downloads_and_serves_the_demo(image):
    built = image.run(*SERVICES["demo-archive"]["command"], **NETWORK)
    assert (built.returncode, "Downloading" in built.stdout) == (0, True), built.stderr
    with image.started(SERVICES["demo"]["command"]) as container:
        assert "POSITIVE" in predict(image, "demo/1.0/sentiment", image.key(), json="What a fine day.").text
        stops_cleanly(image, container)


@slow
def test_the_llm_profile_answers_on_two_ranks_which_stop_with_it(image):
    built = image.run(*SERVICES["llm-archive"]["command"], **NETWORK)
    assert built.returncode == 0, built.stderr
    chat = {"messages": [{"role": "user", "content": "What is the capital of France?"}], "temperature": 0}
    with image.started(SERVICES["llm"]["command"], **NETWORK) as container:
        reply = predict(image, "llm/1.0/v1/chat/completions", image.key(), json=chat | {"max_tokens": 16})
        assert "Paris" in reply.text
        assert {one.info["environ"].get("LOCAL_RANK") for one in image.processes()} >= {"0", "1"}
        stops_cleanly(image, container)


def test_the_init_container_stops_a_broken_archive(image, archive):
    command = POD["initContainers"][0]["args"]
    archive.scaler("double.pt")
    pack(archive.folder, image.store, "models")
    passed = image.run(*command, "--json")
    assert (passed.returncode, json.loads(passed.stdout)["plan"]["workers"]) == (0, 1)

    archive.truncated("broken.pt")
    pack(archive.folder, image.store, "models")
    failed = image.run(*command)
    assert (failed.returncode, "artifact_corrupt" in failed.stdout) == (1, True)


@pytest.mark.parametrize(
    ("archives", "said"),
    [
        ([], "Usage"),
        (["a.mar", "b.mar"], "Usage"),
        (["absent.mar"], "absent.mar is missing"),
        *(([name], "lies directly in") for name in ["", "model_store/a.mar", "a,b.mar", "a=b.mar", ".."]),
    ],
)
def test_serve_with_nothing_to_serve_says_so(image, archives, said):
    done = image.run("serve", *archives)
    assert (done.returncode, said in done.stderr) == (2, True)
