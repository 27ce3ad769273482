"""Accelerators that are absent, or that a build of torch cannot use."""

from functools import partial

from loadbay.failures.failure import Kind
from loadbay.failures.signatures.signature import Priority, Signature

_device_unavailable = partial(Signature, Kind.DEVICE_UNAVAILABLE)

ROWS = (
    _device_unavailable(
        """
        to the MPS backend but it does not have support for that dtype
        BFloat16 is not supported on MPS
        Cannot convert a MPS Tensor to float64
        """,
        message="Apple's GPU does not have the model's dtype.",
        hint="Load the model in float16 or float32, or on the CPU.",
        source="torch",
    ),
    _device_unavailable(
        """
        Torch not compiled with * enabled
        not linked with support for * devices
        Cannot initialize CUDA without ATen_cuda
        PyTorch was compiled without * support
        """,
        message="This build of torch has no support for the device.",
        hint="With a GPU, install a build of torch for it: `torch.version.cuda` is None in a CPU build. "
        "Without one, use the CPU. If the code names a device, as `.cuda()` does, change it, and export the "
        "model again.",
        source="torch",
    ),
    _device_unavailable(
        """
        Attempting to deserialize object on
        don't know how to restore data location
        """,
        message="The weights were saved on a device that is absent or cannot be used.",
        hint='Load them with `map_location="cpu"`. If a GPU should be there, check `nvidia-smi`, the '
        "container's `--gpus` and the build of torch.",
        source="torch",
    ),
    _device_unavailable(
        """
        with arguments from the 'CUDA' backend
        No CUDA GPUs are available
        No HIP GPUs are available
        no CUDA-capable device is detected
        no ROCm-capable device is detected
        CUDA error: system not yet initialized
        CUDA_ERROR_NO_DEVICE
        hipErrorNoDevice
        No XPU devices are available
        XPU device count is zero
        MPS backend is supported on
        NPU function error * aclInit
        NPU function error * SetDevice
        PJRT_Client_Create
        only supported with GPUs, no GPUs found
        Cannot access accelerator device when none is available
        No NPU * available
        No GPU found. A GPU is needed
        device module is not registered
        is not visible * VISIBLE_DEVICES
        driver can't be loaded
        Failed to enumerate devices
        is not available, you should use device
        Data type * is not supported by * accelerator
        found no CUDA devices
        is only available on GPU
        Torch is not able to use GPU
        Device string must not be empty
        with no GPU available
        ERROR_DEVICE_LOST
        ERROR_DEVICE_NOT_FOUND
        No device of requested type available
        NPU function error * aclrtGetDeviceCount
        driver error: no valid device
        """,
        message="The device that the model asks for is absent or cannot be used.",
        hint="Check the driver, the container's `--gpus`, CUDA_VISIBLE_DEVICES and the build of torch. If "
        "the code names a device, as `.cuda()` does, change it, and export the model again.",
        source="torch, the CUDA and HIP runtimes, torch_npu, XLA, DeepSpeed, TorchServe",
    ),
    _device_unavailable(
        "Expected all tensors to be on the same device",
        message="The model's tensors are on two devices.",
        hint="A trace keeps the device that it was made on: serve it there, or trace it again on the device "
        "that serves it. In your own code, make tensors with `device=x.device`.",
        source="torch",
    ),
    _device_unavailable(
        """
        CUBLAS_STATUS_NOT_INITIALIZED
        CUDNN_STATUS_NOT_INITIALIZED
        Ascend kernel runtime initialization failed
        """,
        message="An accelerator's library could not start.",
        hint="Most often {device} is full: see nvidia-smi or npu-smi. If it has room, install the torch "
        "build for this GPU and driver, and take other CUDA libraries off LD_LIBRARY_PATH.",
        source="cuBLAS, cuDNN, MindSpore",
        priority=Priority.SYMPTOM,
    ),
)
