//! How a table's rows are arranged in files.

use std::collections::HashSet;

use datafusion::arrow::datatypes::{Field, Schema};
use datafusion::logical_expr::Expr;
use datafusion::physical_expr::PhysicalSortExpr;
use datafusion::physical_expr::expressions::Column;
use datafusion::physical_expr::utils::collect_columns;

use crate::scan::IndexedKey;

/// Columns that have bounds in the log whatever their use, as in Delta's own default.
const LEADING_COLUMNS: usize = 32;

/// The most rows in each unit that pruning can skip. Smaller units prune more finely and cost
/// more metadata.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct FileSizes {
    /// Rows in a data file. A file also ends once it passes 128 MB.
    pub file_rows: usize,
    /// Rows in a row group.
    pub row_group_rows: usize,
    /// Rows in a page.
    pub page_rows: usize,
}

impl Default for FileSizes {
    fn default() -> Self {
        Self {
            file_rows: 1 << 21,
            row_group_rows: 1 << 17,
            page_rows: 1 << 14,
        }
    }
}

impl FileSizes {
    /// A table with fewer rows is rewritten rather than given deletion vectors. By default, about 100,000.
    pub(crate) fn small_rows(self) -> u64 {
        self.row_group_rows as u64 / 5 * 4
    }
}

/// How several `cluster_by` columns order a table's rows.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum ClusterMethod {
    /// By the first column, then the second. A filter on the first prunes best, and one on the second hardly.
    #[default]
    Sort,
    /// Along a Z-order curve. A filter on any of the columns prunes, less well than a sort on it would.
    ZOrder,
}

#[derive(Debug, Clone)]
pub(crate) struct Layout {
    /// The order of rows in a file: partitions first, then the cluster columns.
    pub order: Vec<PhysicalSortExpr>,
    /// How many of `order`'s leading expressions name the partition.
    pub partition_keys: usize,
    /// Whether partitions are so few, as a snapshot's open and closed versions are, that each is worth a file.
    pub few_partitions: bool,
    /// Columns by which the strategy looks rows up.
    pub key_columns: Vec<String>,
    /// The keys that get an index, unless statistics prune them.
    pub indexed_keys: Vec<IndexedKey>,
    /// Columns along whose Z-order curve rows follow each other, after `order`.
    pub curve: Vec<Expr>,
    pub deletion_vectors: bool,
    /// A table with fewer rows has no deletion vectors, even so.
    pub small_rows: u64,
    pub sizes: FileSizes,
}

impl Layout {
    /// The column by which whole files are meant to lie side by side, if there is one.
    pub fn leading_column(&self) -> Option<&str> {
        Some(self.order.first()?.expr.downcast_ref::<Column>()?.name())
    }

    /// The columns whose bounds go into the log: the leading ones, and all that runs prune by.
    pub fn bounded_columns<'a>(&self, schema: &'a Schema) -> Vec<&'a Field> {
        let ordered = self.order.iter().flat_map(|key| collect_columns(&key.expr));
        let named: HashSet<_> = ordered
            .map(|column| column.name().to_owned())
            .chain(self.key_columns.clone())
            .collect();
        let useful = |(position, field): &(usize, &Field)| {
            *position < LEADING_COLUMNS
                || field.data_type().is_temporal()
                || named.contains(field.name())
        };
        schema
            .fields()
            .iter()
            .map(AsRef::as_ref)
            .enumerate()
            .filter(useful)
            .map(|(_, field)| field)
            .collect()
    }
}

/// How rows are divided among files.
#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct WriteHints {
    /// A guess at how many rows come. The files are fit for at least that many.
    pub expected_rows: usize,
    /// Whether even input that comes in order is sorted with the rest, so that no two files overlap.
    pub sorts_all: bool,
    /// Whether it is yet to be seen which of the layout's keys need an index.
    pub guesses_indexes: bool,
}

impl WriteHints {
    /// A whole table goes into large files, however few its rows.
    pub const WHOLE: Self = Self {
        expected_rows: usize::MAX,
        sorts_all: false,
        guesses_indexes: true,
    };
    /// So do rows that upkeep has gathered.
    pub const AGAIN: Self = Self {
        sorts_all: true,
        guesses_indexes: false,
        ..Self::WHOLE
    };
}
