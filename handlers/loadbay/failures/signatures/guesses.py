"""The likely kind of a logged error that nothing else names: by its wording, or by where it was raised.

Only `explain` uses these, since a worker acts on a kind. Each line is a regular expression, searched with
letter case ignored, and the first row that matches wins.
"""

from loadbay.failures.failure import Kind
from loadbay.failures.signatures.signature import Priority, Signature

# Errors of a model's call. Their words would fit the rules below, but they say nothing of a load.
OF_A_CALL = (
    r"\b(forward|__call__)\(\)|size mismatch, m1|size of tensor a|Sizes of tensors must|mat1 and mat2"
    r"|is invalid for input of size|expected input\b|TextEncodeInput|on the current device"
)

_FILE = (
    r"(file|folder|dir(ectory)?|path|checkpoint|ckpt|weights?|model|tokenizer|vocab\w*|config|resource"
    r"|\.[a-z]\w{1,10})s?"
)
_DEVICE = r"\b(cuda|gpus?|nvidia|rocm|hip|mps|npu|xpu|tpu|vram|cudnn|cublas|accelerator)(?![a-z])"
_ABSENT = (
    r"(not (be )?found|(does ?n.t|do(es)? not|not) exists?|is missing|are missing|not a (valid )?(file|dir))"
)
_NOT_FOUND = r"((can ?not|can.t|could ?n.t|could not|unable to|failed to|did not) (find|locate|open)|missing)"
_SHORT_OF = r"(out of|not enough|insufficient|no available)"
_UNKNOWN = r"\b(unknown|unrecogni[sz]ed|unsupported|not supported|(does not|doesn.t) support)"
_TENSOR = r"(weight|tensor|param(eter)?|layer|variable|state.dict|checkpoint|embedding)s?"


def _guess(kind: Kind, patterns: str, suggestion: str, hint: str) -> Signature:
    message = f"No signature names this error. Most likely {suggestion}."
    return Signature(kind, patterns, message, hint, source="Public reports", priority=Priority.GENERAL)


_VERSIONS = "Install the releases that the model or its code was written for. `pip check` lists conflicts."
_DAMAGE = "Copy or download {file} again, and compare its size with the original's."
_NETWORK = "Check that {host} can be reached, or download the files beforehand."
_RANKS = "Check the number of ranks, their rendezvous address, and each rank's earlier lines."
_SHAPES = "Build the model with the architecture and the config that the checkpoint was saved from."

BY_WORDING = (
    _guess(
        Kind.DEVICE_MEMORY,
        rf"""
        ({_DEVICE}|\bdevice|KV.cache).{{0,80}}({_SHORT_OF} memory|\bOOM\b)
        ({_SHORT_OF}|allocate|free).{{0,30}}memory.{{0,80}}({_DEVICE}|device|cache)
        {_SHORT_OF} {_DEVICE}|(larger|more) than.{{0,80}}KV.cache
        """,
        "the device has too little free memory",
        "Check what else holds {device}, or use a smaller dtype, model or context.",
    ),
    _guess(
        Kind.HOST_MEMORY,
        r"""
        out.?of.?memory|\bOOM\b|(not enough|insufficient) (\w+ )?(memory|RAM)|bad allocation|memory limit
        (failed|unable) to allocate|allocation failed
        """,
        "the host has too little memory",
        "Raise the memory limit, or load fewer or smaller models.",
    ),
    _guess(
        Kind.PERMISSION_DENIED,
        r"""
        not (writ|read)e?able|(no|insufficient) (write |read )?permission|read-only
        to a writable
        """,
        "a path may not be read or written",
        "Give the server's user access to {path}, or point the caches at a writable folder.",
    ),
    _guess(
        Kind.META_TENSOR,
        r"\bmeta\W{1,2}(tensor|device)|device\W{1,8}(type\W{1,3})?meta\b",
        "a tensor was never filled",
        "Load every parameter and buffer before the model is moved or used.",
    ),
    _guess(
        Kind.DEPENDENCY_MISSING,
        r"""
        (not|n.t) (been )?installed|please install|\b(pip3?|conda|apt|apt-get) install\b|need to install
        No matching distribution|satisfies the requirement|\bbackend is required
        (package|library|module|plugin|executable|compiler|ffmpeg)\b.{0,60}(not found|is required|missing)
        (not|n.t|unable to|failed to) (import|(find|load) (the )?(\w+ )?(package|library|module|plugin))
        (custom )?op(erator)?( type)?\b.{0,60}not (a )?registered|unresolved custom op
        """,
        "a package or library is not installed",
        "Install {package} in the server's environment.",
    ),
    _guess(
        Kind.PARALLELISM,
        r"""
        (tensor|pipeline|model).parallel|world.size|process.group|\b(nccl|gloo|rendezvous|TCPStore|sharding)\b
        \bMASTER_(ADDR|PORT)\b
        """,
        "the ranks cannot split the model or reach each other",
        _RANKS,
    ),
    _guess(
        Kind.VERSION_MISMATCH,
        rf"""
        \b(upgrade|downgrade|no longer|been (removed|renamed)|was removed|deprecated|too old)\b
        (newer|older|later|different|incompatible|wrong|invalid|unsupported|minimum|requires?)\b.{{0,40}}version
        version.{{0,80}}(mismatch|not match|(in|not )compatible|not supported|or (higher|later)|required)
        requires? \S+ ?[><=]=|(incompatible|not compatible) with (this|the (current|installed))
        unexpected keyword|unrecognized keyword|keyword argument.{{0,20}}not understood|invalid keyword
        takes .{{0,30}}arguments?\b|missing \d+ required \S+ argument
        multiple values for|incompatible \w+ arguments
        (module|type object) '[\w.]+' has no attribute
        '(?!NoneType)(?-i:[A-Z])\w*' object has no attribute
        {_UNKNOWN}.{{0,20}}\b(architecture|model.type|opset|layer|op(erator|code)?\b|quantization|rope)
        (architectures?|model.type).{{0,100}}(not supported|unsupported|not recogni[sz]ed)
        could not (locate|deserialize) (class|function)|error when deserializing class
        """,
        "the installed releases do not fit the model or each other",
        _VERSIONS,
    ),
    _guess(
        Kind.ARTIFACT_CORRUPT,
        r"""
        corrupt|truncated|damaged|checksum|\b(sha256|md5|hash)\b.{0,40}match
        (bad|invalid|wrong) (file )?(magic|header)
        unexpected (end|EOF)|\bEOFError\b|(file|archive) is (empty|incomplete|too small)|not a zip file
        JSONDecodeError|Expecting value: line|expected value at line
        (error|failed) (parsing|to parse) (message|proto)
        failed to (read|fill) .{0,30}(magic|header|buffer)|cannot reshape array of size|struct\.error
        """,
        "a file is truncated or damaged",
        _DAMAGE,
    ),
    _guess(
        Kind.WEIGHTS_MISMATCH,
        rf"""
        (shape|size|dimension)s? mismatch|mismatch\w* (in |of |between )?(the )?(shape|size|key|weight)
        {_TENSOR}\b.{{0,120}}shape|shapes?\b.{{0,80}}(incompatible|not compatible|not match|n.t match)
        (missing|unexpected) (required )?(key|{_TENSOR})\b|layer count|containing \d+ layers|number of tensors
        \b(weight|tensor|key|variable|parameter) \W?\w+([./]\w+)+\W? .{{0,20}}{_ABSENT}
        no (module or )?parameter named
        (tensor|variable|key)\b.{{0,80}}(missing from|not found in) (the )?(checkpoint|state.dict)
        KeyError: .[\w.]+\.(weight|bias)|expected \d+ (variables|weights)
        """,
        "the file's tensors do not match the model",
        _SHAPES,
    ),
    _guess(
        Kind.DOWNLOAD_FAILED,
        r"""
        (fail|error|unable|not|n.t)\w* (\w+ ){0,2}(download|fetch)|download\w*( \w+)? (fail|error)
        (status|HTTP|code)\W{1,8}(code\W{1,3})?(40[1349]|429|50[0234])\b|unauthori[sz]ed|forbidden|rate.limit
        (invalid|expired) (\w+ )?(token|credentials)|connection (error|reset|aborted|broken)
        internet|offline mode
        """,
        "a download failed",
        _NETWORK,
    ),
    _guess(
        Kind.TIMEOUT,
        r"Timeout(Error|Expired|Exception)?:|timed out|deadline.exceeded|WORKER TIMEOUT",
        "a wait outlasted its limit",
        "Raise the limit, or find what the load waits for, such as a download or a lock.",
    ),
    _guess(
        Kind.DEVICE_UNAVAILABLE,
        rf"""
        {_DEVICE}.{{0,60}}(not available|unavailable|not (found|detected|enabled)|is required|not supported)
        (\bno|(require|need)s?( an?)?|invalid|without|not compiled with|not find (any|an?))\W{{1,3}}{_DEVICE}
        (device|backend).{{0,60}}(not support|not available)
        (failed|unable) to initiali[sz]e.{{0,20}}{_DEVICE}
        """,
        "the device is absent or cannot run the model",
        "Check the driver, the visible devices and the package's build, or use the CPU.",
    ),
    _guess(
        Kind.ARTIFACT_FORMAT,
        rf"""
        ({_UNKNOWN}|invalid|wrong|incorrect|unexpected).{{0,30}}(format|file.type|extension|suffix)
        (format|file.type).{{0,30}}(not supported|unsupported|not recogni[sz]ed|unknown)
        (is not|isn.t|not appear to be) an? (valid )?[\w .-]{{0,30}}(model|checkpoint|archive|file)\b
        UnicodeDecodeError: 'utf-8'.{{0,40}}position (0|64)\b|no model (config )?found in (the )?(config|file)
        {_UNKNOWN}.{{0,40}} in (the )?(model )?file|(file|checkpoint) (doesn.t|does not) (contain|have)
        'dict' object (has no attribute '(to|predict|half|float)'|is not callable)
        """,
        "the file is of another format than this loader reads",
        "Load {file} with the library and the call that match how it was saved, or export it again.",
    ),
    _guess(
        Kind.ARTIFACT_MISSING,
        rf"""
        {_FILE}\b.{{0,200}}{_ABSENT}|{_NOT_FOUND}.{{0,80}}{_FILE}\b
        \bno (.{{0,30}} )?{_FILE}\b.{{0,60}}\b(found|exists?)
        (not found|not exist)\W+\S*[/\\]|[/\\]\S+ {_ABSENT}|no such file|invalid (\w+ )?path|NotFoundError\b
        """,
        "a file or folder is absent",
        "Check {path} where the server runs, mounts included.",
    ),
    _guess(
        Kind.CONFIG_INVALID,
        rf"""
        ValidationError|validation errors? for|unrecognized arguments|arguments are required|invalid choice
        (must|should|has to) be (one of|set|specified|provided|in\b|either|a\b|an\b|[<>])
        (must|need to) (specify|provide|set)
        ({_UNKNOWN}|invalid).{{0,30}}(value|option|argument|setting|config|task|dtype|name|parameter|device)
        (should|must) be (greater|less|positive|between|at (least|most))|(make sure to|please) (pass|set|use)
        {_UNKNOWN} .{{0,20}}(function|method|type|mode|key|field|variant)
        \bin (the )?(\w+ )?config(uration)?\b
        environment variable|at the same time|mutually exclusive|is (greater|larger|smaller) than .{{0,40}}max
        """,
        "a setting is not valid",
        "Correct {setting}. If it worked before, the installed release may not know it.",
    ),
    _guess(
        Kind.CRASHED,
        r"(^|\d )Aborted\b|Abort trap|Floating point exception|Assertion `.{0,300}' failed",
        "native code ended the process",
        "Load the model alone under `python -X faulthandler`, and check its extensions' builds.",
    ),
)

# Searched in `FILE ... SOURCE raised ERROR`.
BY_PLACE = (
    _guess(
        Kind.VERSION_MISMATCH,
        r"""
        (pickle|joblib|dill)\w*\b.* raised (KeyError|TypeError|AttributeError|ValueError)
        -packages.* raised (AttributeError|TypeError|NameError|SyntaxError)
        -packages.* in <module>.* raised
        transformers_modules.* raised
        """,
        "the installed releases do not fit the model or each other",
        _VERSIONS,
    ),
    _guess(
        Kind.ARTIFACT_CORRUPT,
        r"\b(zipfile|tarfile|gzip|pickle|serialization|npyio)(\.py|[/\\]).* raised",
        "a file is truncated or damaged",
        _DAMAGE,
    ),
    _guess(
        Kind.DOWNLOAD_FAILED,
        r"(\b(urllib3?|requests|httpx|botocore)[/\\]|\b(ssl|file_download)\.py|in _?download\w*).* raised",
        "a download failed",
        _NETWORK,
    ),
    _guess(
        Kind.DEVICE_UNAVAILABLE,
        r"torch[/\\](cuda|xpu|mps)[/\\].* raised|assert torch\.cuda\.is_available.* raised",
        "the device is absent or cannot be used",
        "Check the driver, the visible devices and the build of torch.",
    ),
    _guess(
        Kind.ARTIFACT_MISSING,
        r"assert .{0,60}(exists|is_?file|is_?dir)\(.* raised AssertionError",
        "a file or folder is absent",
        "Check the path that this line tests.",
    ),
    _guess(
        Kind.WEIGHTS_MISMATCH,
        r"""
        in (\w*(load|set)_(state_dict|weights?)\w*|weight_loader).* raised (Key|Assertion|Value)
        assert .{0,80}shape.* raised AssertionError
        """,
        "the file's tensors do not match the model",
        _SHAPES,
    ),
    _guess(
        Kind.CONFIG_INVALID,
        r"(config\w*\.py|\b(config|cfg|environ)\[).* raised (KeyError|ValueError|AssertionError)",
        "a config lacks a setting, or has a wrong one",
        "Compare the model's config with one that works with this release.",
    ),
)
