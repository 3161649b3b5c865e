//! Commands and script calls, as bytes on the wire.

use std::sync::Arc;

/// A Lua script and its SHA-1.
struct Code {
    source: String,
    digest: String,
}

#[derive(Clone)]
pub(crate) struct Script {
    code: Arc<Code>,
    waits_for_migration: bool,
    is_atomic: bool,
}

impl Script {
    pub fn new(source: String) -> Self {
        let digest = sha1_smol::Sha1::from(&source).digest().to_string();
        Self {
            code: Arc::new(Code { source, digest }),
            waits_for_migration: true,
            is_atomic: false,
        }
    }

    /// For a script that undoes its writes before it fails.
    pub fn atomic(self) -> Self {
        Self { is_atomic: true, ..self }
    }

    /// For a caller that retries by itself, and has other slots' calls queued behind this one.
    pub fn failing_fast(self) -> Self {
        Self { waits_for_migration: false, ..self }
    }
}

/// Arguments, already encoded, in one buffer.
#[derive(Clone, Default)]
pub(crate) struct Args {
    encoded: Vec<u8>,
    count: usize,
}

impl Args {
    pub fn bytes(&mut self, bytes: &[u8]) -> &mut Self {
        if self.count == 0 {
            // One allocation then holds a typical call.
            self.encoded.reserve(256);
        }
        write_bulk(&mut self.encoded, bytes);
        self.count += 1;
        self
    }

    /// Makes room for about this many more bytes.
    pub fn reserve(&mut self, bytes: usize) {
        self.encoded.reserve(bytes);
    }

    pub fn int(&mut self, number: i64) -> &mut Self {
        self.bytes(itoa::Buffer::new().format(number).as_bytes())
    }

    /// The number of arguments.
    pub fn len(&self) -> usize {
        self.count
    }
}

/// A command or a script call, encoded.
#[derive(Clone)]
pub(crate) struct Request {
    /// A whole command, or what follows a script's digest.
    encoded: Vec<u8>,
    /// The script, and the number of its keys and arguments.
    script: Option<(Script, usize)>,
    /// Whether it is a blocking read, which also delays every later reply on the connection.
    pub(super) blocks: bool,
    /// Whether to send `ASKING` first, for a slot that the server is importing.
    pub(super) asking: bool,
    /// Whether to send the script's source, because the server did not know its digest.
    pub(super) with_source: bool,
}

impl Request {
    pub fn command(command: &redis::Cmd) -> Self {
        let is = |argument: redis::Arg<&[u8]>, word: &[u8]| match argument {
            redis::Arg::Simple(text) => text.eq_ignore_ascii_case(word),
            _ => false,
        };
        let mut words = command.args_iter();
        let blocks = words.next().is_some_and(|name| is(name, b"XREAD"))
            && words.any(|word| is(word, b"BLOCK"));
        let encoded = command.get_packed_command();
        Self { encoded, script: None, blocks, asking: false, with_source: false }
    }

    pub fn script(script: &Script, keys: &Args, args: &Args) -> Self {
        let mut encoded = Vec::with_capacity(16 + keys.encoded.len() + args.encoded.len());
        write_bulk(&mut encoded, itoa::Buffer::new().format(keys.len()).as_bytes());
        encoded.extend_from_slice(&keys.encoded);
        encoded.extend_from_slice(&args.encoded);
        let script = Some((script.clone(), keys.len() + args.len()));
        Self { encoded, script, blocks: false, asking: false, with_source: false }
    }

    /// Whether an error reply can follow some of its writes.
    pub(super) fn may_half_apply(&self) -> bool {
        self.script.as_ref().is_some_and(|(script, _)| !script.is_atomic)
    }

    pub(super) fn waits_for_migration(&self) -> bool {
        self.script.as_ref().is_none_or(|(script, _)| script.waits_for_migration)
    }

    pub(super) fn encode(&self, out: &mut Vec<u8>) {
        if self.asking {
            out.extend_from_slice(b"*1\r\n$6\r\nASKING\r\n");
        }
        if let Some((script, arguments)) = &self.script {
            let Code { source, digest } = &*script.code;
            let (verb, body) =
                if self.with_source { ("EVAL", source) } else { ("EVALSHA", digest) };
            write_header(out, b'*', 3 + arguments);
            write_bulk(out, verb.as_bytes());
            write_bulk(out, body.as_bytes());
        }
        out.extend_from_slice(&self.encoded);
    }
}

fn write_header(out: &mut Vec<u8>, marker: u8, length: usize) {
    out.push(marker);
    out.extend_from_slice(itoa::Buffer::new().format(length).as_bytes());
    out.extend_from_slice(b"\r\n");
}

fn write_bulk(out: &mut Vec<u8>, bytes: &[u8]) {
    write_header(out, b'$', bytes.len());
    out.extend_from_slice(bytes);
    out.extend_from_slice(b"\r\n");
}
