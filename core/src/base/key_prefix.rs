//! The prefixes under which one client has several counts: one for each route, and one for CORS
//! preflights. Each starts with a byte that no UTF-8 text has, so no client can choose such a key.

/// What stands before the key of a CORS preflight.
pub const PREFLIGHT_PREFIX: &[u8] = b"\xffpreflight:";

const ROUTE_START: &[u8] = b"\xffroute:";
const MARK: u8 = 0xff;

pub(crate) fn on_route(route: &str, key: &[u8]) -> Vec<u8> {
    [ROUTE_START, route.as_bytes(), &[MARK], key].concat()
}

/// A key's prefix and the client's own key, if it has a prefix.
#[inline(always)]
pub(crate) fn split_prefix(key: &[u8]) -> Option<(&[u8], &[u8])> {
    if key.first() != Some(&MARK) {
        return None;
    }
    let after_route = split_route(key).map_or(key, |(_, rest)| rest);
    let client = after_route.strip_prefix(PREFLIGHT_PREFIX).unwrap_or(after_route);
    (client.len() < key.len()).then(|| key.split_at(key.len() - client.len()))
}

/// The route whose requests a key or a prefix counts. One for preflights has none.
pub(crate) fn route_of(key: &[u8]) -> Option<&str> {
    let (route, rest) = split_route(key)?;
    if rest.starts_with(PREFLIGHT_PREFIX) { None } else { str::from_utf8(route).ok() }
}

fn split_route(key: &[u8]) -> Option<(&[u8], &[u8])> {
    let rest = key.strip_prefix(ROUTE_START)?;
    let end = rest.iter().position(|byte| *byte == MARK)?;
    Some((&rest[..end], &rest[end + 1..]))
}
