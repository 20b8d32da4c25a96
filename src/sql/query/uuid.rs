//! Tells UUIDs from other text by where they come from, since both have one Arrow type.
//!
//! Text that meets a UUID, as in `id = 'A0EE…'`, is given a UUID's spelling first. A value stays a UUID
//! through subqueries, CTEs, views, lists and structs, but not in a stored table.

use datafusion::arrow::datatypes::DataType;
use datafusion::common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion::common::{Column, Result};
use datafusion::logical_expr::utils::grouping_set_to_exprlist;
use datafusion::logical_expr::{Expr, LogicalPlan};
use datafusion::sql::sqlparser::ast::{BinaryOperator, Expr as Sql};
use itertools::Itertools;

use super::{Planner, nodes};
use crate::sql::FunctionId;
use crate::sql::functions::{Typed, record, uuid};
use crate::sql::syntax::{self, call, text};
use crate::sql::types::{self, JSON, TEXT};

/// Whether a value is a UUID. `None` is for NULL, which goes with either.
type IsUuid = Option<bool>;
/// The fields that lead from a struct to the value in question. A list stands for its items.
type Path<'a> = &'a [&'a str];

/// Functions, as they are written, that may give the value of any argument.
const PICK_ANY: [&str; 6] = [
    "coalesce",
    "greatest",
    "ifnull",
    "least",
    "list_value",
    "nvl",
];

impl Planner<'_> {
    /// Where the top node of `sql` mixes UUIDs with text, casts the text to UUID.
    pub(super) fn coerce_uuids(&mut self, sql: &mut Sql) {
        use BinaryOperator::{Eq, Gt, GtEq, Lt, LtEq, NotEq};
        self.has_uuids |= syntax::called(sql).is_some_and(|name| match name {
            "cast" | "try_cast" => target(sql).is_some_and(uuid::is_in_type),
            other => uuid::is_generator(other),
        });
        if !self.has_uuids {
            return;
        }
        match sql {
            Sql::BinaryOp {
                op: Eq | NotEq | Lt | LtEq | Gt | GtEq,
                ..
            }
            | Sql::IsDistinctFrom(..)
            | Sql::IsNotDistinctFrom(..)
            | Sql::InList { .. }
            | Sql::Between { .. } => self.coerce_compared(syntax::children(sql)),
            Sql::Case {
                operand,
                conditions,
                else_result,
                ..
            } => {
                let whens = conditions.iter_mut();
                let (mut tests, mut results): (Vec<_>, Vec<_>) = whens
                    .map(|when| (&mut when.condition, &mut when.result))
                    .unzip();
                if let Some(operand) = operand {
                    tests.push(&mut **operand);
                    self.coerce_compared(tests);
                }
                results.extend(else_result.as_deref_mut());
                self.coerce_results(results);
            }
            Sql::Function(_) => self.coerce_uuids_in_call(sql),
            _ => {}
        }
    }

    fn coerce_uuids_in_call(&mut self, sql: &mut Sql) {
        let name = syntax::called(sql).unwrap_or_default().to_owned();
        let to = target(sql).filter(|to| !uuid::is_type_name(to));
        let to = to.and_then(|to| crate::sql::parse::data_type(to).ok());
        let to = to.and_then(|to| types::to_arrow(&to).ok());
        let mut args = syntax::children(sql);
        match (name.as_str(), &mut args[..]) {
            ("cast" | "try_cast", [value, ..]) => {
                let function = match to {
                    Some(to) if to == JSON => "to_json",
                    Some(to) if to == TEXT => uuid::TO_TEXT,
                    Some(to) if to.is_binary() => uuid::TO_BYTES,
                    _ => return,
                };
                if self.is_uuid(value) {
                    wrap(function, value);
                }
            }
            ("typeof", [value]) if self.is_uuid(value) => *sql = text("UUID"),
            ("contains" | "list_contains" | "list_position", [list, value])
                if syntax::called(list) == Some("list_value") =>
            {
                let mut sides = syntax::children(list);
                sides.push(&mut **value);
                self.coerce_compared(sides);
            }
            ("contains" | "list_contains" | "list_position", [list, value])
                if self.of_uuids(list).is_some_and(|found| found != TEXT) =>
            {
                wrap(uuid::RESPELL, value);
            }
            ("equal_null", _) => self.coerce_compared(args),
            ("if" | "iff", [_, _, _]) => self.coerce_results(args.split_off(1)),
            ("nullif", _) => self.coerce_results(args),
            (name, _) if PICK_ANY.contains(&name) => self.coerce_results(args),
            _ => {}
        }
    }

    /// If any of the `sides` is a UUID, reads the others as UUIDs. Rows are compared item by item.
    fn coerce_compared(&mut self, sides: Vec<&mut Sql>) {
        if !sides.iter().all(|side| syntax::called(side) == Some("row")) {
            return self.respell(sides, |_| true);
        }
        let rows = sides.into_iter().map(syntax::children);
        let mut rows = rows.map(Vec::into_iter).collect_vec();
        while let Some(items) = rows.iter_mut().map(Iterator::next).collect() {
            self.coerce_compared(items);
        }
    }

    /// The same for the branches of a `CASE` or `coalesce`, of which only literals are cast.
    fn coerce_results(&mut self, results: Vec<&mut Sql>) {
        self.respell(results, |result| syntax::as_text(result).is_some());
    }

    fn respell(&mut self, values: Vec<&mut Sql>, adapts: fn(&Sql) -> bool) {
        let (uuids, others): (Vec<_>, Vec<_>) =
            values.into_iter().partition(|value| self.is_uuid(value));
        for value in others {
            if !uuids.is_empty() && adapts(value) {
                wrap(uuid::RESPELL, value);
            }
        }
    }

    /// The `rows` of a subquery, ready to be compared with the `operands`.
    pub(super) fn coerce_uuids_in_subquery(
        &mut self,
        operands: &mut [Sql],
        rows: LogicalPlan,
    ) -> Result<LogicalPlan> {
        if !self.has_uuids {
            return Ok(rows);
        }
        let mut columns = nodes::typed_columns(&rows);
        for (operand, column) in operands.iter_mut().zip(&mut columns) {
            match (self.is_uuid(operand), self.tracer().is_uuid(column, &rows)) {
                (true, false) => *column = uuid::respell(column.clone()),
                (false, true) => wrap(uuid::RESPELL, operand),
                _ => {}
            }
        }
        let exprs = columns.into_iter().zip(nodes::names(&rows));
        let exprs = exprs.map(|(column, name)| nodes::named(column.expr, &name));
        let exprs = exprs.collect();
        nodes::project(rows, exprs)
    }

    /// Makes UUIDs of all `cells` of one column of a set operation or of `VALUES`, if any is one. Each
    /// comes with the plan that it is over.
    pub(super) fn coerce_uuid_column(&self, cells: Vec<(&mut Typed, &LogicalPlan)>) {
        if !self.has_uuids {
            return;
        }
        let (uuids, others): (Vec<_>, Vec<_>) =
            (cells.into_iter()).partition(|(cell, input)| self.tracer().is_uuid(cell, input));
        for (cell, _) in others.into_iter().filter(|_| !uuids.is_empty()) {
            *cell = uuid::respell(cell.clone());
        }
    }

    fn is_uuid(&mut self, sql: &Sql) -> bool {
        self.of_uuids(sql) == Some(TEXT)
    }

    /// The type of a UUID or of a list of them. What cannot be typed here, as in a lambda, is neither.
    fn of_uuids(&mut self, sql: &Sql) -> Option<DataType> {
        if matches!(sql, Sql::Value(_)) {
            return None;
        }
        let schema = self.scope.schema_or_empty();
        let mut sql = sql.clone();
        let typed =
            (self.keep_subqueries(&mut sql, &schema)).and_then(|()| self.typed(sql, &schema));
        let (Typed { expr, data_type }, tracer) = (typed.ok()?, self.tracer());
        tracer
            .expr(&expr, &[], &tracer.visible)?
            .then_some(data_type)
    }

    fn tracer(&self) -> UuidTracer<'_> {
        let scopes = [&self.scope].into_iter().chain(self.outer.iter().rev());
        let sources = scopes.flat_map(|scope| &scope.sources);
        let visible = sources.filter_map(|source| source.plan.as_ref()).collect();
        UuidTracer { visible }
    }
}

/// Whether a view makes any UUID.
pub(super) fn makes_uuids(plan: &LogicalPlan) -> Result<bool> {
    let makes = |part: &Expr| Ok(uuid::is_made_by(part));
    let walk = plan.apply_with_subqueries(|node| {
        node.apply_expressions(|expr| {
            Ok(match expr.exists(makes)? {
                true => TreeNodeRecursion::Stop,
                false => TreeNodeRecursion::Continue,
            })
        })
    });
    Ok(walk? == TreeNodeRecursion::Stop)
}

/// The type of a bound cast, as it was written.
fn target(cast: &Sql) -> Option<&str> {
    syntax::called(cast).filter(|name| matches!(*name, "cast" | "try_cast"))?;
    syntax::as_text(syntax::arguments(cast).pop()?)
}

fn wrap(function: &str, value: &mut Sql) {
    *value = call(function, [syntax::take(value)]);
}

/// Follows values down to where they are made.
struct UuidTracer<'a> {
    /// The tables in scope, to which the outer columns of a subquery or a lateral table belong.
    visible: Vec<&'a LogicalPlan>,
}

impl UuidTracer<'_> {
    fn is_uuid(&self, value: &Typed, input: &LogicalPlan) -> bool {
        value.data_type == TEXT && self.expr(&value.expr, &[], &[input]) == Some(true)
    }

    #[recursive::recursive]
    fn column(&self, plan: &LogicalPlan, at: usize, path: Path) -> IsUuid {
        match plan.schema().field(at).data_type() {
            found if found.is_null() => return None,
            found if *found != TEXT && !found.is_nested() => return Some(false),
            _ => {}
        }
        let inputs = plan.inputs();
        let same_place = |input: &&LogicalPlan| self.column(input, at, path);
        let of_expr = |expr: &Expr| self.expr(expr, path, &inputs);
        match plan {
            LogicalPlan::Projection(node) => of_expr(&node.expr[at]),
            LogicalPlan::Values(node) => all(node.values.iter().map(|row| of_expr(&row[at]))),
            LogicalPlan::SubqueryAlias(_) | LogicalPlan::Union(_) => {
                all(inputs.iter().map(same_place))
            }
            LogicalPlan::RecursiveQuery(node) => self.column(&node.static_term, at, path),
            LogicalPlan::Aggregate(node) => {
                let keys = grouping_set_to_exprlist(&node.group_expr).unwrap_or_default();
                let first_call = node.schema.fields().len() - node.aggr_expr.len();
                let expr = match at.checked_sub(first_call) {
                    Some(call) => node.aggr_expr.get(call),
                    None => keys.get(at).copied(),
                };
                expr.map_or(Some(false), of_expr)
            }
            LogicalPlan::Window(node) => match at.checked_sub(node.input.schema().fields().len()) {
                Some(call) => of_expr(&node.window_expr[call]),
                None => self.column(&node.input, at, path),
            },
            other => self.named(&other.schema().qualified_field(at).into(), path, &inputs),
        }
    }

    fn named(&self, column: &Column, path: Path, inputs: &[&LogicalPlan]) -> IsUuid {
        for input in inputs {
            if let Some(at) = input.schema().maybe_index_of_column(column) {
                return self.column(input, at, path);
            }
        }
        Some(false)
    }

    #[recursive::recursive]
    fn expr(&self, expr: &Expr, path: Path, inputs: &[&LogicalPlan]) -> IsUuid {
        let of_part = |part: &Expr| self.expr(part, path, inputs);
        let id = FunctionId::of(expr);
        let of_call = |args: &[Expr]| match id.passed_on(args) {
            Some(args) => all(args.iter().map(of_part)),
            None => Some(false),
        };
        match expr {
            _ if uuid::is_made_by(expr) => Some(true),
            Expr::Literal(value, _) if value.is_null() => None,
            Expr::Alias(alias) => of_part(&alias.expr),
            Expr::Column(column) => self.named(column, path, inputs),
            Expr::OuterReferenceColumn(_, column) => self.named(column, path, &self.visible),
            Expr::Cast(cast) => of_part(&cast.expr).and(Some(false)),
            Expr::Case(case) => {
                let results = case.when_then_expr.iter().map(|(_, then)| then);
                all(results.chain(&case.else_expr).map(|result| of_part(result)))
            }
            Expr::ScalarSubquery(query) => self.column(&query.subquery, 0, path),
            Expr::ScalarFunction(call) => match (id, path) {
                (FunctionId::Field(name), _) => self.expr(
                    call.args.first()?,
                    &[&[name.as_str()], path].concat(),
                    inputs,
                ),
                (FunctionId::StructPack, [name, rest @ ..]) => record::packed_field(call, name)
                    .map_or(Some(false), |member| self.expr(member, rest, inputs)),
                _ => of_call(&call.args),
            },
            Expr::AggregateFunction(call) => of_call(&call.params.args),
            Expr::WindowFunction(call) => of_call(&call.params.args),
            _ => Some(false),
        }
    }
}

/// Whether a value that may be any of several is a UUID.
fn all(verdicts: impl Iterator<Item = IsUuid>) -> IsUuid {
    let mut known = verdicts.flatten();
    Some(known.next()? && known.all(|is_uuid| is_uuid))
}
