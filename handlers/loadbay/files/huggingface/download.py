"""Downloads a model from the Hugging Face hub, and tells whether the hub's cache has all of it.

Files in the cache prove nothing: a download may have failed, or another program may have had no use for a
file that changes the answers. So a snapshot is compared with the hub's listing, which the cache also keeps.
"""

import errno
import glob
import logging
import re
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from posixpath import dirname, join, normpath
from typing import Any

from loadbay.config import ModelSpec
from loadbay.failures import Failure, Kind, LoadError, listed
from loadbay.failures.network import http_status, network_cause
from loadbay.failures.wording import without_secrets
from loadbay.files.formats.json_file import json_or_empty
from loadbay.files.huggingface.checkpoint import ADAPTER_WEIGHTS, WEIGHT_FORMATS
from loadbay.files.huggingface.hub import ADAPTER_CONFIG, is_hub_name, located, partial_snapshot

Choose = Callable[[Path, list[str]], set[str]]
"""Picks files from a listing. It may pick more once the snapshot has those that name others."""

_DESCRIPTION = re.compile(
    r"(\d+_\w+/)?config\.json|(modules|config_sentence_transformers|sentence_bert_config)\.json"
)
_SETTINGS = re.compile(r".+\.(json|txt|model|jinja|spm|codes|tiktoken)")
_TRAINING_RECORD = re.compile(r"(trainer_state|data_config|\w+_results)\.(json|txt)")
_SETTINGS_FOLDER = re.compile(r"additional_chat_templates|\w+_tokenizer")
# In the order in which transformers looks for them.
_WEIGHTS = [file for name in WEIGHT_FORMATS for file in (name, f"{name}.index.json")]
# They log the signed URLs to which the hub redirects.
_CLIENT_LOGGERS = ("huggingface_hub.file_download", "huggingface_hub.utils._http", "httpx", "httpx2")
_PATIENCE_SECONDS = 10

_hub_is_slow = threading.Event()
_listings: dict[Path, list[str]] = {}
"""The listings that the hub has given to this process, by snapshot. A read-only cache cannot keep them."""


def cached_folder(spec: ModelSpec) -> Path:
    """For an entry with a hub name. Raises a `LoadError` with a warning if it is yet to be downloaded."""
    name = spec.path or ""
    if folder := _complete_snapshot(name, partial(_model_files, spec)):
        return folder
    message = f"{name} is not in the archive or whole in the hub's cache, so the load will download it."
    command = f"hf download {name.replace('@', ' --revision ')}"
    hint = f"It is unchecked, and not in the memory plan, until then. To check it now: {command}"
    raise LoadError(
        Failure(Kind.ARTIFACT_MISSING, message, severity="warning", hint=hint, where=spec.where("path"))
    )


def download_model(spec: ModelSpec) -> bool:
    """For an entry with a hub name. False if the cache had all of it. Raises `LoadError`."""
    name, choose = spec.path or "", partial(_model_files, spec)
    if _complete_snapshot(name, choose):
        return False
    try:
        _download(name, choose)
    except Exception as error:  # The hub's client raises those of whichever HTTP library it uses.
        raise LoadError(_download_failed(spec, error)) from None
    if not partial_snapshot(name):
        message = f"{name} has no config.json on the hub, so it is not a model that transformers reads."
        hint = "Correct `path`, or download the model and give its file or folder."
        raise LoadError(Failure(Kind.ARTIFACT_MISSING, message, hint=hint, where=spec.where("path")))
    return True


def described_at(folder: Path, path: str) -> Path:
    """Where the files are that tell a model's task. For a hub name, they are fetched if need be."""
    if not is_hub_name(folder, path):
        return folder / path
    with suppress(ImportError, OSError, ValueError):
        if not _hub_is_slow.is_set() and not _complete_snapshot(path, _descriptions):
            # Every model of the config waits for this, so a silent hub is waited for only once.
            fetch = threading.Thread(target=_fetch_descriptions, args=[path], daemon=True)
            fetch.start()
            fetch.join(_PATIENCE_SECONDS)
            if fetch.is_alive():
                _hub_is_slow.set()
        return _complete_snapshot(path, _descriptions) or folder / path
    return folder / path


def _fetch_descriptions(name: str) -> None:
    # If this fails, the model's check says that its task is unknown.
    with suppress(Exception):
        from huggingface_hub.utils.tqdm import disable_progress_bars

        with disable_progress_bars():
            _download(name, _descriptions)


def _complete_snapshot(name: str, choose: Choose) -> Path | None:
    if not (folder := partial_snapshot(name)):
        return None
    from huggingface_hub import is_offline_mode

    if listing := _listing(name, folder):
        return None if _missing_files(folder, listing, choose) else folder
    # Older clients kept no listing. With HF_HUB_OFFLINE, the user has chosen the cache as it is.
    return folder if is_offline_mode() else None


def _listing(name: str, folder: Path) -> list[str]:
    """Empty if it is not known without asking the hub."""
    from huggingface_hub import get_cached_repo_tree

    try:
        return [file.path for file in get_cached_repo_tree(located(name)["repo_id"], revision=folder.name)]
    except Exception:  # Its errors share no base class.
        return _listings.get(folder, [])


def _missing_files(folder: Path, listing: list[str], choose: Choose) -> list[str]:
    return sorted(file for file in choose(folder, listing) if not (folder / file).exists())


def _download(name: str, choose: Choose) -> None:
    """Keeps to the commit that the cache has, so that finishing a download never updates a model."""
    from huggingface_hub import HfApi, snapshot_download

    hide_signed_urls()
    folder = partial_snapshot(name) or Path(snapshot_download(**located(name), allow_patterns="config.json"))
    commit: dict[str, Any] = located(name) | {"revision": folder.name}
    listing = _listings[folder] = _listing(name, folder) or HfApi().list_repo_files(**commit)
    if "config.json" not in listing:
        return
    wanted = ["config.json", *_missing_files(folder, listing, choose)]
    while wanted:
        snapshot_download(**commit, allow_patterns=list(map(glob.escape, wanted)))
        # Where the hub fails, the client may return the snapshot as it is.
        if not all((folder / file).exists() for file in wanted):
            raise ConnectionError
        wanted = _missing_files(folder, listing, choose)


def hide_signed_urls() -> None:
    for logger in _CLIENT_LOGGERS:
        logging.getLogger(logger).addFilter(_hide_secrets)


def is_disk_full(error: Exception) -> bool:
    return getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT) or "No space left" in str(error)


def _hide_secrets(record: logging.LogRecord) -> bool:
    record.msg, record.args = without_secrets(record.getMessage()), None
    return True


def _download_failed(spec: ModelSpec, error: Exception) -> Failure:
    name = spec.path or ""
    message = f"{name} is not a folder in the archive, and could not be downloaded."
    hint = "Correct `path`, set HF_TOKEN for a gated model, or download it and give its folder."
    if folder := partial_snapshot(name):
        if lacking := _missing_files(folder, _listing(name, folder), partial(_model_files, spec)):
            message += f" The hub's cache lacks {listed(lacking, 5)}."
        else:
            message += " The hub's cache has files of it, but no listing to tell whether they are all."
            hint = "To use them as they are, set HF_HUB_OFFLINE=1, or give `path` their folder."
    is_full = is_disk_full(error)
    return Failure(
        Kind.DISK_FULL if is_full else Kind.DOWNLOAD_FAILED,
        message,
        hint="Free some space, or set HF_HOME to a larger disk." if is_full else hint,
        retryable=http_status(error) not in (401, 403, 404),
        where=spec.where("path"),
        cause=network_cause(error),
    )


def _descriptions(_: Path, listing: list[str]) -> set[str]:
    return set(filter(_DESCRIPTION.fullmatch, listing))


def _model_files(spec: ModelSpec, folder: Path, listing: list[str]) -> set[str]:
    """The settings, and the weights in one format, of the model and each of its modules."""
    modules = tuple(f"{path}/" for path in module_paths(folder))
    places = {"", *(dirname(file) for file in listing if file.startswith(modules))}
    files = {file for place in places for file in _weights(folder, place, listing)}
    for file in listing:
        is_placed = dirname(file) in places or _SETTINGS_FOLDER.fullmatch(dirname(file))
        if is_placed and _SETTINGS.fullmatch(file) and not _TRAINING_RECORD.fullmatch(file):
            files.add(file)
        if spec.trust_remote_code and file.endswith(".py"):
            files.add(file)
    if ADAPTER_CONFIG in listing:
        files.update([file for file in ADAPTER_WEIGHTS if file in listing][:1])
    return files.intersection(listing)  # The model's check names a shard that the hub does not have.


def module_paths(folder: Path) -> Iterator[str]:
    """The folders of a sentence-transformers model, such as 1_Pooling."""
    for module in json_or_empty(folder / "modules.json", list):
        if isinstance(module, dict) and module.get("path"):
            yield normpath(str(module["path"]))


def _weights(folder: Path, place: str, listing: list[str]) -> list[str]:
    named = json_or_empty(folder / place / "config.json", dict).get("transformers_weights")
    for name in [named] if isinstance(named, str) else _WEIGHTS:
        if (file := join(place, name)) not in listing:
            continue
        shards = json_or_empty(folder / file, dict).get("weight_map") if name.endswith(".json") else None
        names = set(map(str, shards.values())) if isinstance(shards, dict) else set()
        return [file, *(normpath(join(place, shard)) for shard in names)]
    for suffix in ("safetensors", "bin"):  # Shards may have lost their index.
        shard_name = re.compile(re.escape(join(place, "")) + rf"[^/]+-\d+-of-\d+\.{suffix}")
        if unindexed := list(filter(shard_name.fullmatch, listing)):
            return unindexed
    return []
