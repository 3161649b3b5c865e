//! Patterns of request paths.

use super::matcher::Matcher;
use super::methods::Methods;
use super::pattern::Pattern;
use super::readings::{Escapes, has_dot_dot, may_have_other_readings, other_readings};
use crate::base::error::Error;
use crate::base::text::quoted;

/// A set of path patterns, such as those that are exempt from a limit.
///
/// ```
/// let paths = tidegate::http::Paths::new(["/health", "/item/{id}", "/static/*"])?;
/// assert!(paths.contains("/item/7") && paths.contains("/static/css/site.css"));
/// assert!(!paths.contains("/item/7/buy"));
/// # Ok::<(), tidegate::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
pub struct Paths {
    matcher: Matcher,
    /// The segments of the longest pattern.
    depth: usize,
}

impl Paths {
    /// In a pattern, `{name}` is any one segment, and `*` at the end is the rest of the path.
    /// `{name:path}` and `{*name}` mean `*`. A pattern in any other syntax is an error.
    pub fn new(patterns: impl IntoIterator<Item = impl AsRef<str>>) -> Result<Self, Error> {
        let mut paths = Self::default();
        for (number, text) in patterns.into_iter().enumerate() {
            let text = text.as_ref();
            let invalid = |problem| Error::Invalid(format!("path {} {problem}", quoted(text)));
            let pattern = Pattern::parse(text).map_err(invalid)?;
            paths.matcher.add(Methods::ALL, &pattern, number);
            paths.depth = paths.depth.max(pattern.segments());
        }
        Ok(paths)
    }

    /// Whether patterns match the path as it is written, and also as a file server may read it. A
    /// path with a `..` segment never does.
    #[inline]
    pub fn contains(&self, path: &str) -> bool {
        let matches = |path: &str| self.matcher.find(Methods::ALL, path).is_some();
        let others = || other_readings(path, Escapes::Kept, self.depth);
        matches(path)
            && (!may_have_other_readings(path, Escapes::Kept)
                || !has_dot_dot(path) && others().iter().all(|reading| matches(reading)))
    }
}
