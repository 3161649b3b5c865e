"""What a request is charged, in memory and in each mode on Redis."""

from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from random import Random

import pytest
from program import PATIENCE, SPARING, rule, rules
from protocol import OK, OVER, Unit, descriptor, standing


@pytest.fixture(params=["memory", "eventual", "strict"])
def start(request, serve, start_redis):
    def start(*descriptors, **env):
        if request.param == "memory":
            return serve(rules(*descriptors), **env)
        for it in descriptors:
            if "unlimited" not in it["rate_limit"]:
                it["rate_limit"]["mode"] = request.param
        return serve(rules(*descriptors), "--store", start_redis().url, **env)

    return start


def served_when_paid_afterwards(server, cost, *entries):
    """Checks 10 requests with 0 hits and reports the cost of each that is served, as Envoy does."""
    served = 0
    for _ in range(10):
        if server.admits(*(descriptor(it, hits=0) for it in entries)):
            server.ask(*(descriptor(it, hits=cost) for it in entries))
            served += 1
    return served


@pytest.mark.parametrize("env", [{}, SPARING], ids=["default", "sparing"])
def test_a_budget_whose_costs_are_reported_afterwards_closes(start, env):
    server = start(rule("a", 1000), rule("b", 2), rule("team", 10_000), **env)
    assert served_when_paid_afterwards(server, 300, "a=1", "team=t") == 4
    assert standing(server.ask(descriptor("team=t", hits=0))) == [(OK, 9100 if env else 8800)]
    assert served_when_paid_afterwards(server, 1, "b=1") == 3
    assert served_when_paid_afterwards(server, 2**64 - 1, "a=2") == 1


def test_a_leased_budget_closes(serve, start_redis):
    text = rules(rule("a", 1000, {"mode": "leased"}), rule("b", 2, {"mode": "leased"}))
    server = serve(text, "--store", start_redis().url)
    assert served_when_paid_afterwards(server, 300, "a=1") == 4
    assert served_when_paid_afterwards(server, 1, "b=1") == 3
    # Small costs leave the server with credit, which the large one must not hide behind.
    assert server.admits("a=2", times=100) == 100
    assert served_when_paid_afterwards(server, 5000, "a=2") == 1


CARRYING_OVER = [
    {"rate": "1000/365 days", "algorithm": "token_bucket"},
    {"rate": "1000/365 days", "algorithm": "sliding_window"},
    {"rate": "1000/365 days; 5000/366 days"},
]


def test_any_other_rate_closes_too_and_charges_no_other_refusal(start):
    each = [rule(f"{kind}{n}", limit=it) for n, it in enumerate(CARRYING_OVER) for kind in "ab"]
    server = start(*each, rule("team", 10_000))
    for number in range(len(CARRYING_OVER)):
        assert served_when_paid_afterwards(server, 300, f"a{number}=1") == 4
        assert server.admits(f"b{number}=1", f"team={number}", hits=300, times=6) == 3
        response = server.ask(f"b{number}=1", f"team={number}", hits=100)
        assert standing(response) == [(OK, 0), (OK, 9000)]


@pytest.mark.parametrize("sparing", [False, True])
def test_answers_follow_a_model_of_the_other_service(start, sparing):
    limits, counts, random = {"a": 6, "b": 15, "c": 40}, Counter(), Random(1)
    server = start(*(rule(*it) for it in limits.items()), **(SPARING if sparing else {}))
    for step in range(150):
        keys = random.sample(sorted(limits), random.randint(1, 3))
        costs = {(key, str(step // 15)): random.choice([0, 1, 1, 2, 7]) for key in keys}
        over = {it for it, cost in costs.items() if counts[it] + cost > limits[it[0]]}
        counts.update({it: costs[it] for it in (over if sparing and over else costs)})
        expected = [(OVER, 0) if it in over else (OK, limits[it[0]] - counts[it]) for it in costs]
        response = server.ask(*(descriptor(it, hits=cost) for it, cost in costs.items()))
        assert (response.overall_code, standing(response)) == (OVER if over else OK, expected)


def test_a_flood_of_refusals_is_not_sent_to_redis(serve, start_redis):
    redis = start_redis()
    server = serve(rules(rule("a", 2)), "--store", redis.url, "--drain", "0s")
    assert server.admits("a=1", times=50) == 2
    server.process.terminate()
    assert (server.process.wait(PATIENCE), redis.count("*")) == (0, 3)


def test_concurrent_refusals_spare_the_other_descriptors_if_asked(start):
    server = start(rule("team", 1000), rule("user", 50), **SPARING)
    with ThreadPoolExecutor(8) as pool:
        answers = list(pool.map(lambda _: server.ask("team=t", "user=u"), range(200)))
    assert sum(it.overall_code == OK for it in answers) == 50
    assert all(it.statuses[1].code == it.overall_code for it in answers)
    assert standing(server.ask("team=t")) == [(OK, 949)]


def test_a_descriptor_that_is_listed_twice_pays_twice(start):
    server = start(rule("user", 3))
    assert server.admits("user=u", "user=u") == 1
    response = server.ask("user=u", "user=u")
    assert (response.overall_code, sorted(standing(response))) == (OVER, [(OK, 0), (OVER, 0)])


def test_hits_on_the_request_and_on_a_descriptor(start):
    server = start(rule("a", 10), rule("b", 10))
    assert standing(server.ask("a=1", descriptor("b=1", hits=7), hits=3)) == [(OK, 7), (OK, 3)]
    assert standing(server.ask("b=1", hits=3)) == [(OK, 0)]


def test_negative_hits_give_back_no_more_than_was_used(start):
    server = start(rule("a", 5))
    assert server.admits("a=1", times=2, hits=4) == 1
    assert standing(server.ask(descriptor("a=1", hits=2, refund=True))) == [(OK, 0)]
    assert standing(server.ask(descriptor("a=1", hits=3, refund=True))) == [(OK, 2)]
    assert standing(server.ask(descriptor("a=1", refund=True))) == [(OK, 3)]
    assert standing(server.ask(descriptor("a=1", hits=99, refund=True))) == [(OK, 5)]
    assert server.admits("a=1", times=7) == 5


def test_a_limit_on_the_descriptor_applies_to_its_rules_count(start):
    server = start(rule("a", 2))
    assert server.admits("a=1", times=2) == 2
    raised = descriptor("a=1", limit=(5, "YEAR"))
    assert server.admits(raised, times=5) == 3
    assert server.ask(raised).statuses[0].current_limit.requests_per_unit == 5
    assert server.admits("a=2", times=3) == 2


def test_a_limit_on_the_descriptor_needs_no_rule_but_a_domain(start):
    server = start(rule("a", 1, shadow_mode=True), rule("free", limit={"unlimited": True}))
    for entry in ["a=1", "free=1", "unknown=1", "unknown=2"]:
        assert server.admits(descriptor(entry, limit=(3, "MONTH")), times=5) == 3
    own = descriptor("unknown=1", limit=(5, "MONTH"))
    assert server.admits(own, times=2) == 1
    assert server.ask(own).statuses[0].current_limit.unit == Unit.MONTH
    assert server.admits(own, domain="other", times=6) == 6


def test_a_replaced_rule_is_neither_checked_nor_charged(start):
    replaces = {"replaces": [{"name": "usual"}]}
    exempt = rule("staff", limit={"unlimited": True, **replaces})
    server = start(rule("user", 2, {"name": "usual"}), rule("vip", 4, replaces), exempt)
    assert server.admits("user=u", "vip=u", times=6) == 4
    assert server.admits("staff=u", "user=u", times=6) == 6
    assert not server.ask("user=u", "vip=v").statuses[0].HasField("current_limit")
    assert server.admits("user=u", times=3) == 2


def test_a_shadow_rule_counts_and_refuses_nothing(start):
    server = start(rule("trial", 2, shadow_mode=True), rule("live", 3))
    answers = [standing(server.ask("trial=1", "live=1")) for _ in range(3)]
    assert answers == [[(OK, 1), (OK, 2)], [(OK, 0), (OK, 1)], [(OK, 0), (OK, 0)]]
    assert standing(server.ask("trial=2", "live=1")) == [(OK, 1), (OVER, 0)]
    assert server.metric("tidegate_server_hits_total", outcome="shadow") == 1


def test_global_shadow_mode_changes_only_the_overall_code(start):
    server = start(rule("a", 1), SHADOW_MODE="True")
    assert server.admits("a=1", times=3) == 3
    assert standing(server.ask("a=1")) == [(OVER, 0)]
    assert server.metric("tidegate_server_requests_total", answer="shadow") == 3


def test_quotas_refuse_only_when_all_are_used_up(start):
    server = start(rule("a", 1, quota_mode=True), rule("b", 2, quota_mode=True), rule("c", 5))
    answers = [server.ask("a=1", "b=1", "c=1", "unknown=1") for _ in range(3)]
    assert [it.overall_code for it in answers] == [OK, OK, OVER]
    assert [standing(it)[:3] for it in answers] == [
        [(OK, 0), (OK, 1), (OK, 4)],
        [(OVER, 0), (OK, 0), (OK, 3)],
        [(OVER, 0), (OVER, 0), (OK, 2)],
    ]
    assert server.admits("c=1", times=4) == 2
    assert standing(server.ask("a=2", "b=2", "c=1")) == [(OK, 0), (OK, 1), (OVER, 0)]


def test_sparing_still_charges_a_request_that_is_admitted(start):
    quotas = [rule("a", 1, quota_mode=True), rule("b", 3, quota_mode=True)]
    server = start(*quotas, rule("trial", 1, shadow_mode=True), rule("live", 3), **SPARING)
    assert server.admits("a=1", "b=1", times=6) == 3
    assert server.admits("trial=1", "live=1", times=6) == 3


def test_global_quota_mode(start):
    assert start(rule("a", 1), rule("b", 3), QUOTA_MODE="1").admits("a=1", "b=1", times=5) == 3


def test_quotas_of_one_backend_must_all_have_room(serve):
    quotas = [rule("tenant", 1, quota_mode=True), rule("total", 9, quota_mode=True)]
    server = serve(rules(rule("backend_name", descriptors=quotas)))
    of = {it: [descriptor(f"backend_name={it}", f"{q['key']}=x") for q in quotas] for it in "ab"}
    assert server.admits(*of["a"], times=2) == 1
    response = server.ask(*of["a"], *of["b"])
    assert response.overall_code == OK
    assert standing(response) == [(OVER, 0), (OK, 6), (OK, 0), (OK, 8)]
    assert server.admits(*of["a"], *of["b"]) == 0
