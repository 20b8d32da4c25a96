//! Makes a logical plan of a tree of joins. Each condition is applied as early as it can be, and
//! each column is dropped after its last use.

use std::collections::HashSet;
use std::sync::Arc;

use datafusion::common::{Column, DFSchemaRef, JoinConstraint, JoinType, NullEquality, Result};
use datafusion::logical_expr::utils::conjunction;
use datafusion::logical_expr::{Aggregate, Expr, Filter, Join, LogicalPlan, Projection};
use itertools::Itertools;

use super::eager::Partial;
use super::graph::{JoinGraph, Set, Term, covers};
use super::search::Tree;

pub(super) struct Builder<'a> {
    pub graph: &'a JoinGraph,
    /// Columns that are computed, each where it takes the fewest rows.
    pub computed: Vec<(Column, &'a Term)>,
    pub partial: Option<Partial>,
}

/// The plan for `tree`, with the columns of `schema`.
pub(super) fn plan(graph: &JoinGraph, tree: &Tree, schema: DFSchemaRef) -> Result<LogicalPlan> {
    let (mut columns, mut computed) = (Vec::new(), Vec::new());
    for value in &graph.output {
        columns.push(value.expr.try_as_col().cloned().unwrap_or_else(|| {
            let column = Column::new_unqualified(format!("__accrete_computed_{}", computed.len()));
            computed.push((column.clone(), value));
            column
        }));
    }
    let builder = Builder {
        graph,
        computed,
        partial: None,
    };
    let rows = builder.rows(tree, &columns.iter().collect())?;
    project(rows, columns.into_iter().map(Expr::Column), schema)
}

/// `values` as the columns of `schema`.
pub(super) fn project(
    rows: Arc<LogicalPlan>,
    values: impl Iterator<Item = Expr>,
    schema: DFSchemaRef,
) -> Result<LogicalPlan> {
    let values = values
        .zip(schema.columns())
        .map(|(value, name)| named(value, name));
    Projection::try_new_with_schema(values.collect(), rows, schema).map(LogicalPlan::Projection)
}

pub(super) fn named(value: Expr, name: Column) -> Expr {
    match value.try_as_col() == Some(&name) {
        true => value,
        false => value.alias_qualified(name.relation, name.name),
    }
}

impl Builder<'_> {
    /// The rows of `tree`, with at least those of its columns that are `needed`.
    pub fn rows(&self, tree: &Tree, needed: &HashSet<&Column>) -> Result<Arc<LogicalPlan>> {
        let set = tree.joined.set;
        let Some(partial) = self.partial.as_ref().filter(|it| it.set == set) else {
            return self.with_computed(tree, needed);
        };
        let mut read = needed.clone();
        (partial.calls.iter()).for_each(|call| call.add_column_refs(&mut read));
        let rows = only(self.joined(tree, &read)?, &read)?;
        let keys = self.graph.columns_in(set, needed).into_iter().cloned();
        let groups = Aggregate::try_new(
            rows,
            keys.map(Expr::Column).collect(),
            partial.calls.clone(),
        );
        Ok(Arc::new(LogicalPlan::Aggregate(groups?)))
    }

    fn with_computed(&self, tree: &Tree, needed: &HashSet<&Column>) -> Result<Arc<LogicalPlan>> {
        let is_due = |(column, value): &&(Column, &Term)| {
            needed.contains(column)
                && covers(tree.joined.set, value.needs)
                && 2.0 * self.fewest_rows_below(tree, value.needs) > tree.joined.rows
        };
        let due = self.computed.iter().filter(is_due).collect_vec();
        if due.is_empty() {
            return self.joined(tree, needed);
        }
        let mut read = needed.clone();
        for (column, value) in &due {
            read.remove(column);
            value.expr.add_column_refs(&mut read);
        }
        let rows = self.joined(tree, &read)?;
        let kept = rows
            .schema()
            .columns()
            .into_iter()
            .filter(|it| needed.contains(it));
        let added = due
            .iter()
            .map(|(column, value)| named(value.expr.clone(), column.clone()));
        let columns = kept.map(Expr::Column).chain(added).collect();
        Ok(Arc::new(LogicalPlan::Projection(Projection::try_new(
            columns, rows,
        )?)))
    }

    /// The rows of the smallest subtree that has the relations `needs`, with the NULLs that pad them.
    fn fewest_rows_below(&self, tree: &Tree, needs: Set) -> f64 {
        let sides = tree.inputs.iter().flatten();
        let sides = sides.filter(|it| {
            covers(it.joined.set, needs) && self.graph.dependence(it.joined.set).is_none()
        });
        let rows = sides.map(|side| side.joined.rows.min(self.fewest_rows_below(side, needs)));
        rows.fold(f64::INFINITY, f64::min)
    }

    fn joined(&self, tree: &Tree, needed: &HashSet<&Column>) -> Result<Arc<LogicalPlan>> {
        let Some([build, probe]) = &tree.inputs else {
            return Ok(self.graph.relations[tree.joined.set.ilog2() as usize]
                .plan
                .clone());
        };
        let step = Step::new(self.graph, build.joined.set, probe.joined.set);
        let read = step.reads(needed);
        let input = |tree| only(self.rows(tree, &read)?, &read);
        let (build, probe) = (input(build)?, input(probe)?);
        let rows = Arc::new(LogicalPlan::Join(Join::try_new(
            build,
            probe,
            step.on,
            conjunction(step.filter),
            step.kind,
            JoinConstraint::On,
            NullEquality::NullEqualsNothing,
            false,
        )?));
        Ok(match conjunction(step.after) {
            Some(predicate) => Arc::new(LogicalPlan::Filter(Filter::new(predicate, rows))),
            None => rows,
        })
    }
}

fn only(rows: Arc<LogicalPlan>, needed: &HashSet<&Column>) -> Result<Arc<LogicalPlan>> {
    let mut columns = rows.schema().columns();
    columns.retain(|column| needed.contains(column));
    if columns.len() == rows.schema().fields().len() {
        return Ok(rows);
    }
    let columns = columns.into_iter().map(Expr::Column).collect();
    Ok(Arc::new(LogicalPlan::Projection(Projection::try_new(
        columns, rows,
    )?)))
}

/// One join, and the conditions that are applied to its rows.
pub(super) struct Step {
    kind: JoinType,
    on: Vec<(Expr, Expr)>,
    filter: Vec<Expr>,
    after: Vec<Expr>,
}

impl Step {
    pub fn new(graph: &JoinGraph, build: Set, probe: Set) -> Self {
        let mut step = Self {
            kind: JoinType::Inner,
            on: Vec::new(),
            filter: Vec::new(),
            after: Vec::new(),
        };
        for class in &graph.classes {
            step.equate(equated(graph, class, build), equated(graph, class, probe));
        }
        let is_applied = |side: Set, needs| !side.is_power_of_two() && covers(side, needs);
        let mut due = Vec::new();
        for predicate in &graph.predicates {
            let needs = predicate.term.needs;
            if let Some([a, b]) = predicate.key_between(build, probe) {
                step.on.push((a.expr.clone(), b.expr.clone()));
            } else if covers(build | probe, needs)
                && !is_applied(build, needs)
                && !is_applied(probe, needs)
            {
                due.push(predicate);
            }
        }
        // A join evaluates all terms of its filter on the same rows. So one that may fail has to wait,
        // unless the query had it there beside the others.
        let is_as_written = due.iter().all(|it| it.filter_of == Some(build | probe));
        for predicate in due {
            match predicate.term.may_fail && !is_as_written {
                true => step.after.push(predicate.term.expr.clone()),
                false => step.filter.push(predicate.term.expr.clone()),
            }
        }
        let Some(join) = graph.dependence(probe).or(graph.dependence(build)) else {
            return step;
        };
        let on = join
            .on
            .iter()
            .map(|[a, b]| (a.expr.clone(), b.expr.clone()));
        let (kind, on) = match graph.dependence(build) {
            Some(_) => (join.kind.swap(), on.map(|(a, b)| (b, a)).collect()),
            None => (join.kind, on.collect()),
        };
        let equalities = step.on.into_iter().map(|(a, b)| a.eq(b));
        Self {
            kind,
            on,
            filter: join.filter.iter().map(|it| it.expr.clone()).collect(),
            after: equalities.chain(step.filter).chain(step.after).collect(),
        }
    }

    /// The columns that its inputs must have, if its output must have `needed`.
    pub fn reads<'a>(&'a self, needed: &HashSet<&'a Column>) -> HashSet<&'a Column> {
        let mut read = needed.clone();
        let keys = self.on.iter().flat_map(|(a, b)| [a, b]);
        for expr in keys.chain(&self.filter).chain(&self.after) {
            expr.add_column_refs(&mut read);
        }
        read
    }

    fn equate(&mut self, build: Vec<&Term>, probe: Vec<&Term>) {
        if let (Some(first), Some(other)) = (build.first(), probe.first()) {
            let pairs = build.iter().map(|it| (it, other));
            let pairs = pairs.chain(probe[1..].iter().map(|it| (first, it)));
            (self.on).extend(pairs.map(|(a, b)| (a.expr.clone(), b.expr.clone())));
        }
    }
}

/// The members of `class` in `side` that a join must compare.
///
/// Those of several relations are equal already, so one stands for all: that of the largest
/// relation, whose scan gains most from the join's keys.
fn equated<'a>(graph: &JoinGraph, class: &'a [Term], side: Set) -> Vec<&'a Term> {
    let own = class
        .iter()
        .filter(|it| covers(side, it.needs))
        .collect_vec();
    if own.iter().map(|it| it.needs).all_equal() {
        return own;
    }
    let rows = |term: &Term| graph.relations[term.needs.ilog2() as usize].estimate.rows;
    let largest = own.into_iter().max_by(|a, b| rows(a).total_cmp(&rows(b)));
    largest.into_iter().collect()
}
