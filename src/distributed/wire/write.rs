//! A write, described so that each task can do a part of it.

use std::sync::Arc;

use datafusion::arrow::compute::SortOptions;
use datafusion::arrow::datatypes::{Field, Schema, SchemaRef};
use datafusion::execution::SendableRecordBatchStream;
use datafusion::physical_expr::PhysicalSortExpr;
use serde::{Deserialize, Serialize};

use super::{Blob, url};
use crate::distributed::Site;
use crate::error::Result;
use crate::scan::IndexedKey;
use crate::table::{FileSizes, Layout, NewFile, NewSchema, Staged, WriteHints};
use crate::write::Writer;
use crate::write::cluster::write_clustered;
use crate::write::file::Sink;
use crate::write::index::Indexer;
use crate::write::stage::as_stored;

/// Sort keys over a table's columns: each expression, `descending` and `nulls_first`.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub(in crate::distributed) struct SortSpec(Vec<(Blob, bool, bool)>);

impl SortSpec {
    pub fn new(order: &[PhysicalSortExpr], site: &Site) -> Result<Self> {
        let key = |PhysicalSortExpr { expr, options }: &PhysicalSortExpr| {
            Ok((site.encode(expr)?, options.descending, options.nulls_first))
        };
        order.iter().map(key).collect::<Result<_>>().map(Self)
    }

    pub fn keys(&self, columns: &Schema, site: &Site) -> Result<Vec<PhysicalSortExpr>> {
        let key = |(expr, descending, nulls_first): &(Blob, bool, bool)| {
            let options = SortOptions::new(*descending, *nulls_first);
            Ok(PhysicalSortExpr::new(site.decode(expr, columns)?, options))
        };
        self.0.iter().map(key).collect()
    }
}

/// The table's URL and schema, and as much of its [`Layout`] as a task needs.
#[derive(Debug, Serialize, Deserialize)]
pub(in crate::distributed) struct WriteSpec {
    table: String,
    schema: SchemaRef,
    order: SortSpec,
    partition_keys: usize,
    few_partitions: bool,
    key_columns: Vec<String>,
    indexed_keys: Vec<Vec<Field>>,
    guesses_indexes: bool,
    /// Rows in a file, a row group and a page.
    sizes: [usize; 3],
    expected_rows: usize,
}

impl WriteSpec {
    pub fn new(writer: &Writer, order: SortSpec, hints: WriteHints) -> Result<Self> {
        let (layout, sizes) = (&writer.layout, writer.layout.sizes);
        let indexed = layout.indexed_keys.iter();
        Ok(Self {
            table: url(&writer.staged.location)?,
            schema: writer.staged.schema().clone(),
            order,
            partition_keys: layout.partition_keys,
            few_partitions: layout.few_partitions,
            key_columns: layout.key_columns.clone(),
            indexed_keys: indexed.map(|key| key.columns().to_vec()).collect(),
            guesses_indexes: hints.guesses_indexes,
            sizes: [sizes.file_rows, sizes.row_group_rows, sizes.page_rows],
            expected_rows: hints.expected_rows,
        })
    }

    /// Writes one task's rows. File names are unique, so a task that runs twice overwrites nothing.
    pub async fn write(
        &self,
        rows: SendableRecordBatchStream,
        site: &Site,
    ) -> Result<Vec<NewFile>> {
        let [file_rows, row_group_rows, page_rows] = self.sizes;
        let indexed = self.indexed_keys.iter().cloned();
        let layout = Layout {
            order: self.order.keys(&self.schema, site)?,
            partition_keys: self.partition_keys,
            few_partitions: self.few_partitions,
            key_columns: self.key_columns.clone(),
            indexed_keys: indexed.filter_map(IndexedKey::new).collect(),
            curve: Vec::new(),
            deletion_vectors: false,
            small_rows: 0,
            sizes: FileSizes {
                file_rows,
                row_group_rows,
                page_rows,
            },
        };
        // This change only tracks the files. The driver's is the one that is committed.
        let schema = NewSchema::Replace(self.schema.clone());
        let staged = Staged::new(&site.locate(&self.table)?, None, schema, &site.meter)?;
        let staged = Arc::new(staged);
        let hints = WriteHints {
            expected_rows: self.expected_rows,
            sorts_all: false,
            guesses_indexes: self.guesses_indexes,
        };
        let sink = Sink {
            state: site.state.clone(),
            indexers: Indexer::all(&site.state, &staged, &layout, hints),
            staged,
            layout: Arc::new(layout),
            hints,
            // Each task has one run of files for rows that come sorted, and one for the rest.
            first_run: 2 * site.partition,
            metrics: Default::default(),
        };
        let mut files = write_clustered(&sink, vec![as_stored(rows, self.schema.clone())]).await;
        match files.as_deref_mut() {
            Ok([first, ..]) => first.segments = sink.staged.take_all_segments(),
            _ => sink.staged.discard().await,
        }
        files
    }
}
