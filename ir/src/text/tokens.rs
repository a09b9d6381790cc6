//! The tokens of the text form, and a reader that takes them one at a time.

use super::TextError;
use logos::Logos;
use std::str::FromStr;

pub(super) type TextResult<T> = Result<T, TextError>;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Logos)]
#[logos(skip r"[ \t\r\n\u{a0}]+")]
#[logos(skip(r"//[^\n]*", allow_greedy = true))]
pub(super) enum Token {
    #[regex("[A-Za-z_][A-Za-z0-9_.]*")]
    #[token("tg-ir")]
    #[token("tg-lock")]
    #[token("-inf")]
    Word,
    #[regex(r"-?[0-9]+(\.[0-9]+)?([eE][+-]?[0-9]+)?")]
    Number,
    #[regex(r#""([^"\\\n]|\\[^\n])*""#)]
    Text,
    #[regex(r"[%@#=:,+?(){}\[\]]|\.\.")]
    Symbol,
}

/// A name as it is if it reads as one word, and else as an escaped string.
pub(super) fn quote_name(text: &str) -> String {
    let is_plain = text.starts_with(|c: char| c.is_ascii_alphabetic() || c == '_')
        && text.chars().all(|c| c.is_ascii_alphanumeric() || c == '_' || c == '.');
    if is_plain && text != "_" { text.into() } else { format!("{text:?}") }
}

/// Undoes the escapes of Rust's `{:?}`.
fn unescape(mut rest: &str) -> Option<String> {
    let mut text = String::new();
    while let Some((literal, escape)) = rest.split_once('\\') {
        text.push_str(literal);
        let (code, after_code) = escape.split_at_checked(1)?;
        rest = after_code;
        let character = match code {
            "n" => '\n',
            "r" => '\r',
            "t" => '\t',
            "0" => '\0',
            "\\" | "\"" | "'" => code.chars().next()?,
            "u" => {
                let (digits, after_brace) = rest.strip_prefix('{')?.split_once('}')?;
                rest = after_brace;
                char::from_u32(u32::from_str_radix(digits, 16).ok()?)?
            }
            _ => return None,
        };
        text.push(character);
    }
    Some(text + rest)
}

pub(super) struct TokenReader<'a> {
    pub file: &'a str,
    lexer: logos::Lexer<'a, Token>,
    /// The kind of the next token, unless it is none of them or the text has ended.
    pub kind: Option<Token>,
    /// The line of the last token that was taken.
    pub line: u32,
    /// The line of the next token, or of the last one if the text has ended.
    next_line: u32,
}

impl<'a> TokenReader<'a> {
    pub fn new(file: &'a str, text: &'a str) -> Self {
        let mut reader = Self { file, lexer: Token::lexer(text), kind: None, line: 1, next_line: 1 };
        reader.advance();
        reader
    }

    fn advance(&mut self) {
        let previous_end = self.lexer.span().end;
        self.kind = self.lexer.next().and_then(Result::ok);
        self.line = self.next_line;
        if !self.is_done() {
            let skipped = &self.lexer.source()[previous_end..self.lexer.span().start];
            self.next_line += skipped.matches('\n').count() as u32;
        }
    }

    pub fn is_done(&self) -> bool {
        self.lexer.span().start == self.lexer.source().len()
    }

    pub fn peek(&self) -> &'a str {
        self.lexer.slice()
    }

    /// An error in what has been taken.
    pub fn refuse<T>(&self, message: impl ToString) -> TextResult<T> {
        Err(TextError { file: self.file.into(), line: self.line, message: message.to_string() })
    }

    /// An error in the next token.
    pub fn expected<T>(&self, wanted: &str) -> TextResult<T> {
        let found = if self.is_done() { "the end".into() } else { format!("{:?}", format!("{:.40}", self.peek())) };
        let message = format!("expected {wanted}, found {found}");
        Err(TextError { file: self.file.into(), line: self.next_line, message })
    }

    /// Takes the next token if it is this word or symbol.
    pub fn take(&mut self, token: &str) -> bool {
        let found = self.peek() == token;
        if found {
            self.advance();
        }
        found
    }

    pub fn expect(&mut self, token: &str) -> TextResult<()> {
        if self.take(token) { Ok(()) } else { self.expected(&format!("`{token}`")) }
    }

    /// A number, or a word such as an element type.
    pub fn parsed<T: FromStr>(&mut self, wanted: &str) -> TextResult<T> {
        let Ok(value) = self.peek().parse() else { return self.expected(wanted) };
        self.advance();
        Ok(value)
    }

    pub fn number<T: FromStr>(&mut self) -> TextResult<T> {
        self.parsed("a whole number in range")
    }

    /// A number that follows `keyword`.
    pub fn labelled<T: FromStr>(&mut self, keyword: &str) -> TextResult<T> {
        self.expect(keyword)?;
        self.number()
    }

    pub fn name(&mut self) -> TextResult<String> {
        let token = self.peek();
        let name = match self.kind {
            Some(Token::Word) => Some(token.into()),
            Some(Token::Text) => unescape(&token[1..token.len() - 1]),
            _ => None,
        };
        let Some(name) = name else { return self.expected("a name") };
        self.advance();
        Ok(name)
    }

    /// One or more items with `separator` between them.
    pub fn separated<T>(
        &mut self,
        separator: &str,
        mut item: impl FnMut(&mut Self) -> TextResult<T>,
    ) -> TextResult<Vec<T>> {
        let mut items = vec![item(self)?];
        while self.take(separator) {
            items.push(item(self)?);
        }
        Ok(items)
    }

    /// Any number of items between a pair of `brackets`, such as `"[]"`.
    pub fn list<T>(&mut self, brackets: &str, item: impl FnMut(&mut Self) -> TextResult<T>) -> TextResult<Vec<T>> {
        let (open, close) = brackets.split_at(1);
        self.expect(open)?;
        let items = if self.peek() == close { Vec::new() } else { self.separated(",", item)? };
        self.expect(close)?;
        Ok(items)
    }

    pub fn numbers<T: FromStr>(&mut self) -> TextResult<Vec<T>> {
        self.list("[]", Self::number)
    }

    /// One item alone, or several in parentheses.
    pub fn group<T>(&mut self, mut item: impl FnMut(&mut Self) -> TextResult<T>) -> TextResult<Vec<T>> {
        if self.peek() == "(" { self.list("()", item) } else { Ok(vec![item(self)?]) }
    }
}
