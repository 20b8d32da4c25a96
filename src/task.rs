//! Work on other threads that stops when its result is no longer wanted, and work that may panic.

use std::cell::Cell;
use std::panic::{self, AssertUnwindSafe};
use std::sync::Once;

use datafusion::common::runtime::SpawnedTask;

use crate::error::{Error, Result};

/// Starts a task within the current span, whose phases count for the current run.
pub(crate) fn spawn<T: Send + 'static>(
    work: impl Future<Output = T> + Send + 'static,
) -> SpawnedTask<T> {
    SpawnedTask::spawn(crate::phase::inherit(work))
}

/// Lets other threads run the task that this one woke or spawned last. Call it before computing for long.
///
/// Tokio keeps that task for this thread until the running one yields, and meanwhile cores idle. An
/// empty task takes its place.
pub(crate) fn release_woken() {
    if let Ok(runtime) = tokio::runtime::Handle::try_current() {
        drop(runtime.spawn(async {}));
    }
}

/// The stack size that the `accrete` command gives its threads. Planning recurses over expressions
/// and plans, so deeply nested SQL needs as much. Only the pages that are touched take memory.
pub const THREAD_STACK_BYTES: usize = 64 << 20;

/// The result of a task. A panic in it becomes an error.
pub(crate) async fn joined<T: 'static>(task: SpawnedTask<Result<T>>) -> Result<T> {
    task.join().await.map_err(Error::internal)?
}

/// Runs each future as a task of its own. The first failure cancels the others.
pub(crate) async fn try_join_spawned<T: Send + 'static>(
    work: impl IntoIterator<Item = impl Future<Output = Result<T>> + Send + 'static>,
) -> Result<Vec<T>> {
    let tasks: Vec<_> = work.into_iter().map(spawn).map(joined).collect();
    futures::future::try_join_all(tasks).await
}

/// The result of `work`, or `None` if it panics, as the `parquet` crate does on some damaged pages.
///
/// The caller reports that as an error, so the panic is kept from the process's hook, which would print it.
pub(crate) fn catch_panic<T>(work: impl FnOnce() -> T) -> Option<T> {
    thread_local!(static IS_CATCHING: Cell<bool> = const { Cell::new(false) });
    static HOOK: Once = Once::new();
    if !std::thread::panicking() {
        HOOK.call_once(|| {
            let previous = panic::take_hook();
            panic::set_hook(Box::new(move |panic| match IS_CATCHING.get() {
                true => tracing::debug!("caught: {panic}"),
                false => previous(panic),
            }));
        });
    }
    let was_catching = IS_CATCHING.replace(true);
    let result = panic::catch_unwind(AssertUnwindSafe(work));
    IS_CATCHING.set(was_catching);
    result.ok()
}
