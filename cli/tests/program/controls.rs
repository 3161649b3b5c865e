use std::io::Read;
use std::process::{Command, Stdio};

use serde_json::json;
use tidegate::{Limiter, Reason};
use tidegate_testkit::{PATIENCE, wait_until};

use crate::operating::{limiter, on_each_store};
use crate::{assert_fails, assert_inert, json_of, run, text_of};

#[test]
fn an_operator_blocks_overrides_sets_and_unsets() {
    on_each_store(|store| {
        let api = limiter(store, "api", &[]);
        let on = |words: &[&str]| run(&[words, &["--store", store, "--name", "api"]].concat(), b"");
        let said = text_of(on(&["block", "192.0.2.1", "--for", "1H"]));
        assert!(
            said.starts_with("192.0.2.1 in api: key ") && said.contains(" is blocked until 20"),
            "{said}"
        );
        let given =
            json_of(on(&["override", "acme", "--rate", "900/300 days", "--for=7d", "--json"]));
        assert_eq!(
            (&given["controls"][0]["kind"], &given["controls"][0]["key"]),
            (&json!("override"), &json!("acme"))
        );
        let said = text_of(on(&["set", "--rate", "7/300 days", "--dry-run", "off"]));
        assert!(
            said.contains("api: the rate is 7/300 days until")
                && said.contains("the dry run is off"),
            "{said}"
        );
        let limits = || ["acme", "k"].map(|key| api.usage(key).map_or(0, |it| it[0].rate.limit()));
        wait_until("the node has them", || limits() == [900, 7]);
        assert_eq!(api.check("192.0.2.1", 1).reason, Some(Reason::Blocked));

        let listed = &json_of(on(&["list", "--json"]))["limiters"][0]["controls"];
        let hours = |at: usize| (listed[at]["left"].as_f64().unwrap() / 3600.0).round();
        assert_eq!([0, 1, 2, 3].map(hours), [24.0, 24.0, 168.0, 1.0]);
        assert!(text_of(on(&["list"])).contains(" gets 900/300 days until 20"));
        assert!(text_of(on(&["status", "192.0.2.1"])).contains("in api is blocked for another"));
        assert_eq!(json_of(on(&["status", "acme", "--json"]))["rates"][0]["limit"], 900);

        assert!(
            text_of(on(&["unset", "--digest", listed[2]["digest"].as_str().unwrap()]))
                .starts_with("Lifted: ")
        );
        assert_eq!(text_of(on(&["unset"])).lines().count(), 2);
        assert!(text_of(on(&["unset"])).starts_with("Nothing is set"));
        assert!(text_of(on(&["reset", "192.0.2.1"])).contains("its block is lifted"));
        wait_until("the node has none", || limits() == [5, 5] && api.allow("192.0.2.1"));

        assert_fails(on(&["set", "--rate", "5/minute"]), "a window that the limiter lacks");
        assert_fails(on(&["set"]), "--rate");
        assert_fails(on(&["block"]), "--digest");
        assert_fails(on(&["block", "k", "--for", "60"]), "unit");
    });
}

#[test]
fn status_without_a_name_looks_in_every_limiter() {
    on_each_store(|store| {
        let _open = [
            limiter(store, "api", &[("k", 2)]),
            limiter(store, "idle", &[]),
            limiter(store, "login", &[("k", 5)]),
        ];
        let report = text_of(run(&["status", "k", "--store", store], b""));
        assert!(report.starts_with("k in login is limited for another 60d"), "{report}");
        assert!(
            report.contains("refused by 5/300 days") && report.contains("k in api is within"),
            "{report}"
        );
        assert!(report.ends_with("k has nothing in use in 1 other limiter.\n"), "{report}");
        let all = json_of(run(&["status", "k", "--store", store, "--json"], b""));
        assert_eq!((&all["limited"], &all["limiters"][0]["remaining"]), (&json!(true), &json!(3)));
    });
}

fn refusing(store: &str, name: &str, key: &[u8], times: usize) -> Limiter {
    let builder = Limiter::builder("0/day").name(name).store(store).timeout(PATIENCE);
    let limiter = builder.sync_interval(PATIENCE).reveal_keys(name == "open").build().unwrap();
    assert!((0..times).all(|_| !limiter.allow(key)));
    limiter.flush(PATIENCE).unwrap();
    limiter
}

#[test]
fn top_shows_digests_and_only_revealed_text_which_stays_text() {
    on_each_store(|store| {
        let top = |words: &[&str]| run(&[&["top", "--store", store], words].concat(), b"");
        assert_eq!(text_of(top(&[])), "Nothing was refused in the last minute.\n");
        let hostile = "\x1b]0;x\x07\r\n\u{9b}2J\u{202e}";
        let _open = [
            refusing(store, "api", b"secret", 1200),
            refusing(store, "open", hostile.as_bytes(), 3),
        ];
        let keys = &json_of(top(&["--json"]))["keys"];
        assert_eq!(
            [&keys[0]["name"], &keys[0]["key"], &keys[0]["refused"]],
            [&json!("api"), &json!(null), &json!(1200)]
        );
        assert_eq!(keys[1]["key"], hostile);
        let (report, digest) = (text_of(top(&[])), keys[0]["digest"].as_str().unwrap());
        assert!(
            report.contains(&format!("1,200  {digest}")) && !report.contains("secret"),
            "{report}"
        );
        assert_inert(&(report + &text_of(top(&["--json"]))));
        let status = text_of(run(&["status", "--digest", digest, "--store", store], b""));
        assert!(status.contains(&format!("Key {digest} in api is refused")), "{status}");
    });
}

#[test]
fn top_refreshes_on_a_terminal() {
    on_each_store(|store| {
        let _api = refusing(store, "api", b"k", 3);
        // A shell starts a background job with Ctrl-C ignored, and children inherit that.
        let on_terminal = "import pty, signal, sys; signal.signal(signal.SIGINT, signal.SIG_DFL); \
                           pty.spawn(sys.argv[1:])";
        let mut command = Command::new("python3");
        command.args(["-c", on_terminal, env!("CARGO_BIN_EXE_tidegate"), "top", "--store", store]);
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let (mut screens, mut byte) = (String::new(), [0]);
        while screens.matches("\x1b[2JRefused in the last minute").count() < 2 {
            child.stdout.as_mut().unwrap().read_exact(&mut byte).unwrap();
            screens.push(byte[0].into());
        }
        // Ctrl-C.
        std::io::Write::write_all(child.stdin.as_mut().unwrap(), b"\x03").unwrap();
        assert!(child.wait().unwrap().success());
    });
}
