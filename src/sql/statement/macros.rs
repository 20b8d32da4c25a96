//! DuckDB's scalar macros, which are expanded in the syntax before names are bound.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::ControlFlow;

use datafusion::common::{Result, plan_err};
use datafusion::sql::sqlparser::ast::{
    Expr, Function, FunctionArg, FunctionArgExpr, FunctionArguments, Ident, Visit, VisitMut,
    visit_expressions, visit_expressions_mut,
};
use serde::{Deserialize, Serialize};

use crate::sql::{depth, parse, syntax};

const MOST_NESTED: usize = 12;
const MOST_PARTS: usize = 200_000;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Macro {
    /// Lower-case names, each with the text of its default.
    pub(super) parameters: Vec<(String, Option<String>)>,
    pub(super) body: String,
}

/// By lower-case name.
pub(crate) type Macros = BTreeMap<String, Macro>;

/// Replaces each call of one of `macros`.
pub(super) fn expand(node: &mut impl VisitMut, macros: &Macros) -> Result<()> {
    Expansion { macros, parts: 0 }.within(node, 0)
}

/// Adds to `found` the lower-case names of the functions that `node` calls, by itself or through `macros`.
#[recursive::recursive]
pub(super) fn calls(node: &impl Visit, macros: &Macros, found: &mut BTreeSet<String>) {
    let mut names = Vec::new();
    let _ = visit_expressions(node, |expr| {
        if let Expr::Function(call) = expr {
            names.extend(syntax::parts(&call.name).pop());
        }
        ControlFlow::<()>::Continue(())
    });
    for name in names.iter().map(|it| it.value.to_lowercase()) {
        let called = macros.get(&name);
        if let Some(called) = called.filter(|_| !found.contains(&name)) {
            found.insert(name.clone());
            let defaults = called.parameters.iter().flat_map(|it| &it.1);
            for part in defaults
                .chain([&called.body])
                .flat_map(|it| parse::expr(it))
            {
                calls(&part, macros, found);
            }
        }
        found.insert(name);
    }
}

struct Expansion<'a> {
    macros: &'a Macros,
    /// How many parts of bodies and arguments have been copied.
    parts: usize,
}

impl Expansion<'_> {
    /// `nested` counts the macros around `node`.
    fn within(&mut self, node: &mut impl VisitMut, nested: usize) -> Result<()> {
        let macros = self.macros;
        syntax::outcome(visit_expressions_mut(node, |expr| {
            if let Expr::Function(call) = expr
                && let Some(name) = syntax::parts(&call.name).pop()
                && let Some((name, definition)) = macros.get_key_value(&name.value.to_lowercase())
            {
                let value = self.call(name, definition, call, nested);
                return syntax::flow(value.map(|value| *expr = value));
            }
            ControlFlow::Continue(())
        }))?;
        depth::limit_syntax(node)
    }

    fn count(&mut self, copy: &Expr, name: &str) -> Result<()> {
        let _ = visit_expressions(copy, |_| {
            self.parts += 1;
            ControlFlow::<()>::Continue(())
        });
        if self.parts > MOST_PARTS {
            return plan_err!(
                "macros such as {name} expand to more than {MOST_PARTS} parts; compute inner calls in a subquery"
            );
        }
        Ok(())
    }

    fn call(&mut self, name: &str, called: &Macro, call: &Function, nested: usize) -> Result<Expr> {
        if nested == MOST_NESTED {
            return plan_err!("the macro {name} calls itself, or macros nest too deeply");
        }
        let arguments = called.arguments(name, call)?;
        let mut body = parse::expr(&called.body)?;
        self.count(&body, name)?;
        self.within(&mut body, nested + 1)?;
        syntax::outcome(visit_expressions_mut(&mut body, |expr| {
            let Some([word, fields @ ..]) = syntax::name_parts(expr) else {
                return ControlFlow::Continue(());
            };
            let Some(value) = arguments.get(&word.value.to_lowercase()) else {
                return ControlFlow::Continue(());
            };
            syntax::flow(self.count(value, name))?;
            let field =
                |owner, name: &Ident| syntax::call("__field", [owner, syntax::text(&name.value)]);
            *expr = match fields {
                [] => Expr::Nested(Box::new(value.clone())),
                _ => fields.iter().fold(value.clone(), field),
            };
            ControlFlow::Continue(())
        }))?;
        Ok(Expr::Nested(Box::new(body)))
    }
}

impl Macro {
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
