//! Rates, options and keys as people give them, and as they should not.

use std::net::IpAddr;
use std::time::Duration;

use tidegate::{Algorithm, Builder, Error, Limiter, ManualClock, Mode, OnOutage, Rate};

use crate::{manual, passes};

#[track_caller]
fn refused(builder: Builder, naming: &str) -> String {
    let Err(Error::Invalid(message)) = builder.build() else { panic!("no error with {naming}") };
    assert!(message.contains(naming), "{message}");
    message
}

#[test]
fn rates_are_read_as_people_type_them() {
    let spellings: [(&str, &[&str]); 10] = [
        ("100/minute", &["100 per minute", "100/min", "100/m", "100r/m", "100 PER Minute"]),
        ("100/minute", &[" 100 / minute\r\n", "\u{feff}100/60s", "100 requests per 1 minute;"]),
        ("5/15 minutes", &["5/15m", "5 per 15 mins", "5/900 seconds"]),
        ("1000/day", &["1,000/day", "1_000/d", "1 000/24h", "1\u{a0}000 per day", "1000/day,"]),
        ("10/second burst 20", &["10/s burst 20", "10r/s burst=20", "10/sec, Burst: 20"]),
        ("60/minute; 1000/day", &["1000/day;60/minute", "60/m, 1,000/d", "60/m,1000/d"]),
        ("4294967295/366 days", &["4,294,967,295/8784 hours"]),
        ("100/month", &["100 per month", "100/1 Month", "100/mo", "100/month from day 1"]),
        ("9/second; 5/month from day 31", &["5/month, from day 31, 9/s", "9/s;5/mo FROM DAY 31"]),
        ("10000000000000/day", &["10,000,000,000,000/day"]),
    ];
    for (plain, others) in spellings {
        for text in others.iter().chain([&plain]) {
            assert_eq!(Limiter::new(text).map(|limiter| limiter.rate()).as_deref(), Ok(plain));
        }
    }
}

#[test]
fn a_bad_rate_names_its_fault() {
    let nine = (1..=9).map(|seconds| format!("1/{seconds}s;")).collect::<String>();
    for (rate, naming) in [
        (" ", "empty"),
        ("100", "`/` or `per`"),
        ("100/", "unit is missing"),
        ("-1/s", "whole number"),
        ("1.5/s", "`1.5`"),
        ("1,00/s", "`1,00`"),
        ("100/2 months", "one month"),
        ("100/year", "365 days"),
        ("100/month from day 32", "`32`"),
        ("100/month from day 0", "`0`"),
        ("100/month from day 257", "`257`"),
        ("100/month from 17", "`from day 17`"),
        ("100/week from day 2", "only a month"),
        ("100/month burst 5", "fixed_window"),
        ("10000000000001/day", "10000000000000"),
        ("100/fortnight", "`fortnight`"),
        ("4294967296/s", "4294967295"),
        ("1/367 days", "366 days"),
        ("1/4294967295 weeks", "366 days"),
        ("1/0s", "1 millisecond"),
        ("1/s burst", "follow `burst`"),
        ("1/s burst 0", "at least 1"),
        ("1/s nodelay", "`nodelay`"),
        ("1/s 5/m", "`5/m`"),
        ("1/m; 2/60s", "same window"),
        (&nine, "at most 8"),
        (&"1".repeat(1 << 20), "longer than"),
    ] {
        assert!(refused(Limiter::builder(rate), naming).len() < 200);
    }
}

#[test]
fn any_text_is_a_rate_that_prints_back_or_an_error() {
    let pieces = [
        "0",
        "1",
        "15",
        "000",
        "4294967295",
        "/",
        "/",
        " per ",
        "r",
        "s",
        "ms",
        "day",
        "week",
        "5/month",
        " from day ",
        " ",
        ",",
        ";",
        ".",
        "_",
        "burst",
        "=",
        "İ",
        "\u{a0}",
        "\0",
        "٣",
        "5/s",
        "7/2h",
    ];
    let (mut dice, mut understood) = (fastrand::Rng::with_seed(1), 0);
    for _ in 0..50_000 {
        let text: String = (0..dice.u8(..8)).map(|_| dice.choice(pieces).unwrap()).collect();
        for rate in Rate::parse_all(&text).unwrap_or_default() {
            assert_eq!(rate.to_string().parse(), Ok(rate), "{text:?}");
            understood += 1;
        }
    }
    assert!(understood > 500);
}

#[test]
fn a_bad_option_names_its_fault() {
    let plain = || Limiter::builder("1/s");
    refused(plain().max_keys(0), "max_keys");
    refused(plain().max_keys(usize::MAX), "max_keys");
    refused(plain().name(" "), "name");
    refused(plain().name("n".repeat(201)), "200 bytes");
    for time in [Duration::ZERO, Duration::MAX] {
        refused(plain().timeout(time), "timeout");
        refused(plain().sync_interval(time), "sync_interval");
    }
    refused(Limiter::builder("1/s burst 2").algorithm(Algorithm::FixedWindow), "token_bucket");
    for algorithm in [Algorithm::TokenBucket, Algorithm::SlidingWindow] {
        for rate in ["1/month", "4294967296/day"] {
            let message = refused(Limiter::builder(rate).algorithm(algorithm), "fixed_window");
            assert!(message.contains(rate), "{message}");
        }
    }
    for zone in ["Europe/Berlim", "+01:00", "CET-1CEST", "Etc/Unknown", "Europe", "Europe/"] {
        refused(plain().time_zone(zone), &format!("`{zone}`"));
    }
    refused(plain().time_zone(" "), "time_zone");
    let spelled = plain().time_zone(" europe/berlin\n").build().unwrap();
    assert_eq!(spelled.time_zone(), Some("Europe/Berlin"));

    assert_eq!("\u{feff} Sliding-Window\n".parse(), Ok(Algorithm::SlidingWindow));
    assert!("leaky".parse::<Algorithm>().unwrap_err().to_string().contains("`leaky`"));
    for mode in [Mode::Strict, Mode::Leased] {
        let builder = Limiter::builder("5/minute").name("api").mode(mode);
        assert!(builder.clone().build().unwrap_err().to_string().contains("needs a store"));
        assert!(builder.store("memory://").build().is_ok());
    }
    assert!("exact".parse::<Mode>().unwrap_err().to_string().contains("strict"));
    assert!("".parse::<OnOutage>().unwrap_err().to_string().contains("on_outage"));
}

#[test]
fn a_bad_url_names_its_fault_and_not_its_password() {
    for (url, naming) in [
        ("", "empty"),
        ("127.0.0.1", "scheme"),
        ("shm:/run/app", "`://`"),
        ("user:hunter2@127.0.0.1/x://", "scheme"),
        ("reddis://:hunter2@127.0.0.1", "`reddis`"),
        ("memory://hunter2", "nothing may follow"),
    ] {
        assert!(!refused(Limiter::builder("1/s").name("n").store(url), naming).contains("hunter2"));
    }
    refused(Limiter::builder("1/s").store("shm://"), "needs a name");
    assert!(Limiter::builder("1/s").store("\u{feff}MEMORY://\r\n").build().unwrap().allow("k"));
}

#[test]
fn keys_of_any_bytes_and_length_are_told_apart() {
    let mut keys: Vec<Vec<u8>> = (1..=255).map(|byte| vec![byte]).collect();
    keys.push(Vec::new());
    for length in (1..300).chain([1 << 20]) {
        keys.push(vec![0; length]);
        for at in [0, length / 2, length - 1].into_iter().filter(|_| length > 2) {
            keys.push(vec![0; length]);
            keys.last_mut().unwrap()[at] = 0xff;
        }
    }
    let (limiter, _clock) = manual("1/minute", Algorithm::TokenBucket);
    assert!(keys.iter().all(|key| passes(&limiter, key, 2) == 1));
}

#[test]
fn a_number_or_an_address_is_the_same_key_as_its_text() {
    let (limiter, _clock) = manual("1/minute", Algorithm::TokenBucket);
    assert!(limiter.allow(7) && !limiter.allow("7") && !limiter.allow(b"7"));
    assert!(limiter.allow(i128::MIN) && !limiter.allow(i128::MIN.to_string()));
    for text in ["192.0.2.1", "ffff:ffff:ffff:ffff:ffff:ffff:ffff:fffe"] {
        assert!(limiter.allow(text.parse::<IpAddr>().unwrap()) && !limiter.allow(text));
    }
}

#[test]
fn extreme_rates_costs_and_times_get_consistent_answers() {
    for algorithm in Algorithm::ALL {
        let mut rates = vec!["1/ms", "1/366 days", "4294967295/ms", "4294967295/366 days", "0/ms"];
        let mut most = u64::from(u32::MAX);
        if algorithm == Algorithm::FixedWindow {
            rates.extend(["10000000000000/ms", "10000000000000/month from day 31", "0/month"]);
            most = 10_000_000_000_000;
        }
        let zones = [None, Some("Pacific/Kiritimati"), Some("America/Adak")];
        for (rate, zone) in rates.iter().flat_map(|rate| zones.map(|zone| (rate, zone))) {
            for start in [Duration::ZERO, Duration::MAX] {
                let clock = ManualClock::at(start);
                let builder = Limiter::builder(rate).algorithm(algorithm).max_keys(1);
                let builder = zone.into_iter().fold(builder, Builder::time_zone);
                let limiter = builder.clock(&clock).build().unwrap();
                for gap in [Duration::ZERO, Duration::from_secs(1 << 31), Duration::MAX] {
                    clock.advance(gap);
                    for cost in [0, 1, most, most + 1, u64::MAX] {
                        let charged = (0..20).all(|_| limiter.charge(cost, cost).is_ok());
                        let decision = limiter.wait(cost, cost, Duration::ZERO);
                        assert_eq!(decision.allowed, decision.retry_after.is_zero());
                        assert_eq!(
                            [charged, limiter.refund(cost, cost).is_ok()],
                            [cost <= most; 2]
                        );
                    }
                }
                limiter.flush(Duration::MAX).unwrap();
            }
        }
    }
}

#[test]
fn quotes_that_an_env_file_leaves_on_a_setting_change_nothing() {
    for quote in ['"', '\''] {
        let saved = |text| format!("{quote}{text}{quote}\r\n");
        let builder = Limiter::builder(&saved("5/minute")).mode(saved("eventual").parse().unwrap());
        let limiter = builder.name(saved("api")).store(saved("memory://")).build().unwrap();
        assert_eq!((limiter.rate().as_str(), limiter.name()), ("5/minute", Some("api")));
    }
    let limiter = Limiter::builder("5/minute").name(r#""a" or "b""#).build().unwrap();
    assert_eq!(limiter.name(), Some(r#""a" or "b""#));
}
