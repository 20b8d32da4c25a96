//! Turns a term such as `b.valid_from <= p.at` into a test of two integers, `value <= limit`, whatever
//! its operator and its type.

use datafusion::arrow::array::{Array, ArrayRef, RecordBatch};
use datafusion::arrow::datatypes::DataType;
use datafusion::arrow::row::{RowConverter, Rows, SortField};
use datafusion::common::JoinSide;
use datafusion::error::Result;
use datafusion::logical_expr::Operator::{self, Gt, GtEq, Lt, LtEq, Or};
use datafusion::physical_expr::PhysicalExprRef;
use datafusion::physical_expr::expressions::BinaryExpr;
use datafusion::physical_expr_common::physical_expr::is_volatile;
use datafusion::physical_plan::joins::utils::JoinFilter;
use itertools::Itertools;

use super::spec::{FilterPart, is_true};
use crate::exec::operators::keys::as_integers;

/// Build values lie strictly within this on either side of zero, and probe values are clamped to
/// it. That leaves the extreme integers to stand for "never" and "always".
const EDGE: i64 = i64::MAX - 2;

/// The term `build op probe`, or `build op probe or unless`.
pub(super) struct Inequality {
    build: FilterPart,
    op: Operator,
    probe: FilterPart,
    /// A test of one side, such as `valid_to is null`.
    unless: Option<FilterPart>,
    /// For values that are no small enough numbers, the build side's in Arrow's row format and their order.
    ranks: Option<(RowConverter, Rows, Vec<u32>)>,
}

impl Inequality {
    pub fn of(term: &PhysicalExprRef, filter: &JoinFilter) -> Option<Self> {
        let binary = (term.downcast_ref::<BinaryExpr>()).filter(|_| !is_volatile(term))?;
        let (left, op, right) = (binary.left(), *binary.op(), binary.right());
        if op == Or {
            return [(left, right), (right, left)]
                .into_iter()
                .find_map(|(test, unless)| {
                    let unless = FilterPart::new(unless, filter);
                    unless.side()?;
                    let test = Self::of(test, filter).filter(|it| it.unless.is_none())?;
                    Some(Self {
                        unless: Some(unless),
                        ..test
                    })
                });
        }
        let [left, right] = [left, right].map(|it| FilterPart::new(it, filter));
        let (build, op, probe) = match (left.side()?, right.side()?) {
            (JoinSide::Left, JoinSide::Right) => (left, op, right),
            (JoinSide::Right, JoinSide::Left) => (right, op.swap()?, left),
            _ => return None,
        };
        let data_type = build.data_type().ok()?;
        let is_plain = !data_type.is_nested()
            && !matches!(
                data_type,
                DataType::Null | DataType::Float16 | DataType::Dictionary(..)
            );
        let is_comparison =
            matches!(op, Lt | LtEq | Gt | GtEq) && probe.data_type().ok()? == data_type;
        (is_plain && is_comparison).then_some(Self {
            build,
            op,
            probe,
            unless: None,
            ranks: None,
        })
    }

    /// How well the two narrow a search: best if they bound one value from both sides.
    pub fn affinity(&self, other: &Self) -> u8 {
        let is_opposite = self.is_reversed() != other.is_reversed();
        let shares = self.build.expr.eq(&other.build.expr) || self.probe.expr.eq(&other.probe.expr);
        u8::from(is_opposite) + u8::from(is_opposite && shares)
    }

    /// Whether it lets every probe row match some build rows, or the other way round.
    pub fn is_open(&self) -> bool {
        self.unless.is_some()
    }

    fn is_reversed(&self) -> bool {
        matches!(self.op, Gt | GtEq)
    }

    /// The value of each build row. It must be called first.
    pub fn values(&mut self, build: &RecordBatch) -> Result<Vec<i64>> {
        let array = self.build.evaluate_on(build)?;
        let fits = |values: &Vec<i64>| {
            let mut values = values.iter().enumerate();
            values.all(|(row, value)| (1 - EDGE..EDGE).contains(value) || array.is_null(row))
        };
        let mut values = match as_integers(&array)?.filter(fits) {
            Some(values) => values,
            None => {
                let converter = RowConverter::new(vec![SortField::new(array.data_type().clone())])?;
                let rows = converter.convert_columns(std::slice::from_ref(&array))?;
                let mut order = (0..array.len() as u32).collect_vec();
                order.sort_unstable_by_key(|row| rows.row(*row as usize));
                order.dedup_by_key(|row| rows.row(*row as usize));
                self.ranks = Some((converter, rows, order));
                self.ordinals(&array)?
            }
        };
        if self.is_reversed() {
            values.iter_mut().for_each(|value| *value = !*value);
        }
        self.set_extremes(&mut values, &array, build, JoinSide::Left, i64::MAX)?;
        Ok(values)
    }

    /// For each probe row, the greatest value that matches it.
    pub fn limits(&self, probe: &RecordBatch) -> Result<Vec<i64>> {
        let array = self.probe.evaluate_on(probe)?;
        let mut limits = self.ordinals(&array)?;
        let (flip, strict) = (
            -i64::from(self.is_reversed()),
            i64::from(matches!(self.op, Lt | Gt)),
        );
        for limit in &mut limits {
            *limit = ((*limit).clamp(-EDGE, EDGE) ^ flip) - strict;
        }
        self.set_extremes(&mut limits, &array, probe, JoinSide::Right, i64::MIN)?;
        Ok(limits)
    }

    /// Integers that compare with the build side's as `array` does.
    fn ordinals(&self, array: &ArrayRef) -> Result<Vec<i64>> {
        let Some((converter, known, order)) = &self.ranks else {
            return Ok(as_integers(array)?.unwrap_or_default());
        };
        let rows = converter.convert_columns(std::slice::from_ref(array))?;
        let rank = |row| match order.binary_search_by(|it| known.row(*it as usize).cmp(&row)) {
            Ok(at) => 2 * at as i64 + 1,
            Err(at) => 2 * at as i64,
        };
        Ok(rows.iter().map(rank).collect())
    }

    /// Gives `never` to the NULLs of `array`, and the other extreme to the rows that pass `unless`.
    fn set_extremes(
        &self,
        numbers: &mut [i64],
        array: &ArrayRef,
        rows: &RecordBatch,
        side: JoinSide,
        never: i64,
    ) -> Result<()> {
        if let Some(nulls) = array.logical_nulls() {
            (!nulls.inner())
                .set_indices()
                .for_each(|row| numbers[row] = never);
        }
        if let Some(unless) = self.unless.as_ref().filter(|it| it.side() == Some(side)) {
            let always = is_true(&unless.evaluate_on(rows)?)?;
            always.set_indices().for_each(|row| numbers[row] = !never);
        }
        Ok(())
    }

    pub fn size(&self) -> usize {
        (self.ranks.as_ref()).map_or(0, |(_, rows, order)| rows.size() + 4 * order.len())
    }
}
