"""Imports transformers safely when several models load at once, and keeps its imports off the network."""

import threading
from functools import cache
from importlib import import_module
from typing import Any

_LAZY_NAMES = ("AttentionInterface", "AutoModelForCausalLM", "AutoTokenizer", "GenerationConfig")

importing = threading.RLock()
"""Also held for the first use of a family of models, which imports its code in the same way."""


@cache
def import_transformers() -> Any:
    """transformers replaces its own module as it is imported, so a second thread could get an empty one."""
    with importing:
        transformers = import_module("transformers")
        _stop_kernel_probes()
        for name in _LAZY_NAMES:
            getattr(transformers, name)
        return transformers


def _stop_kernel_probes() -> None:
    """To see if flash attention is available, transformers downloads a kernel from the hub and imports it.

    It does so, whatever USE_HUB_KERNELS says, as GPT-Neo or Bark is imported. DeepSpeed imports GPT-Neo
    whenever it cannot split a model.
    """
    import_utils: Any = import_module("transformers.utils.import_utils")
    import_utils.is_flash_attn_kernel_fallback_available = lambda *_, **__: False
