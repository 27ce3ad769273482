import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from loadbay.config import ModelSpec, Settings
from tests.support.configs import read_config

CLEAN = """\
minWorkers: 1
loadbay:
  default: a
models:
  a:
    path: a.pt
    warmup: {shape: [1, 2], dtype: float32}
    load: lazy
"""


def read(archive, text):
    archive.config(text)
    return read_config(archive.folder, "model-config.yaml", lambda folder: {})


def meaning(config):
    return config.settings, {name: dict(spec) for name, spec in config.specs.items()}


@pytest.mark.parametrize(
    "saved",
    [
        b"\xef\xbb\xbf" + CLEAN.encode(),
        CLEAN.replace("\n", "\r\n").encode(),
        CLEAN.replace("\n", "  \n\n").encode(),
        CLEAN.replace("lazy", "Lazy").replace("float32", "FLOAT32").encode(),
        CLEAN.replace("    load: lazy", "    <<: *d\n    options:")
        .replace("minW", "d: &d {load: lazy}\nminW")
        .encode(),
    ],
    ids=["bom", "crlf", "blank lines", "letter case", "anchors and empty keys"],
)
def test_config_as_people_save_it_reads_like_a_clean_one(archive, saved):
    config = read(archive, saved)
    assert config.failures == ()
    assert meaning(config) == meaning(read(archive, CLEAN))


@pytest.mark.parametrize(
    ("entry", "says"),
    [
        ("{path: b.pt, tokeniser: t}", "Unknown key `tokeniser`. Did you mean `tokenizer`?"),
        ("{Path: b.pt}", "Did you mean `path`?"),
        ("{path: b.pt, task: image-clasification}", "Did you mean `image-classification`?"),
        (
            "{path: b.pt, warmup: {shape: [1], dtpye: int64}}",
            "Unknown key `warmup.dtpye`. Did you mean `dtype`?",
        ),
        ("{path: b.pt, warmup: {shape: [-1, 2]}}", "`warmup.shape.0` should be greater than 0"),
        ("{path: b.pt, required: perhaps}", "`required` should be a valid boolean"),
        ("{path: b.pt, labels: l.json}", "`labels` belongs to the task"),
        ("{path: b.pt, task: text-embedding}", "needs a `tokenizer`"),
        ("{class: mine.B}", "`module:ClassName`"),
        ("{class: 'mine:B', uses: [aa]}", "Did you mean `a`?"),
        ("{class: 'mine:B', uses: b}", "cycle: b -> b"),
        ("{path: b.pt, uses: [a]}", "`uses` needs a `class`"),
        ("b.pt", "should be a mapping"),
        ("", "needs a `path`"),
    ],
)
def test_faulty_entry_is_named_with_its_line_and_costs_no_other(archive, entry, says):
    [failure] = read(archive, f"{CLEAN}  b: {entry}\n").failures
    assert (failure.kind, failure.model, failure.where) == ("config_invalid", "b", "model-config.yaml:9")
    assert says in failure.message


@pytest.mark.parametrize("name", ["v1", "_status", "a/b", "'a b'"])
def test_name_that_no_route_could_reach_is_refused(archive, name):
    [failure] = read(archive, f"{CLEAN}  {name}: {{path: b.pt}}\n").failures
    assert failure.model == name.strip("'")


def test_typo_in_the_settings_leaves_the_other_settings_in_force(archive):
    config = read(archive, CLEAN.replace("default: a", "on_failure: exit\n  defualt: a"))
    assert config.settings.on_failure == "exit"
    assert [(failure.model, failure.where) for failure in config.failures] == [(None, "model-config.yaml:4")]


def test_syntax_error_names_its_line(archive):
    [failure] = read(archive, "models:\n  a:\n\tpath: a.pt\n").failures
    assert (failure.kind, failure.where) == ("config_invalid", "model-config.yaml:3")


KEYS = st.sampled_from(
    [field.alias or name for name, field in (ModelSpec.model_fields | Settings.model_fields).items()]
)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=6) | st.dates(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS | st.integers(), inner, max_size=4),
    max_leaves=8,
)


@given(settings=VALUES, entry=VALUES)
def test_any_yaml_gives_a_model_or_a_located_failure(archive, settings, entry):
    config = read(archive, yaml.safe_dump({"loadbay": settings, "models": {"a": entry}}, sort_keys=False))
    assert config.models["a"] or any(failure.model == "a" for failure in config.failures)
    assert all(failure.where.startswith("model-config.yaml:") for failure in config.failures)


def test_names_and_labels_stay_as_they_were_typed(archive):
    entries = "  1.10: {path: a.pt, task: image-classification, labels: [yes, no, 007]}"
    entries += "\n  no: {class: 'm:C', uses: 1.10}"
    config = read(archive, f"loadbay: {{default: no}}\nmodels:\n{entries}\n")
    assert (config.failures, list(config.models), config.settings.default) == ((), ["1.10", "no"], "no")
    assert config.specs["1.10"].labels == ["yes", "no", "007"]
