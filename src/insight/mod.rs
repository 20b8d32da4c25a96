//! What a green run does not say: what the next one will do, whether the table is right, and what would suit it better.

mod advise;
mod audit;
mod examine;
mod explain;
mod filter;
mod hazards;
mod report;
mod scale;
mod words;

pub use advise::{Advice, AdviceOptions, Statement, Topic};
pub use audit::{Audit, AuditOptions, AuditStatus, Finding, LeftOut, Repair};
pub use explain::{Explanation, PrunedScan};
