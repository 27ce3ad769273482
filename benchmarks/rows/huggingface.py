"""Whether workers share a Hugging Face model's weights."""

import tempfile
from pathlib import Path

import psutil
import yaml

from benchmarks.plan import Plan
from benchmarks.results import Result
from benchmarks.workloads import TEXTS
from tests.support import hf_models
from tests.support.torchserve import serve

MIB = 1 << 20
MODEL = "dslim/bert-base-NER"


def huggingface(plan: Plan) -> Result:
    """A second worker, on a Hugging Face model"""
    whole, shares = [], []
    with tempfile.TemporaryDirectory() as scratch:
        # A BERT with next to no weights shows what Python, torch and transformers cost in any worker.
        empty = str(hf_models.bert(Path(scratch, "empty"), "ForTokenClassification"))
        for _ in range(plan.rounds):
            (added, weights), (runtime, _) = _second_worker(MODEL), _second_worker(empty)
            whole.append(added / MIB)
            shares.append(100 * (added - runtime) / weights)
    result = Result()
    result.judge("memory for the model (% of its weights)", shares, at_most=10)
    result.judge("memory in all, with Python, torch and transformers (MiB PSS)", whole)
    return result


def _second_worker(path: str) -> tuple[int, int]:
    """The bytes that it adds, and those of the model's weights."""
    (one, weights), (two, _) = _workers_pss(path, 1), _workers_pss(path, 2)
    return two - one, weights


def _workers_pss(path: str, count: int) -> tuple[int, int]:
    with tempfile.TemporaryDirectory() as scratch:
        (folder := Path(scratch, "source")).mkdir()
        models = {"names": {"path": path, "task": "token-classification"}}
        config = {"minWorkers": count, "maxWorkers": count, "models": models}
        (folder / "model-config.yaml").write_text(yaml.safe_dump(config))
        with serve(folder, scratch) as server:
            server.wait(lambda report: len(report["workers"]) == count)
            report = server.wait_until_loaded()
            for text in TEXTS * 2 * count:  # TorchServe deals them out in turn.
                server.post("names", json=text).raise_for_status()
            workers = [psutil.Process(worker["pid"]) for worker in report["workers"]]
            return sum(one.memory_full_info().pss for one in workers), report["models"]["names"]["bytes"]
