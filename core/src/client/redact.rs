//! Store URLs made safe to print.

use super::address::parse_host;

const HIDDEN: &str = "***";

/// What may be shown of any text typed as a store URL: its scheme, hosts and path.
/// Whatever cannot be told apart from a password is hidden.
pub(crate) fn redact(url: &str) -> String {
    let url = url.trim();
    let is_scheme =
        |text: &str| text.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'+');
    let (scheme, rest) = match url.split_once("://") {
        Some((scheme, _)) if is_scheme(scheme) => url.split_at(scheme.len() + "://".len()),
        _ => ("", url),
    };
    let (login, rest) = rest.rsplit_once('@').unwrap_or(("", rest));
    let place = rest.split(['?', '#']).next().unwrap_or_default();
    // With no scheme, a bare word may be a password put in the wrong setting.
    let is_bare = scheme.is_empty() && !place.contains(':');
    if is_bare || login.contains(['?', '#']) || !is_place(place) {
        format!("{scheme}{HIDDEN}")
    } else if login.is_empty() {
        format!("{scheme}{place}")
    } else {
        format!("{scheme}{HIDDEN}@{place}")
    }
}

fn is_place(place: &str) -> bool {
    let (hosts, path) = place.split_once('/').unwrap_or((place, ""));
    (hosts.is_empty() || hosts.split(',').all(is_host))
        && path.chars().all(|letter| letter.is_alphanumeric() || "/.-_".contains(letter))
}

/// A `gossip://` address may have a range of ports, or port 0.
fn is_host(text: &str) -> bool {
    let are_ports = |ports: &str| ports.splitn(2, '-').all(|port| port.parse::<u16>().is_ok());
    let host = text.rsplit_once(':').filter(|(_, ports)| are_ports(ports));
    parse_host(host.map_or(text, |(host, _)| host), 1).is_ok()
}
