//! The syntax of a path pattern, and which of two is the more specific.

use std::cmp::Reverse;

use percent_encoding::percent_decode_str;

/// The router panics on a pattern with more.
pub(super) const MAX_PARAMETERS: usize = 25;

/// Of two segments that match the same text, the more specific sorts first.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
enum Segment {
    Literal(String),
    /// `docs*`. The longer beginning is the more specific.
    Beginning(Reverse<String>),
    Parameter,
    Rest,
}

/// Of two patterns that match one path, the more specific sorts first.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) struct Pattern(Vec<Segment>);

impl Pattern {
    /// The error is the end of a sentence about the text.
    pub(super) fn parse(text: &str) -> Result<Self, &'static str> {
        let parts = text.strip_prefix('/').ok_or("must start with `/`")?.split('/');
        let pattern = Self(parts.map(segment).collect::<Result<_, _>>()?);
        if pattern.0.iter().rev().skip(1).any(Segment::is_wildcard) {
            return Err("has a wildcard before its end; write `{name}` for one segment");
        }
        if pattern.parameters() > MAX_PARAMETERS {
            return Err("has too many parameters");
        }
        Ok(pattern)
    }

    /// The same with no escapes and no empty segments, as a request's path is after `canonical`.
    pub(super) fn canonical(&self) -> Self {
        let decoded = |text: &str| decode_within_segments(text);
        let segments = self.0.iter().filter_map(|segment| match segment {
            Segment::Literal(text) if text.is_empty() => None,
            Segment::Literal(text) => Some(Segment::Literal(decoded(text))),
            Segment::Beginning(Reverse(text)) => Some(Segment::Beginning(Reverse(decoded(text)))),
            other => Some(other.clone()),
        });
        Self(segments.collect())
    }

    pub(super) fn segments(&self) -> usize {
        self.0.len()
    }

    pub(super) fn parameters(&self) -> usize {
        self.0.iter().filter(|segment| **segment == Segment::Parameter).count()
    }

    /// In the router's syntax, all but a wildcard at the end.
    pub(super) fn stem(&self) -> String {
        let mut stem = String::new();
        for segment in &self.0 {
            stem.push('/');
            match segment {
                Segment::Literal(text) | Segment::Beginning(Reverse(text)) => stem.push_str(text),
                Segment::Parameter => stem.push_str("{p}"),
                Segment::Rest => {}
            }
        }
        stem
    }

    pub(super) fn ends_in_wildcard(&self) -> bool {
        self.0.last().is_some_and(Segment::is_wildcard)
    }
}

impl Segment {
    fn is_wildcard(&self) -> bool {
        matches!(self, Self::Beginning(_) | Self::Rest)
    }
}

fn segment(text: &str) -> Result<Segment, &'static str> {
    let name = text.strip_prefix('{').and_then(|rest| rest.strip_suffix('}'));
    match (name.filter(|name| !name.contains(['{', '}'])), text.strip_suffix('*')) {
        (Some(name), _) if name.starts_with('*') || name.ends_with(":path") => Ok(Segment::Rest),
        (Some(name), _) if !name.is_empty() && !name.contains(':') => Ok(Segment::Parameter),
        (_, Some("")) => Ok(Segment::Rest),
        (_, Some(beginning)) => Ok(Segment::Beginning(Reverse(literal(beginning)?))),
        _ => literal(text).map(Segment::Literal),
    }
}

/// Refuses what was meant as a pattern, and would match nothing as plain text.
fn literal(text: &str) -> Result<String, &'static str> {
    if text.contains('?') {
        return Err("has a `?`, but a query is no part of a path");
    }
    let has_braces = decode_within_segments(text).contains(['{', '}']);
    if has_braces || text.contains(['<', '>', '*']) || text.starts_with(':') {
        return Err("is not understood; write `{name}` for a whole segment, or `*` at the end");
    }
    Ok(text.into())
}

/// Decodes every escape but that of `/`, which would make two segments of one.
pub(super) fn decode_within_segments(path: &str) -> String {
    let decode = |segment| percent_decode_str(segment).decode_utf8_lossy().replace('/', "%2F");
    Vec::from_iter(path.split('/').map(decode)).join("/")
}
