"""How much private memory a 512 MiB model adds to a real TorchServe worker. Linux only.

    .venv/bin/python -m benchmarks.private_memory

Private memory is the worker's anonymous pages, after a request that reads every weight. Mapped weights are
not among them: they are page cache, which workers share and the kernel can reclaim.
"""

import sys
import tempfile
from pathlib import Path

import torch

from tests.support.torchserve import serve

MIB = 1 << 20
LAYERS, WIDTH = 8, 4096
MODEL_BYTES = LAYERS * WIDTH * WIDTH * 4
PLAIN_LOAD = """
import torch
from loadbay import Model

class Plain(Model):
    def load(self):
        return torch.jit.load(self.path)
"""


def worker_memory(width: int, keys: str = "") -> dict[str, int]:
    """The `Rss...` lines of the status of a worker that has answered with a model of this width."""
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, "model")
        folder.mkdir()
        model = torch.nn.Sequential(*(torch.nn.Linear(width, width, bias=False) for _ in range(LAYERS)))
        sample = torch.ones(1, width)
        torch.jit.trace(model, sample).save(str(folder / "model.pt"))
        (folder / "plain.py").write_text(PLAIN_LOAD)
        (folder / "model-config.yaml").write_text(f"models: {{model: {{path: model.pt, {keys}}}}}")
        with serve(folder, scratch) as server:
            (worker,) = server.wait_until_loaded()["workers"]
            answer = server.post("model", json=sample.tolist())
            torch.testing.assert_close(torch.tensor(answer.json()), model(sample))
            lines = map(str.split, Path(f"/proc/{worker['pid']}/status").read_text().splitlines())
            return {line[0].rstrip(":"): int(line[1]) * 1024 for line in lines if line[0].startswith("Rss")}


def main() -> int:
    baseline = worker_memory(width=8)
    print(f"A worker with a 2 KiB model holds {baseline['RssAnon'] / MIB:.1f} MiB of private memory.")
    shares = {}
    for name, keys in {"loadbay": "", "torch.jit.load": "class: 'plain:Plain'"}.items():
        added = {key: value - baseline[key] for key, value in worker_memory(WIDTH, keys).items()}
        shares[name] = added["RssAnon"] / MODEL_BYTES
        print(
            f"{name}: a {MODEL_BYTES // MIB} MiB model adds {added['RssAnon'] / MIB:.1f} MiB private "
            f"({shares[name]:.1%}) and {added['RssFile'] / MIB:.1f} MiB of page cache."
        )
    return int(shares["loadbay"] >= 0.1)


if __name__ == "__main__":
    sys.exit(main())
