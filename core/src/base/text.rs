//! Users' text: as it comes in, and as it is shown.

/// Strips what settings from files come with: white space, a byte order mark, and the quotes that
/// `docker --env-file` leaves on.
pub(crate) fn trim(text: &str) -> &str {
    let text = text.trim_start_matches('\u{feff}').trim();
    let within = |quote| {
        text.strip_prefix(quote)?.strip_suffix(quote).filter(|inner| !inner.contains(quote))
    };
    within('"').or_else(|| within('\'')).map_or(text, str::trim)
}

/// A user's text in backticks, escaped and shortened to fit one line of a message.
pub(crate) fn quoted(text: &str) -> String {
    const SHOWN: usize = 60;
    let mut shown = String::from("`");
    for character in text.chars().take(SHOWN) {
        match character {
            '"' | '\'' | '\\' => shown.push(character),
            _ => shown.extend(character.escape_debug()),
        }
    }
    shown + if text.chars().nth(SHOWN).is_some() { "…`" } else { "`" }
}
