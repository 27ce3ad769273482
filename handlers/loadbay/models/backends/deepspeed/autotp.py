"""Has DeepSpeed's AutoTP cut a model's layers down to one rank's heads. It needs no process group."""

import threading
from importlib import import_module
from typing import Any

import torch

from loadbay.host.private import private, using_private
from loadbay.models.llm.splitting import SplitLayer
from loadbay.models.ranks.all_reduce import all_reduce
from loadbay.models.ranks.rank_group import Place

_ALONE = Place(0, 1)


class _Communication:
    """Takes the place of DeepSpeed's backend. A group is a `Place`, and an all-reduce is loadbay's."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.world = _ALONE
        """The place for which a layer is being split, since AutoTP does not always name its group."""

    def is_initialized(self) -> bool:
        return True

    def get_rank(self, group: Place | None = None) -> int:
        return (group or self.world).rank

    def get_world_size(self, group: Place | None = None) -> int:
        return (group or self.world).ranks

    def all_reduce(self, tensor: torch.Tensor, *_: object, **__: object) -> None:
        all_reduce(tensor)

    inference_all_reduce = all_reduce


_communication = _Communication()


def autotp(ds_config: dict[str, Any], model: Any, place: Place) -> SplitLayer:
    """Returns what makes each of a layer's matrices a view of this rank's slice."""
    config_class = private("deepspeed", "deepspeed.inference.config.DeepSpeedInferenceConfig")
    find_policies = private("deepspeed", "deepspeed.module_inject.auto_tp.AutoTP.tp_parser")
    replace_layers = private("deepspeed", "deepspeed.module_inject.replace_transformer_layer")
    with using_private("deepspeed", "deepspeed.comm.comm.cdb"):
        comm: Any = import_module("deepspeed.comm.comm")
        if comm.cdb is not _communication:
            comm.cdb = _communication

    group = {"tp_size": place.ranks, "tp_group": place}
    settings = ds_config | {
        "tensor_parallel": ds_config.get("tensor_parallel", {}) | group,
        "keep_module_on_host": True,
        "save_mp_checkpoint_path": None,
    }
    config, policies = config_class(**settings), dict(map(tuple, find_policies(model)))

    def split_layer(layer: torch.nn.Module) -> None:
        if type(layer) not in policies:
            return
        config.injection_policy_tuple = policies[type(layer)]
        with _communication.lock:
            _communication.world = place
            try:
                replace_layers(type(layer), torch.nn.ModuleList([layer]), None, config, model.config)
            finally:
                _communication.world = _ALONE

    return split_layer
