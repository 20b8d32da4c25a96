//! A state table's columns as they are computed, and as a Delta table stores them.

use datafusion::arrow::datatypes::{DataType, SchemaRef};
use datafusion::logical_expr::LogicalPlan;

use crate::delta::stored_schema;
use crate::error::Result;
use crate::exec::conform;

pub(super) struct Columns {
    computed: SchemaRef,
    pub stored: SchemaRef,
}

impl Columns {
    /// Those of `rows`, unless one might not come back from storage as it is.
    pub fn of(rows: &LogicalPlan) -> Option<Self> {
        let computed = rows.schema().inner().clone();
        let stored = stored_schema(&computed).ok()?;
        let comes_back = (computed.fields().iter().zip(stored.fields())).all(|(own, stored)| {
            let own = own.data_type();
            own == stored.data_type()
                || own.is_unsigned_integer()
                || matches!(own, DataType::Utf8 | DataType::Decimal256(..))
        });
        comes_back.then_some(Self { computed, stored })
    }

    /// Those that `rows` lacks are NULL.
    pub fn to_stored(&self, rows: LogicalPlan) -> Result<LogicalPlan> {
        conform(rows, &self.stored)
    }

    pub fn to_computed(&self, rows: LogicalPlan) -> Result<LogicalPlan> {
        conform(rows, &self.computed)
    }
}
