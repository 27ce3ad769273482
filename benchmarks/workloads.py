"""The models that every contender serves, with the inputs and their expected answers."""

import os
import subprocess
from dataclasses import dataclass, replace
from functools import cache
from io import BytesIO
from itertools import cycle, islice
from pathlib import Path

import torch
from PIL import Image

from benchmarks.environments import ROOT
from benchmarks.plain.steps import steps
from demo import models as demo_models
from demo import photographs
from loadbay.cli.programs import environment

CACHE = ROOT / ".bench_cache"
TEXTS = [
    "A warm, funny film.",
    "The plot makes no sense, and the actors seem to know it.",
    "I expected little, but the last half hour is the best thing that I have seen all year.",
    "It arrived late and broken, nobody answered my letters, and when I finally reached someone on the "
    "telephone they told me that the guarantee had run out the day before.",
]


@dataclass(frozen=True)
class Served:
    """`folder` holds `model.pt`, and the labels and tokenizer if the task has them."""

    name: str
    task: str
    folder: Path
    inputs: list
    expected: list
    isolate: bool = False
    lazy: bool = False
    archive: Path | None = None
    """A `.mar` with a handler of its own, to serve in place of `model.pt`."""
    max_length: int = 2048
    """For a language model, whose `folder` is Hugging Face's."""
    gguf: Path | None = None
    """The file to serve in place of that folder."""

    @property
    def file(self) -> Path:
        return self.folder / "model.pt"


def tiny() -> list[Served]:
    return [_perceptron("tiny", width=16, layers=1)]


def chat() -> Served:
    from huggingface_hub import snapshot_download

    files = ["*.json", "*.txt", "model.safetensors"]
    folder = snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=files)
    return Served("chat", "text-generation", Path(folder), ["Hello"], [])


def waiting(size: int = 100) -> Served:
    """Waits 1 s for each batch, as for a remote call, and answers with the body's length."""
    return replace(tiny()[0], name="slow", task="waiting", inputs=["x" * size], expected=[[size]])


def small(count: int = 8) -> list[Served]:
    """Different models of 4 MiB."""
    return [_perceptron(f"small{seed}", width=512, layers=4, seed=seed) for seed in range(count)]


def existing(count: int = 12) -> list[Served]:
    """Archives of 4 MiB from the stock archiver, in three styles by turns."""
    styles = list(islice(cycle([("subclass", False), ("subclass", True), ("function", False)]), count))
    models = [_perceptron(f"old{seed}", width=512, layers=4, seed=seed) for seed in range(len(styles))]
    return [replace(one, archive=_archive(one, *style)) for one, style in zip(models, styles, strict=True)]


def crashing() -> Served:
    """An archive whose handler segfaults on an empty list."""
    model = _perceptron("crashing", width=512, layers=4)
    return replace(model, archive=_archive(model, "crashing", is_eager=False))


def large() -> list[Served]:
    """2 GiB, all of which a request reads."""
    return [_perceptron("large", width=4096, layers=32)]


@cache
def demo() -> list[Served]:
    pictures = [_jpeg(photographs.CAT), _jpeg(photographs.COFFEE)] * 2
    return [
        _served("resnet", "image-classification", demo_models.traced("resnet"), pictures),
        _served("sentiment", "text-classification", demo_models.traced("sentiment"), TEXTS),
        _served("embed", "text-embedding", demo_models.traced("embed"), TEXTS),
    ]


def onnx_file(model: Served) -> Path:
    """One of the demo's models, exported with the settings that `optimize: true` uses."""
    file = CACHE / f"onnx-{model.folder.parent.name}" / f"{model.name}.onnx"
    if not file.exists():
        file.parent.mkdir(parents=True, exist_ok=True)
        is_text = model.task.startswith("text")
        example = [torch.ones(2, 8).long() for _ in range(2)] if is_text else [torch.ones(2, 3, 224, 224)]
        free = {0: "rows", 1: "tokens"} if is_text else {0: "rows"}
        axes = {f"input{place}": free for place in range(len(example))}
        options = {"input_names": list(axes), "dynamic_axes": axes, "opset_version": 17, "dynamo": False}
        torch.onnx.export(torch.jit.load(model.file), tuple(example), file.with_name("partial"), **options)
        file.with_name("partial").rename(file)
    return file


def _served(name: str, task: str, folder: Path, inputs: list) -> Served:
    plain = steps(task, folder=folder)
    return Served(name, task, folder, inputs, [plain([one])[0] for one in inputs])


def _perceptron(name: str, width: int, layers: int, seed: int = 0) -> Served:
    folder = CACHE / f"models-{torch.__version__}" / f"{width}x{layers}-{seed}"
    torch.manual_seed(seed)
    inputs = torch.randn(4, 1, width).tolist()
    if not (folder / "model.pt").exists():
        folder.mkdir(parents=True, exist_ok=True)
        model = torch.nn.Sequential(*(torch.nn.Linear(width, width, bias=False) for _ in range(layers)))
        for weight in model.parameters():  # The default would shrink a deep model's output to nothing.
            torch.nn.init.normal_(weight, std=width**-0.5)
        torch.jit.script(model).save(str(folder / "partial"))
        (folder / "partial").rename(folder / "model.pt")
        os.sync()  # Pages that are still to be written cannot be dropped from the cache.
    return _served(name, "tensor", folder, inputs)


def _archive(model: Served, handler: str, is_eager: bool) -> Path:
    sources, weights = ROOT / "benchmarks/existing", model.file
    command = ["torch-model-archiver", "--model-name", model.name, "--version", "1.0", "--force"]
    if is_eager:
        torch.save(torch.jit.load(model.file).state_dict(), weights := model.folder / "state.pth")
        command += ["--model-file", sources / "model.py"]
    command += ["--handler", sources / f"{handler}_handler.py", "--serialized-file", weights]
    subprocess.run(
        [*command, "--export-path", model.folder], env=environment(), check=True, capture_output=True
    )
    return model.folder / f"{model.name}.mar"


def _jpeg(path: Path) -> bytes:
    file = BytesIO()
    Image.open(path).convert("RGB").save(file, "JPEG", quality=90)
    return file.getvalue()
