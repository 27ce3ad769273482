"""A handler that keeps a sum for each sequence, against stock TorchServe on the same archive."""

import pytest

from tests.support.archives import Archive, eventually
from tests.support.handlers import mar
from tests.support.own_server import serve_own
from tests.support.stateful import ID, SUMS
from tests.support.torchserve import serve_archive

SETTINGS = """
minWorkers: 1
maxWorkers: 1
batchSize: 2
maxBatchDelay: 1
maxNumSequence: 2
sequenceBatching: true
continuousBatching: true
sequenceMaxIdleMSec: 600000
maxSequenceJobQueueSize: 4
"""
STEPS = [("a", 1), ("b", 10), ("a", 2), ("c", 5), ("b", "repeat 2"), ("a", "end"), ("c", 5), ("b", 1)]


def conversation(server, route):
    """Two sequences may be open, so the third is refused until one has ended."""
    said = []
    for key, order in STEPS:
        reply = server.post(route, data=str(order).encode(), headers={ID: key}, timeout=10)
        said.append(reply.text if reply.ok else "refused")
        if order == "end":  # TorchServe answers before it closes the sequence.
            eventually(lambda: server.post(route, data=b"0", headers={ID: "c"}).ok)
    return said


@pytest.mark.long
def test_sequences_get_the_answers_that_stock_torchserve_gives(tmp_path):
    folder = Archive(tmp_path / "team")
    files = {"handler.py": SUMS, "own.yaml": SETTINGS}
    archive = mar(folder.folder / "store", "sums", files=files, config_file="own.yaml")
    folder.config("models: {sums: {path: store/sums.mar}}")
    with serve_archive(archive, tmp_path, "sums", wait=False) as stock:
        eventually(lambda: "WORKER_MODEL_LOADED" in stock.log())
        before = conversation(stock, "")
    with serve_own(folder.folder, tmp_path) as ours:
        ours.wait_until_loaded()
        after = conversation(ours, "sums")
    assert after == before == ["1;", "10;", "3;", "refused", "10;10;10;", "3;", "5;", "11;"]
