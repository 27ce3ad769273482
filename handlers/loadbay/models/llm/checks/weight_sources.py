"""Finds the shard that fills each of a language model's tensors. An unfilled one would give wrong text."""

import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from loadbay.config import ModelSpec
from loadbay.failures import Failure, Kind, LoadError, errors, listed, summary
from loadbay.files.huggingface.checkpoint import Checkpoint, weight_files
from loadbay.files.huggingface.shard_headers import Shard, ShardTensor, read_shard
from loadbay.models.llm.checks.architecture import Architecture
from loadbay.models.llm.checks.coverage import USE_ALL_WEIGHTS, USE_OWN_CONFIG, Coverage
from loadbay.models.llm.load_plan import Conversion, Source

# Constants that older releases of transformers saved with the weights.
_OBSOLETE = re.compile(r"(inv_freq|position_ids|masked_bias|(attn|attention)\.bias|causal_mask)$")
_LAYER = re.compile(r".*?\.\d+\.")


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
    stored, failures = checkpoint.read_tensors(spec)
    coverage = Coverage(architecture, stored)
    conversions = _convert(architecture, coverage, failures)
    converted = {name for conversion in conversions for name in conversion.outputs}
    sources: dict[str, Source] = {}
    duplicates: list[tuple[Source, Source]] = []
    for names in coverage.tied.values():
        found = [_source(coverage.held[name][0]) for name in names if name in coverage.held]
        if found and converted.isdisjoint(names):
            sources |= dict.fromkeys(names, found[0])
            duplicates += [(found[0], other) for other in found[1:]]
    if missing := coverage.missing():
        unlisted = _unlisted_files(spec, folder, architecture, checkpoint, set().union(*missing))
        if unlisted or not failures:  # a shard that could not be read explains what is missing
            first_names = [names[0] for names in missing]
            failures.append(_missing(first_names, len(coverage.tied), unlisted, checkpoint))
    failures += _mismatches(architecture, coverage)
    weights = Weights(sources, tuple(conversions), tuple(duplicates))
    return weights, [*checkpoint.mismatch_causes, *failures] if errors(failures) else failures


def _source(tensor: ShardTensor) -> Source:
    return Source(tensor.shard.path, tensor.key)


def _convert(architecture: Architecture, coverage: Coverage, failures: list[Failure]) -> list[Conversion]:
    """Runs each conversion on shapes alone. Adds its results to `coverage`, or its fault to `failures`."""
    import torch

    from loadbay.models.llm.conversions import Converters

    converters, conversions = Converters(architecture.model), []
    for name, group in coverage.to_convert.items():
        if name not in architecture.tensors:  # They are reported as having no place in the model.
            coverage.held[name] += [stored for _, stored in group]
            continue
        group.sort(key=lambda one: re.sub(r"\d+", lambda number: number[0].zfill(9), one[1].key))
        conversion = Conversion(name, tuple((pattern, _source(stored)) for pattern, stored in group))
        empties = {_source(stored): torch.empty(stored.shape, device="meta") for _, stored in group}
        try:
            results = converters.run(conversion, empties.__getitem__)
        except (RuntimeError, ValueError, LookupError) as error:
            message = f"The {len(group)} stored tensors that make {name} do not fit together."
            hint = "List every shard once, and use the config.json that was saved with them."
            failures.append(Failure(Kind.WEIGHTS_MISMATCH, message, hint=hint, cause=summary(error)))
            continue
        first = group[0][1]
        dtype = first.dtype if all(stored.dtype for _, stored in group) else None
        for output, tensor in results.items():
            key = f"{output} (made of {first.key} and its like)"
            coverage.held[output].append(ShardTensor(first.shard, key, tuple(tensor.shape), dtype))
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
            keys = [] if path in in_list else [one.key for one in read_shard(spec, Shard(path, path.name))]
            if found := names.intersection(name for name, _ in architecture.own_names(keys).values()):
                unlisted.append(path.name)
                names = names - found
    return unlisted


def _missing(names: list[str], total: int, unlisted: list[str], checkpoint: Checkpoint) -> Failure:
    which = listed(names) if len(names) <= 3 else f"{names[0]} to {names[-1]}"
    hint = USE_ALL_WEIGHTS
    if unlisted:
        they_hold = "it holds" if len(unlisted) == 1 else "they hold"
        hint = f"Add {listed(unlisted, 5)} to the list: {they_hold} what is missing."
    elif names == ["lm_head.weight"]:
        hint = "Save the whole causal model. If its head is its embedding, set `tie_word_embeddings`."
    return Failure(
        Kind.META_TENSOR,
        f"No listed shard holds {len(names)} of the model's {total} tensors ({which}).",
        hint=hint,
        where=checkpoint.where,
        details={"missing": names[:20], "tensors": len(names), "unlisted": unlisted},
    )


def _mismatches(architecture: Architecture, coverage: Coverage) -> Iterator[Failure]:
    problems: dict[str, list[tuple[ShardTensor, str]]] = defaultdict(list)
    for name, (first, *others) in coverage.held.items():
        if (tensor := architecture.tensors.get(name)) is None:
            if not _OBSOLETE.search(name):
                problems["extra"].append((first, f"{first.key} has no place in the model"))
        elif others:
            problems["twice"].append((first, f"{first.key} is in {others[0].shard.name} too"))
        elif first.shape != tuple(tensor.shape):
            shapes = f"{list(first.shape)}, where config.json makes it {list(tensor.shape)}"
            problems["shape"].append((first, f"{first.key} is {shapes}"))
        elif tensor.is_floating_point() and not first.dtype:
            problems["type"].append((first, f"{first.key} is quantised, or not floating point"))
    hints = {"twice": "List one set of shards.", "type": "Use the unquantised model."}
    for problem, ((first, words), *more) in problems.items():
        keys = [stored.key for stored, _ in problems[problem]]
        # Layers that config.json leaves out change every answer; another head beside the model's does not.
        harmless = problem == "extra" and not any(map(_LAYER.match, keys))
        yield Failure(
            Kind.WEIGHTS_MISMATCH,
            f"In {first.shard.name}, {words}{f'; likewise {len(more)} more' if more else ''}.",
            severity="warning" if harmless or all(map(coverage.is_ignored, keys)) else "error",
            hint=hints.get(problem, USE_OWN_CONFIG),
            where=first.shard.where,
            details={"tensors": 1 + len(more)},
        )
