"""Packages, shared libraries and build tools that are absent."""

from functools import partial

from loadbay.failures.failure import Kind
from loadbay.failures.signatures.signature import Priority, Signature

_dependency_missing = partial(Signature, Kind.DEPENDENCY_MISSING)

ROWS = (
    _dependency_missing(
        "No module named 'pkg_resources'",
        message="The module `pkg_resources` is not installed.",
        hint="Install `setuptools<81`, since later releases drop it, or upgrade {caller}.",
        source="CPython",
    ),
    _dependency_missing(
        """
        No module named 'mmcv._ext'
        cannot import name '_C' from
        """,
        message="A package is installed without its compiled part.",
        hint="Install {package} in the build for this torch and CUDA, or compile it, and do not run from "
        "its source folder.",
        source="CPython",
        priority=Priority.GENERAL,
    ),
    _dependency_missing(
        "'NoneType' object has no attribute 'from_pretrained'",
        message="transformers has no class for this, since a package that it needs is absent.",
        hint="Install sentencepiece, and restart. If it is there, upgrade transformers.",
        source="transformers",
        priority=Priority.GENERAL,
    ),
    _dependency_missing(
        """
        libGL.so.1: cannot open shared object
        libgthread * cannot open shared object
        libglib * cannot open shared object
        libSM.so.6: cannot open shared object
        libxcb.so.1: cannot open shared object
        """,
        message="OpenCV needs desktop libraries that are not installed.",
        hint="Install opencv-python-headless in place of opencv-python, or the system packages libgl1 and "
        "libglib2.0-0.",
        source="glibc's loader",
    ),
    _dependency_missing(
        """
        libcudart * cannot open shared object
        libcublas * cannot open shared object
        libcublasLt * cannot open shared object
        libcudnn * cannot open shared object
        libcusparse * cannot open shared object
        libcusparseLt * cannot open shared object
        libnccl * cannot open shared object
        libnvrtc * cannot open shared object
        libnvinfer * cannot open shared object
        Could not load library libcudnn
        Unable to load any of * libcudnn
        Could not locate cudnn
        Library libcublas * is not found
        Library cublas64 * is not found
        not found in the system path
        CUDNN_STATUS_SUBLIBRARY_LOADING_FAILED
        """,
        message="A CUDA library is absent, in the release that a package was built for.",
        hint="The number in {shared_library} is the release that it wants. Install the package's build for "
        "the CUDA and cuDNN that you have, or install that release and add its folder to LD_LIBRARY_PATH.",
        source="glibc's loader, cuDNN, torch, CTranslate2",
    ),
    _dependency_missing(
        """
        libtorch * cannot open shared object
        libc10 * cannot open shared object
        """,
        message="An extension needs a library that this build of torch does not have.",
        hint="Reinstall the extension for the installed torch and its CUDA or CPU build, and import torch "
        "first, which loads {shared_library}.",
        source="glibc's loader",
    ),
    _dependency_missing(
        """
        LoadLibrary failed with error 126
        CUDA_PATH is set but CUDA * able to be loaded
        """,
        message="ONNX Runtime could not load a provider's libraries.",
        hint="Install the CUDA and cuDNN releases that this onnxruntime-gpu was built for, and put their "
        "folders on PATH. Importing torch first loads its copies.",
        source="ONNX Runtime",
    ),
    _dependency_missing(
        """
        DLL load failed
        Can't find dependent libraries
        WinError 126
        WinError 127
        WinError 1114
        is not a valid Win32 application
        """,
        message="Windows could not load a library, or one that it needs.",
        hint="Install the latest Visual C++ redistributable, and reinstall {package} for this 64-bit Python "
        "and this torch. For {shared_library}, the Dependencies tool lists what is missing.",
        source="Windows",
    ),
    _dependency_missing(
        """
        cannot open shared object file
        Library not loaded
        """,
        message="A shared library is not installed, or is not on the loader's path.",
        hint="Install the system package that holds {shared_library}, or add its folder to LD_LIBRARY_PATH. "
        "`ldd` shows what a library needs.",
        source="glibc's loader, dyld",
    ),
    _dependency_missing(
        """
        Ninja is required to load
        No such file or directory: 'ninja'
        """,
        message="ninja, which builds C++ extensions, is not on PATH.",
        hint="Run `pip install ninja`, and put the environment's bin folder on the server's PATH.",
        source="torch",
    ),
    _dependency_missing(
        """
        No such file or directory * nvcc
        CUDA_HOME environment variable is not set
        CUDA_HOME does not exist
        ROCM_HOME does not exist
        unable to compile CUDA op
        Could not find nvcc
        """,
        message="The GPU's compiler is not installed.",
        hint="Install the CUDA toolkit that matches `torch.version.cuda`, or use a `devel` image, and set "
        "CUDA_HOME (ROCM_HOME for ROCm).",
        source="torch, DeepSpeed, FlashInfer",
    ),
    _dependency_missing(
        """
        Failed to find C compiler
        No working C++ compiler found
        Command '['which', 'c++']' returned
        Python.h: No such file or directory
        Compiler: cl is not found
        CalledProcessError: Command * gcc
        cannot find -lcuda
        """,
        message="A C++ compiler, or a file that it needs, is not installed.",
        hint="Install gcc, g++ and Python's headers (build-essential and python3-dev). For `-lcuda`, add "
        "the folder of libcuda.so to LIBRARY_PATH.",
        source="torch, the Triton compiler",
    ),
    _dependency_missing(
        """
        Error building extension
        Unable to JIT load the
        """,
        message="An extension could not be compiled.",
        hint="The compiler's first error is above this one. Check that nvcc matches `torch.version.cuda` "
        "and supports this gcc, delete ~/.cache/torch_extensions, or install a prebuilt one.",
        source="torch, DeepSpeed",
    ),
    _dependency_missing(
        """
        CUDA Setup failed despite GPU being available
        'NoneType' object has no attribute 'cget_col_row_stats'
        'NoneType' object has no attribute 'cquantize_blockwise
        CUDA is required but not available for bitsandbytes
        """,
        message="bitsandbytes found no CUDA library that it can use.",
        hint="Upgrade bitsandbytes, and put the folder of libcudart on LD_LIBRARY_PATH. `python -m "
        "bitsandbytes` shows what it finds. With no GPU, load the model unquantised.",
        source="bitsandbytes, transformers",
    ),
    _dependency_missing(
        """
        You need to have sentencepiece
        make sure you have sentencepiece installed
        Converting from * Tiktoken failed
        """,
        message="The tokenizer needs a package that is not installed.",
        hint="Install sentencepiece, protobuf and tiktoken in the server's environment.",
        source="transformers",
    ),
    _dependency_missing(
        """
        requires accelerate
        accelerate is required
        """,
        message="The package `accelerate` is absent or too old.",
        hint="Install or upgrade accelerate in the server's environment, and restart.",
        source="transformers",
    ),
    _dependency_missing(
        """
        attempted relative import with no known parent package
        attempted relative import beyond top-level package
        """,
        message="A module uses a relative import, but was not loaded as part of a package.",
        hint="An archive's files lie side by side: use absolute imports, such as `from model import Net`.",
        source="CPython",
    ),
    _dependency_missing(
        """
        Unknown builtin op: {library}
        Unknown type name '__torch__.torch.classes.{library}
        """,
        message="The model uses operators of {library}, which are not registered.",
        hint="Install {library}, and import it before the load.",
        source="TorchScript",
    ),
    _dependency_missing(
        """
        Triton needs to be installed
        safetensors is not installed
        Install hf_xet
        install the hf_xet package
        check neuron-cc is installed
        must be imported to load
        not found in your environment
        requires the latest version of bitsandbytes
        the package flash_attn seems to be not installed
        No package metadata was found for
        """,
        message="A package, shared library or build tool is not installed.",
        hint="Install or upgrade {package} in the server's environment.",
        source="glibc's loader, torch, transformers, DeepSpeed, TorchServe",
    ),
    _dependency_missing(
        """
        No module named 'ts.torch_handler
        Unable to load module * make sure it is added to python path
        """,
        message="TorchServe could not import the handler.",
        hint="The first ImportError in the log is the real one. If there is none, check the archive's "
        "--handler.",
        source="TorchServe",
        priority=Priority.SYMPTOM,
        looks_general=True,
    ),
    _dependency_missing(
        "No module named '{module}'",
        message="The module {module} is not installed.",
        hint="Install {package} in the server's environment or, if it is your own, add it to the archive. "
        "A pickled model needs the modules of the code that saved it.",
        source="CPython",
        priority=Priority.GENERAL,
    ),
    _dependency_missing(
        """
        ImportError
        ModuleNotFoundError
        cannot import name
        """,
        message="An import failed.",
        hint="Install or upgrade {package} in the server's environment. If it is your own code, check that "
        "no other module has its name.",
        source="CPython, transformers",
        priority=Priority.GENERAL,
    ),
)
