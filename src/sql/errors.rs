//! Errors that are short and say where in the text the fault lies.

use std::fmt::Display;

use datafusion::common::DataFusionError;
use datafusion::sql::sqlparser::ast::Spanned;
use datafusion::sql::sqlparser::tokenizer::Span;

use crate::redact::without_secrets;

const LONGEST_EXCERPT: usize = 60;
/// Characters of a long line that are shown on each side of the fault.
const MARGIN: usize = 60;

/// A planning error at a place in the text. Generated syntax has no place, which reads as line 0.
pub(super) fn at(span: Span, message: impl Display) -> DataFusionError {
    placed(span.start.line, span.start.column, message)
}

pub(super) fn placed(line: u64, column: u64, message: impl Display) -> DataFusionError {
    DataFusionError::Plan(match line {
        0 => message.to_string(),
        _ => format!("{message} (line {line}, column {column})"),
    })
}

pub(super) fn unsupported(form: &(impl Spanned + Display)) -> DataFusionError {
    let text = excerpt(form);
    at(form.span(), format!("{} is not supported", text.trim()))
}

/// A message without the place at its end, and that place.
fn split_place(message: &str) -> Option<(&str, usize, usize)> {
    let (cause, place) = message.strip_suffix(')')?.rsplit_once(" (line ")?;
    let (line, column) = place.split_once(", column ")?;
    Some((cause, line.parse().ok()?, column.parse().ok()?))
}

/// What went wrong, without a place, and without DataFusion's lists of signatures and dumps of syntax.
pub(super) fn cause(error: &DataFusionError) -> String {
    let message = match error.iter().next().unwrap_or(error).find_root() {
        DataFusionError::Plan(message) => message.clone(),
        DataFusionError::NotImplemented(message) => {
            let form = message.split(['{', '(']).next().unwrap_or(message).trim();
            let form = form.trim_start_matches("Unsupported ast node in sqltorel: ");
            format!("not supported: {form}")
        }
        other => other.message().into_owned(),
    };
    let message = split_place(&message).map_or(&*message, |(cause, ..)| cause);
    match message.find("No function matches") {
        Some(start) => message[start..].lines().next().unwrap_or_default().into(),
        None => message.replace('\n', " "),
    }
}

/// Shortens an error and places it at `span`, unless it has a place or is the caller's own.
pub(super) fn locate(error: DataFusionError, span: Span) -> DataFusionError {
    match error.find_root() {
        DataFusionError::External(_) => error,
        DataFusionError::Plan(message) if split_place(message).is_some() => error,
        DataFusionError::Plan(message) if message.ends_with('^') => error,
        _ => at(span, cause(&error)),
    }
}

/// Shortens an error, and shows the line of `sql` at which it is placed.
pub(super) fn explain(error: DataFusionError, sql: &str) -> DataFusionError {
    let error = locate(error, Span::empty());
    if let DataFusionError::Plan(message) = error.find_root()
        && let Some((_, line, column)) = split_place(message)
        && let Some(text) = sql.lines().nth(line.saturating_sub(1))
        // A secret that is cut short no longer looks like one.
        && without_secrets(text) == text
    {
        let before = column.saturating_sub(1);
        let hidden = before.saturating_sub(MARGIN);
        let shown = text.chars().skip(hidden).take(2 * MARGIN);
        let shown: String = shown
            .map(|c| if c.is_control() { ' ' } else { c })
            .collect();
        let indent = " ".repeat(before - hidden);
        return DataFusionError::Plan(format!("{message}\n  {shown}\n  {indent}^"));
    }
    error
}

/// The start of a piece of SQL, to quote in an error.
pub(super) fn excerpt(sql: impl Display) -> String {
    let text = without_secrets(&sql.to_string());
    match text.char_indices().nth(LONGEST_EXCERPT) {
        Some((end, _)) => format!("{}...", &text[..end]),
        None => text,
    }
}
