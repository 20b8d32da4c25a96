//! `accrete explain`, `audit`, `advise` and `report`.

use std::fmt::Display;
use std::path::PathBuf;
use std::time::Duration;

use accrete::{AdviceOptions, AuditOptions, AuditStatus, Command, Invocation, Project};
use clap::{Args, ValueEnum};
use serde::Serialize;

use super::args::{BuildArgs, SelectArgs, WindowArgs, duration};
use super::log::output;
use super::report::shorten;
use super::{Failure, Session};

#[derive(Args)]
pub(super) struct Output {
    /// How to print the result
    #[arg(short, long, value_enum, ignore_case = true, default_value_t = OutputFormat::Text)]
    output: OutputFormat,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum OutputFormat {
    #[value(alias = "table")]
    Text,
    Json,
}

impl Output {
    /// As text, each result is printed as it comes.
    fn each(&self, result: &impl Display) {
        if self.output == OutputFormat::Text {
            output(&Project::reword(result));
        }
    }

    /// As JSON, they are one array.
    fn all(&self, results: &[impl Serialize]) -> Result<(), Failure> {
        if self.output == OutputFormat::Json {
            let text = serde_json::to_string_pretty(results).map_err(Failure::query)?;
            output(&Project::reword(text));
        }
        Ok(())
    }
}

#[derive(Args)]
pub(super) struct ExplainArgs {
    /// The model, or any selector
    #[arg(value_name = "MODEL")]
    names: Vec<String>,
    /// Also print DataFusion's plans
    #[arg(long)]
    plan: bool,
    /// Run the model without committing, and print the rows, time, bytes and spills of each operator
    #[arg(long, conflicts_with = "plan")]
    analyze: bool,
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    run: BuildArgs,
}

pub(super) async fn explain(
    session: &Session,
    args: ExplainArgs,
    base: Invocation,
) -> Result<(), Failure> {
    let mut invocation = args.run.invocation(Command::Run, base)?;
    invocation.select.extend(args.names);
    if invocation.selects_all() {
        return Err(Failure::invocation(
            "name the model to explain, as in `accrete explain orders`",
        ));
    }
    let project = session.load()?;
    let explanations = match args.analyze {
        true => project.explain_analyze(&invocation).await,
        false => project.explain(&invocation, args.plan).await,
    };
    let explanations = explanations.map_err(Failure::query)?;
    explanations.iter().for_each(|it| args.output.each(it));
    args.output.all(&explanations)
}

#[derive(Args)]
pub(super) struct AuditArgs {
    /// The models, or any selector [default: all that are incremental]
    #[arg(value_name = "MODEL")]
    names: Vec<String>,
    /// Write the difference, in one commit for each table
    #[arg(long)]
    repair: bool,
    /// Let a repair remove rows that the source no longer produces, of which the table may hold the only copy
    #[arg(long, requires = "repair")]
    allow_deletes: bool,
    #[command(flatten)]
    window: WindowArgs,
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    selection: SelectArgs,
}

pub(super) async fn audit(
    session: &Session,
    args: AuditArgs,
    base: Invocation,
) -> Result<(), Failure> {
    let mut invocation = args.selection.invocation(base);
    invocation.select.extend(args.names);
    let options = AuditOptions {
        window: args.window.range()?,
        repair: args.repair,
        allow_deletes: args.allow_deletes,
        ..AuditOptions::default()
    };
    let audits = session
        .load()?
        .audit(&invocation, &options, |it| args.output.each(it))
        .await?;
    args.output.all(&audits)?;
    let count = |status| audits.iter().filter(|it| it.status == status).count();
    let (drifted, failed) = (count(AuditStatus::Drifted), count(AuditStatus::Error));
    session.log.note(&match audits.is_empty() {
        true => "Nothing to audit: no incremental model is selected".to_owned(),
        false => format!(
            "Audited: {} equal, {drifted} drifted, {} repaired, {} skipped, {failed} failed{}",
            count(AuditStatus::Equal),
            count(AuditStatus::Repaired),
            count(AuditStatus::Skipped),
            if drifted > 0 && !args.repair {
                "; --repair writes the difference"
            } else {
                ""
            },
        ),
    });
    if drifted + failed > 0 {
        Err(Failure::Nodes)
    } else {
        Ok(())
    }
}

#[derive(Args)]
pub(super) struct AdviceArgs {
    /// The models, or any selector [default: all]
    #[arg(value_name = "MODEL")]
    names: Vec<String>,
    /// How long a run may take, as in 6h or 30min
    #[arg(long, value_name = "DURATION", value_parser = duration)]
    window: Option<Duration>,
    #[command(flatten)]
    selection: SelectArgs,
}

impl AdviceArgs {
    fn read(self, base: Invocation) -> Result<(Invocation, AdviceOptions), Failure> {
        if self.window.is_some_and(|window| window.is_zero()) {
            return Err(Failure::invocation(
                "--window is how long a run may take, and must be above zero",
            ));
        }
        let mut invocation = self.selection.invocation(base);
        invocation.select.extend(self.names);
        Ok((
            invocation,
            AdviceOptions {
                window: self.window,
                ..AdviceOptions::default()
            },
        ))
    }
}

pub(super) async fn advise(
    session: &Session,
    args: AdviceArgs,
    form: Output,
    base: Invocation,
) -> Result<(), Failure> {
    let (invocation, options) = args.read(base)?;
    let advice = session
        .load()?
        .advise(&invocation, &options, |it| form.each(it))
        .await?;
    form.all(&advice)?;
    if advice.is_empty() {
        session
            .log
            .note("Nothing to advise on: no table or incremental model is selected");
    }
    if advice.iter().any(|it| it.error.is_some()) {
        Err(Failure::Nodes)
    } else {
        Ok(())
    }
}

pub(super) async fn report(
    session: &Session,
    args: AdviceArgs,
    file: Option<PathBuf>,
    base: Invocation,
) -> Result<(), Failure> {
    let (invocation, options) = args.read(base)?;
    let file = session
        .load()?
        .write_report(&invocation, &options, file.as_deref())
        .await?;
    session.log.note(&format!("Wrote {}", shorten(&file)));
    Ok(())
}
