//! `covar_pop` and `covar_samp`, on which correlation and regression are built. DataFusion gives each
//! group an accumulator of its own, and slices every batch for each.

use std::sync::Arc;

use datafusion::arrow::array::{Array, ArrayRef, AsArray, BooleanArray, Float64Array, UInt64Array};
use datafusion::arrow::datatypes::{Float64Type, UInt64Type};
use datafusion::error::Result;

use super::{Accumulator, selected};

pub(super) struct Covariance {
    is_sample: bool,
    groups: Vec<Moments>,
}

#[derive(Clone, Copy, Default)]
struct Moments {
    count: u64,
    mean_x: f64,
    mean_y: f64,
    /// The sum of the products of the distances from the means.
    products: f64,
}

impl Covariance {
    pub fn new(is_sample: bool) -> Self {
        let groups = Vec::new();
        Self { is_sample, groups }
    }
}

fn doubles(column: &ArrayRef) -> &[f64] {
    column.as_primitive::<Float64Type>().values()
}

impl Accumulator for Covariance {
    /// Welford's method.
    fn update(
        &mut self,
        args: &[ArrayRef],
        groups: &[usize],
        filter: Option<&BooleanArray>,
        total: usize,
    ) -> Result<()> {
        self.groups.resize(total, Moments::default());
        let (xs, ys) = (doubles(&args[0]), doubles(&args[1]));
        let (kept, known) = (selected(filter, Some(&args[0])), args[1].nulls());
        for (row, group) in groups.iter().enumerate() {
            if kept.as_ref().is_none_or(|kept| kept.value(row))
                && known.is_none_or(|it| it.is_valid(row))
            {
                let it = &mut self.groups[*group];
                let distance = xs[row] - it.mean_x;
                it.count += 1;
                it.mean_x += distance / it.count as f64;
                it.mean_y += (ys[row] - it.mean_y) / it.count as f64;
                it.products += distance * (ys[row] - it.mean_y);
            }
        }
        Ok(())
    }

    fn merge(&mut self, states: &[ArrayRef], groups: &[usize], total: usize) -> Result<()> {
        self.groups.resize(total, Moments::default());
        let counts = states[0].as_primitive::<UInt64Type>().values();
        let [xs, ys, products] = [1, 2, 3].map(|at| doubles(&states[at]));
        for (row, group) in groups
            .iter()
            .enumerate()
            .filter(|(row, _)| counts[*row] > 0)
        {
            let it = &mut self.groups[*group];
            let (dx, dy, known) = (xs[row] - it.mean_x, ys[row] - it.mean_y, it.count as f64);
            it.count += counts[row];
            let share = counts[row] as f64 / it.count as f64;
            it.mean_x += dx * share;
            it.mean_y += dy * share;
            it.products += products[row] + known * share * dx * dy;
        }
        Ok(())
    }

    fn states(&mut self) -> Result<Vec<ArrayRef>> {
        let all = || self.groups.iter();
        Ok(vec![
            Arc::new(UInt64Array::from_iter_values(all().map(|it| it.count))),
            Arc::new(Float64Array::from_iter_values(all().map(|it| it.mean_x))),
            Arc::new(Float64Array::from_iter_values(all().map(|it| it.mean_y))),
            Arc::new(Float64Array::from_iter_values(all().map(|it| it.products))),
        ])
    }

    fn evaluate(&mut self) -> Result<ArrayRef> {
        let covariance = |it: &Moments| match it.count.saturating_sub(self.is_sample.into()) {
            0 => None,
            count => Some(it.products / count as f64),
        };
        Ok(Arc::new(Float64Array::from_iter(
            self.groups.iter().map(covariance),
        )))
    }

    fn size(&self) -> usize {
        size_of::<Moments>() * self.groups.capacity()
    }
}
