//! Formats a template's error with its file, line and call stack.

use itertools::Itertools;

use super::python::{EvalError, EvalErrorKind, SourcePos};
use crate::error::Error;
use crate::redact::without_secrets;

/// How many callers an error lists, and how many characters of its line it shows.
const CALLERS: usize = 4;
const LINE_WIDTH: usize = 160;

/// A template that could not be rendered.
#[derive(Debug)]
pub(crate) struct TemplateError {
    /// `file:line`.
    place: String,
    cause: String,
    source: Option<Box<Error>>,
    /// Whether it fails the whole project: a syntax error, or one that the template raised. Any other error may come
    /// from a dbt feature that we lack, and fails only its own node.
    pub(crate) is_fatal: bool,
}

impl TemplateError {
    /// `origin` is given as the location if the error is in none of the user's files.
    pub(super) fn new(origin: &str, fault: &EvalError) -> Self {
        let mut places = fault.trace.iter().filter(|it| !it.source.path.is_empty());
        let mut cause = fault.message.trim().to_owned();
        let first = places.next();
        if let Some(first) = first {
            let number = line_number(first)
                .map(|it| it.to_string())
                .unwrap_or_default();
            cause.push_str(&format!("\n{number:>5} | {}", excerpt(first)));
        }
        let place = first.map_or_else(|| origin.to_owned(), name);
        let callers: Vec<_> = places
            .map(name)
            .unique()
            .filter(|it| *it != place)
            .collect();
        for caller in &callers[callers.len().saturating_sub(CALLERS)..] {
            cause.push_str(&format!("\n  called from {caller}"));
        }
        Self {
            place,
            cause,
            source: fault.source.clone().map(Box::new),
            is_fatal: match fault.kind {
                EvalErrorKind::Raised => true,
                EvalErrorKind::Syntax => fault.trace.len() == 1,
                EvalErrorKind::Error | EvalErrorKind::Return(_) => false,
            },
        }
    }
}

fn line_number(SourcePos { source, at }: &SourcePos) -> Option<usize> {
    (source.is_whole_file).then(|| source.text[..*at].matches('\n').count() + 1)
}

fn name(place: &SourcePos) -> String {
    match line_number(place) {
        Some(line) => format!("{}:{line}", place.source.path),
        None => place.source.path.clone(),
    }
}

/// The source line at a position. A long line is cut to the part around it.
fn excerpt(SourcePos { source, at }: &SourcePos) -> String {
    let (before, after) = source.text.split_at(*at);
    let before = before.rsplit('\n').next().unwrap_or_default().trim_start();
    let after = after.lines().next().unwrap_or_default();
    // Redact first, since a truncated secret would not be recognized.
    let line = format!("{before}{after}");
    let clean = without_secrets(&line);
    if clean != line {
        return clean.trim_end().chars().take(LINE_WIDTH).collect();
    }
    let room = LINE_WIDTH - after.chars().count().min(LINE_WIDTH / 2);
    let skipped = before.chars().count().saturating_sub(room);
    let shown = before
        .chars()
        .skip(skipped)
        .chain(after.chars())
        .take(LINE_WIDTH);
    let dots = if skipped > 0 { "..." } else { "" };
    format!("{dots}{}", String::from_iter(shown).trim_end())
}

impl From<TemplateError> for Error {
    fn from(error: TemplateError) -> Self {
        let placed = Error::file(error.place, error.cause);
        match error.source {
            Some(source) => source.with_message(placed.to_string()),
            None => placed,
        }
    }
}
