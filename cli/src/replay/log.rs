//! Reading logs into each client's arrivals, with an account of how that went.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::io::{self, Write};
use std::path::PathBuf;

use ahash::AHashMap;
use jiff::tz::TimeZone;
use serde_json::{Value, json};

use super::arrivals::Arrivals;
use super::line::{Line, Parser, Times};
use super::progress::Progress;
use super::request::{Extractor, Reading, Request, Selection, Skip, label};
use super::rows::Joiner;
use crate::Result;
use crate::input::{self, Piece};
use crate::output::{counted, grouped, printable};

const QUOTED_OF_A_LINE: usize = 120;
const LISTED_FIELDS: usize = 80;
const LISTED_PROXIES: usize = 3;

#[derive(Default)]
pub struct Log<'o> {
    pub clients: AHashMap<Box<[u8]>, Arrivals>,
    pub requests: u64,
    readings: Vec<(Reading<'o>, u64)>,
    unselected: u64,
    /// Requests whose X-Forwarded-For was not believed, by the peer that they are counted against.
    untrusted_proxies: AHashMap<Box<[u8]>, u64>,
    skipped: BTreeMap<Skip, u64>,
    first_skipped: Option<Skipped>,
    /// The fields of the first skipped line that has any.
    choices: Vec<String>,
}

struct Skipped {
    file: String,
    line: u64,
    text: String,
}

impl<'o> Log<'o> {
    pub fn read(
        paths: &[PathBuf],
        selection: &'o Selection,
        zone: TimeZone,
        progress: &mut Progress,
    ) -> Result<Self> {
        let (mut log, mut times) = (Self::default(), Times::new(zone));
        let (extractor, requests) = (Extractor::new(selection)?, Cell::new(0));
        for path in paths {
            let (name, mut parser) = (input::name_of(path), Parser::new(selection));
            let (mut joiner, mut last_handled) = (Joiner::default(), 0);
            let mut take = |piece: Piece, parser: &mut Parser| {
                let outcome = parser.parse(piece.text, &mut times, |line, times| match line {
                    Line::Record(record) => extractor.request(&record, times).map(|it| log.add(it)),
                    Line::Passed => Ok(()),
                    Line::Unknown => Err(Skip::UnknownFormat),
                });
                if let Err(cause) = outcome
                    && piece.line != last_handled
                {
                    log.skip(&name, &piece, cause);
                    if log.requests == 0 && log.choices.is_empty() && cause != Skip::UnknownFormat {
                        log.choices = parser.choices(piece.text, &mut times);
                    }
                }
                last_handled = piece.line;
                requests.set(log.requests);
            };
            let read = input::for_each_piece(path, |piece, position| {
                joiner.push(piece, &mut parser, &mut take);
                progress.step(|| {
                    let requests = counted(requests.get(), "request");
                    format!("reading {name}: {}, {requests}", position.so_far())
                });
            });
            joiner.release(&mut parser, &mut take);
            read.map_err(|cause| format!("cannot read {name}: {cause}"))?;
        }
        if log.requests == 0 { Err(log.why_empty().into()) } else { Ok(log) }
    }

    fn add(&mut self, request: Option<Request<'_, 'o>>) {
        let Some(Request { key, arrival, reading, is_from_untrusted_proxy }) = request else {
            self.unselected += 1;
            return;
        };
        update(&mut self.clients, key.as_bytes(), |arrivals| arrivals.push(arrival));
        if is_from_untrusted_proxy {
            update(&mut self.untrusted_proxies, key.as_bytes(), |requests| *requests += 1);
        }
        match self.readings.iter_mut().find(|(known, _)| *known == reading) {
            Some((_, requests)) => *requests += 1,
            None => self.readings.push((reading, 1)),
        }
        self.requests += 1;
    }

    fn skip(&mut self, file: &str, piece: &Piece, cause: Skip) {
        *self.skipped.entry(cause).or_default() += 1;
        self.first_skipped.get_or_insert_with(|| {
            let (shown, rest) = piece.text.split_at(piece.text.len().min(QUOTED_OF_A_LINE));
            let text = printable(shown) + if rest.is_empty() { "" } else { "…" };
            Skipped { file: file.into(), line: piece.line, text }
        });
    }

    /// The first skipped line, and how many were skipped for each cause.
    fn skips(&self) -> Option<String> {
        let Skipped { file, line, text } = self.first_skipped.as_ref()?;
        let cause = |(cause, lines): (&Skip, &u64)| {
            format!("\n{} {}.", counted(*lines, "line"), cause.words().1)
        };
        let causes: String = self.skipped.iter().map(cause).collect();
        Some(format!("The first is line {line} of {file}:\n  {text}{causes}"))
    }

    fn why_empty(&self) -> String {
        let Some(skips) = self.skips() else {
            return match self.unselected {
                0 => "the log is empty".into(),
                others => format!(
                    "--path and --method select none of the log's {}; a path is matched whole, \
                     so write `/api/*` for all that is under /api",
                    counted(others, "request")
                ),
            };
        };
        let start = match self.unselected {
            0 => "no line of the log is readable".into(),
            others => format!(
                "--path and --method leave out {}, and no other line is readable",
                counted(others, "request")
            ),
        };
        let advice = match &self.choices[..self.choices.len().min(LISTED_FIELDS)] {
            [] => "A log is plain or gzip text with a request on each line: JSON, CSV with a \
                   header, the common or combined format, W3C's with a #Fields line, or that of \
                   Envoy, HAProxy or an AWS load balancer. For any other, give --key and --time \
                   as column numbers, or as the names in its header."
                .into(),
            names => format!("The log has these fields: {}", names.join(", ")),
        };
        format!("{start}. {skips}\n{advice}")
    }

    /// The busiest first.
    fn proxies(&self) -> Vec<(String, u64)> {
        let mut all: Vec<_> = self.untrusted_proxies.iter().collect();
        all.sort_unstable_by(|a, b| (b.1, a.0).cmp(&(a.1, b.0)));
        all.iter().take(LISTED_PROXIES).map(|(peer, count)| (printable(peer), **count)).collect()
    }

    pub fn json(&self) -> Value {
        let formats = self.readings.iter().map(|(reading, requests)| {
            json!({
                "format": reading.format,
                "docker": reading.in_docker,
                "key": reading.client_field(),
                "time": label(reading.time),
                "cost": reading.cost.map(label),
                "requests": requests,
            })
        });
        let causes = self.skipped.iter().map(|(cause, lines)| (cause.words().0, *lines));
        let first_skipped = self.first_skipped.as_ref();
        json!({
            "formats": formats.collect::<Value>(),
            "unselected": self.unselected,
            "forwarded_for_ignored": self.untrusted_proxies.values().sum::<u64>(),
            "skipped": self.skipped.values().sum::<u64>(),
            "skipped_by_cause": causes.collect::<Value>(),
            "first_skipped": first_skipped
                .map(|first| json!({ "file": first.file, "line": first.line, "text": first.text })),
        })
    }

    /// A warning that the figures may be those of proxies.
    pub fn proxy_warning(&self) -> Option<String> {
        let proxies = self.proxies();
        let each = proxies.iter().map(|(peer, count)| format!("{peer} ({})", grouped(*count)));
        let more = if self.untrusted_proxies.len() > proxies.len() { " and others" } else { "" };
        Some(format!(
            "X-Forwarded-For was ignored in {}, from {}{more}, so all clients behind each count as \
             one.\nName your proxies to see the real clients, as in --trusted-proxies {}",
            counted(self.untrusted_proxies.values().sum(), "request"),
            each.collect::<Vec<_>>().join(", "),
            proxies.first()?.0,
        ))
    }

    pub fn write(&self, out: &mut impl Write) -> io::Result<()> {
        for (reading, requests) in &self.readings {
            writeln!(out, "Read {} as {reading}.", counted(*requests, "request"))?;
        }
        if self.unselected > 0 {
            writeln!(out, "--path and --method left out {}.", counted(self.unselected, "request"))?;
        }
        if let Some(skips) = self.skips() {
            let lines = counted(self.skipped.values().sum(), "unreadable line");
            writeln!(out, "\nSkipped {lines}. {skips}")?;
        }
        self.proxy_warning().iter().try_for_each(|warning| writeln!(out, "\n{warning}"))
    }
}

/// Allocates only for a new key.
fn update<V: Default>(map: &mut AHashMap<Box<[u8]>, V>, key: &[u8], change: impl FnOnce(&mut V)) {
    match map.get_mut(key) {
        Some(value) => change(value),
        None => change(map.entry(key.into()).or_default()),
    }
}
