//! Installing the library, and compiling programs against it.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{LazyLock, Mutex, PoisonError};

use crate::running::{command, run};

pub const WARNINGS: [&str; 4] = ["-Wall", "-Wextra", "-pedantic", "-Werror"];

pub fn source(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(path)
}

/// A path in a folder that each run starts afresh.
pub fn scratch(name: &str) -> PathBuf {
    static FOLDER: LazyLock<PathBuf> = LazyLock::new(|| {
        let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join("c");
        let _ = fs::remove_dir_all(&folder);
        fs::create_dir_all(&folder).unwrap();
        folder
    });
    FOLDER.join(name)
}

/// Where CMake installed the libraries that cargo built beside this test. The prefix is moved
/// afterwards, so nothing in it may depend on where it is.
pub fn prefix() -> &'static Path {
    static PREFIX: LazyLock<PathBuf> = LazyLock::new(|| {
        let (build, first, prefix) = (scratch("build"), scratch("first"), scratch("prefix"));
        let built = std::env::current_exe().unwrap().with_file_name("");
        run(command("cmake")
            .args(["-DCMAKE_BUILD_TYPE=Debug", "-DCMAKE_INSTALL_LIBDIR=lib"])
            .arg(format!("-DTIDEGATE_PREBUILT_DIR={}", built.display()))
            .args([Path::new("-S"), &source(""), Path::new("-B"), &build]));
        run(command("cmake").arg("--build").arg(&build));
        run(command("cmake").arg("--install").arg(&build).arg("--prefix").arg(&first));
        fs::rename(first, &prefix).unwrap();
        prefix
    });
    &PREFIX
}

pub fn pkg_config(options: &[&str]) -> Vec<String> {
    let mut query = command("pkg-config");
    query.env("PKG_CONFIG_PATH", prefix().join("lib/pkgconfig")).args(options).arg("tidegate");
    run(&mut query).split_whitespace().map(str::to_owned).collect()
}

/// A strict compiler for the file's language, not yet told what to link.
pub fn compiler(file: &Path, output: &Path) -> Command {
    let is_c = file.extension().is_some_and(|extension| extension == "c");
    let (program, standard) = if is_c { ("cc", "-std=c99") } else { ("c++", "-std=c++17") };
    let mut compiler = command(program);
    compiler.args([standard, "-g", "-pthread"]).args(WARNINGS).args(pkg_config(&["--cflags"]));
    compiler.arg(file).arg("-o").arg(output);
    compiler
}

/// Builds one file against the shared library.
pub fn compile(file: &Path) -> PathBuf {
    let output = scratch(file.file_stem().unwrap().to_str().unwrap());
    let rpath = format!("-Wl,-rpath,{}", prefix().join("lib").display());
    run(compiler(file, &output).args(pkg_config(&["--libs"])).arg(rpath));
    output
}

/// A file of `programs/`, built once.
pub fn program(file: &'static str) -> PathBuf {
    static BUILT: Mutex<BTreeMap<&str, PathBuf>> = Mutex::new(BTreeMap::new());
    let mut built = BUILT.lock().unwrap_or_else(PoisonError::into_inner);
    built.entry(file).or_insert_with(|| compile(&program_source(file))).clone()
}

pub fn program_source(file: &str) -> PathBuf {
    source("tests/c_api/programs").join(file)
}
