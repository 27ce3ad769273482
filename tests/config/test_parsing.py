import json
from pathlib import Path

import pytest
import yaml
from hypothesis import example, given, settings
from hypothesis import strategies as st

from loadbay.cli.json_schema import json_schema
from loadbay.frontends.torchserve.key_checks import check_frontend
from tests.support.configs import read_config

MODELS = "models:\n  a: {path: a.pt}\n"
BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(12))


def read(archive, text):
    archive.config(text)
    return read_config(archive.folder, "model-config.yaml", lambda folder: {})


@pytest.mark.parametrize(
    ("text", "says"),
    [
        ("#" * (2 << 20) + "\n", "size limit of 2.0 MiB"),
        ("a: " + "[" * 500_000, "limit of 32 levels"),
        (f"a: &a {'[' * 20}{']' * 20}\nb: {'[' * 20}*a{']' * 20}", "limit of 32 levels"),
        (BOMB, "limit of 250,000 values"),
        ("a: &a [*a]", "no complete value"),
        (MODELS.encode("utf-16"), "not UTF-8"),
        (MODELS.encode("utf-16-le"), "U+0000"),
        ("# é\n".encode("cp1252"), "not UTF-8"),
        ("batchSize:\t8\n", "'\\t'"),
        ("models: {a: {labels: [2024-13-01]}}", "quote it"),
        ("a: !!bool maybe", "quote it"),
        (f"{MODELS}---\n{MODELS}", "single document"),
    ],
    ids=lambda value: ascii(value)[:24],
)
def test_yaml_past_a_limit_or_fatal_to_the_worker_is_refused(archive, text, says):
    [failure] = read(archive, text).failures
    assert failure.kind == "config_invalid"
    assert says in failure.message


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (f"```yaml\n{MODELS}```\n", "Markdown code fence"),
        (f"~~~\n{MODELS}~~~\n", "Markdown code fence"),
        (f"yaml\nCopy code\n{MODELS}", "caption"),
        (f"cat > model-config.yaml <<EOF\n{MODELS}EOF\n", "shell's command"),
        (f"{MODELS}<<<<<<< HEAD\nbatchSize: 1\n=======\n", "merge conflict"),
        ("models:\xa0\n  a:\n    path: a.pt\n", "no-break space"),
        ("models:\n  a:\xa0{path: a.pt}\n", "no-break space"),
        ("models:\n  a:\n    path:\xa0a.pt\n", "no-break space"),
        ("models:\n  a:\n    path:\xa0a.pt\n    load: lazy\n", "no-break space"),
        ("models:\n  a:\n    path\xa0: a.pt\n", "no-break space"),
        ("models:\n\xa0\xa0a:\n\xa0\xa0\xa0\xa0path: a.pt\n", "no-break space"),
        ("models:\n  a:\n    \u200bpath: a.pt\n", "zero width space"),
        ("models:\n  a:\n    path\uff1aa.pt\n", "fullwidth colon"),
        ("models:\n  a:\n    path: a.pt\n    load: \u201clazy\u201d\n", "left double quotation mark"),
    ],
    ids=lambda value: ascii(value)[:24],
)
def test_what_pasting_leaves_is_named(archive, text, cause):
    failure = read(archive, text).failures[0]
    assert cause in failure.message
    assert failure.hint


def test_a_pasted_character_that_hides_a_key_gets_a_warning_and_one_in_text_does_not(archive):
    text = "batchSize\xa0: 8\nmodels:\n  a: {path: a\xa0b.pt, options: {say: '\u201cno\u201d'}}  # \xa0\n"
    config = read(archive, text)
    [warning] = [one for one in config.other_failures() if "U+" in one.message]
    assert (config.failures, warning.severity, warning.where) == ((), "warning", "model-config.yaml:1")


@pytest.mark.parametrize(
    ("more", "model", "line"),
    [("  a: {path: b.pt}", "a", 3), ("  1: {path: a}\n  '1': {path: b}", "1", 4), (MODELS, None, 3)],
)
def test_duplicate_key_names_its_second_line(archive, more, model, line):
    [failure] = read(archive, MODELS + more).failures
    assert (failure.model, failure.where) == (model, f"model-config.yaml:{line}")


def test_key_may_override_one_that_was_merged_in(archive):
    config = read(archive, "d: &d {path: a.pt, load: lazy}\nmodels:\n  a: {<<: *d, path: b.pt}")
    assert (config.failures, config.specs["a"].path, config.specs["a"].load) == ((), "b.pt", "lazy")


@pytest.mark.parametrize("version", ["2.1", "2.10", "2"])
def test_bare_version_is_answered_as_it_was_typed(archive, version):
    [failure] = read(archive, f"loadbay:\n  requires: {{torch: {version}}}\n{MODELS}").failures
    assert f'">={version}"' in failure.message


@pytest.mark.parametrize("form", ["{}", "sha256:{}", "{}  a.pt", "SHA256 (a.pt) = {}"])
@pytest.mark.parametrize("digest", ["Ab" * 32, "01" * 32])
def test_digest_is_read_as_people_paste_it(archive, form, digest):
    config = read(archive, f"models:\n  a:\n    path: a.pt\n    sha256: {form.format(digest)}")
    assert config.specs["a"].sha256 == digest.lower()


@pytest.mark.parametrize(("size", "count"), [("2gb", 2 * 10**9), ("2GB", 2 * 10**9), ("2 GiB", 2 << 30)])
def test_size_is_read_in_any_spelling(archive, size, count):
    assert read(archive, f"loadbay: {{memory_budget: {size}}}\n{MODELS}").settings.memory_budget == count


def test_a_thousand_models_fit(archive):
    entries = "".join(f"  m{n}: {{path: m{n}.pt, warmup: {{shape: [1, 2]}}}}\n" for n in range(1000))
    config = read(archive, f"models:\n{entries}")
    assert (len(config.specs), config.failures) == (1000, ())


@settings(max_examples=400)
@given(
    st.lists(st.sampled_from([*"a1:,-?!#|>[]{}\"'\t\n =%@\\", ": ", "<<", "&x ", "*x"]), max_size=8).map(
        "".join
    )
)
@example("[a?b]")
def test_what_we_accept_the_workers_own_parser_accepts(archive, text):
    config = read(archive, f"{MODELS}x: {text}".encode())
    assert all(one.message for one in [*config.other_failures(), *check_frontend(config.document)])
    if config.document.root:
        yaml.safe_load(f"{MODELS}x: {text}")
    else:
        assert config.failures[0].where.startswith("model-config.yaml:")


def test_committed_json_schema_is_the_current_one():
    committed = Path(__file__).parents[2] / "configs/model-config.schema.json"
    assert json.loads(committed.read_text()) == json_schema(), f"loadbay check --schema > {committed}"
