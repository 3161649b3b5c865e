//! Lists of keys and networks, as people paste them from a ticket, a feed or a spreadsheet.

use std::path::Path;

use tidegate::http::parse_address;

use crate::Result;
use crate::input::for_each_piece;
use crate::output::printable;

const MAX_CLIENTS: usize = 200_000;

/// What stands around an entry of a list, and is no part of it.
const WRAPPING: [char; 12] = ['"', '\'', '`', '“', '”', '‘', '’', ',', ';', ' ', '\t', '\u{feff}'];

/// The entries on standard input.
pub fn read_list() -> Result<Vec<Vec<u8>>> {
    let (mut entries, mut fault) = (Vec::new(), None);
    for_each_piece(Path::new("-"), |piece, _| {
        if fault.is_some() {
            return;
        }
        match str::from_utf8(piece.text).map_or(Err("is not UTF-8"), entries_of) {
            Ok(found) if entries.len() + found.len() <= MAX_CLIENTS => {
                entries.extend(found.into_iter().map(Vec::from))
            }
            Ok(_) => fault = Some(format!("a list has at most {MAX_CLIENTS} entries")),
            Err(why) => {
                let text = printable(&piece.text[..piece.text.len().min(100)]);
                fault = Some(format!(
                    "line {} of standard input, `{text}`, {why}; nothing was changed",
                    piece.line
                ));
            }
        }
    })
    .map_err(|cause| format!("cannot read standard input: {cause}"))?;
    fault.map_or(Ok(entries), |fault| Err(fault.into()))
}

/// A line has any number of addresses and networks, or one other key.
fn entries_of(line: &str) -> std::result::Result<Vec<String>, &'static str> {
    let line = without_comment(line.trim_matches(|c: char| c.is_whitespace() || c == '\u{feff}'));
    let line =
        ["- ", "* ", "• "].iter().find_map(|bullet| line.strip_prefix(bullet)).unwrap_or(line);
    if let Some(addresses) = addresses_in(line) {
        return Ok(addresses);
    }
    match line.trim_matches(WRAPPING) {
        key if key.contains(|c: char| c.is_whitespace() || c == ',') => Err(
            "may be one key or several; put one on each line, or give a key with spaces or commas as an argument",
        ),
        key => Ok(vec![key.into()]),
    }
}

/// Feeds of networks start a comment with `;` or `#`, and chat puts fences around a list.
fn without_comment(line: &str) -> &str {
    if ["#", ";", "//", "```"].iter().any(|start| line.starts_with(start)) {
        return "";
    }
    let starts =
        line.match_indices(['#', ';']).filter(|(at, _)| line[..*at].ends_with(char::is_whitespace));
    let mut starts = starts
        .map(|(at, _)| at)
        .filter(|at| line[*at..].starts_with('#') || addresses_in(&line[*at..]).is_none());
    starts.next().map_or(line, |at| &line[..at])
}

/// The addresses and networks in a text, if it has nothing else. A malformed network counts as one,
/// so that it gets its own error.
pub fn addresses_in(text: &str) -> Option<Vec<String>> {
    // Reports of abuse write 192.0.2[.]1, so that it is no link.
    let text = text.replace("[.]", ".");
    let words = text.split(|c: char| c.is_whitespace() || c == ',' || c == ';');
    let words = words.map(|word| word.trim_matches(|c| WRAPPING.contains(&c) || c == '\u{200b}'));
    let address = |word: &str| {
        // The brackets of a JSON list, which those of `[2001:db8::1]:80` are not.
        let bare = word.trim_matches(|c| WRAPPING.contains(&c) || "[]".contains(c));
        match bare.split_once('/') {
            Some((address, _)) => parse_address(address.as_bytes()).map(|_| bare.to_owned()),
            None if bare.is_empty() => Some(String::new()),
            None => parse_address(bare.as_bytes())
                .or(parse_address(word.as_bytes()))
                .map(|it| it.to_string()),
        }
    };
    let mut addresses: Vec<_> = words.map(address).collect::<Option<_>>()?;
    addresses.retain(|address| !address.is_empty());
    Some(addresses)
}
