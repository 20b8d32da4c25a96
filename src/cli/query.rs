//! `accrete query`.

use std::io::{BufWriter, ErrorKind, Write};
use std::sync::Arc;

use accrete::{Engine, Meter, Project, ProjectOptions};
use futures::TryStreamExt;

use super::args::{Format, QueryArgs};
use super::json::JsonPrinter;
use super::rows::{CsvPrinter, PrintError, Printer, TablePrinter};
use super::{Failure, report};

pub(super) async fn run(
    options: &ProjectOptions,
    args: &QueryArgs,
    quiet: bool,
) -> Result<(), Failure> {
    let engine = match options.find_project_dir() {
        Some(_) => Project::load(options).map(|project| project.engine().clone()),
        None => Engine::open(options.lake.as_deref().unwrap_or("lake")),
    };
    let meter = Arc::default();
    let printed = print(&engine.map_err(Failure::invocation)?, args, &meter).await;
    if !quiet {
        meter
            .warnings()
            .iter()
            .for_each(|message| report::warning(message));
    }
    match printed {
        // The reader has all that it wants, as with `| head`.
        Err(PrintError::Output(error)) if error.kind() == ErrorKind::BrokenPipe => Ok(()),
        printed => printed.map_err(|error| Failure::Query(error.to_string())),
    }
}

async fn print(engine: &Engine, args: &QueryArgs, meter: &Arc<Meter>) -> Result<(), PrintError> {
    let frame = engine.query_with(&args.sql, meter).await?;
    let mut stream = frame.execute_stream().await.map_err(accrete::Error::from)?;
    let schema = stream.schema();
    let mut printer: Box<dyn Printer> = match args.output {
        Format::Table => Box::new(TablePrinter::new(&schema)),
        Format::Json => Box::new(JsonPrinter::new(&schema)),
        Format::Csv => Box::new(CsvPrinter::new(&schema)),
    };
    let mut out = BufWriter::with_capacity(1 << 16, std::io::stdout().lock());
    while let Some(batch) = stream.try_next().await.map_err(accrete::Error::from)? {
        printer.batch(&batch, &mut out)?;
        out.flush()?;
    }
    printer.finish(&mut out)?;
    Ok(out.flush()?)
}
