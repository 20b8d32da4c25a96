//! Errors that are short and say where in the text the fault lies.

use std::fmt::Display;

use datafusion::common::DataFusionError;
use datafusion::sql::sqlparser::tokenizer::Span;

const LONGEST_EXCERPT: usize = 60;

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

/// Cuts DataFusion's lists of signatures and dumps of syntax from an error, and adds its place.
pub(super) fn shorten(error: DataFusionError) -> DataFusionError {
    let first = error.iter().next().unwrap_or(&error);
    let span = first.diagnostic().and_then(|diagnostic| diagnostic.span);
    let message = match first.find_root() {
        DataFusionError::Plan(message) => message.clone(),
        DataFusionError::NotImplemented(message) => {
            let form = message.split(['{', '(']).next().unwrap_or(message);
            format!(
                "not supported: {}",
                form.trim()
                    .trim_start_matches("Unsupported ast node in sqltorel: ")
            )
        }
        DataFusionError::External(_) => return error,
        other => other.message().into_owned(),
    };
    let message = match message.find("No function matches") {
        // The diagnostic names the column, where the message is long and speaks of wildcards.
        None if let Some(short) = first.diagnostic().filter(|_| message.contains("GROUP BY")) => {
            short.message.clone()
        }
        Some(start) => message[start..]
            .lines()
            .next()
            .unwrap_or_default()
            .to_owned(),
        None => message.replace('\n', " "),
    };
    let (line, column) = span.map_or((0, 0), |span| (span.start.line, span.start.column));
    placed(line, column, message)
}

/// The start of a piece of SQL, to quote in an error.
pub(super) fn excerpt(sql: impl Display) -> String {
    let text = sql.to_string();
    match text.char_indices().nth(LONGEST_EXCERPT) {
        Some((end, _)) => format!("{}...", &text[..end]),
        None => text,
    }
}
