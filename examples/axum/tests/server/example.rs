//! The example program, as its header says to run it.

use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};

use tidegate_testkit::Redis;

use crate::{get, header};

struct Running(Child);

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

#[test]
fn the_example_limits_by_plan_and_reports_it() {
    let redis = Redis::start();
    let mut command = Command::new(env!("CARGO_BIN_EXE_tidegate-example-axum"));
    command.arg("127.0.0.1:0").env("TIDEGATE_STORE", redis.url()).stdout(Stdio::piped());
    let mut server = Running(command.spawn().unwrap());
    let url = BufReader::new(server.0.stdout.take().unwrap()).lines().next().unwrap().unwrap();
    let search = |key| get(&format!("{url}/search"), &[("x-api-key", key)]);

    assert_eq!(get(&format!("{url}/items/7"), &[]).body(), "item 7\n");
    // Enough for two allowances, in case the hour turns.
    let refused = (0..21).map(|_| search("free-key")).find(|reply| reply.status() == 429).unwrap();
    assert_eq!(header(&refused, "x-ratelimit-limit"), Some("10"));
    assert!((0..21).all(|_| search("pro-key").status() == 200));

    let metrics = get(&format!("{url}/metrics"), &[]).into_body();
    for line in [
        r#"tidegate_http_refused_total{limiter="free",reason="over_limit"} 1"#,
        r#"tidegate_keys{limiter="pro",dry_run="false"} 1"#,
    ] {
        assert!(metrics.lines().any(|found| found == line), "no {line} in {metrics}");
    }
}
