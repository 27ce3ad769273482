"""The shipped haproxy.cfg under real HAProxy, with dnsmasq in place of Docker's or the cluster's DNS."""

import os
import shutil
import signal
import socket
import subprocess
from contextlib import ExitStack, contextmanager, suppress

import requests

from loadbay.cli.ports import LOOPBACK, Ports
from tests.deploy.dockerfile import ROOT
from tests.support.archives import eventually

CONFIG = ROOT / "deploy/proxy/haproxy.cfg"
HAPROXY, DNSMASQ = (
    shutil.which(name, path=f"{os.environ['PATH']}:/usr/sbin") for name in ("haproxy", "dnsmasq")
)
KEY = "a-key,with(marks)$and#more="


class Proxy:
    def __init__(self, folder, port, dns):
        self.url, self.dns = f"http://{LOOPBACK}:{port}", dns
        self._hosts, self._log = folder / "hosts", folder / "haproxy.log"

    def list_in_dns(self, addresses):
        self._hosts.write_text("".join(f"{address} replicas.test\n" for address in addresses))
        self.dns.send_signal(signal.SIGHUP)

    def log(self):
        return self._log.read_text()

    def request(self, method, path, headers=None, **options):
        headers = {"Authorization": f"Bearer {KEY}", **(headers or {})}
        return requests.request(method, self.url + path, headers=headers, timeout=60, **options)

    def get(self, path, **options):
        return self.request("GET", path, **options)

    def post(self, path, **options):
        return self.request("POST", path, **options)


@contextmanager
def proxy(folder, replica_port, key=KEY, **variables):
    """HAProxy, with no replica in DNS yet."""
    port, dns_port, *_ = Ports().available()
    (folder / "hosts").touch()
    dnsmasq = [DNSMASQ, "--no-daemon", "--conf-file=/dev/null", "--no-resolv", "--no-hosts", "--local=/test/"]
    dnsmasq += [f"--addn-hosts={folder / 'hosts'}", f"--port={dns_port}"]
    dnsmasq += [f"--listen-address={LOOPBACK}", "--bind-interfaces"]
    env = {
        "LOADBAY_KEY": key,
        "LOADBAY_LISTEN": f"{LOOPBACK}:{port}",
        "LOADBAY_DNS": f"{LOOPBACK}:{dns_port}",
        "LOADBAY_REPLICAS": f"replicas.test:{replica_port}",
        **variables,
    }
    with (
        _running(dnsmasq, {}, dns_port, folder / "dnsmasq.log") as dns,
        _running([HAPROXY, "-db", "-f", CONFIG], env, port, folder / "haproxy.log"),
    ):
        yield Proxy(folder, port, dns)


@contextmanager
def _running(command, env, port, log):
    def listens():
        assert process.poll() is None, log.read_text()
        with suppress(ConnectionRefusedError), socket.create_connection((LOOPBACK, port)):
            return True

    with log.open("wb") as output, ExitStack() as stack:
        process = stack.enter_context(subprocess.Popen(command, env=env, stdout=output, stderr=output))
        stack.callback(process.kill)
        eventually(listens)
        yield process
