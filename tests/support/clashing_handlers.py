"""Styles of handler, in pairs of archives that would disturb each other in one process.

A style is a module of both archives of a pair. Its top level runs while the handler loads, with `FIRST` true
in one archive, and its `answer` gets the requests that name it. Styles that could mask each other's clash
are in different pairs.
"""

import json
import zipfile
from dataclasses import dataclass, field
from textwrap import dedent

import torch

from tests.support.handlers import mar

SIDES = ("first", "second")


@dataclass(frozen=True)
class Style:
    name: str
    source: str
    files: dict = field(default_factory=dict)
    """In each, SIDE stands for the archive's side. A name that starts with `first:` is in that one alone."""
    statuses: tuple = (200, 200)
    """What TorchServe answers for each side."""
    names_cause: bool = False
    """Where this fails, loadbay's body says why, and TorchServe's does not."""


LIBRARIES = [
    Style(
        "environment",
        """
        os.environ.setdefault("THRESHOLD", "0.5" if FIRST else "0.9")
        def answer(row, context): return os.environ["THRESHOLD"]
        """,
    ),
    Style(
        "scripted_class",
        """
        import model
        net = torch.jit.script(model.Net())
        def answer(row, context): return net(torch.ones(1)).item()
        """,
        {
            "model.py": """
            import torch

            class Scale:
                def __init__(self):
                    self.factor = len("SIDE")

            class Net(torch.nn.Module):
                def forward(self, x):
                    return x * Scale().factor
            """
        },
    ),
    Style(
        "unpacked_code",
        """
        import tempfile
        folder = tempfile.mkdtemp()
        pathlib.Path(folder, "features.py").write_text(f"NAME = {SIDE!r}")
        sys.path.insert(0, folder)
        import features
        def answer(row, context): return features.NAME
        """,
    ),
    Style(
        "late_import",
        """
        def answer(row, context):
            from utils.names import NAME
            return NAME
        """,
        {"utils/names.py": "NAME = 'SIDE'"},
    ),
    Style(
        "pickled_object",
        """
        import pickle
        def answer(row, context): return pickle.loads(b"cvocabulary\\nWords\\n)R.").name
        """,
        {"vocabulary.py": "class Words: name = 'SIDE'"},
    ),
    Style(
        "pickled_by_a_script",
        """
        import __main__, pickle
        __main__.Net = type("Net", (), {"name": SIDE})
        def answer(row, context): return pickle.loads(b"c__main__\\nNet\\n)R.").name
        """,
    ),
    Style(
        "stray_children",
        """
        def answer(row, context):
            if not os.fork():
                os._exit(len(SIDE))
            return os.waitstatus_to_exitcode(os.wait()[1])
        """,
    ),
    Style(
        "seeds",
        """
        import random, numpy
        def answer(row, context):
            for seed in (torch.manual_seed, random.seed, numpy.random.seed):
                seed(len(SIDE) + len(row["body"]))
            time.sleep(0.005)
            return [torch.rand(1).item(), random.random(), numpy.random.rand()]
        """,
    ),
    Style(
        "log_file",
        """
        import logging
        log = logging.getLogger(__name__)
        log.addHandler(logging.FileHandler(HERE / "own.log"))
        def answer(row, context):
            log.info("%s was sent %s", SIDE, bytes(row["body"]))
            return (HERE / "own.log").read_text()
        """,
    ),
    Style(
        "truncated_images",
        """
        import io
        from PIL import Image, ImageFile
        if FIRST:
            ImageFile.LOAD_TRUNCATED_IMAGES = True
        def answer(row, context):
            Image.linear_gradient("L").save(jpeg := io.BytesIO(), "JPEG")
            return sum(Image.open(io.BytesIO(jpeg.getvalue()[:-300])).tobytes())
        """,
        statuses=(200, 503),
        names_cause=True,
    ),
    Style(
        "pixel_limit",
        """
        from PIL import Image
        def answer(row, context):
            if FIRST and not context.system_properties["limit_max_image_pixels"]:
                Image.MAX_IMAGE_PIXELS = None
            return [Image.MAX_IMAGE_PIXELS]
        """,
    ),
    Style(
        "sqlite",
        """
        import sqlite3
        database = sqlite3.connect(":memory:")
        def answer(row, context): return database.execute("select upper(?)", [SIDE]).fetchone()[0]
        """,
    ),
    Style(
        "event_loop",
        """
        import asyncio
        loop = asyncio.get_event_loop()
        def answer(row, context):
            return [loop.run_until_complete(asyncio.sleep(0, SIDE)), loop is asyncio.get_event_loop()]
        """,
    ),
    Style(
        "local_hub",
        """
        made = torch.hub.load(str(HERE / "hub"), "make", source="local")
        def answer(row, context): return made
        """,
        {
            "hub/hubconf.py": "from layers import NAME\ndef make(): return NAME",
            "hub/layers.py": "NAME = 'SIDE'",
        },
    ),
    Style(
        "custom_operator",
        """
        library = torch.library.Library("shop", "DEF")
        library.define("scale(Tensor x) -> Tensor")
        library.impl("scale", lambda x: x * len(SIDE), "CPU")
        def answer(row, context): return torch.ops.shop.scale(torch.ones(1)).item()
        """,
    ),
    Style(
        "timer",
        """
        def answer(row, context):
            context.metrics.add_time("Scoring", 7)
            context.metrics.add_counter("Scored", 1)
            return context.model_name
        """,
    ),
    Style(
        "signal_handler",
        """
        import signal
        def ring(*_): raise TimeoutError(SIDE)
        signal.signal(signal.SIGALRM, ring)
        def answer(row, context):
            try:
                signal.setitimer(signal.ITIMER_REAL, 0.01)
                time.sleep(30)
            except TimeoutError as error:
                return str(error)
        """,
    ),
    Style(
        "process_pool",
        """
        import multiprocessing, tasks
        def answer(row, context):
            with multiprocessing.get_context("fork" if FIRST else "spawn").Pool(1) as pool:
                return pool.map(tasks.label, [1, 2])
        """,
        {"tasks.py": "def label(number): return f'SIDE {number}'"},
    ),
    Style(
        "data_loader",
        """
        def answer(row, context):
            loader = torch.utils.data.DataLoader(range(len(SIDE)), batch_size=4, num_workers=1)
            return [batch.tolist() for batch in loader]
        """,
    ),
    Style(
        "subprocess",
        """
        import subprocess
        def answer(row, context):
            return subprocess.check_output([sys.executable, "-m", "tool"], cwd="/")
        """,
        {"tool.py": "import os\nprint('SIDE', os.environ['THRESHOLD'])"},
    ),
    Style(
        "background_thread",
        """
        import queue, threading
        asked, answered = queue.Queue(), queue.Queue()
        def work():
            while asked.get():
                import settings
                answered.put([settings.NAME, open("settings.py").read()])
        threading.Thread(target=work, daemon=True).start()
        def answer(row, context):
            asked.put(True)
            return answered.get(timeout=30)
        """,
        {"settings.py": "NAME = 'SIDE'"},
    ),
    Style(
        "thread_state",
        """
        import contextvars, threading
        local, variable = threading.local(), contextvars.ContextVar("side")
        local.side = SIDE
        variable.set(SIDE)
        def answer(row, context): return [local.side, variable.get()]
        """,
    ),
    Style(
        "inference_mode",
        """
        if FIRST:
            mode = torch.inference_mode()
            mode.__enter__()
        def answer(row, context): return [torch.ones(1).is_inference()]
        """,
    ),
]

GLOBALS = [
    Style(
        "untouched_process",
        """
        import gc, logging, multiprocessing, signal, threading
        def answer(row, context):
            numbers = [signal.SIGINT, signal.SIGTERM, signal.SIGCHLD, signal.SIGPIPE, signal.SIGHUP]
            return {
                "side": SIDE,
                "main_thread": threading.current_thread() is threading.main_thread(),
                "signals": [getattr(signal.getsignal(number), "name", "a function") for number in numbers],
                "blocked": sorted(signal.pthread_sigmask(signal.SIG_BLOCK, [])),
                "collects": gc.isenabled(),
                "daemon": multiprocessing.current_process().daemon,
                "start_method": multiprocessing.get_start_method(),
                "log_level": logging.getLogger().level,
                "server": [context.system_properties[key] for key in ("server_name", "gpu_id", "batch_size")],
            }
        """,
    ),
    Style(
        "logging_config",
        """
        import logging.config
        bystander = logging.getLogger("bystander")
        if FIRST:
            logging.config.dictConfig({"version": 1, "root": {"level": "ERROR", "handlers": []}})
        def answer(row, context): return [bystander.disabled, bystander.getEffectiveLevel()]
        """,
    ),
    Style(
        "working_folder",
        """
        if FIRST:
            os.chdir("assets")
        def answer(row, context): return open("name.txt").read()
        """,
        {"name.txt": "SIDE", "assets/name.txt": "the assets of SIDE"},
    ),
    Style(
        "default_dtype",
        """
        if FIRST:
            torch.set_default_dtype(torch.float64)
        def answer(row, context): return torch.tensor(0.1).item()
        """,
    ),
    Style(
        "gradients_off",
        """
        if FIRST:
            torch.set_grad_enabled(False)
        def answer(row, context): return [(torch.ones(1, requires_grad=True) * 2).requires_grad]
        """,
    ),
    Style(
        "autocast",
        """
        if FIRST:
            torch.autocast("cpu").__enter__()
        def answer(row, context):
            third = torch.full((1, 1), 1 / 3, dtype=torch.float32)
            return (third @ third).item()
        """,
    ),
    Style(
        "thread_counts",
        """
        torch.set_num_threads(1 if FIRST else 3)
        torch.set_num_interop_threads(1 if FIRST else 3)
        def answer(row, context): return [torch.get_num_threads(), torch.get_num_interop_threads()]
        """,
    ),
    Style(
        "torch_settings",
        """
        if FIRST:
            torch.set_printoptions(precision=1)
            torch.backends.mkldnn.enabled = False
        def answer(row, context): return [str(torch.tensor(0.123).float()), torch.backends.mkldnn.enabled]
        """,
    ),
    Style(
        "patched_json",
        """
        import json
        if FIRST:
            json.JSONEncoder.default = lambda self, value: sorted(value)
        def answer(row, context): return {"labels": {"b", "a"}}
        """,
        statuses=(200, 503),
    ),
    Style(
        "warning_filter",
        """
        import warnings
        if FIRST:
            warnings.filterwarnings("error", "drift")
        def answer(row, context):
            warnings.warn("drift")
            return "let through"
        """,
        statuses=(503, 200),
        names_cause=True,
    ),
    Style(
        "numpy_errors",
        """
        import numpy
        if FIRST:
            numpy.seterr(divide="raise")
        def answer(row, context): return str(numpy.ones(1) / 0)
        """,
        statuses=(503, 200),
        names_cause=True,
    ),
    Style(
        "locale_and_time_zone",
        """
        import locale
        locale.setlocale(locale.LC_CTYPE, "C" if FIRST else "C.UTF-8")
        os.environ["TZ"] = "AAA-3" if FIRST else "BBB+5"
        time.tzset()
        def answer(row, context): return [locale.setlocale(locale.LC_CTYPE), time.localtime(0).tm_hour]
        """,
    ),
    Style(
        "decimal_context",
        """
        import decimal
        if FIRST:
            decimal.getcontext().prec = 3
        def answer(row, context): return str(decimal.Decimal(1) / 3)
        """,
    ),
    Style(
        "recursion_limit",
        """
        if FIRST:
            sys.setrecursionlimit(3000)
        def depth(left): return left and 1 + depth(left - 1)
        def answer(row, context): return depth(2000)
        """,
        statuses=(200, 503),
        names_cause=True,
    ),
    Style(
        "process_limits",
        """
        import resource, socket
        if FIRST:
            os.umask(0o077)
            socket.setdefaulttimeout(0.001)
            resource.setrlimit(resource.RLIMIT_NOFILE, (200, 200))
        def answer(row, context):
            (HERE / "made").touch()
            few_files = resource.getrlimit(resource.RLIMIT_NOFILE)[0] == 200
            return [(HERE / "made").stat().st_mode, socket.getdefaulttimeout(), few_files]
        """,
    ),
    Style(
        "installed_names",
        """
        import pydantic, statistics
        def answer(row, context): return [hasattr(module, "OWN") for module in (pydantic, statistics)]
        """,
        {"first:pydantic.py": "OWN = 1", "first:statistics.py": "OWN = 1"},
    ),
    Style(
        "replaced_stdout",
        """
        import io
        if FIRST:
            sys.stdout = io.StringIO()
        def answer(row, context):
            print(SIDE)
            return [sys.stdout.getvalue() if isinstance(sys.stdout, io.StringIO) else None]
        """,
    ),
]

REPLIES = [
    Style(
        "refusal",
        """
        from ts.utils.util import PredictionException
        def answer(row, context):
            raise PredictionException(f"<{SIDE}> isn't \\"open\\" & café = shut", 422 if FIRST else 599)
        """,
        statuses=(422, 599),
    ),
    Style(
        "out_of_memory",
        """
        def answer(row, context): raise MemoryError() if FIRST else RuntimeError("CUDA error: out of memory")
        """,
        statuses=(507, 507),
        names_cause=True,
    ),
    Style(
        "miscount",
        """
        def answers(rows, context): return ["one", "too", "many"] if FIRST else "not a list"
        """,
        statuses=(503, 503),
    ),
    Style(
        "own_response",
        """
        def answer(row, context):
            context.set_response_status(201 if FIRST else 404, "As Set", 0)
            context.set_response_header(0, "X-Own", SIDE)
            context.set_response_content_type(0, "text/csv")
            return "a,b"
        """,
        statuses=(201, 404),
    ),
    Style(
        "request_headers",
        """
        def answer(row, context):
            names = sorted(context.get_all_request_header(0))
            return [SIDE, names, context.get_request_header(0, "body"), len(context.get_request_id())]
        """,
    ),
    Style(
        "tensor",
        """
        def answer(row, context): return torch.arange(3) if FIRST else None
        """,
    ),
    Style(
        "binary",
        """
        def answer(row, context): return bytes(range(256)) if FIRST else {"é": float("nan"), "none": None}
        """,
    ),
    Style(
        "stream",
        """
        from ts.handler_utils.utils import send_intermediate_predict_response
        def answer(row, context):
            for letter in SIDE:
                send_intermediate_predict_response([letter], context.request_ids, "Part", 200, context)
            return "."
        """,
    ),
]

# Each of these has a test of its own.
SCRIPTED = [
    Style(
        "unseeded",
        """
        import random, numpy
        drawn = [torch.rand(1, dtype=torch.float64).item(), random.random(), numpy.random.rand()]
        def answer(row, context): return drawn
        """,
    ),
    Style(
        "ledger",
        """
        ledger = []
        def answers(rows, context):
            entries = sorted(row["body"].decode() for row in rows)
            ledger.extend(entries)
            if "refused" in entries:
                raise ValueError("no such account")
            return [ledger for _ in rows]
        """,
    ),
    Style(
        "gate",
        """
        def answer(row, context):
            gate = pathlib.Path(row["body"].decode())
            gate.touch()
            while gate.exists():
                time.sleep(0.01)
            return "open"
        """,
    ),
    Style(
        "death",
        """
        import ctypes, itertools
        calls = itertools.count(1)
        def answer(row, context):
            if row["body"] == b"die":
                sys.exit(3) if FIRST else ctypes.string_at(0)
            return next(calls)
        """,
    ),
]

_TOP = """
import os, pathlib, sys, time, torch
SIDE, HERE = {side!r}, pathlib.Path(__file__).parent
FIRST = SIDE == "first"
"""
_DISPATCH = """
import importlib

def load():
    for name in {names}:
        importlib.import_module("style_" + name)

def dispatch(rows, context):
    style = importlib.import_module("style_" + context.get_request_header(0, "X-Style"))
    if hasattr(style, "answers"):
        return style.answers(rows, context)
    return [style.answer(row, context) for row in rows]
"""
_CLASS = """
class Handler:
    def initialize(self, context): load()
    def handle(self, rows, context): return dispatch(rows, context)
"""
_FUNCTION = "def {}(rows, context): return dispatch(rows, context) if rows else load()"

# Each pair's handler, the entry point in its file, its config and its styles.
_PAIRS = {
    "libraries": ("handler.py", _CLASS, "batchSize: 1", LIBRARIES),
    "globals": ("handler.py", _FUNCTION.format("handle"), "batchSize: 1", GLOBALS),
    "replies": (
        "source/serve.py:reply",
        _FUNCTION.format("reply"),
        "batchSize: 2\nmaxBatchDelay: 20",
        REPLIES + SCRIPTED,
    ),
}
COMPARED = {"libraries": LIBRARIES, "globals": GLOBALS, "replies": REPLIES}

_EAGER_HANDLER = """
    import torch
    from ts.torch_handler.base_handler import BaseHandler

    class Handler(BaseHandler):
        def preprocess(self, rows):
            return torch.tensor([row["body"] for row in rows])
"""
_EAGER_MODEL = """
    import torch

    class Net(torch.nn.Linear):
        def __init__(self):
            super().__init__(2, 2, bias=False)

        def forward(self, x):
            return super().forward(x) + len("SIDE")
"""


def write_archives(store):
    """Gives their paths. Each is named for its pair and side, such as `globals-first.mar`."""
    store.mkdir(parents=True, exist_ok=True)
    packed = [_packed(store, pair, side) for pair in _PAIRS for side in SIDES]
    return packed + [_eager(store, side) for side in SIDES]


def _packed(store, pair, side):
    """Written by hand, since the archiver would flatten its folders."""
    handler, entry_point, config, styles = _PAIRS[pair]
    model = {"modelName": f"{pair}-{side}", "modelVersion": "1.0", "handler": handler, "configFile": "c.yaml"}
    files = {
        "MAR-INF/MANIFEST.json": json.dumps({"runtime": "python", "model": model}),
        "c.yaml": config,
        handler.partition(":")[0]: _DISPATCH.format(names=[style.name for style in styles]) + entry_point,
    }
    for style in styles:
        files[f"style_{style.name}.py"] = _TOP.format(side=side) + dedent(style.source)
        for name, text in style.files.items():
            if side == "first" or not name.startswith("first:"):
                files[name.removeprefix("first:")] = dedent(text).replace("SIDE", side)
    path = store / f"{pair}-{side}.mar"
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, text in files.items():
            archive.writestr(name, text)
    return path


def _eager(store, side):
    files = {
        "handler.py": _EAGER_HANDLER,
        "model.py": _EAGER_MODEL.replace("SIDE", side),
        "net.pth": lambda path: torch.save({"weight": torch.eye(2) * 10}, path),
    }
    return mar(store, f"eager-{side}", files=files, serialized_file="net.pth", model_file="model.py")
