//! Computes expressions.

use std::sync::Arc;

use super::ast::{Argument, Expr, ExprKind};
use super::calls::Closure;
use super::loops::Loop;
use super::render::{Renderer, Site};
use super::{filters, predicates};
use crate::dbt::template::python::{
    Args, Entries, Interpreter, Name, Result, Value, fail, strings,
};

impl Renderer<'_> {
    #[recursive::recursive]
    pub(super) fn evaluate(&mut self, site: &Site, expr: &Expr) -> Result<Value> {
        (self.compute(site, &expr.kind)).map_err(|fault| fault.at(&site.source, expr.at))
    }

    fn each(&mut self, site: &Site, exprs: &[Expr]) -> Result<Vec<Value>> {
        exprs.iter().map(|it| self.evaluate(site, it)).collect()
    }

    /// Evaluates the operand of an attribute access, index or slice.
    fn owner(&mut self, site: &Site, expr: &Expr) -> Result<Value> {
        let value = self.evaluate(site, expr)?;
        if !self.is_lenient {
            value.defined()?;
        }
        Ok(value)
    }

    fn compute(&mut self, site: &Site, kind: &ExprKind) -> Result<Value> {
        let made = match kind {
            ExprKind::Constant(value) => return Ok(value.clone()),
            ExprKind::Name(name) => return Ok(self.get(site, name)),
            ExprKind::Attribute(owner, name) => {
                let owner = self.owner(site, owner)?;
                return self.attribute(&owner, name);
            }
            ExprKind::Item(owner, key) => {
                let owner = self.owner(site, owner)?;
                return Ok(owner.subscript(&self.evaluate(site, key)?));
            }
            ExprKind::And(left, right) | ExprKind::Or(left, right) => {
                let left = self.evaluate(site, left)?;
                return match left.is_true() == matches!(kind, ExprKind::Or(..)) {
                    true => Ok(left),
                    false => self.evaluate(site, right),
                };
            }
            ExprKind::Conditional(condition, then, otherwise) => {
                return match (self.evaluate(site, condition)?.is_true(), otherwise) {
                    (true, _) => self.evaluate(site, then),
                    (false, Some(otherwise)) => self.evaluate(site, otherwise),
                    (false, None) => Ok(Value::undefined(|| "this `if` has no `else`".to_owned())),
                };
            }
            ExprKind::List(items) => self.each(site, items)?.into(),
            ExprKind::Tuple(items) => Value::tuple(self.each(site, items)?),
            ExprKind::Dict(pairs) => {
                let entries = Entries::default();
                for (key, value) in pairs {
                    entries.insert(self.evaluate(site, key)?, self.evaluate(site, value)?)?;
                }
                Value::Dict(Arc::new(entries))
            }
            ExprKind::Slice(owner, bounds) => self.slice(site, owner, bounds)?,
            ExprKind::Call(callee, arguments) => return self.call_expr(site, callee, arguments),
            ExprKind::Filter(value, name, arguments) => {
                let (value, args) = (
                    self.evaluate(site, value)?,
                    self.arguments(site, arguments)?,
                );
                // A list's filter counts its own steps.
                self.spend(value.as_str().map_or(0, |text| text.len() / 1024))?;
                filters::apply(self, name, value, args)?
            }
            ExprKind::Test(value, name, arguments) => {
                let (value, args) = (
                    self.evaluate(site, value)?,
                    self.arguments(site, arguments)?,
                );
                predicates::apply(name, &value, args)?.into()
            }
            ExprKind::Not(value) => (!self.evaluate(site, value)?.is_true()).into(),
            ExprKind::Negative(value) => self.evaluate(site, value)?.negate()?,
            ExprKind::Binary(left, operator, right) => {
                (self.evaluate(site, left)?).operate(*operator, &self.evaluate(site, right)?)?
            }
            ExprKind::Compare(first, rest) => self.comparisons(site, first, rest)?.into(),
            ExprKind::Concat(parts) => strings::join(&self.each(site, parts)?, "")?.into(),
            ExprKind::Block(body) => self.capture(site.clone(), body)?.text.into(),
            ExprKind::Caller(body) => {
                Value::object(Closure::within(site.clone(), Arc::clone(body)))
            }
        };
        self.made(made)
    }

    fn attribute(&mut self, owner: &Value, name: &Name) -> Result<Value> {
        if let Some(state) = owner.downcast::<Loop>() {
            state.prepare(self, name)?;
        }
        Ok(owner.dot(name))
    }

    fn slice(&mut self, site: &Site, owner: &Expr, bounds: &[Option<Expr>; 3]) -> Result<Value> {
        let (owner, mut values) = (self.owner(site, owner)?, [const { Value::None }; 3]);
        for (value, bound) in values.iter_mut().zip(bounds) {
            if let Some(bound) = bound {
                *value = self.evaluate(site, bound)?;
            }
        }
        match owner.is_undefined() {
            true => Ok(owner),
            false => owner.slice(values),
        }
    }

    fn comparisons(&mut self, site: &Site, first: &Expr, rest: &[(&str, Expr)]) -> Result<bool> {
        let mut left = self.evaluate(site, first)?;
        for (symbol, right) in rest {
            let right = self.evaluate(site, right)?;
            self.spend(match symbol.ends_with("in") {
                true => cost_of_search(&right),
                false => cost_of_search(&left).min(cost_of_search(&right)),
            })?;
            if !predicates::compare(symbol, &left, &right)? {
                return Ok(false);
            }
            left = right;
        }
        Ok(true)
    }

    fn call_expr(&mut self, site: &Site, callee: &Expr, arguments: &[Argument]) -> Result<Value> {
        let callee = match &callee.kind {
            ExprKind::Attribute(owner, name) => {
                let owner = self.owner(site, owner)?;
                if owner.has_method(name) {
                    let args = self.arguments(site, arguments)?;
                    self.spend(cost_of_method(&owner, name, &args))?;
                    let result = owner.call_method(self, name, args)?;
                    self.memory.note(&owner)?;
                    // `get` returns an existing value, so it allocates nothing.
                    return if &**name == "get" {
                        Ok(result)
                    } else {
                        self.made(result)
                    };
                }
                self.attribute(&owner, name)?
            }
            _ => self.evaluate(site, callee)?,
        };
        let args = self.arguments(site, arguments)?;
        let result = self.call(&callee, args)?;
        self.made(result)
    }

    fn arguments(&mut self, site: &Site, arguments: &[Argument]) -> Result<Args> {
        let mut args = Args::default();
        for argument in arguments {
            match argument {
                Argument::Positional(expr) => args.positional.push(self.evaluate(site, expr)?),
                Argument::Named(name, expr) => {
                    args.named.push((name.clone(), self.evaluate(site, expr)?));
                }
                Argument::Spread(expr) => {
                    args.positional.extend(self.evaluate(site, expr)?.to_vec()?);
                }
                Argument::SpreadNamed(expr) => {
                    let value = self.evaluate(site, expr)?;
                    let Some(pairs) = value.defined()?.pairs() else {
                        return fail(format!("`**` needs a dict, not {}", value.type_name()));
                    };
                    let named = pairs
                        .into_iter()
                        .map(|(key, it)| (key.to_string().into(), it));
                    args.named.extend(named);
                }
            }
        }
        Ok(args)
    }
}

fn cost_of_search(within: &Value) -> usize {
    match within {
        Value::Str(text) => text.len() / 1024,
        Value::List(_) | Value::Tuple(_) => within.len().unwrap_or(0) / 32,
        _ => 0,
    }
}

/// The steps that a method call costs. Appending text costs more, since the list keeps it, which bounds memory.
fn cost_of_method(owner: &Value, name: &str, args: &Args) -> usize {
    let texts = args.positional.iter().filter_map(Value::as_str);
    match name {
        "append" | "add" => texts.map(|text| text.len() / 16).sum(),
        "pop" | "extend" => 0,
        _ => cost_of_search(owner),
    }
}
