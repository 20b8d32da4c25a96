//! Tells when a batch would only replace the rows that were written last by equal ones, as on a run with nothing new.
//!
//! The rows themselves are compared, so nothing is recorded, and a batch that inserts a row costs nothing here.

use std::sync::Arc;

use datafusion::arrow::array::AsArray;
use datafusion::arrow::datatypes::{DataType, Decimal128Type};
use datafusion::arrow::row::{RowConverter, SortField};
use datafusion::common::JoinType;
use datafusion::functions_aggregate::expr_fn::sum;
use datafusion::logical_expr::{Expr, LogicalPlan, LogicalPlanBuilder, cast, ident, lit};
use futures::future::BoxFuture;

use super::{Change, Increment, Spool};
use crate::error::Result;
use crate::exec::{filter, join_null_safe, row_hash, select};
use crate::scan::{FILE, FileTable, ROW};

/// The last write is read only if it has at most this many times the rows that retire.
const MOST_ROWS_READ: u64 = 8;

impl Increment {
    /// `change`, which retires the rows that `retired` addresses, or none if the very same rows arrive.
    /// It `differs` if their numbers show that already.
    pub(super) async fn unless_same(
        &self,
        change: Change,
        retired: &Spool,
        differs: bool,
    ) -> Result<Change> {
        match &change.arrive {
            Some(rows) if !differs && self.are_same_rows(retired, rows.clone()).await? => {
                self.explain("the table has these very rows already");
                Ok(Change::none())
            }
            _ => Ok(change),
        }
    }

    /// Whether `arriving` are the very rows that `retired` addresses, each once. It says no unless the last write holds them all.
    fn are_same_rows<'a>(
        &'a self,
        retired: &'a Spool,
        arriving: LogicalPlan,
    ) -> BoxFuture<'a, Result<bool>> {
        Box::pin(async move {
            let fields = self.schema().fields().iter();
            let fields = fields.map(|it| SortField::new(it.data_type().clone()));
            if !RowConverter::supports_fields(&fields.collect::<Vec<_>>()) {
                return Ok(false);
            }
            let (times, count) = (self.table.file_times(), retired.rows() as u64);
            let first = times.partition_point(|time| Some(time) < times.last());
            let mut written = 0;
            for file in &self.files.files[first..] {
                written += file.live_rows().await?;
            }
            if count == 0 || !(count..=MOST_ROWS_READ * count).contains(&written) {
                return Ok(false);
            }
            let older = filter(retired.plan(), ident(FILE).lt(lit(first as u32)))?;
            if (self.planner.example(older, vec![ident(FILE)]).await?).is_some() {
                return Ok(false);
            }
            let files: Vec<_> = (first..times.len()).collect();
            let stored = FileTable::new(self.files.clone()).of_files(&files);
            let mut stored = crate::sql::unique_scan("written", Arc::new(stored.with_addresses()))?;
            if written > count {
                let addresses = select(retired.plan(), vec![ident(FILE), ident(ROW)])?.build()?;
                let own = addresses.schema().columns().into_iter().map(Expr::Column);
                let on = own.zip([ident(FILE), ident(ROW)]).collect();
                stored = join_null_safe(addresses, JoinType::RightSemi, stored, on)?;
            }
            let (old, new) = futures::try_join!(self.digest(stored), self.digest(arriving))?;
            Ok(old == new)
        })
    }

    /// The sum of the rows' hashes, which two multisets share by a chance of 2^-64.
    async fn digest(&self, rows: LogicalPlan) -> Result<Option<i128>> {
        let columns = self.schema().fields().iter().map(|it| ident(it.name()));
        let hash = cast(row_hash(columns.collect()), DataType::Decimal128(20, 0));
        let total = LogicalPlanBuilder::new(rows)
            .project([hash.alias("hash")])?
            .aggregate(Vec::<Expr>::new(), [sum(ident("hash"))])?;
        let total =
            (self.planner).collect_as(total.build()?, "compare the batch with its stored rows");
        let total = total.await?;
        let sums = total.column(0).as_primitive_opt::<Decimal128Type>();
        let sums = sums.ok_or_else(|| crate::Error::internal("a sum of hashes is no decimal"))?;
        Ok(sums.iter().next().flatten())
    }
}
