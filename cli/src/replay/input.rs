//! Reading logs into each client's arrivals.

use std::cell::Cell;
use std::collections::HashMap;
use std::fmt;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::path::{Path, PathBuf};

use encoding_rs_io::DecodeReaderBytesBuilder;
use flate2::read::MultiGzDecoder;

use super::arrivals::Arrivals;
use super::line::{Parser, key_of};
use super::progress::Progress;
use crate::Result;
use crate::output::{counted, grouped, percent, printable};

const GZIP: &[u8] = &[0x1f, 0x8b];

/// The client and the time come first, so the rest of a longer line is dropped.
const KEPT_OF_A_LINE: usize = 4096;
const QUOTED_OF_A_LINE: usize = 120;

#[derive(Default)]
pub struct Log {
    pub clients: HashMap<Box<[u8]>, Arrivals>,
    pub requests: u64,
    pub skipped: u64,
    pub first_skipped: Option<Skipped>,
}

pub struct Skipped {
    pub file: String,
    pub line: u64,
    pub text: String,
}

impl fmt::Display for Skipped {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "The first is line {} of {}:\n  {}", self.line, self.file, self.text)
    }
}

impl Log {
    pub fn read(paths: &[PathBuf], progress: &mut Progress) -> Result<Self> {
        let mut log = Self::default();
        for path in paths {
            let is_stdin = path == Path::new("-");
            let name = printable(path.as_os_str().as_encoded_bytes());
            let name = if is_stdin { "standard input" } else { &name };
            let read = if is_stdin {
                log.read_one(io::stdin().lock(), None, name, progress)
            } else {
                File::open(path).and_then(|file| {
                    let size = Some(file.metadata()?.len()).filter(|size| *size > 0);
                    log.read_one(file, size, name, progress)
                })
            };
            read.map_err(|cause| format!("cannot read {name}: {cause}"))?;
        }
        match (log.requests, &log.first_skipped) {
            (0, None) => Err("the log is empty".into()),
            (0, Some(first)) => Err(format!(
                "no line of the log is readable. {first}\nIt must be plain or gzip text in the \
                 common or combined format, such as:\n  \
                 192.0.2.1 - - [17/May/2025:10:05:03 +0000] \"GET / HTTP/1.1\" 200 512"
            )
            .into()),
            _ => Ok(log),
        }
    }

    fn read_one(
        &mut self,
        source: impl Read,
        size: Option<u64>,
        name: &str,
        progress: &mut Progress,
    ) -> io::Result<()> {
        let (bytes, mut parser) = (Cell::new(0), Parser::new());
        let mut last_handled = 0;
        for_each_piece(text_of(Metered { source, bytes: &bytes })?, |number, piece| {
            if self.add(&mut parser, piece).is_some() {
                last_handled = number;
            } else if number != last_handled && !is_blank(piece) {
                last_handled = number;
                self.skip(name, number, piece);
            }
            progress.step(|| {
                let so_far = match size {
                    Some(size) => percent(bytes.get(), size),
                    None => format!("{} MB", grouped(bytes.get() / 1_000_000)),
                };
                format!("reading {name}: {so_far}, {}", counted(self.requests, "request"))
            });
        })
    }

    fn add(&mut self, parser: &mut Parser, line: &[u8]) -> Option<()> {
        let (client, second) = parser.parse(line)?;
        match self.clients.get_mut(client) {
            Some(arrivals) => arrivals.push(second),
            None => self.clients.entry(key_of(client)?).or_default().push(second),
        }
        self.requests += 1;
        Some(())
    }

    fn skip(&mut self, file: &str, line: u64, text: &[u8]) {
        self.skipped += 1;
        self.first_skipped.get_or_insert_with(|| {
            let (shown, rest) = text.split_at(text.len().min(QUOTED_OF_A_LINE));
            let text = printable(shown) + if rest.is_empty() { "" } else { "…" };
            Skipped { file: file.into(), line, text }
        });
    }
}

fn is_blank(line: &[u8]) -> bool {
    line.iter().all(|byte| *byte <= b' ')
}

struct Metered<'a, R> {
    source: R,
    bytes: &'a Cell<u64>,
}

impl<R: Read> Read for Metered<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.source.read(buffer).inspect(|read| self.bytes.update(|bytes| bytes + *read as u64))
    }
}

fn text_of<'a>(mut source: impl Read + 'a) -> io::Result<impl BufRead + 'a> {
    let mut start = Vec::new();
    source.by_ref().take(GZIP.len() as u64).read_to_end(&mut start)?;
    let is_gzip = start == GZIP;
    let whole = io::Cursor::new(start).chain(source);
    let bytes: Box<dyn Read> =
        if is_gzip { Box::new(MultiGzDecoder::new(whole)) } else { Box::new(whole) };
    let text = DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(bytes);
    Ok(BufReader::with_capacity(1 << 18, text))
}

/// Visits the text between line feeds and carriage returns, with the number of its line. A lone
/// carriage return may end a line or be a stray byte in one, so it does not raise the number.
fn for_each_piece(mut text: impl BufRead, mut visit: impl FnMut(u64, &[u8])) -> io::Result<()> {
    let (mut number, mut piece) = (1, Vec::new());
    loop {
        let buffer = text.fill_buf()?;
        if buffer.is_empty() {
            visit(number, &piece);
            return Ok(());
        }
        let end = memchr::memchr2(b'\n', b'\r', buffer);
        let mut part = &buffer[..end.unwrap_or(buffer.len())];
        // A log that was truncated while open can have gigabytes of NULs before its next line.
        while let ([], [0, rest @ ..]) = (&piece[..], part) {
            part = rest;
        }
        piece.extend_from_slice(&part[..part.len().min(KEPT_OF_A_LINE - piece.len())]);
        if let Some(end) = end {
            visit(number, &piece);
            piece.clear();
            number += u64::from(buffer[end] == b'\n');
        }
        let used = end.map_or(buffer.len(), |end| end + 1);
        text.consume(used);
    }
}
