//! Columns that have one value in each file: the keys of Hive folders, and the file's name.

use std::collections::BTreeMap;
use std::sync::Arc;

use datafusion::arrow::array::{ArrayRef, RecordBatch, RecordBatchOptions, StringViewArray};
use datafusion::arrow::datatypes::{Field, Schema};
use datafusion::common::ScalarValue;
use percent_encoding::percent_decode_str;

use super::guess::{Guess, Place};
use super::listing::SourceFile;
use super::options::Options;
use super::reading::quoted;
use super::same_name;
use crate::error::{Error, Result};
use crate::storage::Meter;

/// One row for each file.
#[derive(Debug)]
pub(super) struct Constants(pub RecordBatch);

impl Constants {
    pub(super) fn of(files: &[SourceFile], options: &Options, meter: &Meter) -> Result<Self> {
        let mut columns: Vec<(String, ArrayRef)> = Vec::new();
        if let Some(name) = &options.filename {
            let names = StringViewArray::from_iter_values(files.iter().map(|file| &file.name));
            columns.push((name.clone(), Arc::new(names)));
        }
        if options.hive_partitioning != Some(false) {
            columns.extend(partition_columns(files, options, meter)?);
        }
        let is_known = |key: &str| columns.iter().any(|(name, _)| same_name(name, key));
        if let Some((key, _)) = options.hive_types.iter().find(|(key, _)| !is_known(key)) {
            return Err(Error::Config(format!(
                "hive_types names `{key}`, but the files are not in `{key}=` folders"
            )));
        }
        let (fields, arrays): (Vec<_>, Vec<_>) = columns
            .into_iter()
            .map(|(name, array)| (Field::new(name, array.data_type().clone(), true), array))
            .unzip();
        let rows = RecordBatchOptions::new().with_row_count(Some(files.len()));
        Ok(Self(RecordBatch::try_new_with_options(
            Arc::new(Schema::new(fields)),
            arrays,
            &rows,
        )?))
    }

    pub(super) fn fields(&self) -> Vec<Field> {
        self.0
            .schema()
            .fields()
            .iter()
            .map(|field| field.as_ref().clone())
            .collect()
    }

    pub(super) fn rows(&self) -> Result<Vec<Vec<ScalarValue>>> {
        let row = |file| {
            self.0
                .columns()
                .iter()
                .map(|column| Ok(ScalarValue::try_from_array(column, file)?))
                .collect()
        };
        (0..self.0.num_rows()).map(row).collect()
    }
}

fn partition_columns(
    files: &[SourceFile],
    options: &Options,
    meter: &Meter,
) -> Result<Vec<(String, ArrayRef)>> {
    let folders: Vec<_> = files.iter().map(|file| partition_of(&file.name)).collect();
    let Some(first) = folders.first() else {
        return Ok(vec![]);
    };
    if let Some(odd) = folders
        .iter()
        .position(|folder| !folder.keys().eq(first.keys()))
    {
        let cause = format!("its key=value folders are not those of {}", files[0].name);
        if options.hive_partitioning == Some(true) {
            return Err(Error::file(&files[odd].name, cause));
        }
        meter.warn(format!(
            "{}: {cause}, so folders give no columns; hive_partitioning=false says so",
            files[odd].name
        ));
        return Ok(vec![]);
    }
    let column = |(key, (name, _)): (&String, &(String, _))| {
        let values: StringViewArray = folders
            .iter()
            .map(|folder| folder.get(key).and_then(|(_, v)| v.as_deref()))
            .collect();
        let reading = match options
            .hive_types
            .iter()
            .find(|(declared, _)| same_name(declared, name))
        {
            Some((_, data_type)) => Guess::declared(data_type, &options.spelling).narrowest(),
            None => {
                let mut guess = Guess::partition();
                values
                    .iter()
                    .flatten()
                    .for_each(|value| guess.observe(value, Place { file: "", line: 0 }));
                guess.narrowest()
            }
        };
        let array = reading.convert(&values).map_err(|row| {
            let cause = format!(
                "{} does not fit the type that hive_types gives to `{name}`",
                quoted(values.value(row))
            );
            Error::file(&files[row].name, cause)
        })?;
        Ok((name.clone(), array))
    };
    first.iter().map(column).collect()
}

/// The `key=value` folders of a path, by key in lower case, which is DuckDB's order of columns.
fn partition_of(path: &str) -> BTreeMap<String, (String, Option<String>)> {
    // `%ff` is no escape of any text, so it stands for itself.
    let unescape = |text: &str| {
        percent_decode_str(text)
            .decode_utf8()
            .map_or_else(|_| text.to_owned(), String::from)
    };
    let folders = path.rsplit_once('/').map_or("", |(folders, _)| folders);
    folders
        .split('/')
        .filter_map(|folder| folder.split_once('='))
        .filter(|(key, _)| !key.is_empty())
        .map(|(key, value)| {
            let is_null = value == "NULL" || value == "__HIVE_DEFAULT_PARTITION__";
            let key = unescape(key);
            (
                key.to_lowercase(),
                (key, (!is_null).then(|| unescape(value))),
            )
        })
        .collect()
}
