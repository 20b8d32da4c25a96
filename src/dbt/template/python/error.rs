//! Evaluation errors with their positions, and the size limits of values.

use std::sync::Arc;

use super::Value;

/// The limits on the bytes in one string, and the items in one list.
pub(super) const MAX_TEXT: usize = 64 << 20;
pub(super) const MAX_ITEMS: usize = 2_000_000;

pub type Result<T> = std::result::Result<T, Box<EvalError>>;

/// Text that holds templates.
pub struct Source {
    /// The user's file. Empty for built-in macros, and for text that a template renders.
    pub path: String,
    pub package: String,
    pub text: Arc<str>,
    /// Whether `text` starts at the file's first line.
    pub is_whole_file: bool,
}

impl Source {
    /// Text from no file.
    pub fn unnamed(text: &str) -> Arc<Self> {
        Arc::new(Self {
            path: String::new(),
            package: String::new(),
            text: text.into(),
            is_whole_file: false,
        })
    }
}

/// A byte offset in a source.
pub struct SourcePos {
    pub source: Arc<Source>,
    pub at: usize,
}

pub enum EvalErrorKind {
    Error,
    Syntax,
    /// Raised on purpose, as by `exceptions.raise_compiler_error`.
    Raised,
    /// Jinja has no early exit, so `return` propagates as an error up to its macro's call.
    Return(Value),
}

pub struct EvalError {
    pub kind: EvalErrorKind,
    pub message: String,
    /// The engine's error, if a query of the template failed.
    pub source: Option<crate::Error>,
    /// Where it arose, then each call that led there.
    pub trace: Vec<SourcePos>,
    /// Whether the current template or macro has added its position to `trace` yet.
    pub has_position: bool,
}

impl EvalError {
    pub fn new(kind: EvalErrorKind, message: impl Into<String>) -> Box<Self> {
        Box::new(Self {
            kind,
            message: message.into(),
            source: None,
            trace: Vec::new(),
            has_position: false,
        })
    }

    pub fn error(message: impl Into<String>) -> Box<Self> {
        Self::new(EvalErrorKind::Error, message)
    }

    /// Records the position, unless a subexpression already has.
    pub fn at(mut self: Box<Self>, source: &Arc<Source>, at: usize) -> Box<Self> {
        if !std::mem::replace(&mut self.has_position, true) {
            let source = Arc::clone(source);
            self.trace.push(SourcePos { source, at });
        }
        self
    }
}

pub fn fail<T>(message: impl Into<String>) -> Result<T> {
    Err(EvalError::error(message))
}

pub fn check_size(bytes: usize) -> Result<()> {
    if bytes > MAX_TEXT {
        let limit = MAX_TEXT >> 20;
        return fail(format!(
            "this text is longer than {limit} MB; does it grow without end?"
        ));
    }
    Ok(())
}

pub fn check_length(items: usize) -> Result<()> {
    if items > MAX_ITEMS {
        return fail(format!(
            "this list has more than {MAX_ITEMS} items; does it grow without end?"
        ));
    }
    Ok(())
}
