"""Real HAProxy before three plain HTTP servers, which hold the requests for one model."""

import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.deploy.proxy import DNSMASQ, HAPROXY, proxy
from tests.support.archives import eventually

pytestmark = pytest.mark.skipif(not (HAPROXY and DNSMASQ), reason=".ci/run installs HAProxy and dnsmasq.")

ADDRESSES = ["127.0.0.2", "127.0.0.3", "127.0.0.4"]


def test_a_busy_model_spills_over_and_quiet_ones_stay(tmp_path):
    held, release = [], threading.Event()

    class Replica(BaseHTTPRequestHandler):
        def do_GET(self):
            address = self.server.server_address[0]
            if self.headers["url_path"] == "busy":
                held.append(address)
                release.wait(60)
            self.send_response(200)
            self.send_header("X-Address", address)
            self.end_headers()
            self.wfile.write(b'{"ready": true}')

        def log_message(self, *_):
            pass

    with ExitStack() as stack:
        port = 0
        for address in ADDRESSES:
            server = stack.enter_context(ThreadingHTTPServer((address, port), Replica))
            threading.Thread(target=server.serve_forever, args=[0.05]).start()
            stack.callback(server.shutdown)
            port = server.server_address[1]
        front = stack.enter_context(proxy(tmp_path, port))
        pool = stack.enter_context(ThreadPoolExecutor(32))
        stack.callback(release.set)
        front.list_in_dns(ADDRESSES)
        servers = [f"{backend}/replica{number}" for backend in ("replicas", "spill") for number in (1, 2, 3)]
        eventually(lambda: all(f"{one} ('replicas.test') is UP" in front.log() for one in servers), 30)

        def owners():
            return [front.get(f"/predictions/m{number}").headers["X-Address"] for number in range(30)]

        def hold(count):
            total = len(held) + count
            replies = [pool.submit(front.get, "/predictions/busy") for _ in range(count)]
            eventually(lambda: len(held) == total, 30)
            return replies

        before, replies = owners(), hold(8)
        [home] = set(held)
        replies += hold(24)
        spilled = Counter(held[8:])
        assert set(spilled) == set(ADDRESSES) and max(spilled.values()) <= 1.25 * 24 / 3 + 1, spilled
        assert owners() == before and home in before
        release.set()
        assert all(reply.result().ok for reply in replies)
        assert {front.get("/predictions/busy").headers["X-Address"] for _ in range(10)} == {home}
