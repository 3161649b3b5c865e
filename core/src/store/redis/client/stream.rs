//! Bytes out and replies in, over a socket and perhaps TLS.

use std::io::{self, ErrorKind, Read, Write};

use redis::Value;

use super::socket::Socket;

/// A read or a write can be retried after `WouldBlock` or a timeout, and after no other error.
pub(super) struct Stream {
    pub socket: Socket,
    #[cfg(feature = "tls")]
    pub tls: Option<super::tls::TlsSession>,
    parser: redis::Parser,
}

impl Stream {
    pub fn new(socket: Socket) -> Self {
        Self {
            socket,
            #[cfg(feature = "tls")]
            tls: None,
            parser: redis::Parser::new(),
        }
    }

    /// An error reply is a value.
    pub fn receive(&mut self) -> io::Result<Value> {
        let mut reader = Reader {
            error: None,
            read: |buffer: &mut [u8]| {
                #[cfg(feature = "tls")]
                if let Some(tls) = &mut self.tls {
                    return tls.read(&mut self.socket, buffer);
                }
                self.socket.read(buffer)
            },
        };
        self.parser.parse_value(&mut reader).map_err(|_| {
            let garbled =
                || io::Error::new(ErrorKind::InvalidData, "the reply is not in the Redis protocol");
            reader.error.unwrap_or_else(garbled)
        })
    }

    pub fn send(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.write_all(bytes)?;
        self.flush()
    }
}

impl Write for Stream {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        #[cfg(feature = "tls")]
        if let Some(tls) = &mut self.tls {
            return tls.write(&mut self.socket, bytes);
        }
        self.socket.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        #[cfg(feature = "tls")]
        if let Some(tls) = &mut self.tls {
            return tls.flush(&mut self.socket);
        }
        Ok(())
    }
}

/// Keeps the stream's own error, which the parser would wrap.
struct Reader<F> {
    read: F,
    error: Option<io::Error>,
}

impl<F: FnMut(&mut [u8]) -> io::Result<usize>> Read for Reader<F> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.error = Some(match (self.read)(buffer) {
            Ok(0) => ErrorKind::UnexpectedEof.into(),
            Ok(length) => return Ok(length),
            Err(error) => error,
        });
        Err(ErrorKind::Other.into())
    }
}

pub(super) fn describe_io(error: &io::Error) -> String {
    match error.kind() {
        ErrorKind::UnexpectedEof => "the connection was closed".into(),
        _ => error.to_string(),
    }
}
