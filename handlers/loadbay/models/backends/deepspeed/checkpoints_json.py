"""DeepSpeed's checkpoints.json, in which a user lists the files that hold a model's weights."""

import os
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from loadbay.config import ModelSpec
from loadbay.failures import Failure, Kind, LoadError, did_you_mean
from loadbay.files.formats.json_file import JsonFile, read_json
from loadbay.files.huggingface.checkpoint import Checkpoint, are_file_names, derive_checkpoint
from loadbay.files.huggingface.shard_headers import Shard

_REQUIRED = {"type": '"ds_model"', "checkpoints": '["model.safetensors"]', "version": "1.0"}
_KEYS = (*_REQUIRED, "base_dir", "parallelization", "mp_size", "tp_size")
_OR_REMOVE = "or remove `checkpoint`, and the shards are found for you"


def find_checkpoint(spec: ModelSpec, folder: Path) -> Checkpoint:
    """The shards that the model's `checkpoint` lists, or else those of its folder."""
    if not spec.checkpoint:
        return derive_checkpoint(folder)
    for path in (spec.folder / spec.checkpoint, folder / spec.checkpoint):
        if os.path.lexists(path):
            return read_checkpoint(path, folder)
    message = f"{spec.checkpoint} does not exist."
    hint = f"Add it to the archive, {_OR_REMOVE}."
    raise LoadError(Failure(Kind.ARTIFACT_MISSING, message, hint=hint, where=spec.where("checkpoint")))


def read_checkpoint(path: Path, folder: Path) -> Checkpoint:
    """Names are relative to `base_dir`, or else to the model's folder or the file's own."""
    file = read_json(path)
    failures = list(_key_problems(file))
    listing, base_dir = file.data.get("checkpoints"), file.data.get("base_dir") or ""
    groups = listing if isinstance(listing, dict) else {"tp": listing}
    split, whole = groups.get("tp"), groups.get("non_tp") or []
    if not (split and are_file_names(split) and are_file_names(whole) and are_file_names([base_dir or "."])):
        if split == []:
            message = "`checkpoints` is empty, so every weight would be left unset."
            hint = f"List the shards, {_OR_REMOVE}."
            failures.append(_at(file, "checkpoints", message, hint, Kind.META_TENSOR))
        elif not are_file_names([base_dir or "."]):
            failures.append(_at(file, "base_dir", "`base_dir` should be a folder's name, in quotes.", None))
        elif "checkpoints" in file.data:
            message = '`checkpoints` should be a list of file names, or {"tp": [...], "non_tp": [...]}.'
            failures.append(_at(file, "checkpoints", message, f"Correct it, {_OR_REMOVE}."))
        raise LoadError(*failures)

    names = [*split, *whole]
    bases = [path.parent / base_dir, folder / base_dir] if base_dir else [folder, path.parent]
    base = max(bases, key=lambda base: sum(os.path.lexists(base / name) for name in names))
    shards: dict[str, Shard] = {}
    repeats: Counter[str] = Counter()
    for name in names:
        shard = Shard(Path(os.path.normpath(base / name)), name, file.where(name, repeats[name]))
        repeats[name] += 1
        if shards.setdefault(str(shard.path), shard) is not shard:
            hint = "Remove the repeat. It may stand where another shard was meant."
            message = f"{name} is listed twice."
            failures.append(Failure(Kind.CONFIG_INVALID, message, hint=hint, where=shard.where))

    message = "These files are split by rank, and nothing could prove that they fill the model."
    hint = "List the model's own shards: each rank reads only its slices of them."
    split_by_rank = _at(file, "checkpoints", message, hint, Kind.ARTIFACT_FORMAT)
    if isinstance(listing, dict):
        raise LoadError(*failures, split_by_rank)
    # Users also write "tp" above a list of whole shards, so only the files' tensors can show a split.
    causes = (split_by_rank,) if file.data.get("parallelization", "pp") != "pp" else ()
    return Checkpoint(tuple(shards.values()), file.where("checkpoints"), tuple(failures), causes)


def _key_problems(file: JsonFile) -> Iterator[Failure]:
    for key, example in _REQUIRED.items():
        if key not in file.data:
            yield _at(file, "", f"`{key}` is missing.", f'Add "{key}": {example}.')
    kind = str(file.data.get("type", "ds_model"))
    if kind.lower() not in ("ds_model", "bloom"):
        message = f"`type` should be ds_model or bloom, not `{kind[:80]}`."
        yield _at(file, "type", message, 'Write "ds_model", which suits any Hugging Face model.')
    for key in list(file.data)[:100]:
        if key not in _KEYS:
            message = f"DeepSpeed ignores `{key[:80]}`.{did_you_mean(key, _KEYS)}"
            yield Failure(Kind.CONFIG_INVALID, message, severity="warning", where=file.where(key))


def _at(
    file: JsonFile, key: str, message: str, hint: str | None, kind: Kind = Kind.CONFIG_INVALID
) -> Failure:
    return Failure(kind, message, hint=hint, where=file.where(key))
