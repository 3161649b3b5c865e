//! Finds the first of many patterns that matches a request.

use std::borrow::Cow;

use matchit::{InsertError, Match, Router};

use super::methods::Methods;
use super::pattern::Pattern;

/// Numbered patterns. They must be added most specific first, with rising numbers.
#[derive(Clone, Debug, Default)]
pub(super) struct Matcher(Vec<(RouterGroup, Router<usize>)>);

/// Says which `matchit` router a pattern goes in. One router cannot have a parameter and a
/// catch-all at the same position. Catch-alls that follow the same number of parameters never
/// conflict in that way, so they share a router.
#[derive(Clone, Copy, Debug, PartialEq)]
struct RouterGroup {
    method: Methods,
    catch_all_behind: Option<usize>,
}

impl Matcher {
    /// Adds a pattern for paths as they are spelled.
    pub(super) fn add(&mut self, method: Methods, pattern: &Pattern, number: usize) {
        self.add_catch_all(method, pattern, number);
        self.insert(RouterGroup { method, catch_all_behind: None }, pattern.stem(), number);
    }

    /// Adds a canonical pattern, for [`canonical`] paths.
    pub(super) fn add_canonical(&mut self, method: Methods, pattern: &Pattern, number: usize) {
        self.add_catch_all(method, pattern, number);
        let stem = canonical(&pattern.stem()).into_owned();
        self.insert(RouterGroup { method, catch_all_behind: None }, stem, number);
    }

    /// A catch-all matches one character or more, so callers also add the pattern's stem.
    fn add_catch_all(&mut self, method: Methods, pattern: &Pattern, number: usize) {
        if pattern.ends_in_wildcard() {
            let group = RouterGroup { method, catch_all_behind: Some(pattern.parameters()) };
            self.insert(group, pattern.stem() + "{*rest}", number);
        }
    }

    fn insert(&mut self, group: RouterGroup, route: String, number: usize) {
        let position = self.0.iter().position(|(known, _)| *known == group).unwrap_or_else(|| {
            self.0.push((group, Router::new()));
            self.0.len() - 1
        });
        match self.0[position].1.insert(route, number) {
            // The same route is there already, for a more specific pattern.
            Ok(()) | Err(InsertError::Conflict { .. }) => {}
            Err(error) => unreachable!("a parsed pattern is a valid route: {error}"),
        }
    }

    /// The lowest number among the patterns that match.
    #[inline]
    pub(super) fn find(&self, method: Methods, path: &str) -> Option<usize> {
        // The router lets a parameter be empty, and frameworks do not.
        let is_whole =
            |found: &Match<&usize>| !found.params.iter().any(|(_, value)| value.is_empty());
        let routers = self.0.iter().filter(|(group, _)| group.method.overlaps(method));
        let found = routers.filter_map(|(_, router)| router.at(path).ok().filter(is_whole));
        found.map(|found| *found.value).min()
    }
}

/// Normalizes paths that a framework may route alike. It removes repeated and final slashes, and a
/// final newline, before which `$` matches in Python's regular expressions.
///
/// Dot segments stay. Frameworks do not resolve them, so `/files/../x` reaches `/files/*`.
#[inline]
pub(super) fn canonical(path: &str) -> Cow<'_, str> {
    let bytes = path.as_bytes();
    let has_odd_ends = !matches!(bytes, [b'/', ..]) || matches!(bytes, [_, .., b'/' | b'\n']);
    if !has_odd_ends && !bytes.windows(2).any(|pair| pair == b"//") {
        return path.into();
    }
    let segments = path.trim_end_matches(['/', '\n']).split('/').filter(|it| !it.is_empty());
    format!("/{}", Vec::from_iter(segments).join("/")).into()
}
