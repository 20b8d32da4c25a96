//! Avoids the valid Parquet from which Spark's vectorized reader returns wrong values.
//!
//! Spark 3.4.4, 3.5.6 and 4.0.0 mix up the lengths of `DELTA_LENGTH_BYTE_ARRAY` (SPARK-52240). Spark
//! can also start a `DELTA_BINARY_PACKED` page over when it skips some of the page's rows. It skips
//! them only when it filters by the page statistics of a column whose pages start elsewhere.

use datafusion::parquet::basic::Encoding;
use datafusion::parquet::column::writer::ColumnCloseResult;
use datafusion::parquet::file::metadata::{ColumnChunkMetaData, ParquetMetaData};
use datafusion::parquet::file::page_index::offset_index::OffsetIndexMetaData;
use itertools::Itertools;

/// Drops the page statistics that would lead Spark into the middle of a page of deltas.
pub(super) fn drop_unaligned_statistics(chunks: &mut [&mut ColumnCloseResult]) {
    let pages = chunks.iter();
    let pages = pages.map(|chunk| (&chunk.metadata, chunk.offset_index.as_ref()));
    let unaligned = unaligned(&pages.collect_vec());
    for position in unaligned {
        chunks[position].column_index = None;
    }
}

/// Whether Spark can misread the file, whose `footer` has its page index.
pub(super) fn is_misread(footer: &ParquetMetaData) -> bool {
    footer.row_groups().iter().enumerate().any(|(at, group)| {
        let (chunks, index) = (group.columns(), footer.offset_index());
        let pages = (chunks.iter().enumerate())
            .map(|(leaf, chunk)| (chunk, index.and_then(|index| index.get(at)?.get(leaf))));
        let has_statistics = |&leaf: &usize| chunks[leaf].column_index_offset().is_some();
        (chunks.iter()).any(|chunk| uses(chunk, Encoding::DELTA_LENGTH_BYTE_ARRAY))
            || unaligned(&pages.collect_vec()).iter().any(has_statistics)
    })
}

/// The positions of a row group's chunks that have a page which starts inside a page of deltas.
fn unaligned(chunks: &[(&ColumnChunkMetaData, Option<&OffsetIndexMetaData>)]) -> Vec<usize> {
    let starts = |pages: Option<&OffsetIndexMetaData>| {
        let pages = pages.into_iter().flat_map(|it| it.page_locations());
        pages.map(|page| page.first_row_index).collect_vec()
    };
    let deltas = (chunks.iter()).filter(|(chunk, _)| uses(chunk, Encoding::DELTA_BINARY_PACKED));
    let deltas = deltas
        .map(|(_, pages)| starts(*pages))
        .unique()
        .collect_vec();
    let is_shared = |start: &i64| deltas.iter().all(|it| it.binary_search(start).is_ok());
    let unaligned = chunks
        .iter()
        .positions(|(_, pages)| !starts(*pages).iter().all(is_shared));
    unaligned.collect()
}

fn uses(chunk: &ColumnChunkMetaData, encoding: Encoding) -> bool {
    chunk.encodings().any(|used| used == encoding)
}
