"""Requests in, answers out. A task module imports torch, so it is imported on first use."""

from pkgutil import resolve_name

from loadbay.answer import Answer, encode
from loadbay.config.pipeline_tasks import PIPELINE_TASKS
from loadbay.models.tasks.task import Task

__all__ = ["Answer", "Task", "encode", "task_class"]

_TASKS = {
    "tensor": "loadbay.models.tasks.tensor:TensorTask",
    "image-classification": "loadbay.models.tasks.image:ImageClassification",
    "text-classification": "loadbay.models.tasks.text:TextClassification",
    "text-embedding": "loadbay.models.tasks.text:TextEmbedding",
    "text-ranking": "loadbay.models.tasks.ranking:TextRanking",
    "handler": "loadbay.models.tasks.handler:HandlerTask",
    "text-generation": "loadbay.models.tasks.text_generation:TextGeneration",
    **dict.fromkeys(PIPELINE_TASKS, "loadbay.models.tasks.pipeline:Pipeline"),
}


def task_class(name: str) -> type[Task]:
    """The class behind a config's `task`."""
    found: type[Task] = resolve_name(_TASKS[name])
    return found
