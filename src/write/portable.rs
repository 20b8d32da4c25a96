//! A write as plain data, so that tasks in other processes can each do a part of it.

use std::path::Path;
use std::sync::Arc;

use datafusion::arrow::compute::SortOptions;
use datafusion::arrow::datatypes::{Field, SchemaRef};
use datafusion::datasource::provider_as_source;
use datafusion::execution::{SendableRecordBatchStream, SessionState};
use datafusion::logical_expr::{LogicalPlan, LogicalPlanBuilder};
use datafusion::physical_expr::PhysicalSortExpr;
use itertools::Itertools;
use serde::{Deserialize, Serialize};

use super::cluster::write_clustered;
use super::compaction::SMALL_BYTES;
use super::file::Sink;
use super::stage::as_stored;
use super::{FileSizes, Fill, Layout, Writer};
use crate::error::Result;
use crate::scan::{FileTable, IndexedKey};
use crate::storage::{Meter, Stores};
use crate::table::{NewFile, NewSchema, Staged};
use crate::wire::{Blob, Exprs};

/// Sort keys over a table's columns.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct PortableOrder(Vec<(Blob, bool, bool)>);

impl PortableOrder {
    pub fn new(order: &[PhysicalSortExpr], exprs: &dyn Exprs) -> Result<Self> {
        let key = |key: &PhysicalSortExpr| {
            let SortOptions {
                descending,
                nulls_first,
            } = key.options;
            Ok((exprs.encode(&key.expr)?, descending, nulls_first))
        };
        order.iter().map(key).collect::<Result<_>>().map(Self)
    }

    pub fn keys(&self, columns: &SchemaRef, exprs: &dyn Exprs) -> Result<Vec<PhysicalSortExpr>> {
        let key = |(expr, descending, nulls_first): &(Blob, bool, bool)| {
            let options = SortOptions::new(*descending, *nulls_first);
            Ok(PhysicalSortExpr::new(exprs.decode(expr, columns)?, options))
        };
        self.0.iter().map(key).collect()
    }
}

/// Where files go, and what they are to be like.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct PortableWrite {
    table: String,
    schema: SchemaRef,
    order: PortableOrder,
    partition_keys: usize,
    few_partitions: bool,
    key_columns: Vec<String>,
    indexed_key: Vec<Field>,
    /// Rows in a file, a row group and a page.
    sizes: [usize; 3],
    expected_rows: usize,
}

impl Writer {
    /// The order of rows in files. A curve is fitted to `sample`, which has the table's columns.
    pub async fn order(&self, sample: &LogicalPlan) -> Result<Vec<PhysicalSortExpr>> {
        Ok(self.sink(sample, Fill::WHOLE).await?.layout.order.clone())
    }

    pub fn portable(&self, order: PortableOrder, expected_rows: usize) -> Result<PortableWrite> {
        let Layout { sizes, .. } = *self.layout;
        let indexed = self.layout.indexed_key.as_ref();
        Ok(PortableWrite {
            table: self.staged.location().url()?,
            schema: self.staged.schema().clone(),
            order,
            partition_keys: self.layout.partition_keys,
            few_partitions: self.layout.few_partitions,
            key_columns: self.layout.key_columns.clone(),
            indexed_key: indexed.map_or_else(Vec::new, |key| key.columns().to_vec()),
            sizes: [sizes.file_rows, sizes.row_group_rows, sizes.page_rows],
            expected_rows,
        })
    }

    /// Takes over the files of each task. Neighbouring tasks that had few rows, as after a filter or
    /// a total, would leave many small files, so theirs are written again together.
    pub async fn adopt(&self, tasks: Vec<Vec<NewFile>>) -> Result<Vec<NewFile>> {
        for name in tasks.iter().flatten().flat_map(|file| self.names(file)) {
            self.staged.reserve(&name)?;
        }
        let full = self.layout.sizes.file_rows as u64;
        let (mut group, mut held) = (0, 0);
        let groups = tasks.into_iter().chunk_by(|files| {
            let rows: u64 = files.iter().map(NewFile::rows).sum();
            let bytes: u64 = files.iter().map(NewFile::size).sum();
            let rows = if rows < full / 8 && bytes < SMALL_BYTES {
                rows
            } else {
                full
            };
            if held + rows > full {
                (group, held) = (group + 1, 0);
            }
            held += rows;
            group
        });
        let groups = groups.into_iter().map(|(_, tasks)| {
            let tasks = tasks.filter(|files| !files.is_empty());
            tasks.collect_vec()
        });
        let (mut files, mut small, mut plans) = (Vec::new(), Vec::new(), Vec::new());
        for tasks in groups.collect_vec() {
            let is_alone = tasks.len() <= 1;
            let own = tasks.into_iter().flatten().collect_vec();
            if is_alone {
                files.extend(own);
            } else {
                let table = FileTable::new(self.staged.preview_of(&own)?.files().clone());
                let table = provider_as_source(Arc::new(table));
                plans.push(
                    LogicalPlanBuilder::scan(format!("small_{}", plans.len()), table, None)?
                        .build()?,
                );
                small.extend(own);
            }
        }
        files.extend(self.write_again(plans).await?.into_iter().flatten());
        let small = small.iter().flat_map(|file| self.names(file));
        self.staged.delete(small.collect()).await?;
        Ok(files)
    }

    /// A data file's own name, and its index's.
    fn names(&self, file: &NewFile) -> Vec<String> {
        let index = self.layout.indexed_key.as_ref();
        let index = index.map(|key| key.index_of(file.name()));
        [file.name().to_owned()].into_iter().chain(index).collect()
    }
}

impl PortableWrite {
    /// Writes the part of one task, whose number sorts its files among those of the others. The
    /// names are new each time, so a task that runs twice harms no file of the other run.
    pub async fn write(
        &self,
        rows: SendableRecordBatchStream,
        task: usize,
        (state, stores, meter): (&Arc<SessionState>, &Stores, &Arc<Meter>),
        exprs: &(dyn Exprs + Sync),
    ) -> Result<Vec<NewFile>> {
        let (table, schema) = (stores.locate(&self.table, Path::new("/"))?, &self.schema);
        let [file_rows, row_group_rows, page_rows] = self.sizes;
        let layout = Layout {
            order: self.order.keys(schema, exprs)?,
            partition_keys: self.partition_keys,
            few_partitions: self.few_partitions,
            key_columns: self.key_columns.clone(),
            indexed_key: IndexedKey::new(self.indexed_key.clone()),
            curve: Vec::new(),
            deletion_vectors: false,
            sizes: FileSizes {
                file_rows,
                row_group_rows,
                page_rows,
            },
        };
        // It only holds the files, and is never committed.
        let staged = Staged::new(&table, None, NewSchema::Replace(schema.clone()), meter)?;
        let sink = Sink {
            state: state.clone(),
            staged: Arc::new(staged),
            layout: Arc::new(layout),
            expected_rows: self.expected_rows,
            sorts_all: false,
            // One run for rows that come in order, and one for the rest.
            first_run: 2 * task,
            metrics: Default::default(),
        };
        let files = write_clustered(&sink, vec![as_stored(rows, schema.clone())]).await;
        if files.is_err() {
            sink.staged.discard().await;
        }
        files
    }
}
