//! Undoes what terminals, editors and Windows do to a text file, keeping its lines where they were.

/// The text of a file with `\n` line ends and no colour codes or control characters. It is safe to print.
pub(super) fn decode_and_clean(bytes: &[u8]) -> String {
    let decoded = tg_ir::encoding::decode(bytes);
    let text = decoded.text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace('\r', "\n");
    let mut cleaned = String::with_capacity(text.len());
    let mut characters = text.chars().peekable();
    while let Some(character) = characters.next() {
        match character {
            // A control sequence runs up to its first letter.
            '\u{1b}' if characters.next_if_eq(&'[').is_some() => {
                while characters.next_if(|c| ('0'..='?').contains(c)).is_some() {}
                characters.next_if(char::is_ascii_alphabetic);
            }
            '\n' | '\t' => cleaned.push(character),
            // The two spaces of no width, and the end-of-file mark of DOS.
            '\u{feff}' | '\u{200b}' | '\u{1a}' => {}
            _ if character.is_whitespace() => cleaned.push(' '),
            _ if character.is_control() => cleaned.push(char::REPLACEMENT_CHARACTER),
            _ => cleaned.push(character),
        }
    }
    cleaned
}
