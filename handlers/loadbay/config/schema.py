"""The keys under `loadbay` and `models`."""

import os
import re
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ByteSize,
    ConfigDict,
    Discriminator,
    Field,
    PositiveFloat,
    PositiveInt,
    PrivateAttr,
    Tag,
    model_validator,
)

from loadbay.config.deployment import Deployment
from loadbay.config.document import Document
from loadbay.config.task_type import TaskType
from loadbay.config.urls import is_url, url_under

MODEL_NAME = r"[A-Za-z0-9][A-Za-z0-9_.-]*"
MOST_REPLICAS = 256
FOLLOWED_IN_PLACE = frozenset({"replicas", "idle_timeout", "shadow"})
"""The keys that an edit changes with no new load, and that are no part of a revision."""


def _lower_case(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


def _as_list(value: Any) -> Any:
    return value if isinstance(value, list) else [value]


def _size(value: Any) -> Any:
    """Also takes Kubernetes' `4Gi`, from which a budget is often copied."""
    if isinstance(value, bool):
        raise ValueError("this is not a size, such as `4GiB`.")
    return re.sub(r"(?i)(?<=[kmgt]i)\s*$", "B", value) if isinstance(value, str) else value


def _weight(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("this is not a weight, such as 90.")
    return value.strip().removesuffix("%") if isinstance(value, str) else value


def _digest(value: Any) -> str:
    """Takes the line that `sha256sum`, `openssl` or a registry prints, as well as the bare digest."""
    if found := re.search(r"\b[0-9a-f]{64}\b", str(value).lower()):
        return found[0]
    raise ValueError("this is not 64 hexadecimal digits. `sha256sum FILE` prints them.")


def _allocator_value(value: Any) -> Any:
    if value is None:
        raise ValueError("this has no value. Write `key: value`, with a space after the colon.")
    if not isinstance(value, str | int | float):
        raise ValueError('this should be one value. Put a list in quotes: `"[256:1,512:2]"`.')
    if isinstance(value, str):
        return {"true": True, "false": False}.get(_lower_case(value), value.strip())
    return value


def _with_home(folder: str) -> str:
    try:
        return folder if is_url(folder) else str(Path(folder).expanduser())
    except RuntimeError:
        raise ValueError("this home folder is not known. Write the whole path.") from None


def _specifier(text: str) -> str:
    from packaging.specifiers import InvalidSpecifier, SpecifierSet  # slow to import, and seldom needed

    text = text.strip()
    try:
        return "" if text == "*" else str(SpecifierSet(text))
    except InvalidSpecifier:
        bare = re.fullmatch(r"[v=^~]?\s*(\d+(?:\.\d+)*)", text)
        examples = f'">={bare[1]}" or "=={bare[1]}.*"' if bare else '">=2.1" or ">=2.1,<3"'
        raise ValueError(f"`{text[:80]}` is not a version specifier. Write {examples}.") from None


AnyCase = BeforeValidator(_lower_case)
OneOrMore = BeforeValidator(_as_list)
FileName = Annotated[str, Field(min_length=1, max_length=4096, pattern=r"^[^\x00]+$")]
HostFolder = Annotated[FileName, AfterValidator(_with_home)]
Specifier = Annotated[str, BeforeValidator(lambda value: value or ""), AfterValidator(_specifier)]
Device = Annotated[str, Field(pattern=r"^(auto|none|cpu|cuda(:\d{1,3})?|neuron:\d{1,3})$"), AnyCase]
TEXT_TASKS = ("text-classification", "text-embedding", "text-ranking")
IMAGE_KEYS = ("size", "resize", "interpolation", "mean", "std")
DType = Literal[
    "bool", "uint8", "int8", "int16", "int32", "int64", "float16", "bfloat16", "float32", "float64"
]

FILE_KEYS = ("path", "labels", "tokenizer", "warmup", "checkpoint", "ds_config")
"""The keys whose value, if it is text, names a file or a folder."""


class Section(BaseModel):
    """A mapping of the config, in which an unknown key is an error."""

    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        coerce_numbers_to_str=True,
        allow_inf_nan=False,
        defer_build=True,
    )


class TensorSample(Section):
    """One input of a warm-up call."""

    shape: list[PositiveInt] = Field(max_length=32)
    dtype: Annotated[DType, AnyCase] = "float32"


def _warmup_form(value: Any) -> str:
    """pydantic passes the raw value when it validates, and the parsed one when it dumps."""
    if isinstance(value, TensorSample):
        return "<one>"
    if isinstance(value, dict):
        by_name = value and all(isinstance(item, dict | TensorSample) for item in value.values())
        return "<named>" if by_name else "<one>"
    return "<positional>" if isinstance(value, list) else "<file>"


Warmup = Annotated[
    Annotated[TensorSample, Tag("<one>")]
    | Annotated[list[TensorSample], Field(min_length=1), Tag("<positional>")]
    | Annotated[dict[str, TensorSample], Tag("<named>")]
    | Annotated[FileName, Tag("<file>")],
    Discriminator(_warmup_form),
]


ReplicaCount = Annotated[int, Field(gt=0, le=MOST_REPLICAS)]


class ReplicaRange(Section):
    """`replicas` that follow the load."""

    min: ReplicaCount = 1
    max: ReplicaCount

    @model_validator(mode="after")
    def _in_order(self) -> "ReplicaRange":
        if self.min > self.max:
            raise ValueError(f"`min` is {self.min}, which is more than the `max` of {self.max}.")
        return self


Replicas = Annotated[
    Annotated[ReplicaCount, Tag("<count>")] | Annotated[ReplicaRange, Tag("<range>")],
    Discriminator(lambda value: "<range>" if isinstance(value, dict | ReplicaRange) else "<count>"),
]


class Trace(Section):
    """`loadbay.trace`: where each rank's Chrome trace goes, and how many requests it covers."""

    dir: HostFolder
    requests: Annotated[int, Field(ge=0, le=10_000)] = 10


class Settings(Section):
    """`loadbay`: settings for the whole worker."""

    version: Literal[1] = 1
    on_failure: Annotated[Literal["degrade", "exit"], AnyCase] = "degrade"
    default: str | None = None
    memory_budget: Annotated[ByteSize, Field(gt=0), BeforeValidator(_size)] | None = None
    requires: dict[str, Specifier] = {}
    state_dir: HostFolder | None = None
    device: Device = "auto"
    allocator: dict[str, Annotated[str | bool, BeforeValidator(_allocator_value)]] = {}
    trace: Trace | None = None
    ui: bool = True
    grpc_streams: bool = False
    repository: HostFolder | None = None
    cache_size: Annotated[ByteSize, Field(gt=0), BeforeValidator(_size)] = ByteSize(50 << 30)


# `mine.py:Name` is how TorchServe's own --handler is written.
ClassName = Annotated[
    str, Field(pattern=r"^[\w.]+:\w+$"), AfterValidator(lambda name: name.replace(".py:", ":"))
]


class ModelSpec(Section):
    """One entry of `models`, as `models/specs.py` makes it."""

    model_config = ConfigDict(extra="allow")  # for a task's `new_keys`

    path: FileName | None = None
    class_: ClassName | None = Field(None, alias="class")
    handler: FileName | None = None
    model_file: FileName | None = None
    backend: str | None = None
    task: str = "tensor"
    uses: Annotated[list[str], OneOrMore] = []
    split: dict[str, Annotated[float, Field(ge=0, le=1e9), BeforeValidator(_weight)]] | None = None
    shadow: str | None = None
    load: Annotated[Literal["eager", "lazy"], AnyCase] = "eager"
    idle_timeout: PositiveFloat | None = None
    required: bool = True
    load_timeout: Annotated[float, Field(gt=0, le=86_400)] = 600
    timeout: Annotated[float, Field(gt=0, le=86_400)] | None = None
    max_queue: PositiveInt | None = None
    isolate: bool | None = None
    replicas: Replicas | None = None
    sha256: Annotated[str, BeforeValidator(_digest)] | None = None
    device: Device | None = None
    warmup: Warmup | None = None
    batch: bool | None = None
    training: bool = False
    optimize: bool = False
    dtype: Annotated[Literal["float32", "bfloat16", "float16"] | None, AnyCase] = None
    trust_remote_code: bool = False
    install_requirements: bool | None = None
    options: dict[Any, Any] = {}

    # The built-in tasks' keys, which backends read too. Each task declares which of them it takes.
    labels: FileName | list[str] | None = None
    top_k: PositiveInt = 5
    activation: Annotated[Literal["softmax", "sigmoid", "none"] | None, AnyCase] = None
    folder_settings: bool = True
    size: Annotated[int, Field(gt=0, le=4096)] = 224
    resize: Annotated[int, Field(gt=0, le=4096)] | None = None
    interpolation: Annotated[Literal["nearest", "bilinear", "bicubic"], AnyCase] = "bilinear"
    mean: Annotated[list[float], OneOrMore] = [0.485, 0.456, 0.406]
    std: Annotated[list[PositiveFloat], OneOrMore] = [0.229, 0.224, 0.225]
    tokenizer: FileName | None = None
    max_length: PositiveInt | None = None
    pooling: Annotated[Literal["mean", "cls", "max", "lasttoken"], AnyCase] = "mean"
    normalize: bool = True
    max_new_tokens: PositiveInt | None = None
    generation_config: dict[str, Any] = {}
    cache_tokens: PositiveInt | None = None
    echo: bool = False
    checkpoint: FileName | None = None
    ds_config: FileName | dict[str, Any] | None = None

    _name: str = PrivateAttr()
    _document: Document = PrivateAttr()
    _task_type: TaskType = PrivateAttr()
    _default_device: str = PrivateAttr("auto")
    _entry: Any = PrivateAttr(None)
    _source: "ModelSpec | None" = PrivateAttr(None)

    def placed(
        self, name: str, document: Document, task: TaskType, default_device: str = "auto", entry: Any = None
    ) -> "ModelSpec":
        """Tie this entry to its name, the file that it was read from, its task, and the worker's `device`."""
        self._name, self._document, self._default_device, self._entry = name, document, default_device, entry
        self._task_type = task
        return self

    def follow_lines(self, same: "ModelSpec") -> None:
        """Take the line numbers of the same entry in an edited file."""
        self._document = same.document

    def made_from(self, source: "ModelSpec") -> "ModelSpec":
        self._source = source
        return self

    @property
    def task_type(self) -> TaskType:
        return self._task_type

    @property
    def task_keys(self) -> dict[str, Any]:
        """The values of its task's `new_keys`, with their defaults."""
        return self.model_extra or {}

    @property
    def entry(self) -> Any:
        """Its keys as they were written."""
        return self._entry

    @property
    def source(self) -> "ModelSpec":
        """The entry as the config has it, before its URLs were replaced with downloaded copies."""
        return self._source or self

    @property
    def needs(self) -> list[str]:
        """The models that it uses, or divides requests among."""
        return [*self.uses, *(self.split or ())]

    @property
    def urls(self) -> dict[str, str]:
        """The remote files that it names, by key."""
        base, names = self._document.url, {key: getattr(self, key) for key in FILE_KEYS}
        return {
            key: name if is_url(name) else url_under(base or "", name)
            for key, name in names.items()
            if isinstance(name, str) and (is_url(name) or (base and not name.startswith("/")))
        }

    @property
    def needs_download(self) -> bool:
        return bool(self.urls or (self._document.url and self.runs_users_code))

    @property
    def name(self) -> str:
        return self._name

    @property
    def document(self) -> Document:
        return self._document

    @property
    def deployment(self) -> Deployment:
        return self._document.deployment

    @property
    def folder(self) -> Path:
        """The folder that the entry's paths are relative to."""
        return self._document.path.parent

    @property
    def file(self) -> Path | None:
        """`path`, made absolute."""
        return self.folder / self.path if self.path else None

    @property
    def runs_users_code(self) -> bool:
        return bool(self.class_) or self.task_type.runs_users_code

    @property
    def wants_process(self) -> bool:
        """Whether its entry alone puts it in a process of its own."""
        if self.isolate is not None:
            return self.isolate
        return self.task_type.runs_users_code or self.most_replicas > 1

    @property
    def replica_range(self) -> ReplicaRange | None:
        return self.replicas if isinstance(self.replicas, ReplicaRange) else None

    @property
    def least_replicas(self) -> int | None:
        """How many it starts with. None leaves that to its backend."""
        return self.replicas.min if isinstance(self.replicas, ReplicaRange) else self.replicas

    @property
    def most_replicas(self) -> int:
        return self.replicas.max if isinstance(self.replicas, ReplicaRange) else self.replicas or 1

    @property
    def handler_files(self) -> dict[str, Path]:
        """The files that `handler` and `model_file` name, by key. One of TorchServe's handlers has none."""
        given = {"handler": self.handler, "model_file": self.model_file}
        stems = {key: name.partition(":")[0].removesuffix(".py") for key, name in given.items() if name}
        files = {key: self.folder / f"{stem}.py" for key, stem in stems.items()}
        return {key: file for key, file in files.items() if os.path.isfile(file)}  # noqa: PTH113 (never raises)

    @property
    def wanted_device(self) -> str:
        """The model's `device`, or else the worker's."""
        return self.device or self._default_device

    @property
    def device_where(self) -> str | None:
        """The line that `wanted_device` comes from."""
        inherited = not self.device and self._default_device != "auto"
        return self._document.where("loadbay", "device") if inherited else self.where("device")

    def where(self, *keys: str) -> str | None:
        """`model-config.yaml:14`: the line of one of this entry's keys, or else of the entry."""
        return self._document.where("models", self.name, *keys)
