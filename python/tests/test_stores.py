"""Every store and mode from Python, against real servers."""

import multiprocessing
import socket
import subprocess
import sys
import traceback
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import pytest
from servers import PATIENCE, free_port, run_python, until
from tidegate import Limiter, StoreError, check_all

MODES = ["eventual", "leased", "strict"]
ALGORITHMS = ["token_bucket", "fixed_window", "sliding_window"]


@pytest.fixture
def node(redis_server, name):
    """Builds one more node of the test's limiter."""

    def build(rate, **options):
        defaults = {"name": name, "store": redis_server.url, "timeout": PATIENCE}
        return Limiter(rate, **{**defaults, **options})

    return build


@pytest.mark.parametrize("algorithm", ALGORITHMS)
@pytest.mark.parametrize("mode", MODES)
def test_the_verbs_reach_another_node(node, mode, algorithm):
    options = {"mode": mode, "algorithm": algorithm, "sync_interval": 2}
    with node("10/366 days", **options) as here, node("10/366 days", **options) as there:
        assert here.may_wait == (mode != "eventual")
        assert here.check("k", 6)
        here.charge("k", 4)
        here.flush(PATIENCE)
        until(lambda: not there.peek("k"), "the charge to arrive")
        assert there.check("k").reason == "over_limit" and not there.allow("k")
        assert not there.wait("k", timeout=1)
        here.refund("k", 3)
        here.flush(PATIENCE)
        until(lambda: there.check("k", 3), "the refund to arrive")
        there.flush(PATIENCE)
        here.reset("k")
        until(lambda: there.check("k", 10), "the reset to arrive")


@pytest.mark.parametrize("timeout", [0.5, PATIENCE], ids=["direct", "interruptible"])
def test_strict_checks_are_in_redis_at_once(node, redis_server, name, timeout):
    with node("3/366 days", mode="strict", timeout=timeout) as limiter:
        assert limiter.allow(7) and limiter.check("7") and limiter.peek(b"7").remaining == 1
        assert redis_server.count(name) == 2


@pytest.mark.parametrize("mode", MODES)
def test_check_all_leaves_the_others_uncharged(node, redis_server, name, mode):
    group = node("10/366 days", mode=mode)
    with group, node("3/366 days", name=f"{name}-route", mode=mode) as route:
        assert sum(check_all([(group, "k"), (route, "k")]).allowed for _ in range(5)) == 3
    assert redis_server.count(name) == 3


def hammer(url, name, mode, calls):
    limiter = Limiter("2000/366 days", name=name, store=url, mode=mode, timeout=PATIENCE)
    with limiter, ThreadPoolExecutor(2) as threads:
        return sum(threads.map(lambda _: sum(limiter.allow("k") for _ in range(calls)), range(2)))


@pytest.mark.parametrize(("mode", "calls"), [("strict", 160), ("leased", 600)])
def test_eight_processes_never_overshoot(redis_server, name, mode, calls):
    with ProcessPoolExecutor(8, multiprocessing.get_context("fork")) as pool:
        admitted = [pool.submit(hammer, redis_server.url, name, mode, calls) for _ in range(8)]
        admitted = sum(count.result() for count in admitted)
    # A process can hold credit until the others have made all their calls. It then gives it back.
    given_back = hammer(redis_server.url, name, "strict", calls) if mode == "leased" else 0
    assert admitted + given_back == 2000


def test_an_outage_is_reported_and_the_backlog_lands(start_redis, name):
    redis = start_redis()
    limiter = Limiter("3/366 days", name=name, store=redis.url)
    strict = Limiter("3/366 days", name="strict", store=redis.url, mode="strict")
    with redis.frozen():
        assert [limiter.allow("k") for _ in range(4)] == [True, True, True, False]
        assert strict.check("k").reason == "store_unreachable"
        for fails in (lambda: limiter.flush(0.05), lambda: strict.reset("k")):
            with pytest.raises(StoreError):
                fails()
        until(lambda: not limiter.stats().connected, "the outage to show")
        assert limiter.stats().unsent == 3 and limiter.stats().last_error
    until(lambda: limiter.stats().connected and not limiter.stats().unsent, "the backlog")
    assert redis.count(name) == 3 and 0 <= limiter.stats().last_sync_age < PATIENCE


def test_a_failed_close_raises_but_hides_no_other_exception(name):
    options = {"name": name, "store": f"redis://127.0.0.1:{free_port()}", "timeout": 0.05}
    with pytest.raises(StoreError), Limiter("5/hour", **options) as limiter:
        assert limiter.allow("k")
    with pytest.raises(KeyError), Limiter("5/hour", **options) as limiter:
        assert limiter.allow("k")
        raise KeyError


def test_a_password_is_used_and_never_shown(start_redis, name, capfd, caplog):
    password = "correct-horse"
    redis = start_redis(password=password)
    limiter = Limiter("5/366 days", name=name, store=redis.url, timeout=PATIENCE)
    assert limiter.allow("k")
    limiter.flush(PATIENCE)
    assert redis.count(name) == 1
    shown = [repr(limiter), str(limiter), limiter.store]
    for error, url in [
        (StoreError, redis.url.replace("@", "-not@")),
        (ValueError, redis.url + "x"),
        (ValueError, redis.url.replace("redis", "reds")),
        (ValueError, redis.url + "\ud800"),
    ]:
        with pytest.raises(error) as raised:
            Limiter("5/hour", name=name, store=url, timeout=PATIENCE)
        shown += [repr(raised.value), *traceback.format_exception(raised.value)]
    redis.stop()
    assert limiter.allow("k")
    until(lambda: limiter.stats().last_error, "the outage")
    shown += [repr(limiter.stats()), capfd.readouterr().err, caplog.text]
    assert password not in "".join(shown)
    redis.start()


def test_tls_with_a_private_authority(start_redis, tmp_path, name):
    def certificate(role, *arguments):
        command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2"
        files = f"-subj /CN={role} -keyout {role}.key -out {role}.pem"
        subprocess.run([*command.split(), *files.split(), *arguments], cwd=tmp_path, check=True)

    certificate("ca")
    certificate(
        *("server", "-CA", "ca.pem", "-CAkey", "ca.key"),
        *("-addext", "subjectAltName=IP:127.0.0.1", "-addext", "basicConstraints=CA:FALSE"),
    )
    port = free_port()
    redis = start_redis(
        *("--tls-port", port, "--tls-auth-clients", "no"),
        *("--tls-cert-file", tmp_path / "server.pem", "--tls-key-file", tmp_path / "server.key"),
    )
    url = f"rediss://127.0.0.1:{port}?ca_file={tmp_path}/ca.pem"
    with Limiter("5/366 days", name=name, store=url, mode="strict", timeout=PATIENCE) as limiter:
        assert limiter.allow("k") and redis.count(name) == 1


def test_shared_memory_serves_an_unrelated_process(tmp_path, name):
    options = {"name": name, "store": f"shm://{tmp_path}"}
    script = f"import tidegate; assert tidegate.Limiter('5/366 days', **{options}).check(7, 4)"
    subprocess.run([sys.executable, "-c", script], check=True)
    limiter = Limiter("5/366 days", **options)
    assert limiter.allow("7") and not limiter.allow("7")


def test_a_forked_worker_is_a_node_of_shared_memory(tmp_path, name):
    script = f"""
import os, tidegate
limiter = tidegate.Limiter("5/day", name="{name}", store="shm://{tmp_path}")
(started, start), (ended, end) = os.pipe(), os.pipe()
if os.fork() == 0:
    os.close(end)
    os.write(start, b".")
    os.read(ended, 1)
else:
    os.read(started, 1)
    assert limiter.stats().nodes == 2
"""
    run_python(script)


def free_udp_port():
    with socket.socket(type=socket.SOCK_DGRAM) as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def test_gossip_peers_converge(name):
    secret, seed = "a-secret-of-the-test-fleet-0123456789", f"127.0.0.1:{free_udp_port()}"
    first = Limiter("5/366 days", name=name, store=f"gossip://{seed}?secret={secret}")
    url = f"gossip://127.0.0.1:{free_udp_port()}?secret={secret}&peers={seed}"
    with first, Limiter("5/366 days", name=name, store=url) as second:
        assert first.check("k", 2) and second.check("k", 3)
        until(lambda: not first.peek("k") and not second.peek("k"), "the counts to merge")
        assert secret not in repr(second)
        with pytest.raises(ValueError, match="gossip"):
            first.reset("k")


def test_try_check_answers_only_when_it_need_not_wait(node):
    with node("10/366 days", mode="strict") as strict:
        assert strict.try_check("k", 4) is None and strict.peek("k").remaining == 10
    with node("10/366 days") as eventual:
        assert eventual.try_check("k", 4).remaining == 6
