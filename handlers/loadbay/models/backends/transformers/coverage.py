"""Compares a checkpoint with the model that a task needs. transformers fills what is missing at random."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from copy import deepcopy
from typing import Any

from loadbay.config import ModelSpec
from loadbay.failures import Failure, Kind, listed
from loadbay.host.private import using_private
from loadbay.models.backends.transformers.checkpoint import Checkpoint
from loadbay.models.backends.transformers.model_class import cannot_build
from loadbay.models.llm.checks.architecture import Architecture
from loadbay.models.llm.imports import importing

_OWN_CONFIG = "Use the config.json that was saved with these weights."
# These heads' tensors have the same names and shapes, and so would fill each other.
_LOOKALIKES = ("ForSequenceClassification", "ForTokenClassification", "ForMultipleChoice")
_WITHOUT_A_HEAD = ("text-embedding", "feature-extraction", "image-feature-extraction")
# No answer depends on these: the first is a counter, and the second masks audio in training.
_UNUSED = ("num_batches_tracked", "masked_spec_embed")


def check_coverage(spec: ModelSpec, cls: Any, config: Any, checkpoint: Checkpoint) -> Iterator[Failure]:
    from loadbay.models.backends.transformers.building import building  # It imports torch.

    try:
        with importing, building(on_meta=True):
            model = cls(deepcopy(config))
        model.tie_weights()
    except Exception as error:  # each architecture validates in its own way
        yield cannot_build(error)
        return
    tensors, keys = model.state_dict(keep_vars=True), list(checkpoint.tensors)
    renamed = dict(zip(keys, Architecture(config, model, tensors).renamed(keys), strict=True))
    plain = {
        key if key in tensors and name not in tensors else name: key
        for key, (name, converted) in renamed.items()
        if not converted
    }
    # Where transformers splits or joins tensors, only the load can tell what it fills in that layer.
    reshaped = tuple(name.rsplit(".", 2)[0] for name, converted in renamed.values() if converted)
    tied: dict[int, list[str]] = defaultdict(list)
    for name, tensor in tensors.items():
        tied[id(tensor)].append(name)
    with using_private("transformers", "PreTrainedModel._keys_to_ignore_on_load_missing"):
        optional = model._keys_to_ignore_on_load_missing or ()
        skipped = model._keys_to_ignore_on_load_unexpected or ()
    missing = [
        names[0]
        for names in tied.values()
        if not any(name in plain or name.startswith(reshaped) or _any_in(optional, name) for name in names)
    ]
    yield from unfilled(spec, model, missing)
    yield from misshapen(
        [
            (key, checkpoint.tensors[key].shape, tensors[name].shape)
            for name, key in plain.items()
            if name in tensors and checkpoint.tensors[key].shape != tensors[name].shape
        ]
    )
    yield from _surplus_layers([name for name in plain if not _any_in(skipped, name)], tensors)


def unfilled(spec: ModelSpec, model: Any, missing: Collection[str]) -> Iterator[Failure]:
    """`missing` names the model's tensors that no file holds."""
    needed, saved = type(model).__name__, str((model.config.architectures or [""])[0])
    names = sorted(one for one in missing if not one.endswith(_UNUSED) and not is_spare_pooler(spec, one))
    hint = "Use the weights that were saved with this config.json, and all of them."
    if saved != needed:
        hint = f"Use a model that was fine-tuned for {spec.task}, or name the task that this one is for."
    if names:
        message = (
            f"The task {spec.task} needs a {needed}, and the weights{f' of this {saved}' * bool(saved)} "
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
    """Each has a name, its shape in the file, and its shape in the model."""
    if found:
        key, stored, wanted = min(found)
        more = f"; likewise {len(found) - 1} more" if len(found) > 1 else ""
        message = f"{key} is {list(stored)}, where config.json makes it {list(wanted)}{more}."
        yield Failure(Kind.WEIGHTS_MISMATCH, message, hint=_OWN_CONFIG, details={"tensors": len(found)})


def _surplus_layers(held: Collection[str], tensors: Collection[str]) -> Iterator[Failure]:
    """Another head beside the model's own is harmless. Layers that config.json leaves out are not."""
    layers = {found[0] for name in tensors if (found := re.match(r".*?\.\d+\.", name))}
    for name in sorted(held):
        found = re.match(r"(.*?\.)\d+\.", name)
        if found and found[0] not in layers and f"{found[1]}0." in layers:
            message = f"The weights hold the layer {found[0][:-1]}, which config.json leaves out."
            yield Failure(Kind.WEIGHTS_MISMATCH, message, hint=_OWN_CONFIG)
            return


def _any_in(patterns: Collection[str], name: str) -> bool:
    return any(re.search(pattern, name) for pattern in patterns)
