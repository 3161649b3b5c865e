"""Every Python block of the README and the manual runs, each in a new interpreter.

`redis://127.0.0.1` stands for the test's Redis. A block that follows the line `<!-- not run -->`
is only compiled.
"""

import ast
import re
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
BLOCK = re.compile(r"(^ *<!-- not run -->\s*)?^ *```python\n(.*?)^ *```", re.MULTILINE | re.DOTALL)


def blocks():
    for page in [*ROOT.glob("README.md"), *sorted(ROOT.glob("docs/*.md"))]:
        text = page.read_text(encoding="utf-8")
        for block in BLOCK.finditer(text):
            line = text.count("\n", 0, block.start(2))
            yield pytest.param(textwrap.dedent(block[2]), not block[1], id=f"{page.name}:{line}")


def with_redis(source, url):
    return re.sub(r"redis://127\.0\.0\.1(:6379)?", url, source)


def test_blocks_are_found():
    assert any(block.id.startswith("python.md") for block in blocks())


@pytest.mark.parametrize(("source", "runs"), list(blocks()))
def test_block(source, runs, start_redis, tmp_path):
    if not runs:
        compile(source, "example.py", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
        return
    hosts = set(re.findall(r"(?:redis[\w+]*|gossip)://(?:[^@\s\"']*@)?([^:/?\s\"']*)", source))
    assert hosts <= {"127.0.0.1"}, "a block that names another host needs <!-- not run -->"
    (tmp_path / "example.py").write_text(with_redis(source, start_redis().url), encoding="utf-8")
    subprocess.run([sys.executable, "example.py"], cwd=tmp_path, check=True)
