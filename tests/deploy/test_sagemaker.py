"""The manual's model.tar.gz, under TorchServe as SageMaker's PyTorch inference toolkit sets it up."""

import re
import subprocess

import pytest
import requests

from loadbay.cli.programs import environment
from loadbay.cli.server import torchserve
from tests.deploy.dockerfile import ROOT
from tests.support.archives import Archive, failure_of
from tests.support.torchserve import QUICK_START, RunningServer

# The toolkit's settings that bear on a request. Its handler must lose to the one in the archive's manifest.
TOOLKIT = {
    "decode_input_request": "false",
    "default_service_handler": "sagemaker_pytorch_serving_container.handler_service:handle",
}


@pytest.fixture(scope="module")
def endpoint(tmp_path_factory):
    home = tmp_path_factory.mktemp("sagemaker")
    archive = Archive(home / "my_models")
    for name, factor in (("double", 2), ("triple", 3), ("late", 4)):
        archive.scaler(f"{name}.pt", factor)
    archive.classes("""
        class Shout(Model):
            def preprocess(self, request):
                return request.text

            def inference(self, inputs):
                return [text.upper() for text in inputs]
    """)
    archive.config("""
        minWorkers: 1
        maxWorkers: 1
        loadbay: {default: double}
        models:
          double: {path: double.pt}
          triple: {path: triple.pt}
          late: {path: late.pt}
          shout: {class: "mine:Shout"}
    """)
    manual = (ROOT / "docs/deployment.md").read_text().partition("## SageMaker")[2]
    steps = re.search(r"```sh\n(.*?)```", manual, re.DOTALL)[1]
    steps = re.sub(r"pip wheel .*", "touch model_store/model/code/loadbay.whl", steps)
    subprocess.run(["bash", "-ec", steps], cwd=home, env=environment(), check=True)

    (unpacked := home / "opt/ml/model").mkdir(parents=True)
    subprocess.run(["tar", "-xzf", home / "model.tar.gz", "-C", unpacked], check=True)
    assert (unpacked / "code/requirements.txt").read_text() == "/opt/ml/model/code/loadbay.whl\n"
    Archive(unpacked).truncated("late.pt")
    with torchserve(unpacked, "model", home / "logs", properties=QUICK_START | TOOLKIT) as started:
        server = RunningServer(started)
        server.wait_until_loaded()
        yield server.inference


def invoke(endpoint, attributes=None):
    headers = {"X-Amzn-SageMaker-Custom-Attributes": attributes} if attributes else {}
    return requests.post(f"{endpoint}/invocations", json=[[1, 1]], headers=headers, timeout=30)


@pytest.mark.parametrize(
    ("attributes", "factor"),
    [
        (None, 2),
        ("model=triple", 3),
        ("trace=7,model=triple,tenant=a", 3),
        ("trace=7; Model = triple", 3),
        ("base_model=triple", 2),
    ],
)
def test_custom_attributes_choose_the_model(endpoint, attributes, factor):
    assert invoke(endpoint, attributes).json() == [[factor, factor]]


def test_text_arrives_though_torchserve_decodes_nothing(endpoint):
    headers = {"X-Amzn-SageMaker-Custom-Attributes": "model=shout", "Content-Type": "text/plain"}
    reply = requests.post(f"{endpoint}/invocations", data="café".encode(), headers=headers, timeout=30)
    assert reply.content.decode() == "CAFÉ"


def test_an_unknown_model_is_not_answered_by_the_default(endpoint):
    reply = invoke(endpoint, "model=tripel")
    assert (reply.status_code, reply.json()["type"]) == (404, "ModelNotFound")


def test_a_failed_model_gives_its_reason_while_ping_stays_green(endpoint):
    assert failure_of(invoke(endpoint, "model=late"))["kind"] == "artifact_corrupt"
    assert requests.get(f"{endpoint}/ping", timeout=30).status_code == 200
