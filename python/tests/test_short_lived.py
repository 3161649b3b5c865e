"""Workers that live for one job, and workers that are frozen between requests."""

import contextlib
import os
import signal
import subprocess
import sys

import pytest
import rq
from celery import Celery
from servers import PATIENCE, until
from tidegate import Limiter
from tidegate.admin import Admin

LIMIT = 20
RATE = f"{LIMIT}/366 days"

JOBS = """
import functools, os, tidegate

@functools.cache
def limiter():
    return tidegate.Limiter({rate!r}, name={name!r}, store={store!r}, timeout=60, sync_interval=600)

def job():
    allowed = limiter().allow("partner")
    with open("answers", "a") as answers:
        print(os.getpid(), allowed, file=answers)

if {preload}:
    limiter()
"""

# Otherwise one worker can take every job.
WAIT_FOR_A_SECOND_WORKER = """
import pathlib, time

def job(check=job):
    check()
    while len(set(pathlib.Path("answers").read_text().split()[::2])) < 2:
        time.sleep(0.005)
"""

BILLED_JOBS = """
import os, tidegate

tokens = tidegate.Limiter(
    "1,000,000/366 days", name={name!r}, store={store!r}, mode={mode!r},
    timeout=60, sync_interval=600)

def job():
    with open("answers", "a") as answers:
        print(os.getpid(), "started", file=answers)
    for _ in range(40):
        tokens.reserve("acme", 500).settle(100)
"""

CELERY_APP = """
import celery, jobs
from celery.concurrency.asynpool import AsynPool

# Celery can otherwise take 5 s to replace each child.
AsynPool.timers = property(lambda pool: {{pool.maintain_pool: 0.02}})

app = celery.Celery(broker={broker!r})
app.task(name="job")(jobs.job)
"""

FUNCTION = """
import sys, tidegate

# The timeout allows for a loaded machine, and is shorter than the long freeze.
limiter = tidegate.Limiter(sys.argv[1], name=sys.argv[2], store=sys.argv[3], timeout=5)
print("ready", flush=True)
for request in sys.stdin:
    print(limiter.allow("client"), flush=True)
"""


@pytest.fixture
def python(tmp_path):
    """Starts an interpreter in `tmp_path`, and kills it with its children after the test."""
    with contextlib.ExitStack() as running:

        def start(*arguments, **options):
            command = [sys.executable, *arguments]
            process = subprocess.Popen(command, cwd=tmp_path, start_new_session=True, **options)
            running.enter_context(process)
            running.callback(os.killpg, process.pid, signal.SIGKILL)
            return process

        yield start


def node_pids(redis, name):
    listings = Admin(redis.url, timeout=PATIENCE).limiters()
    return {node.pid for listing in listings if listing.name == name for node in listing.nodes}


def start_rq(python, folder, broker, jobs):
    queue = rq.Queue(connection=broker.client)
    for _ in range(jobs):
        queue.enqueue("jobs.job")
    # Importing `jobs` before the fork is RQ's way to preload.
    return python("-c", "import jobs, rq.cli; rq.cli.main()", "worker", "--url", broker.url)


def start_celery(python, folder, broker, jobs, pool=("--concurrency=1", "--max-tasks-per-child=1")):
    (folder / "tasks.py").write_text(CELERY_APP.format(broker=broker.url))
    with Celery(broker=broker.url, set_as_current=False) as app:
        for _ in range(jobs):
            app.send_task("job")
    options = [*pool, "--without-mingle", "--without-gossip"]
    return python("-m", "celery", "--app=tasks", "worker", *options)


def answers_of_ended_jobs(log, jobs):
    until(lambda: log.read_text().count("\n") == jobs, "every job to run")
    answers = {int(pid): answer for pid, answer in map(str.split, log.read_text().splitlines())}
    assert len(answers) == jobs, "each job has a process of its own"
    until(lambda: not any(os.path.exists(f"/proc/{pid}") for pid in answers), "the jobs to end")
    return answers


@pytest.mark.parametrize("mode", ["eventual", "leased"])
@pytest.mark.parametrize("start", [start_rq, start_celery], ids=["rq", "celery"])
def test_jobs_are_billed_exactly_what_they_used(
    python, tmp_path, start_redis, redis_server, name, start, mode
):
    source = BILLED_JOBS.format(name=name, store=redis_server.url, mode=mode)
    (tmp_path / "jobs.py").write_text(source)
    (tmp_path / "answers").touch()
    start(python, tmp_path, start_redis(), 10)
    answers_of_ended_jobs(tmp_path / "answers", 10)
    assert redis_server.count(name) == 10 * 40 * 100


def test_celery_workers_are_one_node_and_exact(python, tmp_path, start_redis, redis_server, name):
    # Nothing syncs for ten minutes, so only a shared table can hold the limit.
    source = JOBS.format(rate=RATE, name=name, store=redis_server.url, preload=True)
    (tmp_path / "jobs.py").write_text(source + WAIT_FOR_A_SECOND_WORKER)
    log, jobs = tmp_path / "answers", 5 * LIMIT
    log.touch()
    start_celery(python, tmp_path, start_redis(), jobs, pool=["--concurrency=4"])

    until(lambda: log.read_text().count("\n") == jobs, "every job to run")
    pids, answers = zip(*map(str.split, log.read_text().splitlines()), strict=True)
    assert answers.count("True") == LIMIT and len(set(pids)) > 1
    # A worker that stalled while it synced stays listed for a while, beside the one that took over.
    until(lambda: len(node_pids(redis_server, name)) == 1, "one node")


@pytest.mark.parametrize(
    "preload", [True, False], ids=["built_before_the_fork", "built_in_the_job"]
)
@pytest.mark.parametrize("start", [start_rq, start_celery], ids=["rq", "celery"])
def test_a_child_for_each_job_is_counted_and_then_leaves_the_nodes(
    python, tmp_path, start_redis, redis_server, name, start, preload
):
    source = JOBS.format(rate=RATE, name=name, store=redis_server.url, preload=preload)
    (tmp_path / "jobs.py").write_text(source)
    log, jobs = tmp_path / "answers", LIMIT + 10
    log.touch()
    worker = start(python, tmp_path, start_redis(), jobs)

    answers = answers_of_ended_jobs(log, jobs)
    assert list(answers.values()) == ["True"] * LIMIT + ["False"] * 10
    assert redis_server.count(name) == LIMIT
    # An exit waits only briefly to leave the list, so a child that stalls then stays for a while.
    assert len(set(answers) & node_pids(redis_server, name)) <= 1
    with Limiter(RATE, name=name, store=redis_server.url, timeout=PATIENCE) as limiter:
        until(lambda: limiter.stats().nodes == len(node_pids(redis_server, name)), "the same count")
        # If the worker has stalled, another process syncs until it takes that back.
        until(lambda: (worker.pid in node_pids(redis_server, name)) == preload, "the worker's node")


class Function:
    """A worker that runs only while it has a request, as on AWS Lambda."""

    def __init__(self, process):
        self.process = process
        assert self._answer_and_freeze() == "ready\n"

    def request(self):
        print(file=self.process.stdin, flush=True)
        self.process.send_signal(signal.SIGCONT)
        return {"True\n": True, "False\n": False}[self._answer_and_freeze()]

    def _answer_and_freeze(self):
        answer = self.process.stdout.readline()
        self.process.send_signal(signal.SIGSTOP)
        os.waitid(os.P_PID, self.process.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)
        return answer


@pytest.mark.parametrize(
    "variable", ["AWS_LAMBDA_FUNCTION_NAME", "FUNCTION_TARGET", "K_SERVICE", "VERCEL"]
)
def test_each_freezing_platform_is_seen(redis_server, name, monkeypatch, variable):
    monkeypatch.delenv("KUBERNETES_SERVICE_HOST", raising=False)
    monkeypatch.setenv(variable, "1")
    with Limiter(RATE, name=name, store=redis_server.url, timeout=PATIENCE) as limiter:
        assert (limiter.mode, limiter.on_outage) == ("strict", "local")


def test_workers_frozen_between_requests_share_one_limit(python, redis_server, name):
    env = {**os.environ, "AWS_LAMBDA_FUNCTION_NAME": "api"}
    options = {"env": env, "stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    arguments = ["-c", FUNCTION, RATE, name, redis_server.url]
    workers = [Function(python(*arguments, **options)) for _ in range(8)]

    answers = [worker.request() for worker in workers]
    # A freeze that outlasts their heartbeats must not look like an outage to them.
    until(lambda: not node_pids(redis_server, name), "frozen workers to leave the nodes")
    answers += [worker.request() for _ in range(LIMIT - 1) for worker in workers]

    assert answers == [True] * LIMIT + [False] * 7 * LIMIT
    assert redis_server.count(name) == LIMIT
