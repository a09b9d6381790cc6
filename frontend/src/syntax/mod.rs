//! From text to a syntax tree. The parser recovers at the next statement or item, so one run finds many errors.

pub mod ast;
mod explain;
pub mod format;
mod token;

lalrpop_util::lalrpop_mod!(grammar, "/syntax/grammar.rs");

use crate::diagnostics::Problem;
use crate::limits;
use crate::source::{SourceId, SourceText, TextSpan};
use ast::{AstArena, AstItem, ExprRef, Expression, ExpressionKind, Name, ParsedText, PinExpr};
use explain::{SyntaxError, explain};
use lalrpop_util::ErrorRecovery;
use std::cell::Cell;
use std::rc::Rc;
use token::SourceToken;

type Recovery<'a> = ErrorRecovery<usize, SourceToken<'a>, &'static str>;

/// Recovery gives up after skipping this many tokens in a row, since each costs a search of the parser's stack.
const MAX_SKIPPED_TOKENS: usize = 2000;

/// What the actions of the grammar share.
pub struct AstBuilder<'a> {
    arena: &'a AstArena<'a>,
    source: &'a SourceText,
    file: SourceId,
    recovered: Vec<Recovery<'a>>,
    /// The tokens since the last one that became part of the tree, or ended a statement.
    skipped_tokens: Rc<Cell<usize>>,
}

impl<'a> AstBuilder<'a> {
    /// Every node of the tree gets a span, so this is where the parser is seen to make progress.
    fn span(&self, start: usize, end: usize) -> TextSpan {
        self.skipped_tokens.set(0);
        TextSpan::new(self.file, start, end)
    }

    fn word(&self, start: usize, end: usize) -> Name<'a> {
        Name { text: &self.source.text[start..end], span: self.span(start, end) }
    }

    fn node(&self, start: usize, kind: ExpressionKind<'a>, end: usize) -> ExprRef<'a> {
        self.arena.alloc(Expression { kind, span: self.span(start, end) })
    }

    /// Notes an error that the parser has got past, unless there are enough already.
    fn recover(&mut self, recovery: Recovery<'a>) -> Result<(), SyntaxError<'a>> {
        if self.recovered.len() + 1 >= limits::ERRORS {
            return Err(recovery.error);
        }
        self.recovered.push(recovery);
        Ok(())
    }
}

/// The tree, if it is whole enough to be checked further, and the syntax errors. A `marker` is a token that goes in
/// front, and chooses something other than a file to be parsed.
fn parse<'a>(
    arena: &'a AstArena<'a>,
    source: &'a SourceText,
    file: SourceId,
    marker: Option<&'static str>,
) -> (Option<ParsedText<'a>>, Vec<Problem>) {
    let tokens = token::tokens(&source.text);
    let skipped_tokens = Rc::new(Cell::new(0));
    let mut builder = AstBuilder { arena, source, file, recovered: Vec::new(), skipped_tokens: skipped_tokens.clone() };

    // The parser cannot be told to stop recovering, so its input ends instead. The builder resets the count.
    let offered = tokens.iter().take_while(|spanned| {
        let skipped = skipped_tokens.get();
        skipped_tokens.set(if spanned.token == SourceToken::Fixed(";") { 0 } else { skipped + 1 });
        skipped < MAX_SKIPPED_TOKENS
    });
    let offered = offered.map(|spanned| (spanned.start, spanned.token, spanned.end));
    let marker = marker.map(|marker| (0, SourceToken::Fixed(marker), 0));
    let parsed = grammar::StartParser::new().parse(&mut builder, marker.into_iter().chain(offered));

    let mut errors: Vec<&SyntaxError<'a>> = builder.recovered.iter().map(|recovery| &recovery.error).collect();
    errors.extend(parsed.as_ref().err());
    errors.dedup();
    let problems = errors.iter().map(|error| explain(error, &tokens, source, file)).collect();

    // If recovery dropped a brace, statements may have landed in the wrong block, and would give false errors.
    let mut dropped = builder.recovered.iter().flat_map(|recovery| &recovery.dropped_tokens);
    let has_lost_brace = dropped.any(|(_, token, _)| matches!(token, SourceToken::Fixed("{" | "}")));
    let tree = if has_lost_brace { None } else { parsed.ok() };
    (tree, problems)
}

/// Parses a file. It has items, even in spite of errors, unless a definition may have been lost.
pub fn items<'a>(
    arena: &'a AstArena<'a>,
    source: &'a SourceText,
    file: SourceId,
) -> (Option<Vec<AstItem<'a>>>, Vec<Problem>) {
    match parse(arena, source, file, None) {
        (Some(ParsedText::Items(items)), problems) if !items.iter().any(|item| matches!(item, AstItem::Broken)) => {
            (Some(items), problems)
        }
        (_, problems) => (None, problems),
    }
}

/// Parses the value of a `-D`. One that `is_text` needs no quotes.
pub fn value<'a>(
    arena: &'a AstArena<'a>,
    source: &'a SourceText,
    file: SourceId,
    is_text: bool,
) -> Result<ExprRef<'a>, Vec<Problem>> {
    if is_text && !source.text.starts_with('"') {
        let span = TextSpan::new(file, 0, source.text.len());
        return Ok(arena.alloc(Expression { kind: ExpressionKind::Text(&source.text), span }));
    }
    match parse(arena, source, file, Some("<value>")) {
        (Some(ParsedText::Value(value)), problems) if problems.is_empty() => Ok(value),
        (_, problems) => Err(problems),
    }
}

/// Parses a pin, such as `[_, model]`.
pub fn pin<'a>(arena: &'a AstArena<'a>, source: &'a SourceText) -> Result<PinExpr<'a>, Vec<Problem>> {
    match parse(arena, source, SourceId::Program, Some("<pin>")) {
        (Some(ParsedText::Pin(pin)), _) => Ok(pin),
        (_, problems) => Err(problems),
    }
}
