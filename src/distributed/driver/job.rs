//! A plan that the cluster has taken.

use std::sync::Arc;

use datafusion::arrow::datatypes::SchemaRef;
use datafusion::execution::SendableRecordBatchStream as Rows;
use datafusion::logical_expr::LogicalPlan;
use datafusion::physical_expr::PhysicalExprRef;
use futures::future::BoxFuture;
use serde::de::DeserializeOwned;

use super::{Run, client};
use crate::distributed::plan::{Draft, Part, Plan, Scratch, ScratchTable, Site, Step, Work, items};
use crate::error::Result;
use crate::exec::{Job, Kept};
use crate::table::NewFile;
use crate::wire::Exprs;
use crate::write::{Fill, Writer};

pub(super) struct Taken {
    pub run: Arc<Run>,
    pub site: Arc<Site>,
    pub logical: LogicalPlan,
    pub draft: Draft,
    pub least_tasks: usize,
}

impl Taken {
    /// Runs the plan, with what `last` puts on top of it.
    pub async fn submit(&self, last: impl FnOnce(Plan) -> Result<Plan>) -> Result<Vec<Rows>> {
        let marker = self.run.marker().await?;
        let plan = self
            .draft
            .send(self.least_tasks, &self.run.start()?)
            .await?;
        client::run(&self.run.cluster, last(plan)?, &marker, &self.site).await
    }

    /// What each task of a job's last step has written.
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
        let work = Work::Keep {
            start: self.run.start()?,
            schema: schema.clone(),
            condition: condition.map(|it| self.site.encode(&it)).transpose()?,
        };
        let done = self.submit(|plan| Ok(Step::last(work, plan, &self.site)));
        let written = Self::written::<(Part, usize)>(done.await?).await?;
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

impl Job for Taken {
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

    fn write(self: Box<Self>, writer: &Writer, fill: Fill) -> BoxFuture<'_, Result<Vec<NewFile>>> {
        Box::pin(super::write::write(*self, writer, fill))
    }
}
