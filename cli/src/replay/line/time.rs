//! Times as logs write them.

use jiff::fmt::strtime;
use jiff::fmt::temporal::Pieces;
use jiff::tz::TimeZone;

use crate::replay::arrivals::Micros;

/// The years 1970 to 3999. A limiter's clock shows no others.
const TIMES: std::ops::Range<i64> = 0..64_060_588_800_000_000;

pub const LONGEST: usize = 48;

/// Beside ISO 8601 and Unix time. None leaves a doubt about which number is the month.
const LAYOUTS: [&str; 11] = [
    "%d/%b/%Y:%H:%M:%S%.f %z",
    "%d/%b/%Y:%H:%M:%S%.f",
    "%d/%b/%Y:%H:%M:%S%.f %:z",
    "%d/%b/%Y %H:%M:%S%.f",
    "%Y/%m/%d %H:%M:%S%.f",
    "%Y-%m-%d %H:%M:%S%.f %z",
    "%Y-%m-%d %H:%M:%S%.f %:z",
    "%Y-%m-%d %H:%M:%S%.f",
    "%Y-%m-%d %I:%M:%S%.f %p",
    "%d.%m.%Y %H:%M:%S%.f",
    "%d-%b-%Y %H:%M:%S%.f",
];

pub struct Times {
    /// That of a time with no offset.
    zone: TimeZone,
    /// Neighbouring lines of a busy log mostly have the same time.
    last_text: Vec<u8>,
    last_time: Option<Micros>,
}

impl Times {
    pub fn new(zone: TimeZone) -> Self {
        Self { zone, last_text: Vec::new(), last_time: None }
    }

    pub fn parse(&mut self, text: &[u8]) -> Option<Micros> {
        let text = match text.trim_ascii() {
            [b'[', inside @ .., b']'] => inside,
            text => text,
        };
        if !(10..=LONGEST).contains(&text.len()) || !text[0].is_ascii_digit() {
            return None;
        }
        if text != self.last_text {
            text.clone_into(&mut self.last_text);
            let time = unix_time(text).or_else(|| self.calendar_time(text));
            self.last_time = time.filter(|time| TIMES.contains(time)).map(|time| time as Micros);
        }
        self.last_time
    }

    fn calendar_time(&self, text: &[u8]) -> Option<i64> {
        let iso = || {
            let pieces = Pieces::parse(text).ok()?;
            Some((pieces.date().to_datetime(pieces.time()?), pieces.to_numeric_offset()))
        };
        let other = || {
            let parsed = LAYOUTS.iter().find_map(|layout| strtime::parse(layout, text).ok())?;
            Some((parsed.to_datetime().ok()?, parsed.offset()))
        };
        let (civil, offset) = (text[4] == b'-').then(iso).flatten().or_else(other)?;
        let time = match offset {
            Some(offset) => offset.to_timestamp(civil),
            None => self.zone.to_timestamp(civil),
        };
        Some(time.ok()?.as_microsecond())
    }
}

/// `1.5e3` as `1500.000000`.
fn without_exponent(text: &[u8]) -> Option<String> {
    let number = str::from_utf8(text).ok()?.parse::<f64>().ok().filter(|it| it.is_finite())?;
    Some(format!("{number:.6}"))
}

/// Its digits tell the unit, from 2001 to 2286. So a size or a duration is not taken for a time.
fn unix_time(text: &[u8]) -> Option<i64> {
    let whole = text.iter().take_while(|byte| byte.is_ascii_digit()).count();
    let fraction = match &text[whole..] {
        [] => &[],
        [b'.', fraction @ ..] if fraction.iter().all(u8::is_ascii_digit) => fraction,
        [b'.', ..] => return unix_time(without_exponent(text)?.as_bytes()),
        _ => return None,
    };
    let digits = text[..whole].iter().chain(fraction).chain(std::iter::repeat(&b'0'));
    let micros = || digits.take(16).fold(0, |time, digit| time * 10 + i64::from(digit - b'0'));
    matches!(whole, 10 | 13 | 16 | 19).then(micros)
}
