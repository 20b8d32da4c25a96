//! Lists of numbers as vectors.

use datafusion::arrow::array::Float64Builder;
use datafusion::arrow::compute::cast;
use datafusion::arrow::datatypes::Float64Type;

use super::List;
use super::arrays::kernel;
use crate::sql::functions::prelude::*;

#[derive(Clone, Copy)]
pub(super) enum Measure {
    Cosine,
    CosineDistance,
    Distance,
    Dot,
    NegativeDot,
}

impl Measure {
    fn name(self) -> &'static str {
        match self {
            Self::Cosine => "list_cosine_similarity",
            Self::CosineDistance => "list_cosine_distance",
            Self::Distance => "list_distance",
            Self::Dot => "list_inner_product",
            Self::NegativeDot => "list_negative_inner_product",
        }
    }

    pub fn call(self, args: Vec<Typed>) -> Result<Expr> {
        let name = self.name();
        let [left, right] = take(args, name)?;
        let (left, right) = (List::new(left, name)?, List::new(right, name)?);
        let items = [&left.item, &right.item];
        if let Some(other) = items
            .iter()
            .find(|item| !item.is_numeric() && !item.is_null())
        {
            return plan_err!(
                "{name} takes lists of numbers, not of {}",
                types::name(other)
            );
        }
        let single = items.contains(&&DataType::Float32) && !items.contains(&&DataType::Float64);
        let to = if single {
            DataType::Float32
        } else {
            DataType::Float64
        };
        let args = [left.of(&to), right.of(&to)];
        let measured = kernel(name, to.clone(), move |batch| {
            let (left, right) = (batch.lists(0)?, batch.lists(1)?);
            let xs = cast(&left.values, &DataType::Float64)?;
            let ys = cast(&right.values, &DataType::Float64)?;
            let [xs, ys] = [&xs, &ys].map(|it| it.as_primitive::<Float64Type>());
            let mut results = Float64Builder::with_capacity(batch.rows);
            for row in 0..batch.rows {
                let (Some(a), Some(b)) = (left.get(row), right.get(row)) else {
                    results.append_null();
                    continue;
                };
                if a.len() != b.len() {
                    let (a, b) = (a.len(), b.len());
                    return exec_err!("{name} takes lists of one length, not of {a} and {b}");
                }
                if a.clone().any(|at| xs.is_null(at)) || b.clone().any(|at| ys.is_null(at)) {
                    return exec_err!("{name} takes no NULL inside its lists");
                }
                results.append_option(self.of(&xs.values()[a], &ys.values()[b], single));
            }
            Ok(cast(&results.finish(), &to)?)
        });
        Ok(measured.call(args))
    }

    /// With `single`, each step is rounded to a FLOAT, as it would be if computed in one.
    fn of(self, xs: &[f64], ys: &[f64], single: bool) -> Option<f64> {
        let round = |x: f64| if single { f64::from(x as f32) } else { x };
        let sum = |term: &dyn Fn(f64, f64) -> f64| {
            let terms = xs.iter().zip(ys).map(|(x, y)| round(term(*x, *y)));
            terms.fold(0.0, |sum, term| round(sum + term))
        };
        let dot = || sum(&|x, y| x * y);
        let cosine = || {
            let norms = round(round(sum(&|x, _| x * x) * sum(&|_, y| y * y)).sqrt());
            (!xs.is_empty()).then(|| round(dot() / norms).clamp(-1.0, 1.0))
        };
        match self {
            Self::Cosine => cosine(),
            Self::CosineDistance => cosine().map(|cosine| 1.0 - cosine),
            Self::Distance => Some(sum(&|x, y| round(x - y).powi(2)).sqrt()),
            Self::Dot => Some(dot()),
            Self::NegativeDot => Some(-dot()),
        }
    }
}
