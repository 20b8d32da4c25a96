//! `accrete query` and `accrete show`.

use std::io::{BufWriter, ErrorKind, Write};
use std::sync::Arc;

use accrete::{Command, Engine, Invocation, Meter, Preview};
use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::datatypes::Schema;
use datafusion::common::runtime::SpawnedTask;
use futures::{StreamExt, TryStreamExt};
use serde_json::json;

use super::args::{Format, QueryArgs, ShowArgs};
use super::json::JsonPrinter;
use super::rows::{CsvPrinter, PrintError, Printer, TablePrinter};
use super::{Failure, Session};

/// How many batches are turned into text at a time.
const BATCHES_AT_ONCE: usize = 4;

pub(super) async fn run(
    session: &Session,
    args: &QueryArgs,
    base: Invocation,
) -> Result<(), Failure> {
    let (engine, project) = session.engine()?;
    let warn_error = match project {
        Some(project) => project.warn_error(&base)?,
        None => base.warn_error.unwrap_or_default(),
    };
    let meter = Arc::default();
    let printed = print(&engine, args, &meter).await;
    let shown = warn_error.check(meter.warnings());
    (shown.iter().flatten()).for_each(|message| session.log.warning(message));
    finish(printed)?;
    shown.map(drop).map_err(Failure::query)
}

async fn print(engine: &Engine, args: &QueryArgs, meter: &Arc<Meter>) -> Result<(), PrintError> {
    let frame = match args.as_of {
        Some(as_of) => engine.query_as_of(&args.sql, as_of, meter).await?,
        None => engine.query_with(&args.sql, meter).await?,
    };
    // Its spooled rows count against the memory limit while `frame` lives.
    let stream = frame
        .clone()
        .execute_stream()
        .await
        .map_err(accrete::Error::from)?;
    let mut printer = printer(args.output, &stream.schema());
    let mut stream = stream
        .err_into::<accrete::Error>()
        .err_into::<PrintError>()
        .fuse();
    let mut out = BufWriter::with_capacity(1 << 16, std::io::stdout().lock());
    while printer.fork().is_none() {
        let Some(batch) = stream.try_next().await? else {
            break;
        };
        printer.batch(&batch, &mut out)?;
        out.flush()?;
    }
    let texts = stream.map_ok(|batch| {
        let own = printer.fork();
        let text = SpawnedTask::spawn(async move {
            let mut text = Vec::new();
            let printed = own.map_or(Ok(()), |mut own| own.batch(&batch, &mut text));
            printed.map(|()| text)
        });
        async { text.join_unwind().await.map_err(std::io::Error::from)? }
    });
    let mut texts = texts.try_buffered(BATCHES_AT_ONCE).boxed_local();
    while let Some(text) = texts.try_next().await? {
        out.write_all(&text)?;
        out.flush()?;
    }
    drop(texts);
    printer.finish(&mut out)?;
    Ok(out.flush()?)
}

pub(super) async fn show(
    session: &Session,
    args: ShowArgs,
    base: Invocation,
) -> Result<(), Failure> {
    let (limit, args) = (usize::try_from(args.limit).ok(), args.query);
    let invocation = args.run.invocation(Command::Compile, base);
    if args.inline.is_none() && invocation.select.is_empty() && invocation.selector.is_none() {
        return Err(Failure::invocation(
            "say what to show, with --select or --inline",
        ));
    }
    let (project, logger) = (session.load()?, session.log.clone());
    let log = move |line: String| logger.note(&line);
    let previews = match &args.inline {
        Some(template) => {
            (project.show_inline(&invocation, template, limit, log).await).map(|it| vec![it])
        }
        None => project.show(&invocation, limit, log).await,
    };
    for preview in previews.map_err(Failure::query)? {
        if let Some(name) = &preview.name {
            session.log.note(&format!("Previewing {name}"));
        }
        finish(print_preview(&preview, args.output))?;
    }
    Ok(())
}

/// As in dbt, JSON output wraps the rows in an object: `{"node": "orders", "show": [...]}`.
fn print_preview(preview: &Preview, format: Format) -> Result<(), PrintError> {
    let (mut printer, mut rows) = (printer(format, preview.rows.schema_ref()), Vec::new());
    printer.batch(&preview.rows, &mut rows)?;
    printer.finish(&mut rows)?;
    let mut out = std::io::stdout().lock();
    if format != Format::Json {
        return Ok(out.write_all(&rows)?);
    }
    let node = preview
        .name
        .as_ref()
        .map(|name| format!("\"node\":{},", json!(name)));
    let rows = String::from_utf8_lossy(rows.trim_ascii_end());
    Ok(writeln!(
        out,
        "{{{}\"show\":{rows}}}",
        node.unwrap_or_default()
    )?)
}

pub(super) fn print_rows(rows: &RecordBatch, format: Format) -> Result<(), Failure> {
    let (mut printer, mut out) = (printer(format, rows.schema_ref()), std::io::stdout().lock());
    finish((printer.batch(rows, &mut out)).and_then(|()| printer.finish(&mut out)))
}

fn printer(format: Format, schema: &Schema) -> Box<dyn Printer> {
    match format {
        Format::Table => Box::new(TablePrinter::new(schema)),
        Format::Json => Box::new(JsonPrinter::new(schema)),
        Format::Csv => Box::new(CsvPrinter::new(schema)),
    }
}

fn finish(printed: Result<(), PrintError>) -> Result<(), Failure> {
    match printed {
        // A closed pipe, as after `| head`, is not an error.
        Err(PrintError::Output(error)) if error.kind() == ErrorKind::BrokenPipe => Ok(()),
        printed => printed.map_err(Failure::query),
    }
}
