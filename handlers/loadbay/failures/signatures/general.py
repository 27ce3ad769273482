"""Rules for an exception that no signature knows: by its type or its errno.

Each line is a regular expression, searched in the exception's one-line summary with letter case ignored. The
first row that matches wins.
"""

from functools import partial

from loadbay.failures.failure import Kind
from loadbay.failures.signatures.signature import Priority, Signature

_signature = partial(Signature, priority=Priority.GENERAL)

ROWS = (
    _signature(
        Kind.PERMISSION_DENIED,
        r"""
        Operation not permitted|Access is denied|read-?only database
        \b(errno|os error)\W{1,3}(1|13|30)\b
        \b(PermissionDenied|AccessDenied)\w*:
        """,
        message="The system refused an operation.",
        hint="Give the server's user access to {file}. In a container, check its user, its mounts and its "
        "security profile.",
        source="EPERM, EACCES, EROFS",
    ),
    _signature(
        Kind.DISK_FULL,
        r"\b(ENOSPC|EDQUOT)\b|disk (is )?full|quota exceeded|\bWinError 112\b",
        message="The disk is full.",
        hint="Free some space, or move TMPDIR and HF_HOME to a larger disk.",
        source="ENOSPC, EDQUOT, SQLite",
        retryable=True,
    ),
    _signature(
        Kind.HOST_MEMORY,
        r"""
        Too many open files|fork\b.{0,40}Resource temporarily unavailable|BlockingIOError: \[Errno 11\] Res
        """,
        message="The process has reached a limit on open files or processes.",
        hint="Raise `ulimit -n` and `ulimit -u`, or the container's --pids-limit.",
        source="EMFILE, ENFILE, EAGAIN",
        retryable=True,
    ),
    _signature(
        Kind.ARTIFACT_MISSING,
        r"Stale (NFS )?file handle|Transport endpoint is not connected",
        message="The mount that holds the file has gone, or the file was replaced on it.",
        hint="Check the mount of {file}, or copy the file to a local disk.",
        source="ESTALE, ENOTCONN",
        retryable=True,
    ),
    _signature(
        Kind.ARTIFACT_CORRUPT,
        r"Input/output error",
        message="The storage could not read or write a file.",
        hint="Look in dmesg for faults of the disk or the mount, and copy {file} to another disk.",
        source="EIO",
        retryable=True,
    ),
    _signature(
        Kind.ARTIFACT_MISSING,
        r"""
        \b(Is|Not) a directory|Too many levels of symbolic links|File name too long
        cannot find the (file|path) specified|\bos error [23]\b|\bENOENT\b|\bNoSuchKey\b
        """,
        message="A path does not lead to the file or folder that is expected.",
        hint="Check {path}: whether it exists, and whether the loader takes a file or a folder.",
        source="ENOENT, EISDIR, ENOTDIR, ELOOP, ENAMETOOLONG, S3",
    ),
    _signature(
        Kind.CONFIG_INVALID,
        r"Address already in use|Cannot assign requested address",
        message="An address is taken, or is not this host's.",
        hint="Stop the process that holds {port} (`ss -ltnp` shows it), or choose another address.",
        source="EADDRINUSE, EADDRNOTAVAIL",
    ),
    _signature(
        Kind.DOWNLOAD_FAILED,
        r"""
        Network is unreachable|No route to host|Name or service not known|getaddrinfo failed|\bgaierror\b
        nodename nor servname|Could not resolve host|failure in name resolution
        Connection (refused|timed out)|\bWinError 100(54|60|61)\b
        \b(URL|(HfHub)?HTTP|HTTPStatus|SSL|SSLEOF|Proxy|ChunkedEncoding|EndpointConnection|Download|FileURLRetrieval)Error\b
        \b(ConnectionRefused|Connection)Error:|\b(RemoteDisconnected|ReadTimeout|ConnectTimeout)\w*:
        ^(requests|urllib3|httpx|httpcore|aiohttp|botocore)\.[\w.]+:|Client Error.{0,200} for url
        """,
        message="A server could not be reached, or refused the request.",
        hint="Check that {host} can be reached (DNS, the proxy, credentials), or download the files "
        "beforehand and load them by their path.",
        source="The errnos of sockets, and HTTP clients' exceptions",
        retryable=True,
    ),
    _signature(
        Kind.DEVICE_MEMORY,
        r"\bResourceExhaustedError\b",
        message="The device has too little free memory.",
        hint="Check what else holds {device}, or use a smaller dtype or model.",
        source="TensorFlow, Paddle",
    ),
    _signature(
        Kind.DEPENDENCY_MISSING,
        r"""
        command not found|\bsh: (\d+: )?\S+: not found|executable file not found|\bbad interpreter\b
        \b(DistributionNotFound|PackageNotFoundError|\w*Missing\w*Dependenc\w+|\w*DependencyNot\w+)\b
        """,
        message="A program or package is not installed.",
        hint="Install it in the server's environment, and check that PATH leads there.",
        source="Shells, importlib, setuptools",
    ),
    _signature(
        Kind.ARTIFACT_CORRUPT,
        r"\b(UnpicklingError|SafetensorError|DataLossError|LZMAError|zlib\.error|message\.DecodeError)\b",
        message="A file could not be decoded.",
        hint="Copy or download {file} again, and compare its size with the original's. If they agree, it is "
        "of another format than this loader reads.",
        source="pickle, safetensors, TensorFlow, lzma, zlib, protobuf",
    ),
    _signature(
        Kind.CONFIG_INVALID,
        r"""
        ^(omegaconf|hydra|configparser|tomllib|toml|ruamel)\.[\w.]+:|\b(Config(uration)?Error|HFValidationError):
        """,
        message="A config file or setting is not valid.",
        hint="Correct {setting}. If it worked before, the installed release may not know it.",
        source="Config parsers",
    ),
)
