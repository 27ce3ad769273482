"""Existing handlers run as they are, in each style and packing."""

import json
import threading

import pytest
import torch

from loadbay.models.backends.handler.server import ServerSettings
from tests.support.archives import entry_of, eventually, scaler
from tests.support.handlers import NET, PLAIN_CLASS, SUBCLASS, function, mar, reporter

MICRO_BATCHING = f"""{SUBCLASS}
        def __init__(self):
            from ts.handler_utils.micro_batching import MicroBatching

            super().__init__()
            self.handle = MicroBatching(self)
"""


def serving(archive, *paths, more=""):
    entries = (f"  {path.name.partition('.')[0]}: {{path: {path.name}, {more}}}\n" for path in paths)
    archive.config("models:\n" + "".join(entries))
    return archive.client()


def scaling(archive, factor, name="old", source=SUBCLASS, **options):
    files = {"handler.py": source, "model.pt": scaler(factor).save}
    return mar(archive.folder, name, files=files, serialized_file="model.pt", **options)


@pytest.mark.parametrize("archive_format", ["default", "tgz", "no-archive"])
def test_a_base_handler_subclass_runs_from_each_packing(archive, archive_format):
    client = serving(archive, scaling(archive, 3, archive_format=archive_format))
    assert client.post("old", json=[1, 2]).json() == [3, 6]
    assert entry_of(client, "old")["backend"] == "handler"


def test_a_plain_class_a_function_and_a_named_function_are_served_together(archive):
    client = serving(
        archive,
        mar(archive.folder, "plain", files={"handler.py": PLAIN_CLASS}),
        mar(archive.folder, "function", files={"handler.py": function("row['body'].upper()")}),
        mar(archive.folder, "named", "own:answer", files={"own.py": function("len(row['body'])", "answer")}),
    )
    assert [client.post("plain", data=b"x").json()["calls"] for _ in range(2)] == [1, 2]
    assert client.post("function", data="abc", headers={"Content-Type": "text/plain"}).text == "ABC"
    assert client.post("named", data=b"abcd").json() == 4


def test_a_model_file_is_filled_from_its_state_dict(archive):
    weights = {"weight": torch.eye(2) * 5}
    files = {"handler.py": SUBCLASS, "model.py": NET, "net.pth": lambda path: torch.save(weights, path)}
    old = mar(archive.folder, "old", files=files, serialized_file="net.pth", model_file="model.py")
    client = serving(archive, old)
    assert client.post("old", json=[1, 2]).json() == [5, 10]
    assert entry_of(client, "old")["bytes"] == 16


def test_a_built_in_handler_and_the_servers_envelope_are_found_by_name(archive, monkeypatch):
    monkeypatch.setattr(ServerSettings, "current", ServerSettings({}, envelope="body"))
    described = {
        "modelName": "old",
        "modelVersion": "1",
        "serializedFile": "model.pt",
        "handler": "base_handler",
    }
    archive.write("old/MAR-INF/MANIFEST.json", json.dumps({"runtime": "python", "model": described}))
    archive.scaler("old/model.pt", 3)
    client = serving(archive, archive.folder / "old")
    assert (client.post("old", json=[1.0, 2.0]).json(), entry_of(client, "old")["bytes"]) == ([3, 6], 16)


def test_an_archive_inside_a_lone_folder_is_found_and_its_manifests_envelope_is_ignored(archive):
    described = {"modelName": "old", "modelVersion": "2", "handler": "own.py", "envelope": "body"}
    archive.write("old/inner/MAR-INF/MANIFEST.json", json.dumps({"model": described}))
    archive.write("old/inner/own.py", function("row['body']"))
    assert serving(archive, archive.folder / "old").post("old/2", json=[1]).json() == [1]


def test_loose_files_stand_for_the_archivers_flags(archive):
    archive.write("code/digits.py", SUBCLASS)
    archive.write("code/net.py", NET)
    torch.save({"weight": torch.eye(2) * 5}, archive.folder / "net.pth")
    archive.scaler("traced.pt", 7)
    archive.write("echo.py", function("context.model_yaml_config"))
    archive.config("""
        models:
          traced: {handler: code/digits.py, path: traced.pt}
          eager: {handler: code/digits.py, model_file: code/net.py, path: net.pth}
          echo: {handler: echo.py, options: {handler: {limit: 3}}}
    """)
    client = archive.client()
    assert client.post("traced", json=[1, 2]).json() == [7, 14]
    assert client.post("eager", json=[1, 2]).json() == [5, 10]
    assert client.post("echo", data=b"x").json() == {"handler": {"limit": 3}}


@pytest.mark.parametrize("more", ["", "isolate: false"])
def test_a_handler_sees_its_own_archive_and_sets_its_own_response(archive, more):
    client = serving(archive, reporter(archive.folder), more=more)
    seen = client.post("reporter", json={"a": 1}).json()
    assert (seen["name"], seen["manifest"]["modelName"], seen["batch_size"]) == ("reporter", "reporter", 4)
    assert (seen["config"]["handler"], seen["in_model_dir"], seen["extra"]) == (
        {"threshold": 3},
        True,
        "beside",
    )
    assert seen["row"] == {"body": ["dict", "{'a': 1}"]}

    asks = ["status", "refuse", "raise", "stream", "plain"]
    replies = [client.post("reporter", b"x", headers={"X-Ask": ask}) for ask in asks]
    own, refused, raised, streamed, _ = replies
    assert [reply.status_code for reply in replies] == [404, 418, 503, 200, 200]
    assert (own.text, own.headers["X-Own"], own.headers["Content-Type"]) == ("a,b", "yes", "text/csv")
    assert refused.json()["message"] == "Not today."
    assert "KeyError" in raised.json()["message"]
    assert streamed.text == "one two three"


def test_a_handler_gets_no_more_rows_than_its_own_batch_size(archive):
    files = {"handler.py": PLAIN_CLASS, "own.yaml": "batchSize: 2"}
    client = serving(
        archive,
        mar(archive.folder, "pairs", files=files, config_file="own.yaml"),
        mar(archive.folder, "singles", files={"handler.py": PLAIN_CLASS}),
    )
    replies = client.batch([("pairs", b"x")] * 5 + [("singles", b"x")] * 2)
    assert [reply.json()["rows"] for reply in replies] == [2, 2, 2, 2, 1, 1, 1]


def test_a_pipeline_calls_a_handler(archive):
    scaling(archive, 3)
    archive.classes("""
        class Sum(Model):
            def preprocess(self, request): return request.json()
            def inference(self, inputs): return [sum(one) for one in self.uses["old"].predict(inputs)]
    """)
    archive.config("models: {old: {path: old.mar, load: lazy}, sum: {class: 'mine:Sum', uses: [old]}}")
    assert archive.client().post("sum", json=[1, 2]).json() == 9


def test_a_new_archive_replaces_the_old_one_and_a_damaged_one_does_not(archive):
    client = serving(archive, scaling(archive, 3))
    newer = scaling(archive, 4, "newer").read_bytes()
    archive.replace("old.mar", newer)
    eventually(lambda: client.post("old", json=[1, 1]).json() == [4, 4])
    archive.replace("old.mar", newer[:-50])
    assert eventually(lambda: entry_of(client, "old")["failures"])[0]["severity"] == "warning"
    assert client.post("old", json=[1, 1]).json() == [4, 4]


def test_a_handler_that_hangs_gets_a_timeout(archive):
    old = mar(archive.folder, "old", files={"handler.py": function("__import__('time').sleep(2)")})
    assert (
        serving(archive, old, more="timeout: 0.3, isolate: false").post("old", data=b"x").status_code == 504
    )


def test_weights_are_counted_behind_micro_batching(archive):
    client = serving(
        archive, scaling(archive, 3, "plain"), scaling(archive, 3, "micro", source=MICRO_BATCHING)
    )
    assert [entry_of(client, name)["bytes"] for name in ("plain", "micro")] == [2 * 2 * 4] * 2


def test_a_replaced_handlers_micro_batching_threads_end(archive):
    before = set(threading.enumerate())
    client = serving(archive, scaling(archive, 3, source=MICRO_BATCHING), more="isolate: false")
    assert client.post("old", json=[1, 1]).json() == [3, 3]
    threads = [one for one in set(threading.enumerate()) - before if "execute_call" in one.name]
    assert len(threads) == 3
    archive.replace("old.mar", scaling(archive, 4, "newer").read_bytes())
    eventually(lambda: not any(one.is_alive() for one in threads), seconds=20)
    assert client.post("old", json=[1, 1]).json() == [4, 4]
