//! The configuration, checked and ready to match descriptors. It touches no store.

mod block;
mod files;
mod limit;
mod resources;
pub mod tree;
mod yaml;

use std::fmt;
use std::sync::Arc;

use ahash::HashMap;
use envoy_types::pb::google::protobuf::Any;
use serde_json::{Map, Value};

use self::block::{Block, Located, Place, Position, flag, list, text};
pub use self::files::{Files, Version};
pub use self::limit::Limit;
use self::limit::OWN_KEYS;
pub use self::resources::RESOURCE_TYPE;
use self::tree::Node;
use crate::{Result, names};

/// The settings that bear on how files are read.
#[derive(Clone, Default)]
pub struct Loading {
    /// Goes before every limiter's name.
    pub prefix: String,
    pub merge_domains: bool,
    pub calendar_month: bool,
}

#[derive(Default)]
pub struct Config {
    pub domains: HashMap<String, Node>,
    pub rules: Vec<Rule>,
    pub warnings: Vec<String>,
}

/// A descriptor that has a `rate_limit`.
pub struct Rule {
    pub limiter_name: Arc<str>,
    /// `None` is `unlimited`.
    pub limit: Option<Arc<Limit>>,
    /// What `replaces` and a response call it. It may be empty.
    pub name: Box<str>,
    pub replaces: Box<[Box<str>]>,
    pub is_shadow: bool,
    pub is_quota: bool,
    pub metadata: Option<Box<Map<String, Value>>>,
    /// The positions of the entries whose values are counted apart.
    pub in_key: Box<[usize]>,
    /// The positions of the entries whose values the metrics show.
    pub in_metrics: Box<[usize]>,
}

impl Config {
    pub fn parse(files: Files, loading: &Loading) -> Result<Self> {
        let paths: Vec<_> =
            files.texts.iter().map(|(path, _)| path.display().to_string()).collect();
        let mut parser = Parser::new(loading);
        for path in &files.ignored {
            let warning = format!("{}: ignored, since it is not .yaml or .yml", path.display());
            parser.config.warnings.push(warning);
        }
        for (path, (_, text)) in paths.iter().zip(files.texts) {
            let documents = yaml::documents(path, &text)?;
            drop(text);
            if documents.is_empty() {
                return Err(format!("{path}: the file is empty; it needs a `domain`"));
            }
            documents.into_iter().try_for_each(|document| parser.domain(path, document))?;
        }
        Ok(parser.finish())
    }

    pub fn from_resources(resources: Vec<Any>, loading: &Loading) -> Result<Self> {
        let documents = resources.into_iter().map(|resource| resources::document(&resource));
        let (names, documents): (Vec<_>, Vec<_>) = documents.collect::<Result<_>>()?;
        let mut parser = Parser::new(loading);
        for (name, document) in names.iter().zip(documents) {
            parser.domain(name, document)?;
        }
        Ok(parser.finish())
    }
}

/// A line for each rule.
impl fmt::Display for Config {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.rules.iter().try_for_each(|rule| {
            let limit = rule.limit.as_deref().map_or("unlimited".into(), Limit::to_string);
            let shadow = if rule.is_shadow { " shadow_mode" } else { "" };
            let quota = if rule.is_quota { " quota_mode" } else { "" };
            writeln!(f, "{}  {limit}{shadow}{quota}", rule.limiter_name)
        })
    }
}

const DOMAIN_KEYS: &[&str] = &["domain", "descriptors", "name"];
const DESCRIPTOR_KEYS: &[&str] = &[
    "key",
    "value",
    "rate_limit",
    "descriptors",
    "shadow_mode",
    "quota_mode",
    "share_threshold",
    "detailed_metric",
    "value_to_metric",
    "metadata",
];
const LIMIT_KEYS: &[&str] = &["unit", "requests_per_unit", "unlimited", "name", "replaces"];

/// The descriptors of one parent so far.
#[derive(Default)]
struct Siblings<'s> {
    nodes: Vec<Node>,
    /// By [`composite`].
    places: HashMap<String, Place<'s>>,
}

struct Parser<'s> {
    loading: &'s Loading,
    config: Config,
    domains: HashMap<String, (Place<'s>, Siblings<'s>)>,
    limits: limit::Checked,
}

impl<'s> Parser<'s> {
    fn new(loading: &'s Loading) -> Self {
        let (config, domains, limits) = Default::default();
        Self { loading, config, domains, limits }
    }

    fn finish(mut self) -> Config {
        for (domain, (_, siblings)) in self.domains {
            self.config.domains.insert(domain, Node::new("", "", None, siblings.nodes));
        }
        self.config.rules.shrink_to_fit();
        self.config
    }

    fn domain(&mut self, source: &'s str, document: Located<Block>) -> Result {
        let (block, place) = (document.value, Place(source, document.position));
        let domain = text(&block.domain);
        if domain.is_empty() {
            return place.error("it needs a `domain`");
        }
        self.expect_only(&[DOMAIN_KEYS], &block, source, "at the top of a file")?;
        let place = place.of(&block.domain);
        let (first, mut siblings) = match self.domains.remove(domain) {
            None => (place, Siblings::default()),
            Some(merged) if self.loading.merge_domains => merged,
            Some((first, _)) => {
                return place.error(format!(
                    "the domain `{domain}` is already at {first}; MERGE_DOMAIN_CONFIG=true joins them"
                ));
            }
        };
        // Each is dropped as it is read, so that its memory serves the next rules.
        for descriptor in block.descriptors.into_iter().flat_map(|it| it.value) {
            self.descriptor(source, domain, &[], &descriptor, &mut siblings)?;
        }
        self.domains.insert(domain.into(), (first, siblings));
        Ok(())
    }

    fn descriptor(
        &mut self,
        source: &'s str,
        domain: &str,
        parents: &[&Block],
        descriptor: &Located<Block>,
        siblings: &mut Siblings<'s>,
    ) -> Result {
        let (block, place) = (&descriptor.value, Place(source, descriptor.position));
        let chain = [parents, &[block]].concat();
        let rule = self.own_level(domain, &chain, place, siblings).map_err(|problem| {
            // With no line to go by, the path says where it is.
            let is_in_file = place.1 != Position::NONE;
            if is_in_file { problem } else { format!("{problem} (in `{}`)", path(&chain)) }
        })?;
        let mut children = Siblings::default();
        for child in list(&block.descriptors) {
            self.descriptor(source, domain, &chain, child, &mut children)?;
        }
        siblings.nodes.push(Node::new(text(&block.key), text(&block.value), rule, children.nodes));
        Ok(())
    }

    /// Checks the last descriptor of `chain` apart from its children. Returns its rule's number.
    fn own_level(
        &mut self,
        domain: &str,
        chain: &[&Block],
        place: Place<'s>,
        siblings: &mut Siblings<'s>,
    ) -> Result<Option<usize>> {
        let block = chain[chain.len() - 1];
        if text(&block.key).is_empty() {
            return place.error("a descriptor needs a `key`");
        }
        self.expect_only(&[DESCRIPTOR_KEYS], block, place.0, "in a descriptor")?;
        if flag(&block.share_threshold) && !text(&block.value).contains('*') {
            let problem = "`share_threshold` needs a `value` with a wildcard";
            return place.of(&block.share_threshold).error(problem);
        }
        if let Some(first) = siblings.places.insert(composite(block), place) {
            let composite = composite(block);
            return place.error(format!("the descriptor `{composite}` is already at {first}"));
        }
        let Some(limit) = &block.rate_limit else { return Ok(None) };
        let rule = self.rule(domain, chain, &limit.value, place.of(&block.rate_limit))?;
        self.config.rules.push(rule);
        Ok(Some(self.config.rules.len() - 1))
    }

    /// `chain` ends in the descriptor that has this `rate_limit`.
    fn rule(
        &mut self,
        domain: &str,
        chain: &[&Block],
        block: &Block,
        place: Place,
    ) -> Result<Rule> {
        self.expect_only(&[LIMIT_KEYS, &OWN_KEYS], block, place.0, "in `rate_limit`")?;
        let limit = Limit::parse(block, place, self.loading.calendar_month, &mut self.limits)?;
        if limit.is_some() && block.rate.is_none() && block.requests_per_unit.is_none() {
            let warning = "with no `requests_per_unit`, this rule refuses everything";
            self.config.warnings.push(format!("{place}: {warning}"));
        }
        let (name, mut replaces) = (text(&block.name), Vec::new());
        for replaced in list(&block.replaces) {
            let place = Place(place.0, replaced.position);
            self.expect_only(&[&["name"]], &replaced.value, place.0, "in `replaces`")?;
            match text(&replaced.value.name) {
                "" => return place.error("an entry of `replaces` needs a `name`"),
                own if own == name => return place.error("a rule cannot replace itself"),
                other => replaces.push(other.into()),
            }
        }
        let descriptor = chain[chain.len() - 1];
        let varies = |it: &Block| match text(&it.value) {
            "" => true,
            value => value.contains('*') && !flag(&it.share_threshold),
        };
        let in_key: Box<[_]> = (0..chain.len()).filter(|at| varies(chain[*at])).collect();
        let is_shown =
            |at: &usize| flag(&descriptor.detailed_metric) || flag(&chain[*at].value_to_metric);
        Ok(Rule {
            limiter_name: names::of_rule(&self.loading.prefix, domain, &path(chain)).into(),
            limit,
            name: name.into(),
            replaces: replaces.into(),
            is_shadow: flag(&descriptor.shadow_mode),
            is_quota: flag(&descriptor.quota_mode),
            metadata: descriptor.metadata.as_ref().map(|it| it.value.clone().into()),
            in_metrics: in_key.iter().copied().filter(is_shown).collect(),
            in_key,
        })
    }

    /// A key that is out of place is only a warning if envoyproxy/ratelimit accepts it there.
    fn expect_only(&mut self, keys: &[&[&str]], block: &Block, source: &str, here: &str) -> Result {
        for (key, position) in block.keys() {
            let place = Place(source, position);
            match keys.iter().any(|keys| keys.contains(&key)) {
                true => {}
                false if OWN_KEYS.contains(&key) => {
                    return place.error(format!("`{key}` belongs in `rate_limit`, not {here}"));
                }
                false => {
                    self.config.warnings.push(format!("{place}: `{key}` has no effect {here}"))
                }
            }
        }
        Ok(())
    }
}

fn path(chain: &[&Block]) -> String {
    names::path(chain.iter().map(|it| (text(&it.key), text(&it.value))))
}

/// What envoyproxy/ratelimit tells siblings apart by.
fn composite(descriptor: &Block) -> String {
    match (text(&descriptor.key), text(&descriptor.value)) {
        (key, "") => key.into(),
        (key, value) => format!("{key}_{value}"),
    }
}
