//! Integration tests, in one binary so that DataFusion is linked once.

#![allow(clippy::expect_used, clippy::panic, clippy::unwrap_used)]

mod cli;
mod commands;
mod contracts;
mod crashes;
mod damage;
mod data_tests;
mod external;
mod faults;
mod flights;
mod format;
mod fuzz;
mod grouping;
mod hooks;
mod jinja;
mod key_index;
mod lake;
mod library;
mod limits;
mod loading;
mod macro_strategies;
mod manifest;
mod microbatch;
mod microbatch_projects;
mod names;
mod packages;
mod projects;
mod pruning;
mod recovery;
mod schema_change;
mod secrets;
mod seeds;
mod selection;
mod snapshot_projects;
mod snapshots;
mod sources;
mod statement_properties;
mod statements;
mod storage;
mod strategy_properties;
mod support;
mod trials;
mod unit_tests;
mod upkeep;
mod writers;
