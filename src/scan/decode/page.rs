//! A data page, opened so that any of its rows can be read.

use std::ops::Range;

use bytes::Bytes;
use datafusion::arrow::array::NullBufferBuilder;
use datafusion::arrow::buffer::{BooleanBuffer, NullBuffer};
use datafusion::parquet::basic::Encoding;
use datafusion::parquet::column::page::Page;
use datafusion::parquet::errors::Result;

use super::bits::Hybrid;
use super::values::{Builder, Layout, Positions, Values};
use super::{damaged, deltas, snappy};

/// Deltas are summed without being decoded if at most one value in so many is wanted.
const SPARSE: usize = 32;

/// What the pages of a column chunk have in common.
#[derive(Clone, Copy)]
pub(super) struct PageFormat {
    pub layout: Layout,
    pub is_optional: bool,
    /// The crate has undone any other compression.
    pub is_snappy: bool,
}

impl PageFormat {
    pub fn decompress(self, bytes: &Bytes) -> Result<Bytes> {
        match self.is_snappy {
            true => snappy::decompress(bytes),
            false => Ok(bytes.clone()),
        }
    }
}

pub(super) struct DataPage {
    /// Within the row group.
    pub rows: Range<u32>,
    validity: Option<Validity>,
    /// Those that are not NULL.
    pub values: Values,
    /// Whether some of its values have been read.
    is_begun: bool,
}

struct Validity {
    bits: BooleanBuffer,
    /// Each word of the bits, and how many are set before it.
    ranks: Vec<(u64, u32)>,
}

impl Validity {
    fn new(bits: BooleanBuffer) -> Self {
        let mut set = 0;
        let ranks = bits.bit_chunks().iter_padded().map(|word| {
            set += word.count_ones();
            (word, set - word.count_ones())
        });
        let ranks = ranks.collect();
        Self { bits, ranks }
    }

    /// The number of values before `row`.
    #[inline]
    fn rank(&self, row: u32) -> u32 {
        let (word, before) = self.ranks[row as usize / 64];
        before + (word & ((1 << (row % 64)) - 1)).count_ones()
    }

    /// Which of `rows`, counted from `base`, have a value, and the positions of those values.
    fn locate(&self, rows: &[u32], base: u32) -> (BooleanBuffer, Vec<u32>) {
        let (mut positions, mut count) = (vec![0; rows.len()], 0);
        let mut words = Vec::with_capacity(rows.len().div_ceil(64));
        for rows in rows.chunks(64) {
            let mut word = 0u64;
            for (at, row) in rows.iter().map(|row| row - base).enumerate() {
                let is_valid = self.ranks[row as usize / 64].0 >> (row % 64) & 1;
                positions[count] = self.rank(row);
                count += is_valid as usize;
                word |= is_valid << at;
            }
            words.push(word.to_le());
        }
        positions.truncate(count);
        (BooleanBuffer::new(words.into(), 0, rows.len()), positions)
    }
}

/// The levels, and the values after them.
fn split(bytes: &Bytes, levels: Range<usize>) -> Result<(Bytes, Bytes)> {
    bytes.get(levels.clone()).ok_or_else(damaged)?;
    Ok((bytes.slice(levels.clone()), bytes.slice(levels.end..)))
}

impl DataPage {
    pub fn new(page: Page, rows: Range<u32>, format: PageFormat) -> Result<Self> {
        let (layout, is_optional) = (format.layout, format.is_optional);
        let (levels, bytes) = match &page {
            Page::DataPage { buf, .. } if !is_optional => (Bytes::new(), format.decompress(buf)?),
            Page::DataPage {
                buf,
                def_level_encoding: Encoding::RLE,
                ..
            } => {
                let buf = &format.decompress(buf)?;
                let length = u32::from_le_bytes(*buf.first_chunk().ok_or_else(damaged)?);
                split(buf, 4..4 + length as usize)?
            }
            Page::DataPageV2 {
                buf,
                rep_levels_byte_len,
                def_levels_byte_len,
                is_compressed,
                ..
            } => {
                let start = *rep_levels_byte_len as usize;
                let (levels, values) = split(buf, start..start + *def_levels_byte_len as usize)?;
                match is_compressed {
                    true => (levels, format.decompress(&values)?),
                    false => (levels, values),
                }
            }
            _ => return Err(damaged()),
        };
        let mut count = rows.end - rows.start;
        let mut validity = None;
        if is_optional && let Some(bits) = Hybrid::new(levels, 1, count)?.bitmap()? {
            let (own, rows) = (Validity::new(bits), count);
            count = own.rank(rows);
            validity = (count < rows).then_some(own);
        }
        let values = match (page.encoding(), layout.stored_width()) {
            (Encoding::PLAIN_DICTIONARY | Encoding::RLE_DICTIONARY, _) => {
                let width = bytes.first().map_or(0, |width| usize::from(*width));
                let codes = bytes.slice(bytes.len().min(1)..);
                Values::Codes(Hybrid::new(codes, width, count)?)
            }
            (Encoding::PLAIN, _) => Values::plain(bytes, layout, count)?,
            (Encoding::DELTA_BINARY_PACKED, Some(width))
                if !matches!(layout, Layout::DecimalBytes(_)) =>
            {
                Values::Deltas(bytes, width, count as usize)
            }
            _ => return Err(damaged()),
        };
        Ok(Self {
            rows,
            validity,
            values,
            is_begun: false,
        })
    }

    /// Adds the validity of `rows` to `nulls`, and the values among them to `builder`.
    pub fn read(
        &mut self,
        rows: Positions,
        nulls: &mut NullBufferBuilder,
        builder: &mut Builder,
    ) -> Result<()> {
        let Some(validity) = &self.validity else {
            nulls.append_n_non_nulls(rows.len());
            return self.read_values(rows, builder);
        };
        match rows {
            Positions::Range(run) => {
                let bits = validity.bits.slice(run.start as usize, run.len());
                nulls.append_buffer(&NullBuffer::new(bits));
                let values = validity.rank(run.start)..validity.rank(run.end);
                self.read_values(Positions::Range(values), builder)
            }
            Positions::List(rows, base) => {
                let (bits, positions) = validity.locate(rows, base);
                nulls.append_buffer(&NullBuffer::new(bits));
                self.read_values(Positions::List(&positions, 0), builder)
            }
        }
    }

    fn read_values(&mut self, wanted: Positions, builder: &mut Builder) -> Result<()> {
        if let Values::Deltas(ref bytes, width, count) = self.values {
            // Each sum starts at the page's first value, so a page that is read again is decoded.
            if !std::mem::replace(&mut self.is_begun, true)
                && let Positions::List(positions, base) = wanted
                && positions.len() * SPARSE <= count
            {
                let picked = match width {
                    4 => deltas::pick::<4>(bytes, count, positions, base)?,
                    _ => deltas::pick::<8>(bytes, count, positions, base)?,
                };
                let all = Positions::Range(0..positions.len() as u32);
                builder.extend(&Values::Fixed(picked), all);
                return Ok(());
            }
            self.values = Values::Fixed(match width {
                4 => deltas::decode::<4>(bytes, count)?,
                _ => deltas::decode::<8>(bytes, count)?,
            });
        }
        builder.extend(&self.values, wanted);
        Ok(())
    }
}
