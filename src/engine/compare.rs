//! Sets up the comparison of a model's stored rows with those of its query.

use std::sync::Arc;

use datafusion::logical_expr::{Expr, LogicalPlan, ident};

use super::attempt::Attempt;
use super::model::Materialization;
use crate::drift::{Comparison, grouping_key};
use crate::error::Result;
use crate::exec::conform;
use crate::sql::lineage::replace_columns;
use crate::strategy::{Evolution, OnSchemaChange, WriteMode, key_list, stored_rows};
use crate::table::TableVersion;

impl Attempt {
    /// Compares the stored rows with `rows`, which come from `query`. Also gives the columns that
    /// the table would have with those of `rows`, and the names of the key that is used.
    pub(super) async fn compare(
        &self,
        table: &TableVersion,
        query: &LogicalPlan,
        rows: LogicalPlan,
        key: &[String],
    ) -> Result<(Comparison, Evolution, Vec<String>)> {
        let selected = rows.schema().clone();
        let evolution = self.reconcile(
            table.schema(),
            selected.as_arrow(),
            OnSchemaChange::AppendNewColumns,
            true,
        )?;
        let files = Arc::new(table.files().read_as(evolution.schema.clone(), false));
        let (planner, rebuilt) = (self.planner(), conform(rows, &evolution.schema)?);
        let columns = rebuilt.schema().clone();
        let mut comparison = Comparison::new(&planner, query, rebuilt, stored_rows(files)?);
        (evolution.missing.iter()).for_each(|name| comparison.leave_out(name));

        let own = match &self.model.materialization {
            Materialization::Incremental(strategy) => {
                comparison.key_may_be_group = strategy.write_mode() == WriteMode::ReplaceGroups;
                strategy.key_columns()
            }
            _ => &[],
        };
        let mut implied = grouping_key(query.schema());
        // Each batch has groups of its own.
        if let Materialization::Microbatch(settings) = &self.model.materialization
            && !implied.is_empty()
        {
            let time = settings.column(query.schema())?.1.name().clone();
            implied.extend(Some(time).filter(|time| !implied.contains(time)));
        }
        // A model that groups its rows knows better than a key that stands for many of them.
        let own = if comparison.key_may_be_group && !implied.is_empty() {
            &[]
        } else {
            own
        };
        let key = if own.is_empty() && comparison.key_may_be_group {
            &[]
        } else {
            key
        };
        let names = [key, own, &implied]
            .into_iter()
            .find(|names| !names.is_empty())
            .unwrap_or_default();
        let names = names.iter().flat_map(|name| key_list(name, &columns));
        let names: Vec<_> = names.map(str::to_owned).collect();
        for name in &names {
            let part = match planner.column_or_expr("unique_key", name, &columns).await {
                Ok(part) => part,
                // The name of a key that was given as an `Expr` need not be SQL. Whole rows are compared then.
                // A key that is wrong does not get here: its strategy has refused it in making `rows`.
                Err(error) if key.is_empty() && !error.is_outage() => {
                    comparison.key.clear();
                    break;
                }
                Err(error) => return Err(error),
            };
            comparison
                .key
                .push(replace_columns(&part, |column| Some(ident(&column.name))));
        }
        let mut used = comparison.key.iter().flat_map(Expr::column_refs);
        if used.any(|it| !comparison.compares(&it.name) || evolution.added.contains(&it.name)) {
            comparison.key.clear();
        }
        let names = if comparison.key.is_empty() {
            Vec::new()
        } else {
            names
        };
        Ok((comparison, evolution, names))
    }
}
