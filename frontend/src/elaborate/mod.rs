//! Runs a program at compile time, which leaves one graph for each entry.
//!
//! An error poisons what depends on it and nothing else, so that one run reports each independent mistake once.

mod assignment;
mod call;
mod config;
mod declaration;
mod entry;
mod expression;
mod gradient;
mod imports;
mod intrinsic;
pub mod library;
mod statement;

use crate::diagnostics::{Diagnostics, EvalError, EvalResult, PendingProblem, Problem, refuse, suggestion};
use crate::lower::EntryBuilder;
use crate::lower::value::ExprValue;
use crate::source::{SourceId, SourceMap, TextSpan};
use crate::syntax::ast::{AstArena, AstItem, ExprRef, FunctionDecl, Name};
use crate::{SourceOptions, limits, syntax};
use rustc_hash::{FxHashMap, FxHashSet};
use std::collections::BTreeMap;
use tg_ir::graph::Origin;
use tg_ir::ids::{FileId, ValueId};
use tg_ir::module::Module;

/// The innermost calls that an error lists. The outermost one is always listed too.
const MAX_SHOWN_CALLS: usize = 8;
/// A fault that is met again and again must not cost more time than the limit on steps allows.
const STEPS_PER_FAULT: u64 = 5000;

/// An item. It is evaluated when first needed, so the order of items does not matter.
struct Definition<'a> {
    item: &'a AstItem<'a>,
    name: Name<'a>,
    /// What `-D` puts in the place of a constant's value.
    replacement: Option<ExprRef<'a>>,
    state: DefinitionState,
    /// Where the leaves of a param or state start in the module's storage.
    first_leaf: usize,
}

enum DefinitionState {
    Waiting,
    Running,
    Done(ExprValue),
    Failed,
}

struct LocalVariable {
    /// `None` if it is poisoned.
    value: Option<ExprValue>,
    mutable: bool,
}

/// A function, and where it was called.
#[derive(Clone, Copy)]
struct CallSite<'a> {
    function: Name<'a>,
    span: TextSpan,
}

/// A call in progress, or the evaluation of an item.
#[derive(Default)]
struct CallFrame<'a> {
    call: Option<CallSite<'a>>,
    /// The variables of each name; the last one hides the others.
    variables: FxHashMap<&'a str, Vec<LocalVariable>>,
    /// The names in scope, in the order of their declaration.
    declared: Vec<&'a str>,
}

/// What the entry being elaborated has done so far.
#[derive(Default)]
struct EntryEffects<'a> {
    /// The value of each param and state that it has named, by definition.
    stored: BTreeMap<usize, ExprValue>,
    outputs: Vec<(String, ValueId)>,
    output_names: FxHashSet<&'a str>,
}

/// An interpreter of the syntax tree, in which an operation on tensors appends nodes to a graph.
struct Elaborator<'a> {
    sources: &'a SourceMap,
    /// An importer has none.
    options: Option<&'a SourceOptions>,
    /// By their numbers in the module.
    files: Vec<SourceId>,
    definitions: Vec<Definition<'a>>,
    /// The number of each of the library's definitions.
    builtins: FxHashMap<&'a str, usize>,
    /// The number of each of the program's definitions.
    globals: FxHashMap<&'a str, usize>,
    /// The number of the mesh's definition.
    mesh: Option<usize>,
    /// For each entry, whether it is to be compiled.
    selected: FxHashMap<&'a str, bool>,
    module: Module,
    /// The first stored tensor of each name.
    stored_names: FxHashMap<String, usize>,
    builder: EntryBuilder,
    effects: EntryEffects<'a>,
    frames: Vec<CallFrame<'a>>,
    problems: Vec<Problem>,
    /// The places that have an error, of which a loop or a second call would only report more.
    blamed: FxHashSet<TextSpan>,
    /// The work so far, which [`limits::STEPS`] bounds.
    steps: u64,
    /// The depth of recursion, which [`limits::EVALUATION_DEPTH`] bounds.
    depth: usize,
    /// Whether a limit has been passed, so that nothing more is evaluated.
    halted: bool,
}

/// Parses the standard library and the program, and elaborates the entries that `options` ask for.
pub fn program(sources: &SourceMap, options: &SourceOptions) -> Result<Module, Diagnostics> {
    let arena = AstArena::new();
    let mut items = Vec::new();
    let mut problems = Vec::new();
    for file in sources.library_files() {
        let (parsed, syntax_errors) = syntax::items(&arena, &sources[file], file);
        problems.extend(syntax_errors);
        items.extend(parsed.into_iter().flatten());
    }
    let Some(program) = imports::gather(&arena, sources, &mut problems) else { return Err(Diagnostics::new(problems)) };
    items.extend(program.items);

    let mut elaborator = Elaborator::new(sources, problems);
    elaborator.options = Some(options);
    elaborator.module.files = program.files.iter().map(|&file| sources[file].name.clone()).collect();
    elaborator.files = program.files;
    let entries = elaborator.register_items(&items);
    for entry in &entries {
        let name = entry.name.text;
        let is_selected = options.entries.is_empty() || options.entries.iter().any(|wanted| wanted == name);
        elaborator.selected.insert(name, is_selected);
    }
    for (number, (name, _)) in options.defines.iter().enumerate() {
        elaborator.apply_define(&arena, name, SourceId::Define(number as u32));
    }
    // The program's own items are checked even if no entry uses them, and so is all that is stored. An error is among the
    // problems by now.
    for number in 0..elaborator.definitions.len() {
        let definition = &elaborator.definitions[number];
        if definition.name.span.file == SourceId::Program || matches!(definition.item, AstItem::Stored(..)) {
            elaborator.definition_value(number).ok();
        }
    }
    for entry in elaborator.select_entries(entries, &options.entries) {
        elaborator.elaborate_entry(entry);
    }
    if elaborator.problems.is_empty() { Ok(elaborator.module) } else { Err(Diagnostics::new(elaborator.problems)) }
}

impl<'a> Elaborator<'a> {
    fn new(sources: &'a SourceMap, problems: Vec<Problem>) -> Self {
        Self {
            sources,
            options: None,
            files: vec![SourceId::Program],
            definitions: Vec::new(),
            builtins: FxHashMap::default(),
            globals: FxHashMap::default(),
            mesh: None,
            selected: FxHashMap::default(),
            module: Module { files: vec![sources[SourceId::Program].name.clone()], ..Module::default() },
            stored_names: FxHashMap::default(),
            builder: EntryBuilder::new(Origin { file: FileId(0), line: 1 }),
            effects: EntryEffects::default(),
            frames: Vec::new(),
            problems,
            blamed: FxHashSet::default(),
            steps: 0,
            depth: 0,
            halted: false,
        }
    }

    /// Enters every item under its name, and returns the entries, which have a namespace of their own.
    fn register_items(&mut self, items: &'a [AstItem<'a>]) -> Vec<&'a FunctionDecl<'a>> {
        let mut entries = Vec::new();
        let mut entry_names = FxHashMap::default();
        for item in items {
            let Some(name) = item.name() else { continue };
            let number = self.definitions.len();
            let first = *match item {
                AstItem::Mesh(..) => self.mesh.get_or_insert(number),
                AstItem::Entry(_) => entry_names.entry(name.text).or_insert(number),
                _ if name.span.in_library() => self.builtins.entry(name.text).or_insert(number),
                _ => self.globals.entry(name.text).or_insert(number),
            };
            if first != number {
                let help = format!("the first is at {}", self.sources.locate(self.definitions[first].name.span));
                self.report(name.span, EvalError::fault(format!("`{}` is defined twice", name.text), Some(help)));
                continue;
            }
            if let AstItem::Entry(entry) = item {
                entries.push(entry);
            }
            let state = DefinitionState::Waiting;
            self.definitions.push(Definition { item, name, replacement: None, state, first_leaf: 0 });
        }
        entries
    }

    /// Takes note of `-D name=VALUE`, whose value is the text `file`.
    fn apply_define(&mut self, arena: &'a AstArena<'a>, name: &str, file: SourceId) {
        let Some(&number) = self.globals.get(name) else { return self.report_unknown_define(name) };
        let definition = &mut self.definitions[number];
        let AstItem::Const(_, default) = definition.item else { return self.report_unknown_define(name) };
        match syntax::value(arena, &self.sources[file], file, default.is_text()) {
            Ok(value) => definition.replacement = Some(value),
            Err(problems) => {
                self.problems.extend(problems);
                definition.state = DefinitionState::Failed;
            }
        }
    }

    fn report_unknown_define(&mut self, name: &str) {
        let mut constants = Vec::new();
        for definition in &self.definitions {
            if matches!(definition.item, AstItem::Const(..)) && !definition.name.span.in_library() {
                constants.push(definition.name.text);
            }
        }
        let message = format!("-D {name}: {} has no constant `{name}`", self.module.files[0]);
        self.problems.push(Problem::unplaced(message, suggestion(name, constants)));
    }

    /// The entries to compile. Each of `wanted` must be among them.
    fn select_entries(
        &mut self,
        mut entries: Vec<&'a FunctionDecl<'a>>,
        wanted: &[String],
    ) -> Vec<&'a FunctionDecl<'a>> {
        let file = &self.module.files[0];
        let names: Vec<&str> = entries.iter().map(|entry| entry.name.text).collect();
        for name in wanted {
            if !names.contains(&name.as_str()) {
                let help = suggestion(name, names.iter().copied());
                self.problems.push(Problem::unplaced(format!("{file} has no entry `{name}`"), help));
            }
        }
        if entries.is_empty() && self.problems.is_empty() {
            let help = "add one, such as `entry main(x: f32[4]) { output y = x + 1; }`".to_string();
            self.problems.push(Problem::unplaced(format!("{file} has no entry"), Some(help)));
        }
        entries.retain(|entry| self.selected[entry.name.text]);
        entries
    }

    fn frame(&mut self) -> &mut CallFrame<'a> {
        self.frames.last_mut().expect("code runs in a frame")
    }

    /// Does `work` in a new frame, which sees none of the caller's variables.
    fn in_frame<T>(
        &mut self,
        call: Option<CallSite<'a>>,
        work: impl FnOnce(&mut Self) -> EvalResult<T>,
    ) -> EvalResult<T> {
        if self.frames.len() > limits::CALL_DEPTH {
            return Err(EvalError::limit("calls nest too deeply", limits::CALL_DEPTH));
        }
        self.frames.push(CallFrame { call, ..CallFrame::default() });
        let result = work(self);
        self.frames.pop();
        result
    }

    /// Does `work` as the code at `span`, which becomes the origin of its nodes and the place of its fault, if any.
    /// It costs one step.
    fn at<T>(&mut self, span: TextSpan, work: impl FnOnce(&mut Self) -> EvalResult<T>) -> EvalResult<T> {
        let outer_origin = self.builder.origin;
        self.builder.origin = self.origin(span);
        let result = if self.depth > limits::EVALUATION_DEPTH {
            Err(EvalError::limit("expressions nest too deeply", limits::EVALUATION_DEPTH))
        } else {
            self.spend(1).and_then(|()| self.deeper(work))
        };
        self.builder.origin = outer_origin;
        result.map_err(|error| self.report(span, error))
    }

    /// Counts one more level of recursion while `work` runs.
    fn deeper<T>(&mut self, work: impl FnOnce(&mut Self) -> T) -> T {
        self.depth += 1;
        let result = work(self);
        self.depth -= 1;
        result
    }

    /// The line of `span` if it is in the program or what that imports, and else the line that the program has got to.
    fn origin(&self, span: TextSpan) -> Origin {
        match self.files.iter().position(|&file| file == span.file) {
            Some(number) => Origin { file: FileId::new(number), line: self.sources[span.file].line(span.start) },
            None => self.builder.origin,
        }
    }

    /// Counts work against the limit on steps.
    fn spend(&mut self, steps: usize) -> EvalResult<()> {
        self.steps += steps as u64;
        if self.halted {
            Err(EvalError::Reported)
        } else if self.steps > limits::STEPS {
            Err(EvalError::limit("the unrolled program takes too many steps to compile", limits::STEPS))
        } else {
            Ok(())
        }
    }

    /// Records a fault. One inside the standard library is put at the program's call of it.
    fn report(&mut self, mut span: TextSpan, error: EvalError) -> EvalError {
        let EvalError::Fault(fault) = error else { return error };
        self.steps += STEPS_PER_FAULT;
        let PendingProblem { mut message, help, fatal } = *fault;

        // The calls that led here, innermost first. They end at the item or entry that is being evaluated, and
        // those that the library makes mean nothing to the user.
        let all_calls = self.frames.iter().rev().map_while(|frame| frame.call);
        let mut calls = all_calls.filter(|call| !call.span.in_library());
        if span.in_library()
            && let Some(builtin_call) = calls.next()
        {
            // The message of an `assert` is the user's own.
            if builtin_call.function.text != "assert" {
                message = format!("`{}`: {message}", builtin_call.function.text);
            }
            span = builtin_call.span;
        }
        if self.blamed.insert(span) {
            let calls: Vec<CallSite<'_>> = calls.collect();
            let notes = help.into_iter().chain(self.backtrace_notes(&calls));
            self.problems.push(Problem::new(message, notes, &self.sources[span.file], span));
        }
        self.halted |= fatal || self.problems.len() >= limits::ERRORS;
        EvalError::Reported
    }

    /// A note for each of the innermost `calls`, and one for the outermost.
    fn backtrace_notes(&self, calls: &[CallSite<'_>]) -> Vec<String> {
        let (shown, rest) = calls.split_at(calls.len().min(MAX_SHOWN_CALLS));
        let mut notes: Vec<String> = shown.iter().map(|call| self.call_note(call)).collect();
        match rest {
            [] => {}
            [outermost] => notes.push(self.call_note(outermost)),
            [skipped @ .., outermost] => notes.push(format!("({} more)\n{}", skipped.len(), self.call_note(outermost))),
        }
        notes
    }

    fn call_note(&self, call: &CallSite<'_>) -> String {
        format!("in `{}`, called at {}", call.function.text, self.sources.locate(call.span))
    }

    /// Refuses the second of two equal names.
    fn check_distinct(&mut self, names: impl IntoIterator<Item = Name<'a>>, what: &str) -> EvalResult<()> {
        let mut seen = FxHashSet::default();
        for name in names {
            if name.text != "_" && !seen.insert(name.text) {
                return self.at(name.span, |_| refuse!("the {what} `{}` appears twice", name.text));
            }
        }
        Ok(())
    }
}

/// Like `collect`, but goes on after an error, so that each of `results` reports its own.
fn collect_all<T>(results: impl IntoIterator<Item = EvalResult<T>>) -> EvalResult<Vec<T>> {
    let results: Vec<EvalResult<T>> = results.into_iter().collect();
    results.into_iter().collect()
}
