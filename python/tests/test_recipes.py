"""The recipes in docs/guides do what their pages say."""

import asyncio
import contextlib
import functools
import multiprocessing
import threading
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from types import SimpleNamespace
from unittest import mock

import pytest
import tidegate
from servers import PATIENCE, until
from test_docs import BLOCK, ROOT, with_redis


def node(function, url, timeout=PATIENCE, clock=None):
    """Runs the recipe that defines `function`. Its clock stands still, so no window ends."""
    guides = "".join(page.read_text(encoding="utf-8") for page in ROOT.glob("docs/guides/*.md"))
    (recipe,) = (block for block in BLOCK.findall(guides) if f"def {function}(" in block)
    clock = clock or tidegate.ManualClock(1e9)
    limiter = functools.partial(tidegate.Limiter, timeout=timeout, clock=clock)
    names = {}
    with mock.patch("tidegate.Limiter", limiter):
        exec(with_redis(recipe, url), names)
    return SimpleNamespace(**names)


def test_abuse_is_limited_across_nodes_and_through_an_outage(start_redis):
    redis = start_redis()
    here, there = node("admit", redis.url), node("admit", redis.url)
    with here.per_client, here.searches, there.per_client, there.searches:
        assert sum(here.admit("a", "/search").allowed for _ in range(30)) == 10
        assert sum(here.admit("a", "/").allowed for _ in range(80)) == 50
        until(lambda: not there.per_client.peek("a"), "the other node to hear")
        assert there.admit("a", "/").retry_after > 0
        with redis.frozen():
            assert sum(there.admit("b", "/").allowed for _ in range(80)) == 60


def test_billing_settles_to_what_was_used(start_redis):
    redis = start_redis()
    recipe = node("complete", redis.url)
    with recipe.tokens:
        assert recipe.complete("acme", 500, lambda: ("short", 120)) == "short"
        assert recipe.complete("acme", 500, lambda: ("long", 900)) == "long"
        assert recipe.complete("acme", 80, lambda: ("exact", 80)) == "exact"
        with pytest.raises(TimeoutError):
            recipe.complete("acme", 500, mock.Mock(side_effect=TimeoutError))
        with pytest.raises(recipe.Refused, match="over_limit"):
            recipe.complete("acme", 999_000, pytest.fail)
    assert redis.count("tokens") == 120 + 900 + 80


def guess_five_times_at_once(url):
    recipe, start = node("log_in", url), threading.Barrier(5)

    def guess(account):
        start.wait()
        return recipe.log_in(account, lambda: False)

    with recipe.attempts, ThreadPoolExecutor(5) as threads:
        return list(threads.map(guess, ["ada", "Ada", "ADA", " ada", "ada\n"]))


def test_twenty_guesses_at_once_try_five_passwords(start_redis):
    with ProcessPoolExecutor(4, multiprocessing.get_context("fork")) as pool:
        nodes = pool.map(guess_five_times_at_once, [start_redis().url] * 4)
        outcomes = sorted(outcome for outcomes in nodes for outcome in outcomes)
    assert outcomes == ["locked"] * 15 + ["wrong password"] * 5


def test_a_login_frees_the_account_on_every_node(start_redis):
    redis = start_redis()
    here, there = node("log_in", redis.url), node("log_in", redis.url)

    def success_while_the_other_node_refuses():
        assert there.log_in("ada", pytest.fail) == "locked"
        return True

    with here.attempts, there.attempts:
        assert [there.log_in("ada", lambda: False) for _ in range(4)] == ["wrong password"] * 4
        assert here.log_in("ada", success_while_the_other_node_refuses) == "welcome"
        assert [there.log_in("ada", lambda: False) for _ in range(5)] == ["wrong password"] * 5


def test_five_failures_just_before_a_windows_edge_lock_for_the_hour(start_redis):
    clock = tidegate.ManualClock(900 * 2_000_000 - 1)
    recipe = node("log_in", start_redis().url, clock=clock)
    with recipe.attempts:
        assert [recipe.log_in("ada", lambda: False) for _ in range(5)] == ["wrong password"] * 5
        for seconds in (2, 3500):
            clock.advance(seconds)
            assert recipe.log_in("ada", pytest.fail) == "locked"
        clock.advance(100)
        assert recipe.log_in("ada", lambda: True) == "welcome"


def test_eleven_calls_that_are_told_to_retry_pause_for_two_seconds(start_redis):
    clock, redis = tidegate.ManualClock(1e9), start_redis()
    recipe, sent, answered = node("call_partner", redis.url, clock=clock), [], []

    async def main():
        all_in_flight, frozen = asyncio.Event(), contextlib.ExitStack()

        async def send():
            sent.append(clock.now())
            if len(sent) > 11:
                return 200, {}
            if len(sent) == 11:
                # A wait moves this clock at once, so none may begin before all have blocked.
                frozen.enter_context(redis.frozen())
                all_in_flight.set()
            await all_in_flight.wait()
            answered.append(429)
            if len(answered) == 11:
                asyncio.get_running_loop().call_soon(frozen.close)
            return 429, {"Retry-After": "2"}

        return await asyncio.gather(*(recipe.call_partner(send) for _ in range(11)))

    with recipe.partner:
        assert asyncio.run(main()) == [200] * 11
    assert 1.99 < sent[11] - sent[10] < 2.1 and sent[21] - sent[11] < 0.3


def test_no_password_is_tried_without_redis(start_redis):
    redis = start_redis()
    recipe = node("log_in", redis.url, timeout=0.25)
    with redis.frozen():
        assert recipe.log_in("ada", pytest.fail) == "unavailable"
