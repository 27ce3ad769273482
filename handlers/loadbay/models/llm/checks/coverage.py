"""Compares the shards' tensors with the model's, since one that no shard fills would give wrong text."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from loadbay.config import ModelSpec
from loadbay.failures import Failure, Kind, LoadError, errors, listed, summary
from loadbay.host.private import using_private
from loadbay.models.llm.checks.architecture import Architecture
from loadbay.models.llm.checks.checkpoints import Checkpoint, Shard, weight_files
from loadbay.models.llm.checks.shard_headers import Stored, read_shard
from loadbay.models.llm.load_plan import Conversion, Source

# Constants that older releases of transformers saved with the weights.
_OBSOLETE = re.compile(r"(inv_freq|position_ids|masked_bias|(attn|attention)\.bias|causal_mask)$")
_LAYER = re.compile(r".*?\.\d+\.")


@dataclass(frozen=True)
class _Entry:
    shard: Shard
    key: str
    stored: Stored


@dataclass(frozen=True)
class Weights:
    sources: dict[str, Source] = field(default_factory=dict)
    conversions: tuple[Conversion, ...] = ()
    duplicates: tuple[tuple[Source, Source], ...] = ()


def find_sources(
    spec: ModelSpec, folder: Path, architecture: Architecture, checkpoint: Checkpoint
) -> tuple[Weights, list[Failure]]:
    """The source of each tensor that has one, and all that is wrong."""
    if not checkpoint.shards:
        return Weights(), []
    failures: list[Failure] = []
    held: dict[str, list[_Entry]] = defaultdict(list)
    to_convert: dict[str, list[tuple[str, _Entry]]] = defaultdict(list)
    for shard in checkpoint.shards:
        try:
            header = read_shard(spec, shard)
        except LoadError as error:
            failures += error.failures
            continue
        for key, (name, pattern) in architecture.own_names(list(header)).items():
            if pattern and name in architecture.tensors:
                to_convert[name].append((pattern, _Entry(shard, key, header[key])))
            else:
                held[name].append(_Entry(shard, key, header[key]))
    conversions = _convert(architecture, to_convert, held, failures)
    converted = {name for conversion in conversions for name in conversion.outputs}

    tied: dict[int, list[str]] = defaultdict(list)
    for name, tensor in architecture.tensors.items():
        tied[id(tensor)].append(name)
    sources: dict[str, Source] = {}
    missing = []
    duplicates: list[tuple[Source, Source]] = []
    for names in tied.values():
        if converted.intersection(names):
            continue
        if found := [Source(held[name][0].shard.path, held[name][0].key) for name in names if name in held]:
            sources |= dict.fromkeys(names, found[0])
            duplicates += [(found[0], other) for other in found[1:]]
        else:
            missing.append(names)
    if missing:
        unlisted = _unlisted_files(
            spec, folder, architecture, checkpoint, {n for names in missing for n in names}
        )
        if unlisted or not failures:  # a shard that could not be read explains what is missing
            failures.append(_missing([names[0] for names in missing], len(tied), unlisted, checkpoint))
    failures += _mismatches(architecture, held)
    weights = Weights(sources, tuple(conversions), tuple(duplicates))
    return weights, [*checkpoint.mismatch_causes, *failures] if errors(failures) else failures


def _convert(
    architecture: Architecture,
    groups: Mapping[str, list[tuple[str, _Entry]]],
    held: dict[str, list[_Entry]],
    failures: list[Failure],
) -> list[Conversion]:
    """Runs each conversion on shapes alone, and adds its results to `held`, or its fault to `failures`."""
    import torch

    from loadbay.models.llm.conversions import Converters

    converters, conversions = Converters(architecture.model), []
    for name, group in groups.items():
        group.sort(key=lambda one: re.sub(r"\d+", lambda number: number[0].zfill(9), one[1].key))
        shapes, first = {entry.key: entry.stored.shape for _, entry in group}, group[0][1]
        inputs = tuple((pattern, Source(entry.shard.path, entry.key)) for pattern, entry in group)
        conversion = Conversion(name, inputs)
        empties = {source: torch.empty(shapes[source.key], device="meta") for _, source in inputs}
        try:
            results = converters.run(conversion, empties.__getitem__)
        except (RuntimeError, ValueError, LookupError) as error:
            message = f"The {len(group)} stored tensors that make {name} do not fit together."
            hint = "List every shard once, and use the config.json that was saved with them."
            failures.append(Failure(Kind.WEIGHTS_MISMATCH, message, hint=hint, cause=summary(error)))
            continue
        dtype = first.stored.dtype if all(entry.stored.is_float for _, entry in group) else None
        for output, tensor in results.items():
            key = f"{output} (made of {first.key} and its like)"
            held[output].append(_Entry(first.shard, key, Stored(tuple(tensor.shape), dtype)))
        conversions.append(replace(conversion, outputs=tuple(results.keys() & architecture.tensors.keys())))
    return conversions


def _unlisted_files(
    spec: ModelSpec, folder: Path, architecture: Architecture, checkpoint: Checkpoint, names: set[str]
) -> list[str]:
    """The unlisted files that hold these tensors."""
    in_list = {shard.path for shard in checkpoint.shards}
    places = dict.fromkeys([*(shard.path.parent for shard in checkpoint.shards), folder])
    files = [path for place in places if place.is_dir() for paths in weight_files(place) for path in paths]
    unlisted = []
    for path in sorted(files, key=lambda path: path.suffix != checkpoint.shards[0].path.suffix):
        with suppress(LoadError):
            keys = [] if path in in_list else list(read_shard(spec, Shard(path, path.name)))
            if found := names.intersection(name for name, _ in architecture.own_names(keys).values()):
                unlisted.append(path.name)
                names = names - found
    return unlisted


def _missing(names: list[str], total: int, unlisted: list[str], checkpoint: Checkpoint) -> Failure:
    which = listed(names) if len(names) <= 3 else f"{names[0]} to {names[-1]}"
    hint = "Use the weights that were saved with this config.json, and all of them."
    if unlisted:
        one = len(unlisted) == 1
        hint = f"Add {listed(unlisted, 5)} to the list: {'it holds' if one else 'they hold'} what is missing."
    elif names == ["lm_head.weight"]:
        hint = "Save the whole causal model. If its head is its embedding, set `tie_word_embeddings`."
    return Failure(
        Kind.META_TENSOR,
        f"No listed shard holds {len(names)} of the model's {total} tensors ({which}).",
        hint=hint,
        where=checkpoint.where,
        details={"missing": names[:20], "tensors": len(names), "unlisted": unlisted},
    )


def _mismatches(architecture: Architecture, held: Mapping[str, list[_Entry]]) -> Iterator[Failure]:
    problems: dict[str, list[tuple[_Entry, str]]] = defaultdict(list)
    for name, (first, *others) in held.items():
        if (tensor := architecture.tensors.get(name)) is None:
            if not _OBSOLETE.search(name):
                problems["extra"].append((first, f"{first.key} has no place in the model"))
        elif others:
            problems["twice"].append((first, f"{first.key} is in {others[0].shard.name} too"))
        elif first.stored.shape != tuple(tensor.shape):
            shapes = f"{list(first.stored.shape)}, where config.json makes it {list(tensor.shape)}"
            problems["shape"].append((first, f"{first.key} is {shapes}"))
        elif tensor.is_floating_point() and not first.stored.is_float:
            problems["type"].append((first, f"{first.key} is quantised, or not floating point"))
    hints = {"twice": "List one set of shards.", "type": "Use the unquantised model."}
    for problem, ((first, words), *more) in problems.items():
        # Layers that config.json leaves out change every answer; another head beside the model's does not.
        harmless = problem == "extra" and not any(_LAYER.match(h.key) for h, _ in problems[problem])
        yield Failure(
            Kind.WEIGHTS_MISMATCH,
            f"In {first.shard.name}, {words}{f'; likewise {len(more)} more' if more else ''}.",
            severity="warning" if harmless or _is_skipped(architecture, problems[problem]) else "error",
            hint=hints.get(problem, "Use the config.json that was saved with these weights."),
            where=first.shard.where,
            details={"tensors": 1 + len(more)},
        )


def _is_skipped(architecture: Architecture, found: list[tuple[_Entry, str]]) -> bool:
    """Whether the architecture itself declares that it does not use these keys."""
    with using_private("transformers", "PreTrainedModel._keys_to_ignore_on_load_unexpected"):
        patterns = architecture.model._keys_to_ignore_on_load_unexpected or ()
    return all(any(re.search(pattern, held.key) for pattern in patterns) for held, _ in found)
