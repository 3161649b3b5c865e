//! Telling a line's format, and splitting it into fields.
//!
//! Each line is judged by its own shape, so a file may mix formats and other messages.

mod columns;
mod formats;
mod json;
mod layout;
mod record;
mod table;
mod time;

use std::borrow::Cow;

use columns::{Column, Wrap};
use json::Picker;
use layout::Layout;
pub use record::Record;
use record::place_of;
pub use table::has_odd_quotes;
use table::{DELIMITERS, Splitter, Table};
pub use time::Times;

use super::request::Selection;
use crate::input::whole_words;
use crate::output::printable;

/// Docker cuts a longer line into parts of this size.
const DOCKER_PART: usize = 16 * 1024;

pub enum Line<'l> {
    Record(Record<'l>),
    /// A header, a comment, or the rest of a line that has been read.
    Passed,
    Unknown,
}

/// The lines of one file.
pub struct Parser<'o> {
    selection: &'o Selection,
    layouts: Vec<Layout>,
    picker: Picker,
    table: Option<Table>,
    splitters: [Splitter; 3],
    has_known_format: bool,
    /// Docker's streams that are in the middle of a line.
    unfinished: Vec<Vec<u8>>,
}

impl<'o> Parser<'o> {
    pub fn new(selection: &'o Selection) -> Self {
        let known = formats::PRODUCTS.iter().chain([&formats::JSON]).flat_map(|it| it.fields());
        let known = known.chain([formats::DOCKER_LINE, formats::DOCKER_STREAM]);
        Self {
            selection,
            layouts: formats::TEXT.iter().map(Layout::of).collect(),
            picker: Picker::new(known.map(|name| name as &str).chain(selection.named_fields())),
            table: None,
            splitters: DELIMITERS.map(Splitter::new),
            has_known_format: false,
            unfinished: Vec::new(),
        }
    }

    /// The table that a header has started.
    pub fn table(&mut self) -> Option<&mut Table> {
        self.table.as_mut()
    }

    pub fn parse<R>(
        &mut self,
        line: &[u8],
        times: &mut Times,
        visit: impl FnOnce(Line, &mut Times) -> R,
    ) -> R {
        self.parse_within(false, line, times, visit)
    }

    fn parse_within<R>(
        &mut self,
        in_docker: bool,
        line: &[u8],
        times: &mut Times,
        visit: impl FnOnce(Line, &mut Times) -> R,
    ) -> R {
        let line = trimmed(line);
        if line.starts_with(b"#")
            && let Some(table) = Table::w3c(line, self.selection)
        {
            self.table = Some(table);
        }
        let Some(object) = object_in(line).filter(|_| self.table.is_none()) else {
            let parsed = match self.parse_text(line, times) {
                Line::Record(record) => Line::Record(Record { in_docker, ..record }),
                Line::Unknown if line.starts_with(b"#") || line.starts_with(b"sep=") => {
                    Line::Passed
                }
                other => other,
            };
            return visit(parsed, times);
        };
        let Some(fields) = self.picker.pick(&object) else { return visit(Line::Unknown, times) };
        let record = Record { in_docker, ..Record::of_fields(fields, &formats::JSON) };
        let wrapped = record.get(formats::DOCKER_LINE).zip(record.get(formats::DOCKER_STREAM));
        let Some((inner, stream)) = wrapped.filter(|_| !in_docker) else {
            self.has_known_format = true;
            return visit(Line::Record(record), times);
        };
        let is_rest = self.unfinished.iter().any(|known| known == stream);
        let is_cut = inner.len() >= DOCKER_PART && !inner.ends_with(b"\n");
        self.unfinished.retain(|known| known != stream);
        if is_cut && matches!(stream, b"stdout" | b"stderr") {
            self.unfinished.push(stream.to_vec());
        }
        if is_rest || inner.trim_ascii().is_empty() {
            return visit(Line::Passed, times);
        }
        let inner = if is_cut { whole_words(inner) } else { inner }.to_vec();
        self.parse_within(true, &inner, times, visit)
    }

    fn parse_text<'l>(&'l mut self, line: &'l [u8], times: &mut Times) -> Line<'l> {
        if let Some(ref mut table) = self.table {
            return match table.is_filler(line) {
                true => Line::Passed,
                false => table.row(line).map_or(Line::Unknown, Line::Record),
            };
        }
        let (mut record, time) = split_text(line, times);
        if let Some(time) = time
            && self.layouts.iter().any(|layout| layout.fit(&mut record, time).is_some())
        {
            self.has_known_format = true;
            return Line::Record(record);
        }
        let selection = self.selection;
        if time.is_none() && !self.has_known_format {
            self.table = self.splitters.iter_mut().find_map(|it| Table::csv(line, it, selection));
            if self.table.is_some() {
                return Line::Passed;
            }
        }
        // Among known lines, any other is a stray message whose columns mean something else.
        let numbered = |name: &Option<String>| name.as_deref().and_then(place_of).is_some();
        if (self.has_known_format && !numbered(&selection.time)) || !numbered(&selection.key) {
            return Line::Unknown;
        }
        by_numbers(record, &mut self.splitters, selection, times)
            .map_or(Line::Unknown, Line::Record)
    }

    /// What an option could name in this line, for a message.
    pub fn choices(&mut self, line: &[u8], times: &mut Times) -> Vec<String> {
        let object = object_in(trimmed(line)).and_then(|text| serde_json::from_str(&text).ok());
        let names = match object {
            Some(object) => json::paths(&object),
            None if self.table.is_some() => {
                self.table.iter().flat_map(|it| it.names.clone()).collect()
            }
            None => self.parse(line, times, |parsed, _| match parsed {
                Line::Record(record) if record.format.name != formats::COLUMNS.name => {
                    record.fields.iter().map(|(name, _)| (*name).to_owned()).collect()
                }
                _ => Vec::new(),
            }),
        };
        names.iter().map(|name| printable(name.as_bytes())).collect()
    }
}

/// Splits the line in the first way that gives it a time.
fn by_numbers<'l>(
    spaced: Record<'l>,
    splitters: &'l mut [Splitter; 3],
    selection: &Selection,
    times: &mut Times,
) -> Option<Record<'l>> {
    let line = spaced.line;
    let delimited =
        |splitter: &'l mut Splitter| splitter.split(line).filter(|it| it.columns.len() > 1);
    // Tabs come before spaces, since they can part an empty column.
    let [tab, others @ ..] = splitters;
    let splits =
        line.contains(&b'\t').then_some(tab).and_then(delimited).into_iter().chain([spaced]);
    splits.chain(others.iter_mut().filter_map(delimited)).find_map(|mut record| {
        let mut time_at = |place| {
            let text = record.whole_time(record.time_at(place)?);
            times.parse(&text).map(|_| text)
        };
        let time = match &selection.time {
            Some(name) => time_at(place_of(name)?),
            None => (0..record.columns.len()).find_map(time_at),
        }?;
        let quoted = record.columns.iter().filter(|column| column.wrap == Wrap::Quotes);
        let request = quoted.map(|column| column.text(record.line)).find(|text| is_request(text));
        record.fields = vec![(formats::COLUMNS.time[0], time)];
        record.fields.extend(request.map(|text| (formats::COLUMNS.path[0], text.into())));
        Some(record)
    })
}

/// A file that was cut short while open starts with NULs, and joined files have byte order marks.
fn trimmed(mut line: &[u8]) -> &[u8] {
    while let [0xef, 0xbb, 0xbf, rest @ ..] | [0..=8 | 10..=b' ', rest @ ..] = line {
        line = rest;
    }
    // A tab at either end is an empty column.
    while let [rest @ .., 0..=8 | 10..=b' '] = line {
        line = rest;
    }
    line
}

/// The JSON object that a line is, after any prefix and without the comma of an array.
fn object_in(line: &[u8]) -> Option<Cow<'_, str>> {
    let before_quote = line[..memchr::memchr(b'"', line)?].trim_ascii_end();
    let object = line[before_quote.strip_suffix(b"{")?.len()..].trim_ascii_end();
    let object = object.strip_suffix(b",").unwrap_or(object);
    // nginx logs a header's bytes as they came.
    Some(str::from_utf8(object).map_or_else(|_| String::from_utf8_lossy(object), Cow::from))
}

/// The columns of a line, and which is its time: the first in brackets, or else in ISO 8601.
fn split_text<'l>(line: &'l [u8], times: &mut Times) -> (Record<'l>, Option<usize>) {
    let mut columns = Vec::with_capacity(32);
    // The columns before the time are split apart from it, since a user's name can have anything.
    if let Some((start, span)) = bracketed_time(line, times)
        && columns::split(&line[..span.start - 1], start, &mut columns)
    {
        let (time, rest) = (columns.len(), span.end + 1);
        columns.push(Column { span, wrap: Wrap::Brackets });
        columns::split(line, rest, &mut columns);
        return (Record::of_columns(line, columns), Some(time));
    }
    columns.clear();
    columns::split(line, 0, &mut columns);
    let mut is_time = |column: &Column| {
        let text = column.text(line);
        text.get(4) == Some(&b'-') && times.parse(text).is_some()
    };
    // A container runtime or syslog may have put its own in front.
    let before_quotes = columns.iter().take_while(|column| column.wrap != Wrap::Quotes).count();
    let time = columns[..before_quotes].iter().rposition(&mut is_time);
    (Record::of_columns(line, columns), time)
}

/// Where the columns start, and where the time is.
fn bracketed_time(line: &[u8], times: &mut Times) -> Option<(usize, std::ops::Range<usize>)> {
    let span = memchr::memchr_iter(b'[', line).find_map(|open| {
        let rest = &line[open + 1..];
        let close = memchr::memchr(b']', &rest[..rest.len().min(time::LONGEST + 1)])?;
        // A bare number in brackets is a process or a request.
        let text = Some(&rest[..close]).filter(|text| text.contains(&b':'))?;
        times.parse(text).map(|_| open + 1..open + 1 + close)
    })?;
    // A spreadsheet quotes the whole line. Within any other quote, the client wrote this time.
    match columns::quotes(&line[..span.start], 0).count() {
        1 if line[0] == b'"' => Some((1, span)),
        quotes => (quotes % 2 == 0).then_some((0, span)),
    }
}

fn is_request(text: &[u8]) -> bool {
    let method = text.iter().take_while(|byte| byte.is_ascii_uppercase()).count();
    method > 0 && (text[method..].starts_with(b" /") || text[method..].starts_with(b" http"))
}
