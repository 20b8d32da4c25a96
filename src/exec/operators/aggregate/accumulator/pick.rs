//! One row of each group, of any types: `first_value`, `last_value`, and `min` or `max` of text.
//!
//! A number for each group bounds its best sort key, which rules out most rows. The rest are kept,
//! and compared in full whenever they outnumber the groups.

use std::sync::Arc;

use datafusion::arrow::array::{Array, ArrayRef, AsArray, BooleanArray, new_null_array};
use datafusion::arrow::buffer::BooleanBuffer;
use datafusion::arrow::compute::{LexicographicalComparator, SortOptions};
use datafusion::error::Result;
use datafusion::physical_expr::aggregate::AggregateFunctionExpr;
use itertools::Itertools;

use super::collected::{Collected, positions};
use super::order::Order;
use super::{Accumulator, selected};
use crate::exec::operators::columns::{NO_ROW, copy_rows, nullable_indices};

/// Candidates that take less are not worth comparing yet.
const LEAST_BYTES: usize = 128 << 10;

pub(super) struct Pick {
    /// The order in which the wanted row is first.
    order: Order,
    /// Whether the later of two equal rows wins.
    prefers_later: bool,
    skips_nulls: bool,
    /// Whether the state ends with a column that says if the group has a row.
    has_flag: bool,
    /// Each group's least prefix.
    bounds: Vec<i64>,
    candidates: Collected,
    rows_seen: i64,
}

impl Pick {
    pub fn first_or_last(call: &AggregateFunctionExpr, is_last: bool) -> Result<Self> {
        let options = call.order_bys().iter().map(|key| key.options);
        let options = options.map(|it| if is_last { !it } else { it }).collect();
        let states = call.state_fields()?;
        let columns = states.iter().dropping_back(1);
        Ok(Self {
            order: Order { first: 1, options },
            prefers_later: is_last,
            skips_nulls: call.ignore_nulls(),
            has_flag: true,
            bounds: Vec::new(),
            candidates: Collected::new(columns.map(|it| it.data_type().clone()).collect()),
            rows_seen: 0,
        })
    }

    pub fn min_or_max(call: &AggregateFunctionExpr, is_max: bool) -> Self {
        let options = vec![SortOptions::new(is_max, false)];
        Self {
            order: Order { first: 0, options },
            prefers_later: false,
            skips_nulls: true,
            has_flag: false,
            bounds: Vec::new(),
            candidates: Collected::new(vec![call.field().data_type().clone()]),
            rows_seen: 0,
        }
    }

    /// Removes the candidates, and gives them with each group's best row among them.
    fn winners(&mut self) -> Result<(Vec<u32>, Vec<ArrayRef>)> {
        let (groups, columns) = self.candidates.take()?;
        let prefixes = self.order.prefixes(&columns)?;
        let ties = LexicographicalComparator::try_new(&self.order.keys(&columns))?;
        let mut winners = vec![NO_ROW; self.bounds.len()];
        for (row, group) in groups.into_iter().enumerate() {
            let (bound, winner) = (self.bounds[group as usize], &mut winners[group as usize]);
            let beats = |winner: u32| match self.prefers_later {
                true => ties.compare(row, winner as usize).is_le(),
                false => ties.compare(row, winner as usize).is_lt(),
            };
            if prefixes.as_ref().is_none_or(|all| all[row] == bound)
                && (*winner == NO_ROW || beats(*winner))
            {
                *winner = row as u32;
            }
        }
        Ok((winners, columns))
    }

    /// The first `wanted` columns of each group's row, and which groups have one.
    fn picked(&mut self, wanted: usize) -> Result<(Vec<ArrayRef>, BooleanBuffer)> {
        let (winners, columns) = self.winners()?;
        let found = BooleanBuffer::collect_bool(winners.len(), |group| winners[group] != NO_ROW);
        let rows = nullable_indices(winners);
        let pick = |column: &ArrayRef| match column.is_empty() {
            true => Ok(new_null_array(column.data_type(), rows.len())),
            false => copy_rows(column, &rows),
        };
        Ok((columns.iter().take(wanted).map(pick).try_collect()?, found))
    }
}

impl Accumulator for Pick {
    fn update(
        &mut self,
        args: &[ArrayRef],
        groups: &[usize],
        filter: Option<&BooleanArray>,
        total: usize,
    ) -> Result<()> {
        self.bounds.resize(total, i64::MAX);
        let arrivals = self.rows_seen..self.rows_seen + groups.len() as i64;
        self.rows_seen = arrivals.end;
        let prefixes = (self.order.prefixes(args)?).unwrap_or_else(|| match self.prefers_later {
            true => arrivals.map(|it| !it).collect(),
            false => arrivals.collect(),
        });
        let kept = selected(filter, self.skips_nulls.then(|| &args[0]));
        let bounds = &mut self.bounds[..];
        let rows = groups.iter().zip(&prefixes);
        match &kept {
            Some(kept) => {
                for ((group, prefix), is_kept) in rows.zip(kept) {
                    bounds[*group] = bounds[*group].min(if is_kept { *prefix } else { i64::MAX });
                }
            }
            None => rows.for_each(|(group, prefix)| bounds[*group] = bounds[*group].min(*prefix)),
        }
        let best =
            BooleanBuffer::collect_bool(groups.len(), |it| prefixes[it] == bounds[groups[it]]);
        let best = kept.map_or_else(|| best.clone(), |kept| &kept & &best);
        self.candidates.push(args, groups, Some(positions(&best)))?;
        if self.candidates.len() > 3 * total && self.candidates.size() > LEAST_BYTES {
            let (winners, columns) = self.winners()?;
            let mut groups = vec![0; columns[0].len()];
            let winners = winners.into_iter().enumerate().filter(|it| it.1 != NO_ROW);
            let rows = winners.map(|(group, row)| {
                groups[row as usize] = group;
                row
            });
            let rows = rows.collect();
            self.candidates.push(&columns, &groups, Some(rows))?;
        }
        Ok(())
    }

    fn merge(&mut self, states: &[ArrayRef], groups: &[usize], total: usize) -> Result<()> {
        let flags = states.last().filter(|_| self.has_flag);
        self.update(states, groups, flags.map(|it| it.as_boolean()), total)
    }

    fn states(&mut self) -> Result<Vec<ArrayRef>> {
        let (mut states, found) = self.picked(usize::MAX)?;
        if self.has_flag {
            states.push(Arc::new(BooleanArray::new(found, None)));
        }
        Ok(states)
    }

    fn evaluate(&mut self) -> Result<ArrayRef> {
        Ok(self.picked(1)?.0.remove(0))
    }

    fn size(&self) -> usize {
        8 * self.bounds.capacity() + self.candidates.size()
    }
}
