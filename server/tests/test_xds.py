"""Rules from a control plane."""

import time

import grpc
import pytest
from certificates import Authority
from control_plane import TYPE_URL, resource
from google.protobuf import json_format
from program import free_port, rule, run, until
from protocol import OK, OVER, descriptor, standing

PORTS = ("--grpc", "127.0.0.1:0", "--http", "127.0.0.1:0")


@pytest.fixture
def plane(start_control_plane):
    return start_control_plane()


def test_it_is_not_ready_before_it_has_rules(launch, plane):
    server = launch(
        *PORTS,
        **plane.env,
        CONFIG_GRPC_XDS_NODE_ID="limits",
        CONFIG_GRPC_XDS_NODE_METADATA="zone=a=1,tier=b",
        CONFIG_GRPC_XDS_CLIENT_ADDITIONAL_HEADERS="Authorization:Bearer a:b,x-team:c",
    )
    [first] = until(lambda: plane.requests, "the first request")
    assert (first.node.id, first.type_url, first.version_info) == ("limits", TYPE_URL, "")
    assert dict(first.node.metadata) == {"zone": "a=1", "tier": "b"}
    assert {"authorization": "Bearer a:b", "x-team": "c"}.items() <= plane.headers.items()
    assert server.http("/healthcheck") == (503, "no rules have been loaded yet")
    with pytest.raises(grpc.RpcError, match="no rules have been loaded yet"):
        server.ask("a=1")

    answer = plane.publish("1", resource(rule("a", 2)))
    assert (answer.version_info, answer.HasField("error_detail")) == ("1", False)
    assert server.admits("a=1", times=3) == 2
    until(server.is_healthy, "the server to be ready")


def test_each_field_means_what_it_does_in_a_file(launch, plane):
    server = launch(*PORTS, **plane.env, RESPONSE_DYNAMIC_METADATA="true")
    metadata = {"to": "b", "tags": {"a": [1.5, True, None]}}
    edge = resource(
        rule("path", value="/a*", descriptors=[rule("user", 1, {"name": "usual"})]),
        rule("staff", limit={"unlimited": True, "replaces": [{"name": "usual"}]}),
        rule("trial", 1, shadow_mode=True, detailed_metric=True),
        rule("first", 0, quota_mode=True),
        rule("second", 1, quota_mode=True, metadata=metadata),
    )
    plane.publish("1", edge, resource(rule("a", 1), domain="other"))
    user = descriptor("path=/ab", "user=u")
    assert [server.admits(*it, times=2) for it in [[user], [user, "staff=1"]]] == [1, 2]
    assert server.admits("trial=x", times=2) == 2
    assert server.metric("tidegate_server_hits_total", values="trial=x", outcome="shadow") == 1
    response = server.ask("first=1", "second=1")
    assert (response.overall_code, standing(response)) == (OK, [(OVER, 0), (OK, 0)])
    assert json_format.MessageToDict(response)["dynamicMetadata"]["metadata"] == metadata
    assert server.admits("a=1", domain="other", times=2) == 1
    assert "has no effect" not in server.log()


def test_bad_rules_are_rejected_and_the_old_ones_stay(launch, plane):
    server = launch(*PORTS, **plane.env)
    plane.publish("good", resource(rule("a", 5)))
    until(server.is_healthy, "the server to be ready")
    assert server.admits("a=1", times=2) == 2
    nested = rule("a", value="1", descriptors=[rule("b", limit={"requests_per_unit": 1})])
    for version, (resources, cause) in enumerate(
        [
            ([resource(nested)], "or `unlimited: true` (in `a=1,b`)"),
            ([resource(rule("a", 1, {"unit": 99}))], "resource `for-edge`: unknown unit `99`"),
            ([resource(rule("a", 1), rule("a", 2))], "`a` is already at"),
            ([resource(), resource()], "the domain `edge` is already at"),
            ([resource(domain="")], "needs a `domain`"),
            ([{"type_url": TYPE_URL, "value": b"\xff"}], "not a RateLimitConfig"),
            ([{"type_url": "other", "value": b""}], "`other`, not a RateLimitConfig"),
        ]
    ):
        answer = plane.publish(str(version), *resources)
        assert answer.version_info == "good" and cause in answer.error_detail.message
        assert cause in server.log() and server.metric("tidegate_server_config_stale") == 1
    assert server.admits("a=1") == 1 and server.is_healthy()
    assert plane.publish("mended", resource(rule("a", 4))).version_info == "mended"
    assert server.admits("a=1", times=3) == 1
    assert server.metric("tidegate_server_config_stale") == 0
    assert plane.publish("none").version_info == "none"
    assert server.admits("a=1", times=3) == 3 and server.is_healthy()


def test_a_rejection_is_no_loop_and_is_logged_once(launch, plane):
    plane.repeats_what_is_rejected = True
    server, started = launch(*PORTS, **plane.env), time.monotonic()
    plane.publish("1", resource(domain=""))
    until(lambda: len(plane.answers_to("1")) > 1, "a second rejection")
    assert len(plane.answers_to("1")) <= 1 + time.monotonic() - started
    assert server.log().count("needs a `domain`") == 1 and not server.is_healthy()


def test_it_reconnects_and_takes_a_version_that_is_used_again(launch, start_control_plane):
    plane = start_control_plane(port=free_port())
    plane.stop()
    server = launch(*PORTS, **plane.env, XDS_CLIENT_BACKOFF_MAX_INTERVAL="50ms")
    until(lambda: "no rules from the control plane" in server.log(), "the failure")
    for limit in [2, 5]:
        again = start_control_plane(port=plane.port)
        again.publish("1", resource(rule("a", limit)))
        until(server.is_healthy, "the server to be ready")
        again.stop()
        assert server.admits(f"a={limit}", times=9) == limit and server.is_healthy()


def test_a_silent_control_plane_has_no_rules_only_if_a_start_is_forced(launch, plane):
    patient = launch(*PORTS, **plane.env)
    forced = launch(*PORTS, **plane.env, FORCE_START_WITHOUT_INITIAL_CONFIG="true")
    assert not forced.is_healthy()
    until(lambda: "has sent no rules" in forced.log(), "the server to give up")
    until(forced.is_healthy, "the server to be ready")
    assert not patient.is_healthy()
    plane.publish("1", resource(rule("a", 0)))
    until(lambda: not forced.admits("a=1"), "the rules")


def test_a_control_plane_that_is_not_trusted_gives_no_rules(
    launch, start_control_plane, authority, tmp_path
):
    plane = start_control_plane(credentials=authority.serving("plane"))
    certificate, key = authority.issue("client")
    env = plane.env | {
        "CONFIG_GRPC_XDS_SERVER_USE_TLS": "true",
        "CONFIG_GRPC_XDS_SERVER_TLS_CACERT": authority.certificate,
        "CONFIG_GRPC_XDS_CLIENT_TLS_CERT": certificate,
        "CONFIG_GRPC_XDS_CLIENT_TLS_KEY": key,
    }
    for wrong, cause in [
        ({"CONFIG_GRPC_XDS_SERVER_TLS_SAN": "other"}, "not valid for name"),
        (
            {"CONFIG_GRPC_XDS_SERVER_TLS_CACERT": Authority(tmp_path / "b").certificate},
            "invalid peer",
        ),
    ]:
        server = launch(*PORTS, **env | wrong)
        until(lambda server=server, cause=cause: cause in server.log(), cause)
    assert plane.requests == []
    server = launch(*PORTS, **env, CONFIG_GRPC_XDS_SERVER_TLS_SAN="plane")
    plane.publish("1", resource(rule("a", 2)))
    assert server.admits("a=1", times=3) == 2


@pytest.mark.parametrize(
    ("env", "cause"),
    [
        ({}, "--check reads files"),
        ({"CONFIG_GRPC_XDS_SERVER_URL": "plane"}, "must be `host:port`"),
        ({"CONFIG_GRPC_XDS_CLIENT_ADDITIONAL_HEADERS": "hush"}, "must be `name:value` pairs"),
        (
            {"CONFIG_GRPC_XDS_SERVER_USE_TLS": "1", "CONFIG_GRPC_XDS_CLIENT_TLS_KEY": "a"},
            "set both",
        ),
        (
            {"CONFIG_GRPC_XDS_SERVER_USE_TLS": "1", "CONFIG_GRPC_XDS_SERVER_TLS_CACERT": "a"},
            "use a for",
        ),
    ],
)
def test_a_bad_variable_is_named(env, cause):
    done = run("tidegate-server", "--check", env={"CONFIG_TYPE": "GRPC_XDS_SOTW", **env})
    assert done.returncode == 1 and cause in done.stderr and "hush" not in done.stderr
