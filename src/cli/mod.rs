//! Arguments and terminal output. Results go to stdout, and progress and logs to stderr.

mod args;
mod globals;
mod insight;
mod interrupt;
mod json;
mod log;
mod query;
mod recovery;
mod report;
mod rows;
mod services;

use std::cell::RefCell;
use std::process::ExitCode;
use std::time::Duration;

use accrete::{
    Command, DepsOptions, Engine, Invocation, Operation, Project, ProjectOptions, RunResults,
};
use clap::CommandFactory;
use serde_json::json;

use args::{Cli, CliCommand, CompileArgs, Format, SourceAction};
use log::{Logger, output};
use report::{Reporter, shorten};

const TICK: Duration = Duration::from_millis(200);

/// Why the command did not succeed. The exit codes are dbt's.
enum Failure {
    /// Nothing was started: exit code 2.
    Invocation(String),
    /// The query failed: exit code 1.
    Query(String),
    /// Nodes failed, and have been reported: exit code 1.
    Nodes,
    /// The process was told to stop.
    Interrupted,
}

impl Failure {
    fn invocation(error: impl ToString) -> Self {
        Self::Invocation(error.to_string())
    }

    fn query(error: impl ToString) -> Self {
        Self::Query(error.to_string())
    }
}

impl From<accrete::Error> for Failure {
    fn from(error: accrete::Error) -> Self {
        Self::invocation(error)
    }
}

pub(crate) fn main() -> ExitCode {
    let cli = Cli::read();
    let logger = Logger::new(&cli.log);
    // Run on a new thread: `query` plans on the calling thread, and the main thread's stack size is fixed.
    let (thread, log) = (
        std::thread::Builder::new().stack_size(accrete::THREAD_STACK_BYTES),
        logger.clone(),
    );
    let ended = match thread.spawn(|| start(cli, log)).map(|thread| thread.join()) {
        Ok(Ok(ended)) => ended,
        Ok(Err(panic)) => std::panic::resume_unwind(panic),
        Err(error) => Err(Failure::invocation(error)),
    };
    let (code, message) = match ended {
        Ok(()) => (0, None),
        Err(Failure::Nodes) => (1, None),
        Err(Failure::Query(message)) => (1, Some(message)),
        Err(Failure::Invocation(message)) => (2, Some(message)),
        Err(Failure::Interrupted) => (
            interrupt::EXIT_CODE,
            Some("interrupted; every table is whole, at its old version or its new one".into()),
        ),
    };
    if let Some(message) = message {
        logger.error(("MainEncounteredError", "Z002"), &message);
    }
    ExitCode::from(code)
}

fn start(cli: Cli, log: Logger) -> Result<(), Failure> {
    let session = Session {
        options: cli.project.options()?,
        log,
    };
    let base = cli.policy.invocation()?;
    let runtime = tokio::runtime::Builder::new_multi_thread()
        .thread_stack_size(accrete::THREAD_STACK_BYTES)
        .enable_all()
        .build()
        .map_err(Failure::invocation)?;
    let ended = runtime.block_on(async {
        // The services handle signals themselves, so that an executor can deregister.
        if matches!(
            cli.action,
            CliCommand::Scheduler(_) | CliCommand::Executor(_)
        ) {
            return session.act(cli.action, base).await;
        }
        tokio::select! {
            biased;
            () = interrupt::interrupted() => Err(Failure::Interrupted),
            ended = session.act(cli.action, base) => ended,
        }
    });
    if let Err(Failure::Interrupted) = ended {
        // Give the cancelled tasks time to remove their unfinished files.
        std::thread::sleep(interrupt::GRACE / 10);
    }
    // Leak the runtime. Reads may still be running, as after a closed pipe, and those of delta-rs panic on shutdown.
    std::mem::forget(runtime);
    ended
}

struct Session {
    options: ProjectOptions,
    log: Logger,
}

impl Session {
    async fn act(&self, action: CliCommand, base: Invocation) -> Result<(), Failure> {
        let invocation = match action {
            CliCommand::Build(args) => args.invocation(Command::Build, base)?,
            CliCommand::Run(args) => args.invocation(Command::Run, base)?,
            CliCommand::Seed(args) => args.invocation(Command::Seed, base),
            CliCommand::Snapshot(args) => args.invocation(Command::Snapshot, base),
            CliCommand::Test(args) => args.invocation(Command::Test, base),
            CliCommand::Optimize(args) => args.invocation(Command::Optimize, base),
            CliCommand::Source(SourceAction::Freshness { selection, output }) => Invocation {
                command: Command::Freshness,
                output,
                ..selection.invocation(base)
            },
            CliCommand::RunOperation {
                name,
                args,
                threads,
            } => Invocation {
                command: Command::RunOperation,
                operation: Some(Operation::new(name, &args.unwrap_or_default())?),
                threads,
                ..base
            },
            CliCommand::Retry {
                threads,
                allow_deletes,
            } => {
                let given = Invocation {
                    threads,
                    allow_deletes,
                    ..base
                };
                return self.retry(given).await;
            }
            CliCommand::Compile(args) => return self.compile(args, base).await,
            CliCommand::Show(args) => return query::show(self, args, base).await,
            CliCommand::Query(args) => return query::run(self, &args, base).await,
            CliCommand::Explain(args) => return insight::explain(self, args, base).await,
            CliCommand::Audit(args) => return insight::audit(self, args, base).await,
            CliCommand::Advise { args, output } => {
                return insight::advise(self, args, output, base).await;
            }
            CliCommand::Report { args, output } => {
                return insight::report(self, args, output, base).await;
            }
            CliCommand::History(args) => return recovery::history(self, args).await,
            CliCommand::Restore(args) => return recovery::restore(self, args).await,
            CliCommand::Vacuum(args) => return recovery::vacuum(self, args, base).await,
            CliCommand::Scheduler(args) => return services::scheduler(self, args).await,
            CliCommand::Executor(args) => return services::executor(self, args).await,
            CliCommand::Ls(args) => {
                let (invocation, format) = args.invocation(base);
                let listing = self.load()?.list(&invocation, &format)?;
                listing.warnings.iter().for_each(|it| self.log.warning(it));
                listing.lines.iter().for_each(|line| output(line));
                return Ok(());
            }
            CliCommand::Parse { .. } => {
                let project = self.load()?;
                project
                    .parse(&base)?
                    .iter()
                    .for_each(|it| self.log.warning(it));
                self.log.note(&format!("Parsed {}", project.name()));
                return Ok(());
            }
            CliCommand::Debug { .. } => return self.debug().await,
            CliCommand::Deps { upgrade, lock } => {
                let deps = DepsOptions {
                    upgrade,
                    lock_only: lock,
                    warn_error: base.warn_error,
                    ..DepsOptions::default()
                };
                let mut report = |line: String| self.log.note(&line);
                return Ok(accrete::install_packages(&self.options, &deps, &mut report).await?);
            }
            CliCommand::Init { folder, .. } => {
                let base = self
                    .options
                    .project_dir
                    .clone()
                    .unwrap_or_else(|| ".".into());
                let folder = folder.map_or(base.clone(), |folder| base.join(folder));
                for file in accrete::init(&folder)? {
                    self.log.note(&format!("Wrote {}", shorten(&file)));
                }
                self.log.note("Run `accrete build` in the project's folder");
                return Ok(());
            }
            CliCommand::Clean => {
                for path in accrete::clean(&self.options)? {
                    self.log.note(&format!("Deleted {}", shorten(&path)));
                }
                return Ok(());
            }
            CliCommand::Completions { shell } => {
                // The generator panics on a closed pipe.
                let mut script = Vec::new();
                clap_complete::generate(shell, &mut Cli::command(), "accrete", &mut script);
                output(String::from_utf8_lossy(&script).trim_end());
                return Ok(());
            }
            CliCommand::Docs(_) => {
                return Err(Failure::invocation(
                    "`docs` is not supported; `parse` writes manifest.json",
                ));
            }
            CliCommand::Clone(_) => {
                return Err(Failure::invocation(
                    "`clone` is not supported; copy the tables' folders instead",
                ));
            }
        };
        verdict(&self.run(&self.load()?, &invocation).await?)
    }

    fn load(&self) -> Result<Project, Failure> {
        let project = Project::load(&self.options)?;
        self.log.set_invocation(project.invocation_id());
        Ok(project)
    }

    /// The project and its engine, or outside a project, an engine on the lake alone.
    fn engine(&self) -> Result<(Engine, Option<Project>), Failure> {
        if self.options.find_project_dir().is_none() {
            let lake = self.options.lake.as_deref().unwrap_or("lake");
            return Ok((Engine::open(lake)?, None));
        }
        let project = self.load()?;
        Ok((project.engine().clone(), Some(project)))
    }

    /// The options set in `given` override those of the last command.
    async fn retry(&self, given: Invocation) -> Result<(), Failure> {
        let Some((project, last)) = Project::load_retry(&self.options)? else {
            self.log
                .note("Nothing to retry: the last command left nothing undone");
            return Ok(());
        };
        self.log.set_invocation(project.invocation_id());
        let invocation = Invocation {
            threads: given.threads.or(last.threads),
            allow_deletes: given.allow_deletes || last.allow_deletes,
            fail_fast: given.fail_fast.or(last.fail_fast),
            warn_error: given.warn_error.or(last.warn_error),
            write_json: given.write_json,
            ..last
        };
        verdict(&self.run(&project, &invocation).await?)
    }

    async fn compile(&self, args: CompileArgs, base: Invocation) -> Result<(), Failure> {
        let (project, invocation) = (self.load()?, args.run.invocation(Command::Compile, base));
        let print = |name: Option<&str>, sql: &str| match (args.output, name) {
            (Format::Json, Some(name)) => {
                output(&json!({"node": name, "compiled": sql}).to_string())
            }
            (Format::Json, None) => output(&json!({"compiled": sql}).to_string()),
            _ => output(sql.trim()),
        };
        if let Some(template) = &args.inline {
            let log = self.log.clone();
            let sql = project.compile_inline(&invocation, template, move |line| log.note(&line));
            print(None, &sql.await.map_err(Failure::query)?);
            return Ok(());
        }
        let run = self.run(&project, &invocation).await?;
        // Selecting a model also selects its tests, but only the model's SQL is wanted.
        let asked =
            (run.results.iter()).filter(|it| it.resource_type != "test" || run.results.len() == 1);
        if !invocation.select.is_empty()
            && let [only] = asked.collect::<Vec<_>>().as_slice()
            && let Some(sql) = &only.compiled_sql
        {
            print(Some(&only.name), sql);
        }
        verdict(&run)
    }

    async fn debug(&self) -> Result<(), Failure> {
        let project = self.load()?;
        let (database, schema) = project.defaults();
        output(&format!(
            "accrete   {}\nproject   {} in {}\ntarget    {}\ndatabase  {database}\nschema    {schema}\nlake      {}",
            env!("CARGO_PKG_VERSION"),
            project.name(),
            project.root().display(),
            project.target(),
            Project::without_secrets(project.lake()),
        ));
        project
            .cluster()
            .iter()
            .for_each(|url| output(&format!("cluster   {url}")));
        project.check_lake().await.map_err(Failure::query)?;
        output("All checks passed");
        Ok(())
    }

    async fn run(&self, project: &Project, invocation: &Invocation) -> Result<RunResults, Failure> {
        let reporter = RefCell::new(Reporter::new(project, invocation.command, &self.log));
        let run = project.run_with(invocation, |event| reporter.borrow_mut().event(event));
        let mut run = Box::pin(run);
        let results = loop {
            match tokio::time::timeout(TICK, &mut run).await {
                Ok(results) => break results?,
                Err(_) => reporter.borrow_mut().tick(),
            }
        };
        reporter.borrow().summary(&results);
        Ok(results)
    }
}

fn verdict(run: &RunResults) -> Result<(), Failure> {
    run.is_success().then_some(()).ok_or(Failure::Nodes)
}
