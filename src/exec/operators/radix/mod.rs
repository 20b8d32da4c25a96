//! Divides rows by the hash of their keys into parts that fit the cache, on disk if memory is short.
//!
//! Any number of writers fill one [`RadixPartitions`]. Each of its outputs then gets the rows that
//! DataFusion's hash repartition would give it, so an operator can take the place of one.

mod chunk;

use std::ops::Range;
use std::sync::Arc;

use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::datatypes::SchemaRef;
use datafusion::common::hash_utils::create_hashes;
use datafusion::common::utils::memory::RecordBatchMemoryCounter;
use datafusion::error::Result;
use datafusion::execution::memory_pool::MemoryReservation;
use datafusion::physical_plan::repartition::REPARTITION_RANDOM_STATE;
use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt};
use parking_lot::Mutex;

use super::keys::mix;
use crate::arrays::{bytes_of, compact_batch};
use crate::exec::memory::{Budget, SpillWriter, SpilledRows};
use chunk::Chunk;

/// For all outputs together.
const BUCKETS: usize = 256;
const BUCKETS_IN_FILE: usize = 8;
/// Enough that each bucket gets a slice of some length.
const CHUNK_ROWS: usize = 256 << 10;
const CHUNK_BYTES: usize = 16 << 20;
/// Neighbouring buckets are read as one part up to about this size.
const PART_ROWS: usize = 16 << 10;
const PART_BYTES: usize = 512 << 10;
const BATCH_ROWS: usize = 8192;

/// Rows of several schemas may be divided together, each of which starts with the key's columns.
/// The position of a batch's schema among them is its `layout`.
pub(super) struct RadixPartitions {
    budget: Budget,
    schemas: Vec<SchemaRef>,
    keys: usize,
    outputs: usize,
    seed: u64,
    account: MemoryReservation,
    held: Mutex<Vec<Held>>,
    /// For each run of buckets, a file for each layout.
    files: Vec<Mutex<Vec<Option<SpillWriter>>>>,
}

struct Held {
    layout: usize,
    writer: usize,
    chunk: Chunk,
}

impl RadixPartitions {
    /// Each `seed` divides the rows of an output in another way.
    pub fn new(
        budget: &Budget,
        schemas: Vec<SchemaRef>,
        keys: usize,
        outputs: usize,
        seed: u64,
    ) -> Arc<Self> {
        let files = (BUCKETS / BUCKETS_IN_FILE).next_multiple_of(outputs);
        let unopened = |_| Mutex::new(schemas.iter().map(|_| None).collect());
        Arc::new(Self {
            files: (0..files).map(unopened).collect(),
            account: budget.account("an aggregate"),
            budget: budget.clone(),
            held: Mutex::default(),
            schemas,
            keys,
            outputs,
            // Seeds that differ in a few bits would divide rows in related ways.
            seed: mix(0, seed),
        })
    }

    fn buckets(&self) -> usize {
        self.files.len() * BUCKETS_IN_FILE
    }

    /// A writer's rows are read back by layout, and within one layout in their order.
    pub fn writer(self: &Arc<Self>, number: usize) -> RadixWriter {
        RadixWriter {
            pending: self.schemas.iter().map(|_| Pending::default()).collect(),
            account: self.account.new_empty(),
            partitions: self.clone(),
            number,
        }
    }

    fn hold(&self, held: Held) -> Result<()> {
        let fits = self.budget.charge(&self.account, held.chunk.bytes);
        self.held.lock().push(held);
        if fits { Ok(()) } else { self.spill() }
    }

    fn spill(&self) -> Result<()> {
        let all = std::mem::take(&mut *self.held.lock());
        for Held { layout, chunk, .. } in all {
            let schema = &self.schemas[layout];
            for (at, files) in self.files.iter().enumerate() {
                let rows = chunk.rows_of(&(at * BUCKETS_IN_FILE..(at + 1) * BUCKETS_IN_FILE));
                for rows in in_batches(rows) {
                    let batch = compact_batch(&chunk.read(schema, rows)?)?;
                    match &mut files.lock()[layout] {
                        Some(file) => file,
                        none => none.insert(SpillWriter::new(&self.budget, schema.clone())?),
                    }
                    .write(&batch)?;
                }
            }
            self.account.shrink(chunk.bytes);
        }
        Ok(())
    }

    /// The parts of each output, once every writer has finished. No key is in two parts.
    pub fn finish(&self) -> Result<Vec<Vec<Part>>> {
        let has_spilled = |files: &Mutex<Vec<Option<_>>>| files.lock().iter().any(Option::is_some);
        if !self.files.iter().any(has_spilled) {
            return Ok(self.parts_in_memory());
        }
        self.spill()?;
        let part = |files: &Mutex<Vec<Option<SpillWriter>>>| {
            let files = std::mem::take(&mut *files.lock()).into_iter().enumerate();
            let files = files.filter_map(|(layout, file)| Some((layout, file?)));
            let files = files.map(|(layout, file)| Ok((layout, file.finish()?)));
            let files = files.collect::<Result<Vec<_>>>()?;
            Ok(Part {
                rows: files.iter().map(|(_, file)| file.rows).sum(),
                place: Place::Disk(files),
            })
        };
        let outputs = self.files.chunks(self.files.len() / self.outputs);
        outputs.map(|it| it.iter().map(part).collect()).collect()
    }

    fn parts_in_memory(&self) -> Vec<Vec<Part>> {
        let mut held = std::mem::take(&mut *self.held.lock());
        held.sort_by_key(|held| (held.writer, held.layout));
        let chunks = Arc::new(Chunks {
            held,
            schemas: self.schemas.clone(),
            _account: self.account.split(self.account.size()),
        });
        let each = self.buckets() / self.outputs;
        let parts_of = |output: usize| {
            let (mut parts, mut start, end) = (Vec::new(), output * each, (output + 1) * each);
            let (mut rows, mut bytes) = (0, 0);
            for bucket in end - each..end {
                for Held { chunk, .. } in &chunks.held {
                    let count = chunk.rows_of(&(bucket..bucket + 1)).len();
                    rows += count;
                    bytes += count * chunk.bytes.div_ceil(chunk.len());
                }
                if rows >= PART_ROWS || bytes >= PART_BYTES || bucket + 1 == end {
                    let place = Place::Memory(chunks.clone(), start..bucket + 1);
                    parts.push(Part { rows, place });
                    (start, rows, bytes) = (bucket + 1, 0, 0);
                }
            }
            parts
        };
        (0..self.outputs).map(parts_of).collect()
    }
}

fn in_batches(rows: Range<usize>) -> impl Iterator<Item = Range<usize>> {
    let end = rows.end;
    (rows.step_by(BATCH_ROWS)).map(move |start| start..end.min(start + BATCH_ROWS))
}

pub(super) struct RadixWriter {
    partitions: Arc<RadixPartitions>,
    number: usize,
    /// For each layout.
    pending: Vec<Pending>,
    account: MemoryReservation,
}

#[derive(Default)]
struct Pending {
    batches: Vec<RecordBatch>,
    buckets: Vec<u16>,
    buffers: RecordBatchMemoryCounter,
    bytes: usize,
}

impl RadixWriter {
    pub fn push(&mut self, layout: usize, batch: RecordBatch) -> Result<()> {
        if batch.num_rows() == 0 {
            return Ok(());
        }
        let (partitions, pending) = (&self.partitions, &mut self.pending[layout]);
        let mut hashes = vec![0; batch.num_rows()];
        let keys = &batch.columns()[..partitions.keys];
        create_hashes(keys, REPARTITION_RANDOM_STATE.random_state(), &mut hashes)?;
        let (outputs, seed) = (partitions.outputs as u64, partitions.seed);
        let each = partitions.buckets() as u64 / outputs;
        let bucket = |output: u64, hash: u64| {
            (output * each + (((mix(seed, hash) >> 32) * each) >> 32)) as u16
        };
        let hashes = hashes.into_iter();
        match outputs.is_power_of_two() {
            true => (pending.buckets).extend(hashes.map(|it| bucket(it & (outputs - 1), it))),
            false => (pending.buckets).extend(hashes.map(|it| bucket(it % outputs, it))),
        }
        // The first batch may be a slice of buffers that the following ones share.
        let shared = pending.buffers.count_batch(&batch) * pending.batches.len().min(1);
        let bytes = bytes_of(batch.columns()).max(shared);
        pending.bytes += bytes;
        pending.batches.push(batch);
        self.account.grow(bytes);
        let most = (partitions.budget.limit() / 32).clamp(64 << 10, CHUNK_BYTES);
        match pending.buckets.len() >= CHUNK_ROWS || pending.bytes >= most {
            true => self.flush(layout),
            false => Ok(()),
        }
    }

    fn flush(&mut self, layout: usize) -> Result<()> {
        let pending = std::mem::take(&mut self.pending[layout]);
        if pending.batches.is_empty() {
            return Ok(());
        }
        let chunk = Chunk::new(
            &pending.batches,
            &pending.buckets,
            self.partitions.buckets(),
        )?;
        self.account.shrink(pending.bytes);
        drop(pending);
        self.partitions.hold(Held {
            layout,
            writer: self.number,
            chunk,
        })
    }

    pub fn finish(mut self) -> Result<()> {
        (0..self.pending.len()).try_for_each(|layout| self.flush(layout))
    }
}

struct Chunks {
    held: Vec<Held>,
    schemas: Vec<SchemaRef>,
    _account: MemoryReservation,
}

/// All rows of some keys.
#[derive(Clone)]
pub(super) struct Part {
    pub rows: usize,
    place: Place,
}

#[derive(Clone)]
enum Place {
    Memory(Arc<Chunks>, Range<usize>),
    Disk(Vec<(usize, SpilledRows)>),
}

impl Part {
    /// Its batches, each with its layout.
    pub fn read(&self) -> BoxStream<'_, Result<(usize, RecordBatch)>> {
        match &self.place {
            Place::Memory(chunks, buckets) => {
                let mut slices = Vec::new();
                for held in &chunks.held {
                    slices.extend(in_batches(held.chunk.rows_of(buckets)).map(|it| (held, it)));
                }
                Box::pin(futures::stream::iter(slices).map(|(held, rows)| {
                    let batch = held.chunk.read(&chunks.schemas[held.layout], rows)?;
                    Ok((held.layout, batch))
                }))
            }
            Place::Disk(files) => Box::pin(
                futures::stream::iter(files.clone())
                    .flat_map(|(layout, file)| file.read().map_ok(move |batch| (layout, batch))),
            ),
        }
    }
}
