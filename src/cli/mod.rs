//! Arguments and terminal output. Results go to stdout, and progress and logs to stderr.

mod args;
mod json;
mod query;
mod report;
mod rows;

use std::cell::RefCell;
use std::io::Write;
use std::process::ExitCode;
use std::time::Duration;

use accrete::{Command, Invocation, Project, ProjectOptions};
use clap::Parser;

use args::{Action, Cli};
use report::Reporter;

/// Planning recurses over expressions, and generated SQL nests deeply. Only touched pages cost.
const STACK_BYTES: usize = 64 << 20;

const TICK: Duration = Duration::from_millis(200);

/// Why the command did not succeed. The exit codes are dbt's.
enum Failure {
    /// Nothing was started: exit code 2.
    Invocation(String),
    /// The query failed: exit code 1.
    Query(String),
    /// Models failed, and have been reported: exit code 1.
    Models,
}

impl Failure {
    fn invocation(error: impl ToString) -> Self {
        Self::Invocation(error.to_string())
    }
}

pub(crate) fn main() -> ExitCode {
    let cli = Cli::parse();
    // The main thread's stack is not ours to size, and `query` plans on the thread that waits.
    let thread = std::thread::Builder::new().stack_size(STACK_BYTES);
    let ended = match thread.spawn(|| start(cli)).map(|thread| thread.join()) {
        Ok(Ok(ended)) => ended,
        Ok(Err(panic)) => std::panic::resume_unwind(panic),
        Err(error) => Err(Failure::invocation(error)),
    };
    let (code, message) = match ended {
        Ok(()) => (0, None),
        Err(Failure::Models) => (1, None),
        Err(Failure::Query(message)) => (1, Some(message)),
        Err(Failure::Invocation(message)) => (2, Some(message)),
    };
    if let Some(message) = message {
        report::error(&message);
    }
    ExitCode::from(code)
}

fn start(cli: Cli) -> Result<(), Failure> {
    let options = cli.project.options().map_err(Failure::invocation)?;
    let runtime = tokio::runtime::Builder::new_multi_thread()
        .thread_stack_size(STACK_BYTES)
        .enable_all()
        .build()
        .map_err(Failure::invocation)?;
    let ended = runtime.block_on(async {
        let invocation = match cli.action {
            Action::Query(args) => return query::run(&options, &args, cli.quiet).await,
            Action::Retry(args) => return retry(&options, args.threads, cli.quiet).await,
            Action::Build(args) => args
                .invocation(Command::Build)
                .map_err(Failure::invocation)?,
            Action::Run(args) => args.invocation(Command::Run).map_err(Failure::invocation)?,
            Action::Snapshot(args) => args.invocation(Command::Snapshot),
            Action::Optimize(args) => args.invocation(Command::Optimize),
            Action::Compile(args) => args.invocation(Command::Compile),
        };
        let project = Project::load(&options).map_err(Failure::invocation)?;
        run(&project, &invocation, cli.quiet).await
    });
    // A query cut short by a closed pipe may have left reads behind; they are not worth the wait.
    runtime.shutdown_background();
    ended
}

async fn retry(
    options: &ProjectOptions,
    threads: Option<usize>,
    quiet: bool,
) -> Result<(), Failure> {
    let Some((project, mut invocation)) =
        Project::load_retry(options).map_err(Failure::invocation)?
    else {
        if !quiet {
            report::print("Nothing to retry: the last command left nothing undone");
        }
        return Ok(());
    };
    invocation.threads = threads.or(invocation.threads);
    run(&project, &invocation, quiet).await
}

async fn run(project: &Project, invocation: &Invocation, quiet: bool) -> Result<(), Failure> {
    let reporter = RefCell::new(Reporter::new(project, quiet));
    let run = project.run_with(invocation, |event| reporter.borrow_mut().event(event));
    let mut run = std::pin::pin!(run);
    let results = loop {
        match tokio::time::timeout(TICK, &mut run).await {
            Ok(results) => break results.map_err(Failure::invocation)?,
            Err(_) => reporter.borrow_mut().tick(),
        }
    };
    reporter.borrow().summary(&results);
    if invocation.command == Command::Compile
        && !invocation.select.is_empty()
        && let [only] = results.results.as_slice()
        && let Some(sql) = &only.compiled_sql
    {
        // The SQL is in its file too, so a reader that has left loses nothing.
        drop(writeln!(std::io::stdout(), "{}", sql.trim()));
    }
    results.is_success().then_some(()).ok_or(Failure::Models)
}
