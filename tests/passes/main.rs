//! Text tests of the passes. Each `.tgir` or `.tg` file in a folder here is one test, of one behaviour:
//!
//! ```text
//! // Two transposes that cancel leave nothing.
//! // run: opt --passes simplify
//! // check-not: transpose
//! ...the input...
//!
//! // expected:
//! // ...the output...
//! ```
//!
//! | Line | Meaning |
//! | --- | --- |
//! | `// run: COMMAND FLAGS` | Runs `tg COMMAND FILE FLAGS` in the file's folder |
//! | `// only: TEXT` | Keeps only the lines of the output that contain the text of some such line |
//! | `// check: TEXT` | The output contains the text, after that of the previous `check` |
//! | `// check-not: TEXT` | The output does not contain it |
//!
//! `TG_BLESS=1` rewrites the expected output. It leaves the checks alone, so they keep a test to its point.

use libtest_mimic::{Arguments, Failed, Trial};
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};

const EXPECTED: &str = "// expected:\n";
/// What `tg` prints after this is the module that a listing follows from, which is the test's own input.
const END_OF_LISTING: &str = "\n// The listing above";

fn directives<'a>(input: &'a str, name: &str) -> Vec<&'a str> {
    let prefix = format!("// {name}: ");
    input.lines().filter_map(|line| line.strip_prefix(&prefix)).collect()
}

fn output_of(path: &Path, input: &str) -> Result<String, Failed> {
    let [run] = directives(input, "run")[..] else { return Err("a test has one `// run:` line".into()) };
    let mut words = run.split_whitespace();
    let mut command = Command::new(env!("CARGO_BIN_EXE_tg"));
    command.current_dir(path.parent().unwrap()).args(words.next()).arg(path.file_name().unwrap()).args(words);
    let output = command.output()?;
    if !output.status.success() {
        return Err(String::from_utf8_lossy(&output.stderr).into());
    }
    let text = String::from_utf8(output.stdout)?;
    let only = directives(input, "only");
    let lines = text.split(END_OF_LISTING).next().unwrap().trim_end().lines();
    let kept = lines.filter(|line| only.is_empty() || only.iter().any(|text| line.contains(text)));
    Ok(kept.map(|line| format!("{line}\n")).collect())
}

fn apply_checks(input: &str, output: &str) -> Result<(), Failed> {
    let wanted = directives(input, "check");
    let forbidden = directives(input, "check-not");
    if wanted.is_empty() && forbidden.is_empty() {
        return Err("a test needs a `// check:` or `// check-not:` line that says what it is about".into());
    }
    let mut rest = output;
    for text in wanted {
        rest = rest.split_once(text).ok_or_else(|| format!("{text:?} is missing or out of order in\n{output}"))?.1;
    }
    match forbidden.into_iter().find(|text| output.contains(text)) {
        Some(text) => Err(format!("{text:?} is in\n{output}").into()),
        None => Ok(()),
    }
}

fn check(path: &Path) -> Result<(), Failed> {
    let file = std::fs::read_to_string(path)?;
    let (input, expected) = file.split_once(EXPECTED).unwrap_or((&file, ""));
    let output = output_of(path, input)?;
    apply_checks(input, &output)?;
    let commented: String = output.lines().map(|line| format!("{}\n", format!("// {line}").trim_end())).collect();
    if commented == expected {
        Ok(())
    } else if std::env::var_os("TG_BLESS").is_some() {
        Ok(std::fs::write(path, format!("{}\n\n{EXPECTED}{commented}", input.trim_end()))?)
    } else {
        Err(format!("expected\n{expected}but got\n{commented}TG_BLESS=1 accepts this").into())
    }
}

fn children(folder: &Path) -> Vec<PathBuf> {
    let mut paths: Vec<PathBuf> = std::fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()).collect();
    paths.sort();
    paths
}

fn main() -> ExitCode {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/passes");
    let mut trials = Vec::new();
    for folder in children(&root).into_iter().filter(|path| path.is_dir()) {
        for path in children(&folder) {
            if path.extension().is_some_and(|extension| extension == "tgir" || extension == "tg") {
                let name = path.strip_prefix(&root).unwrap().with_extension("").display().to_string();
                trials.push(Trial::test(name, move || check(&path)));
            }
        }
    }
    assert!(!trials.is_empty(), "there are no tests in {root:?}");
    libtest_mimic::run(&Arguments::from_args(), trials).exit_code()
}
