"""The pacer's verbs, on every store. Most rates are so slow that only a refund can make room."""

import asyncio
import contextlib
import os
import signal
import subprocess
import sys
import threading
import time

import anyio
import pytest
import tidegate
from distant import distant
from servers import PATIENCE, run_python, until
from tidegate import Pacer, StoreError

SLOW = {"requests": "1000/second", "tokens": "1000/day"}


@pytest.fixture(params=["memory", "shm", "redis"])
def build(request, tmp_path, redis_server, name):
    """Gives another process's view of one pacer; on `memory://`, the pacer itself."""
    urls = {"memory": "memory://", "shm": f"shm://{tmp_path}", "redis": redis_server.url}
    built = []

    def build(limits=SLOW, **options):
        if not built or request.param != "memory":
            built.append(
                Pacer(limits, name=name, store=urls[request.param], timeout=PATIENCE, **options)
            )
        return built[-1]

    return build


def has_room(pacer, key="", timeout=0.02, **costs):
    try:
        pacer.acquire(key, timeout=timeout, **costs).cancel()
    except TimeoutError:
        return False
    pacer.flush(PATIENCE)
    return True


def test_costs_are_charged_together_and_what_is_settled_back_is_free_again(build):
    one, other = build(), build()
    with one.acquire(tokens=900, timeout=0) as ticket:
        assert not has_room(other, tokens=1) and has_room(other, "another key", tokens=1000)
        assert has_room(other)
        ticket.settle(tokens=0)
        ticket.settle(tokens=900)
    other.acquire(tokens=900, timeout=PATIENCE).settle(tokens=905)
    other.flush(PATIENCE)
    assert not has_room(one, tokens=1)


def test_calls_are_even_and_no_window_holds_more_than_the_limit(build):
    pacers, times = [build("20/200 ms") for _ in range(3)], []

    async def call(pacer):
        await pacer.aacquire()
        times.append(time.monotonic())

    async def main():
        await asyncio.gather(*(call(pacer) for pacer in pacers for _ in range(20)))

    started = time.monotonic()
    asyncio.run(main())
    assert all(at - started >= number * 0.01 - 0.002 for number, at in enumerate(times))


def test_a_burst_goes_at_once_and_a_longer_window_only_caps(build):
    pacer = build({"requests": "1/hour burst 30", "tokens": "1000/second; 5/day"})
    for _ in range(5):
        pacer.acquire(tokens=1, timeout=PATIENCE)
    assert not has_room(pacer, tokens=1)

    async def main():
        calls = (pacer.aacquire(timeout=0) for _ in range(40))
        return await asyncio.gather(*calls, return_exceptions=True)

    assert [type(it) for it in asyncio.run(main())] == [tidegate.Ticket] * 25 + [TimeoutError] * 15


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
def test_a_call_that_is_cancelled_or_times_out_leaves_nothing_charged(build, backend):
    pacer = build()

    async def main():
        first = await pacer.aacquire(tokens=1000)
        pacer.aacquire(tokens=1000).close()
        with pytest.raises(TimeoutError):
            await pacer.aacquire(tokens=1000, timeout=0.01)
        with anyio.move_on_after(0.01):
            await pacer.aacquire(tokens=1000)
        granted_and_never_taken = pacer.aacquire(tokens=1000)
        granted_and_never_taken.send(None)
        first.cancel()
        pacer.flush(PATIENCE)
        granted_and_never_taken.close()
        async with pacer.aacquire(tokens=1000, timeout=PATIENCE):
            pass

    anyio.run(main, backend=backend)


def test_a_higher_priority_goes_first_and_tenants_take_turns(build):
    pacers, order = [build("1000/second", in_flight=1) for _ in range(2)], []

    async def call(pacer, label):
        async with pacer.aacquire():
            order.append(label)

    async def main():
        tasks = []
        with pacers[0].acquire():
            for node, priority, tenant, calls in [
                (0, "low", "c", 2),
                (0, None, "a", 4),
                (1, None, "b", 2),
                (1, "high", "d", 1),
            ]:
                with tidegate.pacing(priority=priority), tidegate.pacing(tenant=tenant):
                    tasks += [asyncio.create_task(call(pacers[node], tenant)) for _ in range(calls)]
                await asyncio.sleep(0)
                pacers[node].flush(PATIENCE)
        await asyncio.gather(*tasks)

    asyncio.run(main())
    assert "".join(order) == "dababaacc"


def test_a_retry_after_pauses_the_fleet(build):
    one, other = build(), build()
    ticket, started = one.acquire(), time.monotonic()
    ticket.observe(429, {"retry-after-ms": 300})
    one.flush(PATIENCE)
    other.acquire(timeout=PATIENCE).observe(429, [(b"Retry-After", b"600")])
    assert time.monotonic() - started >= 0.3
    other.flush(PATIENCE)
    assert not has_room(one) and has_room(one, "another key")


def test_the_fleet_spends_no_more_than_the_partner_has_left(build):
    limits = {"tokens": "1000/minute burst 1000"}
    one, other = build(limits), build(limits)
    older, newer, _in_flight = (one.acquire(tokens=100) for _ in range(3))
    left = {"x-ratelimit-remaining-tokens": "150", "x-ratelimit-reset-tokens": "50s"}
    newer.observe(200, left)
    older.observe(200, {**left, "x-ratelimit-remaining-tokens": "900"})
    one.flush(PATIENCE)
    assert not has_room(other, tokens=60) and has_room(other, tokens=20, timeout=10)


def test_headers_neither_raise_a_limit_nor_stall_the_fleet(build):
    pacer = build()
    for value in ("", "-1", "NaN", "1e400", "9" * 30, "\udc80", None):
        names = ("Retry-After", "X-RateLimit-Remaining", "X-RateLimit-Reset", "RateLimit", "Date")
        pacer.acquire(timeout=PATIENCE).observe(503, dict.fromkeys(names, value))
    pacer.acquire(tokens=1000, timeout=PATIENCE).observe(
        200, {"x-ratelimit-remaining-tokens": 10**9}
    )
    assert not has_room(pacer, tokens=1)


@pytest.mark.parametrize(
    ("call", "error", "cause"),
    [
        (lambda: Pacer({}), ValueError, "1 to 8 rates"),
        (lambda: Pacer(600), TypeError, "limits must be a rate"),
        (lambda: Pacer({"tokens": "many"}), ValueError, "many"),
        (lambda: Pacer({"timeout": "1/s"}), ValueError, "an argument of acquire"),
        (lambda: Pacer("1/s", in_flight=0), ValueError, "in_flight"),
        (lambda: Pacer("1/s", store="shm://"), ValueError, "needs a name"),
        (lambda: Pacer("1/s", name="a", store="gossip://127.0.0.1:0"), ValueError, "cannot pace"),
        (lambda: Pacer("0/s").acquire(), ValueError, "requests=1 can never fit"),
        (lambda: Pacer(SLOW).acquire(tokens=1001), ValueError, "never fit in 1000/day"),
        (lambda: Pacer(SLOW).acquire(token=1), ValueError, "it has requests, tokens"),
        (lambda: Pacer(SLOW).acquire(tokens=-1), ValueError, "tokens must not be negative"),
        (lambda: Pacer(SLOW).acquire(tokens=0.5), TypeError, "tokens must be an int"),
        (lambda: Pacer(SLOW).acquire(priority="urgent"), ValueError, "high, normal or low"),
        (lambda: Pacer(SLOW).acquire().settle(token=1), ValueError, "no rate named"),
        (lambda: tidegate.pacing(priority="urgent").__enter__(), ValueError, "high, normal or low"),
    ],
)
def test_bad_input_names_its_cause(call, error, cause):
    with pytest.raises(error, match=cause):
        call()


def test_no_key_tenant_or_password_reaches_the_store_or_a_message(start_redis, tmp_path):
    redis = start_redis(password="hunter2")
    with pytest.raises(StoreError, match="WRONGPASS"):
        Pacer(SLOW, name="a", store=redis.url.replace("hunter2", "wrong"), timeout=PATIENCE)
    for store in (redis.url, f"shm://{tmp_path}/shm"):
        pacer = Pacer(SLOW, name="a", store=store, timeout=PATIENCE)
        ticket = pacer.acquire("sk-secret", tenant="sk-secret")
        assert "secret" not in repr(ticket) and "hunter2" not in repr(pacer)
    stored = [
        (key, redis.client.hgetall(key), redis.client.pttl(key) > 0)
        for key in redis.client.keys("*")
    ]
    files = [(path.name, path.read_bytes()) for path in (tmp_path / "shm").iterdir()]
    assert (
        files and all(expires for *_, expires in stored) and "secret" not in repr((stored, files))
    )


def test_a_new_process_starts_from_a_snapshot_and_the_log_stays_short(start_redis):
    redis = start_redis()
    options = {"name": "a", "store": redis.url, "timeout": PATIENCE}
    limits = {"requests": "1000000/second; 400/day"}
    pacer = Pacer(limits, **options)
    for _ in range(399):
        pacer.acquire()
    (log,) = redis.client.keys("*:!pacer-*")
    assert redis.client.hlen(log) < 140
    other = Pacer(limits, **options)
    other.acquire(timeout=0)
    assert not has_room(other) and not has_room(pacer)
    redis.client.flushall()
    assert has_room(pacer) and has_room(other)


@pytest.mark.parametrize("store", ["redis", "shm"])
def test_a_dead_worker_holds_nobody_up(store, redis_server, tmp_path, name):
    url = redis_server.url if store == "redis" else f"shm://{tmp_path}"
    source = f"""if True:
        import asyncio, tidegate
        pacer = tidegate.Pacer({SLOW}, name={name!r}, store={url!r}, in_flight=1, timeout=60)
        async def main():
            keys = ("awaited", "timed")
            held = [pacer.acquire(key) for key in keys]
            calls = (pacer.aacquire(key, tokens=1000, priority="high") for key in keys)
            waiting = asyncio.gather(*calls)
            await asyncio.sleep(0)
            pacer.flush(60)
            print(flush=True)
            await waiting
        asyncio.run(main())
    """
    pacer = Pacer(SLOW, name=name, store=url, in_flight=1, timeout=PATIENCE)
    with subprocess.Popen([sys.executable, "-c", source], stdout=subprocess.PIPE) as worker:
        try:
            assert worker.stdout.readline()
            assert not has_room(pacer, "awaited") and not has_room(pacer, "timed")
        finally:
            worker.send_signal(signal.SIGKILL)
    # Once Redis answers, it has run the worker's last calls.
    redis_server.client.ping()
    promised = time.monotonic() + 4
    pacer.acquire("awaited", tokens=1000, timeout=PATIENCE)
    time.sleep(max(promised - time.monotonic(), 0))
    pacer.acquire("timed", tokens=1000, timeout=0)


@pytest.mark.parametrize("ending", ["", "os._exit(0)", "del pacer, ticket; posix._exit(0)"])
def test_a_child_paces_and_its_last_report_is_stored(redis_server, name, ending):
    source = f"""
        import os, posix, sys, tidegate
        pacer = tidegate.Pacer({SLOW}, name=sys.argv[1], store=sys.argv[2], timeout=60)
        ticket = pacer.acquire(tokens=0)
        if os.fork() == 0:
            ticket.observe(429, {{"Retry-After": "600"}})
            ticket = pacer.acquire(tokens=1000)
            ticket.settle(tokens=0)
            {ending}
        else:
            assert os.wait()[1] == 0
            pacer.acquire(tokens=1000, timeout=0.1)
    """
    run_python(source, name, redis_server.url)


def test_in_an_outage_the_fleet_keeps_to_the_rate_and_redis_then_learns_of_it(start_redis):
    redis = start_redis()
    limits = {"requests": "100/second", "tokens": "1000/second; 100/day"}
    # Long enough that only the freeze is an outage.
    timeout = 4
    pacers = [Pacer(limits, name="a", store=redis.url, timeout=timeout) for _ in range(2)]
    for pacer in pacers * 2:
        pacer.acquire()

    def work(pacer):
        for _ in range(25):
            pacer.acquire(tokens=1)
            times.append(time.monotonic())

    with redis.frozen():
        times, started = [], time.monotonic()
        threads = [threading.Thread(target=work, args=[pacer]) for pacer in pacers]
        [thread.start() for thread in threads]
        [thread.join() for thread in threads]
        assert len(times) == 50 and max(times) - started >= timeout + 24 * 0.02
        with pytest.raises(StoreError, match="has not heard"):
            pacers[0].flush(PATIENCE)

    def has_recovered(pacer):
        with contextlib.suppress(StoreError):
            return pacer.flush(PATIENCE) is None

    until(lambda: all(map(has_recovered, pacers)), "the outage to end")
    later = Pacer(limits, name="a", store=redis.url, timeout=PATIENCE)
    assert not has_room(later, tokens=51, timeout=0.2) and has_room(
        later, tokens=40, timeout=PATIENCE
    )


def test_under_deny_calls_wait_for_the_store(start_redis):
    redis = start_redis()
    pacer = Pacer(SLOW, name="a", store=redis.url, on_outage="deny", timeout=PATIENCE)
    redis.stop()
    assert not has_room(pacer)
    redis.start()
    pacer.acquire(timeout=PATIENCE)


def test_many_callers_and_keys_share_turns_with_a_distant_redis(start_redis):
    redis = start_redis()

    async def main():
        calls = [pacer.aacquire(n % 20, tenant=n % 50) for n in range(1000) for pacer in pacers]
        # Otherwise the number of turns would grow with the time that the calls take to start.
        with redis.frozen():
            waiting = asyncio.gather(*calls)
            await asyncio.sleep(0)
        await asyncio.wait_for(waiting, PATIENCE)

    with distant(redis, 0.02) as url:
        pacers = [Pacer("10000/second", name="a", store=url, timeout=PATIENCE) for _ in range(3)]
        asyncio.run(main())
        pacers.clear()
    assert redis.client.info("commandstats")["cmdstat_evalsha"]["calls"] < 1000


def test_lapsed_files_are_removed_and_a_damaged_one_starts_clean(tmp_path):
    options = {"name": "a", "store": f"shm://{tmp_path}", "timeout": PATIENCE}
    Pacer(SLOW, **options).acquire(tokens=1000)
    (path,) = tmp_path.iterdir()
    assert not has_room(Pacer(SLOW, **options), tokens=1)
    pacer = Pacer(SLOW, **options)
    path.write_bytes(path.read_bytes()[:40])
    assert has_room(pacer, tokens=1)
    os.utime(path, (0, 0))
    Pacer(SLOW, **options)
    assert not path.exists()
