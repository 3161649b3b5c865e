"""Real servers on loopback, and waiting for conditions."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import textwrap
import time
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import redis

PATIENCE = 60
"""Seconds that anything may take on a loaded machine."""


def until(condition, what="a condition"):
    """Returns the condition's first true value."""
    deadline = time.monotonic() + PATIENCE
    while not (value := condition()):
        assert time.monotonic() < deadline, f"timed out waiting for {what}"
        time.sleep(0.005)
    return value


def flood_several_workers(get, requests):
    """The statuses from rounds of `get(number)`, whose body is the worker's pid.

    One worker can take a whole round, so the rounds go on until a second has answered.
    """
    answers = []

    def several_have_answered():
        with ThreadPoolExecutor(16) as clients:
            answers.extend(clients.map(get, range(requests)))
        return len({pid for _, _, pid in answers}) > 1

    until(several_have_answered, "a second worker to answer")
    return [status for status, _, _ in answers]


def free_port():
    """A TCP port that the kernel picks for nobody else for a minute, as it is left in TIME_WAIT.

    A server that asks for it with SO_REUSEADDR gets it.
    """
    with socket.create_server(("127.0.0.1", 0)) as listener:
        with socket.create_connection(listener.getsockname()) as client:
            # The side that closes first is the one that waits.
            listener.accept()[0].close()
            client.recv(1)
        return listener.getsockname()[1]


def run_python(source, *arguments, **options):
    """Runs a script in a new interpreter, which must succeed, and returns its output."""
    command = [sys.executable, "-c", textwrap.dedent(source), *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=150, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


class Redis:
    """A redis-server with `url` and a `client`. Extra arguments go to the server."""

    def __init__(self, folder, *arguments, password=None):
        self.port = free_port()
        self.url = f"redis://{f':{password}@' if password else ''}127.0.0.1:{self.port}"
        self.client = redis.Redis("127.0.0.1", self.port, password=password, retry=None)
        self._command = [
            os.environ.get("TIDEGATE_TEST_REDIS", "redis-server"),
            *("--bind", "127.0.0.1", "--port", str(self.port), "--save", "", "--dir", str(folder)),
            *(("--requirepass", password) if password else ()),
            *map(str, arguments),
        ]
        self.start()

    def start(self):
        self._process = subprocess.Popen(self._command, stdout=subprocess.DEVNULL)
        until(self._answers, "Redis to start")

    def _answers(self):
        assert self._process.poll() is None, f"{self._command} exited"
        with contextlib.suppress(redis.ConnectionError):
            return self.client.ping()

    def stop(self):
        self.client.close()
        self._process.kill()
        self._process.wait()

    @contextlib.contextmanager
    def frozen(self):
        self._process.send_signal(signal.SIGSTOP)
        os.waitpid(self._process.pid, os.WUNTRACED)
        try:
            yield
        finally:
            self._process.send_signal(signal.SIGCONT)

    def count(self, name):
        """The sum of a limiter's fixed-window counters."""
        return sum(int(self.client.get(key)) for key in self.client.keys(f"tidegate:*:{name}:f:*"))


class WebServer:
    """`python -m ARGUMENTS`, in which `{fd}` stands for a socket that is already listening."""

    program = (sys.executable, "-m")

    def __init__(self, folder, *arguments, env=None):
        self._log = Path(folder) / f"server-{time.monotonic_ns()}.log"
        with socket.create_server(("127.0.0.1", 0)) as listener, self._log.open("w") as log:
            self.port = listener.getsockname()[1]
            self.url = f"http://127.0.0.1:{self.port}"
            descriptor = listener.fileno()
            self.process = subprocess.Popen(
                [*self.program, *(a.replace("{fd}", str(descriptor)) for a in arguments)],
                cwd=folder,
                env={**os.environ, **(env or {})},
                pass_fds=[descriptor],
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def log(self):
        return self._log.read_text()

    def get(self, path="/", headers=None, method="GET"):
        """Returns the status, headers and body. The first request waits for the server to start."""
        request = urllib.request.Request(self.url + path, headers=headers or {}, method=method)
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        try:
            response = direct.open(request, timeout=PATIENCE)
        except urllib.error.HTTPError as refusal:
            response = refusal
        with response:
            return response.status, response.headers, response.read()

    def stop(self):
        self.process.terminate()
        try:
            self.process.wait(PATIENCE)
        except subprocess.TimeoutExpired:
            os.killpg(self.process.pid, signal.SIGKILL)
            raise
