//! The one place where the bytes of a user's file become text.

/// Text without a byte-order mark.
pub struct Decoded {
    pub text: String,
    /// Whether some bytes were not text. Those have become U+FFFD.
    pub is_malformed: bool,
}

/// Decodes UTF-8, or UTF-16 if a byte-order mark says so.
pub fn decode(bytes: &[u8]) -> Decoded {
    let (text, _, is_malformed) = encoding_rs::UTF_8.decode(bytes);
    // A tool that converts a file may keep its old mark behind the new one.
    Decoded { text: text.trim_start_matches('\u{feff}').into(), is_malformed }
}
