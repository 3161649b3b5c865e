//! Seeded random input for what reads users' and clients' text. `TIDEGATE_FUZZ_ROUNDS` sets how much.

use std::collections::HashMap;
use std::time::Duration;

use envoy_types::pb::envoy::extensions::common::ratelimit::v3::rate_limit_descriptor::Entry;
use envoy_types::pb::google::protobuf::Any;
use envoy_types::pb::ratelimit::config::ratelimit::v3::{
    RateLimitConfig, RateLimitDescriptor, RateLimitPolicy,
};
use fastrand::Rng;
use prost_reflect::prost::Message;

use crate::config::{Config, Files, Loading, RESOURCE_TYPE, tree};
use crate::counter::Common;
use crate::response::Extras;
use crate::rules::Rules;
use crate::service::{Behaviour, Service};
use crate::{Result, http, names};

const RULES: &str = "domain: edge
descriptors:
  - key: a
    detailed_metric: true
    rate_limit: &small {name: one, unit: second, requests_per_unit: 5}
    descriptors:
      - {key: b, value: 'x*y', share_threshold: true, shadow_mode: true, rate_limit: *small}
  - key: a
    value: 7
    quota_mode: true
    metadata: {tier: {name: gold, weights: [1, 2.5]}}
    rate_limit:
      rate: 10/s burst 20; 1000/month from day 17
      mode: strict
      time_zone: Europe/Berlin
      replaces:
        - name: one
  - key: b
    rate_limit:
      unlimited: yes
";

const REQUEST: &str = r#"{"domain": "edge", "hitsAddend": 1, "descriptors": [
  {"entries": [{"key": "a", "value": "7"}], "hits_addend": "0"},
  {"entries": [{"key": "a", "value": "1"}, {"key": "b", "value": "xy"}]},
  {"entries": [{"key": "a", "value": "2"}], "isNegativeHits": true, "hitsAddend": 2},
  {"entries": [{"key": "a", "value": "3"}], "limit": {"requestsPerUnit": 3, "unit": 1}},
  {"entries": [{"key": "b"}], "limit": {"requests_per_unit": 9, "unit": "HOUR"}},
  {"entries": [{"key": "b", "value": "1"}]}]}"#;

const WORDS: &str = "0|1|7|-1|1e400|4294967295|18446744073709551615|null|true|~|*|&|<<: |- |: |\n|  \
|---\n|[|]|{|}|,|\"|'|\\|\\ud800|%|#|!!binary |.nan|é|\u{feff}|\0|\t|\r";

fn rounds() -> impl Iterator<Item = Rng> {
    let rounds = std::env::var("TIDEGATE_FUZZ_ROUNDS").map_or(2000, |it| it.parse().unwrap());
    (0..rounds).map(Rng::with_seed)
}

fn mutated(sample: impl AsRef<[u8]>, rng: &mut Rng) -> Vec<u8> {
    let sample = sample.as_ref();
    let (mut bytes, words) = (sample.to_vec(), WORDS.split('|').collect::<Vec<_>>());
    for _ in 0..rng.usize(1..4) {
        let start = rng.usize(..bytes.len());
        let end = (start + rng.usize(..3).pow(3)).min(bytes.len());
        let from = rng.usize(..sample.len());
        let new = match rng.u8(..5) {
            0 => &[][..],
            1 => &[rng.u8(..)],
            2 => &sample[from..(from + rng.usize(..80)).min(sample.len())],
            _ => rng.choice(&words).unwrap().as_bytes(),
        };
        bytes.splice(start..end, new.to_vec());
    }
    bytes
}

fn parsed(text: &str) -> Result<Config> {
    let files = Files { texts: vec![("rules.yaml".into(), text.into())], ignored: Vec::new() };
    Config::parse(files, &Loading::default())
}

fn rules() -> Rules {
    let empty = Rules::empty(
        Loading::default(),
        Common { store: Some("memory://".into()), ..Common::default() },
    );
    empty.followed_by(parsed(RULES).unwrap()).unwrap()
}

#[test]
fn a_mangled_configuration_loads_or_is_refused_with_its_file() {
    let (rules, mut loaded) = (rules(), 0);
    for mut rng in rounds() {
        let text = String::from_utf8_lossy(&mutated(RULES, &mut rng)).into_owned();
        match parsed(&text).and_then(|config| rules.followed_by(config)) {
            Ok(_) => loaded += 1,
            Err(problem) => assert!(problem.starts_with("rules.yaml:"), "{problem} for {text}"),
        }
    }
    assert!(loaded > 0);
}

#[test]
fn a_mangled_resource_loads_or_is_refused() {
    let descriptor = |key: &str, unit, descriptors| RateLimitDescriptor {
        key: key.into(),
        rate_limit: Some(RateLimitPolicy { unit, requests_per_unit: 5, ..Default::default() }),
        descriptors,
        ..Default::default()
    };
    let descriptors = vec![descriptor("a", 1, vec![descriptor("b", 7, Vec::new())])];
    let sample = RateLimitConfig { name: "n".into(), domain: "edge".into(), descriptors };
    let (rules, sample, mut loaded) = (rules(), sample.encode_to_vec(), 0);
    for mut rng in rounds() {
        let resource = Any { type_url: RESOURCE_TYPE.into(), value: mutated(&sample, &mut rng) };
        let config = Config::from_resources(vec![resource], &Loading::default());
        match config.and_then(|config| rules.followed_by(config)) {
            Ok(_) => loaded += 1,
            Err(problem) => assert!(problem.contains("resource"), "{problem}"),
        }
    }
    assert!(loaded > 0);
}

#[tokio::test]
async fn mangled_json_is_refused_or_gets_a_status_for_each_descriptor() {
    let headers = Some(["a", "b", "c"].map(String::from));
    let extras = Extras { response_headers: headers, request_headers: None, metadata: true };
    let service = Service::new(rules(), Behaviour { extras, ..Behaviour::default() });
    let mut answered = 0;
    for mut rng in rounds() {
        let Ok(request) = http::read_request(&mutated(REQUEST, &mut rng)) else { continue };
        let Ok(response) = service.answer(&request, Duration::MAX).await else { continue };
        assert_eq!(response.statuses.len(), request.descriptors.len());
        let is_explained = response.statuses.iter().any(|it| it.code == response.overall_code);
        assert!(is_explained, "{request:?} got {response:?}");
        http::write_response(&response).unwrap();
        answered += 1;
    }
    assert!(answered > 0);
}

fn short_text(rng: &mut Rng, pieces: &[&str], most: usize) -> String {
    (0..rng.usize(..=most)).map(|_| *rng.choice(pieces).unwrap()).collect()
}

#[test]
fn different_descriptors_have_different_keys_and_names() {
    let long = "é".repeat(100);
    let pieces = ["a", ",", "=", "%", "2C", "%2C", ":", " ", "\"", "_", &long];
    let (mut keys, mut names) = (HashMap::new(), HashMap::new());
    for mut rng in rounds() {
        for _ in 0..20 {
            let [domain, a, b, c, d] = [(); 5].map(|()| short_text(&mut rng, &pieces, 2));
            let mut entries = vec![Entry { key: a, value: b }, Entry { key: c, value: d }];
            let values: Vec<_> = entries.iter().map(|entry| entry.value.clone()).collect();
            let key = names::key(&entries, &[0, 1]).into_owned();
            assert_eq!(*keys.entry(key).or_insert(values.clone()), values);

            entries.truncate(rng.usize(1..=2));
            let name = names::of_rule("", &domain, &names::path_of(&entries));
            assert!(name.len() <= 200 && name == name.trim().trim_matches('"'), "{name}");
            let rule = (domain, entries);
            assert_eq!(*names.entry(name).or_insert(rule.clone()), rule);
        }
    }
}

#[test]
fn wildcards_match_as_a_search_of_every_split_does() {
    fn by_search(pattern: &[u8], value: &[u8]) -> bool {
        match pattern {
            [] => value.is_empty(),
            [b'*', rest @ ..] => (0..=value.len()).any(|skip| by_search(rest, &value[skip..])),
            [first, rest @ ..] => value.first() == Some(first) && by_search(rest, &value[1..]),
        }
    }
    for mut rng in rounds() {
        let [start, end, value] =
            [3, 3, 6].map(|most| short_text(&mut rng, &["a", "é", "*"], most));
        let pattern = format!("{start}*{end}");
        let expected = by_search(pattern.as_bytes(), value.as_bytes());
        assert_eq!(tree::matches(&pattern, &value), expected, "{pattern} on {value}");
    }
}
