//! Logs whose header names their columns: CSV, and the W3C extended format with its `#Fields:`.

use std::borrow::Cow;

use csv_core::{ReadFieldResult, Reader, ReaderBuilder};

use super::columns::{Column, Wrap};
use super::formats::{self, Format};
use super::record::{Record, place_of};
use crate::replay::request::Selection;

pub const DELIMITERS: [u8; 3] = *b"\t,;";

/// Splits rows at one delimiter.
pub struct Splitter {
    delimiter: u8,
    reader: Box<Reader>,
    /// The cells of the last row without their quotes, each followed by a tab.
    text: Vec<u8>,
}

impl Splitter {
    pub fn new(delimiter: u8) -> Self {
        let reader = Box::new(ReaderBuilder::new().delimiter(delimiter).build());
        Self { delimiter, reader, text: Vec::new() }
    }

    /// Gives none if a quote is left open, or if `row` is several rows.
    pub fn split(&mut self, mut row: &[u8]) -> Option<Record<'_>> {
        self.reader.reset();
        self.text.resize(row.len() + 2, 0);
        let (mut columns, mut start) = (Vec::with_capacity(32), 0);
        loop {
            while let [b' ', rest @ ..] = row {
                row = rest;
            }
            // The reader takes empty input for the end of the file.
            let (mut result, mut end) = (ReadFieldResult::InputEmpty, start);
            if !row.is_empty() {
                let (outcome, read, written) = self.reader.read_field(row, &mut self.text[start..]);
                (result, row, end) = (outcome, &row[read..], start + written);
            }
            let is_last = result == ReadFieldResult::InputEmpty;
            if is_last {
                result = self.reader.read_field(b"\n", &mut self.text[end..]).0;
            }
            if result != (ReadFieldResult::Field { record_end: is_last }) {
                return None;
            }
            let length = self.text[start..end].trim_ascii_end().len();
            columns.push(Column { span: start..start + length, wrap: Wrap::Quotes });
            self.text[end] = b'\t';
            start = end + 1;
            if is_last {
                let has_decimal_comma = self.delimiter == b';';
                return Some(Record {
                    has_decimal_comma,
                    ..Record::of_columns(&self.text, columns)
                });
            }
        }
    }
}

pub struct Table {
    header: Vec<u8>,
    pub names: Vec<String>,
    /// The column of each field that replay may ask for.
    fields: Vec<(String, usize)>,
    format: &'static Format,
    splitter: Splitter,
    is_w3c: bool,
}

impl Table {
    /// A line is the header of CSV if it names a client and a time.
    pub fn csv(line: &[u8], splitter: &mut Splitter, selection: &Selection) -> Option<Self> {
        let cells = splitter.split(line)?;
        let name = |cell: &Column| String::from_utf8_lossy(cell.text(cells.line)).into_owned();
        let mut names: Vec<_> = cells.columns.iter().map(name).collect();
        while names.pop_if(|name| name.is_empty()).is_some() {}
        let fields = fields_of(&names, selection);
        let record = blank_record(&fields, &formats::CSV);
        let has = |chosen: &Option<String>, usual| match chosen {
            Some(name) => place_of(name).is_some() || record.get(name).is_some(),
            None => record.first(usual).is_some(),
        };
        let (Selection { key, time, .. }, format) = (selection, record.format);
        let is_named = |name: &Option<String>| name.as_deref().and_then(place_of).is_none();
        if !(has(key, format.client) && has(time, format.time) && (is_named(key) || is_named(time)))
        {
            return None;
        }
        let splitter = Splitter::new(splitter.delimiter);
        Some(Self { header: line.to_vec(), names, fields, format, splitter, is_w3c: false })
    }

    /// The table that a `#Fields:` line starts.
    pub fn w3c(line: &[u8], selection: &Selection) -> Option<Self> {
        let (directive, list) = line.split_at_checked("#Fields:".len())?;
        if !directive.eq_ignore_ascii_case(b"#Fields:") {
            return None;
        }
        let names: Vec<_> =
            String::from_utf8_lossy(list).split_whitespace().map(String::from).collect();
        let (fields, splitter) = (fields_of(&names, selection), Splitter::new(b' '));
        let format = &formats::W3C;
        Some(Self { header: line.to_vec(), names, fields, format, splitter, is_w3c: true })
    }

    /// Whether `line` ends inside a quoted cell, which may go on in the next line.
    pub fn is_open(&mut self, line: &[u8]) -> bool {
        !self.is_w3c && has_odd_quotes(line) && self.splitter.split(line).is_none()
    }

    /// The header again, or a row of empty cells.
    pub fn is_filler(&self, line: &[u8]) -> bool {
        let is_empty = |byte: &u8| [self.splitter.delimiter, b' ', b'"'].contains(byte);
        line == self.header || line.iter().all(is_empty)
    }

    /// Gives none unless the row has the header's columns.
    pub fn row<'l>(&'l mut self, line: &'l [u8]) -> Option<Record<'l>> {
        let width = self.names.len();
        // IIS and CloudFront quote nothing, so there a quote is only a client's text.
        let plain = self.is_w3c.then(|| split_plainly(line)).filter(|cells| cells.len() == width);
        let mut record = match plain {
            Some(columns) => Record::of_columns(line, columns),
            None => self.splitter.split(line)?,
        };
        if !record.columns.get(width..)?.iter().all(|extra| extra.span.is_empty()) {
            return None;
        }
        for (name, place) in &self.fields {
            let cell = record.columns[*place].text(record.line);
            let is_escaped = self.is_w3c && self.format.forwarded_for.contains(&name.as_str());
            record.fields.push((name, if is_escaped { with_spaces(cell) } else { cell.into() }));
        }
        record.format = self.format;
        Some(record)
    }
}

pub fn has_odd_quotes(line: &[u8]) -> bool {
    memchr::memchr_iter(b'"', line).count() % 2 == 1
}

/// Finds the fields of the options and the formats by their letters and digits alone, so that
/// `Client IP` is `client_ip`.
fn fields_of(names: &[String], selection: &Selection) -> Vec<(String, usize)> {
    fn letters(name: &str) -> impl Iterator<Item = char> {
        name.chars().filter(|c| c.is_alphanumeric()).flat_map(char::to_lowercase)
    }
    let known = formats::PRODUCTS.iter().chain([&formats::CSV]).flat_map(Format::fields);
    let chosen = selection.named_fields().filter(|name| place_of(name).is_none());
    let mut fields: Vec<(String, usize)> = Vec::new();
    for field in known.map(|name| name as &str).chain(chosen) {
        let exact = names.iter().position(|name| name == field);
        let place =
            exact.or_else(|| names.iter().position(|name| letters(name).eq(letters(field))));
        if let Some(place) = place
            && !fields.iter().any(|(known, _)| known == field)
        {
            fields.push((field.into(), place));
        }
    }
    fields
}

fn blank_record<'l>(fields: &'l [(String, usize)], usual: &'static Format) -> Record<'l> {
    Record::of_fields(fields.iter().map(|(name, _)| (&**name, Cow::default())).collect(), usual)
}

/// At tabs, or at spaces in a line that has no tab.
fn split_plainly(line: &[u8]) -> Vec<Column> {
    let delimiter = if line.contains(&b'\t') { b'\t' } else { b' ' };
    let mut start = 0;
    let column = |end: usize| {
        let span = std::mem::replace(&mut start, end + 1)..end;
        match line[span.clone()] {
            [b'"', .., b'"'] => Column { span: span.start + 1..end - 1, wrap: Wrap::Quotes },
            _ => Column { span, wrap: Wrap::Bare },
        }
    };
    memchr::memchr_iter(delimiter, line).chain([line.len()]).map(column).collect()
}

/// IIS writes a space as `+`, and CloudFront as `%20`.
fn with_spaces(list: &[u8]) -> Cow<'_, [u8]> {
    let decoded = percent_encoding::percent_decode(list);
    decoded.map(|byte| if byte == b'+' { b' ' } else { byte }).collect()
}
