//! What goes wrong with a topology, said with its place and a suggestion.

use miette::{Diagnostic, NamedSource, SourceSpan};
use std::ops::Range;
use std::sync::Arc;
use tg_topology::TopologyError;

/// Why a topology could not be read, detected or shown.
#[derive(Debug, thiserror::Error, Diagnostic)]
pub enum Error {
    /// A mistake at a known place of a file.
    #[error("{message}")]
    InFile {
        message: String,
        #[help]
        help: String,
        #[source_code]
        file: Arc<NamedSource<String>>,
        #[label]
        place: SourceSpan,
    },
    /// A mistake on the command line, or a machine that does not answer.
    #[error("{message}")]
    Request {
        message: String,
        #[help]
        help: String,
    },
    #[error("cannot measure {what}")]
    Measure { what: &'static str, source: Box<dyn std::error::Error + Send + Sync> },
    #[error(transparent)]
    Write(#[from] tg_runtime::Error),
    #[error("cannot {action}")]
    Io { action: String, source: std::io::Error },
}

impl Error {
    pub(super) fn request(message: impl ToString, help: impl Into<String>) -> Self {
        Self::Request { message: message.to_string(), help: help.into() }
    }
}

impl From<TopologyError> for Error {
    fn from(error: TopologyError) -> Self {
        Self::request(&error, error.help())
    }
}

/// A mistake in a text whose name the reader does not know.
#[derive(Debug)]
pub(super) struct Mistake {
    span: Range<usize>,
    message: String,
    help: String,
}

impl Mistake {
    pub fn new(span: Range<usize>, message: impl ToString, help: impl Into<String>) -> Self {
        Self { span, message: message.to_string(), help: help.into() }
    }

    /// A word that is none of `known`.
    pub fn unknown<'a>(span: Range<usize>, what: &str, word: &str, known: impl IntoIterator<Item = &'a str>) -> Self {
        const MOST_LISTED: usize = 24;
        let known: Vec<&str> = known.into_iter().collect();
        let help = match tg_ir::spelling::nearest(word, known.iter().copied()) {
            Some(nearest) => format!("did you mean `{nearest}`?"),
            None if known.len() > MOST_LISTED => format!("it may be {}, …", known[..MOST_LISTED].join(", ")),
            None => format!("it may be {}", known.join(", ")),
        };
        Self::new(span, format!("unknown {what} {word:?}"), help)
    }

    pub fn in_file(self, name: &str, text: String) -> Error {
        let Self { span, message, help } = self;
        // A span past the last character would be shown with no line at all.
        let last = text.trim_end().char_indices().next_back().map_or(0, |(at, _)| at);
        let span = if span.start > last { last..last } else { span };
        Error::InFile { message, help, file: Arc::new(NamedSource::new(name, text)), place: span.into() }
    }
}
