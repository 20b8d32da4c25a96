//! Functions in `FROM` that make rows: `unnest`, the series, and `json_each`.

use datafusion::catalog::TableFunctionArgs;
use datafusion::common::{Result, TableReference, plan_datafusion_err};
use datafusion::datasource::provider_as_source;
use datafusion::logical_expr::{LogicalPlan, LogicalPlanBuilder, lit};
use datafusion::sql::sqlparser::ast::{DataType, Expr as Sql, FunctionArg, Ident};

use super::scope::Column;
use super::subquery::is_subquery;
use super::typed::is_name;
use super::{Planner, bind, nodes};
use crate::sql::errors;
use crate::sql::names::nearest;
use crate::sql::query::relation::FILE_FUNCTIONS;
use crate::sql::syntax::{self, call, number};

const FUNCTIONS: [&str; 5] = [
    "generate_series",
    "json_each",
    "json_tree",
    "range",
    "unnest",
];

pub(super) struct Call<'a> {
    pub name: Ident,
    pub args: &'a [FunctionArg],
    pub with_ordinality: bool,
    /// Whether to give a row of NULLs in the place of none, for `LEFT JOIN ... ON true`.
    pub keep_empty: bool,
}

impl Planner<'_> {
    /// Columns among the arguments are those of an enclosing scope.
    pub(super) fn table_function(&mut self, function: Call) -> Result<LogicalPlan> {
        let (name, span) = (function.name.value.to_lowercase(), function.name.span);
        if !FUNCTIONS.contains(&name.as_str()) {
            let near = nearest(FUNCTIONS.into_iter().chain(FILE_FUNCTIONS), &name);
            let hint = near.map_or(String::new(), |near| format!("; did you mean {near}?"));
            let message = format!("the table function {name}() is not supported{hint}");
            return Err(errors::unsupported_at(span, message));
        }
        let mut args = self.arguments(&name, function.args.to_vec())?;
        for arg in &mut args {
            self.forbid(arg, "a table function")?;
        }
        let is_json = name.starts_with("json");
        let mut list = match name.as_str() {
            "unnest" if args.len() == 1 => args.remove(0),
            "unnest" => return Err(errors::at(span, "unnest in FROM takes one list")),
            _ if is_json => call(&format!("__{name}"), args),
            _ if !function.with_ordinality
                && !function.keep_empty
                && self.are_counts(&mut args)? =>
            {
                return self.integer_series(&name, args);
            }
            _ => call(&name, args),
        };
        syntax::set_call_span(&mut list, span);
        let value = call("unnest", [list.clone()]);
        let fields = if is_json { self.fields(&value)? } else { None };
        let mut columns = fields.unwrap_or_else(|| vec![Column { name, value }]);
        if function.with_ordinality {
            let places = call("generate_series", [number(1), call("len", [list])]);
            columns.push(Column {
                name: "ordinality".to_owned(),
                value: call("unnest", [places]),
            });
        }
        let values = columns.iter_mut().map(|column| &mut column.value).collect();
        let plan = self.unnest(nodes::one_row(), values, function.keep_empty)?;
        self.project(plan, columns)
    }

    /// Whether these are one to three constant integers.
    fn are_counts(&mut self, args: &mut [Sql]) -> Result<bool> {
        for arg in args.iter_mut() {
            let varies = syntax::contains(arg, &|part| is_name(part) || is_subquery(part));
            if varies || !self.type_of(arg)?.is_integer() {
                return Ok(false);
            }
        }
        Ok((1..=3).contains(&args.len()))
    }

    /// DataFusion's series, which never holds all its numbers at once as a list would.
    fn integer_series(&mut self, name: &str, args: Vec<Sql>) -> Result<LogicalPlan> {
        let written = |arg: &Sql| Some(lit(i64::try_from(syntax::as_number(arg)?).ok()?));
        let bounds = match args.iter().map(written).collect::<Option<Vec<_>>>() {
            Some(bounds) => bounds,
            None => {
                let as_bigint = |arg| bind::cast("cast", arg, DataType::BigInt(None));
                let args = args.into_iter().map(as_bigint).collect::<Result<_>>()?;
                let values = self.constants(args, "the bounds of a series")?;
                values.into_iter().map(lit).collect()
            }
        };
        let function = self.state.table_functions().get(name);
        let function =
            function.ok_or_else(|| plan_datafusion_err!("the session lacks {name}()"))?;
        let table = function
            .create_table_provider_with_args(TableFunctionArgs::new(&bounds, self.state))?;
        // Plans compare scans by name, so it must tell the bounds.
        let bounds = bounds.iter().filter_map(|bound| bound.as_literal());
        let label = TableReference::bare(format!("{name}({})", itertools::join(bounds, ", ")));
        let scan = LogicalPlanBuilder::scan(label, provider_as_source(table), None)?.build()?;
        nodes::rename(scan, vec![name.to_owned()])
    }
}
