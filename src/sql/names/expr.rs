//! Binds the names in expressions.

use std::ops::ControlFlow;

use datafusion::common::{DataFusionError, Result};
use datafusion::sql::sqlparser::ast::{
    AccessExpr, Expr, Function, Ident, Query, VisitMut, VisitorMut, WindowType,
};

use super::Binder;
use super::scope::{Column, same};
use crate::sql::syntax;

impl Binder<'_> {
    /// Binds every expression in `node`.
    pub(super) fn exprs(&mut self, node: &mut impl VisitMut) -> Result<()> {
        let mut visitor = Exprs {
            binder: self,
            subqueries: 0,
            aggregates: 0,
            parameters: Vec::new(),
        };
        syntax::outcome(node.visit(&mut visitor))
    }

    /// The column or output that `parts` starts with, and how many parts name it.
    pub(super) fn lookup(&self, parts: &[Ident], in_aggregate: bool) -> Result<(&Column, usize)> {
        let scope = &self.scope;
        let output = parts.first().and_then(|name| scope.output(name));
        match (scope.column(parts), output) {
            // After grouping, a column that is not a key is gone, and its name means the output.
            (Ok(Some((column, 1))), Some(output))
                if !in_aggregate
                    && scope
                        .groups
                        .as_ref()
                        .is_some_and(|keys| !keys.contains(&column.value)) =>
            {
                return Ok((output, 1));
            }
            (Ok(Some(found)), _) => return Ok(found),
            (_, Some(output)) => return Ok((output, 1)),
            (Err(error), None) => return Err(error),
            (Ok(None), None) => {}
        }
        for outer in self.outer.iter().rev() {
            if let Some(found) = outer.column(parts)? {
                return Ok(found);
            }
        }
        Err(scope.unknown(parts))
    }
}

struct Exprs<'a, 'b> {
    binder: &'a mut Binder<'b>,
    /// A subquery is bound as a whole when it is met, so the walk through it does nothing.
    subqueries: usize,
    aggregates: usize,
    /// The parameters of the enclosing lambdas.
    parameters: Vec<String>,
}

impl Exprs<'_, '_> {
    fn is_aggregate(&self, expr: &Expr) -> bool {
        let aggregates = self.binder.state.aggregate_functions();
        matches!(expr, Expr::Function(function)
            if function.over.is_none() && aggregates.contains_key(&function.name.to_string()))
    }

    fn name(&self, parts: &[Ident]) -> Result<Expr> {
        let first = parts.first().map_or("", |part| &part.value);
        let (mut value, length) = match self.parameters.iter().rfind(|name| same(name, first)) {
            Some(parameter) => (Expr::Identifier(syntax::exact(parameter)), 1),
            None => {
                let (column, length) = self.binder.lookup(parts, self.aggregates > 0)?;
                (column.value.clone(), length)
            }
        };
        // Later errors point to where the user wrote the name.
        if let (Expr::CompoundIdentifier(bound), Some(written)) = (&mut value, parts.first()) {
            bound.iter_mut().for_each(|part| part.span = written.span);
        }
        if length == parts.len() {
            return Ok(value);
        }
        let fields = parts[length..]
            .iter()
            .map(|field| AccessExpr::Dot(syntax::text(&field.value)));
        Ok(Expr::CompoundFieldAccess {
            root: Box::new(value),
            access_chain: fields.collect(),
        })
    }

    fn leave(&mut self, expr: &mut Expr) -> Result<()> {
        self.aggregates -= usize::from(self.is_aggregate(expr));
        if let Expr::Function(Function {
            over: Some(over), ..
        }) = expr
        {
            match over {
                WindowType::NamedWindow(name) => {
                    *over = WindowType::WindowSpec(self.binder.scope.window(name)?)
                }
                WindowType::WindowSpec(window) => self.binder.scope.complete(window)?,
            }
        }
        match expr {
            Expr::Identifier(name) => *expr = self.name(std::slice::from_ref(name))?,
            Expr::CompoundIdentifier(parts) => *expr = self.name(parts)?,
            Expr::Lambda(lambda) => {
                self.parameters
                    .truncate(self.parameters.len() - lambda.params.len());
            }
            _ => syntax::after_names(expr)?,
        }
        Ok(())
    }
}

impl VisitorMut for Exprs<'_, '_> {
    type Break = DataFusionError;

    fn pre_visit_query(&mut self, query: &mut Query) -> ControlFlow<DataFusionError> {
        self.subqueries += 1;
        if self.subqueries > 1 {
            return ControlFlow::Continue(());
        }
        syntax::flow(self.binder.query(query).map(drop))
    }

    fn post_visit_query(&mut self, _: &mut Query) -> ControlFlow<DataFusionError> {
        self.subqueries -= 1;
        ControlFlow::Continue(())
    }

    fn pre_visit_expr(&mut self, expr: &mut Expr) -> ControlFlow<DataFusionError> {
        if self.subqueries == 0 {
            syntax::before_names(expr);
            self.aggregates += usize::from(self.is_aggregate(expr));
            if let Expr::Lambda(lambda) = expr {
                self.parameters
                    .extend(lambda.params.iter().map(|param| param.name.value.clone()));
            }
        }
        ControlFlow::Continue(())
    }

    fn post_visit_expr(&mut self, expr: &mut Expr) -> ControlFlow<DataFusionError> {
        if self.subqueries > 0 {
            return ControlFlow::Continue(());
        }
        syntax::flow(self.leave(expr))
    }
}
