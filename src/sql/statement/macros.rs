//! DuckDB's scalar macros, which are expanded in the syntax before names are bound.

use std::collections::BTreeMap;
use std::ops::ControlFlow;

use datafusion::common::{Result, plan_err};
use datafusion::sql::sqlparser::ast::{
    Expr, Function, FunctionArg, FunctionArgExpr, FunctionArguments, VisitMut,
    visit_expressions_mut,
};
use serde::{Deserialize, Serialize};

use crate::sql::{depth, parse, syntax};

const MOST_NESTED: usize = 12;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Macro {
    /// Lower-case names, each with the text of its default.
    pub(super) parameters: Vec<(String, Option<String>)>,
    pub(super) body: String,
}

/// By lower-case name.
pub(crate) type Macros = BTreeMap<String, Macro>;

/// Replaces each call of one of `macros`. `nested` counts the macros around `node`.
pub(super) fn expand(node: &mut impl VisitMut, macros: &Macros, nested: usize) -> Result<()> {
    let failure = visit_expressions_mut(node, |expr| {
        if let Expr::Function(call) = expr
            && let Some(name) = syntax::parts(&call.name).pop()
            && let Some((name, definition)) = macros.get_key_value(&name.value.to_lowercase())
        {
            match definition.call(name, call, macros, nested) {
                Ok(value) => *expr = value,
                Err(error) => return ControlFlow::Break(error),
            }
        }
        ControlFlow::Continue(())
    });
    failure.break_value().map_or(Ok(()), Err)?;
    depth::limit_syntax(node)
}

impl Macro {
    fn call(&self, name: &str, call: &Function, macros: &Macros, nested: usize) -> Result<Expr> {
        if nested == MOST_NESTED {
            return plan_err!("the macro {name} calls itself, or macros nest too deeply");
        }
        let arguments = self.arguments(name, call)?;
        let value = |word: &str| Some(Box::new(arguments.get(&word.to_lowercase())?.clone()));
        let mut body = parse::expr(&self.body)?;
        expand(&mut body, macros, nested + 1)?;
        let _ = visit_expressions_mut(&mut body, |expr| {
            match expr {
                Expr::Identifier(word) if let Some(value) = value(&word.value) => {
                    *expr = Expr::Nested(value);
                }
                Expr::CompoundIdentifier(parts)
                    if let Some(value) = parts.first().and_then(|word| value(&word.value)) =>
                {
                    let fields = parts.iter().skip(1).map(|name| syntax::text(&name.value));
                    *expr =
                        fields.fold(*value, |owner, name| syntax::call("__field", [owner, name]));
                }
                _ => {}
            }
            ControlFlow::<()>::Continue(())
        });
        Ok(Expr::Nested(Box::new(body)))
    }

    /// The value of each parameter.
    fn arguments(&self, name: &str, call: &Function) -> Result<BTreeMap<String, Expr>> {
        let misuse = || {
            let names: Vec<_> = self.parameters.iter().map(|it| it.0.as_str()).collect();
            plan_err!("the macro is called as {name}({})", names.join(", "))
        };
        let FunctionArguments::List(list) = &call.args else {
            return misuse();
        };
        let is_plain = list.duplicate_treatment.is_none() && list.clauses.is_empty();
        if !is_plain || call.over.is_some() || call.filter.is_some() {
            return misuse();
        }
        let mut values = BTreeMap::new();
        for (position, argument) in list.args.iter().enumerate() {
            let (parameter, value) = match argument {
                FunctionArg::Unnamed(FunctionArgExpr::Expr(value)) => {
                    (self.parameters.get(position), value)
                }
                FunctionArg::Named {
                    name,
                    arg: FunctionArgExpr::Expr(value),
                    ..
                } => {
                    let mut parameters = self.parameters.iter();
                    let found = parameters.find(|it| it.0 == name.value.to_lowercase());
                    (found, value)
                }
                _ => return misuse(),
            };
            if parameter.is_none_or(|it| values.insert(it.0.clone(), value.clone()).is_some()) {
                return misuse();
            }
        }
        for (parameter, default) in &self.parameters {
            match default {
                _ if values.contains_key(parameter) => {}
                Some(text) => drop(values.insert(parameter.clone(), parse::expr(text)?)),
                None => return misuse(),
            }
        }
        Ok(values)
    }
}
