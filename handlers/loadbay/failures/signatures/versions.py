"""Packages, libraries and files whose releases do not fit together."""

from functools import partial

from loadbay.failures.failure import Kind
from loadbay.failures.signatures.signature import Priority, Signature

_version_mismatch = partial(Signature, Kind.VERSION_MISMATCH)

ROWS = (
    _version_mismatch(
        """
        No module named 'imp'
        cannot import name * from 'collections'
        module 'collections' has no attribute
        module 'inspect' has no attribute 'getargspec'
        mutable default * is not allowed: use default_factory
        """,
        message="This Python has removed or changed something that the code uses.",
        hint="Upgrade the package in the traceback's last line of code, or use the older Python that it was "
        "written for.",
        source="CPython",
    ),
    _version_mismatch(
        "LoraConfig.__init__() got an unexpected keyword argument",
        message="A newer peft saved the adapter.",
        hint="Upgrade peft, or remove {name} from adapter_config.json.",
        source="PEFT",
    ),
    _version_mismatch(
        """
        invalid ELF header
        wrong ELF class
        mach-o file, but is an incompatible architecture
        exec format error
        .so: file too short
        """,
        message="A compiled file is for another platform, or is damaged.",
        hint="Reinstall {package} on this platform, and do not copy an environment or image from another. "
        "Run `file` on {shared_library} to see what it was built for.",
        source="glibc's loader, dyld, the kernel",
    ),
    Signature(
        Kind.DEVICE_UNAVAILABLE,
        "module 'torch._C' has no attribute '_cuda_setDevice'",
        message="This build of torch has no support for CUDA.",
        hint="With a GPU, install a CUDA build of torch. Without one, remove the call of "
        "`torch.cuda.set_device`.",
        source="torch",
    ),
    _version_mismatch(
        """
        Arguments for call are not valid * Serialized
        expected ident but found
        Unknown type name 'NoneType'
        Unknown type name '__torch__.torch.nn.
        Unknown keyword argument * aten
        isTuple() INTERNAL ASSERT FAILED * Expected Tuple but got String
        Unknown opcode for unpickling
        Serialized schema version * does not match
        """,
        message="Another release of torch exported the model.",
        hint="Load it with the release that exported it or a later one, or export it again with this one.",
        source="TorchScript, torch.export",
    ),
    _version_mismatch(
        "Could not import module * Are this object's requirements defined correctly",
        message="transformers could not import one of its own classes.",
        hint="The first error in the traceback says why. Most often torchvision, or flash-attn, was built "
        "for another torch: reinstall them together.",
        source="transformers",
    ),
    _version_mismatch(
        """
        numpy.dtype size changed
        numpy.ndarray size changed
        numpy.core.multiarray failed to import
        Numpy is not available
        _ARRAY_API not found
        compiled using NumPy 1.x cannot be run in
        compiled against API version
        """,
        message="A compiled package was built for another NumPy.",
        hint="Most often NumPy 2 is too new for it: install `numpy<2`, or upgrade {package} (torch from 2.3 "
        "works). If NumPy is already 1.x, upgrade it instead.",
        source="NumPy, torch",
    ),
    _version_mismatch(
        """
        module 'numpy' has no attribute
        cannot import name * from 'numpy
        was removed in the NumPy 2.0 release
        """,
        message="NumPy lacks a name that other code uses.",
        hint="Most often numpy is too new for {caller}: upgrade that, or install `numpy<1.24` for "
        "`np.float`, `np.int`, `np.bool` and `np.object`, and `numpy<2` for the rest. For `dtypes` or "
        "`exceptions`, upgrade numpy.",
        source="NumPy",
    ),
    _version_mismatch(
        """
        Descriptors cannot * be created directly
        Couldn't build proto file into descriptor pool
        Detected * Protobuf Gencode/Runtime
        cannot import name * from 'google.protobuf
        """,
        message="protobuf does not fit the code that was generated for it.",
        hint="For `Descriptors cannot be created`, install `protobuf==3.20.3`, or upgrade the package that "
        "uses it. For a missing name or a newer gencode, upgrade protobuf.",
        source="protobuf",
    ),
    _version_mismatch(
        """
        cannot import name 'packaging' from 'pkg_resources'
        module 'distutils' has no attribute 'version'
        module 'pkgutil' has no attribute 'ImpImporter'
        """,
        message="setuptools does not fit the code that uses it.",
        hint="Upgrade {caller} (torchserve from 0.11.1 works), or install `setuptools==69.5.1`. For "
        "`distutils.version`, install `setuptools==59.5.0`.",
        source="setuptools, TorchServe",
    ),
    _version_mismatch(
        """
        version GLIBCXX * not found
        version CXXABI * not found
        """,
        message="The C++ library that was loaded is too old for a compiled package.",
        hint="Install a newer libstdc++ (`libstdcxx-ng` in conda), and put it first on LD_LIBRARY_PATH. An "
        "old copy in a conda environment often hides the system's.",
        source="glibc's loader",
    ),
    _version_mismatch(
        "version GLIBC * not found",
        message="This system's C library is too old for a compiled package.",
        hint="Use a newer base image, or install an older release of {package}, or build it from source "
        "here.",
        source="glibc's loader",
    ),
    _version_mismatch(
        "cannot allocate memory in static TLS block",
        message="A library was loaded too late to get its thread-local storage.",
        hint="Put {shared_library} in LD_PRELOAD, or import its package first.",
        source="glibc's loader",
    ),
    _version_mismatch(
        """
        undefined symbol * libnvJitLink
        undefined symbol: __nvJitLink
        undefined symbol: nccl
        undefined symbol * libcublasLt
        undefined symbol * libcudnn
        not defined in file * with link time reference
        cuDNN version incompatibility
        CUDNN_STATUS_SUBLIBRARY_VERSION_MISMATCH
        """,
        message="CUDA libraries of different releases were loaded together.",
        hint="Take the system's CUDA off LD_LIBRARY_PATH, so that torch finds its own. If it is not there, "
        "reinstall torch with its nvidia-* packages.",
        source="glibc's loader, torch",
    ),
    _version_mismatch(
        "undefined symbol: iJIT_NotifyEvent",
        message="MKL is too new for this build of torch.",
        hint="Install `mkl==2024.0`, or torch from its wheel.",
        source="glibc's loader",
    ),
    _version_mismatch(
        """
        CUDA version * does not match the version torch was compiled with
        detected CUDA version * mismatches the version
        """,
        message="The CUDA toolkit is of another release than torch was built with.",
        hint="Point CUDA_HOME at a toolkit that matches `torch.version.cuda`, or install the torch build "
        "for the one that `nvcc -V` shows.",
        source="torch, DeepSpeed",
    ),
    _version_mismatch(
        """
        Transformers does not recognize this architecture
        rope_scaling must be a dictionary with
        did not match any variant of untagged enum
        Tokenizer class * does not exist or is not currently imported
        Cannot load safetensors of unknown dtype
        """,
        message="The model is newer than the installed transformers.",
        hint="Upgrade transformers, and tokenizers with it, to the `transformers_version` in the model's "
        "config.json or later. A model that comes with its own code needs `trust_remote_code`.",
        source="transformers, tokenizers",
    ),
    _version_mismatch(
        """
        upgrade torch to at least
        PyTorch >= * is required but found
        """,
        message="torch is too old for this transformers.",
        hint="Upgrade torch, to 2.6 for .bin weights. Or use safetensors, or an older transformers.",
        source="transformers",
    ),
    _version_mismatch(
        """
        object has no attribute 'sp_model'
        ChatGLMTokenizer object has no attribute 'tokenizer'
        object has no attribute 'sp_tokenizer'
        """,
        message="The model's own tokenizer code was written for transformers before 4.34.",
        hint="Fetch the model's latest code, or install transformers 4.33.",
        source="transformers",
    ),
    _version_mismatch(
        """
        load_state_dict() got an unexpected keyword argument 'assign'
        unexpected keyword argument 'weights_only'
        'weights_only' is an invalid keyword argument
        unexpected keyword argument 'mmap'
        """,
        message="torch is too old for the code that loads the model.",
        hint="Upgrade to torch 2.1 or later.",
        source="torch",
    ),
    _version_mismatch(
        """
        No module named 'torch._six'
        No module named 'torchvision.transforms.functional_tensor'
        No module named 'torchvision.models.utils'
        cannot import name * from 'torch.distributed.elastic
        cannot import name 'SAVE_STATE_WARNING'
        cannot import name 'cached_download'
        cannot import name 'HfFolder'
        module 'PIL.Image' has no attribute
        """,
        message="Code uses a name that a newer release has removed.",
        hint="Upgrade {caller}, or go back to an older {package}.",
        source="torch, torchvision, huggingface_hub, Pillow",
    ),
    _version_mismatch(
        """
        cannot import name * from 'transformers.file_utils
        cannot import name * from 'transformers.modeling_utils
        cannot import name * from 'transformers.pytorch_utils
        cannot import name * from 'transformers.generation
        cannot import name * from 'transformers.models
        cannot import name 'is_tf_available'
        cannot import name 'is_flax_available'
        cannot import name 'is_torch_tpu_available'
        cannot import name 'is_torch_fx_available'
        cannot import name 'AdamW' from 'transformers
        cannot import name 'top_k_top_p_filtering'
        No module named 'transformers.deepspeed'
        No module named 'transformers.generation_utils'
        DynamicCache object has no attribute
        has no attribute 'all_tied_weights_keys'
        LlamaAttention object has no attribute
        Transformers version * exceeds version
        is already used by a Transformers config
        """,
        message="The installed transformers has changed a part that other code relies on.",
        hint="Most likely `transformers` is too new for {caller}: upgrade that, or install the transformers "
        "release that it was written for (try `transformers<5`). If that code is the newer of the two, "
        "upgrade transformers.",
        source="transformers, DeepSpeed",
    ),
    _version_mismatch(
        """
        module 'torch' has no attribute
        module 'torch.{part}' has no attribute
        cannot import name * from 'torch'
        cannot import name * from 'torch.{part}
        No module named 'torch.{part}'
        cannot import name * from 'transformers
        cannot import name * from 'huggingface_hub
        cannot import name * from 'accelerate
        cannot import name * from 'diffusers
        cannot import name * from 'peft
        cannot import name * from 'typing
        cannot import name * from 'pydantic
        cannot import name * from 'timm
        cannot import name * from 'tokenizers
        cannot import name * from 'torchvision
        No module named 'transformers.{part}'
        No module named 'huggingface_hub.{part}'
        No module named 'diffusers.{part}'
        module 'deepspeed' has no attribute
        module 'transformers' has no attribute
        module 'huggingface_hub' has no attribute
        module 'accelerate' has no attribute
        module 'safetensors' has no attribute
        """,
        message="The installed release of a package lacks a name that other code uses.",
        hint="Most likely {package} is too old for {caller}: upgrade it. If it is already the latest, it "
        "has removed the name: install the release that this code was written for. A file of your own with "
        "the package's name does this too.",
        source="CPython",
    ),
    _version_mismatch(
        "'Version' object has no attribute 'major'",
        message="The package `packaging` is too old.",
        hint="Upgrade packaging.",
        source="packaging",
    ),
    _version_mismatch(
        """
        FieldInfo object has no attribute 'required'
        PydanticImportError
        PydanticUserError
        """,
        message="The code was written for pydantic 1.",
        hint="Upgrade the package that uses it (deepspeed from 0.11.2 works), or install `pydantic<2`.",
        source="pydantic, DeepSpeed",
    ),
    _version_mismatch(
        "model_service_worker.py: error: unrecognized arguments",
        message="The worker's arguments reached a parser that does not know them.",
        hint="Most often the handler, or a module that it imports, calls argparse's `parse_args()`: remove "
        "that, or pass it `[]`. Otherwise reinstall torchserve, whose frontend and worker differ.",
        source="TorchServe",
    ),
    _version_mismatch(
        """
        maximum supported version for reading is
        kMaxSupportedFileFormatVersion
        Unknown builtin op: aten
        Unknown builtin op: prim
        torch::jit::script::ErrorReport * unknown builtin op
        Can't get attribute '_rebuild
        Unsupported model IR version
        Unknown model file format version
        enforce fail at inline_container * file not found * version
        """,
        message="The file was written by a newer release than the one installed.",
        hint="Upgrade torch, or onnxruntime for ONNX, to the release that wrote it, or export the model "
        "with the installed one.",
        source="torch, TorchScript, transformers, tokenizers, pickle, ONNX Runtime",
    ),
    _version_mismatch(
        """
        operator torchvision::nms does not exist
        No such operator torchvision
        Couldn't load custom C++ ops
        partially initialized module 'torchvision'
        """,
        message="torchvision was built for another torch.",
        hint="Install the pair together, from one index: torch 2.N goes with torchvision 0.(N+15).",
        source="torchvision",
    ),
    _version_mismatch(
        """
        undefined symbol
        Symbol not found * Expected in
        compiled with different CUDA
        unsupported GNU version
        ops were compiled and installed with a different version
        """,
        message="A compiled library was built against other versions than those installed.",
        hint="Reinstall {package}, which holds {shared_library}, in the build for this torch and CUDA, or "
        "compile it here with `pip install --no-build-isolation --no-cache-dir`.",
        source="glibc's loader, NumPy, torch, DeepSpeed",
    ),
    _version_mismatch(
        """
        is required for a normal functioning of this module
        Dynamo is not supported on Python
        cannot import name * from 'torch.optim
        cannot import name * from 'torch.utils
        cannot import name * from 'torch.nn
        cannot import name * from 'torch._dynamo
        cannot import name * from 'typing_extensions
        Please install a compatible version
        VersionConflict
        Found an incompatible version of
        is used but incompatible. Please install
        requires Python * but
        """,
        message="The installed packages do not work together.",
        hint="Install the release of {package} that is asked for, which may be an older one. `pip check` "
        "lists the conflicts.",
        source="transformers, DeepSpeed, TorchServe",
    ),
    _version_mismatch(
        """
        __init__() got an unexpected keyword argument
        from_pretrained() got an unexpected keyword argument
        download() got an unexpected keyword argument
        load() got an unexpected keyword argument
        """,
        message="A constructor or loader was given {name}, which this release does not take.",
        hint="Most often a newer release wrote the config or the calling code: upgrade {package}. If {name} "
        "was removed instead, install the older release, or leave it out. In your own code, check its "
        "spelling.",
        source="CPython",
        priority=Priority.GENERAL,
    ),
    _version_mismatch(
        """
        cannot import name * from * site-packages
        cannot import name * from * dist-packages
        """,
        message="The installed release of {package} has no {name}.",
        hint="Install a release of {package} that suits {caller}. `pip check` lists the conflicts.",
        source="CPython",
        priority=Priority.GENERAL,
    ),
    _version_mismatch(
        """
        KeyError: 'llama'
        KeyError: 'mistral'
        KeyError: 'mixtral'
        KeyError: 'qwen2
        KeyError: 'qwen3
        KeyError: 'gemma'
        KeyError: 'gemma2'
        KeyError: 'gemma3'
        KeyError: 'phi3'
        KeyError: 'llava
        KeyError: 'gpt_bigcode'
        KeyError: 'gpt_neox'
        KeyError: 'falcon'
        """,
        message="The installed transformers does not know the model's type.",
        hint="Upgrade transformers to the `transformers_version` in the model's config.json, or later.",
        source="transformers",
        priority=Priority.GENERAL,
    ),
    _version_mismatch(
        """
        has no attribute 'get_default_device'
        has no attribute 'register_pytree_node'
        '_OpNamespace' * object has no attribute
        'type' object is not subscriptable
        unsupported operand type(s) for: 'type' and 'NoneType'
        future feature annotations is not defined
        """,
        message="torch, one of its extensions, or Python is too old for the code.",
        hint="For a `type` error, use Python 3.10 or later. Otherwise upgrade torch, and install its "
        "extensions in the builds made for it.",
        source="torch, CPython",
        priority=Priority.GENERAL,
    ),
)
