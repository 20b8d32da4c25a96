//! CSV and TSV. Each file has its own separator and header, and columns are matched by name.

mod layout;
mod records;
mod rows;
pub(super) mod sheet;

use std::sync::Arc;

use datafusion::arrow::datatypes::{DataType, Field};

use self::layout::Layout;
use self::rows::{CsvObserver, CsvParser};
use super::inference::TypeGuess;
use super::input::{Input, TextFile};
use super::options::Options;
use super::parallel::ChunkParser;
use super::parser::ValueParser;
use super::same_name;
use super::sample::{self, Sample};
use super::scan::TextFormat;
use super::typing::{Part, SourceTyping, find};
use crate::error::Result;
use crate::storage::Meter;

#[derive(Debug)]
pub(super) struct Csv {
    columns: Arc<[(String, ValueParser)]>,
    /// Whether each column is one that every file must have.
    required: Vec<bool>,
    options: Arc<Options>,
}

impl TextFormat for Csv {
    fn infer(
        files: &[&TextFile],
        sample: &mut Sample,
        options: Options,
        typing: &mut SourceTyping,
        meter: &Meter,
    ) -> Result<Self> {
        let start = |name: &str, position| {
            let declared = options
                .declared(name, position)
                .or(options.all_varchar.then_some(&DataType::Utf8View));
            let guess = declared.map_or_else(
                || TypeGuess::any(&options.formats),
                |ty| TypeGuess::declared(ty, &options.formats),
            );
            (name.to_owned(), guess)
        };
        let given = options.columns.iter().enumerate();
        let mut guesses: Vec<_> = given.map(|(at, (name, _))| start(name, at)).collect();
        let mut required = vec![!options.union_by_name; guesses.len()];
        let grows = typing.is_remembered() && options.columns.is_empty();
        for (position, file) in files.iter().enumerate() {
            let mut input = file.open(sample::FIRST_CHUNK_BYTES)?;
            let Some(layout) = Layout::read(&mut input, &options)? else {
                continue;
            };
            let is_first = guesses.is_empty();
            if is_first || options.union_by_name || grows {
                for name in &layout.names {
                    if !guesses.iter().any(|(known, _)| same_name(known, name)) {
                        guesses.push(start(name, guesses.len()));
                        required.push(is_first && !options.union_by_name);
                    }
                }
            }
            if position < sample.defining_files && grows {
                for ((name, _), required) in guesses.iter().zip(&mut required) {
                    *required &= layout.names.iter().any(|own| same_name(own, name));
                }
            }
            let fields = locate(
                guesses.iter().map(|(name, _)| name),
                &required,
                &layout,
                file,
            )?;
            let guesses = guesses.iter_mut().zip(fields);
            let mut observer = CsvObserver {
                layout: &layout,
                options: &options,
                guesses: guesses
                    .filter_map(|((_, guess), field)| Some((field?, guess)))
                    .collect(),
            };
            sample.read(input, &mut observer)?;
        }
        let names: Vec<_> = guesses.iter().map(|(name, _)| name.as_str()).collect();
        let before = typing.recall(Part::Csv, &names);
        let shared = names.iter().filter_map(|it| find(&before, it)).count();
        // Beside a new column, a missing one looks like a rename, and NULL would stand in for its values.
        let may_lack = shared > 0 && (shared == names.len() || options.union_by_name);
        for name in before.keys().filter(|_| grows) {
            if guesses.iter().any(|(known, _)| same_name(known, name)) {
                continue;
            }
            // It may be only in files that were not sampled.
            if !sample.skips_files {
                if !(may_lack && (options.names_type(name) || typing.restores(name))) {
                    continue;
                }
                if let Some(file) = files.first().filter(|_| !options.union_by_name) {
                    file.warn(format!(
                        "has no column `{name}`, which earlier files had, so it is read as NULL; union_by_name=true says that it is optional"
                    ));
                }
            }
            guesses.push(start(name, guesses.len()));
            required.push(false);
        }
        typing.apply(Part::Csv, &before, &mut guesses);
        let resolve = |(name, guess): (String, TypeGuess)| {
            guess.resolve(&name, meter).map(|parser| (name, parser))
        };
        Ok(Self {
            columns: guesses.into_iter().map(resolve).collect::<Result<_>>()?,
            required,
            options: Arc::new(options),
        })
    }

    fn fields(&self) -> Vec<Field> {
        self.columns
            .iter()
            .map(|(name, parser)| Field::new(name, parser.data_type(), true))
            .collect()
    }

    fn is_in_every_file(&self, column: usize) -> bool {
        self.required[column]
    }

    fn open(
        &self,
        input: &mut Input<'_>,
        columns: &[usize],
    ) -> Result<Option<Arc<dyn ChunkParser>>> {
        let file = input.file;
        let Some(layout) = Layout::read(input, &self.options)? else {
            file.warn("the file is empty");
            return Ok(None);
        };
        let names = self.columns.iter().map(|(name, _)| name);
        let fields = locate(names, &self.required, &layout, file)?;
        if let Some(extra) = (0..layout.names.len()).find(|&field| !fields.contains(&Some(field))) {
            let name = &layout.names[extra];
            file.warn(format!("column `{name}` is left out, since the first file lacks it; union_by_name=true keeps it"));
        }
        Ok(Some(Arc::new(CsvParser {
            layout,
            options: Arc::clone(&self.options),
            columns: Arc::clone(&self.columns),
            wanted: columns.iter().map(|&at| (at, fields[at])).collect(),
        })))
    }
}

/// The field of this file that holds each of the table's columns.
fn locate<'a>(
    columns: impl Iterator<Item = &'a String>,
    required: &[bool],
    layout: &Layout,
    file: &TextFile,
) -> Result<Vec<Option<usize>>> {
    let field = |(column, required): (&String, &bool)| {
        let field = layout.names.iter().position(|name| same_name(name, column));
        if field.is_none() && *required {
            return Err(file.error(format!(
                "has no column `{column}`, which the first file has; its columns are {}. Set union_by_name=true to read it as NULL",
                layout.names.join(", ")
            )));
        }
        Ok(field)
    };
    columns.zip(required).map(field).collect()
}
