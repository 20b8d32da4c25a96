//! What a strategy is given on an incremental run.

use std::sync::Arc;

use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::datatypes::SchemaRef;
use datafusion::common::{ScalarValue, TableReference};
use datafusion::datasource::provider_as_source;
use datafusion::logical_expr::{LogicalPlan, LogicalPlanBuilder, ident, lit};
use futures::future::BoxFuture;
use parking_lot::Mutex;
use roaring::RoaringTreemap;

use super::{Change, KeySet, LastRun};
use crate::catalog::TableName;
use crate::delta::cast_exact;
use crate::error::Result;
use crate::exec::Spool;
use crate::exec::{Planner, column_position};
use crate::prune::Pruner;
use crate::scan::{FILE, FileSet, FileTable, ROW};
use crate::sql::{Relation, Relations};
use crate::table::TableVersion;

/// The name that qualifies the batch's columns, as in dbt.
pub const SOURCE: &str = "dbt_internal_source";
/// The name that qualifies the stored rows' columns, as in dbt.
pub const DEST: &str = "dbt_internal_dest";

/// A batch, and the version of the table to which it is to be applied.
#[derive(Debug)]
pub struct Increment {
    pub(crate) name: TableName,
    pub(crate) planner: Planner,
    pub(crate) batch: LogicalPlan,
    pub(crate) table: Arc<TableVersion>,
    /// The stored files, read as the schema that the table will have.
    pub(crate) files: Arc<FileSet>,
    /// The model's own rows, before they were given the table's columns and types.
    pub(crate) selected: LogicalPlan,
    /// The columns that this run adds to the table.
    pub(crate) added: Vec<String>,
    /// The table's columns that the model does not select.
    pub(crate) missing: Vec<String>,
    /// Set for a stateful strategy.
    pub(crate) last_run: Option<LastRun>,
    /// The lines that the strategy has given to `explain`.
    pub(crate) notes: Mutex<Vec<String>>,
}

impl Increment {
    /// Plans settings and runs plans.
    pub fn planner(&self) -> &Planner {
        &self.planner
    }

    /// The table's columns.
    pub fn schema(&self) -> &SchemaRef {
        &self.files.schema
    }

    /// The model's rows, qualified by [`SOURCE`]. Each use of this plan runs the model again, so
    /// [`evaluate`](Planner::evaluate) it first if it is needed twice.
    pub fn batch(&self) -> LogicalPlan {
        self.batch.clone()
    }

    /// The table's live rows, qualified by [`DEST`], with two more columns that hold each row's
    /// address. Filters on this plan prune, and only the columns in use are read.
    pub fn stored(&self) -> Result<LogicalPlan> {
        stored_rows(self.files.clone())
    }

    /// Like [`stored`](Self::stored), but it skips the files, row groups and pages that hold none
    /// of `keys`. A few other rows may remain, so join the result with the keys.
    pub fn stored_near(&self, keys: KeySet) -> Result<LogicalPlan> {
        scan(FileTable::new(self.files.clone()).near(Arc::new(self.typed(keys)?)))
    }

    /// Like [`stored_near`](Self::stored_near), but each file whose statistics show that all its
    /// rows have one of `keys` is left out, and retires unread in the change that is returned.
    pub fn retire_files_of(&self, keys: KeySet) -> Result<(Change, LogicalPlan)> {
        self.retire_files_within(self.typed(keys)?)
    }

    /// Adds a line to what [`explain`](crate::Engine::explain) says of the rows that this run selects.
    pub fn explain(&self, line: impl Into<String>) {
        self.notes.lock().push(line.into());
    }

    /// `keys` with the table's own column names and types.
    fn typed(&self, keys: KeySet) -> Result<KeySet> {
        keys.adapted(|name, values| {
            let field = &self.batch.schema().fields()
                [column_position("the key set", name, self.batch.schema())?];
            let fits = field.name() == name && field.data_type() == values.data_type();
            (!fits)
                .then(|| {
                    Ok((
                        field.name().clone(),
                        cast_exact(name, values, field.data_type())?,
                    ))
                })
                .transpose()
        })
    }

    /// Retires, unread, the files that hold nothing but `keys`. Also returns the rows near `keys`
    /// in the other files.
    pub(super) fn retire_files_within(&self, keys: KeySet) -> Result<(Change, LogicalPlan)> {
        let keys = Arc::new(keys);
        let pruner = Pruner::new(None, self.schema(), Some(keys.clone()));
        let (change, others) = self.retire_files(keys.covers(&self.files.zones(&pruner))?)?;
        Ok((change, scan(others.near(keys))?))
    }

    /// Retires the files for which `whole` is true, and returns the others.
    fn retire_files(&self, whole: Vec<bool>) -> Result<(Change, FileTable)> {
        let (whole, others): (Vec<_>, Vec<_>) = (0..whole.len()).partition(|&file| whole[file]);
        let others = FileTable::new(self.files.clone()).only(
            others
                .into_iter()
                .map(|file| (file, RoaringTreemap::new()))
                .collect(),
        );
        if whole.is_empty() {
            return Ok((Change::none(), others));
        }
        let files = LogicalPlanBuilder::values(
            whole
                .into_iter()
                .map(|file| vec![lit(file as u32)])
                .collect(),
        )?;
        let addresses = files.project([
            ident("column1").alias(FILE),
            lit(ScalarValue::UInt64(None)).alias(ROW),
        ])?;
        Ok((Change::none().retire(addresses.build()?)?, others))
    }
}

/// The live rows of `files`, as [`Increment::stored`] gives them.
pub(crate) fn stored_rows(files: Arc<FileSet>) -> Result<LogicalPlan> {
    scan(FileTable::new(files))
}

fn scan(table: FileTable) -> Result<LogicalPlan> {
    let source = provider_as_source(Arc::new(table.with_addresses()));
    Ok(LogicalPlanBuilder::scan(TableReference::bare(DEST), source, None)?.build()?)
}

impl Planner {
    /// A planner whose subqueries can read `batch` by the name [`SOURCE`].
    pub(super) fn with_batch(&self, batch: &Spool) -> Self {
        let relations = WithBatch {
            batch: batch.plan(),
            others: self.relations.clone(),
        };
        Self {
            relations: Arc::new(relations),
            ..self.clone()
        }
    }
}

struct WithBatch {
    batch: LogicalPlan,
    others: Arc<dyn Relations>,
}

impl Relations for WithBatch {
    fn resolve<'a>(
        &'a self,
        relation: &'a Relation,
    ) -> BoxFuture<'a, datafusion::error::Result<LogicalPlan>> {
        Box::pin(async move {
            match relation {
                Relation::Name(parts) if parts.join(".").eq_ignore_ascii_case(SOURCE) => {
                    Ok(self.batch.clone())
                }
                _ => self.others.resolve(relation).await,
            }
        })
    }

    fn collect<'a>(
        &'a self,
        plan: LogicalPlan,
    ) -> BoxFuture<'a, datafusion::error::Result<RecordBatch>> {
        self.others.collect(plan)
    }

    fn macros<'a>(
        &'a self,
    ) -> BoxFuture<'a, datafusion::error::Result<Arc<crate::sql::statement::Macros>>> {
        self.others.macros()
    }
}
