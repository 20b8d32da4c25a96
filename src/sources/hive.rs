//! Columns that have one value in each file: the keys of Hive folders, and the file's name.

use std::collections::BTreeMap;
use std::sync::Arc;

use datafusion::arrow::array::{ArrayRef, RecordBatch, RecordBatchOptions, StringViewArray};
use datafusion::arrow::datatypes::{Field, Schema, SchemaRef};
use datafusion::common::ScalarValue;
use itertools::Itertools;
use percent_encoding::percent_decode_str;

use super::FilePart;
use super::inference::{FileLine, TypeGuess};
use super::listing::SourceFile;
use super::options::Options;
use super::parser::{ValueFormats, quoted};
use super::same_name;
use super::typing::{Part, SourceTyping};
use crate::error::{Error, Result, Warning};
use crate::storage::Meter;

/// One row for each file.
#[derive(Debug)]
pub(super) struct FileConstants {
    pub values: RecordBatch,
    pub missing: Vec<MissingPartition>,
}

/// A key for which some files have a folder, and others have none.
#[derive(Debug)]
pub(super) struct MissingPartition {
    pub key: String,
    /// The first of the others.
    file: String,
    files: usize,
}

/// Which of a source's files hold some column themselves.
#[derive(Clone, Copy)]
pub(super) enum Presence {
    Nowhere,
    InSome,
    InAll,
}

impl MissingPartition {
    fn cause(&self) -> String {
        let key = &self.key;
        match self.files {
            1 => format!("lies in no `{key}=` folder as other files do"),
            all => format!("is one of {all} files that lie in no `{key}=` folder as others do"),
        }
    }

    fn error(&self, way_out: &str) -> Error {
        Error::file(&self.file, format!("{}; {way_out}", self.cause()))
    }
}

impl FileConstants {
    pub(super) fn of(
        files: &[SourceFile],
        options: &Options,
        typing: &mut SourceTyping,
    ) -> Result<Self> {
        let mut missing: Vec<MissingPartition> = Vec::new();
        let mut columns: Vec<(String, ArrayRef)> = Vec::new();
        if let Some(name) = &options.filename {
            let names = StringViewArray::from_iter_values(files.iter().map(|file| &file.name));
            columns.push((name.clone(), Arc::new(names)));
        }
        if options.hive_partitioning != Some(false) {
            let folders: Vec<_> = files.iter().map(|file| partition_of(&file.name)).collect();
            let mut keys = BTreeMap::new();
            for (key, (name, _)) in folders.iter().flatten() {
                keys.entry(key.as_str()).or_insert(name.as_str());
            }
            let mut values = Vec::new();
            for (key, name) in keys {
                let mut lacking = folders.iter().positions(|it| !it.contains_key(key));
                missing.extend(lacking.next().map(|first| MissingPartition {
                    key: name.to_owned(),
                    file: files[first].name.clone(),
                    files: 1 + lacking.count(),
                }));
                let each = folders.iter().map(|it| it.get(key)?.1.as_deref());
                values.push((name, each.collect()));
            }
            if let Some(gap) = missing
                .first()
                .filter(|_| options.hive_partitioning.is_some())
            {
                return Err(gap.error(
                    "move it, or leave out hive_partitioning=true to read the key as NULL",
                ));
            }
            columns.extend(typed(values, files, options, typing)?);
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
        let schema = Arc::new(Schema::new(fields));
        let values = RecordBatch::try_new_with_options(schema, arrays, &rows)?;
        Ok(Self { values, missing })
    }

    /// Decides what a file gives for a key that it has no folder for, by how the key of each
    /// [missing folder](Self::missing) is `held`. A NULL must not take the place of the file's own values.
    pub(super) fn resolve_missing(&mut self, held: &[Presence], meter: &Meter) -> Result<()> {
        for (gap, held) in std::mem::take(&mut self.missing).into_iter().zip(held) {
            let MissingPartition { key, file, .. } = &gap;
            match held {
                Presence::Nowhere => {
                    let cause = format!(
                        "{}, so its rows have NULL for `{key}`; move it, or set hive_partitioning=false to ignore folders",
                        gap.cause()
                    );
                    meter.warn(Warning::file(file, cause));
                }
                Presence::InSome => {
                    return Err(gap.error(&format!(
                        "`{key}` is also a column inside some files, so move the file into such a folder, \
                         or set hive_partitioning=false to read only the files' own column"
                    )));
                }
                Presence::InAll => {
                    let column = self.values.schema().index_of(key)?;
                    self.values.remove_column(column);
                }
            }
        }
        Ok(())
    }

    pub(super) fn columns(&self, options: &Options) -> ConstantColumns {
        ConstantColumns {
            schema: self.values.schema(),
            filename: options.filename.clone(),
            declared: options.hive_types.iter().map(|it| it.0.clone()).collect(),
            formats: options.formats.clone(),
        }
    }

    pub(super) fn fields(&self) -> Vec<Field> {
        let fields = self.values.schema_ref().fields().iter();
        fields.map(|field| field.as_ref().clone()).collect()
    }

    pub(super) fn rows(&self) -> Result<Vec<Vec<ScalarValue>>> {
        let row = |file| {
            let cell = |column: &ArrayRef| Ok(ScalarValue::try_from_array(column, file)?);
            self.values.columns().iter().map(cell).collect()
        };
        (0..self.values.num_rows()).map(row).collect()
    }
}

/// A source's constant columns, whose types are settled.
#[derive(Debug, Clone)]
pub(super) struct ConstantColumns {
    schema: SchemaRef,
    filename: Option<String>,
    /// The keys of `hive_types`, which alone are read in `formats`.
    declared: Vec<String>,
    formats: ValueFormats,
}

impl ConstantColumns {
    /// The same, once [missing folders](FileConstants::resolve_missing) have left the columns `schema`.
    pub fn with(self, schema: SchemaRef) -> Self {
        Self { schema, ..self }
    }

    /// One row for each of `files`, which the source need not have any more.
    pub fn values(&self, files: &[FilePart]) -> Result<RecordBatch> {
        let folders = files.iter().map(|it| partition_of(&it.name)).collect_vec();
        let mut columns: Vec<ArrayRef> = Vec::new();
        for (position, field) in self.schema.fields().iter().enumerate() {
            if position == 0 && self.filename.is_some() {
                let names = files.iter().map(|file| &file.name);
                columns.push(Arc::new(StringViewArray::from_iter_values(names)));
                continue;
            }
            let key = field.name().to_lowercase();
            let unfit = |file: usize| {
                let cause = format!("its folders give no value for `{}`", field.name());
                Error::file(&files[file].name, cause)
            };
            let each = folders.iter().enumerate();
            let each = each.map(|(file, it)| Ok(it.get(&key).ok_or(file)?.1.as_deref()));
            let texts: StringViewArray = each.collect::<Result<_, usize>>().map_err(unfit)?;
            let formats = match self.declared.iter().any(|it| same_name(it, &key)) {
                true => &self.formats,
                false => &ValueFormats::default(),
            };
            let guess = TypeGuess::declared(field.data_type(), formats);
            columns.push(guess.narrowest().convert(&texts).map_err(unfit)?);
        }
        let rows = RecordBatchOptions::new().with_row_count(Some(files.len()));
        let values = RecordBatch::try_new_with_options(self.schema.clone(), columns, &rows);
        Ok(values?)
    }
}

/// The folders' values, which are given by key and file, in their types.
fn typed(
    keys: Vec<(&str, StringViewArray)>,
    files: &[SourceFile],
    options: &Options,
    typing: &mut SourceTyping,
) -> Result<Vec<(String, ArrayRef)>> {
    if keys.is_empty() {
        return Ok(Vec::new());
    }
    let guess = |(name, values): &(&str, StringViewArray)| {
        let mut declared = options.hive_types.iter();
        if let Some((_, data_type)) = declared.find(|(key, _)| same_name(key, name)) {
            let guess = TypeGuess::declared(data_type, &options.formats);
            return (name.to_string(), guess);
        }
        let mut guess = TypeGuess::partition();
        for (value, SourceFile { name: file, .. }) in values.iter().zip(files) {
            if let Some(value) = value {
                guess.observe(value, FileLine { file, line: 0 });
            }
        }
        (name.to_string(), guess)
    };
    let mut guesses = keys.iter().map(guess).collect_vec();
    let names = keys.iter().map(|(name, _)| *name).collect_vec();
    let before = typing.recall(Part::Folders, &names);
    typing.apply(Part::Folders, &before, &mut guesses);
    let column = |((name, guess), (_, values)): ((String, TypeGuess), &(&str, StringViewArray))| {
        let array = guess.narrowest().convert(values).map_err(|row| {
            let cause = format!(
                "{} does not fit the type that hive_types gives to `{name}`",
                quoted(values.value(row))
            );
            Error::file(&files[row].name, cause)
        })?;
        Ok((name, array))
    };
    guesses.into_iter().zip(&keys).map(column).collect()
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
            let (key, value) = (unescape(key), (!is_null).then(|| unescape(value)));
            (key.to_lowercase(), (key, value))
        })
        .collect()
}
