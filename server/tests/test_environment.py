"""The variables of envoyproxy/ratelimit, and TLS. Every address is one that the test has set up."""

import contextlib
import shutil
import subprocess

import grpc
import pytest
import redis as redis_client
from certificates import Authority
from program import free_port, rule, rules, run, until

EXACT = rules(rule("a", 2, {"mode": "strict"}))
PLAIN = rules(rule("a", 2))


def assert_counts_in(redis, server):
    assert server.admits("a=1", times=2) == 2
    assert redis.count("*") == 2
    assert server.admits("a=1") == 0


@pytest.fixture
def fails(tmp_path):
    """The message of a server that must not start."""

    def fails(*arguments, **env):
        (tmp_path / "rules.yaml").write_text(PLAIN)
        config = ("--config", tmp_path / "rules.yaml")
        done = run(
            "tidegate-server", *config, *arguments, env={"PORT": "0", "GRPC_PORT": "0"} | env
        )
        assert done.returncode == 1
        return done.stderr

    return fails


def test_it_listens_on_loopback_unless_told_otherwise(serve, launch):
    server = serve(PLAIN)
    assert [it[:10] for it in (server.grpc_address, server.http_address)] == ["127.0.0.1:"] * 2
    env = {"GRPC_HOST": "127.0.0.2", "GRPC_PORT": "0", "HOST": "127.0.0.3", "PORT": "0"}
    moved = launch("--config", server.config, "--http", "127.0.0.4:0", **env)
    assert (moved.grpc_address[:10], moved.http_address[:10]) == ("127.0.0.2:", "127.0.0.4:")


def test_an_address_in_use_is_named(serve, fails):
    address = serve(PLAIN).grpc_address
    assert f"cannot listen for gRPC on `{address}`" in fails("--grpc", address)


def test_with_no_redis_url_it_counts_in_memory_and_says_so(serve):
    server = serve(PLAIN, REDIS_SOCKET_TYPE="unix")
    assert "REDIS_URL is not, so counts stay in memory" in server.log()
    assert "store: memory://" in server.log()


def test_a_mode_with_no_store_stops_the_start(tmp_path):
    (tmp_path / "rules.yaml").write_text(EXACT)
    done = run("tidegate-server", "--config", tmp_path, "--grpc", 0, "--http", 0)
    assert done.returncode == 1 and "the `mode` of the rule `edge:a` needs a store" in done.stderr


@pytest.mark.parametrize("user", ["", "app:"])
@pytest.mark.parametrize("scheme", ["", "redis://"])
def test_redis_with_a_login(serve, start_redis, scheme, user):
    password = "p@ss/w%41rd+&?#"
    redis = start_redis("--user", "app", "on", f">{password}", "~*", "+@all", password=password)
    address = f"{scheme}127.0.0.1:{redis.port}"
    server = serve(
        EXACT, REDIS_SOCKET_TYPE="tcp", REDIS_URL=address, REDIS_AUTH=f"{user}{password}\n"
    )
    assert_counts_in(redis, server)
    assert "p@ss" not in server.log() and "p%40ss" not in server.log()


def test_a_wrong_password_stops_the_start(start_redis, fails):
    address = f"127.0.0.1:{start_redis(password='right').port}"
    message = fails("--timeout", "60s", REDIS_URL=address, REDIS_AUTH="mistaken")
    assert "password" in message and "mistaken" not in message


def test_redis_on_a_unix_socket(serve, start_redis, tmp_path_factory):
    socket = tmp_path_factory.mktemp("unix") / "redis.sock"
    assert_counts_in(start_redis("--unixsocket", socket), serve(EXACT, REDIS_URL=socket))


def test_redis_cluster(serve, start_redis):
    redis = start_redis("--cluster-enabled", "yes", "--cluster-port", free_port())
    redis.client.execute_command("CLUSTER ADDSLOTS", *range(16384))
    until(lambda: redis.client.cluster("info")["cluster_state"] == "ok", "the cluster")
    assert_counts_in(redis, serve(EXACT, REDIS_TYPE="CLUSTER", REDIS_URL=f"127.0.0.1:{redis.port}"))
    as_urls = serve(EXACT, REDIS_TYPE="cluster", REDIS_URL=f"{redis.url},{redis.url}")
    assert [as_urls.admits(it) for it in ["a=1", "a=2"]] == [0, 1]


def test_redis_sentinel(serve, start_redis, tmp_path, running):
    redis, port, config = start_redis(password="primary"), free_port(), tmp_path / "sentinel.conf"
    lines = [f"port {port}", "bind 127.0.0.1", "requirepass watch", f"dir {tmp_path}"]
    lines += [f"sentinel monitor main 127.0.0.1 {redis.port} 1", "sentinel auth-pass main primary"]
    config.write_text("\n".join(lines) + "\n")
    sentinel = subprocess.Popen(
        [redis._command[0], config, "--sentinel"], stdout=subprocess.DEVNULL
    )
    running.enter_context(sentinel)
    running.callback(sentinel.kill)

    def answers():
        with contextlib.suppress(redis_client.ConnectionError):
            return redis_client.Redis("127.0.0.1", port, password="watch", retry=None).ping()

    until(answers, "the sentinel")
    for number, (address, env) in enumerate(
        [
            (f"main, 127.0.0.1:{port}", {"REDIS_SENTINEL_AUTH": "watch"}),
            (f"main,redis://127.0.0.1:{port}/0,127.0.0.1:{port}", {"REDIS_SENTINEL_AUTH": "watch"}),
            (f"main,redis://:w%61tch@127.0.0.1:{port}", {}),
            (f"redis+sentinel://127.0.0.1:{port}/main", {"REDIS_SENTINEL_AUTH": "watch"}),
        ]
    ):
        server = serve(EXACT, REDIS_TYPE="sentinel", REDIS_URL=address, REDIS_AUTH="primary", **env)
        assert server.admits(f"a={number}", times=2) == 2
        assert redis.count("*") == 2 * (number + 1)


def test_the_store_argument_comes_first(serve, start_redis):
    chosen, other = start_redis(), start_redis()
    assert_counts_in(chosen, serve(EXACT, "--store", chosen.url, REDIS_URL=other.url))
    assert other.client.dbsize() == 0


def test_check_does_not_reach_the_store(start_redis, tmp_path):
    redis, config = start_redis(), tmp_path / "rules.yaml"
    config.write_text(EXACT)
    before = redis.client.info()["total_connections_received"]
    assert (
        run("tidegate-server", "--check", "--config", config, "--store", redis.url).returncode == 0
    )
    assert redis.client.info()["total_connections_received"] == before


def test_an_unsupported_variable_is_warned_of_by_name(serve):
    unsupported = {
        "PROMETHEUS_MAPPER_YAML": "/etc/mapping.yaml",
        "REDIS_PERSECOND_AUTH": "hush",
        "USE_STATSD": "1",
    }
    harmless = {"BACKEND_TYPE": "redis", "TRACING_ENABLED": "false", "RUNTIME_WATCH_ROOT": "false"}
    links = {"REDIS_SERVICE_HOST": "a", "REDIS_PORT_6379_TCP": "b"}
    *warnings, _ = serve(PLAIN, **unsupported, **harmless, **links).log().splitlines()
    assert warnings == [
        f"tidegate-server: {it} is not supported, and is ignored" for it in unsupported
    ]


def test_a_calendar_month(tmp_path):
    (tmp_path / "rules.yaml").write_text(rules(rule("a", 5, {"unit": "month"})))
    for value, rate in [("false", "5/30 days"), ('"true"\r', "5/month")]:
        env = {"USE_CALENDAR_MONTH_RATE_LIMIT": value}
        assert rate in run("tidegate-server", "--check", "--config", tmp_path, env=env).stdout


@pytest.mark.parametrize(
    ("env", "cause"),
    [
        ({"SHADOW_MODE": "maybe"}, "SHADOW_MODE must be true or false"),
        ({"GRPC_PORT": "http"}, "GRPC_PORT must be a port number"),
        ({"REDIS_URL": "main", "REDIS_TYPE": "ring"}, "REDIS_TYPE must be"),
        ({"REDIS_URL": "main", "REDIS_TYPE": "sentinel"}, "and then the sentinels"),
        (
            {"LIMIT_RESPONSE_HEADERS_ENABLED": "1", "LIMIT_RESET_HEADER": "a b"},
            "LIMIT_RESET_HEADER",
        ),
        ({"CONFIG_TYPE": "etcd"}, "CONFIG_TYPE must be FILE or GRPC_XDS_SOTW"),
        ({"GRPC_MAX_CONNECTION_AGE": "30"}, "GRPC_MAX_CONNECTION_AGE must be a time"),
        ({"USE_PROMETHEUS": "true", "PROMETHEUS_ADDR": "metrics"}, "PROMETHEUS_ADDR must be"),
        ({"TIDEGATE_JSON_TOKEN": " "}, "TIDEGATE_JSON_TOKEN is empty"),
        ({"GRPC_SERVER_USE_TLS": "true"}, "needs GRPC_SERVER_TLS_CERT"),
        ({"GRPC_SERVER_USE_TLS": "1", "GRPC_CLIENT_TLS_SAN": "a"}, "needs GRPC_"),
    ],
)
def test_a_bad_variable_is_named(fails, env, cause):
    assert cause in fails("--check", **env)


def test_with_no_configuration_it_says_what_to_give():
    assert "give --config, or set RUNTIME_ROOT" in run("tidegate-server", "--check").stderr


@pytest.fixture
def tls(authority):
    certificate, key = authority.issue("server")
    return {
        "GRPC_SERVER_USE_TLS": "1",
        "GRPC_SERVER_TLS_CERT": certificate,
        "GRPC_SERVER_TLS_KEY": key,
    }


def gets_through(server, credentials):
    try:
        return server.admits("unlimited=1", channel=server.connect(credentials)) == 1
    except grpc.RpcError as error:
        assert error.code() == grpc.StatusCode.UNAVAILABLE
        return False


def test_tls_with_a_certificate_that_is_renewed_in_place(serve, authority, tls, tmp_path):
    server = serve(PLAIN, **tls)
    assert gets_through(server, authority.trusted_by())
    assert not gets_through(server, None)
    renewed = Authority(tmp_path / "renewed")
    certificate, key = renewed.issue("server")
    shutil.copy(certificate, tls["GRPC_SERVER_TLS_CERT"])

    def has_kept_the_old():
        assert gets_through(server, authority.trusted_by())
        return "keeping the old certificates" in server.log()

    until(has_kept_the_old, "the key to be found wrong")
    shutil.copy(key, tls["GRPC_SERVER_TLS_KEY"])
    until(lambda: gets_through(server, renewed.trusted_by()), "the new certificate")


def test_client_certificates(serve, authority, tls, tmp_path):
    stranger = Authority(tmp_path / "theirs").issue("envoy")
    clients = [authority.issue("envoy"), authority.issue("other"), stranger, ()]
    tls["GRPC_CLIENT_TLS_CACERT"] = authority.certificate
    for env, admitted in [({}, 2), ({"GRPC_CLIENT_TLS_SAN": "envoy"}, 1)]:
        server = serve(PLAIN, **tls, **env)
        results = [gets_through(server, authority.trusted_by(client)) for client in clients]
        assert results == [True] * admitted + [False] * (4 - admitted)


def test_bad_tls_files_are_named(fails, tls):
    swapped = tls | {"GRPC_SERVER_TLS_CERT": tls["GRPC_SERVER_TLS_KEY"]}
    assert "server.key for TLS: it has no PEM certificate" in fails("--check", **swapped)


def test_certificates_without_the_switch_are_warned_of(serve, tls):
    assert "gRPC is in clear" in serve(PLAIN, **tls | {"GRPC_SERVER_USE_TLS": "false"}).log()


def test_redis_over_tls(serve, start_redis, authority):
    port, (certificate, key) = free_port(), authority.issue("redis", "DNS:elsewhere")
    files = ("--tls-cert-file", certificate, "--tls-key-file", key)
    redis = start_redis("--tls-port", port, *files, "--tls-ca-cert-file", authority.certificate)
    certificate, key = authority.issue("client")
    server = serve(
        EXACT,
        REDIS_URL=f"127.0.0.1:{port}",
        REDIS_TLS="true",
        REDIS_TLS_CACERT=authority.certificate,
        REDIS_TLS_CLIENT_CERT=certificate,
        REDIS_TLS_CLIENT_KEY=key,
        REDIS_TLS_SKIP_HOSTNAME_VERIFICATION="true",
    )
    assert_counts_in(redis, server)
