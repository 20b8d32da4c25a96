//! The arguments of a call, matched to parameters by Python's rules.

use super::{EvalError, Name, Result, Value, fail};
use crate::dbt::template::did_you_mean;

#[derive(Clone, Default)]
pub struct Args {
    pub positional: Vec<Value>,
    pub named: Vec<(Name, Value)>,
}

impl Args {
    pub fn of(values: impl Into<Vec<Value>>) -> Self {
        Self {
            positional: values.into(),
            named: Vec::new(),
        }
    }

    /// Removes the argument that was passed by this name.
    pub fn take(&mut self, name: &'static str) -> Arg {
        let found = self.named.iter().position(|(key, _)| &**key == name);
        Arg {
            name,
            value: found.map(|index| self.named.remove(index).1),
        }
    }

    /// The arguments in the order of `parameters`. Any other is an error.
    pub fn bind<const N: usize>(mut self, parameters: [&'static str; N]) -> Result<[Arg; N]> {
        let count = self.positional.len();
        if count > N {
            return fail(format!(
                "this call takes at most {N} arguments, not {count}"
            ));
        }
        let mut positional = std::mem::take(&mut self.positional).into_iter();
        let bound = parameters.map(|name| match positional.next() {
            None => self.take(name),
            value => Arg { name, value },
        });
        match self.named.first() {
            None => Ok(bound),
            Some((name, _)) if parameters.contains(&&**name) => {
                fail(format!("the argument `{name}` is given twice"))
            }
            Some((name, _)) => fail(format!(
                "this call takes no argument `{name}`{}",
                did_you_mean(name, parameters)
            )),
        }
    }

    /// The only argument.
    pub fn one(self, parameter: &'static str) -> Result<Value> {
        let [only] = self.bind([parameter])?;
        only.value()
    }
}

/// What was passed for one parameter.
pub struct Arg {
    name: &'static str,
    pub value: Option<Value>,
}

impl Arg {
    pub fn value(&self) -> Result<Value> {
        let missing = || EvalError::error(format!("the argument `{}` is missing", self.name));
        self.value.clone().ok_or_else(missing)
    }

    /// The value, unless it is absent or none.
    pub fn given(&self) -> Option<&Value> {
        self.value.as_ref().filter(|value| !value.is_none())
    }

    pub fn or(&self, default: impl Into<Value>) -> Value {
        self.value.clone().unwrap_or_else(|| default.into())
    }

    pub fn or_none(&self) -> Value {
        self.or(Value::None)
    }

    pub fn is_true(&self) -> bool {
        self.value.as_ref().is_some_and(Value::is_true)
    }

    fn mistaken<T>(&self, wanted: &str) -> Result<T> {
        let found = self.value()?.defined()?.type_name();
        fail(format!(
            "the argument `{}` must be {wanted}, not {found}",
            self.name
        ))
    }

    pub fn text(&self) -> Result<&str> {
        let text = self.value.as_ref().and_then(Value::as_str);
        text.map_or_else(|| self.mistaken("text"), Ok)
    }

    pub fn optional_text(&self) -> Result<Option<&str>> {
        self.given().map(|_| self.text()).transpose()
    }

    pub fn int(&self) -> Result<i64> {
        let int = self.value.as_ref().and_then(Value::as_int);
        int.map_or_else(|| self.mistaken("a whole number"), Ok)
    }

    pub fn int_or(&self, default: i64) -> Result<i64> {
        self.given().map_or(Ok(default), |_| self.int())
    }

    /// A count. A negative one means zero.
    pub fn count_or(&self, default: usize) -> Result<usize> {
        self.given().map_or(Ok(default), |_| {
            Ok(usize::try_from(self.int()?).unwrap_or(0))
        })
    }

    /// A limit. A negative or absent one means no limit.
    pub fn limit(&self) -> Result<usize> {
        Ok(usize::try_from(self.int_or(-1)?).unwrap_or(usize::MAX))
    }

    pub fn items(&self) -> Result<Vec<Value>> {
        self.value()?.to_vec()
    }
}
