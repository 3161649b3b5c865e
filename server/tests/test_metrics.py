from program import SPARING, rule, rules
from protocol import descriptor

HITS = "tidegate_server_hits_total"


def by(label, server, limiter):
    totals = {}
    for labels, value in server.samples(HITS):
        if labels["limiter"] == limiter:
            totals[labels.get(label)] = totals.get(labels.get(label), 0) + value
    return totals


def test_each_rule_has_its_hits_by_outcome(serve):
    free = rule("free", limit={"unlimited": True})
    server = serve(rules(rule("a", 10), rule("b", 99), rule("idle", 1), free), **SPARING)
    assert server.admits("a=1", "b=1", "free=1", "unknown=1", times=13) == 10
    server.ask(descriptor("a=1", hits=4, refund=True))
    expected = {"ok": 8, "near_limit": 2, "over_limit": 3, "refunded": 4}
    assert by("outcome", server, "edge:a") == expected
    assert by("outcome", server, "edge:b") == {"ok": 10, "over_limit": 0, "uncharged": 3}
    assert by("outcome", server, "edge:idle") == {"ok": 0, "over_limit": 0}
    assert by("outcome", server, "edge:free")["ok"] == 13
    assert server.metric("tidegate_server_requests_total", answer="ok") == 11
    assert server.metric("tidegate_server_requests_total", answer="over_limit") == 3
    assert server.metric("tidegate_server_unmatched_total") == 13
    assert server.metric("tidegate_keys", limiter="edge:a") == 1


def test_values_are_shown_only_where_the_configuration_asks(serve):
    detailed = rule("a", descriptors=[rule("b", 9, detailed_metric=True)])
    some = rule("c", value="x*", value_to_metric=True, descriptors=[rule("d", 9)])
    server = serve(rules(detailed, some, rule("e", 9)))
    server.ask(descriptor("a=1", 'b="\\\n'), descriptor("c=x1", "d=secret"), "e=secret")
    assert by("values", server, "edge:a,b") == {"a=1,b=%22%5C%0A": 1, None: 0}
    assert by("values", server, "edge:c=x*,d") == {"c=x1": 1, None: 0}
    assert "secret" not in server.http("/metrics")[1]


def test_clients_cannot_grow_the_labels_or_the_keys_without_bound(serve):
    server = serve(rules(rule("a", 9, detailed_metric=True)), "--max-keys", 100)
    server.ask("a=" + "x" * 1000)
    for batch in range(6):
        values = [f"{batch}-{number}" for number in range(200)]
        server.ask(*(f"a={value}" for value in values))
        server.ask(*(descriptor((value, "x"), limit=(batch + 1, "DAY")) for value in values))
        server.ask("a=1", domain=f"domain-{batch}")
    shown = by("values", server, "edge:a")
    assert (len(shown), shown[None]) == (1001, 201)
    assert {labels["limiter"] for labels, _ in server.samples(HITS)} == {"edge:a", "edge@day"}
    assert [keys <= 120 for _, keys in server.samples("tidegate_keys")] == [True, True]


def test_prometheus_has_a_port_of_its_own_with_the_other_services_names(serve):
    deep = rule("b", value="x", descriptors=[rule("c", descriptors=[rule(it, 1) for it in "de"])])
    text = rules(rule("a", 10), deep, rule("trial", 1, shadow_mode=True, detailed_metric=True))
    env = {"USE_PROMETHEUS": "true", "PROMETHEUS_ADDR": "127.0.0.1:0"}
    server = serve(text, **env)
    server.admits("a=1", times=13)
    server.admits(*(descriptor("b=x", "c=1", f"{it}=1") for it in "de"), "trial=u,1", times=2)
    server.reload("domain:", "keeping the old rules")

    def of_rule(**labels):
        names = ["total_hits", "within_limit", "near_limit", "over_limit", "shadow_mode"]
        metrics = [f"ratelimit_service_rate_limit_{name}_total" for name in names]
        return [server.metric(metric, domain="edge", **labels) for metric in metrics]

    assert of_rule(key1="a") == [13, 10, 2, 3, 0]
    assert of_rule(key1="b_x", key2="c") == [4, 2, 2, 2, 0]
    assert of_rule(key1="trial_u,1") == [2, 1, 1, 1, 1]
    lines = server.http("/metrics", address=server.prometheus_address)[1].splitlines()
    assert {
        'ratelimit_service_rate_limit_over_limit{domain="edge",key1="a"} 3',
        'ratelimit_service_total_requests{grpc_method="ShouldRateLimit"} 15',
        'ratelimit_service_response_time_seconds_count{grpc_method="ShouldRateLimit"} 15',
        "ratelimit_service_config_load_success 1",
        "ratelimit_service_config_load_error 1",
    } <= set(lines)
    assert server.metric("ratelimit_service_response_time_seconds_bucket", le="+Inf") == 15
    assert server.http("/json", "{}", address=server.prometheus_address)[0] == 405

    moved = serve(text, **env, PROMETHEUS_PATH="/stats/{all}")
    paths = ["/stats/{all}", "/metrics"]
    assert [moved.http(it, address=moved.prometheus_address)[0] for it in paths] == [200, 404]
