"""TorchServe itself: its launcher, config.properties, snapshots, model store, archives and workflows."""

from functools import partial

from loadbay.failures.failure import Kind
from loadbay.failures.signatures.signature import Priority, Signature

_config_invalid = partial(Signature, Kind.CONFIG_INVALID)

ROWS = (
    Signature(
        Kind.ARTIFACT_MISSING,
        """
        Model archive file for model * not found in model store
        InvalidSnapshotException Model archive file
        """,
        message="TorchServe is restoring a snapshot, which lists an archive that has left the model store.",
        hint="Start it with --ncs, or delete logs/config, so that it ignores the snapshot. Or put the "
        "archive back.",
        source="TorchServe's SnapshotManager",
    ),
    _config_invalid(
        """
        because the return value of "com.google.gson.JsonObject.get(String)" is null
        NullPointerException * Model.setModelState
        """,
        message="A model in TorchServe's snapshot lacks a field that this release needs.",
        hint="Delete the old snapshots in logs/config, or start with --ncs. If config.properties has a "
        "`model_snapshot`, give each model every field: TorchServe 0.12 added `startupTimeout`, and 0.10 "
        "`runtimeType`.",
        source="TorchServe's Model",
    ),
    _config_invalid(
        """
        InvalidSnapshotException
        SnapshotReadException
        Error while retrieving snapshot details
        ParseException: Unparseable date
        """,
        message="TorchServe could not read its snapshot.",
        hint="Start it with --ncs, or empty logs/config, which may hold only snapshots. If "
        "config.properties has a `model_snapshot`, check its JSON.",
        source="TorchServe's SnapshotManager and FSSnapshotSerializer",
    ),
    _config_invalid(
        """
        Failed to bind to address
        java.net.BindException
        NativeIoException * Address already in use
        bind(..) failed
        TorchServe is already running
        """,
        message="TorchServe could not listen on its address.",
        hint="Most often another process holds {port}: run `torchserve --stop`, or find it with `ss -ltnp`. "
        "TorchServe takes 8080 to 8082, and 7070 and 7071 for gRPC; config.properties can move each. "
        "`Cannot assign requested address` means that the address is not this host's.",
        source="TorchServe's ModelServer, Netty",
    ),
    _config_invalid(
        """
        Invalid binding address
        Invalid port number
        Connector type not supported by gRPC
        unix domain socket requires use_native_io
        Inference port must differ from the management port
        """,
        message="An address in config.properties is not valid.",
        hint="Write it as `inference_address=http://0.0.0.0:8080`, with nothing after the port.",
        source="TorchServe's Connector",
    ),
    _config_invalid(
        """
        env defining visible devices must be integers
        For input string: "GPU-
        For input string: "MIG-
        """,
        message="TorchServe reads the list of visible devices only as numbers.",
        hint="Set CUDA_VISIBLE_DEVICES to indices such as `0,1`, or unset it and choose the devices in the "
        "container's settings.",
        source="TorchServe's ConfigManager and SystemInfo",
    ),
    _config_invalid(
        """
        Model store has not been configured
        Workflow store has not been configured
        Missing mandatory parameter --model-store
        --model-store is required to load model locally
        """,
        message="TorchServe has no store to load from.",
        hint="Start it with --model-store, and --workflow-store for workflows, or set `model_store` in "
        "config.properties.",
        source="TorchServe's launcher and archives",
    ),
    Signature(
        Kind.ARTIFACT_MISSING,
        """
        --model-store directory not found
        --workflow-store directory not found
        Model store path is not found
        --ts-config file not found
        --log-config file not found
        Invalid temp directory * TEMP
        Model server home not exist
        Unable to read configuration file
        """,
        message="A folder or file that TorchServe was started with does not exist.",
        hint="Create or mount {path}, or give its absolute path. A relative one starts at the working "
        "directory.",
        source="TorchServe's launcher and ConfigManager",
    ),
    Signature(
        Kind.ARTIFACT_MISSING,
        """
        Model not found at
        Model not found in model store
        Workflow not found at
        Workflow not found in workflow store
        """,
        message="The archive is not in TorchServe's store.",
        hint="Put {file} in the folder that the log gives as `Model Store`, and name it without that "
        "folder. In a container, check the mount. If you did not ask for it, an old snapshot did: start "
        "with --ncs.",
        source="TorchServe's ModelArchive and WorkflowArchive",
    ),
    _config_invalid(
        """
        does not match any allowed URL
        Relative path is not allowed in url
        InvalidArchiveURLException
        """,
        message="TorchServe refuses the archive's URL.",
        hint="Give the bare name of a file in the model store, with no `..`, or add the URL to "
        "`allowed_urls` in config.properties.",
        source="TorchServe's ArchiveUtils",
    ),
    _config_invalid(
        """
        is already registered for model
        Model file already exists
        Workflow file already exists
        FileAlreadyExistsException
        ConflictStatusException
        """,
        message="The model is already registered, or its archive is already in the store.",
        hint="Unregister it first, or give the new archive another --version. If the store has the file, "
        "register it by name and not by URL. A snapshot may have registered it at the start: see --ncs.",
        source="TorchServe's ModelVersionedRefs and ApiUtils",
    ),
    _config_invalid(
        """
        Model name is not defined
        Model version is not defined
        Runtime is not defined or invalid
        Invalid RuntimeType value
        Model handler is not defined
        """,
        message="The archive's manifest lacks a field, or the file is no model archive.",
        hint="Build it with torch-model-archiver, giving --model-name, --version and --handler, and "
        "register the .mar and not the weights. A bare folder needs `model_name` and `handler` in the "
        "request.",
        source="TorchServe's ModelArchive",
    ),
    _config_invalid(
        """
        InvalidWorkflowException
        InvalidDAGException
        DAG should have only one start node
        Not a valid DAG
        Missing Workflow entry in manifest file
        Workflow * has failed to register
        """,
        message="The workflow is not valid, or one of its models did not register.",
        hint="Check that each `url` in its YAML is an archive in the model store, and that the `dag` has "
        "one start and no loop. Build it with torch-workflow-archiver.",
        source="TorchServe's WorkflowManager and Dag",
    ),
    Signature(
        Kind.ARTIFACT_FORMAT,
        """
        Input is not in the .gz format
        Detected Zip Slip vulnerability
        only DEFLATED entries can have EXT descriptor
        Missing Model entry in manifest file
        """,
        message="The file is not an archive that TorchServe can unpack.",
        hint="Build it with torch-model-archiver. Only a name that ends in .mar is read as a zip, and a "
        "workflow's .war is registered through /workflows.",
        source="TorchServe's ZipUtils",
    ),
    Signature(
        Kind.ARTIFACT_CORRUPT,
        """
        Unexpected end of ZLIB input stream
        ZipException
        """,
        message="The archive is truncated or damaged.",
        hint="Copy or build {file} again, and check it with `unzip -t`. TorchServe may have read it while "
        "it was still being written.",
        source="Java's zip reader",
    ),
    _config_invalid(
        """
        Expected only one class
        Expect handle method in class
        """,
        message="TorchServe needs exactly one class in the handler's file, and one in --model-file.",
        hint="Move the other classes to a file in --extra-files, and import them. If the list is empty, "
        "define a subclass there, since imported classes do not count. A handler needs a `handle` method.",
        source="TorchServe's model_loader and BaseHandler",
    ),
    Signature(
        Kind.ARTIFACT_MISSING,
        """
        Missing the model.py file
        Missing the model.pt file
        No model weights could be loaded
        Exactly one .pth or .pt file is required
        Please provide a model_fn implementation
        """,
        message="The default handler did not find the model's files.",
        hint="Build the archive with --serialized-file, ending in .pt for TorchScript. A state_dict also "
        "needs --model-file. On SageMaker, put them at the top of model.tar.gz, and `model_fn` in "
        "code/inference.py.",
        source="TorchServe's BaseHandler, SageMaker's toolkit",
    ),
    Signature(
        Kind.DEPENDENCY_MISSING,
        """
        Custom pip package installation failed
        Virtual environment creation failed for model
        failed to install required packages
        """,
        message="The archive's requirements could not be installed.",
        hint="Run `pip install -r requirements.txt` as TorchServe's user to see why: most often no network, "
        "or a pin that this Python lacks. Or install them beforehand.",
        source="TorchServe's ModelManager, SageMaker's toolkit",
    ),
    Signature(
        Kind.VERSION_MISMATCH,
        """
        UnsupportedClassVersionError
        java.lang.NoSuchMethodError
        """,
        message="This Java is too old for TorchServe.",
        hint="Install Java 17, and point JAVA_HOME at it. `java -version` shows which one runs.",
        source="The JVM",
    ),
    Signature(
        Kind.DEPENDENCY_MISSING,
        """
        java not found
        start java frontend failed
        No such file or directory: 'java'
        Unable to locate a Java Runtime
        """,
        message="TorchServe could not start Java.",
        hint="Install Java 17, and put it on PATH or point JAVA_HOME at it.",
        source="TorchServe's launcher",
    ),
    Signature(
        Kind.DEPENDENCY_MISSING,
        """
        ClassNotFoundException: org.pytorch.serve
        Could not find or load main class org.pytorch.serve
        Failed get TS home directory
        """,
        message="TorchServe's own files are not installed.",
        hint="Reinstall torchserve from its wheel, and start it outside a checkout of its source.",
        source="The JVM, TorchServe's WorkerLifeCycle",
    ),
    Signature(
        Kind.DEPENDENCY_MISSING,
        """
        Failed start worker process
        Failed to start launcher
        """,
        message="TorchServe could not run Python for the worker.",
        hint="Check the `Python executable` near the top of the log, and start TorchServe from the "
        "environment that holds torch.",
        source="TorchServe's WorkerLifeCycle",
    ),
    Signature(
        Kind.HOST_MEMORY,
        """
        OutOfMemoryError: Java heap space
        OutOfMemoryError: Direct buffer memory
        OutOfDirectMemoryError
        Could not reserve enough space for * heap
        """,
        message="TorchServe's frontend ran out of memory.",
        hint="Set its limits in config.properties, as in `vmargs=-Xmx4g -XX:MaxDirectMemorySize=2g`, within "
        "what the container has.",
        source="The JVM, Netty",
        retryable=True,
    ),
    _config_invalid(
        """
        Invalid Environment Variable
        Token expiration not a valid integer
        No key entry found in keystore
        Token Authorization setup unsuccessful
        max_worker cannot be less than min_worker
        Multiple plugins found for endpoint
        """,
        message="TorchServe refuses one of its settings.",
        hint="Correct {setting} in config.properties, or in the TS_ variable that overrides it. The key "
        "file of token authorization needs a writable working directory.",
        source="TorchServe's ConfigManager, the JVM",
    ),
    _config_invalid(
        "at org.pytorch.serve.snapshot",
        message="TorchServe failed while it restored a snapshot.",
        hint="Start it with --ncs, or delete logs/config. If config.properties has a `model_snapshot`, "
        "check its JSON.",
        source="TorchServe's stack traces",
        priority=Priority.GENERAL,
    ),
    _config_invalid(
        """
        at org.pytorch.serve.util.ConfigManager
        com.google.gson.JsonSyntaxException
        MalformedJsonException
        """,
        message="TorchServe could not read config.properties.",
        hint="Check its values: numbers bare, with no comment or space after them, and `models` as JSON "
        "with a backslash ending each line but the last.",
        source="TorchServe's stack traces",
        priority=Priority.GENERAL,
    ),
    _config_invalid(
        """
        OSError: [Errno 98] * address already in use
        Errno 48 * address already in use
        bind: address already in use
        port is already allocated
        socket already in use
        """,
        message="The server's port or socket is taken.",
        hint="Stop the process that holds {port} (`ss -ltnp` shows it), or choose another port. "
        "TorchServe's workers count up from `initial_worker_port`, 9000.",
        source="CPython, Docker, TorchServe's worker",
    ),
    _config_invalid(
        "Invalid configuration: For input string",
        message="TorchServe found other text where a setting needs a whole number.",
        hint="Look for {value} in config.properties and the TS_ variables, and write a bare number there, "
        "with no comment or space after it.",
        source="TorchServe's ModelServer",
    ),
    _config_invalid(
        "org.yaml.snakeyaml",
        message="TorchServe could not parse a YAML file.",
        hint="Correct the archive's --config-file, or the workflow's YAML, at the line that the parser "
        "gives, and build the archive again. Tabs and unquoted colons are the usual faults.",
        source="SnakeYAML",
    ),
    _config_invalid(
        """
        Failed to parse model config
        Failed to parse signature.json
        Failed to load metrics configuration
        InvalidModelException
        """,
        message="TorchServe could not read a config file or a manifest.",
        hint="Check that {file} exists and is valid YAML or JSON, and build the archive with "
        "torch-model-archiver.",
        source="TorchServe's ModelArchive and MetricCache",
        priority=Priority.SYMPTOM,
    ),
    _config_invalid(
        "Could not create the Java Virtual Machine",
        message="Java refuses one of its options.",
        hint="Correct `vmargs` in config.properties, or JAVA_TOOL_OPTIONS, and check that `java -version` "
        "is 17.",
        source="The JVM",
    ),
    Signature(
        Kind.ARTIFACT_CORRUPT,
        """
        No module named 'ts.torch_handler./tmp * /models/
        No module named 'ts.torch_handler./home * /models/
        """,
        message="The archive has no manifest that names a handler, so TorchServe tried to import its folder.",
        hint="Check it with `unzip -l`: it may be a saved web page or a Git LFS pointer. Otherwise build it "
        "with torch-model-archiver and --handler.",
        source="TorchServe's model_loader",
    ),
)
