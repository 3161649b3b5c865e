"""A gunicorn whose workers share one limiter's name."""

import re
from pathlib import Path

from servers import WebServer, until

APP = """
import os
import tidegate

limiter = tidegate.Limiter({rate!r}, **{options!r})

def app(environ, start_response):
    allowed = limiter.allow("client")
    if environ["PATH_INFO"] == "/synced":
        limiter.flush(60)
    start_response("200 OK" if allowed else "429 Too Many Requests", [])
    return [str(os.getpid()).encode()]
"""

CONFIG = """
def post_worker_init(worker):
    worker.log.info("ready %d", worker.pid)
"""


class Gunicorn(WebServer):
    """Answers 200 or 429, with the worker's pid as the body. `/synced` flushes first."""

    def __init__(self, folder, rate, *, preload, **options):
        Path(folder, "limited.py").write_text(APP.format(rate=rate, options=options))
        Path(folder, "gunicorn.conf.py").write_text(CONFIG)
        arguments = ["--bind", "fd://{fd}", "--workers", "8", "--no-control-socket"]
        arguments += ["--preload"] * preload
        # The app is rewritten faster than a cached copy's timestamp would show.
        env = {"PYTHONDONTWRITEBYTECODE": "1"}
        super().__init__(folder, "gunicorn", *arguments, "limited:app", env=env)
        try:
            until(lambda: len(self.workers()) == 8, "8 workers")
        except BaseException:
            self.stop()
            raise

    def workers(self):
        """The pid of every worker that has ever been ready, oldest first."""
        assert self.process.poll() is None, self.log()
        return [int(pid) for pid in re.findall(r"ready (\d+)\n", self.log())]
