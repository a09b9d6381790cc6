//! Cuts text into tokens, and decides which words are keywords where they stand.

use crate::limits;
use logos::Logos;

#[derive(Clone, Copy, Debug, PartialEq, Logos)]
// Pasted and concatenated text has no-break spaces, of normal width and of none.
#[logos(skip r"[ \t\n\x0c\u{a0}\u{feff}]+")]
#[logos(skip(r"//[^\n]*", allow_greedy = true))]
pub enum Token<'a> {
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
    Invalid(Flaw),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Flaw {
    Character,
    Number,
    OpenString,
    OpenComment,
    Nesting,
    Length,
}

pub type Spanned<'a> = (usize, Token<'a>, usize);

const KEYWORDS: [&str; 14] =
    ["const", "else", "false", "fn", "for", "from", "if", "in", "let", "mesh", "mut", "on", "struct", "true"];
/// These are keywords only in front of the name that they declare, since they make natural names of variables.
const DECLARERS: [&str; 4] = ["entry", "output", "param", "state"];

fn float<'a>(lexer: &mut logos::Lexer<'a, Token<'a>>) -> Option<f64> {
    lexer.slice().replace('_', "").parse().ok().filter(|number: &f64| number.is_finite())
}

fn comment<'a>(lexer: &mut logos::Lexer<'a, Token<'a>>) -> logos::Filter<Flaw> {
    let end = lexer.remainder().find("*/");
    lexer.bump(end.map_or(lexer.remainder().len(), |end| end + 2));
    if end.is_some() { logos::Filter::Skip } else { logos::Filter::Emit(Flaw::OpenComment) }
}

/// The tokens of `text`. They end early where a limit is passed.
pub fn tokens(text: &str) -> Vec<Spanned<'_>> {
    let mut tokens = Vec::new();
    let mut depth = 0usize;
    for (token, span) in Token::lexer(text).spanned() {
        let token = token.unwrap_or(Token::Invalid(match text.as_bytes()[span.start] {
            b'0'..=b'9' => Flaw::Number,
            b'"' => Flaw::OpenString,
            _ => Flaw::Character,
        }));
        match token {
            Token::Fixed("(" | "[" | "{") => depth += 1,
            Token::Fixed(")" | "]" | "}") => depth = depth.saturating_sub(1),
            _ => {}
        }
        if depth > limits::NESTING || tokens.len() == limits::TOKENS {
            let flaw = if depth > limits::NESTING { Flaw::Nesting } else { Flaw::Length };
            tokens.push((span.start, Token::Invalid(flaw), span.end));
            break;
        }
        // `1.` is a float only here, once it is known not to be the start of `1..2`.
        match (tokens.last().copied(), token) {
            (Some((start, Token::Int(number), end)), Token::Fixed(".")) if end == span.start => {
                tokens.pop();
                tokens.push((start, Token::Float(number as f64), span.end));
            }
            _ => tokens.push((span.start, token, span.end)),
        }
    }
    for at in 0..tokens.len() {
        if let Token::Name(word) = tokens[at].1
            && is_keyword(word, &tokens[..at], &tokens[at + 1..])
        {
            tokens[at].1 = Token::Fixed(word);
        }
    }
    tokens
}

/// Fields, labels and outputs may be spelt like any keyword.
fn is_keyword(word: &str, before: &[Spanned<'_>], after: &[Spanned<'_>]) -> bool {
    use Token::{Fixed, Name};
    let next = |ahead: usize| after.get(ahead).map(|token| token.1);
    match (before.last().map(|token| token.1), next(0)) {
        (Some(Fixed("." | "output")), _) | (_, Some(Fixed(":"))) => false,
        (_, Some(Name("in" | "on"))) if DECLARERS.contains(&word) => matches!(next(1), Some(Fixed("=" | ":"))),
        (_, Some(Name(_))) if DECLARERS.contains(&word) => true,
        _ => KEYWORDS.contains(&word),
    }
}
