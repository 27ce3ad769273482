import pytest

import loadbay

MODELS = "models: {a: {path: a.pt}}"


@pytest.fixture(autouse=True)
def source(archive):
    archive.scaler("a.pt")
    archive.config(MODELS)


def test_what_a_check_raises_is_not_blamed_on_a_load(archive):
    archive.config(f"models: {{a: {{path: {'x' * 400}}}}}")
    [failure] = loadbay.check(archive.folder).failures
    assert (failure.stage, failure.model) == ("check", "a")
    assert "load" not in failure.message.partition(":")[0]


def test_config_under_another_name_is_not_passed_over(archive):
    renamed = (archive.folder / "model-config.yaml").rename(archive.folder / "model_config.yml")
    [failure] = loadbay.check(archive.folder).failures
    assert (failure.kind, failure.where) == ("config_invalid", "model_config.yml")
    assert loadbay.check(renamed).ok


def test_model_file_is_not_read_as_yaml(archive):
    [failure] = loadbay.check(archive.folder / "a.pt").failures
    assert (failure.kind, "is TorchScript" in failure.message) == ("artifact_format", True)


@pytest.mark.parametrize("name", ["a.mar", "a.tar.gz"])
@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"", "empty"),
        (b"version https://git-lfs.github.com/spec/v1\n", "LFS"),
        (b"<!-- a -> b -->\n<!--c--><!DOCTYPE html>", "web page"),
    ],
)
def test_archive_that_never_arrived_is_named(archive, name, content, words):
    archive.write(name, content)
    [failure] = loadbay.check(archive.folder / name).failures
    assert (failure.kind, words in failure.message) == ("artifact_corrupt", True)


def test_torchscript_that_lost_its_constants_is_not_called_a_checkpoint(archive):
    path = archive.folder / "a.pt"
    path.write_bytes(path.read_bytes().replace(b"constants.pkl", b"constants.old"))
    [failure] = loadbay.check(archive.folder).failures
    assert (failure.kind, "constants.pkl" in failure.message) == ("artifact_corrupt", True)


def test_workers_that_cannot_fit_are_an_error_even_without_weights(archive):
    archive.config("minWorkers: 900000\nmaxWorkers: 900000\nmodels: {a: {class: 'loadbay:Model'}}")
    verdict = loadbay.check(archive.folder)
    [failure] = verdict.failures
    assert (failure.kind, failure.severity) == ("host_memory", "error")
    assert failure.details["requested_bytes"] == verdict.plan.required_bytes


@pytest.mark.parametrize(("size", "budget"), [("4Gi", 4 << 30), ("512 mi", 512 << 20), ("true", None)])
def test_budget_reads_as_in_kubernetes_and_is_never_a_boolean(archive, size, budget):
    archive.config(f"loadbay: {{memory_budget: {size}}}\n{MODELS}")
    verdict = loadbay.check(archive.folder)
    assert (verdict.plan.budget, verdict.ok) == (budget, budget is not None)


def test_limits_hold_for_yaml_that_only_the_slow_parser_may_judge(archive):
    archive.config(f"y: '?'\nx: [{'1,' * 250_000}]")
    [failure] = loadbay.check(archive.folder).failures
    assert "250,000 values" in failure.message


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (f"```yaml\n{MODELS}\n```", "Markdown"),
        (f"batchSize:\xa01\n{MODELS}", "U+00A0"),
        ("a:\n\tb: 1", "tabs"),
    ],
)
def test_slip_from_pasting_is_named(archive, text, words):
    archive.config(text)
    [failure] = loadbay.check(archive.folder).failures
    assert words in f"{failure.message} {failure.hint}"
