//! Handles Ctrl-C and SIGTERM. Tables are safe however the process ends, but a clean exit also removes unfinished
//! files.

use std::time::Duration;

/// How long an interrupted command may take to wind down.
pub(super) const GRACE: Duration = Duration::from_secs(2);

/// dbt's code for a command that was interrupted.
pub(super) const EXIT_CODE: u8 = 2;

/// Returns when the process is told to stop, and exits it if it is still running after [`GRACE`].
pub(super) async fn interrupted() {
    let Ok(signalled) = signals() else {
        return std::future::pending().await;
    };
    // A separate task, since the command's thread may be busy rendering a template.
    let watch = tokio::spawn(async {
        signalled.await;
        std::thread::spawn(|| {
            std::thread::sleep(GRACE);
            std::process::exit(EXIT_CODE.into())
        });
    });
    _ = watch.await;
}

#[cfg(unix)]
fn signals() -> std::io::Result<impl Future<Output = Option<()>>> {
    use tokio::signal::unix::{SignalKind, signal};
    let mut interrupt = signal(SignalKind::interrupt())?;
    let mut terminate = signal(SignalKind::terminate())?;
    Ok(async move {
        tokio::select! {
            signal = interrupt.recv() => signal,
            signal = terminate.recv() => signal,
        }
    })
}

#[cfg(windows)]
fn signals() -> std::io::Result<impl Future<Output = Option<()>>> {
    let mut interrupt = tokio::signal::windows::ctrl_c()?;
    Ok(async move { interrupt.recv().await })
}
