//! `explain`, `audit` and `advise`: what a model's next run will do, whether its table is right, and what would suit it
//! better.

mod advise;
mod analysis;
mod audit;
mod examine;
mod explain;
pub(crate) mod filter;
mod hazards;
pub(crate) mod scale;
pub(crate) mod words;

pub use advise::{Advice, AdviceOptions, Statement, Topic};
pub(crate) use advise::{ConfigArgument, Settings};
pub use analysis::Analysis;
pub(crate) use audit::AuditHints;
pub use audit::{Audit, AuditOptions, AuditStatus, Finding, LeftOut, Repair};
pub use explain::{Explanation, PrunedScan};
