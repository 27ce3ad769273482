"""Errors whose text says nothing, named by the line that raised them: `FILE ... SOURCE raised ERROR`."""

from functools import partial

from loadbay.failures.failure import Kind
from loadbay.failures.signatures.signature import Priority, Signature

_signature = partial(Signature, priority=Priority.GENERAL)

ROWS = (
    _signature(
        Kind.PARALLELISM,
        """
        torch/distributed/rendezvous.py * raised
        TCPStore * raised
        in init_process_group * raised
        """,
        message="The ranks could not form a group.",
        hint="Check that the rendezvous port is free, and that every rank can reach MASTER_ADDR.",
        source="torch",
    ),
    _signature(
        Kind.PERMISSION_DENIED,
        """
        os.getlogin * raised OSError
        getpass.py * in getuser * raised
        """,
        message="The process runs with no user name.",
        hint="Set USER, or add the user to the image's /etc/passwd. `os.getlogin` also needs a terminal: use "
        "`getpass.getuser`.",
        source="CPython",
    ),
    _signature(
        Kind.VERSION_MISMATCH,
        """
        configuration_auto.py * raised KeyError
        auto_factory.py * raised KeyError
        CONFIG_MAPPING * raised KeyError
        """,
        message="The installed transformers does not know the model's type.",
        hint="Upgrade transformers to the `transformers_version` in the model's config.json. If no release "
        "has this type, import the package that registers it, or set `trust_remote_code`.",
        source="transformers",
    ),
    _signature(
        Kind.ARTIFACT_FORMAT,
        """
        load_state_dict * raised KeyError
        torch.load * raised KeyError
        checkpoint['model'] * raised KeyError
        ['state_dict'] * raised KeyError
        ['model_state_dict'] * raised KeyError
        """,
        message="The checkpoint lacks an entry that the loading code asks for.",
        hint="Print the checkpoint's keys. If they are parameters' names, pass it whole to "
        "`load_state_dict`. Otherwise use the key that holds the weights, or check that this is the right "
        "file.",
        source="torch",
    ),
    _signature(
        Kind.ARTIFACT_CORRUPT,
        """
        pickle_module.load * raised EOFError
        torch/serialization.py * raised EOFError
        torch/serialization.py * raised OSError: [Errno 22]
        tarfile.py * raised KeyError
        """,
        message="A file is empty or truncated, or holds something else.",
        hint="Copy or download it again, and compare its size with the original's. It may be a Git LFS "
        "pointer.",
        source="torch, tarfile",
    ),
    _signature(
        Kind.VERSION_MISMATCH,
        """
        import_ir_module * raised RuntimeError
        torch/jit/_serialization.py * raised RuntimeError
        """,
        message="torch could not read the TorchScript file.",
        hint="Most often another release exported it: load it with that release or a later one, or export "
        "it again with this one.",
        source="TorchScript",
    ),
    _signature(
        Kind.VERSION_MISMATCH,
        """
        unpickler.load * raised TypeError
        unpickler.load * raised AttributeError
        in __setstate__ * raised
        pickle.load * raised TypeError
        """,
        message="The pickle's objects do not fit the classes that are installed.",
        hint="Install the releases of Python and of the packages that saved it. Then save a state_dict.",
        source="pickle",
    ),
    _signature(
        Kind.VERSION_MISMATCH,
        """
        transformers_modules * in __init__ * raised AttributeError
        transformers_modules * in __init__ * raised TypeError
        transformers_modules * from_pretrained * raised AttributeError
        transformers_modules * from_pretrained * raised TypeError
        """,
        message="The model's own code does not fit the installed transformers.",
        hint="Install the `transformers_version` in the model's config.json, or fetch the model's latest "
        "code.",
        source="transformers",
    ),
    _signature(
        Kind.VERSION_MISMATCH,
        """
        packages * in <module> * raised AttributeError
        packages * in <module> * raised TypeError
        """,
        message="An installed package failed while it was imported.",
        hint="Most often {package} does not fit this Python, or another package: run `pip check`, and "
        "upgrade or pin them together.",
        source="CPython",
    ),
    _signature(
        Kind.VERSION_MISMATCH,
        """
        transformers/modeling_utils.py * in post_init * raised TypeError
        packages/transformers * from_pretrained * raised AttributeError
        packages/transformers * from_pretrained * raised TypeError
        packages/transformers * in __init__ * raised AttributeError
        packages/transformers * in __getattribute__ * raised AttributeError
        """,
        message="transformers failed in its own code while it built the model.",
        hint="Most often its release does not fit the model, or torch. Install the `transformers_version` "
        "in the model's config.json, and upgrade torch with it. Otherwise check the arguments of "
        "`from_pretrained`.",
        source="transformers",
    ),
)
