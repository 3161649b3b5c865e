//! The syntax of a path pattern, and which of two is the more specific.

use std::cmp::Reverse;

use percent_encoding::percent_decode_str;

/// The router panics on a pattern with more.
pub(super) const MAX_PARAMETERS: usize = 25;

/// Of two segments that match the same text, the more specific sorts first.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
enum PathSegment {
    Literal(String),
    /// Such as `docs*`. The longer prefix is the more specific.
    Prefix(Reverse<String>),
    Parameter,
    Rest,
}

/// Of two patterns that match one path, the more specific sorts first.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) struct Pattern(Vec<PathSegment>);

impl Pattern {
    /// The error completes a sentence that starts with the text.
    pub(super) fn parse(text: &str) -> Result<Self, &'static str> {
        let parts = text.strip_prefix('/').ok_or("must start with `/`")?.split('/');
        let pattern = Self(parts.map(segment).collect::<Result<_, _>>()?);
        if pattern.0.iter().rev().skip(1).any(PathSegment::is_wildcard) {
            return Err("has a wildcard before its end; write `{name}` for one segment");
        }
        if pattern.parameters() > MAX_PARAMETERS {
            return Err("has too many parameters");
        }
        Ok(pattern)
    }

    /// The pattern with no escapes and no empty segments, like a request's path after `canonical`.
    pub(super) fn canonical(&self) -> Self {
        let decoded = |text: &str| decode_within_segments(text);
        let segments = self.0.iter().filter_map(|segment| match segment {
            PathSegment::Literal(text) if text.is_empty() => None,
            PathSegment::Literal(text) => Some(PathSegment::Literal(decoded(text))),
            PathSegment::Prefix(Reverse(text)) => Some(PathSegment::Prefix(Reverse(decoded(text)))),
            other => Some(other.clone()),
        });
        Self(segments.collect())
    }

    pub(super) fn segments(&self) -> usize {
        self.0.len()
    }

    pub(super) fn parameters(&self) -> usize {
        self.0.iter().filter(|segment| **segment == PathSegment::Parameter).count()
    }

    /// The pattern in `matchit`'s syntax, without a final wildcard.
    pub(super) fn stem(&self) -> String {
        let mut stem = String::new();
        for segment in &self.0 {
            stem.push('/');
            match segment {
                PathSegment::Literal(text) | PathSegment::Prefix(Reverse(text)) => {
                    stem.push_str(text)
                }
                PathSegment::Parameter => stem.push_str("{p}"),
                PathSegment::Rest => {}
            }
        }
        stem
    }

    pub(super) fn ends_in_wildcard(&self) -> bool {
        self.0.last().is_some_and(PathSegment::is_wildcard)
    }
}

impl PathSegment {
    fn is_wildcard(&self) -> bool {
        matches!(self, Self::Prefix(_) | Self::Rest)
    }
}

fn segment(text: &str) -> Result<PathSegment, &'static str> {
    let name = text.strip_prefix('{').and_then(|rest| rest.strip_suffix('}'));
    match (name.filter(|name| !name.contains(['{', '}'])), text.strip_suffix('*')) {
        (Some(name), _) if name.starts_with('*') || name.ends_with(":path") => {
            Ok(PathSegment::Rest)
        }
        (Some(name), _) if !name.is_empty() && !name.contains(':') => Ok(PathSegment::Parameter),
        (_, Some("")) => Ok(PathSegment::Rest),
        (_, Some(prefix)) => Ok(PathSegment::Prefix(Reverse(literal(prefix)?))),
        _ => literal(text).map(PathSegment::Literal),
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
