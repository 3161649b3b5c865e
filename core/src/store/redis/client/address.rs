//! Redis store URLs.
//!
//! A mistyped URL can put its password in any position, so errors name the part at fault
//! without quoting it.

use std::fmt;
use std::path::PathBuf;

use super::login::Login;
use super::options::{Options, TlsOptions, decode, text};
use super::server::Server;
use crate::base::error::Error;
use crate::base::url::{parse_host, redis_scheme};

const REDIS_PORT: u16 = 6379;
const SENTINEL_PORT: u16 = 26379;

/// Where a store is and how to log in. `Display` and `Debug` show no credentials.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) struct Address {
    pub(super) layout: Layout,
    pub(super) login: Login,
    pub(super) database: u32,
    pub(super) tls: Option<TlsOptions>,
}

#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) enum Layout {
    Single(Server),
    Sentinel { sentinels: Vec<Server>, service: String, login: Login },
    Cluster(Vec<Server>),
}

#[derive(Clone, Copy, PartialEq)]
enum Scheme {
    Tcp,
    Unix,
    Sentinel,
    Cluster,
}

impl Address {
    /// Also reads the files that it names, so that a bad one is an error now.
    pub fn parse(url: &str) -> Result<Self, Error> {
        Self::read(url.trim()).map_err(|cause| Error::Invalid(format!("bad store URL: {cause}")))
    }

    pub fn is_cluster(&self) -> bool {
        matches!(self.layout, Layout::Cluster(_))
    }

    fn read(url: &str) -> Result<Self, String> {
        let (scheme, rest) = url.split_once("://").unwrap_or_default();
        let (scheme, is_tls) = parse_scheme(scheme)?;
        let (login, rest) = split_login(rest, scheme)?;
        let (place, query) = rest.split_once('?').unwrap_or((rest, ""));
        let (mut layout, in_path) = parse_place(place, scheme)?;
        let options = Options::parse(query, scheme == Scheme::Sentinel, is_tls)?;
        let database = parse_database(in_path, &options)?;
        match &mut layout {
            Layout::Cluster(_) if database != 0 => {
                return Err("Redis Cluster has only database 0".into());
            }
            Layout::Sentinel { login, .. } => *login = Login::of_sentinels(&options),
            _ => {}
        }
        let tls = if is_tls { Some(options.tls()?) } else { None };
        #[cfg(feature = "tls")]
        if let Some(tls) = &tls {
            super::tls::check(tls)?;
        }
        Ok(Self { layout, login: Login::parse(login, &options)?, database, tls })
    }
}

fn parse_scheme(scheme: &str) -> Result<(Scheme, bool), String> {
    match redis_scheme(&scheme.to_ascii_lowercase()) {
        Some(("", is_tls)) => Ok((Scheme::Tcp, is_tls)),
        Some(("unix", false)) => Ok((Scheme::Unix, false)),
        Some(("sentinel", is_tls)) => Ok((Scheme::Sentinel, is_tls)),
        Some(("cluster", is_tls)) => Ok((Scheme::Cluster, is_tls)),
        _ => Err("the scheme must be redis://, rediss://, redis+unix://, redis+sentinel://, \
                  rediss+sentinel://, redis+cluster:// or rediss+cluster://"
            .into()),
    }
}

fn parse_database(in_path: &str, options: &Options<'_>) -> Result<u32, &'static str> {
    let number = match (in_path, options.get("db").map(String::from_utf8_lossy)) {
        ("", option) => option.unwrap_or("0".into()),
        (_, Some(option)) if option != in_path => {
            return Err("the database is given twice, in the path and as `db`");
        }
        _ => in_path.into(),
    };
    number.parse().map_err(|_| "the database must be a number, as in redis://host:6379/0")
}

/// The login ends at the last `@`, so a `/`, `#` or `@` in a password needs no escape.
fn split_login(rest: &str, scheme: Scheme) -> Result<(&str, &str), String> {
    let end = match scheme {
        Scheme::Unix if rest.starts_with('/') => None,
        Scheme::Unix => rest.rfind("@/"),
        _ => rest.rfind('@'),
    };
    let Some(end) = end else {
        return Ok(("", rest));
    };
    let login = &rest[..end];
    if login.contains('?') {
        return Err("a `?` before an `@` is ambiguous: write `?` in a password as %3F, \
                    and `@` in an option as %40"
            .into());
    }
    Ok((login, &rest[end + 1..]))
}

/// Reads what stands between the login and the options. Also returns the database, as text.
fn parse_place(place: &str, scheme: Scheme) -> Result<(Layout, &str), String> {
    let (hosts, path) = place.split_once('/').unwrap_or((place, ""));
    let path = path.trim_end_matches('/');
    let servers =
        |port| hosts.split(',').map(|host| parse_server(host, port)).collect::<Result<_, _>>();
    Ok(match scheme {
        Scheme::Tcp if hosts.contains(',') => {
            return Err("a list of hosts needs redis+sentinel:// or redis+cluster://".into());
        }
        Scheme::Tcp => (Layout::Single(parse_server(hosts, REDIS_PORT)?), path),
        Scheme::Cluster => (Layout::Cluster(servers(REDIS_PORT)?), path),
        Scheme::Sentinel => {
            let (service, database) = path.split_once('/').unwrap_or((path, ""));
            let sentinels = servers(SENTINEL_PORT)?;
            if service.is_empty() {
                return Err(
                    "the service name is missing, as in redis+sentinel://host:26379/mymaster"
                        .into(),
                );
            }
            let (service, login) = (text(decode(service))?, Login::default());
            (Layout::Sentinel { sentinels, service, login }, database)
        }
        Scheme::Unix if !hosts.is_empty() || path.is_empty() => {
            return Err(
                "the socket path must be absolute, as in redis+unix:///run/redis.sock".into()
            );
        }
        Scheme::Unix => {
            let path = PathBuf::from(text(decode(place))?);
            socket2::SockAddr::unix(&path).map_err(|_| "the socket path is too long")?;
            (Layout::Single(Server::Unix(path)), "")
        }
    })
}

fn parse_server(text: &str, default_port: u16) -> Result<Server, &'static str> {
    parse_host(text, default_port).map(|(host, port)| Server::Tcp { host, port })
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let list = |servers: &[Server]| {
            servers.iter().map(Server::to_string).collect::<Vec<_>>().join(",")
        };
        f.write_str(if self.tls.is_some() { "rediss" } else { "redis" })?;
        match &self.layout {
            Layout::Single(server @ Server::Unix(_)) => write!(f, "+unix://{server}"),
            Layout::Single(server) => write!(f, "://{server}"),
            Layout::Sentinel { sentinels, service, .. } => {
                write!(f, "+sentinel://{}/{service}", list(sentinels))
            }
            Layout::Cluster(seeds) => write!(f, "+cluster://{}", list(seeds)),
        }?;
        match (self.database, &self.layout) {
            (0, _) => Ok(()),
            (database, Layout::Single(Server::Unix(_))) => write!(f, "?db={database}"),
            (database, _) => write!(f, "/{database}"),
        }
    }
}

impl fmt::Debug for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Address({self})")
    }
}
