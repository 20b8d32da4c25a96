//! Python's values, as far as templates can reach them.
//!
//! dbt's macros are Python programs in Jinja's syntax: they append to lists, format with `%`, add
//! a `timedelta` to a date, and put the printed result into SQL. So values here behave and print
//! as Python's do.

mod args;
mod collections;
pub mod datetime;
mod error;
pub mod format;
pub mod itertools;
pub mod json;
pub mod number;
mod object;
mod operators;
mod print;
pub mod re;
pub mod strings;
mod value;
pub mod yaml;

pub use args::{Arg, Args};
pub use collections::{sorted, update};
pub use error::{
    EvalError, EvalErrorKind, Result, Source, SourcePos, check_length, check_size, fail,
};
pub use object::{Interpreter, Module, Object, function};
pub use operators::Operator;
pub use value::{DictKey, Entries, Iter, Name, SafeDrop, Value};
