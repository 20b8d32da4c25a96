//! The functions that Jinja itself defines.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};

use crate::dbt::template::python::{
    Args, Entries, Interpreter, Object, Result, SafeDrop, Value, fail, function, update,
};

pub const FUNCTIONS: [&str; 5] = ["range", "dict", "namespace", "cycler", "joiner"];

/// The limit of Jinja's sandbox, which dbt uses.
const MAX_RANGE: usize = 100_000;

pub(super) fn get(name: &str) -> Option<Value> {
    let entries = |args| {
        let entries = Entries::default();
        update(&entries, args).map(|()| entries)
    };
    Some(match name {
        "range" => function(|_, args| range(args)),
        "dict" => function(move |_, args| Ok(Value::Dict(Arc::new(entries(args)?)))),
        "namespace" => function(move |_, args| Ok(Value::object(Namespace(entries(args)?)))),
        "cycler" => function(|_, args| {
            Ok(Value::object(Cycler(
                Value::tuple(args.positional),
                0.into(),
            )))
        }),
        "joiner" => function(|_, args| {
            let (separator, is_used) = (
                SafeDrop(args.bind(["sep"])?[0].or(", ")),
                AtomicBool::new(false),
            );
            Ok(function(move |_, _| match is_used.swap(true, Relaxed) {
                true => Ok(Value::clone(&separator)),
                false => Ok("".into()),
            }))
        }),
        _ => return None,
    })
}

fn range(args: Args) -> Result<Value> {
    let [first, second, step] = args.bind(["start", "stop", "step"])?;
    let (start, stop) = match second.value {
        Some(_) => (first.int()?, second.int()?),
        None => (0, first.int()?),
    };
    let step = step.int_or(1)?;
    if step == 0 {
        return fail("the step of range() cannot be zero");
    }
    let numbers = std::iter::successors(Some(start), |at| at.checked_add(step));
    let numbers = numbers.take_while(|at| if step > 0 { *at < stop } else { *at > stop });
    let numbers = Value::list(numbers.take(MAX_RANGE + 1));
    match numbers.len() > Some(MAX_RANGE) {
        true => fail(format!(
            "range() gives at most {MAX_RANGE} numbers, as in dbt"
        )),
        false => Ok(numbers),
    }
}

/// The one value whose attributes `{% set %}` can change, and so carry out of a loop.
pub(super) struct Namespace(pub Entries);

impl Object for Namespace {
    fn type_name(&self) -> &'static str {
        "the namespace"
    }

    fn attribute(&self, name: &str) -> Option<Value> {
        self.0.get(&name.into())
    }

    fn attributes(&self) -> Vec<String> {
        self.0.keys().iter().map(Value::to_string).collect()
    }
}

/// The items, and the index of the next one.
struct Cycler(Value, AtomicUsize);

impl Cycler {
    fn at(&self, turn: usize) -> Value {
        let index = self.0.len().and_then(|len| turn.checked_rem(len));
        index.and_then(|index| self.0.item(&index.into())).into()
    }
}

impl Object for Cycler {
    fn type_name(&self) -> &'static str {
        "a cycler"
    }

    fn attribute(&self, name: &str) -> Option<Value> {
        (name == "current").then(|| self.at(self.1.load(Relaxed)))
    }

    fn methods(&self) -> &'static str {
        "next reset"
    }

    fn call_method(&self, _: &mut dyn Interpreter, name: &str, _: Args) -> Result<Value> {
        if name == "next" {
            return Ok(self.at(self.1.fetch_add(1, Relaxed)));
        }
        self.1.store(0, Relaxed);
        Ok(Value::None)
    }
}
