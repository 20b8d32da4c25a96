//! Estimates how much the last run's keys would have pruned, had the table been sorted by each candidate column.

use std::sync::Arc;

use datafusion::arrow::array::{Array, ArrayRef};
use datafusion::arrow::compute::{cast, concat, rank, sort_to_indices};
use datafusion::arrow::datatypes::DataType;
use datafusion::datasource::provider_as_source;
use datafusion::logical_expr::{LogicalPlan, LogicalPlanBuilder, ident, lit};
use itertools::Itertools;

use crate::error::Result;
use crate::exec::{numbered, row_hash};
use crate::insight::examine::BuiltModel;
use crate::insight::scale::Scale;
use crate::prune::supports_min_max;
use crate::table::{AsOf, Version};

const SAMPLE_ROWS: u64 = 200_000;
/// The sample is cut into this many parts, which stand for row groups.
const PARTS: usize = 100;
const MAX_CANDIDATES: usize = 6;

pub(super) struct Clustering {
    /// The column that the table is sorted by now.
    pub current: Option<String>,
    /// Each candidate column, best first, with the share of the table that would have been skipped.
    pub skipped: Vec<(String, f64)>,
}

/// `runs` are newest first. Returns `None` if there is no key, or no last run to compare with its previous version.
pub(super) async fn measure(
    model: &BuiltModel,
    key: &[String],
    runs: &[&Version],
) -> Result<Option<Clustering>> {
    let (table, planner) = (&model.table, model.model.planner());
    let key = key
        .iter()
        .filter(|name| model.type_of(name).is_some_and(supports_min_max))
        .collect_vec();
    let Some(run) = runs.first().filter(|run| !key.is_empty() && run.number > 0) else {
        return Ok(None);
    };
    let meter = Arc::default();
    let (Ok(before), Ok(after)) = futures::join!(
        table.as_of(AsOf::Version(run.number - 1), &meter),
        table.as_of(AsOf::Version(run.number), &meter)
    ) else {
        return Ok(None);
    };
    if before.schema() != table.schema() || before.is_view() {
        return Ok(None);
    }
    let batch = match run.is_build() {
        // A full build writes every row, so take the rows that differ from the previous version.
        true => {
            let rebuild = crate::engine::Rebuild {
                rows: model.model.scan(&after)?,
                query: model.query.clone(),
            };
            let drift = model
                .model
                .compare(
                    &before,
                    &rebuild,
                    &key.iter().copied().cloned().collect_vec(),
                )
                .await?
                .0
                .run()
                .await?;
            LogicalPlanBuilder::new(drift.rows(crate::DriftKind::Changed)?)
                .union(drift.rows(crate::DriftKind::NeverSelected)?)?
                .build()?
        }
        false => LogicalPlanBuilder::scan(
            "batch",
            provider_as_source(Arc::new(after.files_since(Some(&before)))),
            None,
        )?
        .build()?,
    };
    let current = model.model.order(table).await?.0.into_iter().next();
    let times = table
        .schema()
        .fields()
        .iter()
        .filter(|field| Scale::of(field.data_type()) == Some(Scale::Time))
        .map(|field| field.name());
    let candidates = current
        .iter()
        .chain(key.iter().copied())
        .chain(times)
        .unique()
        .take(MAX_CANDIDATES)
        .collect_vec();
    let sample = |rows: LogicalPlan, count: u64, columns: &[&String]| {
        let is_picked = (row_hash(key.iter().map(|name| ident(*name)).collect())
            % lit(count / SAMPLE_ROWS + 1))
        .eq(lit(0_u64));
        LogicalPlanBuilder::new(rows)
            .filter(is_picked)?
            .project(numbered(columns.iter().map(|name| ident(*name)).collect()))?
            .build()
    };
    let stored = sample(
        model.model.scan(&before)?,
        before.files().live_rows().await?,
        &[&key[..], &candidates].concat(),
    )?;
    let batch = sample(
        batch,
        run.figures
            .filter(|_| !run.is_build())
            .map_or(0, |it| it.rows_inserted + it.rows_updated),
        &key,
    )?;
    let (stored, batch) = futures::try_join!(planner.collect(stored), planner.collect(batch))?;
    if stored.num_rows() == 0 || batch.num_rows() == 0 {
        return Ok(None);
    }
    let ranks: Vec<_> = stored
        .columns()
        .iter()
        .zip(batch.columns())
        .map(|(stored, batch)| ranks(stored, batch))
        .try_collect()?;
    let mut skipped = Vec::new();
    for (name, values) in candidates.into_iter().zip(&stored.columns()[key.len()..]) {
        let order = sort_to_indices(values, None, None)?;
        let parts = order.values().chunks(order.len().div_ceil(PARTS));
        // As in a scan, a part is skipped if the min/max of any key column excludes all wanted values.
        let is_skipped = |rows: &&[u32]| {
            ranks.iter().any(|(stored, wanted)| {
                let (least, most) = rows
                    .iter()
                    .map(|&row| stored[row as usize])
                    .minmax()
                    .into_option()
                    .unwrap_or_default();
                wanted
                    .get(wanted.partition_point(|it| *it < least))
                    .is_none_or(|it| *it > most)
            })
        };
        skipped.push((
            name.clone(),
            parts.filter(is_skipped).map(<[_]>::len).sum::<usize>() as f64 / order.len() as f64,
        ));
    }
    skipped.sort_by(|a, b| b.1.total_cmp(&a.1));
    Ok(Some(Clustering { current, skipped }))
}

/// Ranks both arrays together. Returns the rank of each stored value, and the sorted ranks of the wanted ones.
fn ranks(stored: &ArrayRef, wanted: &ArrayRef) -> Result<(Vec<u32>, Vec<u32>)> {
    let mut all = concat(&[stored, wanted])?;
    if all.data_type().is_string() {
        // Arrow cannot rank string views.
        all = cast(&all, &DataType::Utf8)?;
    }
    let mut ranks = rank(&all, None)?;
    let wanted = ranks.split_off(stored.len());
    Ok((ranks, wanted.into_iter().sorted().collect()))
}
