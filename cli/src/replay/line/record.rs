//! The fields of one line, whatever its format.

use std::borrow::Cow;

use super::columns::Column;
use super::formats::{self, Format};

pub type Fields<'l> = Vec<(&'l str, Cow<'l, [u8]>)>;

pub struct Record<'l> {
    pub format: &'static Format,
    pub in_docker: bool,
    pub line: &'l [u8],
    pub columns: Vec<Column>,
    pub fields: Fields<'l>,
    /// An address or a list of them in the column before the client's, in the common format.
    pub before_client: Option<&'l [u8]>,
    /// Semicolons part its cells, as where a spreadsheet writes 1,5 for one and a half.
    pub has_decimal_comma: bool,
}

impl<'l> Record<'l> {
    pub fn of_columns(line: &'l [u8], columns: Vec<Column>) -> Self {
        Self { line, columns, ..Self::new(Vec::with_capacity(24), &formats::COLUMNS) }
    }

    fn new(fields: Fields<'l>, format: &'static Format) -> Self {
        let (line, columns, in_docker, before_client, has_decimal_comma) = Default::default();
        Self { format, in_docker, line, columns, fields, before_client, has_decimal_comma }
    }

    /// Its format is that of the product whose fields these are, or else `usual`.
    pub fn of_fields(fields: Fields<'l>, usual: &'static Format) -> Self {
        let mut record = Self::new(fields, usual);
        let has = |names| record.first(names).is_some();
        let product =
            formats::PRODUCTS.iter().find(|format| has(format.client) && has(format.time));
        record.format = product.unwrap_or(usual);
        record
    }

    /// A field by its name in any letter case, or a column by its number.
    pub fn get(&self, name: &str) -> Option<&[u8]> {
        // The exact comparison is much the quicker, and nearly always the one that matches.
        let is_it = |known: &str| known == name || known.eq_ignore_ascii_case(name);
        match self.fields.iter().find(|(known, _)| is_it(known)) {
            Some((_, value)) => Some(value),
            None => Some(self.columns.get(place_of(name)?)?.text(self.line)),
        }
    }

    pub fn first<'n>(&self, names: &[&'n str]) -> Option<(&'n str, &[u8])> {
        names.iter().find_map(|name| Some((*name, self.get(name)?)))
    }

    /// Like [`get`](Self::get), for a field that may be a time.
    pub fn time(&self, name: &str) -> Option<Cow<'_, [u8]>> {
        let place = place_of(name).filter(|_| !self.format.is_utc);
        let text = place.and_then(|place| self.time_at(place)).or_else(|| self.get(name))?;
        Some(self.whole_time(text))
    }

    /// Joins a date to its time of day, or the reverse, where they are in two fields.
    pub fn whole_time<'t>(&self, text: &'t [u8]) -> Cow<'t, [u8]> {
        let other_half = |name, is_it: fn(&[u8]) -> bool| {
            self.get(name).filter(|text| is_it(text)).or_else(|| {
                let cells = self.columns.iter().map(|column| column.text(self.line));
                let mut halves = cells.filter(|text| is_it(text));
                halves.next().filter(|_| halves.next().is_none())
            })
        };
        let halves = match text {
            _ if is_clock(text) => other_half("date", is_date).zip(Some(text)),
            _ if is_date(text) => Some(text).zip(other_half("time", is_clock)),
            _ => None,
        };
        let offset: &[u8] = if self.format.is_utc { b"+00:00" } else { b"" };
        halves.map_or(text.into(), |(date, clock)| [date, b" ", clock, offset].concat().into())
    }

    /// A column, and the time of day and the offset that follow it after a space.
    pub fn time_at(&self, mut place: usize) -> Option<&'l [u8]> {
        let mut span = self.columns.get(place)?.span.clone();
        let is_offset = |text: &[u8]| matches!(text, [b'+' | b'-', b'0' | b'1', _, _, _, ..]);
        for is_part in [is_clock, is_offset] {
            if let Some(next) = self.columns.get(place + 1)
                && self.line.get(span.end..next.span.start) == Some(b" ")
                && self.line[span.clone()].iter().any(|byte| b"/-".contains(byte))
                && is_part(next.text(self.line))
            {
                (place, span.end) = (place + 1, next.span.end);
            }
        }
        Some(&self.line[span])
    }
}

fn is_clock(text: &[u8]) -> bool {
    matches!(text, [b'0'..=b'2', b'0'..=b'9', b':', ..] | [b'0'..=b'9', b':', ..])
}

/// Such as `2025-05-17` or `17/May/2025`.
fn is_date(text: &[u8]) -> bool {
    let marks = || text.iter().filter(|byte| b"-/.".contains(byte)).count();
    (8..=11).contains(&text.len()) && text[0].is_ascii_digit() && marks() == 2
}

/// Columns are numbered from 1.
#[inline]
pub fn place_of(name: &str) -> Option<usize> {
    name.parse::<usize>().ok()?.checked_sub(1)
}
