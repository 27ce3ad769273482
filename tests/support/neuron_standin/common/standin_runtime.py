"""Stands in for the Neuron runtime, as AWS documents it. It is no evidence of what hardware does.

All processes share one machine, the folder STANDIN_MACHINE: `settings.json` describes it, and `ledger.json`
says which process holds which cores and how much memory.
"""

import fcntl
import io
import json
import os
import threading
import time
from contextlib import contextmanager
from pathlib import Path

import psutil
import torch

PAGE = 2 << 20
# A load needs several host pages while it stages its program, and keeps one.
STAGING_PAGES, STAGING_SECONDS = 6, 0.15
MACHINE = Path(os.environ["STANDIN_MACHINE"])

_programs = []
_moved = set()
_start_nc = -1
_building = threading.Lock()


def _settings():
    return json.loads((MACHINE / "settings.json").read_text())


def _fail(function, line, message):
    if not _settings()["syslog"]:
        stamp, pid = time.strftime("%Y-%b-%d %H:%M:%S.0505"), os.getpid()
        os.write(2, f"{stamp} {pid:5}:{pid:<5} ERROR  {function:<44} {line}\n".encode())
    raise RuntimeError(message)


def _is_alive(pid):
    try:
        return psutil.Process(int(pid)).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@contextmanager
def _ledger():
    """Every live process's entry, and this one's. What a process holds is freed only by its exit."""
    with (MACHINE / "lock").open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        path = MACHINE / "ledger.json"
        ledger = {pid: entry for pid, entry in json.loads(path.read_text()).items() if _is_alive(pid)}
        empty = {"cores": [], "pages": 0, "programs": [], "tries": 0, "weights": [], "copies": 0}
        own = ledger.setdefault(str(os.getpid()), empty)
        own["tries"] += 1
        try:
            yield list(ledger.values()), own
        finally:
            path.with_suffix(".draft").write_text(json.dumps(ledger))
            path.with_suffix(".draft").replace(path)
            usage = min(MACHINE.glob("sys/devices/virtual/neuron_device/*/neuron_core0/stats/memory_usage"))
            (usage / "host_mem/total").write_text(f"{PAGE * sum(e['pages'] for e in ledger.values())}\n")
            (usage / "device_mem/total").write_text(f"{_device_bytes(ledger.values())}\n")


def _device_bytes(entries):
    return sum(size for entry in entries for _, size in entry["programs"])


def _take_cores(entries, own):
    cores = _settings()["cores"]  # A container's have the host's numbers.
    free = set(cores) - {core for entry in entries for core in entry["cores"]}
    if visible := os.environ.get("NEURON_RT_VISIBLE_CORES"):
        ends = visible.replace("-", ",").split(",")
        runs = [range(int(ends[0]), int(ends[-1]) + 1)]
    else:
        count = int(os.environ.get("NEURON_RT_NUM_CORES", 0)) or len(cores)
        runs = [range(first, first + count) for first in cores]
    own["cores"] = next((list(run) for run in runs if free.issuperset(run)), [])
    if not own["cores"]:
        line = f"NeuronCore(s) not available - Requested:{len(runs[0])} Available:{len(free)}"
        try:
            _fail(
                "NRT:nrt_allocate_neuron_cores", line, "The PyTorch Neuron Runtime could not be initialized."
            )
        except RuntimeError as error:
            if _settings()["abort"]:
                said = f"terminate called after throwing an instance of 'c10::Error'\n  what():  {error}\n"
                os.write(2, said.encode())
                os.abort()
            raise


def _load(neff):
    refused, size = "Could not load the model status=4 message=Allocation Failure", neff.numel()
    with _ledger() as (entries, own):
        if not own["cores"]:
            _take_cores(entries, own)
        if sum(entry["pages"] for entry in entries) + STAGING_PAGES > _settings()["host_pages"]:
            _fail("TDRV:dmem_alloc", f"Failed to alloc HOST memory: {PAGE}", refused)
        if _device_bytes(entries) + size > _settings()["device_bytes"]:
            _fail("TDRV:dmem_alloc_internal", f"Failed to alloc DEVICE memory: {size}", refused)
        used = [core for core, _ in own["programs"]]
        core = min(own["cores"], key=used.count) if _start_nc < 0 else own["cores"][_start_nc]
        own["pages"] += STAGING_PAGES
        own["programs"].append([core, size])
    time.sleep(STAGING_SECONDS)
    with _ledger() as (_, own):
        own["pages"] -= STAGING_PAGES - 1
    with _building:
        _programs.append(bytes(neff.tolist()))
        return len(_programs) - 1


def _forward(x, handle):
    if isinstance(_programs[handle], bytes):
        _programs[handle] = torch.jit.load(io.BytesIO(_programs[handle]))
    return _programs[handle](x)


def _use_weights(x, weights):
    if weights.data_ptr() not in _moved:
        with _ledger() as (_, own):
            own["copies"] += 1
    return x.clone()


def move_trace_to_device(trace, device_id):
    for tensor in [*trace.states.parameters(), *trace.weights.parameters()]:
        _moved.add(tensor.data_ptr())
    with _ledger() as (_, own):
        own["weights"].append(own["cores"][device_id])


@contextmanager
def neuron_cores_context(start_nc=-1, nc_count=-1):
    global _start_nc
    _start_nc = start_nc
    try:
        yield
    finally:
        _start_nc = -1


class Program(torch.nn.Module):
    """Reaches the device inside `torch.jit.load`, and takes only the shape that it was compiled for."""

    def __init__(self, module, example):
        super().__init__()
        torch.jit.save(torch.jit.trace(module, example), neff := io.BytesIO())
        self.neff = torch.tensor(list(neff.getvalue()), dtype=torch.uint8)
        self.shape, self.handle = list(example.shape), -1

    def forward(self, x):
        if list(x.shape) != self.shape:
            raise RuntimeError("Incorrect tensor shape at input #0")
        return torch.ops.neuron.forward_v2(x, self.handle)

    @torch.jit.export
    def __getstate__(self):
        return self.neff, self.training, self.shape

    @torch.jit.export
    def __setstate__(self, state: tuple[torch.Tensor, bool, list[int]]):
        self.neff = state[0]
        self.training = state[1]
        self.shape = state[2]
        self.handle = torch.ops.neuron.load(state[0])


_library = torch.library.Library("neuron", "DEF")
_library.define("load(Tensor neff) -> int")
_library.define("forward_v2(Tensor x, int handle) -> Tensor")
_library.define("use_weights(Tensor x, Tensor weights) -> Tensor")
_library.impl("use_weights", _use_weights, "CPU")
_library.impl("load", _load, "CPU")
_library.impl("forward_v2", _forward, "CPU")
