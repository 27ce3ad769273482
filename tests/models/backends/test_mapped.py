import gc
import os
from pathlib import Path
from zipfile import ZIP_DEFLATED, ZipFile

import psutil
import pytest
import torch
from torch import nn

from loadbay.models.backends import mapped
from loadbay.models.backends.registry import named
from loadbay.models.backends.weights import meta_tensors, weight_bytes
from tests.support.scripted import CPU, aligned_entry, layers, rewritten, saved, spec_of

X = torch.arange(8.0).reshape(2, 4)


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(4, 4), nn.Linear(4, 4)
        self.second.weight = self.first.weight

    def forward(self, x):
        return self.second(self.first(x))


class Views(nn.Module):
    def __init__(self):
        super().__init__()
        whole = torch.randn(8, 8)
        self.turned, self.stepped, self.spread = whole[4:, 4:].t(), whole[1, ::2], whole[7, 7].expand(4)

    def forward(self, x):
        return x @ self.turned + self.stepped + self.spread


class Strings(nn.Module):
    """Digit strings come both before and after the storage keys that they equal."""

    def __init__(self):
        super().__init__()
        self.before = ["0", "storage", "é"]
        self.table = {"1": torch.randn(4), "2": torch.randn(4), "x": torch.randn(4), "y": torch.randn(4)}
        self.after = ["0", "1", "2", "3", "cpu", "data/0"]

    def forward(self, x):
        return x + self.table["1"], self.table, self.before, self.after


class Restored(nn.Module):
    def __init__(self):
        super().__init__()
        self.kept, self.doubled = torch.randn(4), torch.zeros(4)

    @torch.jit.export
    def __getstate__(self):
        return self.kept, self.training

    @torch.jit.export
    def __setstate__(self, state: tuple[torch.Tensor, bool]):
        self.kept, self.doubled, self.training = state[0], state[0] * 2, state[1]

    def forward(self, x):
        return x + self.doubled + self.kept


class Holder(nn.Module):
    def __init__(self, *tensors):
        super().__init__()
        self.tensors = list(tensors)

    def forward(self, x):
        return self.tensors


class WithConstant(nn.Linear):
    def forward(self, x):
        return super().forward(x) + torch.tensor([1.0, 2.0, 3.0, 4.0])


class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(1))

    def forward(self, x):
        return self.calls.add_(1)


def every_dtype():
    names = "bool uint8 int8 int16 int32 int64 float16 bfloat16 float32 float64 complex64 complex128"
    return Holder(*(torch.arange(7).to(getattr(torch, name)) for name in names.split()))


def quantised():
    return torch.jit.trace(torch.ao.quantization.quantize_dynamic(layers().eval(), {nn.Linear}), X)


MODULES = {
    "traced": lambda: torch.jit.trace(layers().eval(), X),
    "scripted in training mode": layers,
    "frozen": lambda: torch.jit.freeze(torch.jit.script(layers().eval())),
    "frozen strings": lambda: torch.jit.freeze(torch.jit.script(Strings().eval())),
    "quantised": quantised,
    "constants and parameters": lambda: torch.jit.trace(WithConstant(4, 4), X),
    "tied": Tied,
    "views": Views,
    "strings": Strings,
    "setstate": Restored,
    "dtypes": every_dtype,
    "empty and scalar": lambda: Holder(torch.empty(0), torch.empty(3, 0), torch.tensor(2.0), X[2:]),
    "sparse": lambda: Holder(X.to_sparse()),
}


def load(path):
    return named("torchscript").load(spec_of(path), CPU)


def mappings(path):
    lines = Path("/proc/self/maps").read_text().splitlines()
    spans = [line.split()[0].split("-") for line in lines if line.endswith(str(path))]
    return [range(int(start, 16), int(end, 16)) for start, end in spans]


def assert_same(found, expected):
    if isinstance(expected, torch.Tensor):
        torch.testing.assert_close(found, expected, rtol=0, atol=0)
    elif isinstance(expected, dict):
        assert_same(list(found.items()), list(expected.items()))
    elif isinstance(expected, list | tuple):
        for pair in zip(found, expected, strict=True):
            assert_same(*pair)
    else:
        assert found == expected


@pytest.mark.parametrize("kind", MODULES)
def test_mapped_module_equals_the_one_that_torch_loads(kind, tmp_path, monkeypatch):
    path = saved(MODULES[kind](), tmp_path / "net.pt")
    expected = torch.jit.load(path).eval()
    monkeypatch.delattr(torch.jit, "load")
    module = load(path)
    assert not module.training
    assert_same(module(X), expected(X))
    assert meta_tensors(module) == []
    assert 0 < weight_bytes(module) <= weight_bytes(expected)


def test_weights_lie_in_the_mapping_and_stay_tied(tmp_path):
    path = saved(Tied(), tmp_path / "net.pt")
    module = load(path)
    assert all(any(weight.data_ptr() in span for span in mappings(path)) for weight in module.parameters())
    assert module.first.weight.data_ptr() == module.second.weight.data_ptr()


@pytest.mark.parametrize("kind", ["traced", "frozen", "constants and parameters"])
def test_dropping_the_module_unmaps_the_file(kind, tmp_path):
    path = saved(MODULES[kind](), tmp_path / "net.pt")
    module = load(path)
    for _ in range(3):
        module(X)
    assert mappings(path)
    del module
    gc.collect()
    assert not mappings(path)


def test_a_changed_buffer_reaches_neither_the_file_nor_another_copy(tmp_path):
    path = saved(Counter(), tmp_path / "net.pt")
    before = path.read_bytes()
    first, second = load(path), load(path)
    assert [first(X).item(), first(X).item(), second(X).item()] == [1, 2, 1]
    assert mappings(path)
    assert path.read_bytes() == before


def test_classes_of_the_same_name_keep_their_own_code(tmp_path):
    adding, taking = (saved(Counter(), tmp_path / name) for name in ("adding.pt", "taking.pt"))
    with ZipFile(taking) as archive:
        sources = [name.partition("/")[2] for name in archive.namelist() if name.endswith(".py")]
    rewritten(taking, dict.fromkeys(sources, lambda code: code.replace(b"add_", b"sub_")))
    modules = [load(adding), load(taking)]
    assert mappings(adding) and mappings(taking)
    assert [module(X).item() for module in modules * 2] == [1, -1, 2, -2]


@pytest.mark.parametrize("form", [{"compression": ZIP_DEFLATED}, {"misalignment": 1}])
def test_a_rezipped_file_is_loaded_by_torch(form, tmp_path):
    original = layers().eval()
    path = rewritten(saved(original, tmp_path / "net.pt"), **form)
    module = load(path)
    assert not mappings(path)
    assert_same(module(X), original(X))


def test_torch_loads_the_file_where_its_private_interface_is_gone(tmp_path, monkeypatch):
    monkeypatch.delattr(torch._C, "_import_ir_module_from_package")
    path = saved(layers(), tmp_path / "net.pt")
    module = load(path)
    assert not module.training
    assert not mappings(path)


def test_torch_loads_the_file_where_its_private_interface_has_changed(tmp_path, monkeypatch):
    monkeypatch.setattr(torch._C, "_import_ir_module_from_package", lambda one_argument: None)
    expected = layers().eval()
    assert_same(load(saved(expected, tmp_path / "net.pt"))(X), expected(X))


def test_other_devices_byte_orders_and_neuron_code_are_not_mapped(tmp_path):
    def shared(changes):
        path = rewritten(saved(nn.Linear(4, 4), tmp_path / "net.pt"), changes)
        return named("torchscript").estimate(spec_of(path)).shared

    source = (
        f"code/{torch.jit.script(nn.Linear(4, 4))._c.qualified_name.rpartition('.')[0].replace('.', '/')}.py"
    )
    assert shared({})
    assert not shared({source: lambda code: code + b"_0 = ops.neuron.forward_v2(inputs, model)"})
    if torch.__version__ >= "2.1":  # which began to record the byte order
        assert not shared({"byteorder": lambda _: b"big"})
    assert mapped.can_map(CPU)
    assert not mapped.can_map(torch.device("cuda"))


def test_records_past_4_gib_are_mapped_and_nothing_is_read(tmp_path, monkeypatch):
    original = layers().eval()
    small, path = saved(original, tmp_path / "small.pt"), tmp_path / "net.pt"
    with ZipFile(small) as source, ZipFile(path, "w") as archive:
        archive.writestr("small/extra/start", b"")
        archive.start_dir += 4 << 30  # leaves a hole
        for name in source.namelist():
            archive.writestr(aligned_entry(archive, name), source.read(name))
    assert path.stat().st_size > 4 << 30
    process = psutil.Process(os.getpid())
    before = process.memory_info().rss
    module = load(path)
    assert process.memory_info().rss - before < 256 << 20
    assert mappings(path)
    assert_same(module(X), torch.jit.load(path)(X))
