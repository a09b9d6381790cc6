//! The standard library without a program, for an importer that calls its functions one by one.

use super::Elaborator;
use super::call::EvaluatedArgument;
use crate::lower::EntryBuilder;
use crate::lower::value::ExprValue;
use crate::source::SourceMap;
use crate::syntax::{self, ast};

pub struct BuiltinLibrary<'a> {
    elaborator: Elaborator<'a>,
}

/// Does `work` with the standard library and the further `texts`, which see its private names.
pub fn with_library<T>(texts: &[&str], work: impl FnOnce(BuiltinLibrary<'_>) -> T) -> T {
    let sources = SourceMap::new("", "", &[]).with_library(texts);
    let arena = ast::AstArena::new();
    let mut items = Vec::new();
    for file in sources.library_files() {
        let (parsed, problems) = syntax::items(&arena, &sources[file], file);
        assert!(problems.is_empty(), "the library is well formed: {problems:?}");
        items.extend(parsed.into_iter().flatten());
    }
    let mut elaborator = Elaborator::new(&sources, Vec::new());
    elaborator.register_items(&items);
    assert!(elaborator.problems.is_empty(), "the library defines each name once: {:?}", elaborator.problems);
    work(BuiltinLibrary { elaborator })
}

impl<'a> BuiltinLibrary<'a> {
    pub fn builder(&mut self) -> &mut EntryBuilder {
        &mut self.elaborator.builder
    }

    pub fn names(&self) -> impl Iterator<Item = &'a str> {
        self.elaborator.builtins.keys().copied()
    }

    pub fn function(&self, name: &str) -> Option<&'a ast::FunctionDecl<'a>> {
        let item = self.elaborator.definitions[*self.elaborator.builtins.get(name)?].item;
        if let ast::AstItem::Function(function) = item { Some(function) } else { None }
    }

    /// Calls a function, with the whole limit on steps to itself. The error is the first that it met.
    pub fn call(
        &mut self,
        function: &'a ast::FunctionDecl<'a>,
        arguments: Vec<EvaluatedArgument<'a>>,
    ) -> Result<ExprValue, String> {
        let elaborator = &mut self.elaborator;
        let callee = ExprValue::Callable(elaborator.builtins[function.name.text]);
        // No source text makes this call, so the definition stands for its place.
        let span = function.name.span;
        elaborator.steps = 0;
        let result = elaborator.at(span, |this| this.call(&callee, arguments, span));
        result.map_err(|_| elaborator.problems.first().map(ToString::to_string).unwrap_or_default())
    }
}
