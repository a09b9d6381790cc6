//! The commands in the `console` blocks of the docs print what the docs say. A line `...` stands for any lines. A block
//! whose first line is a comment with a file's name is saved under that name first.

use crate::harness::{file, shell};
use std::fs;

/// Whether `output` is `expected`, but for the lines that it leaves out.
fn matches(expected: &[&str], output: &[&str]) -> bool {
    match expected {
        [] => output.is_empty(),
        ["...", rest @ ..] => (0..=output.len()).any(|skipped| matches(rest, &output[skipped..])),
        [line, rest @ ..] => output.first() == Some(line) && matches(rest, &output[1..]),
    }
}

#[test]
fn the_docs_show_real_output() {
    let pages = fs::read_dir(file("docs")).unwrap().map(|entry| entry.unwrap().path()).chain([file("README.md")]);
    let mut commands = 0;
    for page in pages.filter(|page| page.extension().is_some_and(|extension| extension == "md")) {
        let (text, folder) = (fs::read_to_string(&page).unwrap(), tempfile::tempdir().unwrap());
        std::os::unix::fs::symlink(file("examples"), folder.path().join("examples")).unwrap();
        for block in text.split("```").skip(1).step_by(2).filter_map(|block| Some(block.split_once('\n')?.1)) {
            let name = block.lines().next().and_then(|line| line.strip_prefix("// ").or(line.strip_prefix("# ")));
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
