//! `accrete history`, `restore` and `vacuum`.

use std::sync::Arc;

use accrete::{Engine, Figures, Invocation, Project, VacuumOptions, Version};
use bytesize::ByteSize;
use datafusion::arrow::array::{
    ArrayRef, BooleanArray, RecordBatch, StringArray, TimestampMicrosecondArray, UInt64Array,
};
use datafusion::arrow::error::ArrowError;

use super::args::{HistoryArgs, RestoreArgs, VacuumArgs};
use super::log::output;
use super::report::plural;
use super::{Failure, Session, query};

pub(super) async fn history(session: &Session, args: HistoryArgs) -> Result<(), Failure> {
    let (engine, _) = session.engine()?;
    let limit = usize::try_from(args.limit).unwrap_or(usize::MAX);
    let versions = engine.history(args.table.as_str(), limit).await;
    let rows = rows_of(&versions.map_err(Failure::query)?).map_err(Failure::query)?;
    query::print_rows(&rows, args.output)
}

fn rows_of(versions: &[Version]) -> Result<RecordBatch, ArrowError> {
    let number = |value: &dyn Fn(&Version) -> Option<u64>| -> ArrayRef {
        Arc::new(UInt64Array::from_iter(versions.iter().map(value)))
    };
    let figure = |value: fn(Figures) -> u64| number(&|it| it.figures.map(value));
    let text = |value: fn(&Version) -> String| -> ArrayRef {
        Arc::new(StringArray::from_iter_values(versions.iter().map(value)))
    };
    let operation = |it: &Version| match it.restored {
        Some(version) => format!("{} TO {version}", it.operation),
        None => it.operation.clone(),
    };
    let times = versions.iter().map(|it| it.time.timestamp_micros());
    let times = TimestampMicrosecondArray::from_iter_values(times).with_timezone("UTC");
    let kept = BooleanArray::from_iter(versions.iter().map(|it| Some(it.is_kept)));
    let milliseconds = number(&|it| it.elapsed.map(|time| time.as_millis() as u64));
    RecordBatch::try_from_iter([
        ("version", number(&|it| Some(it.number))),
        ("time", Arc::new(times)),
        ("operation", text(operation)),
        ("rows_inserted", figure(|it| it.rows_inserted)),
        ("rows_updated", figure(|it| it.rows_updated)),
        ("rows_deleted", figure(|it| it.rows_deleted)),
        ("files_read", figure(|it| it.files_read)),
        ("files_total", figure(|it| it.files_total)),
        ("bytes_read", figure(|it| it.bytes_read)),
        ("bytes_written", figure(|it| it.bytes_written)),
        ("ms", milliseconds),
        ("kept", Arc::new(kept)),
        ("writer", text(|it| it.writer.clone())),
    ])
}

pub(super) async fn restore(session: &Session, args: RestoreArgs) -> Result<(), Failure> {
    let (engine, project) = session.engine()?;
    let table = engine.table_name(args.table.as_str())?;
    if let Some(project) = project {
        project.check_target().await?;
    }
    let done = engine.restore(table.clone(), args.to).await;
    let done = done.map_err(Failure::query)?;
    session.log.note(&match done.version {
        Some(version) => format!(
            "Restored {table} to version {}, as version {version}: rows that came back: {}, and that went: {}. Models built from it are as they were",
            done.restored, done.figures.rows_inserted, done.figures.rows_deleted
        ),
        None => format!("{table} is already as it was in version {}", done.restored),
    });
    Ok(())
}

pub(super) async fn vacuum(
    session: &Session,
    args: VacuumArgs,
    base: Invocation,
) -> Result<(), Failure> {
    let (engine, project) = session.engine()?;
    let options = VacuumOptions {
        retain: args.retain,
        dry_run: args.dry_run,
    };
    let tables = tables(&engine, project.as_ref(), &args.selection.invocation(base)).await?;
    if let Some(project) = project.filter(|_| !options.dry_run) {
        project.check_target().await?;
    }
    let verb = if options.dry_run {
        "would delete"
    } else {
        "deleted"
    };
    let (mut files, mut bytes, mut failed) = (0, 0, false);
    for table in &tables {
        let done = match engine.vacuum(table.clone(), options).await {
            Ok(done) if done.files.is_empty() => continue,
            Ok(done) => done,
            Err(error) => {
                (session.log).error(("RunResultError", "Z024"), &format!("{table}: {error}"));
                failed = true;
                continue;
            }
        };
        for warning in &done.warnings {
            session.log.warning(&format!("{table}: {warning}"));
        }
        if options.dry_run {
            let folder = [table.database(), table.schema(), table.name()].join("/");
            let folder = folder.to_lowercase();
            (done.files.iter()).for_each(|file| output(&format!("{folder}/{file}")));
        }
        session.log.note(&format!(
            "{table}: {verb} {}, keeping the versions from {} on",
            amount(done.files.len(), done.bytes),
            done.oldest_version
        ));
        (files, bytes) = (files + done.files.len(), bytes + done.bytes);
    }
    session.log.note(&format!(
        "Vacuum {verb} {} in {}",
        amount(files, bytes),
        plural(tables.len(), "table"),
    ));
    if files == 0 && !failed {
        session.log.note(match tables.is_empty() {
            true => "The lake has no table here; check --lake and --target",
            false => "Versions and files within --retain, by default seven days, are kept",
        });
    }
    if failed { Err(Failure::Nodes) } else { Ok(()) }
}

async fn tables(
    engine: &Engine,
    project: Option<&Project>,
    invocation: &Invocation,
) -> Result<Vec<accrete::TableName>, Failure> {
    match project {
        Some(project) => Ok(project.tables(invocation).await?),
        None if invocation.selects_all() => Ok(engine.table_folders().await?),
        None => Err(Failure::invocation(
            "selectors need a project; run this in one, or leave them out to vacuum the whole lake",
        )),
    }
}

fn amount(files: usize, bytes: u64) -> String {
    let bytes = ByteSize(bytes).display().si();
    format!("{} ({bytes})", plural(files, "file"))
}
