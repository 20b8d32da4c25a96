//! Source files as tables: Parquet, CSV, JSON and Delta, named by paths, globs or folders.
//!
//! Parquet and Delta are scanned by [`crate::scan`]. Text formats are read here, in two passes:
//! each column's type is inferred from a sample, and the scan parses every value as that type. A value
//! that does not fit is an error, and is never rounded or made NULL.

mod builder;
mod chunk;
mod column_max;
mod contents;
mod csv;
mod exec;
mod format;
mod hive;
mod inference;
mod input;
mod json;
mod links;
mod listing;
mod options;
mod parallel;
mod parquet;
mod parser;
mod sample;
mod scan;
mod stamp;
// Only dbt loads seeds, but their types are among the parsers of every build.
pub(crate) mod seed;
#[cfg(test)]
mod tests;
mod typing;

use std::sync::Arc;

use datafusion::catalog::TableProvider;

use self::contents::ParquetSource;
use self::format::Format;
use self::hive::{FileConstants, Presence};
use self::input::TextFile;
use self::listing::SourceFile;
use self::options::Options;
use self::scan::{TextFormat, TextTable};
pub(crate) use self::typing::{Blank, Retry, SourceTypes, SourceTyping};
use crate::error::{Error, Result};
use crate::scan::FileTable;
use crate::sources::parquet::{ParquetColumns, ParquetFile};
use crate::sql::Literal;
use crate::storage::{Meter, Stores};
use crate::table::TableVersion;

pub(crate) use column_max::{ScannedFiles, scanned_files};
pub(crate) use contents::{Contents, FilePart};
pub(crate) use stamp::{FileStamp, read_hashed, short_hash, spelled_hash, stamp_of_all};

/// Where the paths of source files start, and how their URLs are reached.
pub(crate) struct Base<'a> {
    pub dir: &'a std::path::Path,
    pub stores: &'a Stores,
}

impl Base<'_> {
    fn locate(&self, path: &str) -> Result<crate::storage::Location> {
        self.stores.locate(path, self.dir)
    }
}

/// The table to scan, and what it consists of.
pub(crate) type Opened = (Arc<dyn TableProvider>, Contents);

/// Opens what `from 'path'` or a function such as `read_csv(paths, options)` names. It `is_recorded` if a later run may
/// ask what has changed in it.
pub(crate) async fn open(
    function: Option<&str>,
    paths: &[String],
    options: &[(String, Literal)],
    base: &Base<'_>,
    typing: &mut SourceTyping,
    meter: &Arc<Meter>,
    is_recorded: bool,
) -> Result<Opened> {
    // An unset variable would otherwise stand for every file of the project.
    if paths.iter().any(|path| path.trim().is_empty()) {
        return Err(Error::Config("the path of a source file is empty".into()));
    }
    for path in paths {
        Stores::check(path)?;
    }
    if function == Some("delta_scan") {
        return delta_scan(paths, options, base, meter).await;
    }
    let asked = function.map(Format::of_function).transpose()?;
    let mut files = Vec::new();
    for path in paths {
        if let Some(file) = listing::single_file(path, base).await? {
            files.push(file);
            continue;
        }
        if function.is_none()
            && paths.len() == 1
            && !listing::is_glob(path)
            && let Some(table) = parquet::delta_table(&base.locate(path)?, meter).await?
        {
            return Ok(of_table(table));
        }
        files.extend(listing::matches(path, base, asked).await?);
    }
    let format = match asked {
        Some(format) if !files.is_empty() => format,
        _ => Format::of_files(files.iter().map(|file| file.name.as_str()))?,
    };
    let options = Options::parse(format, options)?;
    let constants = FileConstants::of(&files, &options, typing)?;
    let mut stamps = FileStamp::of(&files, meter, is_recorded).await;
    let text = match format {
        Format::Parquet => {
            let source = open_parquet(files, constants, &options, typing, meter).await?;
            for (stamp, file) in stamps.iter_mut().zip(&source.table.files().files) {
                stamp.rows = Some(file.rows().await?);
            }
            let all = Arc::new(source.table.clone());
            return Ok((all, Contents::Files(stamps.into(), Arc::new(source))));
        }
        Format::Csv => open_text::<csv::Csv>(files, constants, options, typing, meter).await?,
        Format::Json => open_text::<json::Json>(files, constants, options, typing, meter).await?,
    };
    Ok((text.clone(), Contents::Files(stamps.into(), text)))
}

async fn delta_scan(
    paths: &[String],
    options: &[(String, Literal)],
    base: &Base<'_>,
    meter: &Arc<Meter>,
) -> Result<Opened> {
    if let Some((name, _)) = options.first() {
        return Err(Error::Config(format!(
            "delta_scan takes no options, so remove `{name}`"
        )));
    }
    let [path] = paths else {
        return Err(Error::Config(
            "delta_scan takes the folder of one table".into(),
        ));
    };
    let table = parquet::delta_table(&base.locate(path)?, meter).await?;
    let cause = "not a Delta table: there is no _delta_log in this folder";
    table.map(of_table).ok_or_else(|| Error::file(path, cause))
}

pub(crate) fn of_table(table: Arc<TableVersion>) -> Opened {
    let provider = Arc::new(FileTable::new(table.files().clone()));
    (provider, Contents::Table(table))
}

async fn open_parquet(
    files: Vec<SourceFile>,
    mut constants: FileConstants,
    options: &Options,
    typing: &mut SourceTyping,
    meter: &Arc<Meter>,
) -> Result<ParquetSource> {
    let columns = match (options.union_by_name, typing.is_remembered()) {
        (true, _) => ParquetColumns::ByName,
        (false, true) => ParquetColumns::Growing(listing::oldest(files.iter())),
        (false, false) => ParquetColumns::OfFirst,
    };
    let with = |constants: &FileConstants| -> Result<Vec<ParquetFile>> {
        let files = files.iter().zip(constants.rows()?);
        let files = files.map(|(file, constants)| ParquetFile {
            location: file.location.clone(),
            size: file.size,
            constants,
        });
        Ok(files.collect())
    };
    if !constants.missing.is_empty() {
        let (all, fields) = (with(&constants)?, constants.fields());
        let all = parquet::parquet_files(all, fields, ParquetColumns::ByName, meter).await?;
        let mut held = Vec::new();
        for gap in &constants.missing {
            held.push(match all.count_holding(&gap.key).await? {
                0 => Presence::Nowhere,
                some if some < files.len() => Presence::InSome,
                _ => Presence::InAll,
            });
        }
        constants.resolve_missing(&held, meter)?;
    }
    let files =
        parquet::parquet_files(with(&constants)?, constants.fields(), columns, meter).await?;
    // A writer that guesses types, such as pandas, gives this one to a column with no value.
    let blank = (files.schema.fields().iter()).filter(|it| it.data_type().is_null());
    typing.untyped.extend(blank.map(|it| it.name().clone()));
    Ok(ParquetSource {
        table: FileTable::new(Arc::new(files)),
        constants: constants.columns(options),
    })
}

async fn open_text<F: TextFormat>(
    files: Vec<SourceFile>,
    constants: FileConstants,
    options: Options,
    typing: &mut SourceTyping,
    meter: &Arc<Meter>,
) -> Result<Arc<TextTable>> {
    let files: Vec<_> = files
        .into_iter()
        .map(|file| TextFile::new(file, options.compression, meter))
        .collect();
    let (meter, mut own) = (Arc::clone(meter), std::mem::take(typing));
    let sampled = tokio::task::spawn_blocking(move || {
        TextTable::new::<F>(files, constants, options, &mut own, &meter).map(|table| (table, own))
    });
    let (table, own) = sampled.await.map_err(Error::internal)??;
    *typing = own;
    Ok(Arc::new(table))
}

/// Names of columns and keys match ignoring case.
fn same_name(a: &str, b: &str) -> bool {
    a.eq_ignore_ascii_case(b) || (!a.is_ascii() && a.to_lowercase() == b.to_lowercase())
}
