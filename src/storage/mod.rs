//! Places on an object store, and wrappers that make a store durable or count its traffic.

mod durable;
mod location;
mod meter;
mod metered;

pub(crate) use location::Location;
pub use meter::Meter;
