//! The `tidegate` program, run as a user would.

mod controls;
mod demo;
mod docs;
mod incidents;
mod operating;
mod replay;
mod simulate;

use std::io::Write;
use std::process::{Command, Output, Stdio};

use serde_json::Value;

fn tidegate(arguments: &[&str]) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_tidegate"));
    command.args(arguments).env_remove("TIDEGATE_STORE");
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    command
}

fn run(arguments: &[&str], input: &[u8]) -> Output {
    let mut child = tidegate(arguments).spawn().unwrap();
    // It may fail before it reads.
    let _ = child.stdin.take().unwrap().write_all(input);
    child.wait_with_output().unwrap()
}

#[track_caller]
fn text_of(output: Output) -> String {
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

#[track_caller]
fn json_of(output: Output) -> Value {
    serde_json::from_str(&text_of(output)).unwrap()
}

/// The whole numbers that follow `label`, for each row of a table that starts with it.
fn rows(report: &str, label: &str) -> Vec<Vec<i64>> {
    let number = |cell: &str| cell.replace(',', "").parse().ok();
    let rows = report.lines().filter_map(|line| line.trim().strip_prefix(label));
    rows.map(|row| row.split_whitespace().map_while(number).collect()).collect()
}

#[track_caller]
fn assert_fails(output: Output, cause: &str) -> String {
    let error = String::from_utf8(output.stderr).unwrap();
    assert!(matches!(output.status.code(), Some(1 | 2)), "{:?}: {error}", output.status);
    assert!(error.contains(cause), "{error:?} does not say {cause:?}");
    error
}

#[track_caller]
fn assert_inert(text: &str) {
    assert!(!text.chars().any(|c| (c.is_control() && c != '\n') || c == '\u{202e}'), "{text:?}");
}
