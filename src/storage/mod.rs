//! Paths on a disk or an object store, the clients that reach them, and wrappers that make a
//! store durable, check its conditional puts or count its traffic.

mod address;
mod client;
mod conditional;
mod durable;
mod failure;
mod location;
mod lock;
mod meter;
mod metered;
mod remote;
mod stores;

pub(crate) use client::Client;
pub(crate) use durable::{dispensable, small};
pub(crate) use location::Location;
pub(crate) use lock::FolderLock;
pub use meter::Meter;
pub use stores::Stores;
