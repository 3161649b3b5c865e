//! Every format gives the same figures for the same requests.

use jiff::Timestamp;
use serde_json::{Value, json};

use super::writers::{COMBINED, Request, WRITERS, docker};
use super::{NOON, REAL_LOG, clients, figures, line, replay, report};

/// The figures of a report, without its account of the reading.
fn results(options: &str, log: &str) -> Value {
    let mut report = report(options, log);
    report.as_object_mut().unwrap().remove("formats");
    report
}

fn generated() -> Vec<Request> {
    let mut dice = fastrand::Rng::with_seed(3);
    let request = |_| {
        let who = dice.u8(..9) * dice.u8(..3);
        let client = if who.is_multiple_of(2) {
            format!("192.0.2.{who}")
        } else {
            format!("2001:db8:{who}::7")
        };
        Request {
            time: Timestamp::from_second(1_431_820_800 + dice.i64(0..600)).unwrap(),
            method: dice.choice(["GET", "POST"]).unwrap().into(),
            path: dice.choice(["/", "/api/a?next=/x", "/api/b", "/login"]).unwrap().into(),
            bytes: dice.u64(..20_000),
            ..Request::new(&client, "2015-05-17T00:00:00Z")
        }
    };
    (0..500).map(request).collect()
}

#[test]
fn a_log_written_in_each_format_gives_the_same_figures() {
    let requests = generated();
    let options = |bytes| {
        [
            "--rate=3/minute --rate=2/5s".to_owned(),
            format!("--path=/api/* --method=post --cost={bytes}"),
        ]
    };
    let expected = options(COMBINED.bytes).map(|it| results(&it, &COMBINED.log(&requests)));
    let selected = requests.iter().filter(|it| it.method == "POST" && it.path.starts_with("/api/"));
    assert_eq!(expected[1]["requests"], selected.count());
    assert!(expected[0]["comparison"][1]["denied"].as_u64() > Some(0));
    for writer in WRITERS {
        let log = writer.log(&requests);
        assert_eq!(
            options(writer.bytes).map(|it| results(&it, &log)),
            expected,
            "{}",
            writer.format
        );
        let formats = &report("", &writer.log(&requests[..9]))["formats"];
        assert_eq!((&formats[0]["format"], &formats[1]), (&json!(writer.format), &Value::Null));
    }
}

#[test]
#[ignore = "needs ../shared/data/access.log; tests/run runs it where that exists"]
fn a_real_log_written_in_each_format_gives_the_same_figures() {
    let log = std::fs::read_to_string(REAL_LOG).unwrap();
    let request = |line: &str| {
        let words: Vec<_> = line.split(' ').collect();
        Request {
            time: Timestamp::strptime("[%d/%b/%Y:%H:%M:%S%z]", words[3..5].concat()).unwrap(),
            method: words[5][1..].into(),
            path: words[6].into(),
            bytes: words[9].parse().unwrap_or(0),
            ..Request::new(words[0], "2015-05-17T00:00:00Z")
        }
    };
    let requests: Vec<_> = log.lines().map(request).collect();
    let options = "--rate=10/minute --rate=5/10s --rate=60/hour";
    let expected = results(options, &log);
    assert_eq!([0, 1, 2].map(|at| &expected["comparison"][at]["denied"]), [1013, 413, 87]);
    for writer in WRITERS {
        assert_eq!(results(options, &writer.log(&requests)), expected, "{}", writer.format);
    }
}

#[test]
fn fractions_of_a_second_count_where_a_log_has_them() {
    let at = |time| Request::new("192.0.2.1", &format!("2015-05-17T12:00:{time}Z"));
    let requests = ["00.000", "00.750", "00.250", "00.499", "01.000"].map(at);
    for writer in WRITERS {
        let denied = if writer.has_fractions { 1 } else { 3 };
        assert_eq!(replay("1/250ms", writer.log(&requests))["denied"], denied, "{}", writer.format);
    }
}

#[test]
fn one_instant_is_one_instant_however_it_is_written() {
    let times = [
        json!("2015-05-17T12:00:00.25Z"),
        json!("2015-05-17T14:00:00,250+02:00"),
        json!("2015-05-17T11:00:00.250000999-0100"),
        json!("2015-05-17 12:00:00.250 +0000"),
        json!("17/May/2015:12:00:00.250 +00:00"),
        json!("[17/May/2015:12:00:00.250 +0000]"),
        json!(1_431_864_000.25),
        json!("1431864000.250"),
        json!("1.43186400025e+09"),
        json!(1_431_864_000_250_u64),
        json!(1_431_864_000_250_000_u64),
        json!(1_431_864_000_250_000_000_u64),
        // These have no offset, so they are in the zone that is given.
        json!("2015-05-17 14:00:00.25"),
        json!("17/May/2015:14:00:00.250"),
        json!("2015/05/17 14:00:00.250"),
    ];
    let not_times = [json!("2015-05-17"), json!("05/06/2015 12:00:00"), json!(200), json!(null)];
    let entry = |time| json!({ "ip": "192.0.2.1", "time": time }).to_string() + "\n";
    let log: String = times.iter().chain(&not_times).map(entry).collect();
    let report = report("--rate=1/ms --time-zone=Europe/Berlin", &log);
    assert_eq!(figures(&report), [15, 14, 1, 4]);
    assert_eq!(report["skipped_by_cause"], json!({ "time": 4 }));
}

#[test]
fn a_file_may_mix_formats_and_other_messages() {
    let request = Request::new("192.0.2.1", "2015-05-17T12:00:00Z");
    let others = [
        r#"{"level":"error","ts":1431864000.1,"logger":"http.log.error","request":{"remote_ip":"192.0.2.1"}}"#,
        r#"{"level":"info","ts":1431864000.1,"msg":"serving initial configuration"}"#,
        "192.0.2.1:4711 [17/May/2015:12:00:00.000] web/1: SSL handshake failure",
        "<190>1 2015-05-17T12:00:00Z web app - - - [2015-05-17T12:00:00Z] started",
        &docker("2015/05/17 12:00:00 [error] 7#7: *1 open() failed, client: 192.0.2.1"),
    ];
    let tcp =
        "::ffff:192.0.2.1:4711 [17/May/2015:12:00:00.000] db db/one 0/0/50 212 -- 1/1/0/0/0 0/0";
    let lines = WRITERS.map(|writer| (writer.write)(&request));
    let report = replay("1/s", [&lines.join("\n"), tcp, &others.join("\n")].join("\n"));
    assert_eq!(figures(&report), [16, 15, 1, 5]);
    assert_eq!(report["skipped_by_cause"], json!({ "format": 3, "not_a_request": 1, "client": 1 }));
}

#[test]
fn the_rest_of_a_line_that_docker_cut_is_not_another_request() {
    let start = line("192.0.2.1", NOON).replace("curl/8\"\n", &"x".repeat(16_384));
    let first = json!({ "log": start, "stream": "stdout" }).to_string();
    let rest = docker(line("192.0.2.66", NOON).trim_end());
    let log = [first, rest, docker(line("192.0.2.2", NOON).trim_end())].join("\n");
    assert_eq!(clients("", &log), ["192.0.2.1", "192.0.2.2"]);
}
