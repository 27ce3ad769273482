"""An id past the end of an embedding, after which every CUDA call of that process fails."""

import json

import pytest
import torch

from tests.support.archives import entry_of, eventually

IDS = "{shape: [1], dtype: int64}"
CLASSES = """
    class Via(Model):
        def preprocess(self, request):
            return request.json()

        def inference(self, inputs):
            return self.uses["table"].predict(inputs)

    class Polite(Model):
        def postprocess(self, output):
            try:
                return output.tolist()
            except RuntimeError:
                raise BadRequest("Not that id.") from None

        def inference(self, inputs):
            try:
                return list(super().inference(inputs))
            except RuntimeError:
                raise BadRequest("Not that id.") from None
"""
# The test client has no frontend to start another worker, so the worker notes the restart and stays.
REPORT = """
        import json
        restarts = client._engine._manager.blame.is_cuda_broken
        models = client.get("_status").json()["models"]
        kinds = {name: [one["kind"] for one in model["failures"]] for name, model in models.items()}
        print(json.dumps([status, restarts, {name: found for name, found in kinds.items() if found}]))
"""


def save_table(path, rows):
    """Id N gives [N, N]."""
    table = torch.nn.Embedding.from_pretrained(torch.arange(float(rows))[:, None].repeat(1, 2))
    torch.jit.trace(table, torch.zeros(1, dtype=torch.int64)).save(str(path))


@pytest.fixture
def configure(archive, tmp_path):
    def write(table="", more=""):
        save_table(archive.folder / "table.pt", 10)
        archive.scaler("net.pt")
        archive.classes(CLASSES)
        archive.config(f"""
            loadbay: {{state_dir: {tmp_path / "state"}}}
            models:
              net: {{path: net.pt}}
              table: {{path: table.pt, warmup: {IDS}, {table}}}
              {more}
        """)

    return write


def test_model_that_breaks_the_worker_is_named_and_the_next_worker_isolates_it(
    archive, configure, fresh_process
):
    configure()
    said = fresh_process(f"""
        assert client.post("table", json=[3]).json() == [[3, 3]]
        status = client.post("table", json=[10]).status_code{REPORT}""")
    assert json.loads(said) == [500, True, {"table": ["device_unavailable"]}]

    client = archive.client()
    table, net = entry_of(client, "table"), entry_of(client, "net")
    assert (table["state"], table["isolated"], net["isolated"]) == ("ready", True, False)
    assert "device-side assert" in table["failures"][0]["cause"]
    assert client.post("table", json=[10]).status_code == 500
    assert client.post("net", json=[[1, 2]]).json() == [[2, 4]]
    assert client.post("table", json=[3]).json() == [[3, 3]]


@pytest.mark.parametrize(
    ("table", "more", "route", "status"),
    [
        pytest.param("class: 'mine:Polite'", "", "table", 400, id="a class catches the error"),
        pytest.param(
            "", "via: {class: 'mine:Via', uses: table, isolate: true}", "via", 500, id="a child calls it"
        ),
    ],
)
def test_broken_worker_is_noticed_however_the_error_arrives(
    configure, fresh_process, table, more, route, status
):
    configure(table, more)
    said = fresh_process(f"""
        status = client.post({route!r}, json=[10]).status_code{REPORT}""")
    assert json.loads(said) == [status, True, {"table": ["device_unavailable"]}]


def test_replacement_that_breaks_the_worker_in_its_warm_up_fails_alone_in_the_next(
    archive, configure, fresh_process
):
    configure()
    save_table(archive.folder / ".short.pt", 1)  # The warm-up asks for id 1.
    said = fresh_process(f"""
        (archive.folder / ".short.pt").replace(archive.folder / "table.pt")
        eventually(lambda: entry_of(client, "table")["failures"], 20)
        status = client.post("net", json=[[1, 2]]).status_code{REPORT}""")
    _, restarts, kinds = json.loads(said)
    assert (restarts, list(kinds)) == (True, ["table"])

    said = fresh_process(f"""
        assert entry_of(client, "table")["state"] == "failed"
        status = client.post("net", json=[[1, 2]]).status_code{REPORT}""")
    status, restarts, kinds = json.loads(said)
    assert (status, restarts, list(kinds)) == (200, False, ["table"])


def test_broken_child_restarts_and_its_neighbours_go_on(archive, configure):
    configure("isolate: true", "via: {class: 'mine:Via', uses: table}")
    client = archive.client()
    for route in ("table", "via"):
        broken, beside = client.batch([(route, [10]), ("net", [[1, 2]])])
        assert (broken.status_code, beside.json()) == (500, [[2, 4]])
        assert eventually(lambda route=route: client.post(route, json=[3]).json() == [[3, 3]], 30)
    kinds = {
        name: [one["kind"] for one in entry_of(client, name)["failures"]] for name in ("table", "via", "net")
    }
    assert kinds == {"table": ["device_unavailable"], "via": [], "net": []}
    assert not client._engine._manager.blame.is_cuda_broken
