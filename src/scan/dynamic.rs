//! Dynamic filters: what a join or a top-k sort learns as it runs about the rows that it can use.
//!
//! They only drop rows that the operator would drop itself, so a scan never waits for one.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use datafusion::arrow::array::{Array, ArrayRef};
use datafusion::arrow::compute::{SortOptions, cast, filter, is_not_null};
use datafusion::arrow::datatypes::{FieldRef, Schema};
use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::execution::memory_pool::MemoryReservation;
use datafusion::logical_expr::Operator;
use datafusion::physical_expr::expressions::{BinaryExpr, Column, DynamicFilterPhysicalExpr, lit};
use datafusion::physical_expr::{PhysicalExpr, PhysicalExprRef};
use parking_lot::Mutex;

use super::filter::Term;
use crate::error::Result;
use crate::prune::{KeyFilter, KeySet, Pruner};

/// So many keys are cheap to use however small the scan.
const FEW_KEYS: u64 = 8192;
/// With fewer of the scan's rows for each key, sorting the keys costs too much, and only their range prunes.
const ROWS_PER_SORTED_KEY: u64 = 16;

/// The values of one key column on a join's build side, once that has been read.
#[derive(Debug, Default)]
pub(crate) struct JoinKeys {
    values: OnceLock<(ArrayRef, MemoryReservation)>,
    /// The most keys that some scan would use.
    most: AtomicU64,
}

impl JoinKeys {
    /// With more values than this, no scan would use them.
    pub fn most(&self) -> usize {
        self.most.load(Relaxed) as usize
    }

    /// `values` are all that the build side has, and `account` counts their memory.
    pub fn publish(&self, values: ArrayRef, account: MemoryReservation) {
        _ = self.values.set((values, account));
    }
}

/// Where a dynamic filter comes from.
#[derive(Debug, Clone)]
pub(crate) enum FilterSource {
    /// A join that has no use for rows without a match, and in which NULL matches nothing.
    Join(Arc<JoinKeys>),
    /// A sort with a limit: its condition, and the first column that it orders by.
    TopK(Arc<DynamicFilterPhysicalExpr>, Column, SortOptions),
}

/// A dynamic filter on one column of a scan.
#[derive(Debug)]
pub(crate) struct DynamicFilter {
    pub(super) column: FieldRef,
    pub(super) source: FilterSource,
    /// Whether it must drop either all rows of a key or none, as they are aggregated before the join.
    whole_keys: bool,
    /// The most keys that it uses.
    most: u64,
    scan_rows: u64,
    /// With the generation of the source that it was made from.
    current: Mutex<Option<(u64, Option<Arc<Snapshot>>)>>,
}

/// A dynamic filter as it stands.
#[derive(Debug)]
pub(super) struct Snapshot {
    pub pruner: Pruner,
    pub term: Term,
}

impl DynamicFilter {
    pub fn new(column: FieldRef, source: FilterSource, whole_keys: bool, scan_rows: u64) -> Self {
        let most = FEW_KEYS.max(scan_rows / 2);
        if let FilterSource::Join(keys) = &source {
            keys.most.fetch_max(most, Relaxed);
        }
        Self {
            column,
            source,
            whole_keys,
            most,
            scan_rows,
            current: Mutex::default(),
        }
    }

    /// `None` while nothing is known.
    pub(super) fn snapshot(&self) -> Result<Option<Arc<Snapshot>>> {
        let mut current = self.current.lock();
        let generation = match &self.source {
            FilterSource::Join(keys) => keys.values.get().is_some().into(),
            FilterSource::TopK(condition, ..) => condition.snapshot_generation(),
        };
        if let Some((seen, snapshot)) = &*current
            && (*seen == generation || self.whole_keys)
        {
            return Ok(snapshot.clone());
        }
        let snapshot = match &self.source {
            FilterSource::Join(keys) => match keys.values.get() {
                Some((values, _)) if values.len() as u64 <= self.most => self.of_keys(values)?,
                _ => None,
            },
            FilterSource::TopK(condition, first, _) => {
                self.of_bound(condition.current()?, first)?
            }
        };
        let (_, snapshot) = current.insert((generation, snapshot.map(Arc::new)));
        Ok(snapshot.clone())
    }

    fn of_keys(&self, values: &ArrayRef) -> Result<Option<Snapshot>> {
        let schema = Arc::new(Schema::new([self.column.clone()]));
        // An integer that the column cannot hold becomes NULL, and matched no row anyway.
        let mut values = cast(values, self.column.data_type())?;
        if values.null_count() > 0 {
            values = filter(&values, &is_not_null(&values)?)?;
        }
        let are_few = values.len() as u64 <= FEW_KEYS.max(self.scan_rows / ROWS_PER_SORTED_KEY);
        let keys = KeySet::default().with_column(self.column.name(), values)?;
        let Some(mut filter) = KeyFilter::new(&keys)? else {
            return Ok(None);
        };
        // Pruning would drop some rows of a key that a Bloom filter lets through.
        let keys = match self.whole_keys && !filter.is_exact() {
            true => {
                filter = filter.without_search();
                None
            }
            false if are_few => Some(keys),
            false => Some(keys.range()?),
        };
        let term = Term::keys(filter, &schema)?;
        Ok(Some(Snapshot {
            pruner: Pruner::new(None, &schema, keys.map(Arc::new)),
            term: if self.whole_keys {
                term
            } else {
                term.optional()
            },
        }))
    }

    /// Of `a < 1 or a = 1 and b < 2`, it keeps what is said of `first`.
    fn of_bound(&self, condition: PhysicalExprRef, first: &Column) -> Result<Option<Snapshot>> {
        let own: PhysicalExprRef = Arc::new(Column::new(self.column.name(), 0));
        let mut is_bounded = false;
        let condition = condition.transform_down(|part| {
            let operator = part.downcast_ref().map(BinaryExpr::op);
            if matches!(operator, Some(Operator::And | Operator::Or)) {
                return Ok(Transformed::no(part));
            }
            let mut operands: Vec<_> = part.children().into_iter().cloned().collect();
            let part = match operands.first_mut() {
                None => part,
                Some(operand) if operand.downcast_ref() == Some(first) => {
                    (*operand, is_bounded) = (own.clone(), true);
                    part.with_new_children(operands)?
                }
                Some(_) => lit(true),
            };
            Ok(Transformed::new(part, true, TreeNodeRecursion::Jump))
        })?;
        if !is_bounded {
            return Ok(None);
        }
        let schema = Arc::new(Schema::new([self.column.clone()]));
        Ok(Some(Snapshot {
            term: Term::predicate(&condition.data, &schema)?.optional(),
            pruner: Pruner::new(Some(condition.data), &schema, None),
        }))
    }
}
