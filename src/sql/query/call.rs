//! Binds calls: their arguments, and the clauses that only aggregates and windows may have.

use std::mem;

use datafusion::common::Result;
use datafusion::execution::SessionState;
use datafusion::sql::sqlparser::ast::{
    Expr as Sql, Function, FunctionArg, FunctionArgExpr, FunctionArgumentClause, FunctionArguments,
    Ident, ObjectName, OrderByExpr,
};
use datafusion::sql::sqlparser::tokenizer::Span;

use super::Planner;
use crate::sql::errors;
use crate::sql::functions::list::lambda;
use crate::sql::functions::{lookup, time};
use crate::sql::syntax::{self, Star, call, number, text};

/// Functions that take `name := value`, as two arguments, from this position on.
const WITH_FIELDS: [(&str, usize); 3] = [
    ("struct_insert", 1),
    ("struct_pack", 0),
    ("struct_update", 1),
];
const VOLATILE: [&str; 5] = ["gen_random_uuid", "random", "uuid", "uuidv4", "uuidv7"];
/// Aggregates that see the order of a subquery's rows.
pub(super) const ORDERED: [&str; 17] = [
    "any_value",
    "arbitrary",
    "arg_max",
    "arg_min",
    "argmax",
    "argmin",
    "array_agg",
    "first",
    "group_concat",
    "json_group_array",
    "json_group_object",
    "last",
    "list",
    "listagg",
    "max_by",
    "min_by",
    "string_agg",
];

pub(super) fn is_volatile(sql: &Sql) -> bool {
    syntax::called(sql).is_some_and(|name| VOLATILE.contains(&name))
}

pub(super) fn is_aggregate(state: &SessionState, sql: &Sql) -> bool {
    let Sql::Function(function @ Function { over: None, .. }) = sql else {
        return false;
    };
    let name = syntax::function_name(function);
    name == "grouping" || lookup::is_aggregate(state, name)
}

pub(super) fn is_window(sql: &Sql) -> bool {
    matches!(sql, Sql::Function(Function { over: Some(_), .. }))
}

/// Wraps a plain argument of a higher-order function in a lambda with no parameters. DataFusion's
/// planner would otherwise type it by its own rules.
pub(super) fn deferred(arg: Sql) -> Sql {
    match arg {
        Sql::Lambda(_) => arg,
        value => syntax::lambda(Vec::new(), value),
    }
}

impl Planner<'_> {
    pub(super) fn call(&mut self, mut function: Function) -> Result<Sql> {
        let name = syntax::function_name(&function).to_owned();
        let span = syntax::parts(&function.name).pop();
        let span = span.map_or(Span::empty(), |name| name.span);
        let refuse = |problem: &str| Err(errors::at(span, problem));
        let FunctionArguments::List(list) = &mut function.args else {
            return refuse(&format!("{name} needs brackets"));
        };
        let is_window = function.over.is_some();
        let aggregates = lookup::is_aggregate(self.state, &name);
        let windows = lookup::window(self.state, &name).is_some();
        let has_clauses = function.filter.is_some()
            || function.null_treatment.is_some()
            || list.duplicate_treatment.is_some()
            || !list.clauses.is_empty();
        if !aggregates && !windows && (is_window || has_clauses) {
            lookup::check(self.state, &name).map_err(|error| errors::locate(error, span))?;
            return refuse(&format!(
                "{name} is not an aggregate, so it takes no DISTINCT, ORDER BY, FILTER or OVER"
            ));
        }
        let args = mem::take(&mut list.args);
        match name.as_str() {
            "columns" | Star::CALL => {
                return match &self.scope.expanding {
                    Some(column) => Ok(column.value.clone()),
                    None => Err(errors::unsupported_at(
                        span,
                        "* and COLUMNS are not supported in this place",
                    )),
                };
            }
            "unnest" | "unlist" => return self.bind_unnest(args, span),
            "generate_subscripts" => {
                let length = call("array_length", self.arguments(&name, args)?);
                return Ok(call(
                    "unnest",
                    [call("generate_series", [number(1), length])],
                ));
            }
            "regexp_split_to_table" => {
                let pieces = call("string_split_regex", self.arguments(&name, args)?);
                return Ok(call("unnest", [pieces]));
            }
            "grouping" | "grouping_id" => {
                return Ok(call("grouping", self.arguments(&name, args)?));
            }
            _ => lookup::check(self.state, &name).map_err(|error| errors::locate(error, span))?,
        }
        self.volatile_calls += usize::from(VOLATILE.contains(&name.as_str()));

        let outside = self.scope.in_aggregate;
        self.scope.in_aggregate |= aggregates && !is_window;
        let mut args = self.arguments(&name, args)?;
        if name == "count" && args.is_empty() {
            args.push(number(1));
        }
        if lambda::named(&name).is_some() {
            args = args.into_iter().map(deferred).collect();
        }
        list.args = args.into_iter().map(syntax::argument).collect();
        // DataFusion's planner treats this name specially.
        if name == "map" {
            function.name = ObjectName::from(vec![Ident::with_span(span, "__map")]);
        }
        let mut order = match list.clauses.pop() {
            Some(FunctionArgumentClause::OrderBy(keys)) => self.sort_keys(keys)?,
            _ if !is_window && list.duplicate_treatment.is_none() && ORDERED.contains(&&*name) => {
                self.scope.order.clone()
            }
            _ => Vec::new(),
        };
        if let Some(filter) = &mut function.filter {
            **filter = self.bind(syntax::take(filter))?;
        }
        self.scope.in_aggregate = outside;
        if let Some(over) = function.over.take() {
            function.over = Some(self.bind_window(over, &name, mem::take(&mut order), span)?);
        }
        if !order.is_empty() {
            list.clauses.push(FunctionArgumentClause::OrderBy(order));
        }
        Ok(Sql::Function(function))
    }

    /// Binds the keys of a call or a window. A constant orders nothing, and is left out.
    pub(super) fn sort_keys(&mut self, keys: Vec<OrderByExpr>) -> Result<Vec<OrderByExpr>> {
        let mut bound = Vec::new();
        for key in keys {
            match self.bind(key.expr)? {
                Sql::Value(_) => {}
                value => bound.push(syntax::sort_key(value, key.options)),
            }
        }
        Ok(bound)
    }

    pub(super) fn arguments(&mut self, function: &str, args: Vec<FunctionArg>) -> Result<Vec<Sql>> {
        let fields = WITH_FIELDS.iter().find(|(name, _)| *name == function);
        // A struct literal has its names among its arguments already.
        let is_paired = matches!(args.first(), Some(FunctionArg::Unnamed(FunctionArgExpr::Expr(first)))
            if syntax::as_text(first).is_some());
        let mut bound = Vec::new();
        for (index, arg) in args.into_iter().enumerate() {
            let is_field = !is_paired && fields.is_some_and(|&(_, first)| index >= first);
            let mut value = match arg {
                FunctionArg::Unnamed(FunctionArgExpr::Expr(value)) => value,
                FunctionArg::Named {
                    name,
                    arg: FunctionArgExpr::Expr(value),
                    ..
                } if is_field => {
                    bound.extend([text(&name.value), self.bind(value)?]);
                    continue;
                }
                FunctionArg::Named { name, .. } => {
                    let message = format!("{function} takes no named arguments; leave out {name}");
                    return Err(errors::at(name.span, message));
                }
                other => return Err(errors::unsupported(&other)),
            };
            if Star::of(&value).is_some() {
                let message = format!("{function} takes no *; write COLUMNS(*) or *COLUMNS(*)");
                return Err(errors::at(syntax::span_of(&mut value), message));
            }
            if syntax::called(&value) == Some("unpack") {
                for column in self.unpack(&value)? {
                    bound.extend(is_field.then(|| text(&column.name)));
                    bound.push(column.value);
                }
                continue;
            }
            if is_field {
                bound.push(text(&self.default_name(&value)?));
            }
            bound.push(match value {
                Sql::Identifier(word) if self.is_unit(function, index, &word) => text(&word.value),
                value => self.bind(value)?,
            });
        }
        Ok(bound)
    }

    /// Whether this is the `day` of `dateadd(day, 1, d)`, and not a column that holds a unit.
    fn is_unit(&mut self, function: &str, index: usize, word: &Ident) -> bool {
        if time::unit_argument(function) != Some(index) || !time::is_unit(&word.value) {
            return false;
        }
        let column = self.lookup(std::slice::from_ref(word));
        let found = column.and_then(|(column, _)| self.type_of(&column.value));
        !found.is_ok_and(|found| found.is_string())
    }

    /// Refuses aggregates and windows in a clause that is computed before them.
    pub(super) fn forbid(&self, sql: &mut Sql, clause: &str) -> Result<()> {
        let is_late = |part: &Sql| is_window(part) || is_aggregate(self.state, part);
        let Some(call) = syntax::find(sql, &is_late).pop() else {
            return Ok(());
        };
        let kind = match is_window(call) {
            true => "a window function",
            false => "an aggregate",
        };
        let message = format!("{clause} cannot hold {kind}");
        Err(errors::at(syntax::span_of(call), message))
    }
}
