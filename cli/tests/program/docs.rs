//! The docs' commands for the program, run by a shell as they are written.

use std::fs;
use std::os::unix::fs::symlink;
use std::process::Command;

use tempfile::TempDir;
use tidegate::Limiter;
use tidegate_doc_tests::example;
use tidegate_testkit::{PATIENCE, Redis, wait_until};

use crate::{rows, text_of};

const REDIS: &str = "redis://127.0.0.1";

/// A folder to work in, with the program on the path.
struct Shell(TempDir);

impl Shell {
    fn new() -> Self {
        let folder = TempDir::new().unwrap();
        symlink(env!("CARGO_BIN_EXE_tidegate"), folder.path().join("tidegate")).unwrap();
        Self(folder)
    }

    #[track_caller]
    fn run(&self, script: &str) -> String {
        let path = format!("{}:{}", self.0.path().display(), std::env::var("PATH").unwrap());
        let mut shell = Command::new("bash");
        shell.args(["-euo", "pipefail", "-c", script]).current_dir(&self.0);
        text_of(shell.env("PATH", path).env_remove("TIDEGATE_STORE").output().unwrap())
    }
}

/// The demo of one process, and then those of so many.
#[track_caller]
fn assert_demos(output: &str, fleets: usize) {
    let [_, (1..), (1..), 0] = rows(output, "total")[0][..] else { panic!("{output}") };
    let (together, apart) = (rows(output, "this fleet"), rows(output, "a limiter in each"));
    assert!(output.contains("4 processes on shm://") && together.len() == fleets, "{output}");
    for (together, apart) in together.iter().zip(apart) {
        assert!(100 <= together[0] && together[0] < apart[0], "{output}");
    }
}

#[test]
fn the_readmes_demos_refuse_the_flood() {
    // `tests/run` is what runs this test.
    let stand_ins = [("cargo run --release --", "tidegate"), ("tests/run", "true")];
    assert_demos(&Shell::new().run(&example("readme-sh-1", &stand_ins)), 1);
}

#[test]
fn the_manuals_demos_refuse_the_flood() {
    let redis = Redis::start();
    assert_demos(&Shell::new().run(&example("cli-sh-1", &[(REDIS, &redis.url())])), 2);
}

#[test]
fn replay_reads_every_log_in_the_format_shown() {
    let (shell, line) = (Shell::new(), example("replay-text-1", &[]));
    for file in ["access.log", "access.log.1"] {
        fs::write(shell.0.path().join(file), line.repeat(8)).unwrap();
    }
    let output = shell.run(&example("replay-sh-1", &[("/var/log/nginx/", "")]));
    assert!(output.contains("would have refused 6 of 16 requests"), "{output}");
    assert_eq!(rows(&output, "all"), [[16; 4]], "{output}");
    assert_eq!(rows(&output, "12/hour (fixed_window)"), [[4]], "{output}");
}

#[test]
fn replay_reads_the_fields_that_are_named() {
    let shell = Shell::new();
    let caddy = r#"{"ts":1747476303,"request":{"headers":{"X-Api-Key":["k"]}},"size":600}"#;
    fs::write(shell.0.path().join("caddy.log"), format!("{caddy}\n{caddy}\n")).unwrap();
    fs::write(shell.0.path().join("usage.log"), example("replay-text-2", &[]).repeat(5)).unwrap();
    let output = shell.run(&example("replay-sh-2", &[]));
    assert_eq!(rows(&output, "k "), [[2, 1]], "{output}");
    assert_eq!(rows(&output, "tenant-7"), [[5, 3]], "{output}");
}

#[test]
fn replay_looks_behind_trusted_proxies() {
    let (shell, line) = (Shell::new(), example("replay-text-1", &[("192.0.2.1", "10.0.0.1")]));
    let line = line.replace('\n', " \"-\" \"curl/8\" \"192.0.2.9\"\n");
    fs::write(shell.0.path().join("access.log"), line.repeat(11)).unwrap();
    let output = shell.run(&example("replay-sh-3", &[("/var/log/nginx/", "")]));
    assert_eq!(rows(&output, "192.0.2.9"), [[11, 1]], "{output}");
}

#[test]
fn the_operating_page_sees_frees_and_changes_a_limit() {
    let redis = Redis::start();
    let builder = Limiter::builder("1/minute burst 500").name("api").store(redis.url());
    let limiter = builder.mode(tidegate::Mode::Strict).timeout(PATIENCE).build().unwrap();
    assert!(limiter.check("192.0.2.1", 500).allowed && !limiter.check("192.0.2.1", 500).allowed);
    limiter.flush(PATIENCE).unwrap();
    let output = Shell::new().run(&example("operating-sh-1", &[(REDIS, &redis.url())]));
    assert_eq!(rows(&output, "api")[0], [1], "{output}");
    assert!(output.contains("Reset 192.0.2.1 in api. It had used "), "{output}");
    assert!(output.contains("Lifted: api: the rate is 120/minute"), "{output}");
    let limits = || ["acme", "192.0.2.1"].map(|key| limiter.peek(key, 1).remaining);
    wait_until("the node has the controls", || limits() == [900, 500]);
    assert!(!limiter.allow("203.0.113.7"));
}

#[test]
fn the_guide_plays_an_incident_and_leaves_nothing_behind() {
    let shell = Shell::new();
    let store = format!("shm://{}/store", shell.0.path().display());
    let api = Limiter::builder("60/minute").name("api").store(&store).build().unwrap();
    let script =
        format!("export TIDEGATE_STORE={store}\n{}", example("handle-an-incident-sh-1", &[]));
    let output = shell.run(&script);
    assert!(output.contains("all limiters: block 198.51.100.0/24 until"), "{output}");
    assert_eq!(output.matches("Lifted: ").count(), 3, "{output}");
    assert_eq!(api.peek("198.51.100.7", 1).remaining, 60);
}

#[test]
fn list_prints_what_the_manual_shows() {
    let shell = Shell::new();
    let store = format!("shm://{}/store", shell.0.path().display());
    let node =
        |rate| Limiter::builder(rate).name("api").store(&store).max_keys(10).build().unwrap();
    let _nodes = ["50/minute", "100/minute"].map(node);
    let session = example("operating-text-1", &[("shm://", &store)]);
    let (command, shown) = session.strip_prefix("$ ").unwrap().split_once('\n').unwrap();
    let without_hosts_and_pids = |text: &str| {
        let after_pid = |line: &str| match line.split_once(" pid ") {
            Some((_, rest)) => rest.trim_start_matches(char::is_numeric).to_owned(),
            None => line.to_owned(),
        };
        let mut lines: Vec<_> = text.lines().map(after_pid).collect();
        lines.sort();
        lines
    };
    assert_eq!(without_hosts_and_pids(&shell.run(command)), without_hosts_and_pids(shown));
}

/// What the flood was admitted in a simulation's first row with this label.
fn admitted(output: &str, label: &str) -> i64 {
    rows(output, label).first().unwrap_or_else(|| panic!("no {label} in {output}"))[0]
}

#[test]
fn the_accuracy_page_simulates_each_store_and_draws_its_chart() {
    let shell = Shell::new();
    fs::create_dir_all(shell.0.path().join("docs/reference")).unwrap();
    let output = shell.run(&example("accuracy-sh-1", &[]));
    assert_eq!(admitted(&output, "redis strict"), 200, "{output}");
    assert_eq!(admitted(&output, "memory (each alone)"), 2000, "{output}");
    assert!((200..210).contains(&admitted(&output, "gossip every 100ms")), "{output}");
    let chart = fs::read_to_string(shell.0.path().join("docs/reference/accuracy.svg")).unwrap();
    assert!(chart.contains(">redis strict<"), "{chart}");
}

#[test]
fn the_deployment_page_simulates_a_large_fleet() {
    let output = Shell::new().run(&example("deployment-sh-1", &[]));
    assert_eq!(admitted(&output, "redis strict"), 5000, "{output}");
    assert!((5000..5500).contains(&admitted(&output, "redis every 100ms")), "{output}");
}

#[test]
fn the_deployment_page_simulates_a_distant_store() {
    let output = Shell::new().run(&example("deployment-sh-2", &[]));
    assert!((4500..=5000).contains(&admitted(&output, "redis leased")), "{output}");
    assert!((5001..7000).contains(&admitted(&output, "redis every 100ms")), "{output}");
}
