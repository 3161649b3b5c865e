//! The lines of a file, however it was saved.

use std::cell::Cell;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::path::Path;

use encoding_rs_io::DecodeReaderBytesBuilder;
use flate2::read::MultiGzDecoder;

use crate::output::{grouped, percent, printable};

const GZIP: &[u8] = &[0x1f, 0x8b];
const STDIN: &str = "-";

/// The rest of a longer line is dropped.
pub const KEPT_OF_A_LINE: usize = 1 << 20;

/// The text between line feeds and carriage returns.
pub struct Piece<'a> {
    pub text: &'a [u8],
    /// A lone carriage return may end a line or be a stray byte in one, so it does not raise this.
    pub line: u64,
}

/// How much of a file has been read.
pub struct Position {
    bytes_read: u64,
    file_size: Option<u64>,
}

impl Position {
    pub fn so_far(&self) -> String {
        match self.file_size {
            Some(size) => percent(self.bytes_read, size),
            None => format!("{} MB", grouped(self.bytes_read / 1_000_000)),
        }
    }
}

pub fn name_of(path: &Path) -> String {
    match path == Path::new(STDIN) {
        true => "standard input".into(),
        false => printable(path.as_os_str().as_encoded_bytes()),
    }
}

/// Visits each piece that is not blank.
pub fn for_each_piece(path: &Path, mut visit: impl FnMut(Piece, Position)) -> io::Result<()> {
    let (source, file_size): (Box<dyn Read>, _) = if path == Path::new(STDIN) {
        (Box::new(io::stdin().lock()), None)
    } else {
        let file = File::open(path)?;
        let size = file.metadata()?.len();
        (Box::new(file), Some(size).filter(|size| *size > 0))
    };
    let bytes = Cell::new(0);
    split(text_of(Metered { source, bytes: &bytes })?, |line, text| {
        if !is_blank(text) {
            let text = if text.len() == KEPT_OF_A_LINE { whole_words(text) } else { text };
            visit(Piece { text, line }, Position { bytes_read: bytes.get(), file_size });
        }
    })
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

fn split(mut text: impl BufRead, mut visit: impl FnMut(u64, &[u8])) -> io::Result<()> {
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

/// The start of a line that was cut, without a word that may be part of a longer one.
pub fn whole_words(line: &[u8]) -> &[u8] {
    &line[..line.iter().rposition(u8::is_ascii_whitespace).unwrap_or(0)]
}
