//! JSON Lines and JSON arrays. Each key of the records is a column, matched ignoring case.

mod builder;
mod column;
mod records;
mod remembered;
mod shape;

use std::sync::Arc;

use datafusion::arrow::datatypes::{DataType, Field};

use self::builder::JsonParser;
use self::column::{Column, Members};
use self::records::Layout;
use self::shape::{JsonObserver, Shape};
use super::input::{Input, TextFile};
use super::options::Options;
use super::parallel::ChunkParser;
use super::sample::{self, Sample};
use super::scan::TextFormat;
use super::typing::{Part, SourceTyping, Type, find};
use crate::error::{Error, Result};
use crate::storage::Meter;

#[derive(Debug)]
pub(super) struct Json(Arc<Members>);

impl TextFormat for Json {
    fn infer(
        files: &[&TextFile],
        sample: &mut Sample,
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
            let mut input = file.open(sample::FIRST_CHUNK_BYTES)?;
            let mut observer = JsonObserver {
                layout: Layout::read(&mut input)?,
                shape: &mut shape,
                formats,
            };
            sample.read(input, &mut observer)?;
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
            Column::Struct(members) => Self(Arc::new(members)),
            _ => Self(Arc::default()),
        })
    }

    fn fields(&self) -> Vec<Field> {
        (self.0.columns.values())
            .map(|it| Field::new(&it.name, it.column.data_type(), true))
            .collect()
    }

    fn is_in_every_file(&self, _: usize) -> bool {
        false
    }

    fn open(
        &self,
        input: &mut Input<'_>,
        columns: &[usize],
    ) -> Result<Option<Arc<dyn ChunkParser>>> {
        Ok(Some(Arc::new(JsonParser {
            layout: Layout::read(input)?,
            members: Arc::clone(&self.0),
            wanted: columns.to_vec(),
        })))
    }
}
