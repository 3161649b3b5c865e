"""A real nginx on loopback, with the module loaded."""

import contextlib
import http.client
import os
import re
import signal
import socket
import subprocess
from pathlib import Path

from servers import PATIENCE, free_port, until

PROGRAM = "/usr/sbin/nginx"
TEMPORARY = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")


def state_of(pid):
    """A process's state letter, or None if it has ended."""
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):
        state = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0]
        return None if state == "Z" else state


class Nginx:
    """It starts as a daemon, as it does on Debian. Under root, its workers run as `nobody`.

    `http` is the inside of the http block. In it, `LISTEN` stands for this server's address, and
    `SERVE` for an answer that comes after the check, which that of `return` does not.
    """

    def __init__(self, folder, module, http, workers=1, main="", log_level="notice"):
        self.folder, self.port, self.master = Path(folder), free_port(), None
        self.folder.mkdir()
        self.path = self.folder / "nginx.conf"
        self._head = (
            f"load_module {module}; worker_processes {workers}; {main}"
            f" error_log error.log {log_level};"
        )
        self._command = [PROGRAM, "-p", f"{self.folder}/", "-c", str(self.path)]
        self.configure(http)

    def configure(self, http):
        """The first line of `http` is the file's second."""
        http = http.replace("LISTEN", f"listen 127.0.0.1:{self.port} reuseport")
        paths = " ".join(f"{kind}_temp_path temp;" for kind in TEMPORARY)
        defaults = f"access_log off; root /nonexistent; {paths}"
        self.path.write_text(
            f"{self._head} events {{ worker_connections 1000; }} http {{ {defaults}\n"
            f"{http.replace('SERVE', 'empty_gif')}\n}} pid nginx.pid;\n"
        )

    def run(self, *arguments):
        # Not a pipe, which a daemon would hold open.
        with (self.folder / "stderr").open("w+") as stderr:
            done = subprocess.run([*self._command, *arguments], stderr=stderr, timeout=PATIENCE)
            stderr.seek(0)
            return done.returncode, stderr.read()

    def start(self):
        pid_file = self.folder / "nginx.pid"
        pid_file.unlink(missing_ok=True)
        status, errors = self.run()
        assert status == 0, errors
        self.master = int(until(lambda: pid_file.exists() and pid_file.read_text(), "the master"))
        until(self.workers, "the workers")
        return self

    def children(self):
        listed = Path(f"/proc/{self.master}/task/{self.master}/children").read_text()
        return {int(pid) for pid in listed.split()}

    def workers(self):
        """The workers, once all have started and the old ones have gone; until then, none."""
        titles = {}
        for pid in self.children():
            with contextlib.suppress(FileNotFoundError, ProcessLookupError):
                titles[pid] = Path(f"/proc/{pid}/cmdline").read_text().rstrip("\0 ")
        workers = {pid for pid, title in titles.items() if "worker" in title}
        wanted = int(re.findall(r"worker_processes (\d+)", self._head)[0])
        has_started = all(titles[pid] == "nginx: worker process" for pid in workers)
        return workers if has_started and len(workers) == wanted else set()

    def _await_workers_other_than(self, old):
        until(lambda: (new := self.workers()) and not new & old, "new workers")

    def reload(self):
        old = until(self.workers)
        status, errors = self.run("-s", "reload")
        assert status == 0, errors
        self._await_workers_other_than(old)

    def kill_workers(self):
        old = until(self.workers)
        for pid in old:
            os.kill(pid, signal.SIGKILL)
        self._await_workers_other_than(old)

    def stop(self):
        """A graceful stop, which waits for any request or timer that was left behind."""
        if not self.master:
            return
        master, children, self.master = self.master, self.children(), None
        os.kill(master, signal.SIGQUIT)
        try:
            until(lambda: not state_of(master), "nginx to stop")
        except AssertionError:
            for pid in (master, *children):
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
            raise

    def log(self, name="error.log"):
        path = self.folder / name
        return path.read_text() if path.exists() else ""

    def faults(self):
        """What nginx logs for a crash or a leaked connection."""
        lines = re.findall(r".*\[(?:alert|crit)\].*", self.log())
        return [line for line in lines if "exited on signal 9" not in line]

    @property
    def private_store(self):
        """As docs/reference/nginx.md gives it."""
        return "shm:///dev/shm/tidegate" + re.sub(r"[^a-zA-Z0-9.]", "-", f"{self.folder}/nginx.pid")

    def connect(self):
        return socket.create_connection(("127.0.0.1", self.port), PATIENCE)

    def send(self, path="/", headers=None):
        """Sends a request on a new connection, which is returned."""
        connection = self.connect()
        lines = "".join(f"{name}: {value}\r\n" for name, value in (headers or {}).items())
        connection.sendall(f"GET {path} HTTP/1.0\r\n{lines}\r\n".encode())
        return connection

    def get(self, path="/", headers=None):
        return receive(self.send(path, headers))

    def statuses(self, count, path="/", headers=None):
        return [self.get(path, headers).status for _ in range(count)]

    def admitted(self, count, path="/", headers=None):
        return self.statuses(count, path, headers).count(200)


def receive(connection):
    with connection, http.client.HTTPResponse(connection) as response:
        response.begin()
        response.read()
        return response
