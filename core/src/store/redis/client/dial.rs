//! Opening a connection: connect, TLS, log in, and check that the server is what the URL says.

use std::collections::HashMap;
use std::io::{self, ErrorKind};
use std::time::Instant;

use redis::{ServerError, Value};

use super::address::{Address, Layout};
use super::connection::Connection;
use super::fault::{Fault, FaultKind, describe};
use super::login::Login;
use super::server::Server;
use super::socket::Socket;
use super::stream::{Stream, describe_io};

/// The scripts use `SET` with `GET`, which came with this version.
const OLDEST_VERSION: (u32, u32) = (6, 2);

/// What the server must turn out to be.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Role {
    Standalone,
    Sentinel,
    /// The server that a sentinel named.
    Primary,
    ClusterNode,
}

pub(super) struct Dialer {
    role: Role,
    login: Login,
    /// The primary's login. It is tried on a sentinel that demands one, if the URL gives none for
    /// sentinels.
    login_on_demand: Option<Login>,
    database: u32,
    #[cfg(feature = "tls")]
    tls: Option<super::tls::Connector>,
}

type DialError = (FaultKind, String);

impl Dialer {
    pub fn new(address: &Address, role: Role) -> Self {
        let (login, database) = match &address.layout {
            Layout::Sentinel { login, .. } if role == Role::Sentinel => (login, 0),
            _ => (&address.login, address.database),
        };
        #[cfg(feature = "tls")]
        let seeds = if let Layout::Cluster(seeds) = &address.layout { &seeds[..] } else { &[] };
        Self {
            role,
            login: login.clone(),
            login_on_demand: (login.is_empty() && !address.login.is_empty())
                .then(|| address.login.clone()),
            database,
            #[cfg(feature = "tls")]
            tls: address.tls.clone().map(|options| super::tls::Connector::new(options, seeds)),
        }
    }

    /// The name lookup can outlast `deadline`, so callers must not run this themselves.
    pub fn dial(&self, server: &Server, deadline: Instant) -> Result<Connection, Fault> {
        self.open(server, deadline).map_err(|(kind, cause)| Fault::new(kind, server, cause))
    }

    fn open(&self, server: &Server, deadline: Instant) -> Result<Connection, DialError> {
        let socket = Socket::connect(server, deadline)
            .map_err(|error| (FaultKind::NotApplied, format!("cannot connect: {error}")))?;
        let mut stream = Stream::new(socket);
        #[cfg(feature = "tls")]
        if let (Some(tls), Server::Tcp { host, .. }) = (&self.tls, server) {
            let mut session = tls.session(host).map_err(|cause| (FaultKind::Credentials, cause))?;
            session.handshake(&mut stream.socket).map_err(broken_handshake)?;
            stream.tls = Some(session);
        }
        self.handshake(&mut stream, &self.login)?;
        stream.socket.deadline = None;
        Ok(Connection::new(stream))
    }

    /// One round trip. HELLO tells the mode and the role, and unlike ROLE it needs no permission.
    fn handshake(&self, stream: &mut Stream, login: &Login) -> Result<(), DialError> {
        let (user, logs_in) = (&login.user, !login.is_empty());
        let password = login.password().map_err(|cause| (FaultKind::Credentials, cause))?;
        let mut commands = redis::pipe();
        if logs_in {
            commands.cmd("AUTH").arg((!user.is_empty()).then_some(user)).arg(password);
        }
        commands.cmd("HELLO").arg(2);
        if self.database != 0 {
            commands.cmd("SELECT").arg(self.database);
        }
        // If the server has hung up, its reason is still there to be read.
        let sent = stream.send(&commands.get_packed_pipeline());
        let mut receive = || stream.receive().map_err(broken_handshake);

        if logs_in && let Value::ServerError(error) = receive()? {
            return Err(connection_refusal(&error).unwrap_or_else(|| self.login_refused(&error)));
        }
        let version = match receive()? {
            Value::ServerError(error) if error.code() == "NOAUTH" => {
                return match &self.login_on_demand {
                    Some(login) if !logs_in => self.handshake(stream, login),
                    _ => Err(self.login_refused(&error)),
                };
            }
            // Some proxies have no HELLO, and nor has Redis 5.
            Value::ServerError(error) => connection_refusal(&error).map_or(Ok(None), Err)?,
            hello => {
                let fields = redis::from_redis_value(hello).unwrap_or_default();
                self.check_role(&fields)?;
                Some(String::from_utf8_lossy(text_of(&fields, "version")).into_owned())
            }
        };
        if self.database != 0
            && let Value::ServerError(error) = receive()?
        {
            let cause = format!("cannot select database {}: {}", self.database, describe(&error));
            return Err(connection_refusal(&error).unwrap_or((FaultKind::Credentials, cause)));
        }
        sent.map_err(broken_handshake)?;
        match version {
            _ if self.role == Role::Sentinel => Ok(()),
            Some(version) => check_version(&version),
            None => check_version(&version_from_info(stream).map_err(broken_handshake)?),
        }
    }

    /// The message is not the server's, which may quote the password.
    fn login_refused(&self, error: &ServerError) -> DialError {
        let (cause, code) = match error.code() {
            "NOAUTH" => ("authentication is required and the URL has no password", " (NOAUTH)"),
            "WRONGPASS" => ("authentication failed: wrong user or password", " (WRONGPASS)"),
            _ if describe(error).contains("without any password configured") => {
                ("authentication failed: the URL has a password and the server has none", "")
            }
            _ => ("authentication failed: the server refused the user or password", ""),
        };
        let hint =
            if self.role == Role::Sentinel { "; sentinels use `sentinel_password`" } else { "" };
        (FaultKind::Credentials, format!("{cause}{code}{hint}"))
    }

    fn check_role(&self, hello: &HashMap<String, Value>) -> Result<(), DialError> {
        let field = |name| text_of(hello, name);
        let mismatch = match (self.role, field("mode")) {
            (Role::Primary, _) if field("role") == b"replica" => {
                return Err((FaultKind::NotApplied, "it is a replica, not the primary".into()));
            }
            (Role::Standalone | Role::Sentinel, b"cluster") => {
                "it is a Cluster node; use redis+cluster://"
            }
            (Role::Standalone | Role::ClusterNode, b"sentinel") => {
                "it is a sentinel; use redis+sentinel://"
            }
            (Role::Sentinel, b"standalone") => {
                "it is not a sentinel; list the sentinels, or use redis://"
            }
            (Role::ClusterNode, b"standalone") => "it is not a Cluster node; use redis://",
            _ => return Ok(()),
        };
        Err((FaultKind::Credentials, mismatch.into()))
    }
}

fn text_of<'f>(fields: &'f HashMap<String, Value>, name: &str) -> &'f [u8] {
    match fields.get(name) {
        Some(Value::BulkString(text)) => text,
        _ => b"",
    }
}

/// One field of a reply to `INFO`.
pub(crate) fn info_field<'i>(info: &'i str, name: &str) -> Option<&'i str> {
    info.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(':'))
}

/// Empty if the server will not say.
fn version_from_info(stream: &mut Stream) -> io::Result<String> {
    stream.send(&redis::cmd("INFO").arg("server").get_packed_command())?;
    let info: String = redis::from_redis_value(stream.receive()?).unwrap_or_default();
    Ok(info_field(&info, "redis_version").unwrap_or_default().into())
}

/// A server that hides its version is accepted.
fn check_version(version: &str) -> Result<(), DialError> {
    let mut numbers = version.split('.').map(|number| number.parse::<u32>().ok());
    match numbers.next().flatten().zip(numbers.next().flatten()) {
        Some(found) if found < OLDEST_VERSION => {
            let (major, minor) = OLDEST_VERSION;
            let cause = format!(
                "version {version} is too old; Tidegate needs Redis {major}.{minor} or later"
            );
            Err((FaultKind::Credentials, cause))
        }
        _ => Ok(()),
    }
}

/// An error reply that is about the connection or the server, and not about the command.
fn connection_refusal(error: &ServerError) -> Option<DialError> {
    let text = describe(error);
    match error.code() {
        "DENIED" => Some((FaultKind::Credentials, "it is in protected mode (DENIED)".into())),
        "LOADING" | "BUSY" | "MASTERDOWN" | "TRYAGAIN" => Some((FaultKind::NotApplied, text)),
        _ if text.starts_with("ERR max number of clients") => Some((FaultKind::NotApplied, text)),
        _ => None,
    }
}

fn broken_handshake(error: io::Error) -> DialError {
    #[cfg(feature = "tls")]
    if let Some(cause) = super::tls::rejection(&error) {
        return (FaultKind::Credentials, cause);
    }
    let hint = match error.kind() {
        ErrorKind::TimedOut => "",
        _ => "; if this persists, check the port and whether it expects TLS (rediss://)",
    };
    (FaultKind::NotApplied, format!("no greeting: {}{hint}", describe_io(&error)))
}
