//! One plan that runs on the cluster, and the three things that can become of its rows.

use std::sync::Arc;

use datafusion::arrow::datatypes::SchemaRef;
use datafusion::execution::SendableRecordBatchStream as Rows;
use datafusion::logical_expr::LogicalPlan;
use datafusion::physical_expr::PhysicalExprRef;
use futures::future::BoxFuture;
use serde::de::DeserializeOwned;

use super::{Driver, client};
use crate::distributed::Site;
use crate::distributed::plan::{
    DraftPlan, Plan, Scratch, ScratchPart, ScratchTable, StepExec, StepKind, items,
};
use crate::error::Result;
use crate::exec::workers::{Job, Kept};
use crate::table::{Layout, NewFile, Staged, WriteHints};
use crate::write::Writer;

pub(super) struct ClusterJob {
    pub driver: Arc<Driver>,
    pub site: Arc<Site>,
    pub logical: LogicalPlan,
    pub draft: DraftPlan,
    pub min_tasks: usize,
}

impl ClusterJob {
    /// Runs the plan, under the final step that `last` adds.
    pub async fn submit(&self, last: impl FnOnce(Plan) -> Result<Plan>) -> Result<Vec<Rows>> {
        let marker = self.driver.marker().await?;
        let plan = self
            .draft
            .send(self.min_tasks, &self.driver.prefix()?)
            .await?;
        client::run(&self.driver.cluster, last(plan)?, &marker, &self.site).await
    }

    /// What each task of the final step reports that it has written.
    pub async fn written<T: DeserializeOwned>(partitions: Vec<Rows>) -> Result<Vec<T>> {
        let mut all = Vec::new();
        for rows in partitions {
            all.extend(items(rows).await?);
        }
        Ok(all)
    }

    pub async fn kept(
        &self,
        schema: SchemaRef,
        condition: Option<PhysicalExprRef>,
    ) -> Result<Kept> {
        let work = StepKind::Keep {
            prefix: self.driver.prefix()?,
            schema: schema.clone(),
            condition: condition.map(|it| self.site.encode(&it)).transpose()?,
        };
        let done = self.submit(|plan| Ok(StepExec::last(work, plan, &self.site)));
        let written = Self::written::<(ScratchPart, usize)>(done.await?).await?;
        let (parts, left_out): (Vec<_>, Vec<_>) = written.into_iter().unzip();
        self.site.meter.left_out_rows(left_out.into_iter().sum());
        let site = self.site.clone();
        let scratch = Scratch {
            parts,
            schema,
            site,
        };
        Ok(Kept {
            rows: scratch.size().rows as usize,
            table: Arc::new(ScratchTable(Arc::new(scratch))),
        })
    }
}

impl Job for ClusterJob {
    fn rows(self: Box<Self>) -> BoxFuture<'static, Result<Vec<Rows>>> {
        Box::pin(async move { self.submit(Ok).await })
    }

    fn keep(
        self: Box<Self>,
        schema: SchemaRef,
        condition: Option<PhysicalExprRef>,
    ) -> BoxFuture<'static, Result<Kept>> {
        Box::pin(async move { self.kept(schema, condition).await })
    }

    fn write(
        self: Box<Self>,
        staged: Arc<Staged>,
        layout: Arc<Layout>,
        hints: WriteHints,
    ) -> BoxFuture<'static, Result<Vec<NewFile>>> {
        let state = self.site.state.clone();
        let writer = Writer {
            state,
            staged,
            layout,
        };
        Box::pin(async move { super::write::write(*self, &writer, hints).await })
    }
}
