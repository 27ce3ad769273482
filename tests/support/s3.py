"""SeaweedFS on loopback, behind a relay that can cut it off in the middle of an answer."""

import json
import math
import select
import socket
import socketserver
import subprocess
import threading
from contextlib import ExitStack, contextmanager, suppress

import s3fs

from loadbay.cli.ports import LOOPBACK
from tests.support.archives import eventually

KEY, SECRET = "test-access-key", "test-secret-key"


class Relay(socketserver.ThreadingTCPServer):
    daemon_threads = True

    def __init__(self, port):
        super().__init__((LOOPBACK, 0), None)
        self.target, self.sent = (LOOPBACK, port), 0
        self.down_after = math.inf
        """Once it has sent this many bytes, it closes every connection."""

    def finish_request(self, client, _):
        with suppress(OSError), socket.create_connection(self.target) as server:
            while (ready := select.select([client, server], [], [])[0][0]) and self.sent < self.down_after:
                if not (data := ready.recv(65536)):
                    return
                (server if ready is client else client).sendall(data)
                self.sent += len(data) * (ready is server)


class S3:
    def __init__(self, port, relay):
        self.relay = relay
        self.files = s3fs.S3FileSystem(key=KEY, secret=SECRET, endpoint_url=f"http://{LOOPBACK}:{port}")
        self.env = {
            "AWS_ACCESS_KEY_ID": KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_ENDPOINT_URL": f"http://{LOOPBACK}:{relay.server_address[1]}",
            "AWS_EC2_METADATA_DISABLED": "true",
        }

    def is_up(self):
        with suppress(Exception):  # It refuses in several ways while it starts.
            self.files.makedirs("models", exist_ok=True)
            self.files.pipe("models/up", b"x" * 4096)
            return True


@contextmanager
def s3_server(folder):
    """It has one bucket, `models`."""
    identity = {
        "name": "test",
        "credentials": [{"accessKey": KEY, "secretKey": SECRET}],
        "actions": ["Admin"],
    }
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    with ExitStack() as held:
        names = [
            f"{part}.port{kind}" for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")
        ]
        ports = {
            name: held.enter_context(socket.create_server((LOOPBACK, 0))).getsockname()[1] for name in names
        }
    flags = {"dir": ".", "ip": LOOPBACK, "ip.bind": LOOPBACK, "s3": "true", "s3.config": "s3.json", **ports}
    flags |= {"s3.port.iceberg": 0, "master.volumeSizeLimitMB": 64, "master.telemetry": "false"}
    flags |= {"filer.localSocket": "filer.sock", "s3.localSocket": "s3.sock"}
    command = ["weed", "server", *(f"-{name}={value}" for name, value in flags.items())]
    with ExitStack() as held:
        log = held.enter_context((folder / "weed.log").open("w"))
        held.callback(held.enter_context(subprocess.Popen(command, cwd=folder, stdout=log, stderr=log)).kill)
        relay = held.enter_context(Relay(ports["s3.port"]))
        threading.Thread(target=relay.serve_forever, daemon=True).start()
        held.callback(relay.shutdown)
        eventually((s3 := S3(ports["s3.port"], relay)).is_up, seconds=120)
        yield s3
