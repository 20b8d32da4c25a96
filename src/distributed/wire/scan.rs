//! A planned scan, described as its columns and filters, and a split of its row groups for each task.
//!
//! The driver prunes files and row groups. The executor prunes pages, filters by key and skips deleted rows.

use std::collections::BTreeMap;
use std::ops::Range;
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

use super::keys::KeySetSpec;
use super::{Blob, url};
use crate::delta::deletion_vector::DeletionVector;
use crate::delta::stats::FileStats;
use crate::distributed::Site;
use crate::error::{Error, Result};
use crate::prune::{KeyFilter, Pruner};
use crate::scan::exec::{Scan, assign_partitions};
use crate::scan::read::{Reader, RowGroupScan};
use crate::scan::{DataFile, FILE, FileSet};

/// The bytes that a scan for keys decodes of a row that does not match.
const KEY_WIDTH: usize = 8;
/// The largest key set that is sent as it is.
const KEY_SET_BYTES: usize = 8 << 20;

/// The leaf of a plan that reads Parquet files.
#[derive(Clone, Copy)]
pub(in crate::distributed) struct PlannedScan<'a>(&'a Scan);

/// What all tasks of a scan have in common.
#[derive(Debug, Serialize, Deserialize)]
pub(in crate::distributed) struct ScanSpec {
    schema: SchemaRef,
    constants: Vec<String>,
    predicate: Option<(Blob, SchemaRef)>,
    keys: Option<KeySetSpec>,
    batch_rows: usize,
}

/// The row groups that one task reads.
#[derive(Debug, Default, Serialize, Deserialize)]
pub(in crate::distributed) struct Split(Vec<SplitFile>);

#[derive(Debug, Serialize, Deserialize)]
struct SplitFile {
    /// Its position among the files of the table's version, which row addresses refer to.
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

    fn row_groups(self) -> impl Iterator<Item = &'a RowGroupScan> {
        self.0.partitions.iter().flatten()
    }

    /// The rows that pruning and an index have left, deleted ones included.
    pub fn rows(self) -> u64 {
        let hits = |scan| Some(self.0.reader.hits(scan)?.len() as u64);
        let rows = |scan| hits(scan).unwrap_or_else(|| RowGroupScan::len(scan));
        self.row_groups().map(rows).sum()
    }

    /// An estimate of the bytes that it decodes.
    pub fn bytes(self) -> u64 {
        let reader = &self.0.reader;
        let width = match reader.key_filter {
            Some(_) => KEY_WIDTH,
            None => reader.row_width().max(1),
        };
        self.rows() * width as u64
    }

    pub fn spec(self, site: &Site) -> Result<ScanSpec> {
        let Reader { files, pruner, .. } = self.0.reader.as_ref();
        // A predicate that cannot be sent only costs page pruning: the filter above the scan stays.
        let predicate = (pruner.predicate.as_ref())
            .and_then(|it| Some((site.encode(it.orig_expr()).ok()?, it.schema().clone())));
        let keys = (pruner.keys.as_ref()).map(|keys| KeySetSpec::new(keys, KEY_SET_BYTES));
        Ok(ScanSpec {
            schema: files.schema.clone(),
            constants: files.constants.clone(),
            predicate,
            keys: keys.transpose()?,
            batch_rows: self.0.reader.batch_rows,
        })
    }

    /// At least one split and at most `count`, in the table's order.
    pub fn splits(self, count: usize) -> Result<Vec<Split>> {
        let split = |row_groups: Vec<RowGroupScan>| {
            let files = row_groups.chunk_by(|a, b| a.file == b.file);
            files.map(|it| self.split_file(it)).try_collect().map(Split)
        };
        let splits = assign_partitions(self.row_groups().cloned().collect(), count);
        splits.into_iter().map(split).collect()
    }

    fn split_file(self, row_groups: &[RowGroupScan]) -> Result<SplitFile> {
        let (reader, position) = (&self.0.reader, row_groups[0].file);
        let file = &reader.files.files[position];
        let constants: Vec<_> = (file.constants.iter().map(ScalarValue::to_array)).try_collect()?;
        let mut left_out = reader.left_out.get(&position).cloned();
        // The driver has asked the index, and a task reads only the rows that it found.
        for scan in row_groups {
            if let Some(hits) = reader.hits(scan) {
                let mut missed = RoaringTreemap::new();
                missed.insert_range(scan.rows.clone());
                missed -= RoaringTreemap::from_iter(hits.iter().map(|hit| u64::from(hit.row)));
                missed.optimize();
                *left_out.get_or_insert_default() |= missed;
            }
        }
        let left_out = left_out.map(|rows| {
            let mut bytes = Vec::new();
            rows.serialize_into(&mut bytes).map(|()| Blob(bytes))
        });
        Ok(SplitFile {
            position: position as u32,
            url: url(&file.location)?,
            size: file.size,
            rows: file.stats.num_records,
            constants: Blob::of_arrays(constants)?,
            logged_as: match &file.logged_as {
                Some((table, path)) => Some((url(table)?, path.clone())),
                None => None,
            },
            vector: file.vector.as_ref().map(|it| it.descriptor.clone()),
            left_out: left_out.transpose().map_err(Error::internal)?,
            groups: (row_groups.iter().map(|it| (it.group, it.rows.clone()))).collect(),
        })
    }
}

impl ScanSpec {
    /// The columns `output` of the wanted rows in `split`.
    pub async fn read(
        &self,
        Split(split): Split,
        output: SchemaRef,
        site: &Site,
    ) -> Result<BoxStream<'static, Result<RecordBatch>>> {
        let (mut files, mut row_groups, mut left_out) = (Vec::new(), Vec::new(), BTreeMap::new());
        for (own, part) in split.iter().enumerate() {
            files.push(Arc::new(part.open(site).await?));
            row_groups.extend(part.groups.iter().map(|(group, rows)| RowGroupScan {
                file: own,
                group: *group,
                rows: rows.clone(),
            }));
            if let Some(Blob(rows)) = &part.left_out {
                let rows = RoaringTreemap::deserialize_from(&rows[..]);
                left_out.insert(own, rows.map_err(Error::internal)?);
            }
        }
        let files = Arc::new(FileSet {
            schema: self.schema.clone(),
            files,
            indexes: None,
            logged_schema: None,
            constants: self.constants.clone(),
            meter: site.meter.clone(),
        });
        let keys = self.keys.as_ref().map(KeySetSpec::keys).transpose()?;
        let key_filter = keys.as_ref().map(KeyFilter::new).transpose()?.flatten();
        let (predicate, columns) = match &self.predicate {
            Some((expr, columns)) => (Some(site.decode(expr, columns)?), columns),
            None => (None, &self.schema),
        };
        let address = output.index_of(FILE).ok();
        let reader = Arc::new(Reader {
            pruner: Pruner::new(predicate, columns, keys.map(Arc::new)),
            key_filter,
            left_out: Arc::new(left_out),
            batch_rows: self.batch_rows,
            ..Reader::plain(files, output)
        });
        let read = move |group: RowGroupScan| {
            let (reader, position) = (reader.clone(), split[group.file].position);
            let placed = move |batch| in_file(batch?, address, position);
            async move { Ok::<_, Error>(reader.read(group).await?.map(placed)) }
        };
        let batches = futures::stream::iter(row_groups).then(read);
        Ok(batches.try_flatten().boxed())
    }
}

/// Sets the column `address` to the file's `position` in the table. The reader knows only that in the split.
fn in_file(batch: RecordBatch, address: Option<usize>, position: u32) -> Result<RecordBatch> {
    let Some(address) = address else {
        return Ok(batch);
    };
    let (schema, mut columns, rows) = batch.into_parts();
    columns[address] = Arc::new(UInt32Array::from_value(position, rows));
    Ok(RecordBatch::try_new(schema, columns)?)
}

impl SplitFile {
    async fn open(&self, site: &Site) -> Result<DataFile> {
        let constants = self.constants.arrays()?.into_iter();
        let constants = constants.map(|values| ScalarValue::try_from_array(&values, 0));
        let mut file = DataFile::new(
            site.metered(&self.url)?,
            self.size,
            constants.try_collect()?,
        );
        if let Some((table, path)) = &self.logged_as {
            let (table, mut stats) = (site.metered(table)?, FileStats::default());
            stats.num_records = self.rows;
            let vector = self.vector.clone().map(|descriptor| DeletionVector {
                table: table.clone(),
                descriptor,
            });
            file = file.logged(&table, path, stats, vector);
        }
        let footer = file.footer().await?;
        let is_same = |(group, rows): &(usize, Range<u64>)| match *group {
            RowGroupScan::EVERY_GROUP => footer.rows() == rows.end,
            group => group < footer.row_groups() && footer.rows_of(group) == *rows,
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
