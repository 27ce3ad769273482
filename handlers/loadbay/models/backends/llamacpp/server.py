"""What runs in a GGUF model's own process."""

import os
import re
from typing import Any

_WARNINGS_AND_ERRORS = 2

_server: Any = None


def start(path: str, socket_path: str, key: str, slots: int, cache_tokens: int, threads: int) -> list[str]:
    """Starts llama.cpp's server on its own threads. Returns the CPU features that it was built for."""
    global _server
    import xllamacpp

    folder, name = os.path.split(socket_path)
    os.chdir(folder)  # A socket's whole path may have only 107 bytes.
    params = xllamacpp.CommonParams()
    params.model.path = path
    params.hostnames, params.api_keys, params.ui = [name], [key], False
    params.n_parallel, params.n_ctx, params.kv_unified = slots, cache_tokens, False
    params.n_threads_http = slots + 4
    params.cpuparams.n_threads = params.cpuparams_batch.n_threads = threads
    params.n_gpu_layers, params.fit_params, params.warmup = 0, False, False
    params.ctx_shift = False
    # These would move a prompt from one slot to another, and so from one scope to another.
    params.cache_ram_mib, params.cache_idle_slots = 0, False
    # A mapped file that is overwritten would change the model under its requests.
    params.load_mode = xllamacpp.llama_load_mode.LLAMA_LOAD_MODE_NONE
    params.chat_template = (
        "chatml"  # It renders no chats, so a template that it cannot parse must not matter.
    )
    params.verbosity = _WARNINGS_AND_ERRORS
    _server = xllamacpp.Server(params)
    return re.findall(r"(\w+) = 1", xllamacpp.get_system_info())
