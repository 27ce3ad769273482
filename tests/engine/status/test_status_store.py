import shutil

from loadbay.api.report import is_ready
from loadbay.engine.status.status_store import StatusStore, local_reports
from loadbay.failures import Failure, Kind


def worker(state_dir, state, archive="zoo/1.0", server="1"):
    board = StatusStore(state_dir, archive, server)
    board.post({"failures": [], "models": {"a": {"state": state, "required": True, "failures": []}}})
    return board


def test_report_gives_each_models_worst_state_among_live_peers(tmp_path):
    healthy, broken = worker(tmp_path, "ready"), worker(tmp_path, "failed")
    strangers = [worker(tmp_path, "loading", archive="other/1.0"), worker(tmp_path, "loading", server="2")]
    report = healthy.report()
    assert (len(report["workers"]), report["models"]["a"]["state"], is_ready(report)) == (2, "failed", False)
    assert len(local_reports(tmp_path)) == 3

    for board in (broken, *strangers):
        board.leave()
    assert is_ready(healthy.report())
    assert list(local_reports(tmp_path)) == ["zoo/1.0"]
    assert len(list(tmp_path.glob("workers/*"))) == 2
    healthy.leave()


def test_worker_with_an_unwritable_state_dir_still_reports_itself(tmp_path):
    (tmp_path / "file").touch()
    assert worker(tmp_path / "file" / "state", "ready").report()["state"] == "ready"


def test_peers_see_every_amendment_and_the_file_stays_short(tmp_path):
    writer, reader = worker(tmp_path, "idle"), worker(tmp_path, "idle")
    for state in ["loading", "ready", "idle", "failed"] * 5:
        writer.amend("a", {"state": state, "required": True, "failures": []})
        assert reader.report()["models"]["a"]["state"] == state
    for file in tmp_path.glob("workers/*.jsonl"):
        assert len(file.read_bytes().splitlines()) <= 2
        file.write_bytes(file.read_bytes() + b'{"a": {"sta')
    assert reader.report()["models"]["a"]["state"] == "failed"
    writer.leave()
    reader.leave()


def test_siblings_are_the_live_workers_of_the_same_archive_and_server(tmp_path):
    one = worker(tmp_path, "ready")
    strangers = [worker(tmp_path, "ready", archive="other/1.0"), worker(tmp_path, "ready", server="2")]
    (tmp_path / "workers/damaged.jsonl").write_text("[]\n")
    assert one.has_siblings() is False
    sibling = worker(tmp_path, "ready")
    assert (one.has_siblings(), sibling.has_siblings()) == (True, True)
    sibling.leave()
    assert one.has_siblings() is False
    for each in (one, *strangers):
        each.leave()


def test_siblings_are_unknown_without_a_state_dir(tmp_path):
    (tmp_path / "file").touch()
    assert worker(tmp_path / "file" / "state", "ready").has_siblings() is None
    one = worker(tmp_path / "state", "ready")
    shutil.rmtree(tmp_path / "state")
    assert one.has_siblings() is None
    one.restore()
    assert one.has_siblings() is False
    one.leave()


def test_one_workers_warning_and_isolation_show_from_every_worker(tmp_path):
    workers = [worker(tmp_path, "ready") for _ in range(3)]
    shared, own = (Failure(Kind.CRASHED, text, severity="warning").to_dict() for text in ("all", "one"))
    for harmed in workers:
        for one in workers:
            failures = [shared, own] if one is harmed else [shared]
            one.amend("a", {"state": "ready", "isolated": one is harmed, "failures": failures})
        for one in workers:
            entry = one.report()["models"]["a"]
            assert (entry["isolated"], entry["failures"]) == (True, [shared, own])
    assert workers[0].own_report()["models"]["a"]["failures"] == [shared]
    for one in workers:
        one.leave()


def test_peers_see_the_archives_failures_replaced(tmp_path):
    writer, reader = worker(tmp_path, "ready"), worker(tmp_path, "ready")
    for failures in ([Failure(Kind.CONFIG_INVALID, "two workers", severity="warning").to_dict()], []):
        writer.set_failures(failures)
        assert reader.report()["failures"] == failures
    writer.leave()
    reader.leave()


def test_the_report_sums_the_queues_of_live_workers(archive):
    archive.scaler("a.pt")
    engine = archive.client()._engine
    other = worker(engine.options.state_dir, "ready", engine.options.archive, engine.options.server)
    other.share({"depths": {"a": 3}})
    engine.status.traffic.depths = lambda: {"a": 2}
    assert engine.report()["models"]["a"]["queued"] == 5
    other.leave()
    assert engine.report()["models"]["a"]["queued"] == 2
