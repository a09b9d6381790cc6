//! Why a topology could not be loaded, with the place in its file and a suggestion.

use crate::TopologyError;
use miette::{Diagnostic, NamedSource, SourceSpan};
use std::ops::Range;
use std::sync::Arc;

/// Why a topology could not be read or detected.
#[derive(Debug, thiserror::Error, Diagnostic)]
pub enum LoadError {
    /// A mistake at a known place of a file.
    #[error("{message}")]
    InFile {
        message: String,
        #[help]
        help: String,
        #[source_code]
        file: Arc<NamedSource<String>>,
        #[label]
        span: SourceSpan,
    },
    /// A mistake on the command line, or a machine that does not answer.
    #[error("{message}")]
    Request {
        message: String,
        #[help]
        help: String,
    },
    #[error("cannot read the topology {path:?}")]
    Read { path: String, source: std::io::Error },
}

impl LoadError {
    pub fn request(message: impl ToString, help: impl Into<String>) -> Self {
        Self::Request { message: message.to_string(), help: help.into() }
    }
}

impl From<TopologyError> for LoadError {
    fn from(error: TopologyError) -> Self {
        Self::request(&error, error.help())
    }
}

/// A mistake in a text. The parsers do not know the name of the file, which [`Self::in_file`] adds.
#[derive(Debug)]
pub(crate) struct ParseError {
    span: Range<usize>,
    message: String,
    help: String,
}

pub(crate) type ParseResult<T> = Result<T, ParseError>;

impl ParseError {
    pub fn new(span: Range<usize>, message: impl ToString, help: impl Into<String>) -> Self {
        Self { span, message: message.to_string(), help: help.into() }
    }

    /// A word that is none of `known`.
    pub fn unknown<'a>(span: Range<usize>, what: &str, word: &str, known: impl IntoIterator<Item = &'a str>) -> Self {
        const MAX_LISTED: usize = 24;
        let known: Vec<&str> = known.into_iter().collect();
        let help = match tg_ir::spelling::nearest(word, known.iter().copied()) {
            Some(nearest) => format!("did you mean `{nearest}`?"),
            None if known.len() > MAX_LISTED => format!("it may be {}, …", known[..MAX_LISTED].join(", ")),
            None => format!("it may be {}", known.join(", ")),
        };
        Self::new(span, format!("unknown {what} {word:?}"), help)
    }

    pub fn in_file(self, name: &str, text: String) -> LoadError {
        let Self { span, message, help } = self;
        // A span past the last character would be shown with no line at all.
        let last = text.trim_end().char_indices().next_back().map_or(0, |(offset, _)| offset);
        let span = if span.start > last { last..last } else { span };
        let file = Arc::new(NamedSource::new(name, text));
        LoadError::InFile { message, help, file, span: span.into() }
    }
}
