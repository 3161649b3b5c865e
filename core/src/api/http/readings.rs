//! The *readings* of a request's path: the paths that a file server or a proxy may take it for.
//!
//! A router matches a path as it is written. A file server drops `.`, resolves `..`, and may take
//! `%2F` or `\` for a slash. It also resolves `..` on its disk and not in the URL: with `/static`
//! served from a folder `public`, `/static/../public/a` is the file of `/static/a`.

use percent_encoding::percent_decode_str;

/// No folder that is served lies deeper in its file system.
const DEEPEST_FOLDER: usize = 32;

/// Longer than any file's name, even in escapes. The rest of a segment is ignored.
const LONGEST_SEGMENT: usize = 1024;

/// Whether the server has decoded a path's percent-escapes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Escapes {
    Decoded,
    Kept,
}

/// False if the path has only one reading.
#[inline]
pub(super) fn may_have_other_readings(path: &str, escapes: Escapes) -> bool {
    let mut before = b'/';
    path.bytes().any(|byte| {
        let starts_with_dot = (std::mem::replace(&mut before, byte), byte) == (b'/', b'.');
        starts_with_dot || byte == b'\\' || byte == b'%' && escapes == Escapes::Kept
    })
}

/// Whether a path has a `..` segment, by which whatever resolves it could leave a pattern.
#[inline]
pub(super) fn has_dot_dot(path: &str) -> bool {
    may_have_other_readings(path, Escapes::Kept)
        && percent_decode_str(path).decode_utf8_lossy().split(['/', '\\']).any(|it| it == "..")
}

/// The readings besides the router's, with escapes as in `path`. Patterns of up to `depth` segments
/// cannot tell longer readings apart, so each is cut one segment after that.
#[cold]
pub(super) fn other_readings(path: &str, escapes: Escapes, depth: usize) -> Vec<String> {
    let with_slashes = |path: &str, escape: &str| match escapes {
        Escapes::Kept => path.replace(escape, "/").replace(&escape.to_lowercase(), "/"),
        Escapes::Decoded => path.into(),
    };
    let unescaped = with_slashes(path, "%2F");
    let without_backslashes = with_slashes(&unescaped, "%5C").replace('\\', "/");
    let mut spellings = vec![path, &unescaped, &without_backslashes];
    spellings.dedup();

    let mut readings = Vec::new();
    for spelling in spellings {
        let all = spelling.split('/').filter(|it| !it.is_empty()).map(|it| as_dots(it, escapes));
        let segments = Vec::from_iter(all.clone().filter(|it| *it != "."));
        let first_dot_dot = segments.iter().position(|it| *it == "..");
        if spelling == path && first_dot_dot.is_none() && segments.len() == all.count() {
            continue;
        }
        // The server may be mounted at any place before the first `..`.
        for mount in 0..=first_dot_dot.unwrap_or(0).min(depth) {
            let (climbed, rest) = resolve(&segments[mount..]);
            // A path that has left the folder may come back, in up to as many segments.
            for way_back in 0..=climbed.min(rest.len()).min(DEEPEST_FOLDER) {
                let reading = segments[..mount].iter().chain(&rest[way_back..]).take(depth + 1);
                let reading = reading.map(|it| shortened(it));
                readings.push(format!("/{}", Vec::from_iter(reading).join("/")));
            }
        }
    }
    readings
}

/// The segment, or its plain form if it spells `.` or `..`.
fn as_dots(segment: &str, escapes: Escapes) -> &str {
    let spells = |dots: &&str| percent_decode_str(segment).eq(dots.bytes());
    match escapes {
        Escapes::Kept => [".", ".."].into_iter().find(spells).unwrap_or(segment),
        Escapes::Decoded => segment,
    }
}

/// How many levels the segments climb above their start, and where they lead from there.
fn resolve<'p>(segments: &[&'p str]) -> (usize, Vec<&'p str>) {
    let (mut climbed, mut rest) = (0, Vec::new());
    for segment in segments {
        if *segment != ".." {
            rest.push(*segment);
        } else if rest.pop().is_none() {
            climbed += 1;
        }
    }
    (climbed, rest)
}

fn shortened(segment: &str) -> &str {
    (LONGEST_SEGMENT..LONGEST_SEGMENT + 4).find_map(|end| segment.get(..end)).unwrap_or(segment)
}
