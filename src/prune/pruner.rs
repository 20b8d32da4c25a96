//! Tests zones against a scan's predicate and key set.

use std::collections::BTreeSet;
use std::sync::Arc;

use datafusion::arrow::datatypes::{DataType, SchemaRef};
use datafusion::common::tree_node::TreeNode;
use datafusion::physical_expr::PhysicalExpr;
use datafusion::physical_expr::expressions::{CastExpr, TryCastExpr};
use datafusion::physical_expr::utils::{collect_columns, conjunction_opt, split_conjunction};
use datafusion::physical_optimizer::pruning::{PruningPredicate, PruningPredicateBuilder};

use super::{KeySet, MinMaxStats, Zones};
use crate::error::Result;

/// A scan's predicate and key set, prepared for testing zones.
#[derive(Debug, Clone, Default)]
pub(crate) struct Pruner {
    pub predicate: Option<PruningPredicate>,
    pub keys: Option<Arc<KeySet>>,
    columns: BTreeSet<String>,
}

impl Pruner {
    pub fn new(
        predicate: Option<Arc<dyn PhysicalExpr>>,
        schema: &SchemaRef,
        keys: Option<Arc<KeySet>>,
    ) -> Self {
        let terms = predicate.iter().flat_map(split_conjunction);
        let predicate = conjunction_opt(terms.filter(|term| keeps_order(term, schema)).cloned())
            .and_then(|predicate| {
                PruningPredicateBuilder::new()
                    .with_file_schema(schema.clone())
                    .try_build(predicate)
                    .ok()
            })
            .filter(|predicate| !predicate.always_true());
        let tested = predicate
            .iter()
            .flat_map(|predicate| collect_columns(predicate.orig_expr()));
        let mut columns: BTreeSet<_> = tested.map(|column| column.name().to_owned()).collect();
        columns.extend(
            keys.iter()
                .flat_map(|keys| keys.columns())
                .map(|column| column.name.clone()),
        );
        Self {
            predicate,
            keys,
            columns,
        }
    }

    /// The columns whose bounds it can use. With none, it keeps every zone.
    pub fn columns(&self) -> impl Iterator<Item = &str> {
        self.columns.iter().map(String::as_str)
    }

    /// Collects the statistics of those columns for `count` zones.
    pub fn zones(
        &self,
        count: usize,
        mut bounds: impl FnMut(&str) -> Option<MinMaxStats>,
    ) -> Zones {
        let known = self
            .columns()
            .filter_map(|name| Some((name.to_owned(), bounds(name)?)));
        Zones {
            count,
            columns: known.collect(),
        }
    }

    /// For each zone, whether it may hold a wanted row.
    pub fn keep(&self, zones: &Zones) -> Result<Vec<bool>> {
        // A predicate can fail on a min or max that is not a real value, such as a truncated string.
        let pruned = self
            .predicate
            .as_ref()
            .and_then(|predicate| predicate.prune(zones).ok());
        let mut keep = pruned.unwrap_or_else(|| vec![true; zones.count]);
        if let Some(keys) = &self.keys {
            keys.prune(zones, &mut keep)?;
        }
        Ok(keep)
    }
}

/// DataFusion applies a predicate's casts to the min and max, which is sound only for monotonic casts. For example 0
/// lies between -1 and 1, but cast to boolean, `false` does not lie between `true` and `true`.
fn keeps_order(term: &Arc<dyn PhysicalExpr>, schema: &SchemaRef) -> bool {
    let unordered = term.exists(|expr| {
        let input = match (
            expr.downcast_ref::<CastExpr>(),
            expr.downcast_ref::<TryCastExpr>(),
        ) {
            (Some(cast), _) => cast.expr(),
            (_, Some(cast)) => cast.expr(),
            _ => return Ok(false),
        };
        let (from, to) = (input.data_type(schema)?, expr.data_type(schema)?);
        let instant = |data_type: &DataType| match data_type {
            DataType::Timestamp(_, zone) => {
                matches!(zone.as_deref(), None | Some("UTC" | "+00:00"))
            }
            other => *other == DataType::Date32,
        };
        Ok(!(from.is_numeric() && to.is_numeric()
            || instant(&from) && instant(&to)
            || from.is_string() && to.is_string()))
    });
    matches!(unordered, Ok(false))
}
