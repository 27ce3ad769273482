"""Real HAProxy before replicas of loadbay's own server, which also answer the manifest's probes."""

import pytest
import requests
import yaml

from loadbay.cli.archiver import pack
from loadbay.cli.ports import Ports
from tests.deploy.dockerfile import ROOT
from tests.deploy.proxy import DNSMASQ, HAPROXY, KEY, proxy
from tests.support.archives import eventually
from tests.support.own_server import serve_own

pytestmark = pytest.mark.skipif(not (HAPROXY and DNSMASQ), reason=".ci/run installs HAProxy and dnsmasq.")

POD = next(yaml.safe_load_all((ROOT / "deploy/kubernetes.yaml").read_text()))["spec"]["template"]["spec"]
[SERVER] = POD["containers"]
WITH_KEY, OPEN = "127.0.0.2", "127.0.0.3"


def test_the_proxy_serves_from_a_replica_with_its_key_even_once_a_model_has_failed(archive, tmp_path):
    archive.scaler("double.pt")
    archive.classes("""
        class Spy(Model):
            def preprocess(self, request):
                return request.headers["Authorization"]

            def inference(self, inputs):
                return inputs

        class Broken(Model):
            def load(self):
                raise ValueError("broken")
    """)
    archive.config("""
        models:
          double: {path: double.pt}
          spy: {class: "mine:Spy"}
          broken: {class: "mine:Broken", load: lazy}
    """)
    packed, port = pack(archive.folder, tmp_path / "store", "models"), Ports().available().inference

    def replica(address, **options):
        return serve_own(packed, tmp_path, "--host", address, "--port", str(port), **options)

    def probed():
        paths = [SERVER[f"{kind}Probe"]["httpGet"]["path"] for kind in ("startup", "readiness", "liveness")]
        return [requests.get(server.inference + path, timeout=30).status_code for path in paths]

    with (
        replica(OPEN, wait=False),
        replica(WITH_KEY, key=KEY) as server,
        proxy(tmp_path, port, LOADBAY_FRONTEND="loadbay") as front,
    ):
        assert probed() == [200, 200, 200]
        failed = server.post("broken", json=[], headers=server.authorization())
        assert failed.json()["type"] == "ModelLoadFailure"
        eventually(lambda: probed() == [503, 503, 200])

        front.list_in_dns([WITH_KEY, OPEN])
        eventually(lambda: front.get("/_status").ok and "needs the proxy's LOADBAY_KEY" in front.log())
        pages = [front.get(f"/_status?replica=replica{number}") for number in (1, 2)]
        assert sorted(page.status_code for page in pages) == [200, 404]
        for path in ("/predictions/double", "/predictions/models/1.0/double"):
            assert front.post(path, json=[[1, 2]]).json() == [[2, 4]]
        assert front.post("/predictions/spy", data=b"x").text == "Client default"
        assert front.get("/_ready/double", headers={"Authorization": None}).status_code == 401
        assert "double" in front.get("/_ui", auth=("anyone", KEY)).text
        assert KEY not in front.log()
