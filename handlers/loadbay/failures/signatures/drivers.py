"""GPU drivers that do not start or do not fit, as CUDA, NVML and NVIDIA's container toolkit word it."""

from loadbay.failures.failure import Kind
from loadbay.failures.signatures.signature import Signature

ROWS = (
    Signature(
        Kind.VERSION_MISMATCH,
        """
        Driver/library version mismatch
        NVML_ERROR_LIB_RM_VERSION_MISMATCH
        NVMLError_LibRmVersionMismatch
        unsupported display driver / cuda driver combination
        forward compatibility was attempted on non supported HW
        kernel version * does not match DSO version
        """,
        message="The driver's libraries are of another release than its loaded kernel module.",
        hint="Most often the driver was upgraded: reboot the host. If `nvidia-smi` works on the host, the "
        "container has its own libcuda: take /usr/local/cuda/compat off LD_LIBRARY_PATH, or upgrade the "
        "driver.",
        source="NVML, the CUDA runtime",
    ),
    Signature(
        Kind.VERSION_MISMATCH,
        """
        driver on your system is too old
        CUDA driver version is insufficient
        cudaErrorInsufficientDriver
        PTX was compiled with an unsupported toolchain
        unsatisfied condition: cuda
        please update your driver to a newer version
        built for NVIDIA Driver Release
        API call is not supported in the installed CUDA driver
        device kernel image is invalid
        Unsupported .version * current version is
        """,
        message="The NVIDIA driver is too old for this build's CUDA, or is not visible.",
        hint="Upgrade the driver, or take a build or image for the CUDA version that `nvidia-smi` shows. If "
        "`nvidia-smi` fails here, no driver is visible: start the container with `--gpus all`.",
        source="The CUDA runtime, torch, NVIDIA's container toolkit",
    ),
    Signature(
        Kind.VERSION_MISMATCH,
        """
        no kernel image is available
        is not compatible with the current PyTorch installation
        invalid value for --gpu-architecture
        Unsupported gpu architecture
        is not defined for option 'gpu-name'
        CUDNN_STATUS_ARCH_MISMATCH
        CUBLAS_STATUS_ARCH_MISMATCH
        an illegal instruction was encountered
        """,
        message="This build has no code for the GPU's architecture.",
        hint="Compare `torch.cuda.get_device_capability()` with `torch.cuda.get_arch_list()`. If it is "
        "absent, install a torch built for a newer CUDA (12.8 for sm_120), or an older torch for an old "
        "GPU. If it is listed, rebuild the extension with TORCH_CUDA_ARCH_LIST.",
        source="The CUDA runtime, nvcc, torch",
    ),
    Signature(
        Kind.VERSION_MISMATCH,
        """
        error: invalid device function
        shared object initialization failed
        hipErrorSharedObjectInitFailed
        GPU archs * invalid or not supported
        hipErrorNoBinaryForGpu
        Cannot read * TensileLibrary
        """,
        message="This build has no code for the GPU's architecture.",
        hint="Install or rebuild torch and its extensions for this GPU. On ROCm, `rocminfo` gives its gfx "
        "number, and HSA_OVERRIDE_GFX_VERSION selects a close one, such as 10.3.0 or 11.0.0.",
        source="The HIP and CUDA runtimes, rocBLAS",
    ),
    Signature(
        Kind.DEVICE_UNAVAILABLE,
        """
        system not yet initialized
        CUDA_ERROR_SYSTEM_NOT_READY
        cudaErrorSystemNotReady
        """,
        message="The GPUs' NVSwitch fabric is not running.",
        hint="Install and start nvidia-fabricmanager on the host, in exactly the driver's version.",
        source="The CUDA runtime",
    ),
    Signature(
        Kind.DEVICE_UNAVAILABLE,
        """
        could not select device driver
        unknown or invalid runtime name: nvidia
        Unknown runtime specified nvidia
        unresolvable CDI devices
        failed to discover GPU vendor from CDI
        nvidia-container-runtime-hook * not found
        """,
        message="Docker cannot give GPUs to a container.",
        hint="Install nvidia-container-toolkit, run `nvidia-ctk runtime configure --runtime=docker`, and "
        "restart Docker. For CDI, run `nvidia-ctk cdi generate`.",
        source="Docker, Podman",
    ),
    Signature(
        Kind.DEVICE_UNAVAILABLE,
        """
        Failed to initialize NVML: Unknown Error
        Failed to initialize NVML: Insufficient Permissions
        GPU access blocked by the operating system
        """,
        message="The container may not use its GPU.",
        hint="If it worked at first, a systemd reload took the devices away: restart it, and pass "
        "/dev/nvidia* with --device. If it never did, set `no-cgroups = false` in "
        "/etc/nvidia-container-runtime/config.toml.",
        source="NVML",
    ),
    Signature(
        Kind.DEVICE_UNAVAILABLE,
        """
        nvidia-container-cli: * error
        couldn't communicate with the NVIDIA driver
        nvml error: driver not loaded
        NVMLError_DriverNotLoaded
        Failed to initialize NVML
        Unable to determine the device handle for
        has fallen off the bus
        """,
        message="The NVIDIA driver does not work, or the container toolkit cannot reach it.",
        hint="Run `nvidia-smi` on the host. If it fails, install the driver for the running kernel and "
        "reboot. If it works, check the GPUs that the container asks for, reinstall "
        "nvidia-container-toolkit, and use Docker Engine and not Desktop or the snap.",
        source="NVIDIA's container toolkit, NVML",
    ),
    Signature(
        Kind.DEVICE_UNAVAILABLE,
        """
        libcuda.so.1: cannot open shared object
        libcuda.so: cannot open shared object
        libnvidia-ml.so.1: cannot open shared object
        libcuda.so cannot found
        NVML Shared Library Not Found
        CUDA driver is a stub library
        Found no NVIDIA driver
        NVIDIA Driver was not detected
        0 active drivers
        """,
        message="No NVIDIA driver is visible to the process.",
        hint="In a container, start it with `--gpus all`, or request nvidia.com/gpu. On a host, install the "
        "driver until `nvidia-smi` works, and keep CUDA's stubs off LD_LIBRARY_PATH. With no GPU, use the "
        "CPU: `device: cpu`, and CPU builds of the packages.",
        source="glibc's loader, torch, NVML, the Triton compiler",
    ),
    Signature(
        Kind.DEVICE_UNAVAILABLE,
        """
        Cannot re-initialize CUDA in forked subprocess
        Cannot re-initialize XPU in forked subprocess
        """,
        message="The process was forked after it had used the GPU.",
        hint="Start processes with multiprocessing's `spawn` method, or touch the GPU only after the fork, "
        "with no preloading.",
        source="torch",
    ),
    Signature(
        Kind.DEVICE_UNAVAILABLE,
        """
        CUDA-capable * busy or unavailable
        cudaErrorDevicesUnavailable
        exclusive-thread device already in use
        uncorrectable ECC error
        """,
        message="The GPU is held by another process, or is faulty.",
        hint="`nvidia-smi` shows who holds {device}. If its compute mode is exclusive, run one worker or "
        "set `nvidia-smi -c DEFAULT`. If it is idle or counts ECC errors, reboot the host.",
        source="The CUDA runtime",
    ),
    Signature(
        Kind.DEVICE_UNAVAILABLE,
        """
        invalid device ordinal
        Invalid device id
        device >= 0 && device < num_gpus
        but torch.cuda.device_count() is
        no enough gpu devices
        """,
        message="A GPU is asked for by a number that this process does not have.",
        hint="Visible GPUs count from 0, whatever CUDA_VISIBLE_DEVICES lists. Replace {device} by one below "
        "`torch.cuda.device_count()`, start no more ranks than that, and load saved weights with "
        "`map_location`.",
        source="The CUDA runtime, torch, TorchServe",
    ),
    Signature(
        Kind.DEVICE_UNAVAILABLE,
        """
        CUDA unknown error
        CUDA driver initialization failed
        CUDA error: initialization error
        Unexpected error from cudaGetDeviceCount
        CUDA failure 3: initialization error
        CUDA failure 999
        cuda runtime error (999)
        cuda runtime error (30)
        cuda runtime error (3)
        cuInit failed
        OS call failed or operation not supported on this OS
        CUDA error: system has unsupported
        Unable to initialize backend 'cuda'
        CUDA initialization failure with error
        CUDA_ERROR_NOT_INITIALIZED
        failed to initialize CUDA
        """,
        message="CUDA could not start.",
        hint="Run `nvidia-smi` in the same place. If it fails, mend the driver or the container's `--gpus`. "
        "If it works, reload the module (`rmmod nvidia_uvm; modprobe nvidia_uvm`) or reboot, check "
        "CUDA_VISIBLE_DEVICES, and do not fork after using CUDA.",
        source="The CUDA runtime, torch, ONNX Runtime, TensorRT",
    ),
    Signature(
        Kind.DEVICE_UNAVAILABLE,
        """
        only supported on GPUs with compute capability
        FlashAttention only supports Ampere
        GPU with CUDA capability * is not supported
        type fp8e4nv not supported in this architecture
        Device does not support bfloat16
        requires .target sm
        only supported on GPUs with * or higher
        Type fp16 is not supported
        """,
        message="The device is too old for the model's dtype, quantisation or attention kernel.",
        hint="bfloat16 and FlashAttention 2 need compute capability 8.0, and FP8 needs 8.9. Use float16 "
        "(float32 on a CPU), another attention or quantisation, or a newer GPU.",
        source="flash-attn, the Triton compiler, DeepSpeed",
    ),
)
