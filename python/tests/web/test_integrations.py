"""One contract, kept by every integration on its real server."""

import json
from pathlib import Path

import pytest
from servers import Redis, WebServer, until
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

UVICORN = ("uvicorn", "--fd", "{fd}", "--no-proxy-headers", "--factory", "applications:{app}")
GUNICORN = ("gunicorn", "--bind", "fd://{fd}", "applications:{app}()")
SERVERS = {
    "asgi_app": UVICORN,
    "fastapi_app": UVICORN,
    "async_django_app": UVICORN,
    "wsgi_app": GUNICORN,
    "flask_app": GUNICORN,
    "django_app": GUNICORN,
    "drf_app": GUNICORN,
}


@pytest.fixture(scope="module", params=SERVERS)
def server(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    redis = Redis(folder)
    redis.stop()
    env = {"PYTHONPATH": str(Path(__file__).parent), "STOPPED_REDIS": redis.url}
    command = [word.replace("{app}", request.param) for word in SERVERS[request.param]]
    server = WebServer(folder, *command, env=env)
    yield server
    server.stop()
    assert "Traceback" not in server.log(), server.log()


def passed(server, paths, headers=None):
    statuses = [server.get(path, headers)[0] for path in paths]
    assert set(statuses) <= {200, 429}, server.log()
    return statuses.count(200)


def figures(headers):
    return [headers.get_all(f"X-RateLimit-{name}") for name in ("Limit", "Remaining")]


def test_retry_after_is_rounded_up_and_absent_on_a_200(server):
    status, headers, _ = server.get("/slow/1")
    assert (status, headers["Retry-After"], headers["X-RateLimit-Reset"]) == (200, None, "10")
    for milliseconds, expected in [(400, "10"), (9500, "1")]:
        server.get(f"/open/advance-{milliseconds}")
        status, headers, body = server.get("/slow/1")
        assert (status, headers.get_all("Retry-After")) == (429, [expected])
        assert figures(headers) == [["1"], ["0"]]
        assert b"Too many requests. The limit is 1/10 seconds." in body


def test_forwarded_for_from_an_untrusted_peer_is_ignored_with_one_warning(server):
    forged = [{"X-Forwarded-For": f"192.0.2.{n}"} for n in range(6)]
    assert sum(passed(server, ["/direct/1"], headers) for headers in forged) == 3
    warning = "X-Forwarded-For from 127.0.0.1 is ignored"
    assert until(lambda: server.log().count(warning), "the logging thread's line") == 1


def test_a_client_behind_a_trusted_proxy_has_one_key(server):
    for first, second in [("2001:db8::1", "2001:db8::2"), ("::ffff:192.0.2.1", "192.0.2.1")]:
        assert server.get("/proxied/1", {"X-Forwarded-For": first})[0] == 200
        assert server.get("/proxied/1", {"X-Forwarded-For": f"caf\xe9, {second}"})[0] == 429


def test_a_route_of_an_included_router_is_one_allowance_for_all_its_ids(server):
    assert passed(server, [f"/items/{n}" for n in range(80)]) == 60


def test_handlers_with_one_name_have_an_allowance_each(server):
    assert [passed(server, [path] * 7) for path in ("/first/1", "/second/1")] == [5, 5]


def test_a_missing_or_empty_key_is_limited_by_address(server):
    assert passed(server, ["/users/1"] * 3) == 2
    assert passed(server, ["/users/1"], {"X-User": ""}) == 0
    assert passed(server, ["/users/1"] * 3, {"X-User": "fern"}) == 2


def test_the_headers_show_what_is_left_of_the_day(server):
    assert figures(server.get("/day/1")[1]) == [["1000"], ["4"]]


def test_a_stream_and_a_dict_arrive_whole_with_the_headers(server):
    _, headers, body = server.get("/open/stream")
    assert (body, figures(headers)[0]) == (b"one two three", ["1000"])
    _, headers, body = server.get("/open/7")
    assert (json.loads(body), figures(headers)[0]) == ({"item": "7"}, ["1000"])


def test_stacked_limits_show_the_tightest_once(server):
    assert figures(server.get("/stacked-loose/1")[1]) == [["10"], ["9"]]
    assert figures(server.get("/stacked-tight/1")[1]) == [["2"], ["1"]]
    server.get("/stacked-tight/1")
    status, headers, _ = server.get("/stacked-tight/1")
    assert (status, figures(headers)) == (429, [["2"], ["0"]])
    assert headers.get_all("Retry-After") == ["30"]


def test_the_limiter_can_be_chosen_per_request(server):
    assert [passed(server, ["/plans/1"] * 4, {"X-Plan": p}) for p in ("free", "pro")] == [1, 3]


def test_each_request_can_bring_its_own_rate(server):
    assert [passed(server, ["/rates/1"] * 4, {"X-Rate": f"{n}/month"}) for n in (2, 3)] == [2, 1]
    headers = server.get("/rates/1", {"X-Rate": f"{10**13}/month"})[1]
    assert figures(headers) == [[str(10**13)], [str(10**13 - 4)]]


def test_stacked_rates_of_one_limiter_charge_once_and_each_applies(server):
    assert figures(server.get("/stacked-customer/1")[1]) == [["4"], ["3"]]
    assert passed(server, ["/stacked-customer/1"] * 3) == 3
    status, headers, _ = server.get("/stacked-customer/1")
    assert (status, figures(headers), headers["Retry-After"]) == (429, [["4"], ["0"]], "75")


def test_costs_are_charged_and_one_that_never_fits_says_so(server):
    status, _, body = server.get("/costly/1", {"X-Cost": "11"})
    assert status == 429 and b"ever allows" in body
    assert passed(server, ["/costly/1"] * 3, {"X-Cost": "5"}) == 2


def test_exempt_requests_are_not_checked(server):
    for path, sent in [("/paths/health", {}), ("/staff/1", {"X-Staff": "1"})]:
        status, headers, _ = server.get(path, sent)
        assert (status, figures(headers)) == (200, [None, None])
    assert passed(server, ["/paths/healthy", "/staff/1"]) == 0


def test_exempt_paths_are_patterns(server):
    assert passed(server, ["/static/site.css", "/item/7"]) == 2


def test_preflights_have_an_allowance_of_their_own(server):
    asking = {"Origin": "https://a.example", "Access-Control-Request-Method": "POST"}
    assert [server.get("/cors/1", asking, "OPTIONS")[0] for _ in range(5)] == [200] * 4 + [429]
    assert server.get("/cors/1", {"Origin": "https://a.example"}, "OPTIONS")[0] == 200
    assert passed(server, ["/cors/1"] * 4, asking) == 3


def test_only_the_methods_named_are_checked_and_get_covers_head(server):
    def statuses(path, *methods):
        return [server.get(path, method=method)[0] for method in methods]

    assert statuses("/writes/1", "GET", "POST", "GET", "POST") == [200, 200, 200, 429]
    assert statuses("/reads/1", "POST", "GET", "HEAD", "POST") == [200, 200, 429, 200]


@pytest.mark.parametrize(
    ("path", "free", "paid"), [("failures", 200, 401), ("successes", 503, 201)]
)
def test_refund_if_counts_only_some_responses(server, path, free, paid):
    answers = [server.get(f"/{path}/status-{code}") for code in (free, paid, free, paid, free)]
    assert [status for status, _, _ in answers] == [free, paid, free, paid, 429]
    assert [figures(headers)[1] for _, headers, _ in answers] == [[left] for left in "21100"]


def test_an_ipv6_prefix_groups_the_clients_behind_a_loopback_proxy(server):
    clients = ["2001:db8:1:1::1", "2001:db8:1:2::1", "2001:db8:2::1"]
    assert [passed(server, ["/wide/1"], {"X-Forwarded-For": it}) for it in clients] == [1, 0, 1]


def test_a_blocked_client_is_told_the_time_left(server):
    status, headers, body = server.get("/blocked/1")
    assert (status, headers.get_all("Retry-After")) == (429, ["3000"]) and b"blocked" in body


def test_a_ban_outlasts_the_window_and_refusals_do_not_extend_it(server):
    assert server.get("/banning/1")[0] == 200
    for left in ("900", "600", "300"):
        status, headers, _ = server.get("/banning/1")
        assert (status, headers.get_all("Retry-After")) == (429, [left])
        server.get("/open/advance-300000")
    assert server.get("/banning/1")[0] == 200


def test_a_key_can_be_a_uuid_or_an_address(server):
    for path, keys in [("/uuid/1", ["a" * 32, "b" * 32]), ("/ip/1", ["192.0.2.1", "2001:db8::1"])]:
        assert [passed(server, [path] * 2, {"X-Id": key}) for key in keys] == [1, 1]


def test_a_policy_under_a_second_states_the_real_rate(server):
    assert server.get("/brief/1")[1]["RateLimit-Policy"] == '"default";q=100;w=1'


def test_a_custom_refusal_gets_the_status_and_headers(server):
    server.get("/custom/1")
    status, headers, body = server.get("/custom/1")
    assert (status, headers.get_all("Retry-After"), body) == (429, ["60"], b"over_limit")


def test_the_ietf_fields_keep_a_name_inside_its_string(server):
    headers = server.get("/ietf/1")[1]
    assert headers.get_all("RateLimit") == ['"a%22%0D%0Ab";r=59;t=1']
    assert headers.get_all("RateLimit-Policy") == ['"a%22%0D%0Ab";q=60;w=60']
    assert figures(headers) == [None, None]


def test_a_dry_run_shows_clients_nothing(server):
    for _ in range(2):
        status, headers, _ = server.get("/dry/1")
        assert (status, headers["Retry-After"], figures(headers)) == (200, None, [None, None])


def test_a_refusal_because_the_store_is_down_is_a_503(server):
    status, headers, _ = server.get("/down/1")
    assert (status, headers["Retry-After"], figures(headers)) == (503, "1", [None, None])


@pytest.mark.parametrize("server", ["asgi_app", "fastapi_app"], indirect=True)
def test_websocket_handshakes_are_limited(server):
    url = f"ws://127.0.0.1:{server.port}/sockets/1"
    with connect(url, proxy=None, open_timeout=60):
        pass
    with pytest.raises(InvalidStatus) as refusal, connect(url, proxy=None, open_timeout=60):
        pass
    assert refusal.value.response.status_code == 429
    assert refusal.value.response.headers["Retry-After"] == "60"
