//! Finding the rule for a descriptor.

use envoy_types::pb::envoy::extensions::common::ratelimit::v3::rate_limit_descriptor::Entry;

/// A domain, or one configured descriptor.
pub struct Node {
    pub key: Box<str>,
    /// An empty one matches any.
    pub value: Box<str>,
    kind: Kind,
    /// Its number among the configuration's rules.
    pub rule: Option<usize>,
    /// Sorted by [`Node::rank`]. A map for each node would take several times the memory.
    pub children: Box<[Node]>,
}

/// In the order in which they are tried.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Kind {
    Exact,
    Wildcard,
    Any,
}

impl Node {
    pub fn new(key: &str, value: &str, rule: Option<usize>, mut children: Vec<Self>) -> Self {
        let kind = match value {
            "" => Kind::Any,
            _ if value.contains('*') => Kind::Wildcard,
            _ => Kind::Exact,
        };
        children.sort_by(|one, other| one.rank().cmp(&other.rank()));
        Self { key: key.into(), value: value.into(), kind, rule, children: children.into() }
    }

    /// A key's wildcards rank alike, so they stay in the order in which they were written.
    fn rank(&self) -> (&str, Kind, &str) {
        (&self.key, self.kind, if self.kind == Kind::Exact { &self.value } else { "" })
    }

    /// Each entry takes the most specific child, and there is no going back to try another.
    pub fn find(&self, entries: &[Entry]) -> Option<usize> {
        entries.iter().try_fold(self, Self::child)?.rule
    }

    fn child(&self, Entry { key, value }: &Entry) -> Option<&Self> {
        let exact = (key.as_str(), Kind::Exact, value.as_str());
        if let Ok(position) = self.children.binary_search_by(|child| child.rank().cmp(&exact)) {
            return Some(&self.children[position]);
        }
        let start = self.children.partition_point(|it| it.rank() < (key, Kind::Wildcard, ""));
        let mut others = self.children[start..].iter().take_while(|child| *child.key == **key);
        others.find(|child| child.kind == Kind::Any || matches(&child.value, value))
    }
}

/// Each `*` stands for any text, and the pattern has at least one. It takes linear time.
pub fn matches(pattern: &str, value: &str) -> bool {
    let mut parts = pattern.split('*');
    let (first, last) = (parts.next().unwrap_or(""), parts.next_back().unwrap_or(""));
    let middle = value.strip_prefix(first).and_then(|rest| rest.strip_suffix(last));
    middle.and_then(|it| parts.try_fold(it, |rest, part| Some(rest.split_once(part)?.1))).is_some()
}
