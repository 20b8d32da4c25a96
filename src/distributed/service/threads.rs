//! Threads whose tasks all end with them.

use std::ops::Deref;
use std::time::Duration;

use tokio::runtime::{Builder, Handle, Runtime};

use crate::error::{Error, Result};

/// Generated SQL nests more deeply than Ballista's own threads allow. Only touched pages cost.
const STACK_BYTES: usize = 64 << 20;

/// A runtime that may be dropped within another.
pub(super) struct Threads {
    handle: Handle,
    runtime: Option<Runtime>,
}

impl Threads {
    pub fn new() -> Result<Self> {
        let runtime = Builder::new_multi_thread()
            .thread_stack_size(STACK_BYTES)
            .enable_all()
            .build();
        let runtime = runtime.map_err(Error::external)?;
        Ok(Self {
            handle: runtime.handle().clone(),
            runtime: Some(runtime),
        })
    }

    /// Waits until its tasks are dropped, and their ports free.
    pub async fn stop(mut self) {
        if let Some(runtime) = self.runtime.take() {
            _ = tokio::task::spawn_blocking(|| runtime.shutdown_timeout(Duration::from_secs(10)))
                .await;
        }
    }
}

impl Deref for Threads {
    type Target = Handle;

    fn deref(&self) -> &Handle {
        &self.handle
    }
}

impl Drop for Threads {
    fn drop(&mut self) {
        if let Some(runtime) = self.runtime.take() {
            runtime.shutdown_background();
        }
    }
}
