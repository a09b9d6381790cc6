//! `tg fmt`. It sets the indentation and the spaces between tokens, and keeps the author's line breaks and comments.
//! It never changes a token.

use super::token::{SourceToken, SpannedToken, tokens};

const INDENT: &str = "    ";
const OPENING_BRACKETS: &str = "( [ {";
const CLOSING_BRACKETS: &str = ") ] }";

/// A token or a comment, with the white space that stood before it.
struct Lexeme<'a> {
    gap: &'a str,
    text: &'a str,
    /// A comment has none.
    token: Option<SourceToken<'a>>,
}

fn lexemes(text: &str) -> Vec<Lexeme<'_>> {
    let mut lexemes = Vec::new();
    let mut previous_end = 0;
    for SpannedToken { start, token, end } in tokens(text) {
        let gap = push_comments(&text[previous_end..start], &mut lexemes);
        lexemes.push(Lexeme { gap, text: &text[start..end], token: Some(token) });
        previous_end = end;
    }
    push_comments(&text[previous_end..], &mut lexemes);
    lexemes
}

/// Finds the comments in what the lexer skipped between two tokens, and gives the white space after the last.
fn push_comments<'a>(mut skipped: &'a str, lexemes: &mut Vec<Lexeme<'a>>) -> &'a str {
    while let Some(start) = skipped.find('/') {
        let (gap, rest) = skipped.split_at(start);
        let length = match rest.strip_prefix("/*") {
            Some(inside) => inside.find("*/").map(|inside_length| inside_length + "/**/".len()),
            None => rest.find('\n'),
        };
        let (comment, after) = rest.split_at(length.unwrap_or(rest.len()));
        lexemes.push(Lexeme { gap, text: comment.trim_end(), token: None });
        skipped = after;
    }
    skipped
}

/// Whether `token` is among `symbols`, which have spaces between them.
fn is_one_of(token: Option<SourceToken<'_>>, symbols: &str) -> bool {
    matches!(token, Some(SourceToken::Fixed(text)) if symbols.split(' ').any(|symbol| symbol == text))
}

fn ends_operand(token: Option<SourceToken<'_>>) -> bool {
    match token {
        None => false,
        Some(SourceToken::Fixed(_)) => is_one_of(token, ") ] true false"),
        Some(_) => true,
    }
}

/// Whether two tokens would be read otherwise with no space between them, as `..` and `.5` would.
fn would_merge(first: &str, second: &str) -> bool {
    tokens(&[first, second].concat())[0].end != first.len()
}

struct OpenBracket<'a> {
    text: &'a str,
    /// The indentation of the line that it belongs to.
    level: usize,
}

#[derive(Default)]
struct SourceFormatter<'a> {
    text: String,
    open_brackets: Vec<OpenBracket<'a>>,
    /// The indentation that the brackets around the present line call for.
    block_level: usize,
    /// That of the line itself, which is one more if it continues a statement.
    line_level: usize,
    last_token: Option<SourceToken<'a>>,
    token_before_last: Option<SourceToken<'a>>,
}

impl<'a> SourceFormatter<'a> {
    fn start_line(&mut self, previous: &Lexeme<'a>, first: &Lexeme<'a>) {
        let closes_bracket = is_one_of(first.token, CLOSING_BRACKETS);
        self.block_level = match self.open_brackets.last() {
            None => 0,
            Some(bracket) if closes_bracket => bracket.level,
            Some(bracket) => bracket.level + 1,
        };
        let follows_separator = self.last_token.is_none() || is_one_of(self.last_token, "; , ( [ { }");
        let is_continuation = !follows_separator && !closes_bracket && !is_one_of(first.token, "{");
        self.line_level = if is_continuation { self.block_level + 1 } else { self.block_level };

        // Blank lines shrink to one, and to none just inside a bracket.
        let had_blank_line = first.gap.matches('\n').count() > 1;
        let keeps_blank_line = had_blank_line && !closes_bracket && !is_one_of(previous.token, OPENING_BRACKETS);
        self.text += if keeps_blank_line { "\n\n" } else { "\n" };
        self.text += &INDENT.repeat(self.line_level);
    }

    /// Whether `next` follows the last token with no space.
    fn is_tight(&self, next: Option<SourceToken<'a>>) -> bool {
        let last = self.last_token;
        let is_in_subscript = self.open_brackets.last().is_some_and(|bracket| bracket.text == "[");
        let is_before_punctuation = !is_one_of(last, ",") && is_one_of(next, ", ; : . .. ... ?");
        let is_after_unary_operator = is_one_of(last, "- + !") && !ends_operand(self.token_before_last);
        let is_after_slice_colon = is_one_of(last, ":") && is_in_subscript;
        let is_empty_block = is_one_of(last, "{") && is_one_of(next, "}");
        let is_call_or_subscript = ends_operand(last) && is_one_of(next, "( [");
        is_before_punctuation
            || is_one_of(next, ") ]")
            || is_one_of(last, "( [ . ..")
            || is_after_unary_operator
            || is_after_slice_colon
            || is_empty_block
            || is_call_or_subscript
    }

    /// Writes the white space between two lexemes.
    fn separate(&mut self, previous: &Lexeme<'a>, next: &Lexeme<'a>) {
        if next.gap.contains('\n') {
            return self.start_line(previous, next);
        }
        if next.token.is_none() {
            // Comments at the ends of lines are often lined up, so they keep their distance.
            let spaces = next.gap.replace('\t', INDENT).chars().count().max(1);
            self.text += &" ".repeat(spaces);
            return;
        }
        let is_tight = match previous.token {
            None => is_one_of(next.token, ", ; ) ]"),
            Some(_) => self.is_tight(next.token) && !would_merge(previous.text, next.text),
        };
        if !is_tight {
            self.text.push(' ');
        }
    }

    fn write(&mut self, lexeme: &Lexeme<'a>) {
        self.text += lexeme.text;
        if is_one_of(lexeme.token, OPENING_BRACKETS) {
            // A block lines up with its statement, even if it opens on a line that continues it.
            let level = if lexeme.text == "{" { self.block_level } else { self.line_level };
            self.open_brackets.push(OpenBracket { text: lexeme.text, level });
        } else if is_one_of(lexeme.token, CLOSING_BRACKETS) {
            // The rest of the line belongs to the line that opened the bracket.
            let level = self.open_brackets.pop().map_or(0, |bracket| bracket.level);
            self.block_level = self.block_level.min(level);
            self.line_level = self.line_level.min(level);
        }
        if lexeme.token.is_some() {
            self.token_before_last = self.last_token;
            self.last_token = lexeme.token;
        }
    }
}

/// The formatted form of a text that parses.
pub fn format(text: &str) -> String {
    let lexemes = lexemes(text);
    let Some(first) = lexemes.first() else { return String::new() };
    let mut formatter = SourceFormatter::default();
    formatter.write(first);
    for (previous, next) in lexemes.iter().zip(&lexemes[1..]) {
        formatter.separate(previous, next);
        formatter.write(next);
    }
    formatter.text + "\n"
}
