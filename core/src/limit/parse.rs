//! Rates as people write them: `100/minute`, `10/s burst 20`, `60/minute; 1000/month from day 17`.
//!
//! `with_rate` parses on every request, so nothing here allocates unless the text is wrong.

use std::str::FromStr;

use arrayvec::ArrayVec;

use super::rate::{DAY, MAX_QUOTA, MAX_RATES, MONTH, Rate, UNITS, UNLIMITED};
use crate::base::clock::Micros;
use crate::base::error::Error;
use crate::base::text::{quoted, trim};

pub(crate) const MAX_WINDOW: Micros = 366 * DAY;
const MAX_TEXT: usize = 1024;
const NO_LIMIT: &str = "unlimited";

pub(crate) type Rates = ArrayVec<Rate, MAX_RATES>;

/// Parses one rate or several, and returns them shortest window first.
pub(crate) fn parse_rates(text: &str) -> Result<Rates, Error> {
    if text.len() > MAX_TEXT {
        return Err(invalid(text, &format!("it is longer than {MAX_TEXT} bytes")));
    }
    let mut rates = Rates::new();
    let mut rest = trim(text);
    while !rest.is_empty() {
        let part;
        (part, rest) = split_first(rest);
        if after_spaces(part).is_empty() {
            continue;
        }
        let rate = parse(part).map_err(|why| invalid(part, &why))?;
        let index = rates.partition_point(|other| other.window < rate.window);
        if let Some(same_window) = rates.get(index).filter(|other| other.window == rate.window) {
            return Err(invalid(part, &format!("`{same_window}` has the same window")));
        }
        if rates.try_insert(index, rate).is_err() {
            return Err(invalid(text, &format!("a limiter takes at most {MAX_RATES} rates")));
        }
    }
    if rates.is_empty() {
        return Err(invalid(text, "it is empty; write one like `100/minute`"));
    }
    Ok(rates)
}

impl Rate {
    /// Parses one rate or several, and returns them shortest window first.
    pub fn parse_all(text: &str) -> Result<Vec<Self>, Error> {
        parse_rates(text).map(|rates| rates.to_vec())
    }
}

impl FromStr for Rate {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        match parse_rates(text)?[..] {
            [rate] => Ok(rate),
            _ => Err(invalid(text, "only one rate is expected here")),
        }
    }
}

#[cold]
fn invalid(part: &str, why: &str) -> Error {
    Error::Invalid(format!("invalid rate {}: {why}", quoted(part.trim())))
}

/// Splits at `;`, or at a comma that comes before a limit and is not inside a number.
fn split_first(text: &str) -> (&str, &str) {
    let is_digit = |c: char| c.is_ascii_digit();
    let starts_a_rate = |at: usize| {
        let (before, after) = (&text[..at], &text[at + 1..]);
        let in_number = before.ends_with(is_digit) && after.starts_with(is_digit);
        !in_number && after_spaces(after).starts_with(is_digit) || Scanner(after).skip(&[NO_LIMIT])
    };
    let separates = |&(at, byte): &(usize, u8)| byte == b';' || (byte == b',' && starts_a_rate(at));
    match text.bytes().enumerate().find(separates) {
        Some((at, _)) => (&text[..at], after_spaces(&text[at + 1..])),
        None => (text, ""),
    }
}

fn parse(text: &str) -> Result<Rate, String> {
    let mut rest = Scanner(text);
    let limit = rest.number()?.or_else(|| rest.skip(&[NO_LIMIT]).then_some(UNLIMITED));
    let limit =
        limit.ok_or("it must start with a whole number or `unlimited`, like `100/minute`")?;
    if !rest.skip(&["/"]) {
        rest.skip(&["requests", "request", "reqs", "req", "r"]);
        if !rest.skip(&["/", "per"]) {
            return Err("`/` or `per` must follow the limit, like `100/minute`".into());
        }
    }
    let (units, unit) = (rest.number()?.unwrap_or(1), unit(rest.word())?);
    if unit == MONTH && units != 1 {
        return Err("a calendar window is one month; write a longer one in days".into());
    }
    let window = units.saturating_mul(unit);
    if !(1..=MAX_WINDOW).contains(&window) {
        return Err("the window must be from 1 millisecond to 366 days".into());
    }
    let mut rate = Rate { limit, window, burst: None, billing_day: (unit == MONTH).into() };
    if rest.0.is_empty() {
        return Ok(rate);
    }
    rest.skip(&[","]);
    if rest.skip(&["from"]) {
        rate.billing_day = billing_day(&mut rest, window)?;
    } else if rest.skip(&["burst"]) {
        rest.skip(&["=", ":"]);
        rate.burst = Some(rest.number()?.ok_or("a number must follow `burst`")?);
    }
    if rate.burst.is_some() && limit == UNLIMITED {
        return Err("an unlimited rate has no burst".into());
    }
    if rate.burst == Some(0) && limit > 0 {
        return Err("the burst must be at least 1".into());
    }
    match after_spaces(rest.0) {
        "" | "," => Ok(rate),
        extra => {
            Err(format!("{} is not understood; separate rates with `;`", quoted(extra.trim_end())))
        }
    }
}

fn billing_day(rest: &mut Scanner, window: Micros) -> Result<u8, String> {
    if window != MONTH {
        return Err("only a month can start on a day, like `1000/month from day 17`".into());
    }
    let day = if rest.skip(&["day"]) { rest.number()? } else { None };
    match day {
        Some(day @ 1..=31) => Ok(day as u8),
        Some(day) => Err(format!("a month has no day `{day}`; use 1 to 31")),
        None => Err("`day` and a number must follow `from`, like `from day 17`".into()),
    }
}

fn unit(word: &str) -> Result<Micros, String> {
    let is_among = |names: &[&str]| names.iter().any(|name| name.eq_ignore_ascii_case(word));
    // The usual spelling of every unit is tried before the others.
    let canonical = UNITS.iter().find(|(_, names)| is_among(&names[..1]));
    match canonical.or_else(|| UNITS.iter().find(|(_, names)| is_among(names))) {
        Some((length, _)) => Ok(*length),
        None if is_among(&["year", "years", "y", "yr"]) => {
            Err("years differ in length; write `365 days`".into())
        }
        None => {
            let fault = match word {
                "" => "the unit is missing".into(),
                _ => format!("{} is no unit", quoted(word)),
            };
            Err(format!("{fault}; use second, minute, hour, day, week or month"))
        }
    }
}

/// A faster `str::trim_start` for text with no space or one.
#[inline(always)]
fn after_spaces(text: &str) -> &str {
    match text.as_bytes() {
        [] | [b'!'..=b'~', ..] => text,
        [b' ', b'!'..=b'~', ..] => &text[1..],
        _ => text.trim_start(),
    }
}

/// The text that is still to be parsed.
struct Scanner<'a>(&'a str);

impl<'a> Scanner<'a> {
    #[inline(always)]
    fn skip(&mut self, choices: &[&str]) -> bool {
        let text = after_spaces(self.0);
        for choice in choices {
            if let Some((start, rest)) = text.split_at_checked(choice.len())
                && start.eq_ignore_ascii_case(choice)
            {
                self.0 = rest;
                return true;
            }
        }
        false
    }

    #[inline(always)]
    fn take_while(&mut self, belongs: impl Fn(char) -> bool) -> &'a str {
        let text = after_spaces(self.0);
        let (taken, rest) = text.split_at(text.find(|c| !belongs(c)).unwrap_or(text.len()));
        self.0 = rest;
        taken
    }

    fn word(&mut self) -> &'a str {
        self.take_while(char::is_alphabetic)
    }

    /// Digits, optionally in groups of three.
    #[inline(always)]
    fn number(&mut self) -> Result<Option<u64>, String> {
        let (text, mut value, mut digits) = (after_spaces(self.0), 0_u64, 0);
        let (mut is_grouped, mut is_whole) = (false, true);
        let mut rest = text;
        loop {
            let run = rest.bytes().take_while(u8::is_ascii_digit);
            for digit in run {
                value = (value * 10 + u64::from(digit - b'0')).min(MAX_QUOTA + 1);
                digits += 1;
            }
            rest = &rest[digits..];
            let mut after = rest.chars();
            let is_separator = after.next().is_some_and(|next| match next {
                ',' | '_' | '\'' | '.' => true,
                _ => {
                    next.is_whitespace() && after.as_str().starts_with(|c: char| c.is_ascii_digit())
                }
            });
            if !is_separator {
                break;
            }
            let is_first_group = (1..=3).contains(&digits) && !text.starts_with('0');
            is_whole &=
                !rest.starts_with('.') && if is_grouped { digits == 3 } else { is_first_group };
            (rest, digits, is_grouped) = (after.as_str(), 0, true);
        }
        self.0 = rest;
        let text = &text[..text.len() - rest.len()];
        if !is_whole || (is_grouped && digits != 3) || value > MAX_QUOTA {
            return Err(bad_number(text, is_whole && value > MAX_QUOTA));
        }
        Ok((!text.is_empty()).then_some(value))
    }
}

#[cold]
fn bad_number(text: &str, is_too_large: bool) -> String {
    match (quoted(text), is_too_large) {
        (text, true) => format!("{text} is over the maximum, {MAX_QUOTA}"),
        (text, false) => format!("{text} is not a whole number; write 1000, or `1/2 s` for a half"),
    }
}
