//! Splits text into tokens, and decides which words are keywords where they stand.

use crate::limits;
use logos::Logos;
use std::ops::Range;

#[derive(Clone, Copy, Debug, PartialEq, Logos)]
// Pasted and concatenated text has no-break spaces, of normal width and of none.
#[logos(skip r"[ \t\n\x0c\u{a0}\u{feff}]+")]
#[logos(skip(r"//[^\n]*", allow_greedy = true))]
pub enum SourceToken<'a> {
    #[regex("[A-Za-z_][A-Za-z0-9_]*")]
    Name(&'a str),
    #[regex("[0-9][0-9_]*", |lexer| lexer.slice().replace('_', "").parse().ok())]
    #[regex("0x[0-9a-fA-F_]+", |lexer| i64::from_str_radix(&lexer.slice()[2..].replace('_', ""), 16).ok())]
    Int(i64),
    #[regex(r"[0-9][0-9_]*(\.[0-9][0-9_]*([eE][+-]?[0-9]+)?|[eE][+-]?[0-9]+)", float)]
    #[regex(r"\.[0-9]+([eE][+-]?[0-9]+)?", float)]
    Float(f64),
    /// What stands between the quotes.
    #[regex(r#""[^"\n]*""#, |lexer| lexer.slice().trim_matches('"'))]
    Text(&'a str),
    /// A symbol or a keyword.
    #[regex(r"[-+*/%@&|!<>=(){}\[\],;:.?]|[=!<>]=|->|\.\.\.?")]
    Fixed(&'a str),
    /// Something that no rule of the grammar takes.
    #[token("/*", comment)]
    Invalid(LexError),
}

/// Why a stretch of text is no token.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum LexError {
    Character,
    Number,
    OpenString,
    OpenComment,
    Nesting,
    Length,
}

/// A token with the range of its bytes.
#[derive(Clone, Copy)]
pub struct SpannedToken<'a> {
    pub start: usize,
    pub token: SourceToken<'a>,
    pub end: usize,
}

const KEYWORDS: [&str; 14] =
    ["const", "else", "false", "fn", "for", "from", "if", "in", "let", "mesh", "mut", "on", "struct", "true"];
/// These are keywords only in front of the name that they declare, since they make natural names of variables.
const CONTEXTUAL_KEYWORDS: [&str; 4] = ["entry", "output", "param", "state"];

fn float<'a>(lexer: &mut logos::Lexer<'a, SourceToken<'a>>) -> Option<f64> {
    lexer.slice().replace('_', "").parse().ok().filter(|number: &f64| number.is_finite())
}

/// Skips a `/* */` comment, whose opening has been read.
fn comment<'a>(lexer: &mut logos::Lexer<'a, SourceToken<'a>>) -> logos::Filter<LexError> {
    match lexer.remainder().find("*/") {
        Some(end) => {
            lexer.bump(end + "*/".len());
            logos::Filter::Skip
        }
        None => {
            lexer.bump(lexer.remainder().len());
            logos::Filter::Emit(LexError::OpenComment)
        }
    }
}

/// The tokens of `text`. They end early where a limit is passed.
pub fn tokens(text: &str) -> Vec<SpannedToken<'_>> {
    let mut tokens: Vec<SpannedToken<'_>> = Vec::new();
    let mut depth = 0usize;
    for (lexed, Range { start, end }) in SourceToken::lexer(text).spanned() {
        // The lexer does not say why it failed, but the first byte does.
        let token = lexed.unwrap_or(SourceToken::Invalid(match text.as_bytes()[start] {
            b'0'..=b'9' => LexError::Number,
            b'"' => LexError::OpenString,
            _ => LexError::Character,
        }));
        match token {
            SourceToken::Fixed("(" | "[" | "{") => depth += 1,
            SourceToken::Fixed(")" | "]" | "}") => depth = depth.saturating_sub(1),
            _ => {}
        }
        if depth > limits::NESTING || tokens.len() == limits::TOKENS {
            let error = if depth > limits::NESTING { LexError::Nesting } else { LexError::Length };
            tokens.push(SpannedToken { start, token: SourceToken::Invalid(error), end });
            break;
        }
        // `1.` is a float only here, once it is known not to be the start of `1..2`.
        if token == SourceToken::Fixed(".")
            && let Some(previous) = tokens.last_mut()
            && let SourceToken::Int(number) = previous.token
            && previous.end == start
        {
            previous.token = SourceToken::Float(number as f64);
            previous.end = end;
        } else {
            tokens.push(SpannedToken { start, token, end });
        }
    }
    for position in 0..tokens.len() {
        if let SourceToken::Name(word) = tokens[position].token
            && is_keyword(word, &tokens[..position], &tokens[position + 1..])
        {
            tokens[position].token = SourceToken::Fixed(word);
        }
    }
    tokens
}

/// Whether `word` is a keyword here. Those `before` it have been decided, and those `after` it are still names.
fn is_keyword(word: &str, before: &[SpannedToken<'_>], after: &[SpannedToken<'_>]) -> bool {
    use SourceToken::{Fixed, Name};
    let previous = before.last().map(|spanned| spanned.token);
    let next = after.first().map(|spanned| spanned.token);
    // Fields, labels and outputs may be spelt like any keyword.
    if matches!(previous, Some(Fixed("." | "output"))) || next == Some(Fixed(":")) {
        return false;
    }
    if word == "import" {
        return matches!(next, Some(SourceToken::Text(_)));
    }
    if !CONTEXTUAL_KEYWORDS.contains(&word) {
        return KEYWORDS.contains(&word);
    }
    match next {
        // `for param in ...` and `state on [...]` use a variable, but `param in: ...` declares one.
        Some(Name("in" | "on")) => matches!(after.get(1).map(|spanned| spanned.token), Some(Fixed("=" | ":"))),
        Some(Name(_)) => true,
        _ => false,
    }
}
