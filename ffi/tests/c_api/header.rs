use std::fs;

use crate::running::{command, run};
use crate::toolchain::{WARNINGS, source};

fn committed() -> String {
    fs::read_to_string(source("include/tidegate.h")).unwrap()
}

/// Each function of the header, with its comment.
pub fn functions() -> Vec<(String, String)> {
    let function = |item: &str| {
        let (comment, declaration) = item.rsplit_once("*/")?;
        let name = declaration.split_once('(')?.0.rsplit([' ', '*']).next()?;
        let is_function = name.starts_with("tidegate_") && !declaration.contains("#define");
        is_function.then(|| (name.to_owned(), comment.to_owned()))
    };
    committed().split("\n\n").filter_map(function).collect()
}

#[test]
fn the_header_matches_the_source() {
    let config = cbindgen::Config::from_file(source("cbindgen.toml")).unwrap();
    let builder = cbindgen::Builder::new().with_config(config).with_src(source("src/lib.rs"));
    let bindings = builder.generate().unwrap();
    if std::env::var_os("TIDEGATE_WRITE_HEADER").is_some() {
        bindings.write_to_file(source("include/tidegate.h"));
    }
    let mut generated = Vec::new();
    bindings.write(&mut generated);
    assert!(
        generated == committed().as_bytes(),
        "tidegate.h is stale: run `TIDEGATE_WRITE_HEADER=1 cargo test -p tidegate-ffi header`"
    );
}

#[test]
fn every_function_states_its_ownership_and_thread_safety() {
    let functions = functions();
    assert!(functions.iter().any(|(name, _)| name == "tidegate_allow"));
    for (name, comment) in functions {
        assert!(comment.contains("Ownership:") && comment.contains("Thread safety:"), "{name}");
    }
}

#[test]
fn each_include_file_compiles_alone_without_a_warning() {
    for (compiler, language, standard, file) in [
        ("cc", "c", "-std=c99", "tidegate.h"),
        ("c++", "c++", "-std=c++17", "tidegate.h"),
        ("c++", "c++", "-std=c++17", "tidegate.hpp"),
    ] {
        run(command(compiler)
            .args(WARNINGS)
            .args(["-Wconversion", "-fsyntax-only", standard, "-x", language, "/dev/null"])
            .arg("-include")
            .arg(source("include").join(file)));
    }
}
