#!/bin/sh
# Installs the package in each way that users do, into new environments outside the checkout.
# The git and sdist builds are of other folders, so they compile the workspace's crates again; one
# cargo target directory spares them the dependencies.
#
# Usage: install.sh [PYTHON...]   The built wheel is also tried on each interpreter given.
set -eu
root=$(cd "$(dirname "$0")/../.." && pwd)
export CARGO_TARGET_DIR="${CARGO_TARGET_DIR:-$root/target}" PIP_DISABLE_PIP_VERSION_CHECK=1
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"

cat > check.py <<'PYTHON'
import asyncio, importlib.resources, sys, tidegate

assert tidegate.__file__.startswith(sys.prefix), tidegate.__file__
for name in ("py.typed", "_tidegate.pyi", "_tidegate.abi3.so"):
    assert importlib.resources.files("tidegate").joinpath(name).is_file(), name
limiter = tidegate.Limiter("100/second burst 1")
assert limiter.allow("k") and asyncio.run(limiter.wait_async("k"))
assert limiter.check("k", 2).reason == "never_fits"
PYTHON

# PyO3 is compiled again whenever the interpreter's path changes, so the path stays the same.
install() {
    interpreter=$1
    shift
    rm -rf venv
    "$interpreter" -m venv --without-pip venv
    python3 -m pip --python venv/bin/python install --quiet "$@"
    venv/bin/python check.py
    echo "ok: $("$interpreter" -V): pip install $*"
}

# The wheel is the release build. The other ways test packaging alone, so they skip the optimizer.
python3 -m pip wheel --quiet --no-deps --wheel-dir dist "$root"
for interpreter in python3 "$@"; do
    install "$interpreter" dist/tidegate-*-cp310-abi3-*.whl
done

export MATURIN_PEP517_ARGS="--profile dev"
install python3 "$root"
install python3 "git+file://$root"
python3 -m pip --python venv/bin/python install --quiet --constraint "$root/tests/requirements.txt" maturin
(cd "$root" && "$work/venv/bin/maturin" sdist --out "$work/dist")
install python3 dist/tidegate-*.tar.gz
