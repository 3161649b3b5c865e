"""The manual's nginx examples, with the test's addresses and paths in place of theirs."""

import re
import shlex
import subprocess
from pathlib import Path

from servers import free_port

ROOT = Path(__file__).parents[2]
GUIDE = (ROOT / "docs/guides/use-nginx.md").read_text()
PAGES = GUIDE + (ROOT / "docs/reference/nginx.md").read_text()
LOAD, FIRST, PLANS = re.findall(r"```nginx\n(.*?)```", PAGES, re.DOTALL)
INSTALL, OPERATE = re.findall(r"```bash\n(.*?)```", PAGES, re.DOTALL)


def local(example, store):
    """The client is 192.0.2.1, and the application answers 204."""
    port = free_port()
    client = "set_real_ip_from 127.0.0.1;"
    application = f"server {{ listen 127.0.0.1:{port}; return 204; }}"
    example = example.replace("listen 80", "LISTEN").replace(":8000", f":{port}")
    return client + application + example.replace("store=redis://127.0.0.1", store)


def test_the_first_example_limits_a_client(nginx, redis):
    server = nginx(local(FIRST, f"store={redis.url}")).start()
    responses = [server.get("/api/").status for _ in range(200)]
    assert responses[:21] == [204] * 21 and 503 in responses


def test_the_installed_module_loads(nginx, module, tmp_path):
    def moved(text):
        return text.replace("/usr/lib/nginx/modules", str(tmp_path))

    # The fixture has run the build.
    subprocess.run(moved(INSTALL).replace("nginx/build", f"echo {module}"), shell=True, check=True)
    server = nginx("tidegate_req_zone $uri zone=api:1m;")
    server.path.write_text(server.path.read_text().replace(f"load_module {module};", moved(LOAD)))
    assert str(tmp_path / "ngx_") in server.path.read_text() and server.run("-t")[0] == 0


def test_plans_and_costs_apply(nginx, redis):
    # At the example's rates, a bucket refills while Redis's answer is on its way.
    server = nginx(local(PLANS.replace("r/s", "r/h"), f"store={redis.url} timeout=60s")).start()

    def described(path, key):
        response = server.get(path, {"X-Api-Key": key})
        return response.status, *(response.getheader(f"X-RateLimit-{it}") for it in names)

    names = ("Limit", "Remaining")
    assert described("/", "other") == (204, "10", "19")
    assert described("/export", "key-of-acme") == (204, "100", "10")
    assert 429 in [described("/export", "other")[0] for _ in range(20)]


def test_the_commands_find_the_client(nginx, redis, tidegate):
    slow = FIRST.replace("10r/s", "1r/h")
    stores = [f"store={redis.url} mode=strict timeout=60s", ""]
    for command, store in zip(OPERATE.splitlines()[:2], stores, strict=True):
        server = nginx(local(slow, store)).start()
        assert server.statuses(22, "/api/", {"X-Real-IP": "192.0.2.1"})[-1] == 503
        command = command.replace("redis://127.0.0.1", redis.url)
        command = command.replace("shm:///dev/shm/tidegate-run-nginx.pid", server.private_store)
        assert "192.0.2.1 in api is limited" in tidegate(
            *shlex.split(command.split("tidegate ")[1])
        )
