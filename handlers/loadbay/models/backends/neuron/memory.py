"""Adds the host's figures to a Neuron allocation failure. The runtime gives only the size it wanted."""

from dataclasses import replace

from loadbay.failures import Failure, Kind, human_bytes
from loadbay.host.neuron import memory_figures

_LABELS = {
    Kind.HOST_MEMORY: {
        "mem_free_bytes": "MemFree is {}",
        "cached_bytes": "Cached is {}",
        "neuron_host_bytes": "the driver holds {} of host memory",
        "neuron_device_bytes": "{} of device memory is in use",
    },
    Kind.DEVICE_MEMORY: {"neuron_device_bytes": "{} of device memory is in use"},
}


def with_figures(failure: Failure) -> Failure:
    if failure.details.get("runtime") != "neuron" or not (labels := _LABELS.get(failure.kind)):
        return failure
    figures = {name: size for name, size in memory_figures().items() if name in labels}
    told = ", ".join(labels[name].format(human_bytes(size)) for name, size in figures.items())
    message = f"{failure.message} On this host, {told}." if told else failure.message
    return replace(failure, message=message, details={**failure.details, **figures})
