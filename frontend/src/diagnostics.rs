//! Errors in a program, on their way up as a [`EvalError`] and in the end as [`Diagnostics`].

use crate::source::{SourceText, TextSpan};
use miette::{Diagnostic, GraphicalReportHandler, GraphicalTheme, LabeledSpan, MietteError, SourceCode, SourceSpan};
use std::fmt::Display;

/// Why an evaluation gave no value.
#[derive(Debug)]
pub enum EvalError {
    /// The innermost expression or statement reports this at its own place.
    Fault(Box<PendingProblem>),
    /// The cause has been reported already.
    Reported,
}

pub type EvalResult<T> = Result<T, EvalError>;

/// A mistake that has no place yet.
#[derive(Debug)]
pub struct PendingProblem {
    pub message: String,
    pub help: Option<String>,
    /// Whether a limit was passed, so that there is no sense in going on.
    pub fatal: bool,
}

impl EvalError {
    pub fn fault(message: String, help: Option<String>) -> Self {
        Self::Fault(Box::new(PendingProblem { message, help, fatal: false }))
    }

    pub fn limit(what: &str, limit: impl Display) -> Self {
        Self::Fault(Box::new(PendingProblem {
            message: format!("{what}: the limit is {limit}"),
            help: None,
            fatal: true,
        }))
    }

    /// `name` is not among `known`.
    pub fn unknown<'a>(message: String, name: &str, known: impl IntoIterator<Item = &'a str>) -> Self {
        Self::fault(message, suggestion(name, known))
    }
}

/// Longer names are not compared, since an edit distance takes quadratic time.
const MAX_SUGGESTED_NAME_BYTES: usize = 100;
/// The most names that are listed when none is near.
const MAX_LISTED_CHOICES: usize = 12;

/// The nearest of the `known` names, or else all of them if they are few.
pub fn suggestion<'a>(name: &str, known: impl IntoIterator<Item = &'a str>) -> Option<String> {
    let known: Vec<&str> = known.into_iter().filter(|name| name.len() <= MAX_SUGGESTED_NAME_BYTES).collect();
    if name.len() <= MAX_SUGGESTED_NAME_BYTES
        && let Some(nearest) = tg_ir::spelling::nearest(name, known.iter().copied())
    {
        return Some(format!("did you mean `{nearest}`?"));
    }
    if known.is_empty() || known.len() > MAX_LISTED_CHOICES {
        return None;
    }
    Some(format!("the choices are `{}`", known.join("`, `")))
}

/// Returns a fault with this message and, after a semicolon, this help.
macro_rules! refuse {
    ($message:literal $(, $argument:expr)*) => {
        return Err($crate::diagnostics::EvalError::fault(format!($message $(, $argument)*), None))
    };
    ($message:literal $(, $argument:expr)*; $($help:tt)+) => {
        return Err($crate::diagnostics::EvalError::fault(format!($message $(, $argument)*), Some(format!($($help)+))))
    };
}
pub(crate) use refuse;

/// The line that an error is on, shortened if it is long.
#[derive(Clone, Debug)]
struct Excerpt {
    file: String,
    line: usize,
    column: usize,
    text: String,
    marked: SourceSpan,
}

impl Excerpt {
    /// The characters shown on either side of the start of the span.
    const REACH: usize = 160;

    fn new(source: &SourceText, span: TextSpan) -> Self {
        let (before, after) = source.around(span.start);
        let column = before.chars().count();
        let mut text: String = before.chars().skip(column.saturating_sub(Self::REACH)).map(printable).collect();
        let start = text.len();
        // A span of several lines is marked up to the end of its first.
        let marked_bytes = after.len().min((span.end - span.start) as usize);
        let (marked, rest) = after.split_at(marked_bytes);
        text.extend(marked.chars().take(Self::REACH).map(printable));
        let marked = SourceSpan::from(start..text.len());
        text.extend(rest.chars().take(Self::REACH.saturating_sub(marked.len())).map(printable));
        text.push('\n');
        Self { file: source.name.clone(), line: source.line(span.start) as usize, column, text, marked }
    }
}

/// A control character could move the terminal's cursor, so it is shown as `?`.
fn printable(c: char) -> char {
    if c.is_control() && c != '\t' { '?' } else { c }
}

impl SourceCode for Excerpt {
    fn read_span<'a>(
        &'a self,
        _: &SourceSpan,
        _: usize,
        _: usize,
    ) -> Result<Box<dyn miette::SpanContents<'a> + 'a>, MietteError> {
        let text = self.text.as_bytes();
        let whole = SourceSpan::from(0..text.len());
        let contents =
            miette::MietteSpanContents::new_named(self.file.clone(), text, whole, self.line - 1, self.column, 1);
        Ok(Box::new(contents))
    }
}

/// One error.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub struct Problem {
    message: String,
    /// Advice, then the calls that led here, innermost first.
    notes: Vec<String>,
    excerpt: Option<Excerpt>,
}

impl Problem {
    pub(crate) fn new(
        message: String,
        notes: impl IntoIterator<Item = String>,
        source: &SourceText,
        span: TextSpan,
    ) -> Self {
        Self { excerpt: Some(Excerpt::new(source, span)), ..Self::unplaced(message, notes) }
    }

    pub(crate) fn unplaced(message: String, notes: impl IntoIterator<Item = String>) -> Self {
        Self { message, notes: notes.into_iter().collect(), excerpt: None }
    }

    /// The line of the source, unless the error is about the program as a whole.
    pub fn line(&self) -> Option<usize> {
        self.excerpt.as_ref().map(|excerpt| excerpt.line)
    }
}

impl Diagnostic for Problem {
    fn help(&self) -> Option<Box<dyn Display + '_>> {
        (!self.notes.is_empty()).then(|| Box::new(self.notes.join("\n")) as _)
    }

    fn source_code(&self) -> Option<&dyn SourceCode> {
        self.excerpt.as_ref().map(|excerpt| excerpt as _)
    }

    fn labels(&self) -> Option<Box<dyn Iterator<Item = LabeledSpan> + '_>> {
        let label = LabeledSpan::new_primary_with_span(None, self.excerpt.as_ref()?.marked);
        Some(Box::new(std::iter::once(label)))
    }
}

/// Everything that is wrong with a program, in the order of its lines.
#[derive(Clone, Debug, thiserror::Error)]
#[error("the program has {} error{}", .0.len(), if .0.len() == 1 { "" } else { "s" })]
pub struct Diagnostics(Vec<Problem>);

impl Diagnostics {
    pub(crate) fn new(mut problems: Vec<Problem>) -> Self {
        problems.sort_by_key(Problem::line);
        problems.truncate(crate::limits::ERRORS);
        Self(problems)
    }

    pub fn problems(&self) -> &[Problem] {
        &self.0
    }

    /// Every error as plain text, with its file, its line and carets under the place.
    pub fn render(&self) -> String {
        let mut theme = GraphicalTheme::none();
        theme.characters.error = "error:".into();
        let handler = GraphicalReportHandler::new_themed(theme).with_wrap_lines(false);
        let mut reports = Vec::new();
        for problem in &self.0 {
            let mut report = String::new();
            match handler.render_report(&mut report, problem) {
                Ok(()) => reports.push(report.trim_start().to_string()),
                Err(_) => reports.push(problem.to_string()),
            }
        }
        reports.join("\n")
    }
}

impl From<Problem> for Diagnostics {
    fn from(problem: Problem) -> Self {
        Self(vec![problem])
    }
}

impl Diagnostic for Diagnostics {
    fn related(&self) -> Option<Box<dyn Iterator<Item = &dyn Diagnostic> + '_>> {
        Some(Box::new(self.0.iter().map(|problem| problem as _)))
    }
}
