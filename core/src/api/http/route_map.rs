//! Which limit applies to a request, by its method and path.

use std::collections::HashMap;

use super::matcher::{Matcher, canonical};
use super::methods::Methods;
use super::pattern::{Pattern, decode_within_segments};
use super::readings::{Escapes, has_dot_dot, may_have_other_readings, other_readings};
use crate::base::error::Error;
use crate::base::text::{quoted, trim};

/// Limits, or any other values, by route.
///
/// ```
/// use tidegate::http::{Routed, RouteMap};
///
/// let routes = RouteMap::new([("POST /login", Some("logins")), ("/static/*", None)])?;
/// assert_eq!(routes.find(b"POST", "/login/"), Routed::Listed(&"logins"));
/// assert_eq!(routes.find(b"GET", "/login"), Routed::Unlisted);
/// assert_eq!(routes.find(b"GET", "/static/site.css"), Routed::Exempt);
/// # Ok::<(), tidegate::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct RouteMap<T> {
    values: Vec<Option<T>>,
    /// Most specific first. The matchers' numbers are indexes into it.
    ranked: Vec<Ranked>,
    limited: Matcher,
    exempt: Matcher,
    methods: Methods,
    /// The segments of the longest pattern.
    depth: usize,
}

#[derive(Clone, Copy, Debug)]
struct Ranked {
    value: usize,
    names_method: bool,
}

/// What a [`RouteMap`] says of a request.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Routed<T> {
    /// The value of the most specific route that matches.
    Listed(T),
    /// No route matches, so the default limit applies.
    Unlisted,
    /// The request is not to be checked.
    Exempt,
    /// The path can be read in several ways, as `/files/a/../b` can, and the request must pass the
    /// limit of each. The most specific comes first, and `None` stands for the default limit.
    Several(Vec<Option<T>>),
}

impl<T> Default for RouteMap<T> {
    fn default() -> Self {
        let (limited, exempt) = Default::default();
        let (values, ranked) = Default::default();
        Self { values, ranked, limited, exempt, methods: Methods::ALL, depth: 0 }
    }
}

impl<T> RouteMap<T> {
    /// A route is a [path pattern](super::Paths::new), which may follow [methods](Methods):
    /// `/items/{id}` or `PUT, DELETE /items/{id}`. `None` exempts it.
    ///
    /// Segments are compared from the left, where text beats `{name}` and that beats `*`. Between
    /// equal paths, a named method wins. Two routes that nothing ranks are an error.
    pub fn new(
        routes: impl IntoIterator<Item = (impl AsRef<str>, Option<T>)>,
    ) -> Result<Self, Error> {
        let (mut map, mut entries, mut texts) = (Self::default(), Vec::new(), HashMap::new());
        for (text, value) in routes {
            let text = text.as_ref();
            let invalid = |problem| Error::Invalid(format!("route {} {problem}", quoted(text)));
            let (methods, spelled) = parse(text).map_err(invalid)?;
            let pattern = spelled.canonical();
            for method in methods.each() {
                if let Some(other) = texts.insert((pattern.clone(), method), quoted(text)) {
                    return Err(invalid(format!("matches the same requests as {other}")));
                }
                entries.push((pattern.clone(), method, spelled.clone(), map.values.len()));
            }
            map.values.push(value);
        }
        entries.sort_by(|one, other| (&one.0, one.1.breadth()).cmp(&(&other.0, other.1.breadth())));
        for (number, (pattern, method, spelled, value)) in entries.into_iter().enumerate() {
            map.ranked.push(Ranked { value, names_method: method != Methods::ALL });
            map.depth = map.depth.max(spelled.segments());
            match map.values[value] {
                Some(_) => map.limited.add_canonical(method, &pattern, number),
                None => map.exempt.add(method, &spelled, number),
            }
        }
        Ok(map)
    }

    /// Exempts requests of other methods, except on a route that names theirs.
    pub fn set_methods(&mut self, methods: Methods) {
        self.methods = methods;
    }

    /// What [`set_methods`](Self::set_methods) was given.
    pub fn methods(&self) -> Methods {
        self.methods
    }

    /// Whether there is no route, so that a request's path cannot matter.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.values.is_empty()
    }

    /// The values of the routes that are not exempt.
    pub fn values(&self) -> impl Iterator<Item = &T> {
        self.values.iter().flatten()
    }

    /// Looks up a path whose percent-escapes the server has decoded.
    ///
    /// A limited route matches with repeated slashes, and with or without a final one. An exempt
    /// route matches only as it is spelled, and never with a `..` segment.
    #[inline]
    pub fn find(&self, method: &[u8], path: &str) -> Routed<&T> {
        self.route(method, path, Escapes::Decoded)
    }

    /// [`find`](Self::find) for a path as the client sent it, without its query.
    #[inline]
    pub fn find_encoded(&self, method: &[u8], path: &str) -> Routed<&T> {
        self.route(method, path, Escapes::Kept)
    }

    #[inline]
    fn route(&self, method: &[u8], path: &str, escapes: Escapes) -> Routed<&T> {
        if self.is_empty() {
            return self.routed(method, None);
        }
        if may_have_other_readings(path, escapes) {
            return self.route_each_reading(method, path, escapes);
        }
        self.routed(method, self.best(method, path, path))
    }

    #[inline(never)]
    fn route_each_reading(&self, method: &[u8], path: &str, escapes: Escapes) -> Routed<&T> {
        let others = other_readings(path, escapes, self.depth);
        let best = |reading: &str| match escapes {
            Escapes::Kept => self.best(method, reading, &decode_within_segments(reading)),
            Escapes::Decoded => self.best(method, reading, reading),
        };
        let mut ranks = Vec::from_iter(others.iter().map(|it| best(it)).chain([best(path)]));
        ranks.sort_unstable_by_key(|rank| rank.unwrap_or(usize::MAX));
        // One route can have a rank for each of its methods.
        ranks.dedup_by_key(|rank| rank.map(|rank| self.ranked[rank].value));
        let mut limits = Vec::new();
        for rank in ranks {
            match self.routed(method, rank) {
                Routed::Listed(value) => limits.push(Some(value)),
                Routed::Unlisted => limits.push(None),
                Routed::Exempt | Routed::Several(_) => {}
            }
        }
        match limits[..] {
            [] => Routed::Exempt,
            [only] => only.map_or(Routed::Unlisted, Routed::Listed),
            _ => Routed::Several(limits),
        }
    }

    /// The rank of the most specific route for one reading of a path.
    #[inline]
    fn best(&self, method: &[u8], spelled: &str, decoded: &str) -> Option<usize> {
        let method = Methods::covering(method);
        let exempt = self.exempt.find(method, spelled).filter(|_| !has_dot_dot(spelled));
        self.limited.find(method, &canonical(decoded)).into_iter().chain(exempt).min()
    }

    #[inline]
    fn routed(&self, method: &[u8], rank: Option<usize>) -> Routed<&T> {
        let best = rank.map(|rank| self.ranked[rank]);
        if !best.is_some_and(|best| best.names_method) && !self.methods.contains(method) {
            return Routed::Exempt;
        }
        match best {
            Some(best) => self.values[best.value].as_ref().map_or(Routed::Exempt, Routed::Listed),
            None => Routed::Unlisted,
        }
    }
}

/// The error completes a sentence that starts with the text.
fn parse(text: &str) -> Result<(Methods, Pattern), String> {
    let text = trim(text);
    let (methods, path) = text.split_at(text.find('/').unwrap_or(text.len()));
    let ends_in_method =
        path.rsplit_once(' ').is_some_and(|(_, word)| Methods::named(word.as_bytes()).is_some());
    let is_parted = methods.is_empty() || methods.ends_with(char::is_whitespace);
    if path.is_empty() || ends_in_method || !is_parted {
        return Err("must be a path such as `/login`, or methods and a path: `POST /login`".into());
    }
    if path.contains(char::is_control) {
        return Err("has a control character".into());
    }
    let methods = match methods.trim() {
        "" | "*" => Methods::ALL,
        names => names.parse().map_err(|error| format!("is not valid: {error}"))?,
    };
    Ok((methods, Pattern::parse(path)?))
}
