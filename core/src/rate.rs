//! Rates as people write them: `100/minute`, `10/s burst 20`, `60/minute; 1000/day`.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use crate::clock::{MILLISECOND, Micros, SECOND};
use crate::error::{Error, quoted};

const MINUTE: Micros = 60 * SECOND;
const HOUR: Micros = 60 * MINUTE;
const DAY: Micros = 24 * HOUR;
const MAX_WINDOW: Micros = 366 * DAY;
const MAX_TEXT: usize = 1024;
pub(crate) const MAX_RATES: usize = 8;

/// The first spelling is the one printed.
const UNITS: [(Micros, &[&str]); 6] = [
    (7 * DAY, &["week", "weeks", "w", "wk", "wks"]),
    (DAY, &["day", "days", "d"]),
    (HOUR, &["hour", "hours", "h", "hr", "hrs"]),
    (MINUTE, &["minute", "minutes", "m", "min", "mins"]),
    (SECOND, &["second", "seconds", "s", "sec", "secs"]),
    (MILLISECOND, &["millisecond", "milliseconds", "ms", "msec"]),
];

/// One limit over one window. It prints in a form that parses back.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Rate {
    pub(crate) limit: u32,
    pub(crate) window: Micros,
    pub(crate) burst: Option<u32>,
}

impl Rate {
    /// A burst that equals the limit is left out, so that rates which agree compare equal.
    pub(crate) fn with_capacity(limit: u32, window: Micros, capacity: u32) -> Self {
        Self { limit, window, burst: (capacity != limit).then_some(capacity) }
    }

    /// The cost admitted per window.
    pub fn limit(&self) -> u64 {
        self.limit.into()
    }

    /// The length of the window.
    pub fn window(&self) -> Duration {
        Duration::from_micros(self.window)
    }

    /// The most that is admitted at once: the limit, unless a burst was given.
    pub fn burst(&self) -> u64 {
        self.capacity().into()
    }

    pub(crate) fn capacity(&self) -> u32 {
        if self.limit == 0 { 0 } else { self.burst.unwrap_or(self.limit) }
    }

    /// Parses one rate or several, and returns them shortest window first.
    pub fn parse_all(text: &str) -> Result<Vec<Self>, Error> {
        if text.len() > MAX_TEXT {
            return Err(invalid(text, &format!("it is longer than {MAX_TEXT} bytes")));
        }
        let mut rates: Vec<Self> = Vec::new();
        for part in split(&crate::settings::trim(text)) {
            let rate = parse(&part.to_lowercase()).map_err(|why| invalid(part, &why))?;
            if let Some(twin) = rates.iter().find(|other| other.window == rate.window) {
                return Err(invalid(part, &format!("`{twin}` has the same window")));
            }
            rates.push(rate);
        }
        rates.sort_by_key(|rate| rate.window);
        match rates.len() {
            0 => Err(invalid(text, "it is empty; write one like `100/minute`")),
            1..=MAX_RATES => Ok(rates),
            _ => Err(invalid(text, &format!("a limiter takes at most {MAX_RATES} rates"))),
        }
    }
}

impl FromStr for Rate {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        match Self::parse_all(text)?[..] {
            [rate] => Ok(rate),
            _ => Err(invalid(text, "only one rate is expected here")),
        }
    }
}

impl fmt::Display for Rate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let whole = UNITS.iter().find(|(length, _)| self.window.is_multiple_of(*length));
        let (length, names) = whole.unwrap_or(&UNITS[UNITS.len() - 1]);
        match self.window / length {
            1 => write!(f, "{}/{}", self.limit, names[0])?,
            many => write!(f, "{}/{many} {}", self.limit, names[1])?,
        }
        self.burst.map_or(Ok(()), |burst| write!(f, " burst {burst}"))
    }
}

fn invalid(part: &str, why: &str) -> Error {
    Error::Invalid(format!("invalid rate {}: {why}", quoted(part)))
}

/// Splits at `;`, and at a comma that is neither inside a number nor before `burst`.
fn split(text: &str) -> impl Iterator<Item = &str> {
    let is_digit = |c: char| c.is_ascii_digit();
    let separates = |&(at, mark): &(usize, &str)| {
        let (before, after) = (&text[..at], &text[at + 1..]);
        let in_number = before.ends_with(is_digit) && after.starts_with(is_digit);
        mark == ";" || (!in_number && after.trim_start().starts_with(is_digit))
    };
    let ends = text.match_indices([';', ',']).filter(separates).map(|(at, _)| at);
    let mut parts = Vec::new();
    let mut start = 0;
    for end in ends.chain([text.len()]) {
        parts.push(text[start..end].trim());
        start = end + 1;
    }
    parts.into_iter().filter(|part| !part.is_empty())
}

fn parse(text: &str) -> Result<Rate, String> {
    let mut rest = Cursor(text);
    let limit = rest.number()?.ok_or("it must start with a whole number, like `100/minute`")?;
    rest.skip(&["requests", "request", "reqs", "req", "r"]);
    if !rest.skip(&["/", "per"]) {
        return Err("`/` or `per` must follow the number, like `100/minute`".into());
    }
    let units = rest.number()?.unwrap_or(1);
    let window = u64::from(units).saturating_mul(unit(rest.word())?);
    if !(1..=MAX_WINDOW).contains(&window) {
        return Err("the window must be from 1 millisecond to 366 days".into());
    }
    let mut burst = None;
    rest.skip(&[","]);
    if rest.skip(&["burst"]) {
        rest.skip(&["=", ":"]);
        burst = Some(rest.number()?.ok_or("a number must follow `burst`")?);
    }
    if burst == Some(0) && limit > 0 {
        return Err("the burst must be at least 1".into());
    }
    match rest.0.trim() {
        "" => Ok(Rate { limit, window, burst }),
        extra => Err(format!("{} is not understood; separate rates with `;`", quoted(extra))),
    }
}

fn unit(word: &str) -> Result<Micros, String> {
    match UNITS.iter().find(|(_, names)| names.contains(&word)) {
        Some((length, _)) => Ok(*length),
        None => Err(match word {
            "month" | "months" | "mo" | "mon" => "months differ in length; write `30 days`".into(),
            "year" | "years" | "y" | "yr" => "years differ in length; write `365 days`".into(),
            "" => "the unit is missing; use second, minute, hour, day or week".into(),
            _ => format!("{} is no unit; use second, minute, hour, day or week", quoted(word)),
        }),
    }
}

struct Cursor<'a>(&'a str);

impl<'a> Cursor<'a> {
    fn skip(&mut self, choices: &[&str]) -> bool {
        let rest = choices.iter().find_map(|choice| self.0.trim_start().strip_prefix(choice));
        self.0 = rest.unwrap_or(self.0);
        rest.is_some()
    }

    fn take_while(&mut self, belongs: impl Fn(char) -> bool) -> &'a str {
        let text = self.0.trim_start();
        let (taken, rest) = text.split_at(text.find(|c| !belongs(c)).unwrap_or(text.len()));
        self.0 = rest;
        taken.trim_end()
    }

    fn word(&mut self) -> &'a str {
        self.take_while(char::is_alphabetic)
    }

    /// Digits, optionally in groups of three.
    fn number(&mut self) -> Result<Option<u32>, String> {
        let groups_digits = |c: char| matches!(c, ',' | '_' | '\'') || c.is_whitespace();
        let text = self.take_while(|c| c.is_ascii_digit() || c == '.' || groups_digits(c));
        if text.is_empty() {
            return Ok(None);
        }
        let groups: Vec<&str> = text.split(groups_digits).collect();
        let in_thousands = (1..=3).contains(&groups[0].len())
            && !groups[0].starts_with('0')
            && groups[1..].iter().all(|group| group.len() == 3);
        if text.contains('.') || (groups.len() > 1 && !in_thousands) {
            let text = quoted(text);
            return Err(format!("{text} is not a whole number; write 1000, or `1/2 s` for a half"));
        }
        let too_large = |_| format!("{} is over the maximum, {}", quoted(text), u32::MAX);
        groups.concat().parse().map(Some).map_err(too_large)
    }
}
