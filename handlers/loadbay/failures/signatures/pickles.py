"""Pickles and quantised models that were saved on another platform, or beside other code."""

from loadbay.failures.failure import Kind
from loadbay.failures.signatures.signature import Priority, Signature

ROWS = (
    Signature(
        Kind.ARTIFACT_FORMAT,
        """
        cannot instantiate 'PosixPath' on your system
        cannot instantiate 'WindowsPath' on your system
        """,
        message="The pickle holds a path object of another operating system.",
        hint="Save it again with paths as strings, or save only the weights. To read it once, first set "
        "`pathlib.PosixPath = pathlib.WindowsPath` on Windows, or the reverse elsewhere.",
        source="pathlib",
    ),
    Signature(
        Kind.DEPENDENCY_MISSING,
        """
        Didn't find engine for operation
        NoQEngine
        quantized engine * is not supported
        Unknown qengine
        is not a valid value for quantized engine
        """,
        message="The model is quantised, and torch has no engine for it selected on this CPU.",
        hint="Before the load, set `torch.backends.quantized.engine` to one of `supported_engines`: qnnpack "
        "on ARM, or x86 or fbgemm on a CPU with AVX2. If only `none` is listed, install another build of "
        "torch.",
        source="torch",
    ),
    Signature(
        Kind.DEVICE_UNAVAILABLE,
        """
        Could not run 'quantized * with arguments from the 'CUDA' backend
        with arguments from the 'QuantizedCUDA' backend
        """,
        message="The model's quantised operators run only on a CPU.",
        hint="Set `device: cpu`, or serve the model unquantised.",
        source="torch",
    ),
    Signature(
        Kind.ARTIFACT_FORMAT,
        "UnicodeDecodeError: 'ascii' codec can't decode byte",
        message="The file is a pickle from Python 2, or text that is read as ASCII.",
        hint='If torch.load or pickle.load raised this, pass `encoding="latin1"`, and save it again. For '
        'a text file, open it with `encoding="utf-8"`.',
        source="pickle",
        priority=Priority.GENERAL,
    ),
    Signature(
        Kind.VERSION_MISMATCH,
        """
        node array from the pickle has an incompatible dtype
        No module named 'sklearn.{name}
        Can't get attribute * on <module 'sklearn
        """,
        message="Another release of scikit-learn pickled the model.",
        hint="Install the scikit-learn release that saved it, which a warning above may give, or train it "
        "again. Its trees changed in 1.3.",
        source="scikit-learn",
    ),
    Signature(
        Kind.VERSION_MISMATCH,
        """
        No module named 'numpy._core'
        is not a known BitGenerator module
        __randomstate_ctor() takes
        """,
        message="NumPy 2, or another newer release, pickled the file.",
        hint="Upgrade numpy to the release that saved it (1.26.1 and later read most of NumPy 2's pickles), "
        "or save it again with this one.",
        source="NumPy",
    ),
    Signature(
        Kind.VERSION_MISMATCH,
        """
        TypeError: code() argument * must be
        TypeError: code() takes at
        code expected at * arguments
        an integer is required (got type bytes)
        bad marshal data
        unsupported pickle protocol
        bad magic number in
        No module named 'pathlib._local'
        SystemError: unknown opcode
        """,
        message="Another version of Python wrote the file.",
        hint="Load it with the Python version that saved it, and save it again as a state_dict, TorchScript "
        "or ONNX.",
        source="pickle, cloudpickle, marshal",
    ),
    Signature(
        Kind.VERSION_MISMATCH,
        """
        object has no attribute '_non_persistent_buffers_set'
        object has no attribute 'recompute_scale_factor'
        'GELU' object has no attribute 'approximate'
        object has no attribute 'padding_mode'
        object has no attribute 'track_running_stats'
        object has no attribute '_forward_pre_hooks
        object has no attribute '_state_dict_pre_hooks'
        object has no attribute '_in_target_context_manager'
        object has no attribute '_attn_implementation
        object has no attribute '_output_attentions'
        No module named 'torch.nn.backends'
        Can't get attribute * on <module 'transformers
        Can't get attribute * on <module 'torch.nn
        No module named 'transformers.modeling
        """,
        message="The model was pickled whole under another release of torch or transformers, or its code "
        "was written for one.",
        hint="Install the release that saved it. Then save a state_dict, or use `save_pretrained`, which "
        "other releases can read.",
        source="pickle, torch, transformers",
    ),
    Signature(
        Kind.ARTIFACT_FORMAT,
        """
        Can't get attribute '{name}' on <module '__main__'
        Can't get attribute '{name}' on <module '__mp_main__'
        module '__main__' has no attribute '{name}'
        module '__mp_main__' has no attribute '{name}'
        Unsupported global: GLOBAL __main__.{name}
        """,
        message="The file is a pickled object, whose class {name} is in the script that saved it.",
        hint="Save a state_dict, and build the model in your own `class`. Or export it as TorchScript.",
        source="pickle, torch",
    ),
    Signature(
        Kind.DEPENDENCY_MISSING,
        "Can't get attribute '{name}' on <module",
        message="The file is a pickle that needs {name}, which its module does not have here.",
        hint="Use the code or package release that saved it, or save a state_dict or TorchScript.",
        source="pickle",
    ),
    Signature(
        Kind.ARTIFACT_FORMAT,
        """
        Weights only load failed * this file can still be loaded
        Weights only load failed * changed the default value
        was not an allowed global by default
        """,
        message="The checkpoint holds Python objects, which torch.load refuses by default since torch 2.6.",
        hint="If you trust the file, pass `weights_only=False`, or allow its classes with "
        "`torch.serialization.add_safe_globals`. Better, save the weights alone.",
        source="torch",
    ),
)
