//! Adds a delta to an aggregate's totals.

use std::sync::Arc;

use datafusion::arrow::array::AsArray;
use datafusion::arrow::datatypes::{DataType, Field, Schema};
use datafusion::common::{JoinType, NullEquality};
use datafusion::functions::core::expr_fn::coalesce;
use datafusion::functions_aggregate::sum::sum;
use datafusion::logical_expr::utils::disjunction;
use datafusion::logical_expr::{
    Expr, ExprFunctionExt, LogicalPlan, Operator, binary_expr, cast, ident, lit, when,
};
use futures::TryStreamExt;
use indexmap::IndexSet;
use itertools::Itertools;

use super::totals::{Kind, Totals, aggregate, distinct_values, key_name, total, total_name};
use super::{Edit, States};
use crate::error::Result;
use crate::exec::{Spool, conform, filter, fold, join_null_safe};
use crate::ivm::delta::{Changed, WEIGHT, Weighted};
use crate::ivm::determinism::Ties;
use crate::ivm::lookup::is_plain;
use crate::ivm::parameters::at_time;
use crate::ivm::plans::{project, stacked};
use crate::ivm::root::{Groups, stored_rows};
use crate::ivm::{DeltaPlanner, Obstacle};
use crate::scan::FileSet;

/// Marks a group whose totals no longer follow from the delta.
const STALE: &str = "__accrete_stale";
/// A sum of up to this many floats is computed again whenever it loses one.
const FEW_TERMS: i64 = 64;

impl Totals {
    /// How the stored totals in `files` change, if they do.
    pub async fn update(
        &self,
        states: &mut States<'_>,
        changed: &Changed,
        files: &Arc<FileSet>,
    ) -> Result<Option<Edit>> {
        if !self.has(&Kind::Other) {
            match self
                .by_delta(states, changed, files)
                .await
                .map_err(Obstacle::of)
            {
                Ok(edit) => return Ok(edit),
                Err(Ok(Obstacle::Unbounded(_) | Obstacle::Ties)) if !self.keys.is_empty() => {}
                Err(other) => return Err(other?.into()),
            }
        }
        let (ivm, rows) = (
            states.ivm.refusing(Ties::RefusedInWindows),
            states.substitute(&self.definition)?,
        );
        let Some(assessed) = ivm.assess(&rows, states.then, changed, Some(files)).await? else {
            return Ok(None);
        };
        states.note_estimate(assessed.share);
        let (root, key) = assessed.keyed(changed)?;
        root.describe(&mut states.notes);
        let Some(groups) = ivm
            .affected_groups(&root, &key, files, &mut states.notes)
            .await?
        else {
            return Ok(None);
        };
        Ok(Some(Edit::Groups(Groups {
            stored: ivm.spool(groups.stored).await?.plan(),
            rows: ivm.spool(groups.rows).await?.plan(),
        })))
    }

    async fn by_delta(
        &self,
        states: &mut States<'_>,
        changed: &Changed,
        files: &Arc<FileSet>,
    ) -> Result<Option<Edit>> {
        let (terms, calls) = self.terms()?;
        let mut parts = Vec::new();
        if let Some(delta) = states.delta(&terms, changed, files).await? {
            let keys = (self.key_columns().into_iter()).chain([delta.weight()]);
            parts.push(aggregate(delta.rows, keys.collect(), calls)?);
        }
        let counts = self.totals.iter().positions(|it| it.kind == Kind::Distinct);
        for (at, values) in counts.zip(distinct_values(&self.aggregate)) {
            if let Some(delta) = states.delta(&values, changed, files).await? {
                let own = [lit(1_i64).alias(total_name(at)), delta.weight()];
                let keys = delta.values().into_iter().take(self.keys.len());
                let keys = keys.enumerate().map(|(at, key)| key.alias(key_name(at)));
                parts.push(project(delta.rows, keys.chain(own).collect())?);
            }
        }
        if parts.is_empty() {
            return Ok(None);
        }
        tracing::debug!(rule = "totals");
        states.notes.push(format!(
            "{}: adds the changes to its stored totals",
            self.name()
        ));
        let ivm = states.ivm.refusing(Ties::RefusedInWindows);
        let weight = Arc::new(Field::new(WEIGHT, DataType::Int8, true));
        let schema = Schema::new([&self.columns.stored.fields()[..], &[weight]].concat());
        let parts = parts.into_iter().map(|rows| conform(rows, &schema));
        let (mut parts, mut stored) = (stacked(parts.try_collect()?)?, stored_rows(files)?);
        let mut keys = self.key_columns();
        keys.retain(|key| is_plain(&stored, key));
        let is_whole = keys.is_empty() || files.known_rows() <= ivm.scale.tiny_rows();
        if !is_whole {
            parts = ivm.spool(parts).await?.plan();
            let equal = keys.iter().map(|key| (key.clone(), key.clone())).collect();
            let found = ivm
                .matching(&stored, &parts, equal, NullEquality::NullEqualsNull)
                .await?;
            stored = ivm.spool(found).await?.plan();
        }
        let before = conform(Weighted::all(stored.clone(), 0)?.rows, &schema)?;
        let merged = self.merged(stacked(vec![parts, before])?)?;
        let merged = ivm.planner.hold(ivm.checked(merged)?).await?;
        let rows = self.without_stale(&ivm, states, merged, keys).await?;
        Ok(Some(match is_whole {
            true => Edit::Whole(rows),
            false => Edit::Groups(Groups { stored, rows }),
        }))
    }

    pub fn name(&self) -> String {
        match self.keys.is_empty() {
            true => "aggregate".into(),
            false => format!("aggregate by {}", crate::ivm::operators::names(&self.keys)),
        }
    }

    /// The keys, arguments and filters as a projection of the input, and the calls over its columns.
    fn terms(&self) -> Result<(LogicalPlan, Vec<Expr>)> {
        let mut terms = IndexSet::new();
        let mut column = |expr: &mut Expr| {
            if expr.as_literal().is_none() {
                *expr = ident(format!("term_{}", terms.insert_full(expr.clone()).0));
            }
        };
        let mut calls = Vec::new();
        for (at, total) in self.totals.iter().enumerate() {
            if let Some(mut call) = total.call.clone().filter(|_| total.kind != Kind::Distinct) {
                call.params.order_by.clear();
                (call
                    .params
                    .args
                    .iter_mut()
                    .chain(call.params.filter.as_deref_mut()))
                .for_each(&mut column);
                calls.push(Expr::AggregateFunction(call).alias(total_name(at)));
            }
        }
        let keys = (self.keys.iter().enumerate()).map(|(at, key)| key.clone().alias(key_name(at)));
        let terms =
            (terms.into_iter().enumerate()).map(|(at, term)| term.alias(format!("term_{at}")));
        let input = (*self.aggregate.input).clone();
        Ok((project(input, keys.chain(terms).collect())?, calls))
    }

    /// Adds up `rows`: the stored totals, with the weight 0, and those of the rows that came and went.
    fn merged(&self, rows: LogicalPlan) -> Result<LogicalPlan> {
        let has_sign = |operator| binary_expr(ident(WEIGHT), operator, lit(0_i8));
        let (mut calls, mut values, mut stale) = (Vec::new(), self.key_columns(), Vec::new());
        let mut add = |call: Expr| {
            let name = format!("merged_{}", calls.len());
            calls.push(call.alias(&name));
            ident(name)
        };
        let mut merged: Vec<Expr> = Vec::new();
        for (at, own) in self.totals.iter().enumerate() {
            let stored = self.columns.stored.field(self.keys.len() + at);
            // DataFusion's sum wraps around, and a cast back to 38 digits does not.
            let wide = match stored.data_type() {
                DataType::Decimal128(_, scale) => cast(total(at), DataType::Decimal256(76, *scale)),
                _ => total(at),
            };
            let signed = when(has_sign(Operator::Lt), -wide.clone()).otherwise(wide)?;
            let counted = |count: usize, value| when(merged[count].clone().gt(lit(0_i64)), value);
            merged.push(match &own.kind {
                Kind::Count | Kind::Distinct | Kind::Other => {
                    coalesce(vec![add(sum(signed)), lit(0_i64)])
                }
                Kind::Sum { count } => counted(*count, add(sum(signed))).end()?,
                Kind::Removed {
                    magnitude,
                    count,
                    fractions,
                } => {
                    let mut lost = |at: usize| {
                        sum(total(at))
                            .filter(has_sign(Operator::Lt))
                            .build()
                            .map(&mut add)
                    };
                    let (gone, gone_fractions) = (lost(*magnitude)?, lost(*fractions)?);
                    let [earlier, lately] =
                        [add(sum(total(at))), gone.clone()].map(|it| coalesce(vec![it, lit(0.0)]));
                    let (removed, left) = (earlier + lately, merged[*magnitude].clone());
                    // The error is then of the size of a rebuild's own. NaN and infinity cannot be taken away.
                    let is_close =
                        (removed.clone().lt_eq(left.clone())).and(left.lt(lit(f64::INFINITY)));
                    let is_close = is_close.and(removed.clone().gt_eq(lit(0.0)));
                    // A rebuild has no error for whole numbers, and always the same one for a few fractions.
                    let may_err = when(
                        merged[*fractions].clone().eq(lit(0_i64)),
                        gone_fractions.eq(lit(0_i64)),
                    )
                    .otherwise(merged[*count].clone().gt(lit(FEW_TERMS)))?;
                    stale.push(
                        counted(
                            *count,
                            gone.is_not_null().and(is_close.and(may_err).is_not_true()),
                        )
                        .end()?,
                    );
                    counted(*count, removed).otherwise(lit(0.0))?
                }
                Kind::Extreme(function) => {
                    let mut over = |sign| {
                        function
                            .call(vec![total(at)])
                            .filter(has_sign(sign))
                            .build()
                            .map(&mut add)
                    };
                    let (kept, added, lost) = (
                        over(Operator::GtEq)?,
                        over(Operator::Gt)?,
                        over(Operator::Lt)?,
                    );
                    stale.push(
                        lost.eq(kept.clone())
                            .and(added.eq(kept.clone()).is_not_true()),
                    );
                    kept
                }
            });
        }
        let count = merged[0].clone();
        values.extend((merged.into_iter().enumerate()).map(|(at, it)| it.alias(total_name(at))));
        stale.push(count.clone().lt(lit(0_i64)));
        values.push(
            disjunction(stale)
                .unwrap_or_default()
                .is_true()
                .alias(STALE),
        );
        let mut rows = aggregate(rows, self.key_columns(), calls)?;
        if !self.keys.is_empty() {
            rows = filter(rows, count.not_eq(lit(0_i64)))?;
        }
        let flag = Arc::new(Field::new(STALE, DataType::Boolean, true));
        let schema = Schema::new([&self.columns.stored.fields()[..], &[flag]].concat());
        conform(project(rows, values)?, &schema)
    }

    /// The rows of `merged`, with those that are stale computed again by their `keys`.
    async fn without_stale(
        &self,
        ivm: &DeltaPlanner,
        states: &mut States<'_>,
        merged: Spool,
        keys: Vec<Expr>,
    ) -> Result<LogicalPlan> {
        let (mut stale, mut batches) = (0, merged.stream());
        while let Some(batch) = batches.try_next().await? {
            stale += batch
                .column(batch.num_columns() - 1)
                .as_boolean()
                .true_count();
        }
        let sound = self.columns.to_stored(merged.plan())?;
        if stale == 0 {
            return Ok(sound);
        }
        if keys.is_empty() {
            return Err(Obstacle::Unbounded("the loss of a least or greatest value").into());
        }
        tracing::debug!(rule = "stale groups");
        states.notes.push(format!(
            "{stale} groups have lost a value that they depend on, and are computed again"
        ));
        let rows = at_time(&states.substitute(&self.definition)?, ivm.planner.now())?;
        let rows = fold(&ivm.planner, rows).await?;
        let stale = ivm
            .keys(filter(merged.plan(), ident(STALE))?, &keys)
            .await?;
        let sound = join_null_safe(
            stale.plan(),
            JoinType::RightAnti,
            sound,
            stale.parts(keys.clone()),
        )?;
        let fresh = ivm.rows_with(&rows, &stale, keys).await?;
        Ok(ivm.spool(stacked(vec![sound, fresh])?).await?.plan())
    }
}
