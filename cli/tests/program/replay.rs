mod choosing;
mod clients;
mod formats;
mod fuzz;
mod tables;
mod writers;

use std::io::Write;
use std::time::Duration;

use flate2::{Compression, write::GzEncoder};
use serde_json::{Value, json};
use tidegate::{Algorithm, Limiter, ManualClock};

use crate::{assert_fails, assert_inert, json_of, run, text_of, tidegate};

const NOON: &str = "17/May/2015:12:00:00 +0000";

fn line(client: &str, time: &str) -> String {
    format!("{client} - - [{time}] \"GET /[a] HTTP/1.1\" 200 5 \"-\" \"curl/8\"\n")
}

fn replay(rate: &str, log: impl AsRef<[u8]>) -> Value {
    json_of(run(&["replay", "--rate", rate, "--json", "-"], log.as_ref()))
}

/// The arguments that replay standard input with these options.
fn words(options: &str) -> Vec<&str> {
    ["replay", "-"].into_iter().chain(options.split_whitespace()).collect()
}

#[track_caller]
fn report(options: &str, log: &str) -> Value {
    json_of(run(&words(&format!("--json {options}")), log.as_bytes()))
}

/// Every client of a log, in order.
#[track_caller]
fn clients(options: &str, log: &str) -> Vec<String> {
    let report = report(&format!("--rate=0/s --top=99 {options}"), log);
    let top = report["top_clients"].as_array().unwrap().iter();
    let mut clients: Vec<_> = top.map(|it| it["client"].as_str().unwrap().to_owned()).collect();
    clients.sort();
    clients
}

const REAL_LOG: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../shared/data/access.log");

/// Requests, denied, limited clients and skipped.
fn figures(report: &Value) -> [u64; 4] {
    ["requests", "denied", "limited_clients", "skipped"]
        .map(|field| report[field].as_u64().unwrap())
}

fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

#[test]
#[ignore = "needs ../shared/data/access.log; tests/run runs it where that exists"]
fn a_real_log_gives_the_figures_of_an_exact_model() {
    let log = REAL_LOG;
    let expected = [
        ("10/minute", [(1013, 54), (1729, 79), (1729, 79)]),
        ("5/10 seconds", [(413, 35), (622, 54), (744, 58)]),
        ("60/hour", [(87, 2), (87, 2), (247, 2)]),
    ];
    for (rate, cells) in expected {
        for (algorithm, (denied, clients)) in Algorithm::ALL.into_iter().zip(cells) {
            let words =
                ["replay", "--rate", rate, "--algorithm", algorithm.as_str(), "--json", log];
            let report = json_of(run(&words, b""));
            assert_eq!(figures(&report), [10_000, denied, clients, 0], "{rate} {algorithm}");
            assert_eq!(report["clients"], 1753);
        }
    }
}

#[test]
fn shuffled_lines_give_what_one_limiter_does_in_time_order() {
    let mut dice = fastrand::Rng::with_seed(2);
    let day_start = 1_431_820_800;
    let mut requests: Vec<_> = (0..4000)
        .map(|_| (dice.u64(..40) * 2000 + dice.u64(..90), format!("192.0.2.{}", dice.u8(..12))))
        .collect();
    let time =
        |at: u64| format!("17/May/2015:{:02}:{:02}:{:02} +0000", at / 3600, at / 60 % 60, at % 60);
    let log: String = requests.iter().map(|(at, client)| line(client, &time(*at))).collect();
    requests.sort();

    let rates = ["2/7 s", "3/minute; 20/5 hours", "1/1500 ms; 2/11 s; 290/361 days"];
    let cases =
        rates.into_iter().flat_map(|rate| Algorithm::ALL.map(|algorithm| (rate, algorithm)));
    for (rate, algorithm) in cases.chain([("1/10 minutes burst 30", Algorithm::TokenBucket)]) {
        let clock = ManualClock::at(Duration::from_secs(day_start));
        let limiter = Limiter::builder(rate).algorithm(algorithm).clock(&clock).build().unwrap();
        let denied = requests.iter().filter(|(at, client)| {
            clock.advance(Duration::from_secs(day_start + at) - clock.now());
            !limiter.allow(client)
        });
        let denied = denied.count();
        let words = ["replay", "--rate", rate, "--algorithm", algorithm.as_str(), "--json", "-"];
        assert!(denied > 0);
        assert_eq!(json_of(run(&words, log.as_bytes()))["denied"], denied, "{rate} {algorithm}");
    }
}

#[test]
fn each_client_meets_the_calendar_where_it_really_was() {
    let times = ["28/Feb/2015:22:30:00", "28/Feb/2015:23:30:00", "16/Mar/2015:23:30:00"];
    let client = |name| times.map(|at| line(name, &format!("{at} +0000"))).concat();
    let log = ["a.example", "b.example", "c.example"].map(client).concat();
    for (rate, zone, denied_each) in [
        ("1/month", "UTC", 1),
        ("2/month", "UTC", 0),
        ("1/month from day 17", "UTC", 2),
        ("1/month from day 17", "Europe/Berlin", 1),
        ("1/day", "UTC", 1),
        ("1/day", "Europe/Berlin", 0),
    ] {
        let words = ["replay", "--rate", rate, "--time-zone", zone, "--json", "-"];
        let report = json_of(run(&words, log.as_bytes()));
        assert_eq!(report["denied"], 3 * denied_each, "{rate} {zone}");
        assert_eq!(report["time_zone"], zone);
    }
}

#[test]
fn stray_dates_and_many_clients_do_not_run_the_clock_out() {
    let years = [1970, 2015, 2700, 3999];
    let times = years.map(|year| format!("17/May/{year}:12:00:00 +0000"));
    let client = |number| format!("host{number}.example");
    let log: String =
        (0..700).flat_map(|n| times.iter().map(move |at| line(&client(n), at))).collect();
    let log = log.repeat(2) + &line("a", "17/May/9999:12:00:00 +0000");
    for rate in ["1/minute", "1/366 days", "1/month", "4294967295/ms burst 1"] {
        assert_eq!(figures(&replay(rate, &log)), [5600, 2800, 700, 1], "{rate}");
    }
}

#[test]
fn one_client_is_one_client_however_its_lines_are_written() {
    let same = [
        line("192.0.2.1", NOON),
        line("::ffff:192.0.2.1", "17/May/2015:14:00:00 +0200"),
        line("192.0.2.1:4711", "16/MAY/2015:23:30:00 -1230"),
        line("www.example.com:443 192.0.2.1", NOON),
        line("May 17 12:00:00 web nginx[7]: 192.0.2.1", NOON),
        line("<190>1 2015-05-17T12:00:00Z web nginx - - - 192.0.2.1", NOON),
        line("192.0.2.1, 10.0.0.1", NOON),
        line("\0\0\0\u{feff}192.0.2.1", NOON),
        format!("192.0.2.1 - Ann - Lee [{NOON}] \"GET /\n"),
        format!("192.0.2.1\tident\tann\t[{NOON}] \"GET /\" 200 5\n"),
    ];
    let others =
        ["2001:db8::1", "[2001:DB8::2]:80", "Crawler.example", "app - crawler.example", "::1"];
    let report = replay("1/s", same.concat() + &others.map(|client| line(client, NOON)).concat());
    let top = json!([
        { "client": "192.0.2.1", "requests": 10, "denied": 9 },
        { "client": "2001:db8::/64", "requests": 2, "denied": 1 },
        { "client": "crawler.example", "requests": 2, "denied": 1 },
    ]);
    assert_eq!((&report["top_clients"], &report["skipped"]), (&top, &json!(0)));
}

#[test]
fn the_way_a_file_was_saved_changes_nothing() {
    let log = line("192.0.2.1", NOON).repeat(3);
    let utf16 = format!("\u{feff}{log}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    let stray =
        log.bytes().flat_map(|byte| if byte == b'G' { vec![0xff, 0, b'\r'] } else { vec![byte] });
    let variants: [Vec<u8>; 9] = [
        log.replace('\n', "\r\n").into(),
        log.replace('\n', "\r").into(),
        log.replace('\n', "\n\n \t\n").into(),
        log.trim_end().into(),
        log.replace("curl", &"x".repeat(300_000)).into(),
        ("\0".repeat(300_000) + &log).into(),
        stray.collect(),
        utf16,
        [gzip(&log.as_bytes()[..50]), gzip(&log.as_bytes()[50..])].concat(),
    ];
    for (number, variant) in variants.iter().enumerate() {
        assert_eq!(figures(&replay("2/s", variant)), [3, 1, 1, 0], "variant {number}");
    }
}

#[test]
fn several_files_are_one_log() {
    let folder = tempfile::TempDir::new().unwrap();
    let (rotated, log) = (folder.path().join("access.log.2.gz"), line("192.0.2.1", NOON));
    std::fs::write(&rotated, gzip(log.as_bytes())).unwrap();
    let output = run(&["replay", "--rate=1/s", "-", rotated.to_str().unwrap()], log.as_bytes());
    assert!(text_of(output).contains("refused 1 of 2 requests (50.0%), from 1 of 1 client."));
}

#[test]
fn unreadable_lines_are_counted_and_the_first_is_quoted() {
    let bad =
        [line("a", "31/Feb/2015:12:00:00 +0000"), line("-", NOON), line("a.log:192.0.2.1", NOON)];
    let log = line("a", NOON) + "\r\nnot a request\r\n" + &bad.concat();
    let report = replay("1/s", &log);
    assert_eq!(figures(&report), [1, 0, 0, 4]);
    let first = json!({ "file": "standard input", "line": 3, "text": "not a request" });
    assert_eq!(report["first_skipped"], first);
    let text = text_of(run(&["replay", "--rate=1/s", "-"], log.as_bytes()));
    assert!(
        text.contains("Skipped 4 unreadable lines") && text.contains("not a request"),
        "{text}"
    );
}

#[test]
fn a_log_cannot_steer_the_terminal() {
    let hostile = "a\x1b]0;title\x07\u{9b}2J\u{202e}\x7f";
    let log = line(hostile, NOON).repeat(2) + hostile;
    for format in ["--top=10", "--json"] {
        let report = text_of(run(&["replay", "--rate=1/s", format, "-"], log.as_bytes()));
        assert_eq!(report.matches("title").count(), 2, "{report}");
        assert_inert(&report);
    }
    assert_inert(&assert_fails(run(&["replay", "--rate=1/s", "-"], hostile.as_bytes()), "title"));
}

#[test]
fn what_cannot_be_replayed_is_an_error_that_names_the_cause() {
    let cut_short = gzip(line("a", NOON).repeat(100).as_bytes());
    let cases: [(&[&str], &[u8], &str); 7] = [
        (&["--rate=1/s", "-"], b"\n", "the log is empty"),
        (&["--rate=1/s", "-"], b"ip 1", "common or combined format"),
        (&["--rate=1/s", "-"], &cut_short[..cut_short.len() - 9], "cannot read standard input"),
        (&["--rate=1/s", "no-such.log"], b"", "cannot read no-such.log"),
        (&["--rate=1/s", "."], b"", "directory"),
        (&["--rate=1/month", "--time-zone=Mars/Olympus", "-"], b"", "`Mars/Olympus`"),
        (&["--rate=1/s", "--algorithm=leaky", "-"], b"", "sliding_window"),
    ];
    for (arguments, log, cause) in cases {
        assert_fails(run(&[&["replay"], arguments].concat(), log), cause);
    }
}

#[test]
fn a_large_log_shows_progress_apart_from_the_report() {
    let log = format!("a - - [{NOON}]\n").repeat(100_000);
    let output = run(&["replay", "--rate=1/s", "--json", "-"], log.as_bytes());
    assert!(String::from_utf8_lossy(&output.stderr).contains("100,000 requests"));
    assert_eq!(figures(&json_of(output)), [100_000, 99_999, 1, 0]);
}

#[test]
fn a_closed_pipe_ends_it_quietly() {
    let mut child = tidegate(&["replay", "--rate=1/s", "-"]).spawn().unwrap();
    drop(child.stdout.take());
    child.stdin.take().unwrap().write_all(line("a", NOON).as_bytes()).unwrap();
    let output = child.wait_with_output().unwrap();
    assert_eq!((output.status.code(), &output.stderr[..]), (Some(0), &b""[..]));
}
