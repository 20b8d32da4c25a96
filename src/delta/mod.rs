//! The Delta protocol: the log and its checkpoints, file statistics, deletion vectors and column types.
//!
//! This is the only folder that uses delta-rs types.

mod cast;
pub(crate) mod checksum;
pub(crate) mod deletion_vector;
pub(crate) mod log;
pub(crate) mod protocol;
pub(crate) mod stats;
mod types;

pub(crate) use crate::sql::type_name;
pub(crate) use cast::{Family, cast_batch, cast_exact, show_value};
pub(crate) use log::CommitMetadata;
pub(crate) use types::{check_distinct_names, find_field, stored_schema, stored_type};
