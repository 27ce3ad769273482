"""Proves, once for each config, how a model may be run and split over the worker's ranks."""

import json
from collections.abc import Iterator
from functools import partial

from loadbay.config import ModelSpec
from loadbay.failures import Failure, Kind
from loadbay.models.backends.deepspeed.ds_config import DsConfig
from loadbay.models.backends.deepspeed.importing import import_deepspeed
from loadbay.models.backends.devices import on_gpu
from loadbay.models.llm.checks.architecture import Architecture
from loadbay.models.llm.load_plan import Proof

_MOST_PROOFS = 256
_proofs: dict[tuple[str, int, str], Proof] = {}


def proof_for(spec: ModelSpec, architecture: Architecture, settings: DsConfig) -> Proof:
    from loadbay.models.backends.deepspeed.autotp import autotp  # These import torch.
    from loadbay.models.llm.checks.proof import prove

    ranks, options = spec.deployment.ranks, settings.engine_options
    key = (architecture.config.to_json_string(use_diff=False), ranks, json.dumps(options, default=str))
    if (proof := _proofs.get(key)) is None:
        if ranks > 1:
            import_deepspeed(for_gpu=on_gpu(spec))
        proof = prove(architecture, ranks, partial(autotp, options))
        if len(_proofs) >= _MOST_PROOFS:
            _proofs.clear()
        _proofs[key] = proof
    return proof


def check_split(spec: ModelSpec, architecture: Architecture, proof: Proof) -> Iterator[Failure]:
    ranks, kv_heads, family = spec.deployment.ranks, architecture.kv_heads, architecture.config.model_type
    where = spec.document.where("torchrun", "nproc-per-node")
    if not proof.has_twin:
        message = f"No small twin of this {family} model could be built to try the faster ways of running it."
        message += " It runs whole on rank 0, one request at a time."
        hint = "The load compares the model itself with transformers' `generate`, and fails if they differ."
        yield Failure(Kind.PARALLELISM, message, severity="warning", hint=hint)
    elif ranks > 1 and not proof.split:
        message = f"No split of a {family} model proved right on a small twin, so it runs whole on rank 0."
        hint = "Unless another model here needs the ranks, remove `parallelType` and `torchrun`."
        yield Failure(Kind.PARALLELISM, message, severity="warning", hint=hint, where=where)
    elif ranks > kv_heads and architecture.number("num_attention_heads"):
        message = (
            f"The model has fewer key-value heads ({kv_heads}) than ranks, so each keeps the whole cache."
        )
        hint = f"Unless the weights need {ranks} ranks, set `nproc-per-node` to {kv_heads}."
        yield Failure(Kind.PARALLELISM, message, severity="warning", hint=hint, where=where)
