import json
from importlib.util import find_spec
from pathlib import Path
from zipfile import ZipFile

import pytest
from packaging.requirements import Requirement
from typer.testing import CliRunner

import loadbay
from loadbay.cli import app
from loadbay.cli.requirements import requirements
from loadbay.config import CONFIG_NAME
from tests.support.configs import read_config

MODELS = "models: {a: {path: a.pt}}"


@pytest.fixture(autouse=True)
def source(archive, monkeypatch):
    archive.scaler("a.pt")
    archive.config(MODELS)
    monkeypatch.chdir(archive.folder)


def needs(archive, content=b"", config=MODELS):
    archive.write("requirements.txt", content)
    archive.config(config)
    text, failures = requirements(read_config(archive.folder, CONFIG_NAME, lambda _: {}))
    return text.splitlines(), [f"{failure.severity}: {failure.message}" for failure in failures]


def names(lines):
    return {Requirement(line).name for line in lines}


def pack():
    return CliRunner().invoke(app, ["pack", ".", "--vendor"])


def test_the_archive_names_its_requirements_and_passes_its_check(archive):
    mine = archive.write("requirements.txt", "requests>=2\ntorch==1.0\n")
    assert pack().exit_code == 0
    packed = ZipFile("model_store/archive.mar")
    name = json.loads(packed.read("MAR-INF/MANIFEST.json"))["model"]["requirementsFile"]
    listed = names(packed.read(name).decode().splitlines())
    assert listed >= {"orjson", "pydantic", "requests"}
    assert not listed & {"torch", "torchserve", "torch-model-archiver", "typer", "rich", "tokenizers"}
    assert mine.read_text() == "requests>=2\ntorch==1.0\n"
    assert loadbay.check("model_store/archive.mar").ok


def test_the_own_servers_packages_are_listed_only_if_the_user_lists_them(archive):
    own = {"grpcio", "httptools", "prometheus-client", "protobuf", "python-multipart", "uvicorn", "uvloop"}
    assert names(needs(archive, b"protobuf")[0]) & own == {"protobuf"}


def test_a_file_as_an_editor_saves_it_reads_like_a_clean_one(archive):
    clean = needs(archive, b"-f wheels\nrequests>=2\nTorch\n")
    assert needs(archive, b"\xef\xbb\xbf-f wheels\r\n\r\n# mine\r\n requests >= 2  # why\r\ntorch") == clean
    assert needs(archive, "-f wheels\nrequests\\\n>=2\nTorch\n".encode("utf-16")) == clean
    assert (clean[0][0], clean[0][-1]) == ("-f wheels", "requests>=2")
    assert clean[1] == ["warning: Left out, since the host or the archive provides them: torch."]


@pytest.mark.parametrize(
    ("content", "says"),
    [
        ("-f caf\xe9\n".encode("latin-1"), "requirements.txt is not UTF-8"),
        (b"requests\n-r more.txt", "requirements.txt:2 is neither"),
        (b"requests==2 --hash=sha256:00", "requirements.txt:1 is neither"),
        (b"deepspeed", "a second torch for deepspeed"),
        (b"safetensors[torch]", "a second torch for safetensors"),
        (b"absent-package", "absent-package is not installed here"),
    ],
)
def test_what_could_bring_a_second_torch_or_cannot_be_read_packs_nothing(archive, content, says):
    if "deepspeed" in says and not find_spec("deepspeed"):
        pytest.skip("DeepSpeed is not installed.")
    archive.write("requirements.txt", content)
    result = pack()
    assert (result.exit_code, says in result.output) == (1, True), result.output
    assert not Path("model_store").exists()


def test_a_package_for_another_platform_need_not_be_installed(archive):
    assert needs(archive, b"absent-package; sys_platform == 'win32'")[1] == []


def test_a_venv_allows_what_depends_on_torch_unless_there_are_ranks(archive):
    lines, failures = needs(archive, b"deepspeed", f"useVenv: true\n{MODELS}")
    assert (lines[-1], failures) == ("deepspeed", [])
    for count in (1, 2):
        ranks = f"useVenv: true\nparallelType: tp\ntorchrun: {{nproc-per-node: {count}}}\n{MODELS}"
        assert "error: TorchServe starts ranks outside the venv" in needs(archive, config=ranks)[1][0]


def test_a_folder_that_pip_would_replace_is_refused(archive):
    archive.write("tokenizers/tokenizer.json", "{}")
    assert needs(archive)[1] == []
    text = "models: {a: {path: a.pt, task: text-embedding, tokenizer: tokenizers}}"
    lines, failures = needs(archive, config=text)
    assert "tokenizers" in names(lines)
    assert failures == ["error: pip would replace your `tokenizers` with the package of that name."]


def test_an_llms_packages_are_left_to_the_host(archive):
    lines, failures = needs(archive, config="models: {a: {path: chat, task: text-generation}}")
    assert not names(lines) & {"deepspeed", "transformers", "tokenizers"}
    assert failures == [
        "warning: The packages of loadbay's extras are left to the host: deepspeed, transformers."
    ]


def test_a_package_that_a_class_imports_and_no_one_lists_is_warned_of(archive):
    archive.classes("import requests, yaml, ours")
    archive.write("ours.py", "")
    config = "models: {a: {class: 'mine:Model'}}"
    assert needs(archive, b"", config)[1] == [
        "warning: Your models import what this file does not list: requests."
    ]
    assert needs(archive, b"Requests", config)[1] == []


@pytest.mark.parametrize(("torch", "is_held"), [("2.2.2+cpu", True), ("2.3.0a0", False)])
def test_numpy_is_held_back_for_an_old_torch(archive, monkeypatch, torch, is_held):
    monkeypatch.setattr("loadbay.cli.requirements.installed", {"torch": torch}.get)
    assert ("numpy<2" in needs(archive)[0]) == is_held
