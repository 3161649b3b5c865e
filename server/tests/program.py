"""The program under test, on loopback ports of its own, with none of the tests' environment."""

import json
import os
import re
import subprocess
import sys
import textwrap
import time
from http.client import HTTPConnection
from pathlib import Path

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc
from prometheus_client.parser import text_string_to_metric_families
from protocol import OK, ROOT, SERVICE, Request, Response, request

sys.path.append(str(ROOT / "python/tests"))
from servers import PATIENCE, Redis, free_port, until

__all__ = ["PATIENCE", "Redis", "free_port", "until"]

PROGRAMS = Path(os.environ.get("TIDEGATE_TEST_PROGRAMS", ROOT / "target/debug"))
SPARING = {"STOP_CACHE_KEY_INCREMENT_WHEN_OVERLIMIT": "true"}
LISTENING = re.compile(r"listening for gRPC on (\S+) and HTTP on (\S+);(?: Prometheus on (\S+);)?")


def rules(*descriptors, domain="edge"):
    """A file's text. Each descriptor is YAML, or what `rule` returns."""
    texts = [it if isinstance(it, str) else json.dumps(it) for it in descriptors]
    items = "".join(f"  - {textwrap.indent(text, '    ').lstrip()}\n" for text in texts)
    return f"domain: {domain}\ndescriptors:\n{items}"


def rule(key, requests=None, limit=None, **options):
    """`requests` are for a year, so that no window ends during a test."""
    yearly = {} if requests is None else {"unit": "year", "requests_per_unit": requests}
    rate_limit = {**yearly, **(limit or {})}
    return {"key": key, **options, **({"rate_limit": rate_limit} if rate_limit else {})}


def run(program, *arguments, env=None):
    command = [PROGRAMS / program, *map(str, arguments)]
    return subprocess.run(command, env=env or {}, capture_output=True, text=True, timeout=PATIENCE)


def replace(path, text):
    """Writes a file whole, as a deploy does."""
    draft = path.with_name(".draft")
    draft.write_text(text)
    draft.replace(path)


def reachable(address):
    """A server on every interface is reached at an address that one on 127.0.0.1 would not be."""
    return address and re.sub(r"^(\[::\]|0\.0\.0\.0):", "127.0.0.2:", address)


class Server:
    def __init__(self, folder, command, env):
        self._log = folder / f"server-{time.monotonic_ns()}.log"
        self._channels = []
        with self._log.open("w") as log:
            self.process = subprocess.Popen(
                list(map(str, command)), env=env, cwd=folder, stderr=log
            )

    def wait_until_listening(self):
        def listening():
            assert self.process.poll() is None, self.log()
            return LISTENING.search(self.log())

        addresses = until(listening, "the server to listen").groups()
        self.grpc_address, self.http_address, self.prometheus_address = map(reachable, addresses)
        self.channel = self.connect()

    def connect(self, credentials=None):
        options = [("grpc.enable_http_proxy", 0), ("grpc.use_local_subchannel_pool", 1)]
        if credentials:
            channel = grpc.secure_channel(self.grpc_address, credentials, options)
        else:
            channel = grpc.insecure_channel(self.grpc_address, options)
        self._channels.append(channel)
        return channel

    def method(self, channel=None):
        path, channel = f"/{SERVICE}/ShouldRateLimit", channel or self.channel
        return channel.unary_unary(path, Request.SerializeToString, Response.FromString)

    def ask(self, *descriptors, channel=None, **options):
        return self.method(channel)(request(*descriptors, **options), timeout=PATIENCE)

    def admits(self, *descriptors, times=1, **options):
        """How many of so many requests are admitted."""
        return sum(self.ask(*descriptors, **options).overall_code == OK for _ in range(times))

    def http(self, path, body=None, headers=None, address=None):
        connection = HTTPConnection(address or self.http_address, timeout=PATIENCE)
        try:
            connection.request("GET" if body is None else "POST", path, body, headers or {})
            response = connection.getresponse()
            return response.status, response.read().decode()
        finally:
            connection.close()

    def is_healthy(self):
        """By HTTP and by gRPC alike."""
        check = health_pb2_grpc.HealthStub(self.channel).Check
        answer = check(health_pb2.HealthCheckRequest(), timeout=PATIENCE)
        return answer.status == answer.SERVING and self.http("/healthcheck")[0] == 200

    def samples(self, name):
        """A metric's labels and values, as Prometheus's own parser reads them."""
        families = text_string_to_metric_families(
            self.http("/metrics", address=self.prometheus_address)[1]
        )
        return [(it.labels, it.value) for f in families for it in f.samples if it.name == name]

    def metric(self, name, **labels):
        return sum(value for its, value in self.samples(name) if labels.items() <= its.items())

    def log(self):
        return self._log.read_text()

    def after(self, change, message="reloaded"):
        """Makes a change, and waits until the log has the message once more."""
        before = self.log().count(message)
        change()
        until(lambda: self.log().count(message) > before, message)

    def reload(self, text, message="reloaded"):
        self.after(lambda: replace(self.config, text), message)

    def stop(self):
        for channel in self._channels:
            channel.close()
        self.process.kill()
        self.process.wait()
