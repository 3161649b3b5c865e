//! Joining the lines of a CSV row that has line breaks in a quoted cell.

use std::ops::Range;

use super::line::{Parser, has_odd_quotes};
use crate::input::{KEPT_OF_A_LINE, Piece};

/// The lines since one that left a quote open.
#[derive(Default)]
pub struct Joiner {
    text: Vec<u8>,
    /// The number of each, and its place in `text`.
    lines: Vec<(u64, Range<usize>)>,
}

impl Joiner {
    /// Visits the rows that `piece` completes.
    pub fn push(
        &mut self,
        piece: Piece,
        parser: &mut Parser,
        visit: &mut impl FnMut(Piece, &mut Parser),
    ) {
        if let Some(&(line, _)) = self.lines.first() {
            if self.text.len() < KEPT_OF_A_LINE && !has_odd_quotes(piece.text) {
                return self.hold(piece);
            }
            let text = &[&self.text, piece.text].concat();
            if ends_a_cell(piece.text) && parser.table().is_some_and(|it| it.row(text).is_some()) {
                *self = Self::default();
                return visit(Piece { text, line }, parser);
            }
            self.release(parser, visit);
        }
        if parser.table().is_some_and(|table| table.is_open(piece.text)) {
            self.hold(piece);
        } else {
            visit(piece, parser);
        }
    }

    fn hold(&mut self, piece: Piece) {
        self.lines.push((piece.line, self.text.len()..self.text.len() + piece.text.len()));
        self.text.extend(piece.text.iter().chain(b"\n"));
    }

    /// The quote was never closed, as in a row that was cut off. So each line stands alone.
    pub fn release(&mut self, parser: &mut Parser, visit: &mut impl FnMut(Piece, &mut Parser)) {
        for (line, span) in self.lines.drain(..) {
            visit(Piece { text: &self.text[span], line }, parser);
        }
        self.text.clear();
    }
}

/// Whether the line's first lone quote closes a cell. One that text follows opens the cell of a new row.
fn ends_a_cell(line: &[u8]) -> bool {
    let mut runs = line.chunk_by(|a, b| (*a == b'"') == (*b == b'"'));
    runs.any(|run| run[0] == b'"' && run.len() % 2 == 1)
        && runs.next().is_none_or(|after| b"\t,; ".contains(&after[0]))
}
