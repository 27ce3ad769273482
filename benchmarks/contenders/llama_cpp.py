"""llama.cpp's server, on the same weights as a Hugging Face folder of the Llama family."""

import json
import os
import re
import sys

from benchmarks.contenders.contender import Contender
from benchmarks.environments import ROOT
from benchmarks.traffic import post
from benchmarks.workloads import CACHE


class LlamaCpp(Contender):
    base = ""

    def prepare(self, home):
        from benchmarks.gguf_files import cached_gguf

        (model,) = self.models
        file = model.gguf or cached_gguf(model.folder, CACHE, "F32")
        threads = self.settings.threads or len(os.sched_getaffinity(0))
        numbers = [self.ports.inference, threads, self.settings.batch, model.max_length]
        return [sys.executable, ROOT / "benchmarks/bare_llama.py", file, *map(str, numbers)]

    def request(self, model, payload):
        body = json.dumps({"prompt": payload, "max_tokens": 1}).encode()
        return post("/v1/completions", "application/json", body)

    def is_loaded(self):
        return self.get("/health").ok

    def remarks(self):
        import xllamacpp

        features = re.findall(r"(\w+) = 1", xllamacpp.get_system_info())
        print(f"  llama.cpp (xllamacpp {xllamacpp.__version__}) uses {' '.join(features)}", file=sys.stderr)
        return {"xllamacpp": xllamacpp.__version__, "cpu_features": features}
