//! The core's modules are in layers, and neither they nor the Python binding's import each other in a
//! circle. These tests read the source.

use std::collections::BTreeSet;
use std::path::Path;

use proc_macro2::{Delimiter, Group, TokenStream, TokenTree};

/// Each may import only from those before it.
const LAYERS: [&str; 8] =
    ["base", "limit", "table", "local", "store", "api", "simulation", "models"];

/// A path from the crate's root.
type Module = Vec<String>;

/// Every path into the crate that code outside tests names, with the module that names it.
struct Imports<'s> {
    /// Gives the text of a file under `src`.
    source: &'s dyn Fn(&str) -> Option<String>,
    modules: BTreeSet<Module>,
    paths: BTreeSet<(Module, Module)>,
}

fn tokens_in(group: &Group) -> Vec<TokenTree> {
    group.stream().into_iter().collect()
}

fn is(token: &TokenTree, text: &str) -> bool {
    !matches!(token, TokenTree::Group(_)) && token.to_string() == text
}

fn is_test_only(attribute: &Group) -> bool {
    let text = attribute.stream().to_string().replace(' ', "");
    text == "cfg(test)" || text.starts_with("cfg(all(test,")
}

/// What follows the item, field or statement that these tokens start with.
fn after_item(tokens: &[TokenTree]) -> &[TokenTree] {
    let mut is_field = true;
    let end = tokens.iter().position(|token| {
        is_field &= !["fn", "impl", "struct", "enum", "type", "let"].iter().any(|it| is(token, it));
        let is_body = matches!(token, TokenTree::Group(it) if it.delimiter() == Delimiter::Brace);
        is_body || is(token, ";") || is_field && is(token, ",")
    });
    &tokens[end.map_or(tokens.len(), |end| end + 1)..]
}

fn joined(module: &[String], name: impl ToString) -> Module {
    [module, &[name.to_string()]].concat()
}

impl<'s> Imports<'s> {
    fn of(source: &'s dyn Fn(&str) -> Option<String>) -> Self {
        let mut imports = Self { source, modules: BTreeSet::new(), paths: BTreeSet::new() };
        imports.read_file(&[]);
        imports
    }

    fn read_file(&mut self, module: &[String]) {
        let stem = if module.is_empty() { "lib".into() } else { module.join("/") };
        let text = [".rs", "/mod.rs"].iter().find_map(|end| (self.source)(&format!("{stem}{end}")));
        let tokens: TokenStream = text.unwrap_or_else(|| panic!("no {stem}")).parse().unwrap();
        self.read(module, &tokens.into_iter().collect::<Vec<_>>());
    }

    fn read(&mut self, module: &[String], mut tokens: &[TokenTree]) {
        use TokenTree::{Group, Ident};
        loop {
            tokens = match tokens {
                [] => return,
                [hash, Group(attribute), rest @ ..] if is(hash, "#") && is_test_only(attribute) => {
                    after_item(rest)
                }
                [word, Group(scope), rest @ ..]
                    if is(word, "pub") && scope.delimiter() == Delimiter::Parenthesis =>
                {
                    rest
                }
                [word, Ident(name), body, rest @ ..] if is(word, "mod") => {
                    let child = joined(module, name);
                    match body {
                        Group(body) => self.read(&child, &tokens_in(body)),
                        _ => self.read_file(&child),
                    }
                    self.modules.insert(child);
                    rest
                }
                [Ident(_), a, b, ..] if is(a, ":") && is(b, ":") => {
                    self.read_path(module, module.to_vec(), tokens)
                }
                [Group(group), rest @ ..] => {
                    self.read(module, &tokens_in(group));
                    rest
                }
                [_, rest @ ..] => rest,
            }
        }
    }

    /// Follows a path or a tree of them from `path`, and returns the tokens after it. One that
    /// leads out of the crate is taken to stay in its module.
    fn read_path<'t>(
        &mut self,
        from: &[String],
        mut path: Module,
        tokens: &'t [TokenTree],
    ) -> &'t [TokenTree] {
        let rest = match tokens {
            [TokenTree::Group(branches), rest @ ..] => {
                for branch in
                    tokens_in(branches).split(|token| is(token, ",")).filter(|it| !it.is_empty())
                {
                    self.read_path(from, path.clone(), branch);
                }
                return rest;
            }
            [TokenTree::Ident(name), rest @ ..] => {
                match name.to_string().as_str() {
                    "crate" => path.clear(),
                    "super" => _ = path.pop(),
                    "self" => {}
                    name => path.push(name.into()),
                }
                match rest {
                    [a, b, rest @ ..] if is(a, ":") && is(b, ":") => {
                        return self.read_path(from, path, rest);
                    }
                    _ => rest,
                }
            }
            _ => tokens,
        };
        self.paths.insert((from.to_vec(), path));
        rest
    }

    fn layer_faults(&self) -> impl Iterator<Item = String> {
        // The root exports every layer's names, so it is above the API.
        let rank = |path: &Module| {
            let rank = LAYERS.iter().position(|layer| path.first().is_some_and(|it| it == layer));
            rank.map_or(2 * LAYERS.iter().position(|it| *it == "api").unwrap() + 1, |rank| 2 * rank)
        };
        let [table, local] = ["table", "local"].map(|layer| rank(&vec![layer.into()]));
        let strays = self.modules.iter().filter(move |it| it.len() == 1 && rank(it) % 2 == 1);
        let wrong = self.paths.iter().filter(move |(from, to)| {
            rank(to) > rank(from) || rank(to) == table && rank(from) > local
        });
        let wrong =
            wrong.map(|(from, to)| format!("{} imports {}", from.join("::"), to.join("::")));
        wrong.chain(strays.map(|module| format!("{} is in no layer", module[0])))
    }

    /// The imports among a module's children that are part of a circle. The module's own file
    /// counts as one of them, or a circle could hide behind a name that it exports.
    fn circles_in(&self, parent: &str) -> Vec<String> {
        let parent: Module = parent.split_terminator("::").map(String::from).collect();
        let member = |path: &Module| {
            let child = path.get(..=parent.len()).filter(|child| self.modules.contains(*child));
            path.starts_with(&parent).then(|| child.unwrap_or(&parent).join("::"))
        };
        let edges = self.paths.iter().filter_map(|(from, to)| Some((member(from)?, member(to)?)));
        let edges: BTreeSet<_> = edges.filter(|(from, to)| from != to).collect();
        let leads_back = |(start, next): &&(String, String)| {
            let mut reached = BTreeSet::from([next]);
            while let Some((_, to)) =
                edges.iter().find(|(from, to)| reached.contains(from) && !reached.contains(to))
            {
                reached.insert(to);
            }
            reached.contains(start)
        };
        edges
            .iter()
            .filter(leads_back)
            .map(|(from, to)| format!("circle: {from} imports {to}"))
            .collect()
    }

    fn faults(&self) -> Vec<String> {
        let parents = LAYERS.into_iter().chain(["store::redis"]);
        self.layer_faults().chain(parents.flat_map(|parent| self.circles_in(parent))).collect()
    }
}

fn core_file(name: &str) -> Option<String> {
    std::fs::read_to_string(Path::new(env!("CARGO_MANIFEST_DIR")).join("src").join(name)).ok()
}

/// The faults that the core would have with this line at the top of one file.
fn faults_with(file: &str, line: &str) -> Vec<String> {
    assert!(core_file(file).is_some(), "{file} has moved");
    let source = |name: &str| match name {
        "extra.rs" => Some(String::new()),
        _ if name == file => Some(format!("{line}\n{}", core_file(name)?)),
        _ => core_file(name),
    };
    Imports::of(&source).faults()
}

#[test]
fn the_core_is_in_layers_with_no_circle() {
    let imports = Imports::of(&core_file);
    assert!(imports.modules.len() > 50, "only {:?} were read", imports.modules);
    assert_eq!(imports.faults(), [""; 0]);
}

#[test]
fn the_python_binding_has_no_circle() {
    let circles_with = |line: &str| {
        let source = |name: &str| {
            let text = core_file(&format!("../../python/src/{name}"))?;
            Some(if name == "call.rs" { format!("{line}\n{text}") } else { text })
        };
        Imports::of(&source).circles_in("")
    };
    assert_eq!(circles_with(""), [""; 0]);
    assert!(circles_with("use crate::limiter;").contains(&"circle: call imports limiter".into()));
}

#[test]
fn each_kind_of_fault_is_found() {
    for (file, line, fault) in [
        ("base/error.rs", "use crate::limit::rate::Rate;", "base::error imports limit::rate::Rate"),
        ("limit/rate.rs", "use super::super::{base, local::*};", "limit::rate imports local"),
        ("local/mod.rs", "fn f() { g(crate::Limiter::new); }", "local imports Limiter::new"),
        ("api/mod.rs", "mod inner { use crate::table::map; }", "api::inner imports table::map"),
        ("store/mod.rs", "#[cfg(test)] use a::b; use crate::api;", "store imports api"),
        ("lib.rs", "mod extra;", "extra is in no layer"),
        ("table/slot.rs", "use super::insert;", "circle: table::slot imports table::insert"),
        (
            "store/redis/client/mod.rs",
            "use super::driver;",
            "circle: store::redis::client imports store::redis::driver",
        ),
    ] {
        let faults = faults_with(file, line);
        assert!(faults.iter().any(|found| found == fault), "{line} gives {faults:?}");
    }
}

#[test]
fn tests_comments_and_strings_are_exempt() {
    let lines = r#"
        #[cfg(test)] use crate::api::limiter;
        #[cfg(all(test, unix))] fn f<A, B>() { crate::api::f() }
        /// [`crate::api`]
        const TEXT: &str = "crate::api";
    "#;
    assert_eq!(faults_with("base/error.rs", lines), faults_with("base/error.rs", ""));
}
