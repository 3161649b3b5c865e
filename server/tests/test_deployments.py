"""The server as Istio's sample and Envoy Gateway start it, and behind Envoy.

Only ports, paths and addresses differ from theirs. A server on every interface is reached at
127.0.0.2.
"""

import re

import pytest
from control_plane import resource
from program import PROGRAMS, rule, rules, until
from protocol import OK, descriptor


@pytest.fixture
def start_pod(launch, start_redis, tmp_path):
    """With the variables that both deployments set."""
    (tmp_path / "ratelimit").symlink_to(PROGRAMS / "tidegate-server")
    redis = start_redis()

    def start(**env):
        return launch(
            command=[tmp_path / "ratelimit"],
            PORT="0",
            GRPC_PORT="0",
            LOG_LEVEL="info",
            USE_STATSD="false",
            REDIS_SOCKET_TYPE="tcp",
            REDIS_URL=f"127.0.0.1:{redis.port}",
            RUNTIME_ROOT=tmp_path / "data",
            RUNTIME_SUBDIRECTORY="ratelimit",
            RUNTIME_WATCH_ROOT="false",
            RUNTIME_IGNOREDOTFILES="true",
            **env,
        )

    return start


@pytest.fixture
def mount_rules(tmp_path):
    def mount(text):
        (tmp_path / "data/ratelimit/config").mkdir(parents=True)
        (tmp_path / "data/ratelimit/config/config.yaml").write_text(text)

    return mount


def ignored(server):
    return re.findall(r"(\w+) is not supported", server.log())


def test_istios_sample(start_pod, mount_rules):
    mount_rules(rules(rule("PATH", 1, value="/"), rule("PATH", 100)))
    pods = [start_pod(), start_pod()]
    for pod in pods:
        assert pod.grpc_address.startswith("127.0.0.2:")
        assert pod.http_address.startswith("127.0.0.2:")
        until(pod.is_healthy, "the pod to be ready")
        assert ignored(pod) == ["LOG_LEVEL"] and "can charge or refund any key" in pod.log()
    assert pods[0].admits("PATH=/", times=2) == 1
    gate = descriptor("PATH=/", hits=0)
    until(lambda: pods[1].ask(gate).statuses[0].limit_remaining == 0, "the other pod to know")
    assert pods[1].admits("PATH=/") == 0
    assert "can charge" not in start_pod(TIDEGATE_JSON="false").log()


def test_envoy_gateway(start_pod, start_control_plane, authority):
    plane = start_control_plane(credentials=authority.serving("envoy-gateway"))
    certificate, key = authority.issue("envoy-ratelimit", "IP:127.0.0.2")
    pod = start_pod(
        **plane.env,
        CONFIG_GRPC_XDS_NODE_ID="envoy-ratelimit",
        CONFIG_GRPC_XDS_SERVER_USE_TLS="true",
        CONFIG_GRPC_XDS_CLIENT_TLS_CERT=certificate,
        CONFIG_GRPC_XDS_CLIENT_TLS_KEY=key,
        CONFIG_GRPC_XDS_SERVER_TLS_CACERT=authority.certificate,
        GRPC_SERVER_USE_TLS="true",
        GRPC_SERVER_TLS_CERT=certificate,
        GRPC_SERVER_TLS_KEY=key,
        GRPC_SERVER_TLS_CA_CERT=authority.certificate,
        FORCE_START_WITHOUT_INITIAL_CONFIG="true",
        USE_PROMETHEUS="true",
        PROMETHEUS_ADDR=":0",
        PROMETHEUS_MAPPER_YAML="/etc/statsd-exporter/conf.yaml",
    )
    assert ignored(pod) == ["GRPC_SERVER_TLS_CA_CERT", "LOG_LEVEL", "PROMETHEUS_MAPPER_YAML"]
    addresses = [pod.grpc_address, pod.http_address, pod.prometheus_address]
    assert [it.split(":")[0] for it in addresses] == ["127.0.0.2"] * 3

    route, match, domain = (
        "httproute/default/a/rule/0/match/0/*",
        "rule-0-match-0",
        "default/eg/http",
    )
    limited = rule(route, value=route, descriptors=[rule(match, 3, value=match)])
    assert plane.publish("1", resource(limited, domain=domain)).node.id == "envoy-ratelimit"
    until(lambda: pod.http("/healthcheck")[0] == 200, "the probe to pass")
    asked, channel = descriptor((route, route), (match, match)), pod.connect(authority.trusted_by())
    assert pod.admits(asked, domain=domain, channel=channel, times=5) == 3
    labels = {"domain": domain, "key1": f"{route}_{route}", "key2": f"{match}_{match}"}
    assert pod.metric("ratelimit_service_rate_limit_over_limit_total", **labels) == 2


PAID_AFTERWARDS = """
http_filters:
  - name: envoy.filters.http.ratelimit
    typed_config:
      "@type": type.googleapis.com/envoy.extensions.filters.http.ratelimit.v3.RateLimit
      domain: edge
      rate_limit_service: {grpc_service: {envoy_grpc: {cluster_name: tidegate}}}
  - name: envoy.filters.http.router
    typed_config:
      "@type": type.googleapis.com/envoy.extensions.filters.http.router.v3.Router
route_config:
  virtual_hosts:
    - name: site
      domains: ["*"]
      routes: [{match: {prefix: /}, route: {cluster: site}}]
      typed_per_filter_config:
        envoy.filters.http.ratelimit:
          "@type": type.googleapis.com/envoy.extensions.filters.http.ratelimit.v3.RateLimitPerRoute
          rate_limits:
            - actions: [{request_headers: {header_name: ":path", descriptor_key: PATH}}]
              hits_addend: {number: 0}
            - actions: [{request_headers: {header_name: ":path", descriptor_key: PATH}}]
              hits_addend: {format: "%RESP(x-tokens)%"}
              apply_on_stream_done: true
"""


def test_a_token_budget_behind_envoy_closes(start_pod, mount_rules, start_envoy):
    mount_rules(rules(rule("PATH", 1000), rule("PATH", 600, value="/even")))
    pod = start_pod()
    envoy = start_envoy(pod, PAID_AFTERWARDS)
    served = []
    for path in ["/"] * 6 + ["/even"] * 6:
        if envoy.get(path) == 200:
            served.append(path)
        until(lambda: pod.metric("tidegate_server_hits_total") == 300 * len(served), "the report")
    assert served == ["/"] * 4 + ["/even"] * 3
    assert envoy.get("/") == 429 and pod.ask("PATH=/other").overall_code == OK
