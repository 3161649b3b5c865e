//! The tokens of a call to OpenAI or Anthropic: an estimate from its request, and the count in its
//! response.

use memchr::memmem;
use serde::Deserialize;
use serde_json::Value;

/// The rates that count tokens.
pub(super) const NAMES: [&str; 3] = ["tokens", "input_tokens", "output_tokens"];

const BYTES_PER_TOKEN: u64 = 4;

/// The estimate for an image or a file in base64, whose length says little.
const ATTACHMENT_TOKENS: u64 = 1600;

/// The estimate for an answer whose length the request does not limit.
const UNLIMITED_ANSWER_TOKENS: u64 = 256;

/// No `usage` object is longer.
const LONGEST_USAGE: usize = 8192;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Tokens {
    input: u64,
    output: u64,
}

impl Tokens {
    /// In the order of [`NAMES`].
    pub fn costs(self) -> [(&'static str, u64); 3] {
        let amounts = [self.input.saturating_add(self.output), self.input, self.output];
        std::array::from_fn(|index| (NAMES[index], amounts[index]))
    }
}

pub(super) fn estimate(path: &str, body: &[u8]) -> Option<Tokens> {
    let request: Value = serde_json::from_slice(body).ok()?;
    let has_prompt = ["messages", "input", "prompt"].iter().any(|it| request.get(it).is_some());
    let only_counts = path.ends_with("/count_tokens") || path.ends_with("/input_tokens");
    if !has_prompt || only_counts || !request.get("model")?.is_string() {
        return None;
    }
    let field = |name| request.get(name).and_then(Value::as_u64);
    let longest =
        ["max_tokens", "max_completion_tokens", "max_output_tokens"].into_iter().find_map(field);
    let unlimited = if path.ends_with("/embeddings") { 0 } else { UNLIMITED_ANSWER_TOKENS };
    let output = longest.unwrap_or(unlimited).saturating_mul(field("n").unwrap_or(1));
    let prompt = ["messages", "input", "prompt", "system", "instructions", "tools"];
    let bytes: u64 = prompt.iter().filter_map(|name| request.get(name)).map(length_of).sum();
    Some(Tokens { input: bytes.div_ceil(BYTES_PER_TOKEN), output })
}

/// The bytes of text that a part of a prompt stands for.
fn length_of(part: &Value) -> u64 {
    let is_encoded = |text: &str| {
        let is_base64 = |byte: u8| byte.is_ascii_alphanumeric() || b"+/=".contains(&byte);
        text.len() as u64 > 2 * ATTACHMENT_TOKENS * BYTES_PER_TOKEN
            && text.bytes().rev().take(1024).all(is_base64)
    };
    match part {
        Value::String(text) if is_encoded(text) => ATTACHMENT_TOKENS * BYTES_PER_TOKEN,
        Value::String(text) => text.len() as u64,
        Value::Array(items) => items.iter().map(length_of).sum(),
        Value::Object(fields) => {
            fields.iter().map(|(name, it)| name.len() as u64 + length_of(it)).sum()
        }
        // A number may be a token.
        _ => BYTES_PER_TOKEN,
    }
}

/// Anthropic counts tokens that it writes to its cache, and not those that it reads from there.
#[derive(Default, Deserialize)]
struct ReportedUsage {
    #[serde(alias = "prompt_tokens")]
    input_tokens: Option<u64>,
    cache_creation_input_tokens: Option<u64>,
    #[serde(alias = "completion_tokens")]
    output_tokens: Option<u64>,
}

/// Finds each `usage` in JSON or in a stream of events, and keeps only a few bytes between parts.
/// Inside a JSON string a quote is escaped, so a model's text cannot pass for these.
#[derive(Default)]
pub(super) struct UsageReader {
    unread: Vec<u8>,
    /// The body's first bytes.
    start: Vec<u8>,
    seen: usize,
    usage: ReportedUsage,
}

impl UsageReader {
    /// The call's tokens, if this part completes a count of them.
    pub fn read(&mut self, part: &[u8]) -> Option<Tokens> {
        const KEY: &[u8] = b"\"usage\"";
        self.start.extend(part.iter().take(64 - self.start.len()));
        self.unread.extend_from_slice(part);
        let seen_before = self.seen;
        let mut keep_from = self.unread.len().saturating_sub(KEY.len() - 1);
        for found in memmem::find_iter(&self.unread, KEY) {
            let rest = self.unread[found + KEY.len()..].trim_ascii_start();
            let Some(value) = rest.strip_prefix(b":").or(rest.is_empty().then_some(rest)) else {
                continue;
            };
            match ReportedUsage::deserialize(&mut serde_json::Deserializer::from_slice(value)) {
                Ok(new) if new.input_tokens.or(new.output_tokens).is_some() => {
                    let old = &self.usage;
                    self.usage = ReportedUsage {
                        input_tokens: new.input_tokens.or(old.input_tokens),
                        cache_creation_input_tokens: new
                            .cache_creation_input_tokens
                            .or(old.cache_creation_input_tokens),
                        output_tokens: new.output_tokens,
                    };
                    self.seen += 1;
                }
                Err(error) if error.is_eof() && value.len() < LONGEST_USAGE => {
                    keep_from = found;
                    break;
                }
                _ => {}
            }
        }
        self.unread.drain(..keep_from);
        // Anthropic's stream opens with a count of the input alone.
        let is_provisional =
            || self.seen == 1 && memmem::find(&self.start, b"message_start").is_some();
        if self.seen == seen_before || is_provisional() {
            return None;
        }
        let ReportedUsage { input_tokens, cache_creation_input_tokens: cached, output_tokens } =
            self.usage;
        Some(Tokens {
            input: input_tokens?.saturating_add(cached.unwrap_or(0)),
            output: output_tokens.unwrap_or(0),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn usage_is_found_wherever_the_body_is_cut() {
        let opening = "event: message_start\ndata: {\"message\":{\"usage\":{\"input_tokens\":10,\
                       \"cache_creation_input_tokens\":2,\"cache_read_input_tokens\":900,\"output_tokens\":1}}}\n\n";
        let anthropic = format!(
            "{opening}data: {{\"usage\":{{\"input_tokens\":null,\"output_tokens\":7}}}}\n\n"
        );
        let counted = Some(Tokens { input: 12, output: 7 });
        for (body, expected) in [
            (
                r#"{"usage" : {"prompt_tokens": 12, "details": {"a": 1}, "completion_tokens": 7}}"#,
                counted,
            ),
            (
                r#"data: {"usage":null} data: {"usage":{"input_tokens":12,"output_tokens":7}}"#,
                counted,
            ),
            (r#"{"text": "\"usage\": {\"input_tokens\": 1}", "kind": "usage"}"#, None),
            (r#"{"usage": {"input_tokens": -1}}"#, None),
            (&anthropic, counted),
            (opening, None),
        ] {
            for size in 1..=body.len() {
                let mut reader = UsageReader::default();
                let last = body.as_bytes().chunks(size).filter_map(|part| reader.read(part)).last();
                assert_eq!(last, expected, "{body} in parts of {size}");
            }
        }
    }

    #[test]
    fn an_estimate_has_the_prompt_and_the_longest_answer() {
        let of = |path, rest: &str| {
            let tokens = estimate(path, format!(r#"{{"model": "m", {rest}}}"#).as_bytes());
            tokens.map(|tokens| (tokens.input, tokens.output))
        };
        let (text, image) = ("word ".repeat(80), "QUJD".repeat(500_000));
        assert_eq!(of("/v1/responses", &format!(r#""input": "{text}""#)), Some((100, 256)));
        assert_eq!(of("/v1/embeddings", &format!(r#""input": ["{text}"]"#)), Some((100, 0)));
        let chat = format!(r#""messages": [{{"data": "{image}"}}], "max_tokens": 50, "n": 2"#);
        assert_eq!(of("/v1/messages", &chat), Some((1601, 100)));
        assert_eq!(of("/v1/messages/count_tokens", &chat), None);
        assert_eq!(of("/cars", r#""year": 1999"#), None);
    }
}
