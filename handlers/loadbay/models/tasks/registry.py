"""The table of tasks. A task's own module imports torch, so it is imported only when a model loads."""

import copyreg
from collections.abc import Iterator
from pkgutil import resolve_name
from typing import Annotated, Any

from pydantic import Field

from loadbay.config import ModelSpec
from loadbay.config.pipeline_tasks import PIPELINE_TASKS
from loadbay.config.schema import IMAGE_KEYS
from loadbay.config.task_type import TaskType
from loadbay.models.backends import registry as backends
from loadbay.models.tasks.task import Task

TASKS: dict[str, TaskType] = {}


def register(name: str, import_string: str, **declared: Any) -> None:
    """Add a task, given as `module:Class`. `name` is its value for the `task` key, in lower case.

    The other arguments are the fields of `TaskType`.
    """
    task = TaskType(name, import_string, **declared)
    if name in TASKS and TASKS[name].import_string != import_string:
        raise ValueError(f"The task name `{name}` is taken by {TASKS[name].import_string}.")
    if not task.backends or not set(task.backends) <= set(backends.names()):
        raise ValueError(f"`backends` should name one or more of {', '.join(backends.names())}.")
    for key in task.new_keys:
        if key in ModelSpec.model_fields or hasattr(ModelSpec, key):
            raise ValueError(f"`{key}` already has a meaning in an entry, so it cannot be in `new_keys`.")
    TASKS[name] = task


def task_class(spec: ModelSpec) -> type[Task]:
    """The class behind an entry's `task`."""
    own = backends.backend_for(spec).own_tasks.get(spec.task)
    found: type[Task] = resolve_name(own or spec.task_type.import_string)
    return found


def _unpickled(fields: dict[str, Any]) -> TaskType:
    """A spec carries its task, which is thus registered in an isolated model's process too."""
    return TASKS.setdefault(fields["name"], TaskType(**fields))


# The entry has been checked by then, and a validator may be a lambda, which cannot be pickled.
copyreg.pickle(TaskType, lambda task: (_unpickled, (vars(task) | {"new_keys": {}, "rules": None},)))


def _image_rules(spec: ModelSpec) -> Iterator[tuple[str, str]]:
    if spec.resize and spec.resize < spec.size:
        yield "resize", f"`resize` ({spec.resize}) is smaller than the `size` ({spec.size}) cropped from it."
    if len(spec.mean) not in (1, 3) or len(spec.std) != len(spec.mean):
        yield "mean", "`mean` and `std` need one value each for a grey model, or three each for RGB."


def _ranking_rules(spec: ModelSpec) -> Iterator[tuple[str, str]]:
    if spec.activation == "softmax":
        yield "activation", "A ranker gives each text one score, so its `activation` is sigmoid or none."


def _handler_rules(spec: ModelSpec) -> Iterator[tuple[str, str]]:
    if spec.batch is False and (spec.task_keys["batch_size"] or 1) > 1:
        yield "batch_size", "`batch: false` gives the handler one request at a time. Remove it, or this."


_CLASSIFIER_KEYS = ("labels", "top_k", "activation")
_TEXT_KEYS = ("tokenizer", "max_length", "folder_settings")
_GENERATION_KEYS = ("max_new_tokens", "generation_config", "cache_tokens", "echo", "checkpoint", "ds_config")
_TOKENIZED = {"needs_tokenizer": True, "requires": {"tokenizers": "tokenizers"}}

register(
    "tensor",
    "loadbay.models.tasks.tensor:TensorTask",
    requires={"numpy": "numpy", "safetensors": "safetensors"},
    takes_warmup_shapes=True,
    init_lines="""\
    task: tensor  # Or image-classification, text-classification or text-embedding.
    # warmup: {shape: [1, 16], dtype: float32}  # A tensor model's sample input. Without one it is unverified.
    # labels: index_to_name.json  # For the classification tasks.
    # tokenizer: tokenizer.json  # For the text tasks.
    # required: false  # Readiness does not wait for this model.
    # load: lazy  # Load it at its first request.
""",
)
register(
    "image-classification",
    "loadbay.models.tasks.image:ImageClassification",
    keys=(*_CLASSIFIER_KEYS, *IMAGE_KEYS, "folder_settings"),
    rules=_image_rules,
    requires={"numpy": "numpy", "PIL": "pillow"},
)
register(
    "text-classification",
    "loadbay.models.tasks.text:TextClassification",
    keys=(*_TEXT_KEYS, *_CLASSIFIER_KEYS),
    **_TOKENIZED,
)
register(
    "text-embedding",
    "loadbay.models.tasks.text:TextEmbedding",
    keys=(*_TEXT_KEYS, "pooling", "normalize"),
    **_TOKENIZED,
)
register(
    "text-ranking",
    "loadbay.models.tasks.ranking:TextRanking",
    keys=(*_TEXT_KEYS, "activation"),
    rules=_ranking_rules,
    **_TOKENIZED,
)
register(
    "text-generation",
    "loadbay.models.tasks.text_generation:TextGeneration",
    keys=("tokenizer", "max_length", *_GENERATION_KEYS),
    backends=("deepspeed",),
    init_lines="""\
    task: text-generation
    # To split it, add `parallelType: tp` and `torchrun: {nproc-per-node: 2, rdzv-backend: loadbay}` above.
    # dtype: bfloat16  # By default, float32 on CPUs and as saved on GPUs.
    # max_length: 2048  # The most tokens in a prompt and its answer. By default, the model's context.
""",
)
register(
    "handler",
    "loadbay.models.tasks.handler:HandlerTask",
    keys=("handler", "model_file", "install_requirements"),
    new_keys={
        "model_name": (Annotated[str, Field(pattern=r"^[A-Za-z0-9_.-]+$")] | None, None),
        "batch_size": (Annotated[int, Field(gt=0)] | None, None),
        "max_batch_delay": (Annotated[int, Field(ge=0, le=86_400_000)] | None, None),
    },
    rules=_handler_rules,
    backends=("handler",),
    runs_users_code=True,
)
for _name, _pipeline in PIPELINE_TASKS.items():
    register(
        _name,
        "loadbay.models.tasks.pipeline:Pipeline",
        keys=_pipeline.keys,
        requires=_pipeline.requires,
        backends=("transformers",),
    )
