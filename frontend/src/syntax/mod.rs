//! From text to a syntax tree. The parser recovers at the next statement or item, so one run finds many errors.

pub mod ast;
pub mod format;
mod token;

lalrpop_util::lalrpop_mod!(grammar, "/syntax/grammar.rs");

use crate::diagnostics::Problem;
use crate::limits;
use crate::source::{File, Source, Span};
use ast::{Arena, Expr, Expression, Item, Kind, Name, Parsed, Pin};
use lalrpop_util::{ErrorRecovery, ParseError};
use std::cell::Cell;
use std::rc::Rc;
use token::{Flaw, Spanned, Token};

type Error<'a> = ParseError<usize, Token<'a>, &'static str>;
type Recovery<'a> = ErrorRecovery<usize, Token<'a>, &'static str>;

/// Recovery gives up after skipping this many tokens in a row, since each costs a search of the parser's stack.
const MOST_SKIPPED: usize = 2000;

/// What the actions of the grammar share.
pub struct Builder<'a> {
    arena: &'a Arena<'a>,
    source: &'a Source,
    file: File,
    recovered: Vec<Recovery<'a>>,
    /// The tokens since the last one that became part of the tree, or ended a statement.
    unused: Rc<Cell<usize>>,
}

impl<'a> Builder<'a> {
    fn span(&self, start: usize, end: usize) -> Span {
        self.unused.set(0);
        Span::new(self.file, start, end)
    }

    fn word(&self, start: usize, end: usize) -> Name<'a> {
        Name { text: &self.source.text[start..end], span: self.span(start, end) }
    }

    fn node(&self, start: usize, kind: Kind<'a>, end: usize) -> Expr<'a> {
        self.arena.alloc(Expression { kind, span: self.span(start, end) })
    }

    /// Notes an error that the parser has got past, unless there are enough already.
    fn recover(&mut self, recovery: Recovery<'a>) -> Result<(), Error<'a>> {
        if self.recovered.len() + 1 >= limits::ERRORS {
            return Err(recovery.error);
        }
        self.recovered.push(recovery);
        Ok(())
    }

    fn explain(&self, error: &Error<'a>, tokens: &[Spanned<'a>]) -> Problem {
        let (found, expected) = match error {
            ParseError::UnrecognizedToken { token, expected } => (Some(*token), expected.as_slice()),
            ParseError::ExtraToken { token } => (Some(*token), [].as_slice()),
            ParseError::UnrecognizedEof { expected, .. } => (None, expected.as_slice()),
            ParseError::InvalidToken { .. } | ParseError::User { .. } => (None, [].as_slice()),
        };
        let position = tokens.partition_point(|token| found.is_none_or(|found| token.0 < found.0));
        let previous = position.checked_sub(1).map(|at| tokens[at]);
        let place = |token: Option<Spanned<'_>>| token.map_or(self.span(0, 0), |token| self.span(token.0, token.2));
        let (mut span, before) = (place(found.or(previous)), place(previous));
        let text: String = self.source.text[span.start as usize..span.end as usize].chars().take(40).collect();
        let message = match found.map(|token| token.1) {
            Some(Token::Invalid(Flaw::Character)) => format!("`{}` has no meaning here", text.escape_debug()),
            Some(Token::Invalid(Flaw::Number)) => format!("the number {text} is too large"),
            Some(Token::Invalid(Flaw::OpenString)) => "this string does not end on its line".into(),
            Some(Token::Invalid(Flaw::OpenComment)) => "this comment never ends".into(),
            Some(Token::Invalid(Flaw::Length)) => {
                format!("the text has too many tokens: the limit is {}", limits::TOKENS)
            }
            Some(Token::Invalid(Flaw::Nesting)) => {
                format!("brackets nest too deeply: the limit is {}", limits::NESTING)
            }
            Some(_) if self.source.line(before.start) < self.source.line(span.start) && expects(expected, ";") => {
                span = before;
                format!("expected `;` after this, found `{text}`")
            }
            Some(_) => format!("expected {}, found `{text}`", summary(expected)),
            None => format!("expected {}, but the text ends", summary(expected)),
        };
        let help = match (previous.map(|token| token.1), found.map(|token| token.1)) {
            (_, Some(Token::Fixed("if"))) => Some("`if` is a statement, a block's result or a whole right-hand side"),
            (Some(Token::Fixed("*")), Some(Token::Fixed("*"))) => Some("a power is written `pow(x, y)`"),
            (Some(Token::Fixed("&" | "|")), Some(Token::Fixed("&" | "|"))) => Some("the operators are `&` and `|`"),
            (Some(Token::Name(_)), Some(Token::Fixed("{"))) => Some("there are no struct literals"),
            (Some(Token::Fixed("+" | "-" | "*" | "/")), Some(Token::Fixed("="))) => Some("write `x = x + y` in full"),
            _ if text == "#" => Some("a comment starts with `//`"),
            _ => None,
        };
        Problem::new(message, help.map(String::from), self.source, span)
    }
}

fn expects(expected: &[String], token: &str) -> bool {
    expected.iter().any(|quoted| quoted.trim_matches('"') == token)
}

/// Names the expected tokens, with those that start or continue an expression taken together.
fn summary(expected: &[String]) -> String {
    let groups = [
        ("entry", "an item such as `const`, `param`, `fn` or `entry`", "const struct param state mesh fn entry"),
        ("let", "a statement", "let output for if ; name integer float string true false ( [ - + !"),
        ("integer", "an expression", "if name integer float string true false ( [ - + !"),
        ("|", "an operator", "+ - * / % @ & | == != < <= > >= ( [ . on"),
        ("name", "a name", "name"),
    ];
    let mut rest: Vec<&str> = expected.iter().map(|quoted| quoted.trim_matches('"')).collect();
    rest.retain(|token| !["<value>", "<pin>"].contains(token));
    let mut names = Vec::new();
    for (sign, name, members) in groups {
        if rest.contains(&sign) {
            rest.retain(|token| !members.split(' ').any(|member| member == *token));
            names.push(name.to_string());
        }
    }
    names.splice(0..0, rest.iter().map(|token| format!("`{token}`")));
    match names.split_last() {
        None => "nothing more".into(),
        Some((last, [])) => last.clone(),
        Some((last, others)) => format!("{} or {last}", others.join(", ")),
    }
}

/// The tree, if it is whole enough to be checked further, and the syntax errors.
fn parse<'a>(
    arena: &'a Arena<'a>,
    source: &'a Source,
    file: File,
    marker: Option<&'static str>,
) -> (Option<Parsed<'a>>, Vec<Problem>) {
    let tokens = token::tokens(&source.text);
    let unused = Rc::new(Cell::new(0));
    let mut build = Builder { arena, source, file, recovered: Vec::new(), unused: unused.clone() };
    let marker = marker.map(|marker| (0, Token::Fixed(marker), 0));
    let offered = tokens.iter().copied().take_while(|token| {
        unused.replace(if token.1 == Token::Fixed(";") { 0 } else { unused.get() + 1 }) < MOST_SKIPPED
    });
    let parsed = grammar::StartParser::new().parse(&mut build, marker.into_iter().chain(offered));
    let mut errors: Vec<&Error<'a>> = build.recovered.iter().map(|recovery| &recovery.error).collect();
    errors.extend(parsed.as_ref().err());
    errors.dedup();
    let problems = errors.iter().map(|error| build.explain(error, &tokens)).collect();
    let mut skipped = build.recovered.iter().flat_map(|recovery| &recovery.dropped_tokens);
    let lost_brace = skipped.any(|token| matches!(token.1, Token::Fixed("{" | "}")));
    (parsed.ok().filter(|_| !lost_brace), problems)
}

/// Parses a file. It has items, even in spite of errors, unless a definition may have been lost.
pub fn items<'a>(arena: &'a Arena<'a>, source: &'a Source, file: File) -> (Option<Vec<Item<'a>>>, Vec<Problem>) {
    match parse(arena, source, file, None) {
        (Some(Parsed::Items(items)), problems) if !items.iter().any(|item| matches!(item, Item::Broken)) => {
            (Some(items), problems)
        }
        (_, problems) => (None, problems),
    }
}

/// Parses the value of a `-D`. One that `is_text` needs no quotes.
pub fn value<'a>(
    arena: &'a Arena<'a>,
    source: &'a Source,
    file: File,
    is_text: bool,
) -> Result<Expr<'a>, Vec<Problem>> {
    if is_text && !source.text.starts_with('"') {
        return Ok(
            arena.alloc(Expression { kind: Kind::Text(&source.text), span: Span::new(file, 0, source.text.len()) })
        );
    }
    match parse(arena, source, file, Some("<value>")) {
        (Some(Parsed::Value(value)), problems) if problems.is_empty() => Ok(value),
        (_, problems) => Err(problems),
    }
}

/// Parses a pin, such as `[_, model]`.
pub fn pin<'a>(arena: &'a Arena<'a>, source: &'a Source) -> Result<Pin<'a>, Vec<Problem>> {
    match parse(arena, source, File::Program, Some("<pin>")) {
        (Some(Parsed::Pin(pin)), _) => Ok(pin),
        (_, problems) => Err(problems),
    }
}
