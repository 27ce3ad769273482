"""Runs every check of a language model, and makes the plan for its load."""

from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from pathlib import Path

from loadbay.config import ModelSpec
from loadbay.failures import Failure, LoadError, errors
from loadbay.files.huggingface.checkpoint import Checkpoint
from loadbay.files.huggingface.model_folder import Folders, find_folders
from loadbay.models.backends.deepspeed.checkpoints_json import find_checkpoint
from loadbay.models.backends.deepspeed.ds_config import DsConfig, read_ds_config
from loadbay.models.backends.deepspeed.machine import check_cpu, check_gpus
from loadbay.models.backends.deepspeed.parallelism import check_split, proof_for
from loadbay.models.backends.devices import on_gpu
from loadbay.models.llm.checks.adapter import read_adapter
from loadbay.models.llm.checks.architecture import Architecture, check_custom_code, read_architecture
from loadbay.models.llm.checks.sizes import Sizes, check_lengths, sizes_per_rank
from loadbay.models.llm.checks.vocabulary import check_tokenizer, tokenizer_folder
from loadbay.models.llm.checks.weight_sources import find_sources
from loadbay.models.llm.load_plan import LoadPlan


@dataclass(frozen=True)
class CheckedModel:
    failures: list[Failure]
    plan: LoadPlan | None
    """None if any failure is an error, or if the model is yet to be downloaded."""


def check_model(spec: ModelSpec, *, download: bool = False) -> CheckedModel:
    settings = read_ds_config(spec)
    file_failures: list[Failure] = []
    plan = None
    try:
        plan = _make_plan(spec, find_folders(spec, download=download), settings, file_failures)
    except LoadError as error:
        file_failures += error.failures
    check_machine = check_gpus if on_gpu(spec) else check_cpu
    host_failures = check_machine(spec, settings, plan.ranks if plan else spec.deployment.ranks)
    failures = [*settings.failures, *spec.deployment.rank_failures, *host_failures, *file_failures]
    failures = [replace(f, model=spec.name, where=f.where or spec.where("path")) for f in failures]
    return CheckedModel(failures, None if errors(failures) else plan)


def read_load_plan(spec: ModelSpec, *, download: bool = False) -> LoadPlan:
    """Raises `LoadError` with every error."""
    checked = check_model(spec, download=download)
    if checked.plan is None:
        # Without an error, the last warning is that the model is yet to be downloaded.
        raise LoadError(*(errors(checked.failures) or [replace(checked.failures[-1], severity="error")]))
    return checked.plan


def measure(spec: ModelSpec, architecture: Architecture, settings: DsConfig) -> Sizes:
    """Without a `dtype`, a GPU keeps the half precision that the model was saved in, and a CPU does not."""
    saved = str(getattr(architecture.config, "dtype", None)).removeprefix("torch.")
    dtype = settings.dtype or (saved if on_gpu(spec) and saved in ("float16", "bfloat16") else "float32")
    split = proof_for(spec, architecture, settings).split if spec.deployment.ranks > 1 else None
    return sizes_per_rank(spec, architecture, dtype, split)


def _make_plan(spec: ModelSpec, folders: Folders, settings: DsConfig, failures: list[Failure]) -> LoadPlan:
    """Adds to `failures` what is wrong, and raises only when nothing more can be checked."""
    folder = folders.model
    try:
        checkpoint = find_checkpoint(spec, folder)
    except LoadError as error:
        checkpoint = Checkpoint((), failures=error.failures)
    failures += checkpoint.failures
    architecture = read_architecture(folder / "config.json")
    tokenizer = tokenizer_folder(spec, folders.tokenizer)
    failures += check_tokenizer(spec, tokenizer, architecture.number("vocab_size"))
    failures += check_custom_code(spec, folder, tokenizer)
    failures += _check_generation_config(spec, folder, architecture)
    weights, weight_failures = find_sources(spec, folder, architecture, checkpoint)
    failures += weight_failures
    proof, sizes = proof_for(spec, architecture, settings), measure(spec, architecture, settings)
    failures += check_split(spec, architecture, proof)
    failures += check_lengths(spec, architecture, sizes)
    adapter = read_adapter(spec, folders.adapter, architecture)
    return LoadPlan(
        name=spec.name,
        folder=folder,
        tokenizer_folder=tokenizer,
        config=deepcopy(architecture.config),
        dtype=sizes.dtype,
        ranks=sizes.ranks,
        sources={**weights.sources, **adapter.replaced},
        max_length=sizes.max_length,
        cache_tokens=sizes.cache_tokens,
        runner=proof.runner,
        split=proof.split,
        conversions=weights.conversions,
        updates=adapter.updates,
        duplicates=weights.duplicates,
        has_twin=proof.has_twin,
    )


def _check_generation_config(spec: ModelSpec, folder: Path, architecture: Architecture) -> Sequence[Failure]:
    from loadbay.models.llm.generation_config import read_defaults  # It imports torch.

    try:
        read_defaults(spec, folder, architecture.model.get_input_embeddings().weight.shape[0], [0])
    except LoadError as error:
        return error.failures
    return ()
