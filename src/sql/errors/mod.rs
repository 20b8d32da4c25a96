//! Errors that are short and say where in the text the fault lies.

pub(crate) mod secrets;

use std::error::Error;
use std::fmt::{self, Display};

use datafusion::arrow::datatypes::DataType;
use datafusion::common::DataFusionError::{self, External, Internal, NotImplemented, Plan};
use datafusion::sql::sqlparser::ast::Spanned;
use datafusion::sql::sqlparser::tokenizer::Span;

use secrets::without_secrets;

const MAX_EXCERPT: usize = 60;
/// Characters of a long line that are shown on each side of the fault.
const MARGIN: usize = 60;

/// A line and a column of the SQL text, both from 1.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) struct Position {
    pub line: usize,
    pub column: usize,
}

impl Position {
    /// Where `error` lies, unless it is in another text, such as a view's.
    pub fn of(error: &DataFusionError) -> Option<Self> {
        SqlError::of(error)?.position
    }

    /// Generated syntax has none, which sqlparser writes as line 0.
    fn at(span: Span) -> Option<Self> {
        let (line, column) = (span.start.line as usize, span.start.column as usize);
        (line > 0).then_some(Self { line, column })
    }

    /// What `message` says before and after this position.
    pub fn split(self, message: &str) -> Option<(&str, &str)> {
        message.rsplit_once(&format!(" {self}"))
    }

    /// `error` as one at this position, which its message names already.
    pub fn attach(self, error: DataFusionError) -> DataFusionError {
        SqlError::wrap(Some(self), None, error)
    }
}

impl Display for Position {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "(line {}, column {})", self.line, self.column)
    }
}

/// A mistake that a source file's change may explain, so that the engine acts on it.
#[derive(Debug, Clone)]
pub(crate) enum Mistake {
    /// The parts of a name that nothing in scope has.
    UnknownName(Vec<String>),
    /// A value of this type is used as text: given to a function of text, or compared with `''`.
    UsedAsText(DataType),
    /// Other text cannot be cast to this type.
    BadText(DataType),
}

impl Mistake {
    pub fn of(error: &DataFusionError) -> Option<&Self> {
        SqlError::of(error)?.mistake.as_ref()
    }

    pub(super) fn attach(self, error: DataFusionError) -> DataFusionError {
        SqlError::wrap(Position::of(&error), Some(self), error)
    }
}

/// An error in our own words. `find_root` gives `error`, which has the kind and the whole message.
#[derive(Debug, thiserror::Error)]
#[error("{}", .error.message())]
struct SqlError {
    position: Option<Position>,
    mistake: Option<Mistake>,
    #[source]
    error: DataFusionError,
}

impl SqlError {
    fn wrap(
        position: Option<Position>,
        mistake: Option<Mistake>,
        error: DataFusionError,
    ) -> DataFusionError {
        External(Box::new(Self {
            position,
            mistake,
            error,
        }))
    }

    fn of(error: &DataFusionError) -> Option<&Self> {
        external(error)?.downcast_ref()
    }
}

/// The outermost error within `error` that is not DataFusion's: a [`SqlError`], or the caller's own.
fn external(error: &DataFusionError) -> Option<&(dyn Error + Send + Sync + 'static)> {
    let mut chain = std::iter::successors(Some(error as &dyn Error), |it| (*it).source());
    chain.find_map(|it| match it.downcast_ref::<DataFusionError>()? {
        External(inner) => Some(&**inner),
        _ => None,
    })
}

/// A variant of `DataFusionError` that holds a message.
type Kind = fn(String) -> DataFusionError;

fn kind(error: &DataFusionError) -> Kind {
    match error.find_root() {
        NotImplemented(_) => NotImplemented,
        Internal(_) => Internal,
        _ => Plan,
    }
}

fn new(kind: Kind, mistake: Option<Mistake>, span: Span, cause: impl Display) -> DataFusionError {
    let position = Position::at(span);
    let error = kind(position.map_or_else(|| cause.to_string(), |at| format!("{cause} {at}")));
    SqlError::wrap(position, mistake, error)
}

/// A mistake in the SQL.
pub(super) fn at(span: Span, message: impl Display) -> DataFusionError {
    new(Plan, None, span, message)
}

/// Valid SQL that we do not implement.
pub(super) fn unsupported_at(span: Span, message: impl Display) -> DataFusionError {
    new(NotImplemented, None, span, message)
}

pub(super) fn unsupported(form: &(impl Spanned + Display)) -> DataFusionError {
    let text = excerpt(form);
    unsupported_at(form.span(), format!("{} is not supported", text.trim()))
}

/// Like DataFusion's `not_impl_err!`, but [`locate`] keeps the message whole.
macro_rules! unsupported_err {
    ($($message:tt)*) => {
        Err($crate::sql::errors::unsupported_at(
            datafusion::sql::sqlparser::tokenizer::Span::empty(),
            format!($($message)*),
        ))
    };
}
pub(super) use unsupported_err;

/// The message of the innermost error, without DataFusion's request to report an internal one.
fn root_message(error: &DataFusionError) -> String {
    match error.find_root() {
        Internal(message) => message.clone(),
        other => other.message().into_owned(),
    }
}

/// What went wrong, without a position, and without DataFusion's lists of signatures and dumps of syntax.
pub(super) fn cause(error: &DataFusionError) -> String {
    let error = error.iter().next().unwrap_or(error);
    let message = root_message(error);
    let cause = match SqlError::of(error) {
        Some(own) => own.position.and_then(|at| Some(at.split(&message)?.0)),
        None if matches!(error.find_root(), NotImplemented(_)) => {
            let form = message.split(['{', '(']).next().unwrap_or_default().trim();
            let form = form.trim_start_matches("Unsupported ast node in sqltorel: ");
            return format!("not supported: {form}").replace('\n', " ");
        }
        None => (message.find("No function matches")).and_then(|at| message[at..].lines().next()),
    };
    cause.unwrap_or(&message).replace('\n', " ")
}

/// Shortens an error and places it at `span`, unless it has a position or is the caller's own.
pub(super) fn locate(error: DataFusionError, span: Span) -> DataFusionError {
    match external(&error).map(|it| it.downcast_ref::<SqlError>()) {
        None | Some(Some(SqlError { position: None, .. })) => new(
            kind(&error),
            Mistake::of(&error).cloned(),
            span,
            cause(&error),
        ),
        _ => error,
    }
}

/// Shortens an error, and shows the line of `sql` at which it lies.
pub(super) fn explain(error: DataFusionError, sql: &str) -> DataFusionError {
    let error = locate(error, Span::empty());
    if let Some(position) = Position::of(&error)
        && let Some(text) = sql.lines().nth(position.line - 1)
        && without_secrets(text) == text
    {
        let before = position.column.saturating_sub(1);
        let hidden = before.saturating_sub(MARGIN);
        let shown = text.chars().skip(hidden).take(2 * MARGIN);
        let shown: String = shown
            .map(|c| if c.is_control() { ' ' } else { c })
            .collect();
        let (message, indent) = (root_message(&error), " ".repeat(before - hidden));
        let shown = kind(&error)(format!("{message}\n  {shown}\n  {indent}^"));
        return SqlError::wrap(Some(position), Mistake::of(&error).cloned(), shown);
    }
    error
}

/// The start of a piece of SQL, to quote in an error.
pub(super) fn excerpt(sql: impl Display) -> String {
    let text = without_secrets(&sql.to_string());
    match text.char_indices().nth(MAX_EXCERPT) {
        Some((end, _)) => format!("{}...", &text[..end]),
        None => text,
    }
}
