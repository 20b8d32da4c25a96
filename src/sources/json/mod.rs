//! JSON Lines and JSON arrays. Each key of the records is a column, matched ignoring case.

mod column;
mod records;
mod remembered;
mod shape;

use std::ops::ControlFlow;

use datafusion::arrow::datatypes::{DataType, Field};
use serde_json::value::RawValue;

use self::column::{Column, Members};
use self::shape::Shape;
use super::input::TextFile;
use super::options::Options;
use super::scan::{Emit, Sample, TextFormat};
use super::typing::{Part, SourceTyping, Type, find};
use crate::error::{Error, Result};
use crate::storage::Meter;

#[derive(Debug)]
pub(super) struct Json(Members);

impl TextFormat for Json {
    fn infer(
        files: &[&TextFile],
        sample: Sample,
        options: Options,
        typing: &mut SourceTyping,
        meter: &Meter,
    ) -> Result<Self> {
        if !options.types_by_position.is_empty() {
            return Err(Error::Config(
                "read_json: `types` must name its columns, as in {'id': 'bigint'}".into(),
            ));
        }
        let formats = &options.formats;
        let mut shape = Shape::Unknown;
        if !options.columns.is_empty() {
            let fields =
                (options.columns.iter()).map(|(name, ty)| Field::new(name, ty.clone(), true));
            shape = Shape::declared(&DataType::Struct(fields.collect()), formats);
        }
        for file in files {
            let mut sample = sample;
            records::for_each(file, |record, line| {
                shape
                    .observe(&record, 0, file.place(line), formats)
                    .map_err(|cause| file.error_at(line, cause))?;
                Ok(sample.spend(record.get().len()))
            })?;
        }
        let before = typing.recall(Part::Json, &shape.keys());
        let remembered = Type::Struct(before.clone());
        let (known, new): (Vec<_>, Vec<_>) =
            (shape.keys().into_iter()).partition(|key| find(&before, key).is_some());
        let (is_alike, new) = (!known.is_empty(), new.first().map(|key| key.to_string()));
        let mut keeps = |key: &str| {
            // It may be only in files that were not sampled.
            if sample.skips_files {
                return true;
            }
            let is_kept = is_alike && (options.names_type(key) || typing.restores(key));
            if let Some((new, file)) = new.as_ref().zip(files.first()).filter(|_| is_kept) {
                file.warn(format!(
                    "the key `{key}` is missing and is read as NULL, while `{new}` is new; if it was renamed, change the model"
                ));
            }
            is_kept
        };
        shape.remember(&remembered, &mut keeps, formats);
        if let Shape::Object { members, .. } = &mut shape {
            for (name, data_type) in &options.types {
                if let Some((_, shape)) = members.get_mut(&name.to_lowercase()) {
                    *shape = Shape::declared(data_type, formats);
                }
            }
        }
        if let Type::Struct(columns) = shape.conclude("", "", Some(&remembered), typing) {
            typing.note(Part::Json, &before, columns);
        }
        Ok(match shape.resolve("", meter)? {
            Column::Struct(members) => Self(members),
            _ => Self(Members::default()),
        })
    }

    fn fields(&self) -> Vec<Field> {
        (self.0.columns.values())
            .map(|(name, column)| Field::new(name, column.data_type(), true))
            .collect()
    }

    fn is_in_every_file(&self, _: usize) -> bool {
        false
    }

    fn read(
        &self,
        file: &TextFile,
        columns: &[usize],
        batch_size: usize,
        emit: &mut Emit<'_>,
    ) -> Result<()> {
        let mut flush = |batch: Vec<(Box<RawValue>, u64)>| {
            let records = Vec::from_iter(batch.iter().map(|(raw, line)| (Some(&**raw), *line)));
            let slots = self.0.split(&records, "", file)?;
            let build = |&index: &usize| {
                let (name, column) = &self.0.columns[index];
                column.build(&slots[index], name, file)
            };
            let arrays = columns.iter().map(build).collect::<Result<_>>()?;
            emit(arrays, records.len())
        };
        let mut batch = Vec::new();
        records::for_each(file, |record, line| {
            batch.push((record, line));
            if batch.len() < batch_size {
                Ok(ControlFlow::Continue(()))
            } else {
                flush(std::mem::take(&mut batch))
            }
        })?;
        if batch.is_empty() {
            Ok(())
        } else {
            flush(batch).map(|_| ())
        }
    }
}
