"""Loads a language model on a worker's ranks."""

from contextlib import ExitStack
from functools import partial

import torch

from loadbay.config import ModelSpec
from loadbay.models.backends.deepspeed.autotp import autotp
from loadbay.models.backends.deepspeed.communication import connect_ranks
from loadbay.models.backends.deepspeed.ds_config import read_ds_config
from loadbay.models.backends.deepspeed.model_check import read_load_plan
from loadbay.models.llm.engine import Engine
from loadbay.models.llm.rank_engine import RankEngine
from loadbay.models.ranks.rank_channels import RankChannels
from loadbay.models.ranks.rank_group import RankGroup


def load(spec: ModelSpec, device: torch.device) -> Engine:
    plan, group = read_load_plan(spec, download=True), RankGroup.current
    # Outside torchrun, as under the test client, the group is this process, which holds the whole model.
    channels = RankChannels(group, group.size if plan.ranks > 1 else 1, device)
    with ExitStack() as on_failure:
        on_failure.callback(channels.close)
        if channels.ranks > 1:
            connect_ranks(channels, spec)
        engine = RankEngine(plan, channels, partial(autotp, read_ds_config(spec).engine_options))
        if spec.optimize:
            engine.optimize()
        on_failure.pop_all()
    return engine
