//! Limits that turn SQL too deep or too large to plan into an error.

pub(super) mod depth;
pub(super) mod size;
