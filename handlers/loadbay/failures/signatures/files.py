"""Files that are absent, damaged, or of another format."""

from loadbay.failures.failure import Kind
from loadbay.failures.signatures.signature import Priority, Signature

ROWS = (
    Signature(
        Kind.ARTIFACT_FORMAT,
        "invalid load key, 'x1f'",
        message="The file is compressed, and is not a checkpoint itself.",
        hint="Unpack it with tar or gunzip, and load what it holds.",
        source="pickle",
    ),
    Signature(
        Kind.ARTIFACT_FORMAT,
        """
        Unrecognized data format
        Legacy model format is not supported
        A load persistent id instruction was encountered
        """,
        message="The file is not in the form that this loader reads.",
        hint="Read what torch.save wrote with torch.load, whole and not unzipped. torch.jit.load reads only "
        "TorchScript: export it with torch.jit.trace or torch.jit.script.",
        source="torch, pickle",
    ),
    Signature(
        Kind.ARTIFACT_FORMAT,
        """
        KeyError: 'state_dict'
        KeyError: 'model_state_dict'
        KeyError: 'pytorch-lightning_version'
        """,
        message="The checkpoint lacks an entry that the loading code asks for.",
        hint="Print the checkpoint's keys. If they are parameters' names, pass it whole to "
        "`load_state_dict`. Otherwise use the key that holds the weights.",
        source="torch, Lightning",
        priority=Priority.GENERAL,
    ),
    Signature(
        Kind.ARTIFACT_MISSING,
        "Can't find 'adapter_config.json'",
        message="The path is not a PEFT adapter's folder.",
        hint="Give the folder that holds adapter_config.json, and not a file in it. A whole model is loaded "
        "without PEFT.",
        source="PEFT",
    ),
    Signature(
        Kind.ARTIFACT_MISSING,
        """
        SavedModel file does not exist at
        Model path does not exist
        Unable to open file 'model.bin' in model
        """,
        message="The model's folder is absent, or does not hold its files.",
        hint="Check {path} where the server runs, mounts included.",
        source="TensorFlow, llama-cpp-python, CTranslate2",
    ),
    Signature(
        Kind.ARTIFACT_MISSING,
        "istream reader failed",
        message="torch could not read the stream that it was given.",
        hint="Check that the model's path exists, and that it is opened in binary mode.",
        source="TorchScript",
    ),
    Signature(
        Kind.ARTIFACT_MISSING,
        """
        Repo id must be in the form
        Repo id must use alphanumeric chars
        Incorrect path_or_model_id
        """,
        message="A local folder does not exist, so its path was taken for a name on the hub.",
        hint="Check that {path} exists where the worker runs, mounts included, and give it as an absolute "
        "path.",
        source="huggingface_hub, transformers",
    ),
    Signature(
        Kind.ARTIFACT_MISSING,
        """
        no file named * found in directory
        does not appear to have a file named
        does not appear to have files named
        """,
        message="The model's folder lacks a file that the loader looks for.",
        hint="Check that {path} holds {file} itself, and not in a subfolder. An adapter needs its base "
        "model, a GGUF file another loader, and safetensors a recent transformers.",
        source="transformers, diffusers",
    ),
    Signature(
        Kind.ARTIFACT_CORRUPT,
        """
        invalid load key, 'v'
        Unsupported operand 118
        cloned a repository without having git-lfs
        """,
        message="The file is a Git LFS pointer, and not the weights.",
        hint="Run `git lfs install` and `git lfs pull` in the clone, or download {file} itself.",
        source="pickle, torch, transformers",
    ),
    Signature(
        Kind.ARTIFACT_CORRUPT,
        """
        ParseFromArray
        could not parse ModelProto
        """,
        message="The tokenizer's file is not a SentencePiece model.",
        hint="Download {file} again: it is often a Git LFS pointer. If it is whole, it is of another kind, "
        "as Llama 3's is: load it with AutoTokenizer.",
        source="sentencepiece",
    ),
    Signature(
        Kind.ARTIFACT_MISSING,
        """
        TypeError: not a string
        vocab_file * not NoneType
        stat: path should be string * not NoneType
        expected str, bytes or os.PathLike object, not NoneType
        """,
        message="A loader was given no path for one of its files.",
        hint="Most often the tokenizer's files are absent: add tokenizer.model, or vocab.json and "
        "merges.txt, to the model's folder, or use AutoTokenizer. Otherwise a path setting is unset.",
        source="sentencepiece, transformers",
        priority=Priority.GENERAL,
    ),
    Signature(
        Kind.ARTIFACT_MISSING,
        """
        Entry Not Found for url
        Can't find a checkpoint index
        The provided filename * does not exist
        open file failed because of errno 2
        open file failed, file path
        The provided filename * is a directory
        No such device (os error 19)
        Loading a checkpoint for MP=0
        no checkpoint files found
        Unable to find 'latest' file
        NO_SUCHFILE
        is not a folder containing a .index.json
        checkpoint should be the path to a file containing
        Neither a state dict nor checkpoint files were found
        """,
        message="A file of the model is absent.",
        hint="Add {file} to the archive with --extra-files, or correct its path.",
        source="transformers, huggingface_hub, torch, DeepSpeed, TorchServe",
    ),
    Signature(
        Kind.ARTIFACT_FORMAT,
        """
        failed locating file constants.pkl
        file not found * constants.pkl
        """,
        message="This is a torch.save checkpoint, not TorchScript.",
        hint="Export it with torch.jit.trace(model, example).save(path), or load it in your own `class`.",
        source="torch",
    ),
    Signature(
        Kind.ARTIFACT_FORMAT,
        """
        OrderedDict object has no attribute 'to'
        OrderedDict object has no attribute 'eval'
        OrderedDict object has no attribute 'cuda'
        OrderedDict object has no attribute 'state_dict'
        OrderedDict object has no attribute 'load_state_dict'
        OrderedDict object has no attribute 'parameters'
        OrderedDict object is not callable
        dict object has no attribute 'eval'
        dict object has no attribute 'cuda'
        dict object has no attribute 'state_dict'
        """,
        message="The file holds a state_dict, where a whole model is expected.",
        hint="Build the model, and pass the file's contents to its `load_state_dict`. TorchServe does so "
        "for an archive with --model-file.",
        source="torch",
    ),
    Signature(
        Kind.ARTIFACT_FORMAT,
        """
        with TorchScript archives passed to
        did you mean to use torch.jit.load
        RecursiveScriptModule object has no attribute 'copy'
        Expected state_dict to be dict-like
        """,
        message="The file holds a whole model, where a state_dict is expected.",
        hint="Load TorchScript with torch.jit.load, and leave --model-file out of its archive. Of a pickled "
        "model, take its `state_dict()`.",
        source="torch",
    ),
    Signature(
        Kind.ARTIFACT_CORRUPT,
        """
        PytorchStreamReader failed
        failed finding central directory
        file in archive is not in a subdirectory
        Invalid magic number; corrupt file
        unexpected EOF, expected * more bytes
        storage has wrong size
        storage has wrong byte size
        Expected hasRecord * to be true
        invalid hash value
        checksum does not not match
        checksum does not match
        invalid load key
        pickle data was truncated
        EOFError: Ran out of input
        Unsupported operand 60
        Error while deserializing header
        HeaderTooLarge
        MetadataIncompleteBuffer
        BadZipFile
        ORT model verification failed
        Error while deserializing: incomplete metadata
        file not fully covered
        file signature not found
        gguf_init * invalid magic
        data is not within the file bounds
        EOF while parsing a * at line
        Protobuf parsing failed
        BadGzipFile
        Bad CRC-32
        Unknown endianness type
        Unknown saved id type
        Unknown typename for persistent_load
        not found in deserialized_objects
        shard filename that points outside
        tarfile.ReadError
        Compressed file ended before the end-of-stream
        INVALID_PROTOBUF
        """,
        message="The file is truncated or damaged, or is a Git LFS pointer or a saved web page.",
        hint="Copy or download {file} again, deleting any cached copy, and compare its size with the "
        "original's. If they agree, it is of another format than this loader reads, or its save was cut "
        "short.",
        source="torch, safetensors, tokenizers, pickle, zipfile, tarfile, Java zip",
    ),
    Signature(
        Kind.ARTIFACT_FORMAT,
        """
        Weights only load failed
        Unsupported global: GLOBAL
        Cannot use weights_only=True with files saved
        mmap can only be used with files saved with
        Cannot load file containing pickled data
        safetensors archive passed at * does not contain
        there is a file for TensorFlow weights
        there is a file for Flax weights
        checkpoint file should end with
        Expected input to be a checkpoint returned by torch.save
        Trying to load unsupported GLOBAL
        The checkpoint passed was saved with
        checkpoint contains neither 'model' or 'module' keys
        checkpoint has both 'model' and 'module' keys
        more than one .index.json file
        """,
        message="The file is not in a form that this loader reads.",
        hint="Save the weights alone, as safetensors or a state_dict, or export the model as TorchScript.",
        source="torch, pickle, transformers, TorchServe",
    ),
    Signature(
        Kind.ARTIFACT_CORRUPT,
        "Unable to load weights from pytorch checkpoint",
        message="The weights could not be read.",
        hint="Copy or download the file again.",
        source="transformers",
        priority=Priority.SYMPTOM,
    ),
    Signature(
        Kind.ARTIFACT_MISSING,
        """
        Can't load tokenizer for
        Can't load config for
        Can't load weights for
        We assumed * was a path
        Can't load * make sure you don't have a local directory
        """,
        message="The model's files could not be found or read.",
        hint="Check that {path} holds them. If it is a name on the hub, check its spelling and the "
        "network, and that no local folder has the same name.",
        source="transformers",
        priority=Priority.SYMPTOM,
    ),
    Signature(
        Kind.ARTIFACT_MISSING,
        """
        FileNotFoundError
        IsADirectoryError
        checkpoint * path is invalid
        NotADirectoryError
        NoSuchFileException
        FileNotFoundException
        No such file or directory
        """,
        message="A file that the load needs does not exist.",
        hint="Check the path of {file}: a relative one starts at the worker's folder. Add it to the "
        "archive with --extra-files, which drops folders, and open it from `self.path` or `model_dir`.",
        source="errno",
        priority=Priority.GENERAL,
    ),
)
