//! Integration tests, in one binary so that DataFusion is linked once.

#![allow(clippy::expect_used, clippy::panic, clippy::unwrap_used)]

mod cli;
mod flights;
mod grouping;
mod key_index;
mod lake;
mod library;
mod microbatch;
mod microbatch_projects;
mod projects;
mod pruning;
mod schema_change;
mod snapshot_projects;
mod snapshots;
mod sources;
mod storage;
mod strategy_properties;
mod support;
mod upkeep;
