"""Imports DeepSpeed, which takes seconds, so only for a worker of several ranks."""

import os
from importlib import import_module

from loadbay.failures import LoadError, diagnose
from loadbay.models.llm.imports import import_transformers, importing


def import_deepspeed(*, for_gpu: bool) -> None:
    if not for_gpu:  # DeepSpeed picks one accelerator as it is imported, and would pick any GPU that it saw.
        os.environ.setdefault("DS_ACCELERATOR", "cpu")
    try:
        import_transformers()
        with importing:  # It imports parts of transformers.
            import_module("deepspeed")
    except Exception as error:  # A mismatched version fails in any way.
        raise LoadError(*diagnose(error)) from error
