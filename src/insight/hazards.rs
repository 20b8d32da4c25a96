//! Detects, from the plan, combinations of filter and strategy that give wrong rows.

use datafusion::arrow::datatypes::DataType;
use datafusion::common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion::logical_expr::{Expr, LogicalPlan};
use itertools::Itertools;

use super::filter::{Filter, Watermark, terms};
use crate::delta::find_field;
use crate::drift::DriftKind;
use crate::engine::Inspection;
use crate::error::Result;
use crate::sql::FunctionId;
use crate::sql::lineage::Origin;
use crate::sql::terms::lies_in_future;
use crate::strategy::WriteMode;
use crate::table::TableVersion;

pub(super) struct Hazard {
    /// The kinds of drift that it causes.
    pub causes: &'static [DriftKind],
    pub text: String,
}

/// `increment` is the plan of an incremental run, in which `filter` was found.
pub(super) async fn find(
    model: &Inspection,
    table: &TableVersion,
    increment: &LogicalPlan,
    filter: &Filter,
) -> Result<Vec<Hazard>> {
    use DriftKind::*;
    let (mut found, strategy) = (Vec::new(), model.kind());
    let mut add = |causes, text| found.push(Hazard { causes, text });
    // A stateful strategy picks its own rows, and needs no filter.
    let appends = !model.is_stateful()
        && model.write_mode() == WriteMode::Append
        && !filter.looks_up_stored_rows;
    if appends && filter.is_empty() {
        add(&[InsertedTwice][..], "append with no incremental filter adds all the source's rows on each run; add a filter, or a unique_key and merge".into());
    }
    let partitions = partition_origins(model, table, increment).await?;
    for mark in &filter.marks {
        let Watermark { text, subject, .. } = mark;
        if appends && mark.overlaps() {
            let (how, way_out) = match mark
                .lookback
                .filter(|lookback| *lookback > 0)
                .zip(mark.scale())
            {
                Some((lookback, scale)) => {
                    (format!("a lookback of {}", scale.distance(lookback)), "")
                }
                None => ("`>=`".to_owned(), "use `>`, or "),
            };
            add(
                &[InsertedTwice],
                format!(
                    "{how} with append: {text} selects stored rows again, and append adds them again; {way_out}merge on a unique_key"
                ),
            );
        }
        let is_date = mark
            .stored_as
            .as_ref()
            .and_then(|name| find_field(table.schema().fields(), name))
            .is_some_and(|(_, field)| *field.data_type() == DataType::Date32);
        if is_date && mark.lookback == Some(0) && !mark.bound.is_inclusive {
            add(
                &[NeverSelected],
                format!(
                    "`>` on the date {subject}: rows of the last stored day that arrive after a run are never selected; use `>=` with a strategy that replaces rows"
                ),
            );
        }
        if mark.bound.value.is_null() {
            add(
                &[NeverSelected],
                format!("{text} passes no row; wrap the bound in coalesce"),
            );
        }
        if lies_in_future(&mark.bound.value, model.planner().now()) {
            add(
                &[NeverSelected],
                format!(
                    "{text} has a bound in the future, so today's rows are never selected; cap it at now(), and look for a stored row with a wrong {subject}"
                ),
            );
        }
        if !partitions.is_empty()
            && !partitions
                .iter()
                .any(|partition| mark.keeps_whole(partition))
        {
            add(
                &[NeverSelected],
                format!(
                    "{strategy} replaces whole partitions, but {text} may select only a part of one, and then the run stops so as not to lose the rest; filter by the partition's own column"
                ),
            );
        }
        if let Some(what) = splits_groups(model, increment, mark) {
            let effect = if appends {
                "a group gets a second row"
            } else {
                "its result replaces the whole one"
            };
            add(
                &[Changed, InsertedTwice, NeverSelected],
                format!(
                    "{text} comes before {what}, so unless all rows of a group arrive in one run, it sees only a part of them and {effect}; filter by whole groups, or use incremental_strategy='auto'"
                ),
            );
        }
    }
    Ok(found)
}

/// The lineage of the partition columns that the strategy overwrites.
async fn partition_origins(
    model: &Inspection,
    table: &TableVersion,
    increment: &LogicalPlan,
) -> Result<Vec<Origin>> {
    let partitions = model
        .partitions(&table.schema().clone().try_into()?)
        .await?;
    let (columns, origins) = (increment.schema().fields(), Origin::of_columns(increment));
    let origin = |partition: &Expr| {
        let column = partition.column_refs().into_iter().next()?;
        let own = origins[find_field(columns, &column.name)?.0].clone();
        // A partition such as the day of a column must not compare equal to the column itself.
        Some(if partition.try_as_col().is_some() {
            own
        } else {
            Origin {
                signature: 0,
                ..own
            }
        })
    };
    Ok(partitions.iter().filter_map(origin).collect())
}

/// Names an aggregate or window above `mark` whose groups the filter may cut in two, if there is one.
fn splits_groups(model: &Inspection, plan: &LogicalPlan, mark: &Watermark) -> Option<&'static str> {
    let mut found = None;
    _ = plan.apply(|node| {
        let (what, input, keys): (_, _, Vec<Expr>) = match node {
            LogicalPlan::Aggregate(node) if !node.aggr_expr.is_empty() => {
                ("an aggregate", &node.input, node.group_expr.clone())
            }
            LogicalPlan::Window(node) => {
                let calls = node.window_expr.iter().filter_map(|call| {
                    match call.clone().unalias_nested().data {
                        // `row_number` is taken for deduplication, which needs only the new rows.
                        call if *FunctionId::of(&call) == FunctionId::RowNumber => None,
                        Expr::WindowFunction(call) => Some(call.params.partition_by),
                        _ => None,
                    }
                });
                match calls.collect_vec().pop() {
                    Some(keys) => ("a window function", &node.input, keys),
                    None => return Ok(TreeNodeRecursion::Continue),
                }
            }
            _ => return Ok(TreeNodeRecursion::Continue),
        };
        let columns = Origin::of_columns(input);
        if terms(model, input)
            .iter()
            .any(|term| term.origin.signature == mark.signature)
            && !keys
                .iter()
                .any(|key| mark.keeps_whole(&Origin::of(key, input.schema(), &columns)))
        {
            found = Some(what);
        }
        Ok(TreeNodeRecursion::Continue)
    });
    found
}
