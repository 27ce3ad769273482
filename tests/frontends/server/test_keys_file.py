"""The keys file, its edits, and rates."""

import json
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

from loadbay.failures import LoadError
from loadbay.frontends.server.keys import Keys
from loadbay.frontends.server.keys_file import parse_keys
from loadbay.frontends.server.rates import Rate, TokenBucket

FIRST = "web:\n  key: hidden-1\n  models: [a]\n"
SECOND = "web:\n  key: hidden-2\n  models: [b]\n  rate: 5/s\n"


def settle(keys):
    for _ in range(5):
        keys.poll()


@pytest.mark.parametrize(
    ("text", "says"),
    [
        ("", "should map"),
        ("web: hidden", "either a `key`"),
        ("web: {key: hidden key}", "without spaces"),
        ("web: {kye: hidden}", "either a `key`"),
        ("web: {key:hidden}", "either a `key`"),
        ("web: {key: hidden", "not valid YAML"),
        ("web:\n  key:\u00a0hidden\n  manage: true", "no-break space"),
        ("web: {sha256: hidden}", "64 hexadecimal"),
        ("a: {key: hidden}\nb: {key: hidden}", "same key"),
        ("a: {key: hidden}\na: {key: hidden2}", "twice"),
        ("web: {key: k, models: hidden}", "list of whole names"),
        ("web: {key: k, models: ['*']}", "list of whole names"),
        ("web:\n  key: k\n  models:\n", "list of whole names"),
        ("web: {key: k, manage: hidden}", "true or false"),
        *(
            (f"web: {{key: k, rate: '{rate}'}}", "as in `100/s`")
            for rate in ["hidden", "100", "0/s", "1,000/s", ""]
        ),
        ('"a\\nb": {key: hidden}', "one line"),
        ("web: &a {key: hidden, models: *a}", "YAML"),
    ],
)
def test_a_faulty_keys_file_is_refused_without_quoting_a_key(archive, text, says):
    with pytest.raises(LoadError) as refusal:
        Keys(file=archive.write("keys.yaml", text))
    said = json.dumps([failure.to_dict() for failure in refusal.value.failures])
    assert says in said and "hidden" not in said


@given(st.lists(st.sampled_from([*"{}[]:,&*!?-\n\t'", "web", " ", "key: ", "hidden", "rate: ", "a", "<<: "])))
def test_any_text_is_read_or_refused(tmp_path_factory, pieces):
    try:
        assert parse_keys(tmp_path_factory.getbasetemp() / "keys.yaml", "".join(pieces))
    except LoadError as error:
        assert "hidden" not in str(error)


@pytest.mark.parametrize("key", ["0123", "1e3", "yes", "12:30", "0x1F"])
def test_a_key_is_the_text_that_was_typed(archive, key):
    keys = Keys(file=archive.write("keys.yaml", f"\ufeffweb:\r\n\r\n  key: {key}\r\n".encode()))
    client = keys.client_of(key)
    assert (client.name, client.models, client.may_manage, client.bucket) == ("web", None, False, None)


def test_a_secrets_swap_of_links_is_followed(tmp_path):
    for name, text in {"..1": FIRST, "..2": SECOND}.items():
        (tmp_path / name).mkdir()
        (tmp_path / name / "keys.yaml").write_text(text)
    for name, target in {"..data": "..1", "..next": "..2", "keys.yaml": "..data/keys.yaml"}.items():
        (tmp_path / name).symlink_to(target)
    keys = Keys("own", tmp_path / "keys.yaml")
    (tmp_path / "..next").rename(tmp_path / "..data")
    settle(keys)
    assert keys.client_of("hidden-1") is None
    assert keys.client_of("hidden-2").models == {"b"}
    assert keys.client_of("own").may_manage


@pytest.mark.parametrize("text", [None, "", "# no one\n", "web: {key: hidden-2", SECOND[:16], SECOND[:34]])
def test_a_broken_edit_changes_nothing_and_is_logged_once(archive, caplog, text):
    keys = Keys(file=(file := archive.write("keys.yaml", FIRST)))
    file.unlink()
    if text is not None:
        file.write_text(text)
    settle(keys)
    assert keys.client_of("hidden-1").models == {"a"}
    assert caplog.text.count("the keys stay as they were") == 1 and "hidden" not in caplog.text
    file.write_text(SECOND)
    settle(keys)
    assert keys.client_of("hidden-2") and not keys.client_of("hidden-1")


def test_a_file_that_is_still_open_for_writing_is_not_read(archive):
    keys = Keys(file=(file := archive.write("keys.yaml", FIRST)))
    start, models, rest = SECOND.partition("  models")
    with file.open("w") as writing:
        writing.write(start)
        writing.flush()
        settle(keys)
        assert keys.client_of("hidden-2") is None
        writing.write(models + rest)
    settle(keys)
    assert keys.client_of("hidden-2").models == {"b"}


def test_an_edit_refills_no_bucket(archive):
    keys = Keys(file=(file := archive.write("keys.yaml", "web: {key: a, rate: 1/h}\n")))
    bucket = keys.client_of("a").bucket
    assert bucket.take(time.monotonic()) == 0
    file.write_text("web: {key: b, rate: 1/h}\n")
    settle(keys)
    bucket = keys.client_of("b").bucket
    assert bucket.take(time.monotonic()) > 3500


def test_a_bucket_allows_a_burst_and_then_its_rate():
    bucket = TokenBucket(Rate.parse("6 / Min"), now=0)
    assert [bucket.take(0) for _ in range(8)] == [0] * 6 + [10, 10]
    assert [bucket.take(now) for now in (4.5, 10.01, 10.01)] == [6, 0, 10]
    assert [bucket.take(9999) for _ in range(7)] == [0] * 6 + [10]
