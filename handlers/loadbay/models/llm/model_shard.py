"""One rank's part of a model. Loading it takes no collective, so a rank can fail without stopping others."""

import logging
from collections.abc import Collection, Mapping, Sequence
from operator import methodcaller
from typing import Any

import torch

from loadbay.failures import Failure, Kind, LoadError
from loadbay.host.telemetry.progress import report_progress
from loadbay.host.telemetry.trace import profiled
from loadbay.models.llm.checks.proof import prove_loaded
from loadbay.models.llm.empty_model import empty_model
from loadbay.models.llm.load_plan import LoadPlan
from loadbay.models.llm.packed_runner import PackedRunner, make_runner
from loadbay.models.llm.serial_runner import SerialRunner
from loadbay.models.llm.split_rows import split_head
from loadbay.models.llm.splitting import SplitByHeads, layer_splitter, layers_of
from loadbay.models.llm.traced_runner import TracedRunner, Untraceable
from loadbay.models.llm.weight_loading import (
    compare_duplicates,
    compute_weights,
    copy_tensor,
    copy_weights,
    map_weights,
)
from loadbay.models.ranks.all_reduce import recording, replaying
from loadbay.models.ranks.rank_group import Place

log = logging.getLogger("loadbay")

_SAMPLE = (0, 1)


class ModelShard:
    _runner: PackedRunner | SerialRunner

    def __init__(self, plan: LoadPlan, device: torch.device, place: Place, by_heads: SplitByHeads) -> None:
        self._name, self._device = plan.name, device
        self._use_device()
        model = empty_model(plan.config, plan.torch_dtype)
        compare_duplicates(plan)
        map_weights(model, plan)
        _compute_and_split(model, plan, device, place, by_heads)
        for done, total in copy_weights(model, plan, device):
            log.info("loadbay: %s: rank %d has loaded shard %d of %d", plan.name, place.rank, done, total)
            report_progress(shards_loaded=done, shards=total)
        self.weight_bytes = sum(one.nbytes for one in (*model.parameters(), *model.buffers()))
        self.vocabulary: int = model.get_input_embeddings().weight.shape[0]
        if not plan.has_twin:
            prove_loaded(model, plan.runner)
        self._try_runner(make_runner(plan.runner, model, device))

    @property
    def max_sequences(self) -> int:
        return self._runner.max_sequences

    @property
    def shares_prefixes(self) -> bool:
        return isinstance(self._runner, PackedRunner)

    def reserve(self, key: int, capacity: int, source: int | None, shared: int) -> None:
        assert isinstance(self._runner, PackedRunner)
        with torch.inference_mode():
            self._runner.reserve(key, capacity, source, shared)

    def step(self, tokens: Mapping[int, Sequence[int]], profile: bool) -> torch.Tensor:
        with (
            replaying(self.reductions, self._runner.tokens_to_run(tokens), len(tokens), self._device),
            profiled(f"step {self._name}", when=profile),
            torch.inference_mode(),
        ):
            self._use_device()
            return self._runner.step(tokens).to("cpu", torch.float32)

    def optimize(self) -> None:
        """Run the steps as a trace from now on, or raise `Untraceable`."""
        if not isinstance(self._runner, PackedRunner):
            raise Untraceable("It runs one sequence at a time.")
        self._runner = TracedRunner(self._runner.model, self._device)

    def free(self, keys: Collection[int]) -> None:
        for key in keys:
            self._runner.sequences.pop(key, None)

    def cached_tokens(self) -> int:
        return sum(sequence.length for sequence in self._runner.sequences.values())

    def _try_runner(self, runner: PackedRunner | SerialRunner) -> None:
        """Keep the runner if it can run a sample, and record the all-reduces that it makes."""
        with torch.inference_mode(), recording(len(_SAMPLE)) as reductions:
            logits = runner.step({0: _SAMPLE})
        if logits.isnan().any():
            hint = "A shard is damaged, or the model overflows this `dtype`: try bfloat16 or float32."
            raise LoadError(Failure(Kind.ARTIFACT_CORRUPT, "The model's output is NaN.", hint=hint))
        runner.sequences.clear()
        self._runner, self.reductions = runner, reductions

    def _use_device(self) -> None:
        if self._device.type == "cuda":
            torch.cuda.set_device(self._device)  # Each thread has a setting of its own.


def _compute_and_split(
    model: Any, plan: LoadPlan, device: torch.device, place: Place, by_heads: SplitByHeads
) -> None:
    """A layer at a time, so that a rank never holds more than one layer whole."""
    layers = dict(layers_of(model))
    split_layer = (
        layer_splitter(model, plan.split, place, by_heads) if plan.split and place.ranks > 1 else None
    )
    compute_weights(model, plan, lambda name: not name.startswith(tuple(layers)))
    for prefix, layer in layers.items():
        is_computed = compute_weights(model, plan, methodcaller("startswith", prefix))
        if split_layer:
            split_layer(layer)
        if is_computed:
            for weight in layer.parameters():
                copy_tensor(weight, plan, device)
            report_progress(shards_loaded=0)  # This raises if the load has been given up.
    if split_layer:
        split_head(model, place)
