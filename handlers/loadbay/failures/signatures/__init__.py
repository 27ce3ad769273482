"""The table of error signatures, a file for each subject. Among rows of one priority, the first wins.

Where most rows of a file share a field, such as their kind, the file states it once in a `partial`.
"""

from loadbay.failures.signatures import (
    crashes,
    dependencies,
    devices,
    downloads,
    drivers,
    files,
    frontend,
    general,
    neuron,
    onnx,
    origins,
    pickles,
    ranks,
    resources,
    settings,
    versions,
    weights,
)
from loadbay.failures.signatures.signature import Priority, Signature

__all__ = ["GENERAL_RULES", "ORIGINS", "SIGNATURES", "Priority", "Signature"]

ORIGINS = origins.ROWS  # tried only on an exception that no signature matches
GENERAL_RULES = general.ROWS  # and these after the origins
SIGNATURES: tuple[Signature, ...] = (
    *neuron.ROWS,
    *resources.ROWS,
    *drivers.ROWS,
    *frontend.ROWS,
    *onnx.ROWS,
    *weights.ROWS,
    *pickles.ROWS,
    *versions.ROWS,
    *dependencies.ROWS,
    *downloads.ROWS,
    *files.ROWS,
    *devices.ROWS,
    *ranks.ROWS,
    *settings.ROWS,
    *crashes.ROWS,
)
