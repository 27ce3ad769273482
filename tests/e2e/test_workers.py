"""Workers that stay alive to say what is wrong, through real TorchServe."""

import json

import grpc
import pytest

from tests.support.archives import failure_of
from tests.support.grpc_client import GrpcClient, floats, infer, read_bytes
from tests.support.torchserve import serve


def test_report_covers_every_worker_and_gives_the_worst_state(archive, tmp_path):
    archive.classes("""
        class FirstOnly(Model):
            def load(self):
                os.mkdir(self.options["token"])
    """)
    archive.config(f"""
        minWorkers: 2
        maxWorkers: 2
        models:
          first: {{class: "mine:FirstOnly", options: {{token: "{tmp_path}/token"}}}}
    """)
    with serve(archive.folder, tmp_path) as server:
        report = server.wait(lambda r: sorted(w["state"] for w in r["workers"]) == ["failed", "ready"])
        assert report["models"]["first"]["state"] == "failed"
        assert {server.get("_ready").status_code for _ in range(6)} == {503}


def test_host_without_one_of_loadbays_dependencies_says_so(archive, tmp_path):
    archive.scaler("double.pt")
    # Every Python process imports this; the import then fails as it does where the package is absent.
    site = archive.write("../site/sitecustomize.py", "import sys; sys.modules['pydantic'] = None").parent
    env = {"PYTHONPATH": str(site.resolve()), "TS_OPEN_INFERENCE_PROTOCOL": "oip"}
    with serve(archive.folder, tmp_path, env=env) as server:
        client = GrpcClient(server, tmp_path)
        with pytest.raises(grpc.RpcError, match="UNKNOWN"):
            list(client.sequence(stays_open=False, data=b"1"))
        with pytest.raises(grpc.RpcError, match="dependency_missing"):
            list(client.stream(data=b"1"))
        assert read_bytes(infer(server, None, floats(1)))[1][0]["code"] == 503
        failure = failure_of(server.post("double", json=[[1, 1]]))
        assert (failure["kind"], failure["details"]) == ("dependency_missing", {"module": "pydantic"})
        assert f"loadbay: failure {json.dumps(failure)}\n" in server.log()
        assert server.get("_status").json()["state"] == "failed"
        assert server.get("_ready").status_code == 503


def test_invalid_config_leaves_a_live_worker_that_says_why(archive, tmp_path):
    archive.config("minWorkers: 1\nmaxWorkers: 1\nmodels: [a, b]\n")
    with serve(archive.folder, tmp_path) as server:
        assert failure_of(server.post("a", json=[[1, 1]]))["where"] == "model-config.yaml:3"
