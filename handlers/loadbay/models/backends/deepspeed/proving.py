"""Proves how a model may be run and split, once for each config."""

import json
from functools import partial

from loadbay.config import ModelSpec
from loadbay.models.backends.deepspeed.importing import import_deepspeed
from loadbay.models.backends.deepspeed.settings import Settings
from loadbay.models.backends.devices import on_gpu
from loadbay.models.llm.checks.architecture import Architecture
from loadbay.models.llm.load_plan import Proof

_MOST_PROOFS = 256
_proofs: dict[tuple[str, int, str], Proof] = {}


def proof_for(spec: ModelSpec, architecture: Architecture, settings: Settings) -> Proof:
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
