//! The store URL that the `REDIS_` variables describe.

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};

use super::environment::{flag, secret, text};
use crate::Result;

pub const VARIABLES: [&str; 10] = [
    "REDIS_URL",
    "REDIS_TYPE",
    "REDIS_SOCKET_TYPE",
    "REDIS_AUTH",
    "REDIS_SENTINEL_AUTH",
    "REDIS_TLS",
    "REDIS_TLS_CACERT",
    "REDIS_TLS_CLIENT_CERT",
    "REDIS_TLS_CLIENT_KEY",
    "REDIS_TLS_SKIP_HOSTNAME_VERIFICATION",
];

const ENCODED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'/').remove(b'.').remove(b'-').remove(b'_');

const LOGIN: [&str; 2] = ["username", "password"];
const SENTINEL_LOGIN: [&str; 2] = ["sentinel_user", "sentinel_password"];

/// One item of a list of sentinels or nodes: `host:port`, or a URL.
struct Listed<'t> {
    address: &'t str,
    has_tls: bool,
    login: Option<String>,
}

impl<'t> Listed<'t> {
    fn parse(item: &'t str) -> Self {
        let Some((scheme, rest)) = item.trim().split_once("://") else {
            return Self { address: item.trim(), has_tls: false, login: None };
        };
        let (login, rest) = rest.rsplit_once('@').map_or((None, rest), |it| (Some(it.0), it.1));
        Self {
            address: rest.split(['/', '?']).next().unwrap_or(rest),
            has_tls: scheme.eq_ignore_ascii_case("rediss"),
            login: login.map(|it| percent_decode_str(it).decode_utf8_lossy().into()),
        }
    }
}

/// Only `REDIS_URL` names a server. There is no default address.
pub fn url(warnings: &mut Vec<String>) -> Result<Option<String>> {
    let Some(address) = text("REDIS_URL") else {
        let unused = VARIABLES.into_iter().find(|name| text(name).is_some());
        let warning =
            |name| format!("{name} is set but REDIS_URL is not, so counts stay in memory");
        warnings.extend(unused.map(warning));
        return Ok(None);
    };
    let kind = text("REDIS_TYPE").unwrap_or("single".into()).to_ascii_lowercase();
    let listed: Vec<_> = address.split(',').map(Listed::parse).collect();
    let has_tls = flag("REDIS_TLS")? || listed.iter().any(|it| it.has_tls);
    let mut url = base(&address, &listed, &kind, has_tls)?;
    let mut options = login(secret("REDIS_AUTH"), LOGIN);
    // A whole URL keeps its login where it is.
    let in_list = listed.iter().find_map(|it| it.login.clone()).filter(|_| !url.contains('@'));
    if kind == "sentinel" {
        options.extend(login(secret("REDIS_SENTINEL_AUTH").or(in_list), SENTINEL_LOGIN));
    } else if options.is_empty() {
        options = login(in_list, LOGIN);
    }
    if has_tls || url.starts_with("rediss") {
        let files =
            [("ca_file", "CACERT"), ("cert_file", "CLIENT_CERT"), ("key_file", "CLIENT_KEY")];
        let file = |(option, name)| Some((option, text(&format!("REDIS_TLS_{name}"))?));
        options.extend(files.into_iter().filter_map(file));
        if flag("REDIS_TLS_SKIP_HOSTNAME_VERIFICATION")? {
            options.push(("ssl_check_hostname", "false".into()));
        }
    }
    for (option, value) in options {
        let separator = if url.contains('?') { '&' } else { '?' };
        url += &format!("{separator}{option}={}", utf8_percent_encode(&value, ENCODED));
    }
    Ok(Some(url))
}

fn base(address: &str, listed: &[Listed], kind: &str, has_tls: bool) -> Result<String> {
    let scheme = if has_tls { "rediss" } else { "redis" };
    let socket = text("REDIS_SOCKET_TYPE");
    let is_unix = socket.map_or(address.starts_with('/'), |it| it.eq_ignore_ascii_case("unix"));
    let list: Vec<_> = listed.iter().map(|it| it.address).collect();
    // A URL of Tidegate's own, such as `redis+sentinel://`, says all by itself.
    let is_whole_url = address.split_once("://").is_some_and(|(scheme, _)| {
        kind == "single" || scheme.contains('+') && !scheme.contains(',')
    });
    Ok(match (kind, &list[..]) {
        _ if is_whole_url => match address.strip_prefix("redis") {
            Some(rest) if !rest.starts_with('s') => format!("{scheme}{rest}"),
            _ => address.into(),
        },
        ("single", _) if is_unix => {
            format!("{scheme}+unix://{}", utf8_percent_encode(address, ENCODED))
        }
        ("single", _) => format!("{scheme}://{address}"),
        ("cluster", nodes) => format!("{scheme}+cluster://{}", nodes.join(",")),
        ("sentinel", [primary, sentinels @ ..]) if !sentinels.is_empty() => {
            let primary = utf8_percent_encode(primary, ENCODED);
            format!("{scheme}+sentinel://{}/{primary}", sentinels.join(","))
        }
        ("sentinel", _) => {
            return Err("REDIS_URL must list the primary's name and then the sentinels".into());
        }
        _ => return Err(format!("REDIS_TYPE must be single, sentinel or cluster, not `{kind}`")),
    })
}

/// A login is `password` or `user:password`.
fn login(
    login: Option<String>,
    [user, password]: [&'static str; 2],
) -> Vec<(&'static str, String)> {
    let Some(login) = login else { return Vec::new() };
    match login.split_once(':') {
        Some((name, word)) => vec![(user, name.into()), (password, word.into())],
        None => vec![(password, login)],
    }
}
