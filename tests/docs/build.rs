//! Makes a test of each Rust block, with the test's own Redis in place of the default address.

use std::{env, fs, path::Path};

const PAGES: [(&str, &str); 2] = [("readme", "README.md"), ("limiter", "docs/limiter.md")];

fn main() {
    let mut tests = String::new();
    for (name, page) in PAGES {
        println!("cargo::rerun-if-changed=../../{page}");
        let text = fs::read_to_string(Path::new("../..").join(page)).expect(page);
        let blocks: Vec<_> = text.split("```rust\n").skip(1).collect();
        assert!(!blocks.is_empty(), "{page} has no Rust example");
        for (number, block) in blocks.into_iter().enumerate() {
            let code = block.split("```").next().unwrap_or_default();
            let code = code.replace("\"redis://127.0.0.1\"", "redis.url()");
            tests += &format!(
                "#[test]
                fn {name}_{number}() -> Result<(), tidegate::Error> {{
                    let redis = tidegate_testkit::Redis::start();
                    {{ {code} }}
                    assert_ne!(redis.query::<u64>(&[\"DBSIZE\"]), 0);
                    Ok(())
                }}"
            );
        }
    }
    let folder = env::var("OUT_DIR").expect("cargo sets it");
    fs::write(Path::new(&folder).join("examples.rs"), tests).expect("the folder is writable");
}
