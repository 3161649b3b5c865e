//! The `gossip://` URL. No message quotes any of it, since a slip can put the secret anywhere.

use std::collections::BTreeMap;
use std::io::{self, Read};
use std::net::{IpAddr, Ipv6Addr, SocketAddr, ToSocketAddrs};
use std::ops::RangeInclusive;

use percent_encoding::percent_decode_str;

use super::protocol::{GossipConfig, Secret};
use crate::base::error::Error;
use crate::base::text::trim;

const EXAMPLE: &str = "gossip://0.0.0.0:7946?peers=10.0.0.1,10.0.0.2&secret_env=TIDEGATE_SECRET";
const SECRET_BYTES: RangeInclusive<usize> = 16..=4096;
const MAX_PORTS: usize = 256;
const MAX_SEEDS: usize = 4096;

/// What each peer's name stood for when it last resolved.
pub(super) type ResolvedNames = BTreeMap<String, Vec<IpAddr>>;

#[derive(Clone)]
pub(in crate::store) struct GossipAddress {
    pub ip: IpAddr,
    /// The first that is free is used. Zero lets the OS choose.
    pub ports: RangeInclusive<u16>,
    peers: Vec<(String, RangeInclusive<u16>)>,
    pub config: GossipConfig,
}

impl GossipAddress {
    pub fn parse(url: &str) -> Result<Self, Error> {
        let invalid = |why| Error::Invalid(format!("bad gossip:// store: {why}"));
        Self::read(url.split_once("://").map_or(url, |(_, rest)| rest)).map_err(invalid)
    }

    fn read(text: &str) -> Result<Self, String> {
        let (place, query) = text.split_once('?').unwrap_or((text, ""));
        let to_bind = |why| format!("the address to bind {why}, as in {EXAMPLE}");
        let (host, ports) = endpoint(place.trim_end_matches('/')).map_err(to_bind)?;
        let ip = match host.as_str() {
            "localhost" => IpAddr::from([127, 0, 0, 1]),
            host => host.parse().map_err(|_| to_bind("must be an IP address"))?,
        };
        let ports = ports.ok_or_else(|| to_bind("needs a port or a range of ports"))?;
        let (mut peers, mut secrets, mut early_sends) = (Vec::new(), Vec::new(), true);
        for (number, pair) in (1..).zip(query.split('&').filter(|pair| !pair.trim().is_empty())) {
            let (name, value) = pair.split_once('=').unwrap_or((pair, ""));
            let value = percent_decode_str(value).decode_utf8();
            let value = value.map_err(|_| format!("option {number} is not UTF-8 once decoded"))?;
            match name.trim().to_lowercase().as_str() {
                "peers" => {
                    for peer in value.split(',').filter(|peer| !peer.trim().is_empty()) {
                        let at = peers.len() + 1;
                        peers.push(
                            seed(peer, ip, &ports).map_err(|why| format!("peer {at} {why}"))?,
                        );
                    }
                }
                "secret" if is_placeholder(&value) => {
                    return Err(
                        "the secret is a variable that nothing has expanded, which anyone \
                                could guess; give the variable's name in secret_env"
                            .into(),
                    );
                }
                "secret" => secrets.push(value.into_owned()),
                "secret_env" => secrets.push(std::env::var(value.trim()).map_err(
                    |_| "the environment variable that secret_env names is not set, or not UTF-8",
                )?),
                "secret_file" => secrets.push(read_file(value.trim()).map_err(|cause| {
                    format!("the file that secret_file names cannot be read as text: {cause}")
                })?),
                "early_sends" => {
                    let choice = value.trim().to_lowercase().parse();
                    early_sends = choice.map_err(|_| "early_sends must be true or false")?;
                }
                "interval" | "sync_interval" => {
                    return Err("the interval is the limiter's option sync_interval".into());
                }
                _ => {
                    return Err(format!(
                        "option {number} is unknown; the options are peers, secret, secret_env, \
                         secret_file and early_sends, and `&` in a value is written %26"
                    ));
                }
            }
        }
        if peers.iter().map(|(_, ports)| ports.len()).sum::<usize>() > MAX_SEEDS {
            return Err(format!("the peers come to more than {MAX_SEEDS} addresses"));
        }
        Ok(Self {
            ip,
            ports,
            peers,
            config: GossipConfig { secret: secret(&secrets)?, early_sends },
        })
    }

    pub fn has_port(&self, port: u16) -> bool {
        self.ports.contains(&port) || self.ports.contains(&0)
    }

    pub fn has_names(&self) -> bool {
        self.peers.iter().any(|(host, _)| host.parse::<IpAddr>().is_err())
    }

    /// The addresses of the peers given as numbers, which needs no wait.
    pub fn numeric_peers(&self) -> Vec<SocketAddr> {
        self.addresses(|host| host.parse().into_iter().collect())
    }

    /// The addresses of all the peers, and why a name did not resolve, if so.
    pub fn resolve_peers(
        &self,
        known: &mut ResolvedNames,
        look_up: impl Fn(&str) -> io::Result<Vec<IpAddr>>,
    ) -> (Vec<SocketAddr>, Option<String>) {
        let (mut failure, mut number) = (None, 0);
        let addresses = self.addresses(|host| {
            number += 1;
            let known = known.entry(host.into()).or_default();
            match look_up(host) {
                Ok(found) => *known = found,
                Err(cause) => {
                    failure = Some(format!("the name of peer {number} does not resolve: {cause}"));
                }
            }
            known.clone()
        });
        (addresses, failure)
    }

    fn addresses(&self, mut look_up: impl FnMut(&str) -> Vec<IpAddr>) -> Vec<SocketAddr> {
        let mut addresses = Vec::new();
        for (host, ports) in &self.peers {
            for ip in look_up(host).into_iter().filter(|peer| reaches(self.ip, *peer)) {
                addresses.extend(ports.clone().map(|port| SocketAddr::new(ip, port)));
            }
        }
        addresses.truncate(MAX_SEEDS);
        addresses
    }
}

pub(super) fn look_up(host: &str) -> io::Result<Vec<IpAddr>> {
    Ok((host, 0).to_socket_addrs()?.map(|address| address.ip()).collect())
}

/// A socket bound to `[::]` speaks both versions of IP, and any other only its own.
fn reaches(bound: IpAddr, peer: IpAddr) -> bool {
    bound.is_ipv4() == peer.is_ipv4() || bound == Ipv6Addr::UNSPECIFIED
}

fn seed(
    text: &str,
    bound: IpAddr,
    own_ports: &RangeInclusive<u16>,
) -> Result<(String, RangeInclusive<u16>), &'static str> {
    let (host, ports) = endpoint(text)?;
    let ports = ports.unwrap_or_else(|| own_ports.clone());
    match host.parse::<IpAddr>() {
        _ if *ports.start() == 0 => Err("needs a port other than 0"),
        Ok(ip) if ip.is_unspecified() => Err("must be the address of one host"),
        Ok(ip) if !reaches(bound, ip) => Err("is of another IP version than the address to bind"),
        _ => Ok((host, ports)),
    }
}

/// Reads `host`, `host:port` or `host:first-last`.
fn endpoint(text: &str) -> Result<(String, Option<RangeInclusive<u16>>), &'static str> {
    const NOT_A_HOST: &str = "must be a host name, an IPv4 address or an IPv6 address in brackets";
    let text = text.trim();
    let (host, ports) = match text.rsplit_once(':') {
        Some((host, ports)) if !text.ends_with(']') => (host, Some(ports)),
        _ => (text, None),
    };
    let in_name = |byte: u8| byte.is_ascii_alphanumeric() || b".-_".contains(&byte);
    let host = match host.strip_prefix('[').and_then(|host| host.strip_suffix(']')) {
        Some(inner) => inner.parse::<Ipv6Addr>().map_err(|_| NOT_A_HOST)?.to_string(),
        None if !host.is_empty() && host.bytes().all(in_name) => host.to_lowercase(),
        None => return Err(NOT_A_HOST),
    };
    let Some(ports) = ports else { return Ok((host, None)) };
    let (first, last) = ports.split_once('-').unwrap_or((ports, ports));
    match (first.trim().parse::<u16>(), last.trim().parse::<u16>()) {
        (Ok(0), Ok(0)) => Ok((host, Some(0..=0))),
        (Ok(first @ 1..), Ok(last)) if (1..=MAX_PORTS).contains(&(first..=last).len()) => {
            Ok((host, Some(first..=last)))
        }
        _ => Err("needs a port up to 65535, or a rising range of at most 256 ports"),
    }
}

/// `$NAME`, `${name}`, `$(name)` or `{{name}}`.
fn is_placeholder(text: &str) -> bool {
    let text = text.trim();
    let is_name = |name: &str| name.chars().all(|c| c.is_ascii_uppercase() || c == '_');
    let is_within = |(open, close)| text.starts_with(open) && text.ends_with(close);
    text.strip_prefix('$').is_some_and(is_name)
        || [("${", "}"), ("$(", ")"), ("{{", "}}")].into_iter().any(is_within)
}

fn read_file(path: &str) -> io::Result<String> {
    let most = 2 * *SECRET_BYTES.end() as u64;
    io::read_to_string(std::fs::File::open(path)?.take(most))
}

fn secret(given: &[String]) -> Result<Secret, String> {
    let (least, most) = SECRET_BYTES.into_inner();
    let advice = "`openssl rand -hex 32` makes one";
    match given {
        [secret] if SECRET_BYTES.contains(&trim(secret).len()) => {
            Ok(Secret::new(trim(secret).as_bytes()))
        }
        [_] => Err(format!("the secret must be from {least} to {most} bytes long; {advice}")),
        [] => Err(format!(
            "a shared secret is required, from secret, secret_env or secret_file; {advice}"
        )),
        _ => Err("give only one of secret, secret_env and secret_file".into()),
    }
}
