"""Eviction and replaced files, under both frontends."""

import shutil

import pytest

from tests.support.archives import eventually

pytestmark = pytest.mark.long_under("torchserve")

ONE = [[1, 1]]


def test_kill_in_a_reload_marks_no_model_and_a_copied_file_is_picked_up(frontend, archive, tmp_path):
    weights, trap = archive.scaler("../weights/a.pt", 2).resolve(), tmp_path / "trap"
    archive.scaler("b.pt", 3, width=64)
    archive.classes(f"""
        class Trapped(Model):
            def load(self):
                if os.path.exists("{trap}"):
                    os.unlink("{trap}")
                    os.kill(os.getpid(), 9)
                return super().load()
    """)
    archive.config(f"""
        loadbay: {{memory_budget: {64 * 64 * 4}}}
        models:
          a: {{path: {weights}, class: "mine:Trapped", load: lazy}}
          b: {{path: b.pt, load: lazy}}
    """)
    with frontend.serve(archive.folder, tmp_path) as server:
        assert server.post("a", json=ONE).json() == [[2, 2]]
        assert server.post("b", json=[[1] * 64]).json() == [[3] * 64]
        before = server.wait()
        assert before["models"]["a"].items() >= {"state": "idle", "evictions": 1}.items()

        trap.touch()
        server.post("a", json=ONE)
        server.wait(lambda report: report["workers"][0]["pid"] != before["workers"][0]["pid"])
        assert server.post("a", json=ONE).json() == [[2, 2]]

        shutil.copyfile(archive.scaler("../new/a.pt", 5), weights)
        eventually(lambda: server.post("a", json=ONE).json() == [[5, 5]])
