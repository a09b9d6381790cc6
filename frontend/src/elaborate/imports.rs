//! Gathers the items of a program and of the built-in files that it imports.
//!
//! All share one namespace. A file's own items replace those of the same name in what it imports, for every file that uses
//! the name. That is how one family is another with changes.

use crate::diagnostics::{Problem, suggestion};
use crate::models;
use crate::source::{SourceId, SourceMap};
use crate::syntax;
use crate::syntax::ast::{AstArena, AstItem, Name};
use rustc_hash::FxHashSet;

pub struct ProgramItems<'a> {
    pub items: Vec<AstItem<'a>>,
    /// The program, and then the files that it imports.
    pub files: Vec<SourceId>,
}

/// There is none after a syntax error or a wrong import, which is then among the `problems`.
pub fn gather<'a>(
    arena: &'a AstArena<'a>,
    sources: &'a SourceMap,
    problems: &mut Vec<Problem>,
) -> Option<ProgramItems<'a>> {
    let mut gathered = ProgramItems { items: Vec::new(), files: Vec::new() };
    gathered.add(arena, sources, SourceId::Program, problems)?;
    Some(gathered)
}

/// Entries have a namespace of their own.
fn key<'a>(item: &AstItem<'a>) -> Option<(bool, &'a str)> {
    Some((matches!(item, AstItem::Entry(_)), item.name()?.text))
}

impl<'a> ProgramItems<'a> {
    /// Adds what a file imports, and then its own items in the place of any of the same names.
    fn add(
        &mut self,
        arena: &'a AstArena<'a>,
        sources: &'a SourceMap,
        file: SourceId,
        problems: &mut Vec<Problem>,
    ) -> Option<()> {
        self.files.push(file);
        let (items, syntax_errors) = syntax::items(arena, &sources[file], file);
        problems.extend(syntax_errors);
        let items = items?;
        for item in &items {
            let AstItem::Import(name) = item else { continue };
            let imported = resolve(*name, sources).map_err(|problem| problems.push(*problem)).ok()?;
            if !self.files.contains(&imported) {
                self.add(arena, sources, imported, problems)?;
            }
        }
        let own: FxHashSet<_> = items.iter().filter_map(key).collect();
        self.items.retain(|item| key(item).is_none_or(|key| !own.contains(&key)));
        self.items.extend(items);
        Some(())
    }
}

fn resolve(name: Name<'_>, sources: &SourceMap) -> Result<SourceId, Box<Problem>> {
    let Some(number) = models::all().position(|file| file.name == name.text) else {
        let message = format!("there is no built-in file {:?}", name.text);
        let nearest = suggestion(name.text, models::all().map(|file| file.name));
        let help = nearest.unwrap_or_else(|| "`tg families` lists those that can be imported".into());
        return Err(Box::new(Problem::new(message, [help], &sources[name.span.file], name.span)));
    };
    Ok(SourceId::BuiltIn(number as u32))
}
