//! A scan in two passes: a few columns with each row's address, and then the rows that were chosen by them.

use std::collections::BTreeMap;
use std::sync::Arc;

use datafusion::arrow::array::{ArrayRef, AsArray};
use datafusion::arrow::datatypes::{DataType, Field, Schema, UInt32Type, UInt64Type};
use roaring::{RoaringBitmap, RoaringTreemap};

use super::exec::Scan;
use super::provider::{FILE, ROW};
use super::read::Reader;

/// For each file of a scan, a bit for each row that has not been chosen.
#[derive(Debug, Default)]
pub(crate) struct Unchosen(BTreeMap<usize, Vec<u8>>);

impl Unchosen {
    pub fn bytes(&self) -> usize {
        self.0.values().map(Vec::len).sum()
    }

    /// Chooses the rows with these values of [`FILE`] and [`ROW`].
    pub fn choose(&mut self, files: &ArrayRef, rows: &ArrayRef) {
        let mut rows = rows.as_primitive::<UInt64Type>().values().iter();
        for run in (files.as_primitive::<UInt32Type>().values()).chunk_by(|a, b| a == b) {
            let bits = self.0.entry(run[0] as usize).or_default();
            for row in rows.by_ref().take(run.len()) {
                bits[(row / 8) as usize] &= !(1 << (row % 8));
            }
        }
    }
}

impl Scan {
    /// The first pass: `columns`, [`FILE`] and [`ROW`]. `None` unless the scan has `least_rows`, and
    /// its other columns are wide enough to pay for reading these twice.
    pub fn first_pass(&self, columns: &[usize], least_rows: u64) -> Option<Self> {
        let (reader, groups) = (self.reader.filterable()?, self.partitions.iter().flatten());
        let mut fields = reader.output.project(columns).ok()?.fields().to_vec();
        fields.push(Field::new(FILE, DataType::UInt32, false).into());
        fields.push(Field::new(ROW, DataType::UInt64, false).into());
        let output = Arc::new(Schema::new(fields));
        let reader = Reader { output, ..reader };
        let pays = groups.clone().map(|it| it.len()).sum::<u64>() >= least_rows
            && groups.clone().all(|it| it.rows.end < 1 << 31)
            && 2 * reader.row_width() <= self.reader.row_width();
        pays.then(|| Self {
            reader: Arc::new(reader),
            equivalences: None,
            ..self.clone()
        })
    }

    pub fn all_unchosen(&self) -> Unchosen {
        let mut files = BTreeMap::<_, Vec<u8>>::new();
        for group in self.partitions.iter().flatten() {
            let bits = files.entry(group.file).or_default();
            bits.resize(bits.len().max(group.rows.end.div_ceil(8) as usize), u8::MAX);
        }
        Unchosen(files)
    }

    /// The second pass. Its rows have passed all filters in the first.
    pub fn second_pass(&self, unchosen: Unchosen) -> Self {
        let rows = |bits: Vec<u8>| {
            RoaringTreemap::from_bitmaps([(0, RoaringBitmap::from_lsb0_bytes(0, &bits))])
        };
        let left_out = unchosen
            .0
            .into_iter()
            .map(|(file, bits)| (file, rows(bits)));
        let reader = Reader {
            left_out: Arc::new(left_out.collect()),
            batch_rows: self.reader.batch_rows,
            bytes_scanned: self.reader.bytes_scanned.clone(),
            pruner: self.reader.pruner.clone(),
            ..Reader::plain(self.reader.files.clone(), self.reader.output.clone())
        };
        Self {
            reader: Arc::new(reader),
            queue: None,
            ..self.clone()
        }
    }
}
