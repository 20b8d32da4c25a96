//! Sorted rows, with the bounds of their partitions, peers and frames.

use std::cell::{OnceCell, RefCell};
use std::ops::Range;
use std::rc::Rc;

use datafusion::arrow::array::{
    ArrayRef, BooleanBufferBuilder, RecordBatch, make_comparator, new_null_array,
};
use datafusion::arrow::buffer::BooleanBuffer;
use datafusion::arrow::compute::kernels::numeric::{add, sub};
use datafusion::arrow::datatypes::{DataType, Schema, TimeUnit};
use datafusion::common::{Result, ScalarValue, internal_err};
use datafusion::logical_expr::{WindowFrame, WindowFrameBound as Bound, WindowFrameUnits as Units};
use datafusion::physical_expr::{PhysicalExprRef, PhysicalSortExpr};
use datafusion::physical_plan::windows::WindowExpr;
use itertools::Itertools;

use crate::exec::operators::columns::concatenated;
use crate::exec::operators::keys::Keys;

/// The first row of a frame, and the row after its last. Neither falls from one row to the next.
pub(super) type Frame = (u32, u32);

pub(super) struct Block<'a> {
    pub batches: Vec<RecordBatch>,
    pub rows: usize,
    pub partition_starts: BooleanBuffer,
    pub partitions: Vec<Frame>,
    order_by: &'a [PhysicalSortExpr],
    peer_starts: OnceCell<BooleanBuffer>,
    frames: RefCell<Vec<(WindowFrame, Rc<Vec<Frame>>)>>,
}

impl<'a> Block<'a> {
    pub fn new(batches: &[RecordBatch], keys: &'a dyn WindowExpr) -> Result<Self> {
        let partition_starts = changes_of(batches, keys.partition_by(), partition_changes)?;
        Ok(Self {
            batches: batches.to_vec(),
            rows: partition_starts.len(),
            partitions: runs(&partition_starts),
            partition_starts,
            order_by: keys.order_by(),
            peer_starts: OnceCell::new(),
            frames: RefCell::default(),
        })
    }

    /// Leaves out the last partition, which may go on, unless it is the only one.
    pub fn drop_last_partition(&mut self) -> bool {
        let [_, .., (start, _)] = self.partitions[..] else {
            return false;
        };
        self.partitions.pop();
        self.rows = start as usize;
        self.batches = cut(&self.batches, 0..self.rows);
        self.partition_starts = self.partition_starts.slice(0, self.rows);
        true
    }

    pub fn column(&self, expr: &PhysicalExprRef) -> Result<ArrayRef> {
        let values = (self.batches.iter()).map(|it| expr.evaluate(it)?.into_array(it.num_rows()));
        concatenated(&values.collect::<Result<Vec<_>>>()?)
    }

    /// Marks the first of each run of rows that tie in the order.
    pub fn peer_starts(&self) -> Result<&BooleanBuffer> {
        if let Some(starts) = self.peer_starts.get() {
            return Ok(starts);
        }
        let keys = self.order_by.iter().map(|it| it.expr.clone()).collect_vec();
        let starts = &changes_of(&self.batches, &keys, changes)? | &self.partition_starts;
        Ok(self.peer_starts.get_or_init(|| starts))
    }

    /// For each row, the number of its partition.
    pub fn partition_numbers(&self) -> Vec<u32> {
        let mut next = 0;
        let number = |starts: bool| {
            next += u32::from(starts);
            next - 1
        };
        self.partition_starts.iter().map(number).collect()
    }

    /// The frame of each row.
    pub fn frames(&self, frame: &WindowFrame) -> Result<Rc<Vec<Frame>>> {
        if let Some((_, frames)) = self.frames.borrow().iter().find(|it| it.0 == *frame) {
            return Ok(frames.clone());
        }
        let starts = self.bounds(frame.units, &frame.start_bound, false)?;
        let ends = self.bounds(frame.units, &frame.end_bound, true)?;
        let frames = (starts.into_iter().zip(ends)).map(|(start, end)| (start, end.max(start)));
        let frames = Rc::new(frames.collect_vec());
        (self.frames.borrow_mut()).push((frame.clone(), frames.clone()));
        Ok(frames)
    }

    fn bounds(&self, units: Units, bound: &Bound, is_end: bool) -> Result<Vec<u32>> {
        let (offset, follows) = match bound {
            Bound::Preceding(offset) => (Some(offset), false),
            Bound::CurrentRow => (None, false),
            Bound::Following(offset) => (Some(offset), true),
        };
        let distance = match (offset, units) {
            (None, _) => 0,
            (Some(offset), _) if offset.is_null() => u32::MAX.into(),
            (Some(offset), Units::Range) => return self.range_bounds(offset, follows, is_end),
            (Some(ScalarValue::UInt64(Some(count))), _) => (*count).min(u32::MAX.into()) as i64,
            (Some(other), _) => return internal_err!("{other} is no number of rows"),
        };
        let step = if follows { distance } else { -distance } + i64::from(is_end);
        let moved = |at: u32, (start, end): Frame| {
            (i64::from(at) + step).clamp(start.into(), end.into()) as u32
        };
        let mut bounds = Vec::with_capacity(self.rows);
        if units == Units::Rows || bound.is_unbounded() {
            for &(start, end) in &self.partitions {
                bounds.extend((start..end).map(|row| moved(row, (start, end))));
            }
            return Ok(bounds);
        }
        let peers = self.peer_starts()?.set_indices_u32();
        let (peers, mut first) = (peers.chain([self.rows as u32]).collect_vec(), 0);
        for &(start, end) in &self.partitions {
            // Most often no two rows tie.
            let mut after = first + end - start;
            if peers.get(after as usize) == Some(&end) {
                let groups = (first, after);
                bounds.extend((first..after).map(|it| peers[moved(it, groups) as usize]));
            } else {
                let within = &peers[first as usize..peers.len().min(after as usize)];
                after = first + within.partition_point(|row| *row < end) as u32;
                for group in first..after {
                    let bound = peers[moved(group, (first, after)) as usize];
                    bounds.resize(peers[group as usize + 1] as usize, bound);
                }
            }
            first = after;
        }
        Ok(bounds)
    }

    /// The bounds at a distance in value. That of a NULL is NULL, so its frame is its peers.
    fn range_bounds(&self, offset: &ScalarValue, follows: bool, is_end: bool) -> Result<Vec<u32>> {
        let key = &self.order_by[0];
        let (values, adds) = (self.column(&key.expr)?, follows != key.options.descending);
        let (targets, overflows) = match shifted(&values, offset, adds) {
            Ok(targets) => (targets, Vec::new()),
            Err(_) => shifted_singly(&values, offset, adds)?,
        };
        let compare = make_comparator(&values, &targets, key.options)?;
        let mut bounds = Vec::with_capacity(self.rows);
        for &(mut at, end) in &self.partitions {
            for row in at as usize..end as usize {
                if overflows.get(row) == Some(&true) {
                    at = if follows { end } else { at };
                } else {
                    while at < end && (compare(at as usize, row) as i8) < i8::from(is_end) {
                        at += 1;
                    }
                }
                bounds.push(at);
            }
        }
        Ok(bounds)
    }
}

/// Whether [`Block::frames`] can find `frame`.
pub(super) fn has_frames(frame: &WindowFrame, order: &[PhysicalSortExpr], input: &Schema) -> bool {
    let is_known = |bound: &Bound| match bound {
        Bound::Preceding(offset) | Bound::Following(offset) if !offset.is_null() => {
            let ([key], Units::Range) = (order, frame.units) else {
                return frame.units != Units::Range && offset.data_type() == DataType::UInt64;
            };
            key.expr.data_type(input).is_ok_and(|found| {
                let sum = shifted(&new_null_array(&found, 1), offset, true);
                !found.is_unsigned_integer() && sum.is_ok_and(|it| *it.data_type() == found)
            })
        }
        _ => true,
    };
    is_known(&frame.start_bound) && is_known(&frame.end_bound)
}

fn shifted(values: &ArrayRef, offset: &ScalarValue, adds: bool) -> Result<ArrayRef> {
    // An interval goes through the calendar for each row, which days of equal length do not need.
    let offset = match (values.data_type(), offset) {
        (
            DataType::Timestamp(TimeUnit::Microsecond, zone),
            ScalarValue::IntervalMonthDayNano(Some(span)),
        ) if span.months == 0
            && span.nanoseconds % 1000 == 0
            && zone
                .as_deref()
                .is_none_or(|it| matches!(it, "UTC" | "+00:00"))
            && let Some(days) = i64::from(span.days).checked_mul(86_400_000_000)
            && let Some(micros) = days.checked_add(span.nanoseconds / 1000) =>
        {
            ScalarValue::DurationMicrosecond(Some(micros)).to_scalar()?
        }
        _ => offset.to_scalar()?,
    };
    Ok(if adds { add } else { sub }(values, &offset)?)
}

/// The same where some values overflow, and which those are.
fn shifted_singly(
    values: &ArrayRef,
    offset: &ScalarValue,
    adds: bool,
) -> Result<(ArrayRef, Vec<bool>)> {
    let one = |row| match shifted(&values.slice(row, 1), offset, adds) {
        Ok(target) => (target, false),
        Err(_) => (values.slice(row, 1), true),
    };
    let (targets, overflows): (Vec<_>, _) = (0..values.len()).map(one).unzip();
    Ok((concatenated(&targets)?, overflows))
}

/// Marks each row whose key differs from that of the row before, which for the first is the last of `before`.
pub(in crate::exec::operators) fn changes(keys: &Keys, before: Option<&Keys>) -> BooleanBuffer {
    let mut changes = BooleanBufferBuilder::new(keys.rows);
    if keys.rows > 0 {
        changes.append(before.is_none_or(|it| !keys.row_equals(0, it, it.rows - 1)));
        changes.append_buffer(&!&keys.equal(keys, keys.rows - 1, |row| (row, row + 1)));
    }
    changes.finish()
}

/// The same for keys that rows are grouped by, so that none changes between two that are equal.
pub(super) fn partition_changes(keys: &Keys, before: Option<&Keys>) -> BooleanBuffer {
    match before {
        Some(last) if keys.rows > 0 && keys.row_equals(keys.rows - 1, last, last.rows - 1) => {
            BooleanBuffer::new_unset(keys.rows)
        }
        _ => changes(keys, before),
    }
}

fn changes_of(
    batches: &[RecordBatch],
    keys: &[PhysicalExprRef],
    changes: fn(&Keys, Option<&Keys>) -> BooleanBuffer,
) -> Result<BooleanBuffer> {
    let (mut all, mut before) = (BooleanBufferBuilder::new(0), None);
    for batch in batches {
        let keys = Keys::evaluate(keys, batch)?;
        all.append_buffer(&changes(&keys, before.as_ref()));
        before = Some(keys);
    }
    Ok(all.finish())
}

/// The runs of rows that begin at `starts`.
pub(super) fn runs(starts: &BooleanBuffer) -> Vec<Frame> {
    let bounds = starts.set_indices_u32().chain([starts.len() as u32]);
    bounds.tuple_windows().collect()
}

/// Those `rows` of `batches`, with no empty batch.
pub(super) fn cut(batches: &[RecordBatch], rows: Range<usize>) -> Vec<RecordBatch> {
    let mut next = 0;
    let part = |batch: &RecordBatch| {
        let first = next;
        next += batch.num_rows();
        let (start, end) = (rows.start.max(first), rows.end.min(next));
        (start < end).then(|| batch.slice(start - first, end - start))
    };
    batches.iter().filter_map(part).collect()
}
