//! A Tokio runtime of its own, so that all its tasks can be stopped at once.

use std::ops::Deref;
use std::time::Duration;

use tokio::runtime::{Builder, Handle, Runtime};

use crate::error::{Error, Result};
use crate::task::THREAD_STACK_BYTES;

/// Unlike Tokio's own, it may be dropped in async code.
pub(super) struct OwnedRuntime {
    handle: Handle,
    runtime: Option<Runtime>,
}

impl OwnedRuntime {
    pub fn new() -> Result<Self> {
        let runtime = Builder::new_multi_thread()
            .thread_stack_size(THREAD_STACK_BYTES)
            .enable_all()
            .build();
        let runtime = runtime.map_err(Error::internal)?;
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

impl Deref for OwnedRuntime {
    type Target = Handle;

    fn deref(&self) -> &Handle {
        &self.handle
    }
}

impl Drop for OwnedRuntime {
    fn drop(&mut self) {
        if let Some(runtime) = self.runtime.take() {
            runtime.shutdown_background();
        }
    }
}
