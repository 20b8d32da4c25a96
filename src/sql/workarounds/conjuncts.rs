//! Keeps one term of a filter from failing on rows that another term rejects.
//!
//! The optimizer joins a view's `where kind = 'number'` and its reader's `where value::int > 0` into
//! one condition, whose terms DataFusion evaluates in all rows. On DuckDB, the cast never sees the others.
//!
//! ```text
//! select v from (values ('1', true), ('2', true), ('x', false)) t(v, ok) where ok and v::int > 1
//! right: 2
//! DataFusion: error: Cannot cast string 'x'
//! ```

use std::fmt;
use std::hash::{Hash, Hasher};
use std::sync::Arc;

use datafusion::arrow::array::{BooleanArray, RecordBatch};
use datafusion::arrow::compute::kernels::cmp::not_distinct;
use datafusion::arrow::datatypes::{DataType, Schema};
use datafusion::common::Result;
use datafusion::common::config::ConfigOptions;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::logical_expr::ColumnarValue;
use datafusion::physical_expr::PhysicalExpr;
use datafusion::physical_expr::utils::{conjunction, split_conjunction};
use datafusion::physical_optimizer::PhysicalOptimizerRule;
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_plan::filter::{FilterExec, FilterExecBuilder};

use crate::sql::fallible::may_fail;

/// It runs first, so that no other rule counts on what it hides.
#[derive(Debug)]
pub(crate) struct GuardConjuncts;

impl PhysicalOptimizerRule for GuardConjuncts {
    fn optimize(
        &self,
        plan: Arc<dyn ExecutionPlan>,
        _: &ConfigOptions,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        let guarded = plan.transform_up(|node| {
            let Some(filter) = node.downcast_ref::<FilterExec>() else {
                return Ok(Transformed::no(node));
            };
            let terms = split_conjunction(filter.predicate());
            if terms.len() < 2 || !terms.iter().any(|term| may_fail(term)) {
                return Ok(Transformed::no(node));
            }
            // The plain terms stay in sight too, for estimates and for what they say of order.
            let plain = terms.into_iter().filter(|term| !may_fail(term)).cloned();
            let all = Arc::new(Conjuncts(filter.predicate().clone())) as _;
            let predicate = conjunction(plain.chain([all]));
            let filter = FilterExecBuilder::from(filter).with_predicate(predicate);
            Ok(Transformed::yes(Arc::new(filter.build()?) as _))
        });
        Ok(guarded?.data)
    }

    fn name(&self) -> &str {
        "guard_conjuncts"
    }

    fn schema_check(&self) -> bool {
        true
    }
}

/// A filter's whole condition. It may give false for NULL.
#[derive(Debug, Eq)]
pub(crate) struct Conjuncts(pub Arc<dyn PhysicalExpr>);

impl Conjuncts {
    /// Lets each term that can be evaluated narrow the rows, and tries the others again on those.
    fn one_by_one(&self, batch: &RecordBatch) -> Result<BooleanArray> {
        let mut passed = BooleanArray::from(vec![true; batch.num_rows()]);
        let mut pending = split_conjunction(&self.0);
        loop {
            let (count, mut failure) = (pending.len(), None);
            for term in std::mem::take(&mut pending) {
                match term.evaluate_selection(batch, &passed) {
                    Ok(holds) => {
                        let holds = holds.into_array(batch.num_rows())?;
                        let holds = not_distinct(&holds, &BooleanArray::new_scalar(true))?;
                        passed = BooleanArray::new(passed.values() & holds.values(), None);
                    }
                    Err(error) => {
                        pending.push(term);
                        failure = Some(error);
                    }
                }
            }
            match failure {
                None => return Ok(passed),
                Some(error) if pending.len() == count => return Err(error),
                Some(_) => {}
            }
        }
    }
}

impl PhysicalExpr for Conjuncts {
    fn data_type(&self, _: &Schema) -> Result<DataType> {
        Ok(DataType::Boolean)
    }

    fn nullable(&self, _: &Schema) -> Result<bool> {
        Ok(true)
    }

    fn evaluate(&self, batch: &RecordBatch) -> Result<ColumnarValue> {
        let slowly = |_| Ok(ColumnarValue::Array(Arc::new(self.one_by_one(batch)?)));
        self.0.evaluate(batch).or_else(slowly)
    }

    fn children(&self) -> Vec<&Arc<dyn PhysicalExpr>> {
        vec![&self.0]
    }

    fn with_new_children(
        self: Arc<Self>,
        children: Vec<Arc<dyn PhysicalExpr>>,
    ) -> Result<Arc<dyn PhysicalExpr>> {
        Ok(Arc::new(Self(conjunction(children))))
    }

    fn fmt_sql(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt_sql(f)
    }
}

impl fmt::Display for Conjuncts {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "guarded({})", self.0)
    }
}

impl PartialEq for Conjuncts {
    fn eq(&self, other: &Self) -> bool {
        self.0.eq(&other.0)
    }
}

impl Hash for Conjuncts {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.0.hash(state);
    }
}
