//! Our logical optimizer rules. They make a plan cheaper, and any of them can be left out.

mod anti_join;
mod year_range;

pub(super) use anti_join::OuterToAntiJoin;
pub(super) use year_range::YearRanges;
