//! Puts the parser's errors into words.

use super::token::{LexError, SourceToken, SpannedToken};
use crate::diagnostics::Problem;
use crate::limits;
use crate::source::{SourceId, SourceText, TextSpan};
use lalrpop_util::ParseError;

pub type SyntaxError<'a> = ParseError<usize, SourceToken<'a>, &'static str>;

/// The most characters of a token that a message quotes.
const MAX_QUOTED_CHARS: usize = 40;

/// Tokens that a message names together, since the parser expects all of them or none.
struct TokenGroup {
    /// The token whose being expected shows that the whole group is.
    witness: &'static str,
    description: &'static str,
    /// The tokens, with spaces between them.
    tokens: &'static str,
}

/// A group comes before those that it contains.
const TOKEN_GROUPS: [TokenGroup; 5] = [
    TokenGroup {
        witness: "entry",
        description: "an item such as `const`, `param`, `fn` or `entry`",
        tokens: "const struct param state mesh fn entry import",
    },
    TokenGroup {
        witness: "let",
        description: "a statement",
        tokens: "let output for if ; name integer float string true false ( [ - + !",
    },
    TokenGroup {
        witness: "integer",
        description: "an expression",
        tokens: "if name integer float string true false ( [ - + !",
    },
    TokenGroup { witness: "|", description: "an operator", tokens: "+ - * / % @ & | == != < <= > >= ( [ . on" },
    TokenGroup { witness: "name", description: "a name", tokens: "name" },
];

/// The message for an `error` among the `tokens` of `source`.
pub fn explain(error: &SyntaxError<'_>, tokens: &[SpannedToken<'_>], source: &SourceText, file: SourceId) -> Problem {
    let (found, expected) = match error {
        ParseError::UnrecognizedToken { token, expected } => (Some(*token), expected.as_slice()),
        ParseError::ExtraToken { token } => (Some(*token), [].as_slice()),
        ParseError::UnrecognizedEof { expected, .. } => (None, expected.as_slice()),
        ParseError::InvalidToken { .. } | ParseError::User { .. } => (None, [].as_slice()),
    };
    let found = found.map(|(start, token, end)| SpannedToken { start, token, end });
    let expected: Vec<&str> = expected.iter().map(|quoted| quoted.trim_matches('"')).collect();
    let tokens_before = match found {
        Some(found) => &tokens[..tokens.partition_point(|spanned| spanned.start < found.start)],
        None => tokens,
    };
    let previous = tokens_before.last().copied();

    // At the end of the text, the last token is marked.
    let mut span = span_of(found.or(previous), file);
    let previous_span = span_of(previous, file);
    let text: String = source.text[span.start as usize..span.end as usize].chars().take(MAX_QUOTED_CHARS).collect();
    let starts_line = source.line(previous_span.start) < source.line(span.start);
    let found = found.map(|spanned| spanned.token);
    let message = match found {
        Some(SourceToken::Invalid(error)) => describe_lex_error(error, &text),
        // A semicolon is missed only at the next token, but belongs at the end of the line before.
        Some(_) if starts_line && expected.contains(&";") => {
            span = previous_span;
            format!("expected `;` after this, found `{text}`")
        }
        Some(_) => format!("expected {}, found `{text}`", describe_expected(expected)),
        None => format!("expected {}, but the text ends", describe_expected(expected)),
    };
    let help = help_for_habit(previous.map(|spanned| spanned.token), found, &text);
    Problem::new(message, help.map(String::from), source, span)
}

/// The span of a token, or else the start of the text.
fn span_of(token: Option<SpannedToken<'_>>, file: SourceId) -> TextSpan {
    match token {
        Some(token) => TextSpan::new(file, token.start, token.end),
        None => TextSpan::new(file, 0, 0),
    }
}

fn describe_lex_error(error: LexError, text: &str) -> String {
    match error {
        LexError::Character => format!("`{}` has no meaning here", text.escape_debug()),
        LexError::Number => format!("the number {text} is too large"),
        LexError::OpenString => "this string does not end on its line".into(),
        LexError::OpenComment => "this comment never ends".into(),
        LexError::Length => format!("the text has too many tokens: the limit is {}", limits::TOKENS),
        LexError::Nesting => format!("brackets nest too deeply: the limit is {}", limits::NESTING),
    }
}

/// Advice for what is written in the manner of Python or Rust.
fn help_for_habit(
    previous: Option<SourceToken<'_>>,
    found: Option<SourceToken<'_>>,
    text: &str,
) -> Option<&'static str> {
    match (previous, found) {
        (_, Some(SourceToken::Fixed("if"))) => Some("`if` is a statement, a block's result or a whole right-hand side"),
        (Some(SourceToken::Fixed("*")), Some(SourceToken::Fixed("*"))) => Some("a power is written `pow(x, y)`"),
        (Some(SourceToken::Fixed("&" | "|")), Some(SourceToken::Fixed("&" | "|"))) => {
            Some("the operators are `&` and `|`")
        }
        (Some(SourceToken::Name(_)), Some(SourceToken::Fixed("{"))) => Some("there are no struct literals"),
        (Some(SourceToken::Fixed("+" | "-" | "*" | "/")), Some(SourceToken::Fixed("="))) => {
            Some("write `x = x + y` in full")
        }
        _ if text == "#" => Some("a comment starts with `//`"),
        _ => None,
    }
}

/// Names the expected tokens: first those that are in no group, then the groups.
fn describe_expected(mut expected: Vec<&str>) -> String {
    // The markers that choose what is parsed cannot be typed.
    expected.retain(|token| !["<value>", "<pin>"].contains(token));
    let mut groups = Vec::new();
    for group in TOKEN_GROUPS {
        if expected.contains(&group.witness) {
            expected.retain(|token| !group.tokens.split(' ').any(|grouped| grouped == *token));
            groups.push(group.description.to_string());
        }
    }
    let choices: Vec<String> = expected.iter().map(|token| format!("`{token}`")).chain(groups).collect();
    match choices.as_slice() {
        [] => "nothing more".into(),
        [only] => only.clone(),
        [others @ .., last] => format!("{} or {last}", others.join(", ")),
    }
}
