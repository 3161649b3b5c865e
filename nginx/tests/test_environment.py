"""Workers see the variables that the library reads, although nginx clears their environment."""

import select
import subprocess

import pytest
from nginx_server import receive
from servers import Redis, free_port, until


def zone(url):
    return f"""
        tidegate_req_zone $arg_key zone=api:1m rate=5/366days store={url} timeout=60s;
        server {{ LISTEN;
            location / {{ tidegate_req zone=api; SERVE; }}
            location /free {{ SERVE; }} }}"""


@pytest.mark.parametrize("variable", ["K_SERVICE", "VERCEL"])
def test_on_a_freezing_platform_each_request_asks_redis(nginx, redis, monkeypatch, variable):
    monkeypatch.delenv("KUBERNETES_SERVICE_HOST", raising=False)
    monkeypatch.setenv(variable, "1")
    server = nginx(zone(redis.url)).start()
    assert server.get("/?key=a").status == 200
    with redis.frozen():
        waiting = server.send("/?key=a")
        assert server.statuses(3, "/free") == [200] * 3
        assert select.select([waiting], [], [], 0)[0] == []
    assert receive(waiting).status == 200


def test_workers_trust_ssl_cert_file(nginx, worker_folder, monkeypatch):
    def issue(name, *options):
        command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes"
        files = ["-subj", f"/CN={name}", "-keyout", f"{name}.key", "-out", f"{name}.crt"]
        subprocess.run([*command.split(), *files, *options], cwd=worker_folder, check=True)

    issue("ca")
    extensions = ["-addext", "basicConstraints=CA:FALSE", "-addext", "subjectAltName=IP:127.0.0.1"]
    issue("server", "-CA", "ca.crt", "-CAkey", "ca.key", *extensions)
    port = free_port()
    tls = ["--tls-port", port, "--tls-auth-clients", "no"]
    tls += ["--tls-cert-file", worker_folder / "server.crt"]
    redis = Redis(worker_folder, *tls, "--tls-key-file", worker_folder / "server.key")
    try:
        monkeypatch.setenv("SSL_CERT_FILE", str(worker_folder / "ca.crt"))
        server = nginx(zone(f"rediss://127.0.0.1:{port}")).start()
        assert server.admitted(2, "/?key=a") == 2
        until(lambda: redis.count("api") or "certificate" in server.log(), "the counts")
        assert "certificate" not in server.log()
        server.stop()
    finally:
        redis.stop()


def test_workers_see_the_variable_that_secret_env_names(nginx, monkeypatch):
    monkeypatch.setenv("GOSSIP_SECRET", "s" * 32)
    server = nginx(zone("gossip://127.0.0.1:0?secret_env=GOSSIP_SECRET&early_sends=true")).start()
    assert server.admitted(9, "/?key=a") == 5
    server.stop()
    assert "cannot join" not in server.log()
