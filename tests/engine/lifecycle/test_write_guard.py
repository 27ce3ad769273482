import subprocess

import pytest

from loadbay.engine.lifecycle.write_guard import WriteGuard
from loadbay.files.watching.read_leases import is_being_written


def test_writer_is_held_until_the_model_has_moved_to_a_copy(tmp_path):
    path, guard, copied = tmp_path / "weights", WriteGuard(), []
    guard.start()
    with path.open("w") as unfinished:
        unfinished.write("old")
        seen = (guard.take(path).is_being_written, is_being_written(path))
    file = guard.take(path)
    if not file.is_safe:
        pytest.skip("This file system has no leases.")
    assert (seen, is_being_written(path)) == ((True, True), False)

    file.loaded(lambda _: copied.append(path.stat().st_size))
    subprocess.run(["tee", path], input=b"much newer", stdout=subprocess.DEVNULL, check=True, timeout=30)
    assert (copied, path.read_text(), file.was_overwritten()) == ([3], "much newer", False)
