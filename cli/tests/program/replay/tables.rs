//! CSV as spreadsheets save it, and logs with a `#Fields:` line.

use serde_json::json;

use super::{clients, figures, report, words};
use crate::{assert_fails, run};

const CLOUDFRONT: &str = "#Version: 1.0
#Fields: date time x-edge-location sc-bytes c-ip cs-method cs-uri-stem cs(User-Agent) x-forwarded-for
2025-05-17\t21:59:59\tFRA2\t600\t192.0.2.1\tGET\t/a\tcurl/8\t-
2025-05-17\t22:00:00\tFRA2\t600\t192.0.2.1\tPOST\t/login\t\"odd\t-
2025-05-17\t22:00:01\tFRA2\t600\t10.0.0.1\tGET\t/a\tcurl/8\t198.51.100.9,%20192.0.2.1
";

#[test]
fn a_fields_line_names_the_columns() {
    let json = r#"{"date":"2025-05-17","time":"22:00:02","c-ip":"192.0.2.1"}"#;
    let iis = "#Software: Microsoft Internet Information Services 10.0
#Date: 2025-05-17 22:00:02
#Fields: date time s-ip cs-uri-stem c-ip cs(User-Agent) X-Forwarded-For
2025-05-17 22:00:02 10.0.0.9 /a 10.0.0.1 \"odd+agent 198.51.100.9,+192.0.2.1
#Fields: c-ip cs(User-Agent) time date
192.0.2.1 \"a quoted agent\" 22:00:03 2025-05-17
";
    let both = report("--rate=4/minute --trusted-proxies=private", &[CLOUDFRONT, iis].concat());
    assert_eq!(both["top_clients"], json!([{ "client": "192.0.2.1", "requests": 5, "denied": 1 }]));
    assert_eq!(
        (&both["skipped"], &both["formats"][0]["format"]),
        (&json!(0), &json!("W3C extended"))
    );
    assert_eq!(clients("", json), ["192.0.2.1"]);
    assert_eq!(clients("--key=cs(user-agent) --path=/login --method=POST", CLOUDFRONT), ["\"odd"]);
    assert_eq!(figures(&report("--rate=1000/day --cost=sc-bytes", CLOUDFRONT)), [3, 1, 1, 0]);
    assert_fails(run(&words("--key=user"), CLOUDFRONT.as_bytes()), "x-edge-location, sc-bytes");
}

#[test]
fn a_w3c_log_is_in_utc_whatever_the_zone() {
    // Midnight in Berlin parts the client's two requests.
    for options in ["", "--time=date", "--key=5 --time=1"] {
        let options = format!("--rate=1/day --time-zone=Europe/Berlin {options}");
        assert_eq!(figures(&report(&options, CLOUDFRONT)), [3, 0, 0, 0], "{options}");
    }
}

#[test]
fn csv_gives_the_same_figures_however_it_was_saved() {
    for (options, header, row) in [
        ("", "ip,time,tokens", "192.0.2.1,2025-05-17 12:00:SS,1200"),
        ("", "Client IP,Timestamp,Tokens", "192.0.2.1,2025-05-17 12:00:SS,\"1,200\""),
        ("", "Date,Time,IP Address,Tokens", "2025-05-17,12:00:SS,192.0.2.1,\"1,200.00\""),
        ("", "Time,client-ip,Tokens,Date", "9:00:SS,192.0.2.1,1200,2025/05/17"),
        ("", "sep=;\nDate;Time;IP;Tokens;", "17.05.2025;12:00:SS;192.0.2.1;1\u{a0}200,00;\n;;;;"),
        ("--time=day", "Day,Hour,IP,Tokens", "2025-05-17, 1:00:SS PM, 192.0.2.1, \"1,200\""),
        ("", "note,ip,ts,tokens", "\"a\r\n\n\"\"b\"\",\nc\",192.0.2.1,17474832SS,1200"),
        ("", "ip,ts,tokens,note", "192.0.2.1,17474832SS,1200,\"\n192.0.2.66,1747483200,1,\""),
        ("", "ip,note,ts,tokens", "192.0.2.1,a 5\" disk,17474832SS,1200"),
        ("--key=3 --time=1", "", "2025-05-17,12:00:SS,192.0.2.1,\"1,200\""),
    ] {
        let rows = ["01", "02", "03"].map(|second| row.replace("SS", second)).join("\n");
        let cost = if header.is_empty() { "4" } else { "tokens" };
        let options = format!("--rate=3000/day --cost={cost} {options}");
        let report = report(&options, &format!("{header}\n{rows}"));
        let top = json!([{ "client": "192.0.2.1", "requests": 3, "denied": 1 }]);
        assert_eq!((&report["top_clients"], figures(&report)), (&top, [3, 1, 1, 0]), "{row}");
    }
}

#[test]
fn a_row_that_was_cut_in_a_quote_costs_no_other_row() {
    let cut = "cut,1747483200,\"cur\n";
    for rest in ["b,1747483200,curl\n", "b,1747483200,\"curl\"\n", "b,1747483200,\"cu\nrl\"\n"] {
        let log = format!("ip,ts,agent\n{cut}{}", rest.repeat(3));
        let report = report("--rate=0/s", &log);
        assert_eq!(figures(&report), [3, 3, 1, 1], "{rest}");
        assert_eq!(report["first_skipped"]["line"], 2);
    }
    let long = format!("ip,ts,agent\n{cut}{}", "b,1747483200,curl\n".repeat(70_000));
    assert_eq!(figures(&report("--rate=0/s", &long)), [70_000, 70_000, 1, 1]);
}

#[test]
fn a_value_that_can_be_read_two_ways_is_not_guessed() {
    for (row, cause) in [
        ("a;2025-05-17;12:00:00;1.200", "may be a fraction"),
        ("a;2025-05-17;12:00:00;5,000", "may be a fraction"),
        ("a;2025-05-17;12:00:00;1,5", "no whole number"),
        ("a;05/06/2025;12:00:00;1", "whose month is in doubt"),
    ] {
        let log = format!("ip;date;time;tokens\n{row}");
        assert_fails(run(&words("--cost=tokens"), log.as_bytes()), cause);
    }
}
