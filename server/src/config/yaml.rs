//! Reading YAML.

use serde_saphyr::UserMessageFormatter;

use super::block::{Block, Located, Place};
use crate::Result;

/// More than a file of the greatest size has, so it stops only anchors that multiply each other.
const MAX_EVENTS: usize = 8_000_000;

pub fn documents(path: &str, text: &str) -> Result<Vec<Located<Block>>> {
    let options = serde_saphyr::options! {
        with_snippet: false,
        legacy_octal_numbers: true,
        budget: serde_saphyr::budget! {
            // Any number of rules may share one anchored limit.
            enforce_alias_anchor_ratio: false,
            max_events: MAX_EVENTS,
            max_nodes: MAX_EVENTS,
            max_aliases: MAX_EVENTS,
            max_anchors: MAX_EVENTS,
            max_recorded_anchor_events: MAX_EVENTS,
            max_merge_keys: MAX_EVENTS,
            max_documents: MAX_EVENTS,
        },
        alias_limits: serde_saphyr::alias_limits! { max_total_replayed_events: MAX_EVENTS },
    };
    serde_saphyr::from_str_multiple_with_options(text, options).or_else(|error| {
        let problem = error.render_with_formatter(&UserMessageFormatter);
        let Some(location) = error.location() else {
            return Err(format!("{path}: {problem}"));
        };
        let ending = format!(" at line {}, column {}", location.line(), location.column());
        let line = text.lines().nth(location.line().saturating_sub(1) as usize).unwrap_or_default();
        Place(path, location.into()).error(match problem.trim_end_matches(&ending) {
            "invalid u32" => "expected digits with no quotes or commas, up to 4294967295".into(),
            problem if line.contains('\u{a0}') => {
                format!("{problem}; the line has a no-break space")
            }
            problem => problem.to_owned(),
        })
    })
}
