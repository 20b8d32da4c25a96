//! Tells a change in which rows a query selects from a change in what those rows hold.
//!
//! `where day = '2024-03-09'` only chooses rows, also beneath a `group by day`. Beneath a `group by
//! customer`, or on the optional side of a join, it changes their values. This works on the syntax,
//! so that it reads no file, and matches columns by their bare names.

use std::collections::{BTreeSet, HashMap};
use std::ops::ControlFlow;
use std::sync::LazyLock;

use datafusion::execution::SessionState;
use datafusion::sql::sqlparser::ast::{
    BinaryOperator, Expr, FunctionArg, GroupByExpr, Ident, JoinConstraint, JoinOperator,
    NamedWindowExpr, Query, Select, SelectItem, SetExpr, TableFactor, TableWithJoins, Value,
    WindowType, visit_expressions, visit_expressions_mut, visit_relations,
};
use itertools::Itertools;

use crate::sql::functions::lookup;
use crate::sql::{parse, syntax};

static SESSION: LazyLock<SessionState> = LazyLock::new(|| crate::sql::session().build());

type Names = BTreeSet<String>;

/// The columns that a filter at some point of a query can test without changing any output value.
#[derive(Clone)]
enum SafeColumns {
    Any,
    Only(Names),
}

static NONE: SafeColumns = SafeColumns::Only(Names::new());

impl SafeColumns {
    fn and(self, other: Self) -> Self {
        match (self, other) {
            (Self::Any, other) | (other, Self::Any) => other,
            (Self::Only(a), Self::Only(b)) => Self::Only(&a & &b),
        }
    }

    fn by(&self, columns: &Names) -> bool {
        match self {
            Self::Any => true,
            Self::Only(names) => !names.is_disjoint(columns),
        }
    }
}

/// Some conditions, as text.
#[derive(Default, PartialEq)]
struct Conditions {
    all: Vec<String>,
    equal: Vec<String>,
    lower: Vec<String>,
    upper: Vec<String>,
}

impl Conditions {
    fn add(&mut self, term: &Expr) {
        use BinaryOperator::{Eq, Gt, GtEq, Lt, LtEq};
        let text = term.to_string();
        self.all.push(text.clone());
        match term {
            Expr::BinaryOp { op: Eq, .. } | Expr::InList { negated: false, .. } => {
                self.equal.push(text);
            }
            Expr::BinaryOp {
                left,
                op: op @ (Gt | GtEq | Lt | LtEq),
                ..
            } => match matches!(op, Gt | GtEq) == columns(left).is_empty() {
                true => self.upper.push(text),
                false => self.lower.push(text),
            },
            Expr::Between {
                low,
                high,
                negated: false,
                ..
            } => {
                self.lower.push(low.to_string());
                self.upper.push(high.to_string());
            }
            _ => {}
        }
    }

    /// Whether `other` takes another slice of the rows, rather than more or fewer of the same.
    fn slice_otherwise(&self, other: &Self) -> bool {
        self.equal != other.equal || self.lower != other.lower && self.upper != other.upper
    }
}

/// A query and the views under it, with the conditions taken out.
#[derive(Default)]
pub(crate) struct RowChoice {
    /// What is left.
    rest: Vec<String>,
    /// The same without its literals.
    shape: Vec<String>,
    choosing: Conditions,
    /// The conditions that may change values.
    others: Conditions,
    /// The columns that are the same in all rows, such as `'2024-03-09' as day`.
    labels: Vec<String>,
    /// The labels that are part of the table's key.
    key_labels: Vec<String>,
    /// Whether what may differ is a time. A time that picks rows of a joined table is taken to pick
    /// the query's, and any other value to pick what is looked up for them.
    is_time: bool,
    key: Names,
    /// All names in the choosing conditions so far.
    tested: Names,
    /// How each CTE and view is read.
    reads: HashMap<String, SafeColumns>,
}

impl RowChoice {
    /// Each of `queries` has the dotted name by which those before it may read it. `key` has the
    /// words of the table's key and partitions. `None` if a query cannot be parsed.
    pub fn of<'a>(
        queries: impl IntoIterator<Item = (&'a str, &'a str)>,
        key: &[String],
        is_time: bool,
    ) -> Option<Self> {
        let mut own = Self {
            is_time,
            key: key.iter().map(|word| word.to_lowercase()).collect(),
            ..Self::default()
        };
        for (name, sql) in queries {
            let mut query = parse::query(sql).ok()?;
            own.named(&name.to_lowercase(), &mut query);
            own.rest.push(query.to_string());
            _ = visit_expressions_mut(&mut *query, |part| {
                if matches!(part, Expr::Value(_) | Expr::TypedString(_)) {
                    *part = Expr::value(Value::Null);
                }
                ControlFlow::<()>::Continue(())
            });
            own.shape.push(query.to_string());
        }
        Some(own)
    }

    /// Whether a row that both select has the same columns and values in both.
    pub fn agrees_with(&self, other: &Self) -> bool {
        let only_filters_differ = self.rest == other.rest
            && (self.others == other.others || self.is_time && self.choosing != other.choosing);
        let rows_are_others = self.choosing.slice_otherwise(&other.choosing)
            || self.key_labels != other.key_labels
            || self.labels != other.labels && self.others.slice_otherwise(&other.others);
        only_filters_differ || rows_are_others && self.shape == other.shape
    }

    fn named(&mut self, name: &str, query: &mut Query) {
        let choosing = self.reads.remove(name).unwrap_or(SafeColumns::Any);
        self.query(query, &choosing);
    }

    fn query(&mut self, query: &mut Query, choosing: &SafeColumns) {
        self.body(&mut query.body, choosing);
        let ctes = query.with.iter_mut().flat_map(|with| &mut with.cte_tables);
        for cte in ctes.rev() {
            self.named(&lower(&cte.alias.name), &mut cte.query);
        }
    }

    #[recursive::recursive]
    fn body(&mut self, body: &mut SetExpr, choosing: &SafeColumns) {
        match body {
            SetExpr::Select(select) => self.select(select, choosing),
            SetExpr::Query(query) => self.query(query, choosing),
            SetExpr::SetOperation { left, right, .. } => {
                self.body(left, choosing);
                self.body(right, choosing);
            }
            _ => {}
        }
    }

    fn select(&mut self, select: &mut Select, above: &SafeColumns) {
        for late in [select.having.take(), select.qualify.take()] {
            self.conditions(late, above, &Names::new());
        }
        for (value, name) in items(select) {
            self.read_within(value, &NONE);
            let (text, name) = (value.to_string(), name.unwrap_or_default());
            let is_label = columns(value).is_empty() && parts(value, is_aggregate).is_empty();
            if self.key.contains(&name) && (is_label || self.is_time) {
                self.key_labels.push(text.clone());
            }
            // As in `with run as (select date '2024-03-09' as day)`.
            if self.is_time && select.from.is_empty() && self.tested.contains(&name) {
                self.choosing.equal.push(text.clone());
            }
            self.labels.extend(is_label.then_some(text));
        }
        let below = self.beneath(select, above);
        let tables = select.from.iter().flat_map(|from| {
            std::iter::once(&from.relation).chain(from.joins.iter().map(|join| &join.relation))
        });
        let looked_up = tables.skip(1).filter(|_| !self.is_time);
        let looked_up: Names = looked_up.filter_map(qualifier).collect();
        self.conditions(select.selection.take(), &below, &looked_up);
        for (position, from) in select.from.iter_mut().enumerate() {
            let choosing = match position == 0 || self.is_time {
                true => &below,
                false => &NONE,
            };
            self.joined(from, choosing, &looked_up);
        }
    }

    /// What chooses rows in the `where` and the tables of `select`, beneath its groups and windows.
    fn beneath(&self, select: &Select, above: &SafeColumns) -> SafeColumns {
        let items = items(select);
        let is_total = |value: &Expr| !parts(value, is_aggregate).is_empty();
        // With the columns behind each name that is an alias.
        let traced = |mut names: Names| {
            for (value, name) in &items {
                if let Some(name) = name.as_ref().filter(|name| names.contains(*name)) {
                    match is_total(value) {
                        true => _ = names.remove(name),
                        false => names.extend(columns(value)),
                    }
                }
            }
            SafeColumns::Only(names)
        };
        let mut below = match above {
            SafeColumns::Any => SafeColumns::Any,
            SafeColumns::Only(names) => traced(names.clone()),
        };
        let values = || items.iter().map(|(value, _)| *value);
        match &select.group_by {
            GroupByExpr::Expressions(keys, _) if keys.is_empty() && !values().any(is_total) => {}
            GroupByExpr::Expressions(keys, _) => {
                // The totals of a rollup span its keys.
                let keys = keys.iter().flat_map(|key| match key {
                    Expr::Tuple(keys) => keys.as_slice(),
                    _ => &[],
                });
                let keys = keys.flat_map(|key| {
                    let item = syntax::as_number(key).and_then(|at| items.get(at.checked_sub(1)?));
                    columns(item.map_or(key, |(value, _)| *value))
                });
                below = below.and(traced(keys.collect()));
            }
            GroupByExpr::All(_) if values().any(is_total) => {
                let keys = values().filter(|value| !is_total(value)).flat_map(columns);
                below = below.and(SafeColumns::Only(keys.collect()));
            }
            GroupByExpr::All(_) => {}
        }
        for (value, name) in &items {
            // A row's number that a filter tests only picks one row of each key.
            let picks = syntax::called(value) == Some("row_number")
                && name.as_ref().is_some_and(|it| self.tested.contains(it));
            for call in parts(value, |part| !picks && window_of(part).is_some()) {
                let keys = partitions(select, &call).iter().flat_map(columns);
                below = below.and(traced(keys.collect()));
            }
        }
        below
    }

    fn joined(&mut self, from: &mut TableWithJoins, choosing: &SafeColumns, looked_up: &Names) {
        use JoinOperator::{Anti, CrossJoin, FullOuter, Inner, Right, Semi};
        let beside = match self.is_time {
            true => choosing,
            false => &NONE,
        };
        let mut first = choosing;
        for join in &mut from.joins {
            let own = match &mut join.join_operator {
                _ if join.global => &NONE,
                Inner(constraint) => {
                    if let JoinConstraint::On(on) = constraint {
                        self.conditions(Some(syntax::take(on)), choosing, looked_up);
                    }
                    beside
                }
                CrossJoin(_) => beside,
                Semi(_) | Anti(_) => choosing,
                Right(_) | FullOuter(_) => {
                    first = beside;
                    beside
                }
                _ => &NONE,
            };
            self.table(&mut join.relation, own, looked_up);
        }
        self.table(&mut from.relation, first, looked_up);
    }

    fn table(&mut self, table: &mut TableFactor, choosing: &SafeColumns, looked_up: &Names) {
        let feeds_rows = !matches!(choosing, SafeColumns::Only(names) if names.is_empty());
        match table {
            // The paths of files, or the ends of a series.
            TableFactor::Table {
                args: Some(call), ..
            } if feeds_rows => {
                let is_unnamed = |arg: &FunctionArg| matches!(arg, FunctionArg::Unnamed(_));
                let unnamed = call.args.extract_if(.., |arg| is_unnamed(arg));
                (self.choosing.equal).extend(unnamed.map(|arg| arg.to_string()));
            }
            TableFactor::Table { name, .. } => {
                let read = syntax::parts(name).iter().map(lower).join(".");
                if feeds_rows && name.to_string().starts_with('\'') {
                    self.choosing.equal.push(read);
                    name.0.clear();
                } else {
                    self.read(read, choosing);
                }
            }
            TableFactor::Derived { subquery, .. } => self.query(subquery, choosing),
            TableFactor::NestedJoin {
                table_with_joins, ..
            } => self.joined(table_with_joins, choosing, looked_up),
            TableFactor::Unpivot { table, .. } => self.table(table, choosing, looked_up),
            TableFactor::Pivot { table, .. } => {
                let choosing = match self.is_time {
                    true => choosing.clone().and(SafeColumns::Only(self.key.clone())),
                    false => NONE.clone(),
                };
                self.table(table, &choosing, looked_up);
            }
            _ => {}
        }
    }

    /// Sorts the terms of a filter. One that names only tables of `looked_up` chooses no rows.
    fn conditions(&mut self, filter: Option<Expr>, choosing: &SafeColumns, looked_up: &Names) {
        let mut pending = Vec::from_iter(filter);
        while let Some(term) = pending.pop() {
            match term {
                Expr::Nested(inner) => pending.push(*inner),
                Expr::BinaryOp {
                    left,
                    op: BinaryOperator::And,
                    right,
                } => pending.extend([*right, *left]),
                term => {
                    let is_lookup = |name: &Expr| matches!(syntax::name_parts(name), Some([.., table, _]) if looked_up.contains(&lower(table)));
                    let names = parts(&term, |part| syntax::name_parts(part).is_some());
                    let is_lookup = !names.is_empty() && names.iter().all(is_lookup);
                    if is_lookup || !choosing.by(&columns(&term)) {
                        self.others.add(&term);
                        self.read_within(&term, &NONE);
                        continue;
                    }
                    self.choosing.add(&term);
                    self.read_within(&term, &SafeColumns::Any);
                    _ = visit_expressions(&term, |part| {
                        self.tested.extend(column(part));
                        ControlFlow::<()>::Continue(())
                    });
                }
            }
        }
    }

    /// Notes how the subqueries of `value` read their tables.
    fn read_within(&mut self, value: &Expr, choosing: &SafeColumns) {
        _ = visit_relations(value, |name| {
            self.read(syntax::parts(name).iter().map(lower).join("."), choosing);
            ControlFlow::<()>::Continue(())
        });
    }

    fn read(&mut self, name: String, choosing: &SafeColumns) {
        let so_far = self.reads.remove(&name).unwrap_or(SafeColumns::Any);
        self.reads.insert(name, so_far.and(choosing.clone()));
    }
}

fn lower(name: &Ident) -> String {
    name.value.to_lowercase()
}

/// The values of a select, each with its alias.
fn items(select: &Select) -> Vec<(&Expr, Option<String>)> {
    let items = select.projection.iter().filter_map(|item| match item {
        SelectItem::UnnamedExpr(value) => Some((value, None)),
        SelectItem::ExprWithAlias { expr, alias } => Some((expr, Some(lower(alias)))),
        _ => None,
    });
    items.collect()
}

/// The outermost parts of `value` that are `wanted`, outside its subqueries.
fn parts(value: &Expr, wanted: impl Fn(&Expr) -> bool) -> Vec<Expr> {
    let mut value = value.clone();
    let found = syntax::find(&mut value, &wanted);
    found.into_iter().map(syntax::take).collect()
}

fn column(part: &Expr) -> Option<String> {
    syntax::name_parts(part)?.last().map(lower)
}

fn columns(value: &Expr) -> Names {
    let names = parts(value, |part| syntax::name_parts(part).is_some());
    names.iter().filter_map(column).collect()
}

fn is_aggregate(part: &Expr) -> bool {
    window_of(part).is_none()
        && syntax::called(part).is_some_and(|name| lookup::is_aggregate(&SESSION, name))
}

fn window_of(part: &Expr) -> Option<&WindowType> {
    match part {
        Expr::Function(function) => function.over.as_ref(),
        _ => None,
    }
}

fn partitions<'a>(select: &'a Select, call: &'a Expr) -> &'a [Expr] {
    let name = match window_of(call) {
        Some(WindowType::WindowSpec(window)) => match &window.window_name {
            Some(name) => name,
            None => return &window.partition_by,
        },
        Some(WindowType::NamedWindow(name)) => name,
        None => return &[],
    };
    let named = (select.named_window.iter()).find(|it| lower(&it.0) == lower(name));
    match named.map(|it| &it.1) {
        Some(NamedWindowExpr::WindowSpec(window)) => &window.partition_by,
        _ => &[],
    }
}

/// The name by which a select's expressions know `table`.
fn qualifier(table: &TableFactor) -> Option<String> {
    match table {
        TableFactor::Table {
            alias: Some(alias), ..
        }
        | TableFactor::Derived {
            alias: Some(alias), ..
        } => Some(lower(&alias.name)),
        TableFactor::Table { name, .. } => syntax::parts(name).last().map(lower),
        _ => None,
    }
}
