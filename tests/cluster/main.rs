//! Models on a real scheduler and two executors, each a process on loopback, against the same models in process.
//!
//! With `ACCRETE_TEST_S3`, which `.ci/s3-server` sets, the lakes lie on that server and not on disk.
//! Under `.ci/cluster-namespaces`, each process also has a network namespace and a disk of its own.

#![allow(clippy::unwrap_used, clippy::expect_used, clippy::panic)]

mod faults;
mod project;
mod queries;
mod refusals;
mod relay;
mod services;
mod strategies;
mod twins;
