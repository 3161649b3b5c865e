//! What a dependent compiles if it turns the default features off.

use std::collections::BTreeSet;
use std::process::Command;

#[test]
fn with_no_features_it_takes_few_crates_and_no_c_compiler() {
    let tree = Command::new(env!("CARGO"))
        .args(["tree", "--offline", "--package", "tidegate", "--no-default-features"])
        .args(["--edges", "normal,build", "--prefix", "none"])
        .output()
        .unwrap();
    assert!(tree.status.success(), "{}", String::from_utf8_lossy(&tree.stderr));
    let lines = String::from_utf8(tree.stdout).unwrap();
    let crates: BTreeSet<_> = lines.lines().filter_map(|line| line.split(' ').next()).collect();
    assert!(
        crates.len() <= 25 && crates.contains("tidegate") && !crates.contains("cc"),
        "{crates:?}"
    );
}
