"""The demo's files, and the traces of pretrained models, which are kept in `.demo_cache/`."""

import os
import shutil
import zlib
from importlib.metadata import version
from pathlib import Path

from filelock import FileLock

from loadbay.checks.config_entries import read_config
from loadbay.config import CONFIG_NAME
from loadbay.files.huggingface.hub import hub_name
from loadbay.models.backends.transformers.folder import download

ROOT = Path(__file__).parents[1]
CACHE = Path(os.environ.get("LOADBAY_DEMO_CACHE") or ROOT / ".demo_cache")
REPOSITORIES = {
    "resnet": "microsoft/resnet-50",
    "sentiment": "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
    "embed": "sentence-transformers/all-MiniLM-L6-v2",
}


def traced(name: str) -> Path:
    """The model's folder: `model.pt`, and `index_to_name.json` and `tokenizer` where it has them."""
    recipe = zlib.crc32(Path(__file__).with_name("tracing.py").read_bytes())
    folder = CACHE / f"torch-{version('torch')}-{recipe:08x}" / name
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(folder.with_suffix(".lock")):
        if folder.exists():
            print(f"Reusing the traced {REPOSITORIES[name]}", flush=True)
        else:
            print(f"Downloading and tracing {REPOSITORIES[name]}", flush=True)
            _trace(name, folder)
    return folder


def assemble(folder: Path) -> Path:
    """Fill `folder` with configs/demo and the files that it names, and download its hub models."""
    from demo import palette  # It imports torch.

    shutil.copytree(ROOT / "configs" / "demo", folder, dirs_exist_ok=True)
    for name in REPOSITORIES:  # An earlier demo linked them all.
        (folder / name).unlink(missing_ok=True)
    (folder / "resnet").symlink_to(traced("resnet"))
    palette.write_archive(folder)
    with (folder / "resnet" / "model.pt").open("rb") as whole:
        (folder / "truncated.pt").write_bytes(whole.read(1 << 20))
    fetch_hub_models(folder)
    return folder


def fetch_hub_models(folder: Path) -> None:
    """The worker would download them too, but without showing its progress."""
    for spec in read_config(folder, CONFIG_NAME, lambda _: {}).specs.values():
        if hub_name(spec) and spec.task != "text-generation":
            print(f"Fetching {spec.path}", flush=True)
            download(spec)


def _trace(name: str, folder: Path) -> None:
    from demo import tracing  # Importing transformers takes seconds, which a second run can skip.

    export = {
        "resnet": tracing.image_classifier,
        "sentiment": tracing.text_classifier,
        "embed": tracing.text_encoder,
    }[name]
    unfinished = folder.with_suffix(".partial")
    unfinished.mkdir(exist_ok=True)
    export(REPOSITORIES[name], unfinished)
    unfinished.rename(folder)
