"""AWS Neuron. Its exceptions give a status number; only the native lines say what ran out."""

from functools import partial

from loadbay.failures.failure import Kind
from loadbay.failures.signatures.signature import Priority, Signature

_NEURON = {"runtime": "neuron"}
_NO_CORES = {**_NEURON, "cores": "unavailable"}

_signature = partial(Signature, source="AWS Neuron", details=_NEURON)

ROWS = (
    _signature(
        Kind.HOST_MEMORY,
        """
        Failed to alloc HOST memory
        Failed to allocate * bytes on HOST
        NRT_FAIL_HOST_MEM_ALLOC
        status=11 message
        """,
        message="The Neuron runtime ran out of pinned host memory.",
        hint="It needs contiguous pages, which can run out while much memory is free. Use fewer workers, or "
        "restart the host.",
        retryable=True,
    ),
    _signature(
        Kind.DEVICE_MEMORY,
        """
        Failed to alloc DEVICE memory
        Failed to allocate * bytes on DEVICE for
        Failed to allocate * usage * on ND
        """,
        message="The Neuron device has too little free memory.",
        hint="Spread the models over more cores, or compile them for a smaller batch or sequence.",
    ),
    _signature(
        Kind.DEVICE_UNAVAILABLE,
        """
        NeuronCore(s) not available
        Neuron Core(s) not available
        """,
        message="Other processes hold the NeuronCores.",
        hint="neuron-ls shows which. Keep the workers of all archives, times NEURON_RT_NUM_CORES, within the "
        "host's cores, and restart the worker. An existing handler needs `isolate: false`, to share the "
        "worker's cores.",
        details=_NO_CORES,
    ),
    _signature(
        Kind.DEVICE_UNAVAILABLE,
        """
        NRT_EXEC_NC_BUSY
        NRT_QUEUE_FULL
        status=1005 message
        status=7 message
        """,
        message="The NeuronCore is busy.",
        hint="Give each worker its own cores with NEURON_RT_NUM_CORES.",
        retryable=True,
    ),
    _signature(
        Kind.DEVICE_UNAVAILABLE,
        """
        No neuron device available
        Unable to determine Neuron Driver version
        Neuron driver not loaded
        Cannot find Neuron devices
        NRT_HW_ERROR
        NRT_EXEC_HW_ERR
        NRT_EXEC_UNIT_UNRECOVERABLE
        status=6 message
        status=101 message
        status=1200 message
        status=1201 message
        status=1202 message
        status=1203 message
        status=1205 message
        """,
        message="No working Neuron device or driver was found.",
        hint="Install aws-neuronx-dkms and pass /dev/neuron* to the container. After a hardware error, "
        "replace the instance.",
    ),
    _signature(
        Kind.DEVICE_UNAVAILABLE,
        """
        NRT_LOAD_NOT_ENOUGH_NC
        status=9 message
        Insufficient number of VNCs
        NERR_RESOURCE_NC
        """,
        message="The model was compiled for more NeuronCores than this worker has.",
        hint="Raise NEURON_RT_NUM_CORES, or compile for fewer cores.",
    ),
    _signature(
        Kind.VERSION_MISMATCH,
        """
        NRT_UNSUPPORTED_NEFF_VERSION
        status=10 message
        NEFF version * not supported
        NEFF version mismatch
        NEFF arch * instance arch
        incompatible with the Neuron driver
        """,
        message="The Neuron compiler, runtime and driver do not agree.",
        hint="Install them from one SDK release, and compile for this instance family.",
    ),
    _signature(
        Kind.DEPENDENCY_MISSING,
        """
        Unknown builtin op: neuron
        Unknown type name * torch.classes.neuron
        """,
        message="The model is compiled for Neuron, whose operators are not registered.",
        hint="Install and import torch_neuron (inf1) or torch_neuronx before the load.",
    ),
    _signature(
        Kind.HOST_MEMORY,
        """
        status=4 message
        NRT_RESOURCE
        Failed to load NN * err: 4
        """,
        message="A Neuron allocation failed; the runtime did not say whether on the host or the device.",
        hint="Look for `Failed to alloc` in the runtime's log, and use fewer workers or models.",
        priority=Priority.SYMPTOM,
        retryable=True,
        details={**_NEURON, "memory": "unknown"},
    ),
    _signature(
        Kind.TIMEOUT,
        """
        status=5 message
        NRT_TIMEOUT
        """,
        message="The Neuron runtime timed out.",
        hint="If it happens again, look for a hardware fault in dmesg.",
        priority=Priority.SYMPTOM,
        retryable=True,
    ),
    _signature(
        Kind.VERSION_MISMATCH,
        "Could not load the model status=2",
        message="The Neuron runtime rejected the compiled model.",
        hint="Most often the compiler is newer than the runtime: install both from one SDK release. "
        "Otherwise compile it for this instance family.",
        priority=Priority.SYMPTOM,
    ),
    _signature(
        Kind.ARTIFACT_FORMAT,
        "NRT_INVALID",
        message="The Neuron runtime rejected the compiled model or its inputs.",
        hint="Compile it for this instance family, and call it with the shapes it was traced with.",
        priority=Priority.SYMPTOM,
    ),
    _signature(
        Kind.DEVICE_UNAVAILABLE,
        "Neuron Runtime could not be initialized",
        message="The Neuron runtime could not start.",
        hint="Check with neuron-ls that the device is there and that its cores are free.",
        priority=Priority.SYMPTOM,
        details=_NO_CORES,
    ),
    _signature(
        Kind.UNKNOWN,
        """
        Could not load the model status
        Failed to execute the model status
        """,
        message="The Neuron runtime failed.",
        hint="The runtime's own lines in the log say why.",
        priority=Priority.SYMPTOM,
    ),
)
