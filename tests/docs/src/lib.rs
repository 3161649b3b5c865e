//! The code blocks of the README and the manual, for the tests that run them.

use std::fs;
use std::path::{Path, PathBuf};

/// A fenced block.
pub struct Example {
    /// The page, the language, and its number among those: `http-rust-2`.
    pub id: String,
    pub language: String,
    pub code: String,
}

pub fn checkout() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../..")
}

pub fn examples() -> Vec<Example> {
    let folders = ["docs", "docs/guides", "docs/reference", "docs/internals"];
    let entries = folders.into_iter().flat_map(|it| fs::read_dir(checkout().join(it)).unwrap());
    let manual = entries.map(|entry| entry.unwrap().path());
    let pages = manual.filter(|path| path.extension().is_some_and(|extension| extension == "md"));
    pages.chain([checkout().join("README.md")]).flat_map(|page| examples_of(&page)).collect()
}

fn examples_of(page: &Path) -> Vec<Example> {
    let name = page.file_stem().unwrap().to_string_lossy().to_lowercase();
    let text = fs::read_to_string(page).unwrap();
    let (mut lines, mut found) = (text.lines(), Vec::<Example>::new());
    while let Some(language) = lines.find_map(|line| line.trim().strip_prefix("```")) {
        let code = lines.by_ref().take_while(|line| line.trim() != "```");
        let code = code.flat_map(|line| [line, "\n"]).collect();
        let number = 1 + found.iter().filter(|earlier| earlier.language == language).count();
        let id = format!("{name}-{language}-{number}");
        found.push(Example { id, language: language.into(), code });
    }
    found
}

/// The code of one example, with each text in `stand_ins` replaced by the test's own.
#[track_caller]
pub fn example(id: &str, stand_ins: &[(&str, &str)]) -> String {
    let Some(Example { mut code, .. }) = examples().into_iter().find(|example| example.id == id)
    else {
        panic!("the docs have no example {id}");
    };
    let mut untouched = code.clone();
    for (theirs, ours) in stand_ins {
        assert!(code.contains(theirs), "{id} no longer says `{theirs}`");
        code = code.replace(theirs, ours);
        untouched = untouched.replace(theirs, "");
    }
    assert!(!untouched.contains("://"), "{id} names a store that is not the test's own");
    code
}
