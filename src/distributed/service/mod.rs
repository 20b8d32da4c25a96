//! Ballista's own scheduler and executor, set up for our plans.

mod executor;
mod runtime;
mod scheduler;
mod task;

use std::net::{SocketAddr, TcpListener};

pub use executor::Executor;
pub use scheduler::Scheduler;

use crate::error::{Error, Result};

fn listen(address: SocketAddr) -> Result<(TcpListener, SocketAddr)> {
    let bound = TcpListener::bind(address).and_then(|it| Ok((it.local_addr()?, it)));
    let bound = bound.map(|(address, listener)| (listener, address));
    bound.map_err(|cause| {
        Error::Cluster(format!(
            "cannot listen on {address}: {cause}; choose another address or port, or port 0 for any that is free"
        ))
    })
}
