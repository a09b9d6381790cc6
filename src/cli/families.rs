//! `tg families`.

use super::CommandResult;
use super::output::print;
use clap::builder::PossibleValuesParser;
use tg_frontend::models;

pub fn names() -> PossibleValuesParser {
    PossibleValuesParser::new(models::all().map(|file| file.name))
}

pub fn run(name: Option<&str>) -> CommandResult {
    if let Some(file) = models::all().find(|file| Some(file.name) == name) {
        return print(file.text);
    }
    let mut list = String::new();
    for file in models::all() {
        // A file opens with a sentence that says what it is.
        let opening = file.text.lines().next().unwrap_or_default().trim_start_matches("// ");
        list += &format!("{:<13}{}\n", file.name, opening.split_inclusive(". ").next().unwrap_or_default().trim_end());
    }
    print(&list)
}
