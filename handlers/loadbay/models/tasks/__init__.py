"""The tasks, which turn a request into a module's input, and its output into an answer."""

from loadbay.models.tasks.registry import register, task_class
from loadbay.models.tasks.task import Task

__all__ = ["Task", "register", "task_class"]
