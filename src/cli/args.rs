//! The command line. Names and variables are dbt's wherever dbt has the same thing.

use std::ops::Range;
use std::path::PathBuf;
use std::time::Duration;

use accrete::strategy::RefreshMode;
use accrete::{AsOf, Command, Invocation, ListFormat};
use chrono::NaiveDateTime;
use clap::builder::FalseyValueParser;
use clap::{Args, CommandFactory, FromArgMatches, Parser, Subcommand, ValueEnum};
use datafusion::arrow::compute::kernels::cast_utils::string_to_datetime;

use super::globals::{LogArgs, PolicyArgs, ProjectArgs};
use super::insight::{AdviceArgs, AuditArgs, ExplainArgs, Output};
use super::services::{ExecutorArgs, SchedulerArgs};

/// Runs dbt projects without a warehouse, over Delta tables.
#[derive(Parser)]
#[command(name = "accrete", version, args_override_self = true)]
pub(super) struct Cli {
    #[command(subcommand)]
    pub(super) action: CliCommand,
    #[command(flatten)]
    pub(super) project: ProjectArgs,
    #[command(flatten)]
    pub(super) policy: PolicyArgs,
    #[command(flatten)]
    pub(super) log: LogArgs,
}

impl Cli {
    /// Parses the process's arguments. As in dbt, `DBT_ENGINE_X` overrides `DBT_X`.
    pub(super) fn read() -> Self {
        let mut command = Self::command();
        if std::env::vars_os().any(|(name, _)| name.to_string_lossy().starts_with("DBT_ENGINE_")) {
            // Until then, the subcommands have no arguments.
            command.build();
            command = with_engine_variables(command);
        }
        Self::from_arg_matches(&command.get_matches()).unwrap_or_else(|error| error.exit())
    }
}

fn with_engine_variables(command: clap::Command) -> clap::Command {
    let command = command.mut_args(|arg| {
        let rest = arg
            .get_env()
            .and_then(|name| name.to_str()?.strip_prefix("DBT_"));
        match rest.map(|rest| format!("DBT_ENGINE_{rest}")) {
            Some(name) if std::env::var_os(&name).is_some() => arg.env(&*name.leak()),
            _ => arg,
        }
    });
    command.mut_subcommands(with_engine_variables)
}

#[derive(Subcommand)]
#[command(defer = true)]
pub(super) enum CliCommand {
    /// Run seeds, models, snapshots and tests in the graph's order
    Build(BuildArgs),
    /// Build the project's models
    Run(BuildArgs),
    /// Load the project's CSV seeds
    Seed(RunArgs),
    /// Record what has changed in the project's snapshots
    Snapshot(RunArgs),
    /// Run the project's data tests and unit tests
    Test(RunArgs),
    /// Check the project's sources
    #[command(subcommand)]
    Source(SourceAction),
    /// Do what the last command left undone: failed and skipped nodes, and failed batches
    Retry {
        /// How many nodes may run at once [default: as in the last command]
        #[arg(long, value_name = "N")]
        threads: Option<usize>,
        /// Let models drop rows whose source files have gone, or that an insert_overwrite batch lacks [default: as in the last command]
        #[arg(long)]
        allow_deletes: bool,
    },
    /// Call a macro
    RunOperation {
        /// The macro, as name or package.name
        #[arg(value_name = "MACRO")]
        name: String,
        /// Its arguments, as in '{days: 3}'
        #[arg(long, value_name = "YAML")]
        args: Option<String>,
        #[arg(long, hide = true)]
        threads: Option<usize>,
    },
    /// Say what a model's next run would select, replace and read, and write nothing
    Explain(ExplainArgs),
    /// Compare incremental and maintained tables with what a full refresh would give
    Audit(AuditArgs),
    /// Recommend a materialization, strategy, clustering and lookback, from measured history
    Advise {
        #[command(flatten)]
        args: AdviceArgs,
        #[command(flatten)]
        output: Output,
    },
    /// Write one HTML file on the last run, each table's history, the audit and the advice
    Report {
        #[command(flatten)]
        args: AdviceArgs,
        /// The file to write, in place of target/report.html
        #[arg(short, long, value_name = "FILE")]
        output: Option<PathBuf>,
    },
    /// Compact small and overlapping files, purge deleted rows and repair indexes, changing no row
    Optimize(RunArgs),
    /// List a table's versions, with what each run changed and cost
    History(HistoryArgs),
    /// Give a table the rows, columns and state of an earlier version
    Restore(RestoreArgs),
    /// Delete the files of old versions, and those that crashed runs left
    Vacuum(VacuumArgs),
    /// Start the scheduler of a cluster
    Scheduler(SchedulerArgs),
    /// Start an executor that works for the scheduler at --cluster
    Executor(ExecutorArgs),
    /// Render the SQL of models, snapshots, tests and analyses into target/compiled
    Compile(CompileArgs),
    /// Print the first rows that a node's query gives now
    Show(ShowArgs),
    /// Run a query over the project's models and sources, or over files by path
    Query(QueryArgs),
    /// List the selected nodes
    #[command(visible_alias = "list")]
    Ls(ListArgs),
    /// Check the project's files and write manifest.json
    Parse {
        #[arg(long, hide = true)]
        threads: Option<usize>,
    },
    /// Show which project, target and lake are in use, and check that the lake can be read
    Debug {
        #[arg(long, hide = true)]
        connection: bool,
    },
    /// Install the packages of packages.yml
    Deps {
        /// Take the newest versions that fit, in place of the locked ones
        #[arg(long)]
        upgrade: bool,
        /// Write package-lock.yml and install nothing
        #[arg(long)]
        lock: bool,
    },
    /// Start a small working project
    Init {
        /// Its folder, which also names it [default: this folder]
        folder: Option<PathBuf>,
        #[arg(short, long, hide = true)]
        skip_profile_setup: bool,
    },
    /// Delete the project's clean-targets, and never a table
    Clean,
    /// Print a script that completes commands and options in a shell
    Completions {
        /// The shell
        shell: clap_complete::Shell,
    },
    #[command(hide = true)]
    Docs(IgnoredArgs),
    #[command(hide = true)]
    Clone(IgnoredArgs),
}

/// The arguments of a dbt command that is not supported.
#[derive(Args)]
pub(super) struct IgnoredArgs {
    #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
    rest: Vec<String>,
}

#[derive(Subcommand)]
pub(super) enum SourceAction {
    /// Check how old each source's newest row is, and write sources.json
    #[command(alias = "snapshot-freshness")]
    Freshness {
        #[command(flatten)]
        selection: SelectArgs,
        /// The file to write, in place of target/sources.json
        #[arg(short, long, value_name = "FILE")]
        output: Option<PathBuf>,
    },
}

#[derive(Args)]
pub(super) struct SelectArgs {
    /// The nodes to take: names, globs, +model, model+, @model, tag:, path:, source:, state:
    #[arg(short, long, num_args = 1.., value_name = "SELECTOR")]
    select: Vec<String>,
    #[arg(short, long, num_args = 1.., hide = true, alias = "model")]
    models: Vec<String>,
    /// The nodes to leave out
    #[arg(long, num_args = 1.., value_name = "SELECTOR")]
    exclude: Vec<String>,
    /// A selector of selectors.yml
    #[arg(long, value_name = "NAME")]
    selector: Option<String>,
    /// The kinds of node to take, such as model, seed, test or unit_test
    #[arg(long, num_args = 1.., value_delimiter = ' ', value_name = "KIND")]
    #[arg(alias = "resource-types", env = "DBT_RESOURCE_TYPES")]
    resource_type: Vec<String>,
    /// The kinds of node to leave out
    #[arg(long, num_args = 1.., value_delimiter = ' ', value_name = "KIND")]
    #[arg(alias = "exclude-resource-types", env = "DBT_EXCLUDE_RESOURCE_TYPES")]
    exclude_resource_type: Vec<String>,
    /// How many nodes may run at once [default: the target's threads, or one per core]
    #[arg(long, value_name = "N")]
    threads: Option<usize>,
}

impl SelectArgs {
    pub(super) fn invocation(self, base: Invocation) -> Invocation {
        let named = |kinds: Vec<String>| kinds.into_iter().filter(|it| !it.is_empty()).collect();
        Invocation {
            select: [self.select, self.models].concat(),
            exclude: self.exclude,
            selector: self.selector,
            resource_types: named(self.resource_type),
            exclude_resource_types: named(self.exclude_resource_type),
            threads: self.threads,
            ..base
        }
    }
}

#[derive(Args)]
pub(super) struct RunArgs {
    #[command(flatten)]
    selection: SelectArgs,
    /// Rebuild tables, incremental models and seeds from nothing, and test all rows
    #[arg(short, long, env = "DBT_FULL_REFRESH", value_parser = FalseyValueParser::new())]
    full_refresh: bool,
    /// How tables, materialized views, auto models and tests are brought up to date: auto, incremental or full [default: each node's refresh_mode]
    #[arg(long, value_name = "MODE", env = "ACCRETE_REFRESH_MODE", value_parser = refresh_mode)]
    refresh_mode: Option<RefreshMode>,
    /// Give every ref and source no rows, and write only tables that are new or were built that way
    #[arg(long, env = "DBT_EMPTY", value_parser = FalseyValueParser::new())]
    empty: bool,
    #[arg(long, hide = true)]
    no_empty: bool,
    /// Keep the failing rows of data tests in tables
    #[arg(long, env = "DBT_STORE_FAILURES", value_parser = FalseyValueParser::new())]
    store_failures: bool,
}

impl RunArgs {
    pub(super) fn invocation(self, command: Command, base: Invocation) -> Invocation {
        Invocation {
            command,
            full_refresh: self.full_refresh,
            refresh_mode: self.refresh_mode,
            empty: self.empty && !self.no_empty,
            store_failures: self.store_failures,
            ..self.selection.invocation(base)
        }
    }
}

#[derive(Args)]
pub(super) struct BuildArgs {
    #[command(flatten)]
    run: RunArgs,
    /// Cut inputs that have an event_time to '3 days' or '{start: .., end: ..}', and write as --empty does
    #[arg(long, value_name = "WINDOW", env = "DBT_SAMPLE")]
    sample: Option<String>,
    /// Let models drop rows whose source files have gone, or that an insert_overwrite batch lacks
    #[arg(long)]
    allow_deletes: bool,
    #[command(flatten)]
    window: WindowArgs,
}

#[derive(Args)]
pub(super) struct WindowArgs {
    /// Take the batches, or in an audit the rows, from this time, as in 2024-03-09 or '2024-03-09 13:00:00'
    #[arg(long, value_name = "TIME", env = "DBT_EVENT_TIME_START", value_parser = event_time)]
    event_time_start: Option<NaiveDateTime>,
    /// Take them up to this time, which is not included
    #[arg(long, value_name = "TIME", env = "DBT_EVENT_TIME_END", value_parser = event_time)]
    event_time_end: Option<NaiveDateTime>,
}

impl WindowArgs {
    pub(super) fn range(&self) -> accrete::Result<Option<Range<NaiveDateTime>>> {
        match (self.event_time_start, self.event_time_end) {
            (Some(start), Some(end)) => Ok(Some(start..end)),
            (None, None) => Ok(None),
            _ => Err(accrete::Error::Config(
                "--event-time-start and --event-time-end go together; give both, or neither"
                    .to_owned(),
            )),
        }
    }
}

impl BuildArgs {
    pub(super) fn invocation(
        self,
        command: Command,
        base: Invocation,
    ) -> accrete::Result<Invocation> {
        let invocation = Invocation {
            event_time: self.window.range()?,
            allow_deletes: self.allow_deletes,
            ..self.run.invocation(command, base)
        };
        match self.sample.filter(|text| !text.is_empty()) {
            Some(text) => invocation.with_sample(&text),
            None => Ok(invocation),
        }
    }
}

fn refresh_mode(text: &str) -> Result<RefreshMode, &'static str> {
    serde_json::from_value(text.trim().to_lowercase().into())
        .map_err(|_| "write auto, incremental or full")
}

fn event_time(text: &str) -> Result<NaiveDateTime, &'static str> {
    Invocation::parse_time(text)
        .ok_or("write 2024-03-09, 2024-03-09T13:00:00 or '2024-03-09 13:00:00', with no offset")
}

#[derive(Args)]
pub(super) struct CompileArgs {
    #[command(flatten)]
    pub(super) run: RunArgs,
    /// Jinja SQL to take in place of the selection
    #[arg(long, value_name = "SQL", allow_hyphen_values = true)]
    #[arg(conflicts_with_all = ["select", "models", "selector"])]
    pub(super) inline: Option<String>,
    /// How to print the result
    #[arg(short, long, value_enum, ignore_case = true, default_value_t = Format::Table)]
    pub(super) output: Format,
}

#[derive(Args)]
pub(super) struct ShowArgs {
    #[command(flatten)]
    pub(super) query: CompileArgs,
    /// How many rows to print; -1 is all
    #[arg(long, value_name = "N", default_value_t = 5)]
    #[arg(allow_negative_numbers = true)]
    pub(super) limit: i64,
}

#[derive(Args)]
pub(super) struct ListArgs {
    #[command(flatten)]
    selection: SelectArgs,
    /// How to name each node
    #[arg(short, long, value_enum, ignore_case = true, default_value_t = ListOutput::Selector)]
    output: ListOutput,
    /// The keys of each JSON object, such as name or config.materialized
    #[arg(long, num_args = 1.., value_name = "KEY")]
    output_keys: Vec<String>,
}

#[derive(Clone, Copy, ValueEnum)]
enum ListOutput {
    Selector,
    Name,
    Path,
    Json,
}

impl ListArgs {
    pub(super) fn invocation(mut self, base: Invocation) -> (Invocation, ListFormat) {
        // Only here does dbt's `--models` mean more than `--select`.
        if !self.selection.models.is_empty() {
            self.selection.resource_type = vec!["model".to_owned()];
        }
        let format = match self.output {
            ListOutput::Selector => ListFormat::Selector,
            ListOutput::Name => ListFormat::Name,
            ListOutput::Path => ListFormat::Path,
            ListOutput::Json => ListFormat::Json(self.output_keys),
        };
        (self.selection.invocation(base), format)
    }
}

#[derive(Args)]
pub(super) struct QueryArgs {
    /// The query, in DuckDB's SQL
    pub(super) sql: String,
    /// Read the lake's tables as they were in a version, or at a time such as '2024-03-09 13:00:00' (UTC)
    #[arg(long, value_name = "VERSION|TIME", value_parser = as_of)]
    pub(super) as_of: Option<AsOf>,
    /// How to print the rows
    #[arg(short, long, value_enum, ignore_case = true, default_value_t = Format::Table)]
    pub(super) output: Format,
}

#[derive(Args)]
pub(super) struct HistoryArgs {
    /// A model, seed or snapshot, or schema.table
    pub(super) table: String,
    /// How many of the latest versions to list; -1 is all
    #[arg(long, value_name = "N", default_value_t = -1, allow_negative_numbers = true)]
    pub(super) limit: i64,
    /// How to print them
    #[arg(short, long, value_enum, ignore_case = true, default_value_t = Format::Table)]
    pub(super) output: Format,
}

#[derive(Args)]
pub(super) struct RestoreArgs {
    /// A model, seed or snapshot, or schema.table
    pub(super) table: String,
    /// A version from `history`, or a time such as '2024-03-09 13:00:00' (UTC)
    #[arg(long, value_name = "VERSION|TIME", value_parser = as_of)]
    pub(super) to: AsOf,
}

#[derive(Args)]
pub(super) struct VacuumArgs {
    #[command(flatten)]
    pub(super) selection: SelectArgs,
    /// How far back tables stay readable and restorable, as in 30d or 12h [default: 7d]
    #[arg(long, value_name = "DURATION", value_parser = duration)]
    pub(super) retain: Option<Duration>,
    /// List the files, and delete none
    #[arg(long)]
    pub(super) dry_run: bool,
}

fn as_of(text: &str) -> Result<AsOf, &'static str> {
    let time = |_| string_to_datetime(&chrono::Utc, text.trim()).map(AsOf::Time);
    text.trim().parse().map(AsOf::Version).or_else(time).map_err(|_| {
        "write a version's number, or a time such as 2024-03-09, '2024-03-09 13:00:00' or 2024-03-09T13:00:00+01:00"
    })
}

pub(super) fn duration(text: &str) -> Result<Duration, &'static str> {
    // `1m` would be a minute. As a retention, that deletes nearly all the history of someone who meant a month.
    let is_ambiguous = |word: &str| word.eq_ignore_ascii_case("m");
    if text.split(|c: char| !c.is_alphabetic()).any(is_ambiguous) {
        return Err("m could be minutes or months; write min or months");
    }
    humantime::parse_duration(&text.to_lowercase())
        .map_err(|_| "write a number with its unit, as in 7d, 12h or 30min")
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub(super) enum Format {
    #[value(alias = "text")]
    Table,
    Json,
    Csv,
}
