"""Either frontend behind one interface. The `frontend` fixture gives each in turn."""

import os
import tempfile
from contextlib import contextmanager
from pathlib import Path

from loadbay.cli.archiver import pack
from tests.support import torchserve
from tests.support.own_server import serve_own

# The own server does what these ask for without being told.
_ALWAYS_ON = {"metrics_mode", "model_metrics_auto_detect", "enable_model_api"}


class TorchServe:
    name, is_torchserve = "torchserve", True
    serve, serve_archive = staticmethod(torchserve.serve), staticmethod(torchserve.serve_archive)


class Own:
    name, is_torchserve = "loadbay", False

    def serve(self, folder, tmp_path, name="zoo", **options):
        store = Path(tempfile.mkdtemp(prefix=".store-", dir=tmp_path))
        return self.serve_archive(pack(Path(folder), store, name, "zip-store"), tmp_path, **options)

    @contextmanager
    def serve_archive(self, archive, tmp_path, *, properties=None, env=None, wait=True):
        properties, env, flags = dict(properties or {}), dict(env or {}), []
        if size := properties.pop("max_response_size", None):
            flags += ["--max-size", str(size >> 20)]
        assert properties.keys() <= _ALWAYS_ON, properties
        if "PYTHONPATH" in env and "PYTHONPATH" in os.environ:
            env["PYTHONPATH"] += os.pathsep + os.environ["PYTHONPATH"]
        with serve_own(archive, tmp_path, *flags, env=env, wait=False) as server:
            if wait:
                server.wait()
            yield server


FRONTENDS = {frontend.name: frontend for frontend in (Own(), TorchServe())}
