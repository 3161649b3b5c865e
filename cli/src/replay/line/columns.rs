//! Splitting a line of text into columns.

use std::ops::Range;

#[derive(Clone, Copy, PartialEq)]
pub enum Wrap {
    Bare,
    Quotes,
    Brackets,
    Braces,
}

#[derive(Clone)]
pub struct Column {
    /// Where its text is in the line, without what wraps it.
    pub span: Range<usize>,
    pub wrap: Wrap,
}

impl Column {
    pub fn text<'l>(&self, line: &'l [u8]) -> &'l [u8] {
        &line[self.span.clone()]
    }
}

/// Splits `line[start..]` at white space. Quotes, brackets and braces hold a column together, and
/// so do the commas of a list. A quote that is never closed ends the split, and gives `false`.
pub fn split(line: &[u8], mut start: usize, columns: &mut Vec<Column>) -> bool {
    let ends_column = |at: usize| line.get(at + 1).is_none_or(u8::is_ascii_whitespace);
    // Without these, a line of brackets would be searched to its end for each.
    let (mut bracket, mut brace) = (0, 0);
    let next = |closer: u8, known: &mut usize, from: usize| {
        if *known < from {
            *known = memchr::memchr(closer, &line[from..]).map_or(usize::MAX, |at| from + at);
        }
        Some(*known).filter(|at| *at < line.len() && ends_column(*at))
    };
    loop {
        start += line[start..].iter().take_while(|byte| byte.is_ascii_whitespace()).count();
        let inside = start + 1;
        let wrapped = match line.get(start) {
            None => return true,
            Some(b'"') => match quotes(line, inside).find(|at| ends_column(*at)) {
                Some(end) => Some((end, Wrap::Quotes)),
                None => return false,
            },
            Some(b'[') => next(b']', &mut bracket, inside).map(|end| (end, Wrap::Brackets)),
            Some(b'{') => next(b'}', &mut brace, inside).map(|end| (end, Wrap::Braces)),
            Some(_) => None,
        };
        let (span, wrap) = match wrapped {
            Some((end, wrap)) => (inside..end, wrap),
            None => {
                let is_end = |pair: &[u8]| pair[1].is_ascii_whitespace() && pair[0] != b',';
                let end = line[start..].windows(2).position(is_end);
                (start..end.map_or(line.len(), |at| inside + at), Wrap::Bare)
            }
        };
        start = span.end + usize::from(wrap != Wrap::Bare);
        columns.push(Column { span, wrap });
    }
}

/// The places of the quotes from `start` on that no backslash escapes.
pub fn quotes(line: &[u8], start: usize) -> impl Iterator<Item = usize> {
    let backslashes = |at: usize| line[..at].iter().rev().take_while(|b| **b == b'\\').count();
    let all = memchr::memchr_iter(b'"', &line[start..]).map(move |at| start + at);
    all.filter(move |at| backslashes(*at) % 2 == 0)
}
