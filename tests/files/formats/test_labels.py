import json

import pytest

from loadbay.failures import LoadError
from loadbay.files.formats.labels import read_labels


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.json", '["cat", "sea lion"]'),
        ("a.JSON", '\ufeff{"1": "sea lion", "0": "cat"}'),
        ("a.json", '{"0": ["n01", "cat"], "1": ["n02", "sea lion"]}'),
        ("a.json", '{"object_type_names": ["cat", "sea lion"]}'),
        ("config.json", '{"model_type": "x", "id2label": {"0": "cat", "1": "sea lion"}}'),
        ("a.txt", "\ufeffcat \r\nsea lion\r\n\r\n"),
        ("a.txt", '["cat", "sea lion"]'),
        ("a.json", '{"2": "sea lion", "1": "cat"}'),
        ("a.json", '{"sea lion": 1, "cat": 0}'),
        ("a.json", '{"class_to_idx": {"sea lion": 1, "cat": 0}}'),
        ("a.txt", "{0: 'cat',\n 1: 'sea lion'}\n"),
        ("a.txt", "1 sea lion\n0 cat"),
        ("a.txt", "1. cat\r\n2. sea lion\r\n"),
        ("a.txt", "1: 'sea lion'\n0: 'cat'"),
        ("a.txt", "sea lion 1\ncat 0"),
        ("a.txt", "id,label\n1,sea lion\n0,cat"),
        ("a.txt", "sea lion\t1\ncat\t0"),
        ("a.csv", '\ufeffClassId;Name\r\n1;"sea lion"\r\n0;cat\r\n;\r\n'),
        ("a.csv", "cat,\nsea lion,"),
        ("a.tsv", "1\tsea lion\n0\tcat\n"),
        ("a.json", '[["sea lion", 1], ["cat", 0]]'),
        ("a.txt", '[[1, "sea lion"], [0, "cat"]]'),
        ("a.txt", "[(1, 'sea lion'), (0, 'cat')]"),
    ],
)
def test_every_form_gives_the_labels_in_index_order(tmp_path, name, content):
    (tmp_path / name).write_bytes(content.encode())
    assert read_labels(tmp_path / name) == ["cat", "sea lion"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "does not exist"),
        ("[]", "holds none"),
        ('["cat",', "Expecting value"),
        ('{"0": "cat", "2": "dog"}', "index 1 has no label"),
        ('{"cat": "dog"}', "`cat` is not an index"),
        ('{"cat": 0, "dog": 0}', "index 0 has two labels"),
        ('{"2": "cat", "3": "dog"}', "index 1 has no label"),
        ("[null]", "null is not a label"),
        ('{"0": "cat", "0": "dog"}', "`0` has two values"),
        ("{0: 'cat', 0: 'dog'}", "`0` has two values"),
        ('{"0": 1, "1": 2, "2": 0}', "either its keys or its values"),
        (" ", "it is empty"),
        ('```json\n["cat"]\n```', "code fence"),
    ],
)
def test_a_bad_file_says_what_is_wrong_and_where(tmp_path, content, message):
    if content:
        (tmp_path / "a.json").write_text(content)
    with pytest.raises(LoadError, match=message) as caught:
        read_labels(tmp_path / "a.json", "model-config.yaml:5")
    assert caught.value.failures[0].where == "model-config.yaml:5"


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", b"cat\ncaf\xe9", "line 2 is not UTF-8"),
        ("a.txt", b"0 cat\n2 dog", "index 1 has no label"),
        ("a.txt", b"0 cat\n1 dog\nbird", "`bird` has no index"),
        ("a.txt", b"names:\n- cat\n- dog", "YAML"),
        ("a.csv", b"0,/m/01,cat\n1,/m/02,dog", "not one index and one label"),
    ],
)
def test_a_table_that_could_be_misread_is_refused(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(LoadError, match=message):
        read_labels(tmp_path / name)


@pytest.mark.parametrize(
    "labels",
    [
        ["1 star", "2 stars"],
        ["class 1", "class 0"],
        ["Boeing 737", "Airbus 320"],
        ["tench, Tinca", "cat"],
        ["1", "0"],
    ],
)
def test_a_number_or_a_comma_may_be_part_of_a_label(tmp_path, labels):
    (tmp_path / "a.txt").write_text("\n".join(labels))
    assert read_labels(tmp_path / "a.txt") == labels


@pytest.mark.parametrize(("first", "wrapper"), [(1, "class_to_idx"), (0, "label2id"), (1, None)])
def test_classes_may_be_named_by_numbers(tmp_path, first, wrapper):
    folders = sorted(map(str, range(first, 12)))
    by_name = {name: index for index, name in enumerate(folders)}
    (tmp_path / "a.json").write_text(json.dumps({wrapper: by_name} if wrapper else by_name))
    assert read_labels(tmp_path / "a.json") == folders
