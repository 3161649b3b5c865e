"""`tidegate.testing`: every limiter of the process, in fresh memory on a manual clock."""

import asyncio

import pytest
from servers import PATIENCE, free_port
from tidegate import InFlight, Limiter, StoreError, check_all, testing
from tidegate.wsgi import RateLimitMiddleware


def passes(limiter, requests=5):
    return sum(limiter.allow("k") for _ in range(requests))


def test_limiters_built_before_count_afresh_and_are_left_as_they_were(redis_server, name):
    alone = Limiter("3/366 days", ban=60)
    with Limiter("3/366 days", name=name, store=redis_server.url, timeout=PATIENCE) as shared:
        plan = shared.with_rate("4/366 days")
        assert alone.allow("k") and shared.allow("k")
        for _ in range(2):
            with testing.sandbox() as box:
                assert (passes(alone), passes(shared), passes(plan)) == (3, 3, 1)
                assert (shared.stats().refused, shared.store) == (6, redis_server.url)
                made_inside = shared.with_rate("2/366 days")
                with testing.sandbox():
                    assert check_all([(alone, "k", 3), (shared, "k", 3)])
                assert alone.check("k").reason == "blocked"
                box.advance(366 * 86400)
                assert passes(made_inside) == 2
                shared.set_rate("1/366 days")
                shared.close()
        assert (passes(alone), passes(made_inside)) == (2, 1)
        shared.flush(PATIENCE)
    assert redis_server.count(name) == 2
    with pytest.raises(RuntimeError, match="has ended"):
        box.advance(1)


def test_a_limiter_built_inside_opens_its_store_only_afterwards(tmp_path):
    options = {"name": "api", "store": f"shm://{tmp_path}/store"}
    with testing.sandbox():
        first, twin = Limiter("3/366 days", **options), Limiter("3/366 days", **options)
        assert (passes(first, 2), passes(twin)) == (2, 1)
        with pytest.raises(ValueError, match="needs a name"):
            Limiter("3/day", store=options["store"])
    assert not (tmp_path / "store").exists()
    assert (passes(first, 2), passes(twin.with_rate("4/366 days"))) == (2, 2)


def test_an_outage_follows_each_limiters_policy(sandbox):
    redis = {"store": f"redis://127.0.0.1:{free_port()}"}
    eventual = Limiter("3/day", name="eventual", **redis)
    strict = Limiter("3/day", name="strict", mode="strict", **redis)
    alone = Limiter("3/day", on_outage="deny")
    assert strict.allow("k") and strict.stats().connected
    sandbox.outage = True
    assert (passes(eventual), passes(strict), passes(alone)) == (3, 0, 3)
    assert strict.reserve("k").decision.reason == "store_unreachable"
    assert strict.known_usage("k")[0].used == 1 and not strict.stats().connected
    for verb in (eventual.usage, eventual.reset, lambda key: eventual.block(key, 5)):
        with pytest.raises(StoreError, match="outage"):
            verb("k")
    sandbox.outage = False
    assert passes(strict) == 2


def test_waiting_moves_the_clock_from_where_it_started():
    with testing.sandbox(start=1_801_440_000 - 10) as box:  # Ten seconds before February 2027.
        month = Limiter("1/month")
        assert month.allow("k") and month.check("k").retry_after == 10
        assert asyncio.run(month.wait_async("k")) and box.now() == 1_801_440_000


def test_middleware_and_permits_are_in_it_too(redis_server, name):
    def app(environ, start_response):
        start_response("200 OK", [])
        return [b""]

    def status():
        seen = []
        environ = {"REQUEST_METHOD": "GET", "PATH_INFO": "/", "REMOTE_ADDR": "192.0.2.1"}
        limited(environ, lambda status, *_: seen.append(status[:3]))
        return seen[0]

    options = {"name": name, "store": redis_server.url, "timeout": PATIENCE}
    with Limiter("1/366 days", **options) as limiter:
        limited, streams = RateLimitMiddleware(app, limiter=limiter), InFlight(1, **options)
        assert [status(), status()] == ["200", "429"]
        with streams.acquire("k"), testing.sandbox():
            assert [status(), status()] == ["200", "429"]
            with streams.acquire("k") as permit:
                assert permit and not streams.acquire("k") and streams.with_limit(2).acquire("k")
