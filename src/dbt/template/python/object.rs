//! The trait for objects beyond Python's basic types, and attribute lookup for all values.

use std::any::Any;
use std::cmp::Ordering;

use super::{
    Args, Iter, Name, Operator, Result, SafeDrop, Value, collections, fail, number, strings,
};

/// What a callable value may ask of the evaluator that called it.
pub trait Interpreter {
    fn call(&mut self, callee: &Value, args: Args) -> Result<Value>;
    /// Renders text that a template has made or been given. `name` stands for it in messages.
    fn render(&mut self, name: &str, text: &str) -> Result<String>;
    /// What `datetime.now()` gives.
    fn now(&self) -> chrono::DateTime<chrono::Utc>;
}

/// An instance of a Python class. Each default method means that the class does not support that operation.
pub trait Object: Any + Send + Sync {
    /// With an article, for messages: `a relation`.
    fn type_name(&self) -> &'static str;

    fn text(&self) -> String {
        format!("<{}>", self.type_name())
    }

    /// How it prints inside a list.
    fn repr(&self) -> String {
        self.text()
    }

    fn is_true(&self) -> bool {
        self.len() != Some(0)
    }

    fn attribute(&self, _name: &str) -> Option<Value> {
        None
    }

    /// The attributes that are suggested in place of a misspelt one.
    fn attributes(&self) -> Vec<String> {
        Vec::new()
    }

    /// The names that [`Self::call_method`] accepts, separated by spaces.
    fn methods(&self) -> &'static str {
        ""
    }

    /// A mapping's `get(key, default)`, for [`Self::call_method`] to use.
    fn get_item(&self, args: Args) -> Result<Value> {
        let [key, default] = args.bind(["key", "default"])?;
        let found = self.item(&key.value()?);
        Ok(found.unwrap_or_else(|| default.or_none()))
    }

    fn call_method(&self, _: &mut dyn Interpreter, name: &str, _: Args) -> Result<Value> {
        fail(format!("{} has no method `{name}`", self.type_name()))
    }

    fn is_callable(&self) -> bool {
        false
    }

    fn call(&self, _: &mut dyn Interpreter, _: Args) -> Result<Value> {
        fail(format!("{} cannot be called", self.type_name()))
    }

    fn is_mapping(&self) -> bool {
        false
    }

    /// Its keys and values, if a dict can be made of it.
    fn pairs(&self) -> Option<Vec<(Value, Value)>> {
        None
    }

    fn item(&self, _key: &Value) -> Option<Value> {
        None
    }

    fn len(&self) -> Option<usize> {
        None
    }

    fn iter(&self) -> Option<Iter> {
        None
    }

    fn compare(&self, _other: &Value) -> Option<Ordering> {
        None
    }

    fn equals(&self, other: &Value) -> bool {
        self.compare(other) == Some(Ordering::Equal)
    }

    /// `self <operator> other`.
    fn operate(&self, _operator: Operator, _other: &Value) -> Option<Result<Value>> {
        None
    }
}

type Body = dyn Fn(&mut dyn Interpreter, Args) -> Result<Value> + Send + Sync;

struct Function(Box<Body>);

impl Object for Function {
    fn type_name(&self) -> &'static str {
        "a function"
    }

    fn is_callable(&self) -> bool {
        true
    }

    fn call(&self, interpreter: &mut dyn Interpreter, args: Args) -> Result<Value> {
        (self.0)(interpreter, args)
    }
}

pub fn function(
    body: impl Fn(&mut dyn Interpreter, Args) -> Result<Value> + Send + Sync + 'static,
) -> Value {
    Value::object(Function(Box::new(body)))
}

/// A module or class: functions and constants by name.
pub struct Module {
    /// Separated by spaces.
    pub functions: &'static str,
    pub call: fn(&mut dyn Interpreter, &str, Args) -> Result<Value>,
    pub constant: fn(&str) -> Option<Value>,
    /// The function that calling the class itself runs.
    pub constructor: Option<&'static str>,
}

impl Object for Module {
    fn type_name(&self) -> &'static str {
        "this module"
    }

    fn attribute(&self, name: &str) -> Option<Value> {
        (self.constant)(name)
    }

    fn methods(&self) -> &'static str {
        self.functions
    }

    fn call_method(&self, run: &mut dyn Interpreter, name: &str, args: Args) -> Result<Value> {
        (self.call)(run, name, args)
    }

    fn is_callable(&self) -> bool {
        self.constructor.is_some()
    }

    fn call(&self, run: &mut dyn Interpreter, args: Args) -> Result<Value> {
        match self.constructor {
            Some(name) => (self.call)(run, name, args),
            None => fail("a module cannot be called"),
        }
    }
}

impl Value {
    fn methods(&self) -> &'static str {
        match self {
            Self::Str(_) => strings::METHODS,
            Self::List(_) => collections::LIST_METHODS,
            Self::Tuple(_) => collections::TUPLE_METHODS,
            Self::Dict(_) => collections::DICT_METHODS,
            Self::Set(_) => collections::SET_METHODS,
            Self::Int(_) | Self::Float(_) | Self::Decimal(_) => number::METHODS,
            Self::Object(object) => object.methods(),
            Self::Undefined(_) | Self::None | Self::Bool(_) => "",
        }
    }

    pub fn has_method(&self, name: &str) -> bool {
        let methods = self.methods();
        !methods.is_empty() && methods.split(' ').any(|method| method == name)
    }

    /// Calls a method that it [has](Self::has_method).
    pub fn call_method(&self, run: &mut dyn Interpreter, name: &str, args: Args) -> Result<Value> {
        match self {
            Self::Str(text) => strings::call(text, name, args),
            Self::List(items) | Self::Tuple(items) => collections::of_list(run, items, name, args),
            Self::Dict(entries) => collections::of_dict(entries, name, args),
            Self::Set(entries) => collections::of_set(entries, name, args),
            Self::Object(object) => object.call_method(run, name, args),
            other => number::call(other, name, args),
        }
    }

    pub fn pairs(&self) -> Option<Vec<(Value, Value)>> {
        match self {
            Self::Dict(entries) => Some(entries.pairs()),
            Self::Object(object) => object.pairs(),
            _ => None,
        }
    }

    /// Python's `getattr`.
    pub fn attribute(&self, name: &Name) -> Option<Value> {
        if self.has_method(name) {
            let (owner, name) = (SafeDrop(self.clone()), name.clone());
            return Some(function(move |run, args| {
                owner.call_method(run, &name, args)
            }));
        }
        match self {
            Self::Object(object) => object.attribute(name),
            _ => None,
        }
    }

    /// Jinja's `value.name`: an attribute, or else an item.
    pub fn dot(&self, name: &Name) -> Value {
        let key = Self::Str(name.clone());
        let found = self.attribute(name).or_else(|| self.item(&key));
        found.unwrap_or_else(|| self.lacking(key))
    }

    /// Jinja's `value[key]`: an item, or else an attribute.
    pub fn subscript(&self, key: &Value) -> Value {
        let found = self.item(key).or_else(|| match key {
            Self::Str(name) => self.attribute(name),
            _ => None,
        });
        found.unwrap_or_else(|| self.lacking(key.clone()))
    }

    /// Everything that may follow a dot.
    pub(super) fn members(&self) -> Vec<String> {
        let mut names = match self {
            Self::Dict(entries) => entries.keys().iter().map(Value::to_string).collect(),
            Self::Object(object) => object.attributes(),
            _ => Vec::new(),
        };
        names.extend(self.methods().split_whitespace().map(str::to_owned));
        names
    }
}
