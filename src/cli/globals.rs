//! The options that every command takes, before or after its name.

use std::path::PathBuf;

use accrete::{IndirectSelection, Invocation, Memory, MemoryLimit, ProjectOptions, WarnError};
use clap::builder::{FalseyValueParser, NonEmptyStringValueParser};
use clap::{ArgAction, Args, ValueEnum};

/// dbt's flags for caches, parsers, telemetry and log files. They are accepted and ignored.
const IGNORED_SWITCHES: &str = "cache-selected-only no-cache-selected-only log-cache-events no-log-cache-events macro-debugging \
    no-macro-debugging partial-parse no-partial-parse partial-parse-file-diff no-partial-parse-file-diff \
    populate-cache no-populate-cache print no-print send-anonymous-usage-stats \
    no-send-anonymous-usage-stats single-threaded no-single-threaded show-all-deprecations \
    no-show-all-deprecations static-parser no-static-parser use-colors-file no-use-colors-file \
    use-experimental-parser no-use-experimental-parser version-check no-version-check \
    use-fast-test-edges no-use-fast-test-edges show-resource-report no-show-resource-report introspect \
    no-introspect export-saved-queries no-export-saved-queries no-debug no-favor-state \
    no-upload-to-artifacts-ingest-api clean-project-files-only show";

/// The same, with a value.
const IGNORED_OPTIONS: &str = "log-file-max-bytes log-format-file log-level-file partial-parse-file-path \
    printer-width sqlparse defer-state";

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
    /// The folder or URL of the tables [default: the target's `lake:`, or lake/ beside its `path`]
    #[arg(long, global = true, value_name = "DIR")]
    #[arg(env = "ACCRETE_LAKE", hide_env_values = true)]
    #[arg(value_parser = NonEmptyStringValueParser::new())]
    lake: Option<String>,
    /// Where run_results.json and compiled SQL go [default: target/ in the project]
    #[arg(long, global = true, value_name = "DIR", env = "DBT_TARGET_PATH")]
    target_path: Option<PathBuf>,
    /// Values for var(), as in '{month: 3}'
    #[arg(long, global = true, value_name = "YAML")]
    vars: Option<String>,
    /// The memory for all running models together, as in 4GB or 80% [default: 60%]
    #[arg(long, global = true, value_name = "SIZE", env = "ACCRETE_MEMORY_LIMIT")]
    #[arg(help_heading = "Running")]
    memory_limit: Option<MemoryLimit>,
    /// Where rows go that do not fit in memory [default: TMPDIR, or /var/tmp]
    #[arg(long, global = true, value_name = "DIR", env = "ACCRETE_SPILL_DIR")]
    #[arg(help_heading = "Running")]
    spill_dir: Option<PathBuf>,
    /// The scheduler that large models go to, or `none` [default: the target's `cluster:`]
    #[arg(long, global = true, value_name = "URL", env = "ACCRETE_CLUSTER")]
    #[arg(help_heading = "Running", hide_env_values = true, value_parser = NonEmptyStringValueParser::new())]
    cluster: Option<String>,
    /// Work that decodes less stays in process; 0 forces the cluster [default: 2GB]
    #[arg(long, global = true, value_name = "SIZE")]
    #[arg(env = "ACCRETE_CLUSTER_THRESHOLD")]
    #[arg(help_heading = "Running")]
    cluster_threshold: Option<bytesize::ByteSize>,
}

impl ProjectArgs {
    /// Also sets the process's memory limit.
    pub(super) fn options(self) -> accrete::Result<ProjectOptions> {
        let mut memory = Memory::new(self.memory_limit.unwrap_or_default());
        if let Some(folder) = self.spill_dir {
            memory = memory.with_spill_dir(folder);
        }
        memory.install()?;
        let options = ProjectOptions {
            project_dir: self.project_dir,
            profiles_dir: self.profiles_dir,
            profile: self.profile,
            target: self.target,
            lake: self.lake,
            cluster: self.cluster,
            cluster_threshold: self.cluster_threshold.map(|size| size.0),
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
#[command(next_help_heading = "Running")]
pub(super) struct PolicyArgs {
    /// Start no further node after the first failure
    #[arg(short = 'x', long, global = true, env = "DBT_FAIL_FAST", value_parser = FalseyValueParser::new())]
    fail_fast: bool,
    #[arg(long, global = true, hide = true)]
    no_fail_fast: bool,
    /// Make every warning an error
    #[arg(long, global = true, env = "DBT_WARN_ERROR", value_parser = FalseyValueParser::new())]
    warn_error: bool,
    /// Make warnings errors by name, as in '{error: all, warn: [NothingToDo]}'
    #[arg(long, global = true, value_name = "YAML")]
    #[arg(env = "DBT_WARN_ERROR_OPTIONS")]
    warn_error_options: Option<String>,
    /// Which tests come with the nodes they test: eager, cautious, buildable or empty
    #[arg(long, global = true, value_name = "MODE", env = "DBT_INDIRECT_SELECTION", value_parser = indirect)]
    indirect_selection: Option<IndirectSelection>,
    /// The folder of an earlier run's artifacts, for state: and result:
    #[arg(long, global = true, value_name = "DIR", env = "DBT_STATE")]
    state: Option<PathBuf>,
    /// Write no manifest.json, run_results.json or sources.json
    #[arg(long, global = true)]
    no_write_json: bool,
    #[arg(long, global = true, hide = true, env = "DBT_WRITE_JSON", value_parser = FalseyValueParser::new())]
    #[arg(action = ArgAction::Set, num_args = 0, default_missing_value = "true")]
    write_json: Option<bool>,
    #[arg(long, global = true, hide = true)]
    #[arg(alias = "favor-state", env = "DBT_DEFER")]
    #[arg(value_parser = FalseyValueParser::new())]
    defer: bool,
    #[arg(long, global = true, hide = true)]
    no_defer: bool,
    #[arg(short = 'd', long = "debug", global = true, hide = true, action = ArgAction::Count)]
    #[arg(aliases = IGNORED_SWITCHES.split(' '))]
    idle_switches: u8,
    #[arg(long = "log-path", global = true, hide = true, aliases = IGNORED_OPTIONS.split(' '))]
    idle_options: Vec<String>,
}

impl PolicyArgs {
    /// The options that all commands share.
    pub(super) fn invocation(self) -> accrete::Result<Invocation> {
        if self.defer && !self.no_defer {
            let message = "--defer and --favor-state are not supported; leave them and DBT_DEFER out, and select the \
                 parents too, as in +state:modified";
            return Err(accrete::Error::Unsupported {
                message: message.to_owned(),
                source: None,
            });
        }
        let warn_error = match self.warn_error_options {
            _ if self.warn_error => Some(WarnError::all()),
            options => options.as_deref().map(WarnError::parse).transpose()?,
        };
        Ok(Invocation {
            fail_fast: (self.fail_fast || self.no_fail_fast).then_some(!self.no_fail_fast),
            warn_error,
            indirect_selection: self.indirect_selection,
            state: self.state,
            write_json: self.no_write_json.then_some(false).or(self.write_json),
            ..Invocation::default()
        })
    }
}

fn indirect(text: &str) -> Result<IndirectSelection, &'static str> {
    (text.to_lowercase().parse())
        .map_err(|_| "the choices are eager, cautious, buildable and empty")
}

#[derive(Args)]
#[command(next_help_heading = "Logging")]
pub(super) struct LogArgs {
    /// Print only errors and results
    #[arg(short, long, global = true, env = "DBT_QUIET", value_parser = FalseyValueParser::new())]
    quiet: bool,
    #[arg(long, global = true, hide = true)]
    no_quiet: bool,
    /// The lowest level to log
    #[arg(long, global = true, value_enum)]
    #[arg(ignore_case = true, value_name = "LEVEL")]
    #[arg(env = "DBT_LOG_LEVEL", default_value_t = Level::Info)]
    log_level: Level,
    /// How logs are written to stderr
    #[arg(long, global = true, value_enum)]
    #[arg(ignore_case = true, value_name = "FORMAT")]
    #[arg(env = "DBT_LOG_FORMAT", default_value_t = LogFormat::Text)]
    pub(super) log_format: LogFormat,
    /// Use no colour
    #[arg(long, global = true)]
    no_use_colors: bool,
    #[arg(long, global = true, hide = true, env = "DBT_USE_COLORS", value_parser = FalseyValueParser::new())]
    #[arg(action = ArgAction::Set, num_args = 0, default_missing_value = "true")]
    use_colors: Option<bool>,
}

impl LogArgs {
    pub(super) fn level(&self) -> Level {
        match self.quiet && !self.no_quiet {
            true => self.log_level.max(Level::Error),
            false => self.log_level,
        }
    }

    pub(super) fn allows_colors(&self) -> bool {
        !self.no_use_colors && self.use_colors != Some(false)
    }
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, ValueEnum)]
pub(super) enum Level {
    Debug,
    Info,
    Warn,
    Error,
    None,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub(super) enum LogFormat {
    #[value(aliases = ["default", "debug"])]
    Text,
    Json,
}
