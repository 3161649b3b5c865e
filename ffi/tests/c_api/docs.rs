//! Every C and C++ block of the manual is a whole program, and runs.

use std::fs;

use tidegate_testkit::Redis;

use crate::running::{command, run};
use crate::toolchain::{compile, scratch, source};

/// Each block's line number, language and code.
fn blocks(page: &str) -> Vec<(usize, &str, String)> {
    let lines: Vec<_> = page.lines().collect();
    let block = |(number, line): (usize, &&'_ str)| {
        let language = ["c", "cpp"].into_iter().find(|name| line.trim() == format!("```{name}"))?;
        let before = lines[..number].iter().map(|line| line.trim()).rfind(|line| !line.is_empty());
        let code = lines[number + 1..].iter().take_while(|line| line.trim() != "```");
        let code = code.flat_map(|line| [line, "\n"]).collect();
        (before != Some("<!-- not run -->")).then_some((number + 1, language, code))
    };
    lines.iter().enumerate().filter_map(block).collect()
}

#[test]
fn every_block_of_the_manual_runs() {
    let redis = Redis::start();
    let folders = ["..", "../docs"].map(|folder| fs::read_dir(source(folder)).unwrap());
    let pages = folders.into_iter().flatten().map(|entry| entry.unwrap().path());
    let mut languages = Vec::new();
    for page in pages.filter(|path| path.extension().is_some_and(|extension| extension == "md")) {
        for (line, language, code) in blocks(&fs::read_to_string(&page).unwrap()) {
            let file =
                scratch(&format!("{}-{line}.{language}", page.file_stem().unwrap().display()));
            let code = code.replace("redis://127.0.0.1:6379", "redis://127.0.0.1");
            fs::write(&file, code.replace("redis://127.0.0.1", &redis.url())).unwrap();
            run(&mut command(compile(&file)));
            redis.query::<()>(&["FLUSHALL"]);
            languages.push(language.to_owned());
        }
    }
    assert!(languages.contains(&"c".into()) && languages.contains(&"cpp".into()));
}
