//! `tg fmt`. It sets the indentation and the spaces between tokens, and keeps the author's line breaks and comments.
//! It never changes a token.

use super::token::{Token, tokens};

const INDENT: &str = "    ";

/// A token or a comment, with the white space that stood before it.
struct Piece<'a> {
    gap: &'a str,
    text: &'a str,
    token: Option<Token<'a>>,
}

fn pieces(text: &str) -> Vec<Piece<'_>> {
    let (mut all, mut end) = (Vec::new(), 0);
    let tokens = tokens(text).into_iter().map(|(start, token, end)| (start..end, Some(token)));
    for (span, token) in tokens.chain([(text.len()..text.len(), None)]) {
        let mut between = &text[end..span.start];
        while let Some((gap, rest)) = between.find('/').map(|at| between.split_at(at)) {
            let length = match rest.strip_prefix("/*") {
                Some(inside) => inside.find("*/").map(|at| at + "/**/".len()),
                None => rest.find('\n'),
            };
            let (comment, after) = rest.split_at(length.unwrap_or(rest.len()));
            all.push(Piece { gap, text: comment.trim_end(), token: None });
            between = after;
        }
        end = span.end;
        all.extend(token.map(|_| Piece { gap: between, text: &text[span], token }));
    }
    all
}

fn is_one_of(token: Option<Token<'_>>, symbols: &str) -> bool {
    matches!(token, Some(Token::Fixed(own)) if symbols.split(' ').any(|symbol| symbol == own))
}

fn ends_operand(token: Option<Token<'_>>) -> bool {
    !matches!(token, None | Some(Token::Fixed(_))) || is_one_of(token, ") ] true false")
}

#[derive(Default)]
struct Writer<'a> {
    text: String,
    /// Each bracket that is open, with the level of the line that it belongs to.
    open: Vec<(&'a str, usize)>,
    /// The level of the present line, without and with that for continuing a statement.
    levels: [usize; 2],
    /// The last token, and the one before it.
    last: [Option<Token<'a>>; 2],
}

impl<'a> Writer<'a> {
    fn start_line(&mut self, piece: &Piece<'a>, previous: &Piece<'a>) {
        let closes = is_one_of(piece.token, ") ] }");
        let is_apart = piece.gap.matches('\n').count() > 1 && !closes && !is_one_of(previous.token, "( [ {");
        let level = self.open.last().map_or(0, |bracket| bracket.1 + usize::from(!closes));
        let is_new = self.last[0].is_none() || is_one_of(self.last[0], "; , ( [ { }") || is_one_of(piece.token, "{");
        self.levels = [level, level + usize::from(!is_new && !closes)];
        self.text += if is_apart { "\n\n" } else { "\n" };
        self.text += &INDENT.repeat(self.levels[1]);
    }

    fn is_tight(&self, next: Option<Token<'a>>) -> bool {
        let [last, before] = self.last;
        let is_in_subscript = self.open.last().is_some_and(|bracket| bracket.0 == "[");
        !is_one_of(last, ",") && is_one_of(next, ", ; : . .. ... ?")
            || is_one_of(next, ") ]")
            || is_one_of(last, "( [ . ..")
            || is_one_of(last, "- + !") && !ends_operand(before)
            || is_one_of(last, ":") && is_in_subscript
            || is_one_of(last, "{") && is_one_of(next, "}")
            || ends_operand(last) && is_one_of(next, "( [")
    }

    fn separate(&mut self, previous: &Piece<'a>, piece: &Piece<'a>) {
        if piece.gap.contains('\n') {
            return self.start_line(piece, previous);
        }
        // Comments at the ends of lines are often lined up. And some tokens would merge, as `..` and `.5` do.
        let stay_apart = || tokens(&[previous.text, piece.text].concat())[0].2 == previous.text.len();
        let spaces = match (previous.token, piece.token) {
            (_, None) => piece.gap.replace('\t', INDENT).chars().count().max(1),
            (None, _) => usize::from(!is_one_of(piece.token, ", ; ) ]")),
            _ => usize::from(!(self.is_tight(piece.token) && stay_apart())),
        };
        self.text += &" ".repeat(spaces);
    }

    fn write(&mut self, piece: &Piece<'a>) {
        self.text += piece.text;
        if is_one_of(piece.token, "( [ {") {
            self.open.push((piece.text, self.levels[usize::from(piece.text != "{")]));
        } else if is_one_of(piece.token, ") ] }") {
            let level = self.open.pop().map_or(0, |bracket| bracket.1);
            self.levels = self.levels.map(|own| own.min(level));
        }
        if piece.token.is_some() {
            self.last = [piece.token, self.last[0]];
        }
    }
}

/// The formatted form of a text that parses.
pub fn format(text: &str) -> String {
    let (pieces, mut writer) = (pieces(text), Writer::default());
    for (number, piece) in pieces.iter().enumerate() {
        if number > 0 {
            writer.separate(&pieces[number - 1], piece);
        }
        writer.write(piece);
    }
    writer.text + if pieces.is_empty() { "" } else { "\n" }
}
