"""Compares a checkpoint with the model that a task needs. transformers fills what is missing at random."""

import re
from collections.abc import Collection, Iterator
from copy import deepcopy
from typing import Any

from loadbay.config import ModelSpec
from loadbay.failures import Failure, Kind, listed
from loadbay.files.huggingface.shard_headers import ShardTensor
from loadbay.models.backends.transformers.model_class import cannot_build
from loadbay.models.llm.checks.architecture import Architecture
from loadbay.models.llm.checks.coverage import USE_ALL_WEIGHTS, USE_OWN_CONFIG, Coverage
from loadbay.models.llm.imports import importing

# These heads' tensors have the same names and shapes, and so would fill each other.
_LOOKALIKES = ("ForSequenceClassification", "ForTokenClassification", "ForMultipleChoice")
_WITHOUT_A_HEAD = ("text-embedding", "feature-extraction", "image-feature-extraction")
# No answer depends on these: the first is a counter, and the second masks audio in training.
_UNUSED = ("num_batches_tracked", "masked_spec_embed")


def check_fit(spec: ModelSpec, cls: Any, config: Any, stored: list[ShardTensor]) -> Iterator[Failure]:
    from loadbay.models.backends.transformers.building import building  # It imports torch.

    try:
        with importing, building(on_meta=True):
            model = cls(deepcopy(config))
        model.tie_weights()
    except Exception as error:  # each architecture validates in its own way
        yield cannot_build(error)
        return
    tensors = model.state_dict(keep_vars=True)
    coverage = Coverage(Architecture(config, model, tensors), stored)
    # Where transformers splits or joins tensors, only the load can tell what it fills in that layer.
    reshaped = tuple(name.rsplit(".", 2)[0] for name in coverage.to_convert)
    missing = [
        names[0]
        for names in coverage.missing()
        if not any(name.startswith(reshaped) or coverage.is_optional(name) for name in names)
    ]
    yield from unfilled(spec, model, missing)
    placed = [(held[-1], tensors[name].shape) for name, held in coverage.held.items() if name in tensors]
    yield from misshapen([(one.key, one.shape, wanted) for one, wanted in placed if one.shape != wanted])
    yield from _surplus_layers([name for name in coverage.held if not coverage.is_ignored(name)], tensors)


def unfilled(spec: ModelSpec, model: Any, missing: Collection[str]) -> Iterator[Failure]:
    """`missing` names the model's tensors that no file holds."""
    needed, saved = type(model).__name__, str((model.config.architectures or [""])[0])
    names = sorted(one for one in missing if not one.endswith(_UNUSED) and not is_spare_pooler(spec, one))
    hint = USE_ALL_WEIGHTS
    if saved != needed:
        hint = f"Use a model that was fine-tuned for {spec.task}, or name the task that this one is for."
    if names:
        weights = f"the weights of this {saved}" if saved else "the weights"
        message = (
            f"The task {spec.task} needs a {needed}, and {weights} "
            f"leave {len(names)} of its tensors unfilled: {listed(names, 4)}."
        )
        details = {"missing": names[:20], "tensors": len(names)}
        yield Failure(Kind.WEIGHTS_MISMATCH, message, hint=hint, details=details)
    elif len({head for head in _LOOKALIKES for name in (saved, needed) if name.endswith(head)}) > 1:
        message = f"The task {spec.task} needs a {needed}, but the weights are those of a {saved}."
        yield Failure(Kind.WEIGHTS_MISMATCH, message, hint=hint)


def is_spare_pooler(spec: ModelSpec, name: str) -> bool:
    """Many encoders are saved without the pooler, which a task that reads their hidden states can spare."""
    return spec.task in _WITHOUT_A_HEAD and name.startswith("pooler.")


def misshapen(found: Collection[tuple[str, Any, Any]]) -> Iterator[Failure]:
    """`found` gives each tensor's name, its shape in the file, and its shape in the model."""
    if found:
        key, stored, wanted = min(found)
        more = f"; likewise {len(found) - 1} more" if len(found) > 1 else ""
        message = f"{key} is {list(stored)}, where config.json makes it {list(wanted)}{more}."
        yield Failure(Kind.WEIGHTS_MISMATCH, message, hint=USE_OWN_CONFIG, details={"tensors": len(found)})


def _surplus_layers(held: Collection[str], tensors: Collection[str]) -> Iterator[Failure]:
    """Another head beside the model's own is harmless. Layers that config.json leaves out are not."""
    layers = {layer for name in tensors for layer in re.findall(r"^.*?\.\d+\.", name)}
    for name in sorted(held):
        found = re.match(r"(.*?\.)\d+\.", name)
        if found and found[0] not in layers and f"{found[1]}0." in layers:
            message = f"The weights hold the layer {found[0][:-1]}, which config.json leaves out."
            yield Failure(Kind.WEIGHTS_MISMATCH, message, hint=USE_OWN_CONFIG)
            return
