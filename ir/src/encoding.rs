//! The one place where the bytes of a user's file become text.

use std::borrow::Cow;

/// Text without its byte-order mark.
pub struct Decoded<'a> {
    pub text: Cow<'a, str>,
    /// Whether some bytes were not text. Those have become U+FFFD.
    pub is_malformed: bool,
}

/// Decodes UTF-8, or UTF-16 if a byte-order mark says so.
pub fn decode(bytes: &[u8]) -> Decoded<'_> {
    let (text, _, is_malformed) = encoding_rs::UTF_8.decode(bytes);
    Decoded { text, is_malformed }
}
