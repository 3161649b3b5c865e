//! A logger that keeps every line, and what the lines say.

use std::sync::Mutex;

use super::*;

static LINES: Mutex<Vec<String>> = Mutex::new(Vec::new());
/// Held by the test of a logger that blocks.
static BLOCKAGE: Mutex<()> = Mutex::new(());

struct Recorder;

impl log::Log for Recorder {
    fn enabled(&self, _: &log::Metadata) -> bool {
        true
    }

    fn log(&self, record: &log::Record) {
        let line = record.args().to_string();
        if line.contains("`slow-logger`") {
            std::thread::sleep(Duration::from_millis(150));
        }
        LINES.lock().unwrap().push(line.clone());
        if line.contains("`panicking-logger`") {
            std::panic::resume_unwind(Box::new(()));
        }
        if line.contains("`blocking-logger`") {
            drop(BLOCKAGE.lock());
        }
    }

    fn flush(&self) {}
}

/// A child process keeps the default, which is stderr.
pub fn capture() {
    if !processes::is_child() {
        let _ = log::set_logger(&Recorder);
        log::set_max_level(log::LevelFilter::Trace);
    }
}

pub fn all() -> Vec<String> {
    LINES.lock().unwrap().clone()
}

/// The lines of the limiters with this name, which must be the test's own.
pub fn of(limiter: &Limiter) -> Vec<String> {
    let prefix = format!("limiter `{}`: ", limiter.name().unwrap());
    all().iter().filter_map(|line| line.strip_prefix(&prefix).map(String::from)).collect()
}

#[track_caller]
pub fn wait_for(limiter: &Limiter, text: &str) {
    wait_until(&format!("the log says {text}"), || {
        of(limiter).iter().any(|line| line.contains(text))
    });
}

/// Waits until `nodes` limiters with this one's name are in an outage.
#[track_caller]
pub fn wait_for_outages(limiter: &Limiter, nodes: usize) {
    wait_until("the nodes are in an outage", || {
        let count = |start| of(limiter).iter().filter(|line| line.starts_with(start)).count();
        count("outage, ") == count("the outage ended") + nodes
    });
}

#[test]
fn an_outage_is_logged_when_it_starts_and_when_it_ends() {
    let redis = Redis::start();
    let limiter = joined(steady(&redis.url(), PLENTY).name("logged"));
    let load = Load::on(&limiter);
    redis.kill();
    wait_for_outages(&limiter, 1);
    load.wait_for_more();
    redis.restart_empty();
    wait_for(&limiter, "the outage ended");

    let lines = of(&limiter);
    let start = format!(
        "outage, limiting with on_outage=local: Redis at 127.0.0.1:{}: cannot connect",
        redis.port()
    );
    assert_eq!(lines.len(), 3, "{lines:?}");
    assert!(lines[0].starts_with(&start), "{lines:?}");
    assert!(lines[1].starts_with("the store has lost its data"), "{lines:?}");
    assert!(lines[2].starts_with("the outage ended after "), "{lines:?}");
}

#[test]
fn an_outage_starts_after_two_missed_syncs_and_not_at_the_timeout() {
    let redis = Redis::start();
    let limiter = joined(steady(&redis.url(), PLENTY).name("silent").timeout(10 * PATIENCE));
    redis.freeze();
    wait_for(&limiter, "on_outage=local: the store has not answered for 1000 ms");
    assert!(!limiter.stats().connected);
    redis.thaw();
}

#[test]
fn closing_waits_for_a_slow_logger_to_take_the_report_of_a_loss() {
    let redis = Redis::start();
    let limiter = joined(patient(&redis.url(), PLENTY).name("slow-logger"));
    redis.kill();
    assert!(limiter.allow("k"));
    assert!(limiter.close().is_err());
    let is_reported = of(&limiter).iter().any(|it| it.starts_with("closed with a cost of 1 "));
    assert!(is_reported);
}

#[test]
fn a_logger_that_blocks_or_panics_holds_up_nothing() {
    let _blockage = BLOCKAGE.lock();
    let redis = Redis::start();
    let limiters = ["blocking-logger", "panicking-logger"]
        .map(|name| joined(hasty(&redis.url(), PLENTY).name(name)));
    redis.kill();
    for limiter in &limiters {
        wait_for(limiter, "outage, ");
        assert_eq!(admitted(limiter, "k", 7), 7);
    }
    redis.restart_empty();
    for limiter in &limiters {
        wait_until("the counts land", || stored_by(&redis, limiter.name().unwrap()) == 7);
    }
    wait_for(&limiters[1], "the outage ended");
}
