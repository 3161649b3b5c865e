"""The verbs, on a manual clock."""

import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from tidegate import Decision, Limiter, ManualClock, check_all


@pytest.fixture
def clock():
    return ManualClock()


def test_a_decision_has_the_figures_in_seconds(clock):
    limiter = Limiter("10/minute", clock=clock)
    assert limiter.check("k", cost=10) == Decision(True, 10, 60.0, 0, 0.0, 60.0)
    refusal = limiter.check("k")
    assert not refusal and refusal.allowed is False
    assert (refusal.reason, refusal.retry_after) == ("over_limit", pytest.approx(6, rel=1e-3))
    clock.advance(refusal.retry_after)
    assert limiter.allow("k") is True and limiter.allow("k") is False


def test_a_decision_is_a_value(clock):
    decision = Limiter("10/minute", clock=clock).check("k", 11)
    assert decision.reason == "never_fits"
    assert pickle.loads(pickle.dumps(decision)) == eval(repr(decision)) == decision
    assert len({decision, eval(repr(decision))}) == 1
    with pytest.raises(AttributeError):
        decision.allowed = True


def test_a_hundred_threads_at_once_get_exactly_the_limit(clock):
    limiter, start = Limiter("5/minute", clock=clock), threading.Barrier(100)

    def call(_):
        start.wait()
        return sum(limiter.allow("k") for _ in range(100))

    with ThreadPoolExecutor(100) as pool:
        assert sum(pool.map(call, range(100))) == 5


def test_peek_refund_charge_and_reset(clock):
    limiter = Limiter("1000/day", clock=clock)
    assert limiter.check("k", 500)
    limiter.refund("k", 380)
    assert limiter.peek("k").remaining == limiter.peek("k").remaining == 880
    limiter.refund("k", 5000)
    assert limiter.peek("k").remaining == 1000
    limiter.charge("k", 1500)
    assert not limiter.allow("k")
    limiter.reset("k")
    assert limiter.check("k", 1000)


def test_set_rate_keeps_what_was_used(clock):
    limiter = Limiter("5/hour", clock=clock)
    assert limiter.check("k", 5)
    limiter.set_rate("7/hour")
    assert (limiter.rate, limiter.peek("k").remaining) == ("7/hour", 2)
    with pytest.raises(ValueError, match="cannot change a window"):
        limiter.set_rate("7/day")


def test_a_rate_and_a_quota_admit_the_quota(clock):
    limiter, admitted = Limiter("60/minute; 1000/day", clock=clock), 0
    assert [rate.algorithm for rate in limiter.rates] == ["token_bucket", "fixed_window"]
    for _ in range(24 * 60):
        admitted += sum(limiter.allow("k") for _ in range(50))
        clock.advance(60)
    assert admitted == 1000


def test_check_all_charges_all_or_none(clock):
    group, route = Limiter("10/hour", clock=clock), Limiter("3/hour", clock=clock)
    decisions = [check_all([(group, "acme"), (route, "acme", 1)]) for _ in range(5)]
    assert [bool(decision) for decision in decisions] == [True] * 3 + [False] * 2
    assert decisions[-1].limit == 3 and group.peek("acme").remaining == 7
    assert check_all([])


@pytest.mark.parametrize("bad", ["k", (), ("k", "k"), None])
def test_a_bad_entry_of_check_all_charges_nothing(clock, bad):
    limiter = Limiter("1/hour", clock=clock)
    with pytest.raises(TypeError):
        check_all([(limiter, "k"), bad])
    assert limiter.allow("k")


def test_wait_advances_a_manual_clock_or_refuses_at_once():
    clock = ManualClock(3600)
    limiter = Limiter("1/hour", clock=clock)
    assert limiter.wait("k") and not limiter.wait("k", timeout=10)
    assert not limiter.wait("k", cost=2) and clock.now() == 3600
    assert limiter.wait("k") and clock.now() == 7200


def test_a_dry_run_admits_and_reports(clock):
    limiter = Limiter("1/hour", dry_run=True, clock=clock)
    assert limiter.allow("k") and limiter.allow("k")
    decision = limiter.check("k")
    assert decision and decision.reason == "over_limit"
    assert limiter.stats().would_refuse == 2


@pytest.mark.parametrize("mode", ["strict", "leased"])
def test_an_exact_mode_with_no_store_is_an_error(mode):
    with pytest.raises(ValueError, match=f"mode {mode} needs a store"):
        Limiter("5/s", name="api", store=None, mode=mode)


def test_a_block_of_zero_is_an_error():
    with pytest.raises(ValueError, match="from 1 millisecond"):
        Limiter("5/s").block("k", 0)


def test_options_reach_the_core(clock):
    options = {"name": "api", "store": "memory://", "mode": "strict", "timeout": 2.5}
    options["on_outage"] = "divide"
    with Limiter("5/s", algorithm="sliding_window", max_keys=64, clock=clock, **options) as limiter:
        assert {option: getattr(limiter, option) for option in options} == options
        assert limiter.rates[0].algorithm == "sliding_window" and not limiter.may_wait
        assert all(limiter.allow(key) for key in range(10_000))
        assert limiter.stats().evictions > 0
    assert repr(limiter) == "Limiter('5/second', name='api', store='memory://', mode='strict')"


def test_a_decision_that_is_held_never_changes():
    limiter = Limiter("1000/day", clock=ManualClock())
    held = {}
    for left in reversed(range(1000)):
        decision = limiter.check("k")
        assert decision.remaining == left
        if left % 7 < 5:
            held[left] = decision
        if left % 2:
            held.pop(left + 3, None)
    assert len(held) > 300 and all(each.remaining == left for left, each in held.items())


def test_check_takes_its_arguments_in_every_way():
    limiter = Limiter("100/day", clock=ManualClock())
    not_interned = "".join(["co", "st"])
    decisions = [
        limiter.check("k"),
        limiter.check("k", 2),
        limiter.check("k", cost=2),
        limiter.check(key="k"),
        limiter.check(cost=2, key="k"),
        limiter.check("k", **{not_interned: 2}),
        Limiter.check(limiter, b"k", 0),
    ]
    assert [decision.remaining for decision in decisions] == [99, 97, 95, 94, 92, 90, 90]
    for arguments, keywords in [
        ((), {}),
        ((), {"cost": 2}),
        (("k", 1, 1), {}),
        (("k",), {"key": 2}),
        (("k",), {"costs": 2}),
    ]:
        with pytest.raises(TypeError, match=r"Limiter\.check\(\)"):
            limiter.check(*arguments, **keywords)
    assert limiter.peek("k").remaining == 90
