from zipfile import ZIP_DEFLATED, ZIP_STORED

import pytest
import torch
from torch import nn

from loadbay.failures import Kind, LoadError
from loadbay.models.backends.base import Estimate
from loadbay.models.backends.registry import named
from tests.support.scripted import CPU, rewritten, saved, spec_of


def linear(path):
    return saved(nn.Linear(16, 16), path)


FAULTS = {
    "empty": (Kind.ARTIFACT_CORRUPT, lambda path: path.touch()),
    "truncated": (Kind.ARTIFACT_CORRUPT, lambda path: path.write_bytes(linear(path).read_bytes()[:-100])),
    "has 64 of the 1024": (
        Kind.ARTIFACT_CORRUPT,
        lambda path: rewritten(linear(path), {"data/0": lambda data: data[:64]}),
    ),
    "has 0 of the 64": (
        Kind.ARTIFACT_CORRUPT,
        lambda path: rewritten(linear(path), {"data/1": lambda _: None}),
    ),
    "torch.save": (Kind.ARTIFACT_FORMAT, lambda path: torch.save(nn.Linear(2, 2).state_dict(), path)),
    "folder": (Kind.ARTIFACT_FORMAT, lambda path: path.mkdir()),
    "unknown format": (Kind.ARTIFACT_FORMAT, lambda path: path.write_text("hello")),
}


@pytest.mark.parametrize("words", FAULTS)
def test_a_bad_file_is_named_by_check_and_refused_by_load(words, tmp_path):
    kind, write = FAULTS[words]
    write(tmp_path / "net.pt")
    spec = spec_of(tmp_path / "net.pt")
    [failure] = named("torchscript").check(spec)
    assert (failure.kind, failure.model, failure.where) == (kind, "net", "model-config.yaml:3")
    assert words in failure.message
    assert failure.hint
    with pytest.raises(LoadError, match=words):
        named("torchscript").load(spec, CPU)


def test_a_sound_file_passes_and_its_weights_are_estimated(tmp_path):
    spec = spec_of(linear(tmp_path / "net.pt"))
    assert list(named("torchscript").check(spec)) == []
    assert named("torchscript").estimate(spec) == Estimate((16 * 16 + 16) * 4, shared=True)


@pytest.mark.parametrize("compression", [ZIP_STORED, ZIP_DEFLATED])
def test_a_file_saved_with_meta_tensors_never_loads(compression, tmp_path):
    path = rewritten(saved(nn.Linear(4, 4, device="meta"), tmp_path / "net.pt"), compression=compression)
    with pytest.raises(LoadError, match="2 of its 2 tensors") as caught:
        named("torchscript").load(spec_of(path), CPU)
    assert [(failure.kind, failure.stage) for failure in caught.value.failures] == [
        (Kind.META_TENSOR, "load")
    ]
