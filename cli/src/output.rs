//! Text for a terminal.

use std::io::{self, Write};
use std::time::{Duration, SystemTime};

use serde_json::Value;
use tidegate::{Algorithm, Rate};

/// Someone else's bytes, with nothing left in them that a terminal would act on.
pub fn printable(bytes: &[u8]) -> String {
    let mut text = String::new();
    for chunk in bytes.utf8_chunks() {
        for character in chunk.valid().chars() {
            match character {
                '"' | '\'' | '\\' => text.push(character),
                _ => text.extend(character.escape_debug()),
            }
        }
        text.extend(chunk.invalid().escape_ascii().map(char::from));
    }
    text
}

/// A limiter's name, as a heading.
pub fn limiter(name: &str, dry_run: bool) -> String {
    printable(name.as_bytes()) + if dry_run { " (dry run)" } else { "" }
}

/// `1234567` as `1,234,567`.
pub fn grouped(number: u64) -> String {
    match number {
        0..1000 => number.to_string(),
        _ => format!("{},{:03}", grouped(number / 1000), number % 1000),
    }
}

/// `1 node`, `2 nodes`.
pub fn counted(number: u64, noun: &str) -> String {
    format!("{} {noun}{}", grouped(number), if number == 1 { "" } else { "s" })
}

pub fn percent(part: u64, whole: u64) -> String {
    match 100.0 * part as f64 / whole.max(1) as f64 {
        share if part > 0 && share < 0.1 => "<0.1%".into(),
        share if part < whole && share > 99.9 => ">99.9%".into(),
        share => format!("{share:.1}%"),
    }
}

/// Rounded up, so that waiting so long is enough.
pub fn span(time: Duration) -> String {
    let milliseconds = time.as_micros().div_ceil(1000);
    let seconds = milliseconds.div_ceil(1000);
    let (minutes, hours) = (seconds.div_ceil(60), seconds.div_ceil(3600));
    match milliseconds {
        0 => "-".into(),
        1..1000 => format!("{milliseconds}ms"),
        _ if seconds < 60 => format!("{seconds}s"),
        _ if seconds < 3600 => format!("{}m {}s", seconds / 60, seconds % 60),
        _ if minutes < 24 * 60 => format!("{}h {}m", minutes / 60, minutes % 60),
        _ => format!("{}d {}h", hours / 24, hours % 24),
    }
}

/// `60/minute (token_bucket); 1000/day (fixed_window)`.
pub fn described(rates: &[(Rate, Algorithm)]) -> String {
    let each: Vec<_> = rates.iter().map(|(rate, by)| format!("{rate} ({by})")).collect();
    each.join("; ")
}

pub fn unix_seconds(time: SystemTime) -> f64 {
    time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_secs_f64()
}

/// An unlimited rate has no limit, burst or remainder to show.
pub fn if_limited(rate: Rate, figure: u64) -> Option<u64> {
    (!rate.is_unlimited()).then_some(figure)
}

pub fn rate_json(rate: Rate, algorithm: Algorithm) -> Value {
    serde_json::json!({
        "rate": rate.to_string(),
        "algorithm": algorithm.as_str(),
        "limit": if_limited(rate, rate.limit()),
        "burst": if_limited(rate, rate.burst()),
        "window": rate.window().as_secs_f64(),
        "billing_day": rate.billing_day(),
    })
}

pub fn rates_json(rates: &[(Rate, Algorithm)]) -> Value {
    rates.iter().map(|&(rate, algorithm)| rate_json(rate, algorithm)).collect()
}

/// JSON lets through controls and marks of direction above ASCII, which some terminals obey, so those are escaped too.
pub fn json(out: &mut impl Write, value: &Value) -> io::Result<()> {
    let mut text = String::new();
    for character in format!("{value:#}").chars() {
        match character {
            '\u{7f}'.. if character.escape_debug().len() > 1 => {
                let units = character.encode_utf16(&mut [0; 2]).to_vec();
                text.extend(units.iter().map(|unit| format!("\\u{unit:04x}")));
            }
            _ => text.push(character),
        }
    }
    writeln!(out, "{text}")
}

/// The first column is set to the left and the others to the right.
pub fn table<const COLUMNS: usize>(
    out: &mut impl Write,
    titles: [&str; COLUMNS],
    rows: impl IntoIterator<Item = [String; COLUMNS]>,
) -> io::Result<()> {
    let rows: Vec<_> = [titles.map(String::from)].into_iter().chain(rows).collect();
    let width = |column: usize| rows.iter().map(|row| row[column].chars().count()).max();
    let widths: [_; COLUMNS] = std::array::from_fn(|column| width(column).unwrap_or(0));
    for row in &rows {
        write!(out, "  {:1$}", row[0], widths[0])?;
        for (cell, width) in row.iter().zip(widths).skip(1) {
            write!(out, "  {cell:>width$}")?;
        }
        writeln!(out)?;
    }
    Ok(())
}
