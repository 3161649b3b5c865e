# Sourced by the scripts that build for other machines. It installs their tools in target/cross
# and puts them on the path: conda-forge's Rust with each target's library, and Zig as C compiler
# and linker, because it can link against an old glibc.

cross=$PWD/target/cross
conda_packages=(rust=1.94.0 rust-src=1.94.0 rust-std-aarch64-unknown-linux-gnu=1.94.0
    rust-std-aarch64-apple-darwin=1.94.0 rust-std-x86_64-apple-darwin=1.94.0
    sysroot_linux-aarch64=2.17)
python_packages=(ziglang==0.15.2 cargo-zigbuild==0.24.1 "$(grep ^maturin== tests/requirements.txt)")

require() {
    command -v "$1" >/dev/null || { echo "$0 needs $1: $2" >&2 && exit 1; }
}

if [ "$(cat "$cross/installed" 2>/dev/null)" != "${conda_packages[*]} ${python_packages[*]}" ]; then
    require micromamba "it installs Rust for the other targets from conda-forge"
    rm -rf "$cross/rust"
    micromamba create --quiet --yes --prefix "$cross/rust" --override-channels \
        --channel conda-forge "${conda_packages[@]}"
    python3 -m venv --clear "$cross/venv"
    "$cross/venv/bin/pip" install --quiet --disable-pip-version-check "${python_packages[@]}"
    echo "${conda_packages[*]} ${python_packages[*]}" >"$cross/installed"
fi

export PATH=$cross/venv/bin:$cross/rust/bin:$PATH CARGO_TARGET_DIR=$cross/build
