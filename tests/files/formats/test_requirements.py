import pytest

from loadbay.files.formats.requirements import numbered_lines


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_continued_line_has_the_number_of_its_start(tmp_path, encoding):
    text = "# ours\r\n\r\na==1 \\\r\n--hash=sha256:00  # why\r\nb @ https://host/b#egg=b\r\nc\\"
    (tmp_path / "r.txt").write_bytes(text.encode(encoding))
    lines = list(numbered_lines(tmp_path / "r.txt"))
    assert lines == [(3, "a==1 --hash=sha256:00"), (5, "b @ https://host/b#egg=b"), (6, "c")]
