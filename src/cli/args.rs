//! The command line. Names and variables are dbt's wherever dbt has the same thing.

use std::path::PathBuf;

use accrete::{Command, Invocation, ProjectOptions};
use chrono::{NaiveDate, NaiveDateTime, NaiveTime};
use clap::builder::{FalseyValueParser, NonEmptyStringValueParser};
use clap::{Args, Parser, Subcommand, ValueEnum};

/// Runs dbt projects without a warehouse, over Delta tables.
#[derive(Parser)]
#[command(name = "accrete", version)]
pub(super) struct Cli {
    #[command(subcommand)]
    pub(super) action: Action,
    #[command(flatten)]
    pub(super) project: ProjectArgs,
    /// Print only errors and results
    #[arg(short, long, global = true, env = "DBT_QUIET", value_parser = FalseyValueParser::new())]
    pub(super) quiet: bool,
}

#[derive(Subcommand)]
pub(super) enum Action {
    /// Build the project's models and snapshots, and say what else it holds that did not run
    Build(BuildArgs),
    /// Build the project's models
    Run(BuildArgs),
    /// Record what has changed in the project's snapshots
    Snapshot(RunArgs),
    /// Do what the last command left undone: failed and skipped models, and failed batches
    Retry(RetryArgs),
    /// Merge small and overlapping files, drop dead rows and mend indexes, changing no row
    Optimize(RunArgs),
    /// Render the models' SQL into target/compiled
    Compile(RunArgs),
    /// Run a query over the project's models and sources, or over files by path
    Query(QueryArgs),
}

#[derive(Args)]
#[command(next_help_heading = "Project")]
pub(super) struct ProjectArgs {
    /// The folder of dbt_project.yml [default: this folder, or the nearest above it]
    #[arg(long, global = true, value_name = "DIR", env = "DBT_PROJECT_DIR")]
    project_dir: Option<PathBuf>,
    /// The folder of profiles.yml [default: this folder, the project, then ~/.dbt]
    #[arg(long, global = true, value_name = "DIR", env = "DBT_PROFILES_DIR")]
    profiles_dir: Option<PathBuf>,
    /// The profile, in place of the one that dbt_project.yml names
    #[arg(long, global = true, env = "DBT_PROFILE")]
    profile: Option<String>,
    /// The profile's target
    #[arg(short, long, global = true, env = "DBT_TARGET")]
    target: Option<String>,
    /// Where the tables lie [default: the target's `lake:`, or lake/ in the project]
    #[arg(
        long,
        global = true,
        value_name = "DIR",
        env = "ACCRETE_LAKE",
        hide_env_values = true
    )]
    #[arg(value_parser = NonEmptyStringValueParser::new())]
    lake: Option<String>,
    /// Where run_results.json and compiled SQL go [default: target/ in the project]
    #[arg(long, global = true, value_name = "DIR", env = "DBT_TARGET_PATH")]
    target_path: Option<PathBuf>,
    /// Values for var(), as in '{month: 3}'
    #[arg(long, global = true, value_name = "YAML")]
    vars: Option<String>,
}

impl ProjectArgs {
    pub(super) fn options(self) -> accrete::Result<ProjectOptions> {
        let options = ProjectOptions {
            project_dir: self.project_dir,
            profiles_dir: self.profiles_dir,
            profile: self.profile,
            target: self.target,
            lake: self.lake,
            target_path: self.target_path,
            ..ProjectOptions::default()
        };
        match self.vars {
            Some(vars) => options.with_vars(&vars),
            None => Ok(options),
        }
    }
}

#[derive(Args)]
pub(super) struct RunArgs {
    /// The models to take: names, globs, +model, model+, @model, tag:, path:, source:
    #[arg(short, long, num_args = 1.., value_name = "SELECTOR", short_alias = 'm', aliases = ["models", "model"])]
    select: Vec<String>,
    /// The models to leave out
    #[arg(long, num_args = 1.., value_name = "SELECTOR")]
    exclude: Vec<String>,
    /// Rebuild incremental models from nothing
    #[arg(short, long, env = "DBT_FULL_REFRESH", value_parser = FalseyValueParser::new())]
    full_refresh: bool,
    /// How many models may run at once [default: the target's threads, or one per core]
    #[arg(long, value_name = "N")]
    threads: Option<usize>,
}

impl RunArgs {
    pub(super) fn invocation(self, command: Command) -> Invocation {
        Invocation {
            command,
            select: self.select,
            exclude: self.exclude,
            full_refresh: self.full_refresh,
            threads: self.threads,
            ..Invocation::default()
        }
    }
}

#[derive(Args)]
pub(super) struct BuildArgs {
    #[command(flatten)]
    run: RunArgs,
    /// Build the batches of microbatch models from this time, as in 2024-03-09 or '2024-03-09 13:00:00'
    #[arg(long, value_name = "TIME", env = "DBT_EVENT_TIME_START", value_parser = event_time)]
    event_time_start: Option<NaiveDateTime>,
    /// Build them up to this time, which is not included
    #[arg(long, value_name = "TIME", env = "DBT_EVENT_TIME_END", value_parser = event_time)]
    event_time_end: Option<NaiveDateTime>,
}

impl BuildArgs {
    pub(super) fn invocation(self, command: Command) -> Result<Invocation, &'static str> {
        let event_time = match (self.event_time_start, self.event_time_end) {
            (Some(start), Some(end)) => Some(start..end),
            (None, None) => None,
            _ => {
                return Err(
                    "--event-time-start and --event-time-end go together; give both, or neither",
                );
            }
        };
        Ok(Invocation {
            event_time,
            ..self.run.invocation(command)
        })
    }
}

/// The three forms that dbt takes.
fn event_time(text: &str) -> Result<NaiveDateTime, &'static str> {
    let text = text.trim().replacen('T', " ", 1);
    let midnight = |date: NaiveDate| date.and_time(NaiveTime::MIN);
    NaiveDateTime::parse_from_str(&text, "%Y-%m-%d %H:%M:%S")
        .or_else(|_| text.parse().map(midnight))
        .ok()
        .filter(|_| text.find('-') == Some(4))
        .ok_or("write 2024-03-09, 2024-03-09T13:00:00 or '2024-03-09 13:00:00', with no offset")
}

#[derive(Args)]
pub(super) struct RetryArgs {
    /// How many models may run at once [default: as in the last command]
    #[arg(long, value_name = "N")]
    pub(super) threads: Option<usize>,
}

#[derive(Args)]
pub(super) struct QueryArgs {
    /// The query, in DuckDB's SQL
    pub(super) sql: String,
    /// How to print the rows
    #[arg(short, long, value_enum, ignore_case = true, default_value_t = Format::Table)]
    pub(super) output: Format,
}

#[derive(Clone, Copy, ValueEnum)]
pub(super) enum Format {
    Table,
    Json,
    Csv,
}
