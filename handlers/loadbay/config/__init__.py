"""Config files as typed values, with line numbers. Reading one needs no backend, task or network."""

from loadbay.config.reader import CONFIG_NAME, Config
from loadbay.config.schema import ModelSpec, Settings, TensorSample

__all__ = ["CONFIG_NAME", "Config", "ModelSpec", "Settings", "TensorSample"]
