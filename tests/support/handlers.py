"""Handlers in each style that TorchServe loads, and archives of them made by the stock archiver."""

from model_archiver import ModelArchiver, ModelArchiverConfig

from tests.support.archives import Archive

SUBCLASS = """
    import torch
    from ts.torch_handler.base_handler import BaseHandler

    class Rows(BaseHandler):
        def preprocess(self, rows):
            return torch.tensor([row["body"] for row in rows], dtype=torch.float32)
"""
PLAIN_CLASS = """
    class Counter:
        def initialize(self, context):
            self.calls = 0

        def handle(self, rows, context):
            self.calls += 1
            return [{"calls": self.calls, "rows": len(rows)} for _ in rows]
"""
NET = """
    import torch

    class Net(torch.nn.Linear):
        def __init__(self):
            super().__init__(2, 2, bias=False)
"""
REPORTER = """
    import json, os
    from ts.handler_utils.utils import send_intermediate_predict_response
    from ts.utils.util import PredictionException

    def one(index, row, context):
        asked = context.get_request_header(index, "X-Ask")
        if asked == "refuse":
            raise PredictionException("Not today.", 418)
        if asked == "raise":
            raise KeyError("lost")
        if asked == "status":
            context.set_response_status(404, "Nothing Here", index)
            context.set_response_header(index, "X-Own", "yes")
            context.set_response_content_type(index, "text/csv")
            return "a,b"
        if asked == "stream":
            for word in ["one ", "two "]:
                send_intermediate_predict_response([word], context.request_ids, "Part", 200, context)
            return "three"
        context.metrics.add_counter("Asked", 1)
        return {
            "name": context.model_name,
            "manifest": context.manifest["model"],
            "batch_size": context.system_properties["batch_size"],
            "config": context.model_yaml_config,
            "in_model_dir": os.path.samefile(".", context.system_properties["model_dir"]),
            "extra": open("extra.txt").read(),
            "explain": context.get_request_header(index, "explain"),
            "row": {name: [type(value).__name__, repr(value)] for name, value in row.items()},
        }

    def handle(rows, context):
        return rows and [one(index, row, context) for index, row in enumerate(rows)]
"""


def function(body, name="handle"):
    """A module whose function answers each `row` with this expression."""
    return f"def {name}(rows, context):\n    return rows and [{body} for row in rows]\n"


def mar(store, name, handler="handler.py", files=None, archive_format="default", version="1.0", **flags):
    """`files` maps names to text, bytes or a function that writes there. Flags name some of them."""
    source = Archive(store.parent / f".source-{name}")
    for file, content in (files or {}).items():
        content(source.folder / file) if callable(content) else source.write(file, content)
    is_own = handler.partition(":")[0].removesuffix(".py") + ".py" in (files or {})
    named = {handler.partition(":")[0].removesuffix(".py") + ".py", *flags.values()}
    extra = [str(source.folder / file) for file in files or {} if file not in named]
    store.mkdir(parents=True, exist_ok=True)
    config = ModelArchiverConfig(
        model_name=name,
        version=version,
        handler=str(source.folder / handler) if is_own else handler,
        export_path=str(store),
        archive_format=archive_format,
        extra_files=",".join(extra) or None,
        force=True,
        **{flag: str(source.folder / file) for flag, file in flags.items()},
    )
    ModelArchiver.generate_model_archive(config)
    return store / (name + {"default": ".mar", "tgz": ".tar.gz", "no-archive": ""}[archive_format])


def reporter(store, name="reporter"):
    files = {
        "handler.py": REPORTER,
        "extra.txt": "beside",
        "own.yaml": "batchSize: 4\nmaxBatchDelay: 1\nhandler: {threshold: 3}",
    }
    return mar(store, name, files=files, config_file="own.yaml")
