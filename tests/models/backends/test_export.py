import re
import subprocess
import sys
from pathlib import Path
from zipfile import ZipFile

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, models, pre_tokenizers
from torch import nn

from loadbay import check
from loadbay.failures import LoadError
from loadbay.files.formats.exported import NoProgram, read_program
from loadbay.files.formats.torchscript import DamagedArchive
from loadbay.files.formats.zips import OverLimit
from tests.support.archives import failure_of

exports = pytest.mark.skipif(not hasattr(torch, "export"), reason="this torch has no torch.export")


class Net(nn.Module):
    def __init__(self, device="cpu"):
        super().__init__()
        self.layer = nn.Linear(2, 2, bias=False)
        self.layer.weight.data = torch.tensor([[0.0, 2.0], [2.0, 0.0]]).t()
        self.register_buffer("spare", torch.ones(3, device=device))
        self.shift = torch.tensor([9.0, 1.0, 1.0])[1:]

    def forward(self, x):
        return self.layer(x) + self.shift


def export(path, module, *args, shapes=None, **kwargs):
    torch.export.save(torch.export.export(module.eval(), args, kwargs, dynamic_shapes=shapes), path)
    return path


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    path = tmp_path_factory.mktemp("export") / "net.pt2"
    return export(path, Net(), torch.ones(2, 2), shapes=[{0: torch.export.Dim("rows", max=4)}])


def rewritten(source, target, record, change):
    with ZipFile(source) as old, ZipFile(target, "w") as new:
        for name in old.namelist():
            content = change(old.read(name)) if name.endswith(record) else old.read(name)
            if content is not None:
                new.writestr(name, content)


@exports
def test_a_program_is_served_from_its_mapped_file_without_a_config(program, archive):
    path = archive.write("net.bin", program.read_bytes())
    client = archive.client()
    assert client.post("net", json=[[1, 2]] * 3).json() == [[5, 3]] * 3
    entry = client.get("_status").json()["models"]["net"]
    assert (entry["backend"], entry["bytes"]) == ("export", entry["estimated_bytes"])
    assert str(path) in Path("/proc/self/maps").read_text()


@exports
def test_an_input_that_the_program_was_not_exported_for_is_a_400(program, archive):
    archive.write("net.pt2", program.read_bytes())
    client = archive.client()
    for body, said in [
        ([[1, 2]] * 5, "<= 4"),
        ([[1, 2, 3]], "== 2"),
        ([1, 2], "2-D"),
        ([[[1, 2]] * 2], "2-D"),
    ]:
        reply = client.post("net", json=body)
        assert reply.status_code == 400 and said in reply.json()["message"], reply.text


@exports
@pytest.mark.parametrize(
    ("record", "change", "kind"),
    [
        ("model.json", lambda text: re.sub(rb'(torch_version": ")\d+', rb"\g<1>9", text), "version_mismatch"),
        ("model.json", lambda text: text.replace(b"aten.linear", b"mine.linear"), "dependency_missing"),
        ("model.json", lambda _: None, "artifact_format"),
        ("weight_0", lambda _: b"", "artifact_corrupt"),
        ("weight_0", lambda _: None, "artifact_corrupt"),
        ("weights_config.json", lambda text: text[:50], "artifact_corrupt"),
    ],
)
def test_the_check_names_a_fault_from_the_headers(record, change, kind, program, archive):
    rewritten(program, archive.folder / "net.pt2", record, change)
    assert [failure.kind for failure in check(archive.folder).failures] == [kind]


@exports
def test_meta_tensors_truncation_and_the_wrong_backend_fail_alone(program, archive):
    export(archive.folder / "hollow.pt2", Net("meta"), torch.ones(2, 2))
    archive.write("cut.pt2", program.read_bytes()[:-200])
    archive.scaler("script.pt")
    archive.config(f"""
        models:
          meta_tensor: {{path: hollow.pt2}}
          artifact_corrupt: {{path: cut.pt2}}
          artifact_format: {{path: script.pt, backend: export}}
          sound: {{path: {program}, warmup: {{shape: [1, 2]}}}}
    """)
    client = archive.client()
    assert client.post("sound", json=[[1, 2]]).json() == [[5, 3]]
    for kind in ("meta_tensor", "artifact_corrupt", "artifact_format"):
        assert failure_of(client.post(kind, json=[[1, 2]]))["kind"] == kind


@exports
def test_init_and_check_take_a_program_without_importing_torch(program, archive):
    archive.write("net.pt2", program.read_bytes())
    code = (
        "import sys, pathlib, loadbay; from loadbay.cli.init import init; init([pathlib.Path('net.pt2')]);"
        "assert loadbay.check('.').ok and 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], cwd=archive.folder, check=True, timeout=60)
    assert "task: tensor" in (archive.folder / "model-config.yaml").read_text()


class Embedder(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding.from_pretrained(torch.eye(3))

    def forward(self, input_ids, attention_mask):
        return {"last_hidden_state": self.table(input_ids) * attention_mask[..., None]}


@exports
def test_a_text_task_calls_a_program_that_was_exported_with_keywords(archive):
    ids, free = torch.ones(2, 5, dtype=torch.long), dict.fromkeys([0, 1], torch.export.Dim.DYNAMIC)
    export(archive.folder / "net.pt2", Embedder(), ids, shapes=[free, free], attention_mask=ids.clone())
    tokenizer = Tokenizer(models.WordLevel({"?": 0, "a": 1, "b": 2}, "?"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    archive.write("tokenizer.json", tokenizer.to_str())
    archive.config("models: {net: {path: net.pt2, task: text-embedding, tokenizer: tokenizer.json}}")
    assert archive.client().post("net", json=["a a a", "b"]).json() == [[0, 1, 0], [0, 0, 1]]


@exports
@given(data=st.data())
def test_any_changed_byte_is_read_or_named_as_damage(data, program):
    content = bytearray(program.read_bytes())
    content[data.draw(st.integers(0, len(content) - 1))] ^= data.draw(st.integers(1, 255))
    (path := program.with_name("changed")).write_bytes(content)
    with path.open("rb") as file:
        try:
            assert read_program(file).weight_bytes <= len(content)
        except (DamagedArchive, NoProgram, OverLimit):
            return


def test_a_torch_without_export_is_a_version_mismatch(archive, monkeypatch):
    monkeypatch.setattr("loadbay.models.backends.export.installed", lambda _: "1.13.1")
    with ZipFile(archive.folder / "old.pt2", "w") as old:
        old.writestr("serialized_exported_program.json", "{}")
    (failure,) = check(archive.folder).failures
    assert failure.kind == "version_mismatch" and "needs torch 2.2, and this is 1.13.1" in failure.message


@exports
def test_change_in_torchs_private_tree_functions_is_a_version_mismatch(monkeypatch):
    from loadbay.models.backends.program import Program

    exported = torch.export.export(Net(), (torch.ones(1, 2),))
    module = exported.module()
    monkeypatch.setattr(type(exported), "module", lambda self: module)
    monkeypatch.delattr("torch.utils._pytree.tree_unflatten")
    with pytest.raises(LoadError) as raised:
        Program(exported)
    assert [failure.kind for failure in raised.value.failures] == ["version_mismatch"]


@exports
def test_program_with_a_neuron_core_runs_on_the_cpu_with_a_warning(archive):
    export(archive.folder / "net.pt2", Net(), torch.ones(1, 2))
    archive.config("models: {net: {path: net.pt2, device: 'neuron:0'}}")
    report = archive.client().get("_status").json()["models"]["net"]
    assert (report["state"], report["device"]) == ("ready", "cpu")
    assert [failure["severity"] for failure in report["failures"]] == ["warning"]
