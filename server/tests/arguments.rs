//! The program's arguments. With this test, `cargo test` also builds the program for the Python tests.

use std::process::Command;

#[test]
fn the_manual_has_every_argument() {
    let help = Command::new(env!("CARGO_BIN_EXE_tidegate-server")).arg("-h").output().unwrap();
    let help = String::from_utf8(help.stdout).unwrap();
    let mut arguments: Vec<_> = help.split_whitespace().filter(|it| it.starts_with("--")).collect();
    arguments.retain(|argument| !["--help", "--version"].contains(argument));
    assert!(arguments.len() >= 5, "{help}");
    for argument in arguments {
        assert!(
            include_str!("../../docs/reference/server.md").contains(&format!("`{argument}")),
            "{argument}"
        );
    }
}
