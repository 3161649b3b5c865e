//! Store URLs: which store one names, its hosts, and what of it is safe to print.

use std::net::Ipv6Addr;

use super::error::Error;
use super::text::quoted;

const HIDDEN: &str = "***";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum StoreKind {
    Memory,
    SharedMemory,
    Redis,
    Gossip,
}

impl StoreKind {
    pub(crate) fn of(url: &str) -> Result<Self, Error> {
        // Only a well-formed scheme is ever quoted: the rest may hold a password.
        let in_scheme = |c: char| c.is_ascii_alphanumeric() || "+-.".contains(c);
        let parts = url.split_once("://").filter(|(scheme, _)| scheme.chars().all(in_scheme));
        let problem = match parts.map(|(scheme, rest)| (scheme.to_lowercase(), rest)) {
            Some((scheme, rest)) => match scheme.as_str() {
                _ if redis_scheme(&scheme).is_some() => return Ok(Self::Redis),
                "shm" => return Ok(Self::SharedMemory),
                "gossip" => return Ok(Self::Gossip),
                "memory" if rest.is_empty() => return Ok(Self::Memory),
                "memory" => "nothing may follow memory:// in the store URL".into(),
                _ => format!("unknown store scheme {}", quoted(&scheme)),
            },
            None if url.is_empty() => "the store URL is empty".into(),
            None => "the store URL does not start with a scheme and `://`".into(),
        };
        Err(Error::Invalid(format!(
            "{problem}; the stores are memory://, shm://, redis://, rediss://, redis+unix://, \
             redis+sentinel://, redis+cluster:// and gossip://"
        )))
    }
}

/// For a lower-case Redis scheme, returns what follows its `+` and whether it uses TLS. It accepts
/// the spellings of redis-py, valkey-py and `limits`.
pub(crate) fn redis_scheme(scheme: &str) -> Option<(&str, bool)> {
    let scheme = scheme.strip_prefix("async+").unwrap_or(scheme);
    match scheme.split_once('+').unwrap_or((scheme, "")) {
        ("redis" | "valkey", layout) => Some((layout, false)),
        ("rediss" | "valkeys", layout) => Some((layout, true)),
        ("unix", "") => Some(("unix", false)),
        _ => None,
    }
}

pub(crate) fn parse_host(text: &str, default_port: u16) -> Result<(String, u16), &'static str> {
    const BRACKETS: &str = "an IPv6 address must be valid and in brackets, as in [::1]:6379";
    let text = text.trim();
    let (host, port) = if let Some(bracketed) = text.strip_prefix('[') {
        let (host, port) = bracketed.split_once(']').ok_or(BRACKETS)?;
        (host.parse::<Ipv6Addr>().map_err(|_| BRACKETS)?.to_string(), port)
    } else if text.matches(':').count() > 1 {
        return Err(BRACKETS);
    } else {
        let (host, port) = text.split_at(text.find(':').unwrap_or(text.len()));
        if host.is_empty() {
            return Err("the host is missing");
        }
        if !host.bytes().all(|byte| byte.is_ascii_alphanumeric() || b".-_".contains(&byte)) {
            return Err("a host name may hold only letters, digits, `.`, `-` and `_`");
        }
        (host.to_ascii_lowercase(), port)
    };
    let port = match port.strip_prefix(':').map(str::parse) {
        None if port.is_empty() => default_port,
        Some(Ok(port @ 1..)) => port,
        _ => return Err("the port must be a number from 1 to 65535"),
    };
    Ok((host, port))
}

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
    let location = rest.split(['?', '#']).next().unwrap_or_default();
    // With no scheme, a bare word may be a password put in the wrong setting.
    let is_bare = scheme.is_empty() && !location.contains(':');
    if is_bare || login.contains(['?', '#']) || !is_hosts_and_path(location) {
        format!("{scheme}{HIDDEN}")
    } else if login.is_empty() {
        format!("{scheme}{location}")
    } else {
        format!("{scheme}{HIDDEN}@{location}")
    }
}

fn is_hosts_and_path(location: &str) -> bool {
    let (hosts, path) = location.split_once('/').unwrap_or((location, ""));
    (hosts.is_empty() || hosts.split(',').all(is_host))
        && path.chars().all(|letter| letter.is_alphanumeric() || "/.-_".contains(letter))
}

/// A `gossip://` address may have a range of ports, or port 0.
fn is_host(text: &str) -> bool {
    let are_ports = |ports: &str| ports.splitn(2, '-').all(|port| port.parse::<u16>().is_ok());
    let host = text.rsplit_once(':').filter(|(_, ports)| are_ports(ports));
    parse_host(host.map_or(text, |(host, _)| host), 1).is_ok()
}
