//! The prefixes under which one client has several counts: one for each route, and one for CORS
//! preflights. Each starts with a byte that no UTF-8 text has, so no client can choose such a key.

/// The prefix of the key of a CORS preflight.
pub const PREFLIGHT_PREFIX: &[u8] = b"\xffpreflight:";

const ROUTE_START: &[u8] = b"\xffroute:";
const SEPARATOR: u8 = 0xff;

/// The key under which a client's requests to one route are counted.
pub(crate) fn on_route(route: &str, key: &[u8]) -> Vec<u8> {
    [ROUTE_START, route.as_bytes(), &[SEPARATOR], key].concat()
}

/// Splits a key into its prefix and the client's own key. `None` if it has no prefix.
#[inline(always)]
pub(crate) fn split_prefix(key: &[u8]) -> Option<(&[u8], &[u8])> {
    if key.first() != Some(&SEPARATOR) {
        return None;
    }
    let after_route = split_route(key).map_or(key, |(_, rest)| rest);
    let client = after_route.strip_prefix(PREFLIGHT_PREFIX).unwrap_or(after_route);
    (client.len() < key.len()).then(|| key.split_at(key.len() - client.len()))
}

/// The route that a key or a prefix names. `None` for a preflight's key.
pub(crate) fn route_of(key: &[u8]) -> Option<&str> {
    let (route, rest) = split_route(key)?;
    if rest.starts_with(PREFLIGHT_PREFIX) { None } else { str::from_utf8(route).ok() }
}

fn split_route(key: &[u8]) -> Option<(&[u8], &[u8])> {
    let rest = key.strip_prefix(ROUTE_START)?;
    let end = rest.iter().position(|byte| *byte == SEPARATOR)?;
    Some((&rest[..end], &rest[end + 1..]))
}
