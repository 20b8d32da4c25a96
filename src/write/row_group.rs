//! Encodes one row group as its rows come, each column on a task of its own.

use datafusion::arrow::array::{ArrayRef, RecordBatch};
use datafusion::arrow::datatypes::{FieldRef, Schema};
use datafusion::parquet::arrow::arrow_writer::{
    ArrowColumnChunk, ArrowColumnWriter, compute_leaves,
};
use datafusion::parquet::schema::types::SchemaDescriptor;
use itertools::Itertools;

use crate::error::Result;
use crate::task::side_by_side;

/// Each of the table's columns, with a writer for each of its leaves.
pub(super) struct RowGroup(Vec<(FieldRef, Vec<ArrowColumnWriter>)>);

impl RowGroup {
    pub fn new(
        schema: &Schema,
        leaves: &SchemaDescriptor,
        writers: Vec<ArrowColumnWriter>,
    ) -> Self {
        let fields = schema.fields().iter();
        let mut columns = fields.map(|it| (it.clone(), Vec::new())).collect_vec();
        for (leaf, writer) in writers.into_iter().enumerate() {
            columns[leaves.get_column_root_idx(leaf)].1.push(writer);
        }
        Self(columns)
    }

    pub async fn encode(self, batches: Vec<RecordBatch>) -> Result<Self> {
        let columns = self.0.into_iter().enumerate();
        let tasks = columns.map(|(position, (field, mut writers))| {
            let arrays = batches.iter().map(|batch| batch.column(position).clone());
            let arrays: Vec<ArrayRef> = arrays.collect();
            async move {
                for array in arrays {
                    for (writer, leaf) in writers.iter_mut().zip(compute_leaves(&field, &array)?) {
                        writer.write(&leaf)?;
                    }
                }
                Ok((field, writers))
            }
        });
        let tasks = tasks.collect_vec();
        drop(batches);
        side_by_side(tasks).await.map(Self)
    }

    pub fn close(self) -> Result<Vec<ArrowColumnChunk>> {
        let writers = self.0.into_iter().flat_map(|(_, writers)| writers);
        writers.map(|writer| Ok(writer.close()?)).collect()
    }
}
