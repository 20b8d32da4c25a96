//! A planned scan as plain data: what is wanted of each row, and a share of the row groups for each task.
//!
//! Files and row groups are pruned where the scan is planned. Pages, keys and dead rows are left to the reader.

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use datafusion::arrow::array::{RecordBatch, UInt32Array};
use datafusion::arrow::datatypes::SchemaRef;
use datafusion::common::ScalarValue;
use datafusion::datasource::source::DataSourceExec;
use datafusion::physical_plan::ExecutionPlan;
use deltalake_core::kernel::DeletionVectorDescriptor;
use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt};
use itertools::Itertools;
use roaring::RoaringTreemap;
use serde::{Deserialize, Serialize};

use super::exec::{Scan, assign_partitions};
use super::indexed::Lookups;
use super::read::{Reader, RowGroupScan};
use super::{DataFile, FILE, FileSet};
use crate::delta::deletion_vector::DeletionVector;
use crate::delta::stats::FileStats;
use crate::error::{Error, Result};
use crate::prune::{KeyFilter, PortableKeys, Pruner};
use crate::storage::{Meter, Stores};
use crate::wire::{Blob, Exprs};

/// What a scan for keys decodes of a row that it does not want.
const KEY_WIDTH: usize = 8;

/// The leaf of a plan that reads Parquet files.
#[derive(Clone, Copy)]
pub(crate) struct PlannedScan<'a>(&'a Scan);

/// What all tasks of a scan have in common.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct PortableScan {
    schema: SchemaRef,
    constants: Vec<String>,
    use_key_indexes: bool,
    predicate: Option<(Blob, SchemaRef)>,
    keys: Option<PortableKeys>,
    batch_rows: usize,
}

/// The row groups that one task reads.
#[derive(Debug, Default, Serialize, Deserialize)]
pub(crate) struct Share(Vec<SharedFile>);

#[derive(Debug, Serialize, Deserialize)]
struct SharedFile {
    /// In its table's version, for the addresses of its rows.
    position: u32,
    url: String,
    size: u64,
    rows: Option<u64>,
    constants: Blob,
    /// The URL of its table, and its path in that log.
    logged_as: Option<(String, String)>,
    vector: Option<DeletionVectorDescriptor>,
    left_out: Option<Blob>,
    groups: Vec<(usize, Range<u64>)>,
}

impl<'a> PlannedScan<'a> {
    pub fn of(plan: &'a dyn ExecutionPlan) -> Option<Self> {
        let source = plan.downcast_ref::<DataSourceExec>()?.data_source();
        source.downcast_ref().map(Self)
    }

    fn pieces(self) -> impl Iterator<Item = &'a RowGroupScan> {
        self.0.partitions.iter().flatten()
    }

    /// The rows that pruning has left, dead ones included.
    pub fn rows(self) -> u64 {
        self.pieces().map(RowGroupScan::len).sum()
    }

    /// A guess at how much it decodes.
    pub fn bytes(self) -> u64 {
        let reader = &self.0.reader;
        let width = match reader.key_filter {
            Some(_) => KEY_WIDTH,
            None => reader.row_width().max(1),
        };
        self.rows() * width as u64
    }

    pub fn portable(self, exprs: &dyn Exprs) -> Result<PortableScan> {
        let Reader { files, pruner, .. } = self.0.reader.as_ref();
        // Without it no page is skipped, and the filter above the scan still holds.
        let predicate = (pruner.predicate())
            .and_then(|(expr, columns)| Some((exprs.encode(expr).ok()?, columns.clone())));
        Ok(PortableScan {
            schema: files.schema.clone(),
            constants: files.constants.clone(),
            use_key_indexes: files.use_key_indexes,
            predicate,
            keys: pruner.keys().map(|keys| keys.portable()).transpose()?,
            batch_rows: self.0.reader.batch_rows,
        })
    }

    /// At least one share and at most `count`, in the table's order.
    pub fn shares(self, count: usize) -> Result<Vec<Share>> {
        let share = |pieces: Vec<RowGroupScan>| {
            let files = pieces.chunk_by(|a, b| a.file == b.file);
            files.map(|it| self.shared(it)).try_collect().map(Share)
        };
        let shares = assign_partitions(self.pieces().cloned().collect(), count);
        shares.into_iter().map(share).collect()
    }

    fn shared(self, pieces: &[RowGroupScan]) -> Result<SharedFile> {
        let (reader, position) = (&self.0.reader, pieces[0].file);
        let file = &reader.files.files[position];
        let constants: Vec<_> = (file.constants.iter().map(ScalarValue::to_array)).try_collect()?;
        let left_out = reader.left_out.get(&position).map(|rows| {
            let mut bytes = Vec::new();
            rows.serialize_into(&mut bytes).map(|()| Blob(bytes))
        });
        Ok(SharedFile {
            position: position as u32,
            url: file.location.url()?,
            size: file.size,
            rows: file.stats.num_records,
            constants: Blob::of_arrays(constants)?,
            logged_as: match &file.logged_as {
                Some((table, path)) => Some((table.url()?, path.clone())),
                None => None,
            },
            vector: file.vector.as_ref().map(|it| it.descriptor.clone()),
            left_out: left_out.transpose().map_err(Error::internal)?,
            groups: (pieces.iter().map(|it| (it.group, it.rows.clone()))).collect(),
        })
    }
}

impl PortableScan {
    /// The columns `output` of the wanted rows in `share`.
    pub async fn read(
        &self,
        Share(share): Share,
        output: SchemaRef,
        (stores, meter): (&Stores, &Arc<Meter>),
        exprs: &(dyn Exprs + Sync),
    ) -> Result<BoxStream<'static, Result<RecordBatch>>> {
        let (mut files, mut pieces, mut left_out) = (Vec::new(), Vec::new(), BTreeMap::new());
        for (own, shared) in share.iter().enumerate() {
            files.push(Arc::new(shared.open(stores, meter).await?));
            pieces.extend(shared.groups.iter().map(|(group, rows)| RowGroupScan {
                file: own,
                group: *group,
                rows: rows.clone(),
            }));
            if let Some(Blob(rows)) = &shared.left_out {
                let rows = RoaringTreemap::deserialize_from(&rows[..]);
                left_out.insert(own, rows.map_err(Error::internal)?);
            }
        }
        let files = Arc::new(FileSet {
            schema: self.schema.clone(),
            files,
            use_key_indexes: self.use_key_indexes,
            logged_schema: None,
            constants: self.constants.clone(),
            meter: meter.clone(),
        });
        let keys = self.keys.as_ref().map(PortableKeys::keys).transpose()?;
        let (lookups, key_filter) = match &keys {
            Some(keys) => (
                Lookups::new(&files, keys, &pieces).await?,
                KeyFilter::new(keys)?,
            ),
            None => (None, None),
        };
        let (predicate, columns) = match &self.predicate {
            Some((expr, columns)) => (Some(exprs.decode(expr, columns)?), columns),
            None => (None, &self.schema),
        };
        let address = output.index_of(FILE).ok();
        let reader = Arc::new(Reader {
            pruner: Pruner::new(predicate, columns, keys.map(Arc::new)),
            key_filter,
            lookups,
            left_out: Arc::new(left_out),
            batch_rows: self.batch_rows,
            ..Reader::plain(files, output)
        });
        let read = move |piece: RowGroupScan| {
            let (reader, position) = (reader.clone(), share[piece.file].position);
            let placed = move |batch| in_file(batch?, address, position);
            async move { Ok::<_, Error>(reader.read(piece).await?.map(placed)) }
        };
        let batches = futures::stream::iter(pieces).then(read);
        Ok(batches.try_flatten().boxed())
    }
}

/// `batch` with `position` in its column `address`, which the reader has filled with one in the share.
fn in_file(batch: RecordBatch, address: Option<usize>, position: u32) -> Result<RecordBatch> {
    let Some(address) = address else {
        return Ok(batch);
    };
    let (schema, mut columns, rows) = batch.into_parts();
    columns[address] = Arc::new(UInt32Array::from_value(position, rows));
    Ok(RecordBatch::try_new(schema, columns)?)
}

impl SharedFile {
    async fn open(&self, stores: &Stores, meter: &Arc<Meter>) -> Result<DataFile> {
        let locate = |url| Ok::<_, Error>(stores.locate(url, Path::new("/"))?.metered(meter));
        let constants = self.constants.arrays()?.into_iter();
        let constants = constants.map(|values| ScalarValue::try_from_array(&values, 0));
        let mut file = DataFile::new(locate(&self.url)?, self.size, constants.try_collect()?);
        if let Some((table, path)) = &self.logged_as {
            let (table, mut stats) = (locate(table)?, FileStats::default());
            stats.num_records = self.rows;
            let vector = self.vector.clone().map(|descriptor| DeletionVector {
                table: table.clone(),
                descriptor,
            });
            file = file.logged(&table, path, stats, vector);
        }
        let footer = file.footer().await?;
        let is_same = |(group, rows): &(usize, Range<u64>)| {
            *group < footer.row_groups() && footer.rows_of(*group) == *rows
        };
        match self.groups.iter().all(is_same) {
            true => Ok(file),
            false => Err(Error::file(
                &self.url,
                "this is not the file that the run was planned on",
            )),
        }
    }
}
