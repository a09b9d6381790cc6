//! The commands in the `console` blocks of the docs print what the docs say. A line `...` stands for any lines. A block
//! whose first line is a comment with a file's name is saved under that name first.

use crate::harness::{file, shell};
use std::fs;
use std::path::PathBuf;
use tempfile::TempDir;

/// Whether `output` is `expected`, but for the lines that it leaves out.
fn matches(expected: &[&str], output: &[&str]) -> bool {
    match expected {
        [] => output.is_empty(),
        ["...", rest @ ..] => (0..=output.len()).any(|skipped| matches(rest, &output[skipped..])),
        [line, rest @ ..] => output.first() == Some(line) && matches(rest, &output[1..]),
    }
}

/// Each page with its text, and a folder of its own in which `examples` is the repository's.
fn pages() -> impl Iterator<Item = (PathBuf, String, TempDir)> {
    let all = fs::read_dir(file("docs")).unwrap().map(|entry| entry.unwrap().path()).chain([file("README.md")]);
    all.filter(|page| page.extension().is_some_and(|extension| extension == "md")).map(|page| {
        let (text, folder) = (fs::read_to_string(&page).unwrap(), TempDir::new().unwrap());
        std::os::unix::fs::symlink(file("examples"), folder.path().join("examples")).unwrap();
        (page, text, folder)
    })
}

/// The language and the text of each fenced block.
fn blocks(text: &str) -> impl Iterator<Item = (&str, &str)> {
    text.split("```").skip(1).step_by(2).filter_map(|block| block.split_once('\n'))
}

/// A command that needs the reader's own files or hardware is only parsed.
#[test]
fn programs_topologies_and_commands_are_right() {
    for (page, text, folder) in pages() {
        let succeeds = |line: &str| {
            let output = shell(folder.path(), line);
            assert!(output.status.success(), "{}: {line}\n{}", page.display(), String::from_utf8_lossy(&output.stdout));
        };
        for (language, block) in blocks(&text) {
            fs::write(folder.path().join("block"), block).unwrap();
            match language {
                "tg" => succeeds("tg check block"),
                "toml" => succeeds("tg topo show -t block"),
                "sh" => {
                    let lines =
                        block.lines().filter_map(|line| line.split(" #").next().filter(|line| line.starts_with("tg")));
                    let needs_nothing = |line: &str| line.starts_with("tg plan examples/") || line.contains("mlp.tg");
                    lines.for_each(|line| {
                        succeeds(&if needs_nothing(line) { line.into() } else { format!("{line} --help") })
                    });
                }
                _ => {}
            }
        }
    }
}

#[test]
fn the_docs_show_real_output() {
    let mut commands = 0;
    for (page, text, folder) in pages() {
        for (_, block) in blocks(&text) {
            let name = block.lines().next().and_then(|line| line.strip_prefix("// "));
            name.filter(|name| !name.contains(' ')).inspect(|name| fs::write(folder.path().join(name), block).unwrap());
        }
        let blocks = text.split("```console").skip(1).map(|rest| rest.split_once("```").unwrap().0);
        for session in blocks.flat_map(|block| block.split("\n$ ").skip(1)) {
            let session = session.replace("\\\n", "");
            let lines: Vec<&str> = session.trim_end().lines().collect();
            let output = String::from_utf8(shell(folder.path(), lines[0]).stdout).unwrap();
            let printed: Vec<&str> = output.lines().filter(|line| !line.starts_with("searching:")).collect();
            assert!(matches(&lines[1..], &printed), "{}: `{}` prints\n{output}", page.display(), lines[0]);
            commands += 1;
        }
    }
    assert!(commands >= 6);
}
