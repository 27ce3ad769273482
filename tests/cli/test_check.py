import hashlib
import json
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st
from typer.testing import CliRunner

import loadbay
from loadbay.cli import app
from loadbay.cli.archiver import HANDLER, pack
from loadbay.cli.programs import environment
from loadbay.failures import errors

FORMATS = ["zip-store", "default", "tgz", "no-archive"]
WORKERS = "minWorkers: 1\nmaxWorkers: 1\n"


def run(*arguments):
    return CliRunner().invoke(app, ["check", *map(str, arguments)])


def found(path):
    return {(f.model, f.kind.value, f.where) for f in errors(loadbay.check(path).failures)}


def stock(archive, *flags, handler=HANDLER):
    command = ["torch-model-archiver", "--model-name", "x", "--version", "1", "--handler", handler, *flags]
    env = environment() | {"TMPDIR": str(archive.folder.parent)}
    subprocess.run(command, cwd=archive.folder, env=env, check=True)
    return archive.folder / "x.mar"


@pytest.mark.parametrize("form", FORMATS)
def test_archive_has_the_same_problems_as_its_folder(archive, tmp_path, form):
    digest = hashlib.sha256(archive.scaler("sub/a.pt", width=512).read_bytes()).hexdigest()
    archive.write("cut.pt", archive.scaler("big.pt", width=512).read_bytes()[:900_000])
    archive.config(f"""
        maxWorkers: "1"
        models:
          a: {{path: sub/a.pt, sha256: {digest}}}
          big: {{path: big.pt}}
          cut: {{path: cut.pt}}
          gone: {{path: gone.pt}}
    """)
    made = pack(archive.folder, tmp_path / "store", "zoo", form)
    assert found(made) == {
        (None, "config_invalid", "model-config.yaml:1"),
        ("cut", "artifact_corrupt", "model-config.yaml:5"),
        ("gone", "artifact_missing", "model-config.yaml:6"),
    }
    result, of_folder = loadbay.check(made), loadbay.check(archive.folder)
    assert result["failures"] == of_folder["failures"]
    assert result["plan"]["models"] == of_folder["plan"]["models"]


def test_exit_status_and_json_follow_the_contract(archive):
    archive.scaler("a.pt")
    config = archive.write("any.yml", "minWorkers: 1\nmodels: {a: {path: a.pt}}")
    printed = json.loads((passed := run(config, "--json")).stdout)
    assert (passed.exit_code, printed["ok"], list(printed)) == (0, True, ["ok", "failures", "plan"])
    assert printed["failures"] == loadbay.check(config).to_dict()["failures"] != []
    assert run(archive.write("a.mar", b"PK\x03\x04")).exit_code == 1
    assert run(archive.folder / "absent").exit_code == 2


def test_check_imports_no_torch_and_runs_no_code_of_the_archive(archive, tmp_path):
    archive.scaler("a.pt")
    archive.write("kit/__init__.py", "raise SystemExit(3)")
    archive.write("kit/mine.py", "class B: ...")
    archive.config(WORKERS + "models: {a: {path: a.pt}, b: {class: 'kit.mine:B'}}")
    made = pack(archive.folder, tmp_path / "store", "zoo")
    program = "import sys, loadbay; assert loadbay.check(sys.argv[1]).ok and 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", program, made], check=True)


def test_faulty_classes_are_found_from_their_source(archive):
    archive.classes("class Good(Model): ...")
    archive.write("broken.py", b"\ndef f(:\n")
    archive.write("starry.py", "from mine import *")
    names = {"a": "absent:A", "b": "broken:B", "c": "mine:God", "d": "mine:Good", "e": "starry:Good"}
    archive.config(WORKERS + "models:\n" + "".join(f"  {k}: {{class: '{v}'}}\n" for k, v in names.items()))
    assert found(archive.folder) == {
        ("a", "dependency_missing", "model-config.yaml:4"),
        ("b", "config_invalid", "broken.py:2"),
        ("c", "config_invalid", "model-config.yaml:6"),
    }


def test_stray_config_and_flattened_files_are_named(archive):
    archive.scaler("en/a.pt")
    archive.write("mine.yaml", WORKERS + "models: {a: {path: en/a.pt}}")
    stray, flattened = errors(loadbay.check(stock(archive, "--extra-files", "mine.yaml,en")).failures)
    assert "--config-file" in stray.hint
    assert flattened.message == "en/a.pt is not in the archive, but a.pt is."


@pytest.mark.parametrize(
    ("handler", "says"), [("image_classifier", "TorchServe's own"), ("mine.py", "exactly one class")]
)
def test_handler_that_cannot_run_loadbay_is_named(archive, handler, says):
    archive.scaler("a.pt")
    archive.classes("class A: ...\nclass B: ...")
    [failure] = errors(loadbay.check(stock(archive, "--extra-files", "a.pt", handler=handler)).failures)
    assert says in failure.message


KEYS = st.sampled_from(["modelName", "modelVersion", "handler", "configFile", "serializedFile"])


@given(
    st.dictionaries(KEYS, st.none() | st.integers() | st.text(max_size=5) | st.just("a." * 200)) | st.none()
)
def test_any_manifest_without_a_real_handler_is_an_error(archive, model):
    archive.write("MAR-INF/MANIFEST.json", json.dumps({"model": model}))
    assert any(str(where).startswith("MAR-INF/MANIFEST.json") for _, _, where in found(archive.folder))


def test_with_load_a_crash_a_hang_or_a_flipped_bit_costs_one_model(archive):
    archive.scaler("a.pt")
    content = bytearray(archive.scaler("flipped.pt", width=64).read_bytes())
    content[8000] ^= 1
    archive.write("flipped.pt", bytes(content))
    archive.classes("""
        class Crash(Model):
            def load(self): __import__("ctypes").string_at(0)
        class Hang(Model):
            def load(self): __import__("ctypes").PyDLL(None).sleep(600)
        class User(Model):
            def load(self): print("noise", self.uses["a"].module(torch.ones(1, 2)))
    """)
    archive.config("""
        models:
          crash: {class: "mine:Crash"}
          hang: {class: "mine:Hang", load_timeout: 1}
          user: {class: "mine:User", uses: a}
          orphan: {class: "mine:User", uses: crash}
          a: {path: a.pt}
          flipped: {path: flipped.pt}
    """)
    assert found(archive.folder) == set()
    failures = json.loads(run(archive.folder, "--load", "--json").stdout)["failures"]
    assert {f["model"]: f["kind"] for f in failures if f["severity"] == "error"} == {
        "crash": "crashed",
        "hang": "timeout",
        "orphan": "upstream_failed",
        "flipped": "artifact_corrupt",
    }


def test_the_plan_counts_the_workers_of_the_chosen_frontend(archive):
    archive.scaler("a.pt")
    archive.config("minWorkers: 7\nmodels: {a: {path: a.pt}}")
    result = CliRunner().invoke(app, ["check", str(archive.folder), "--json", "--frontend", "loadbay"])
    assert (json.loads(result.stdout)["plan"]["workers"], json.loads(result.stdout)["failures"]) == (7, [])
