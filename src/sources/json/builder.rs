//! Builds Arrow arrays from JSON records, in one pass over their text.
//!
//! A value is parsed as its column's type straight from that text, so no number passes through a double.

use std::sync::Arc;

use datafusion::arrow::array::{ArrayRef, ListArray, NullBufferBuilder, StructArray};
use datafusion::arrow::buffer::OffsetBuffer;
use datafusion::arrow::compute::cast;
use datafusion::arrow::datatypes::Field;

use super::column::{Column, Member, Members, join};
use super::records::{Layout, Refusal};
use crate::sources::builder::ColumnBuilder;
use crate::sources::chunk::Fault;
use crate::sources::parallel::{Batch, ChunkParser};
use crate::sources::parser::quoted;
use crate::sql::{JSON, JsonScanner};

const WAY_OUT: &str =
    "Guess columns from every row with sample_size=-1, or state them with `columns`";

pub(super) struct JsonParser {
    pub layout: Layout,
    pub members: Arc<Members>,
    /// The positions of the wanted members.
    pub wanted: Vec<usize>,
}

impl ChunkParser for JsonParser {
    fn split_point(&self, bytes: &[u8]) -> Option<usize> {
        self.layout.split_point(bytes)
    }

    fn parse(
        &self,
        text: &str,
        is_last: bool,
        most: usize,
        expected: usize,
    ) -> Result<(Batch, usize), Fault> {
        let mut records = Objects::new(&self.members, "");
        for &at in &self.wanted {
            let Member { column, path, .. } = &self.members.columns[at];
            records.slots[at].builder = match column {
                Column::Scalar(parser) => {
                    Builder::scalar(ColumnBuilder::new(path, parser, expected), column)
                }
                _ => Builder::nested(column, path, expected),
            };
        }
        let visited = self.layout.for_each(text, is_last, |json, start| {
            records.append(json, start)?;
            Ok(records.rows < most)
        })?;
        if visited.is_cut {
            // The columns hold a part of that record.
            return self.parse(&text[..visited.length], false, most, expected);
        }
        let finish = |&at: &usize| std::mem::take(&mut records.slots[at].builder).finish();
        let arrays = self
            .wanted
            .iter()
            .map(finish)
            .collect::<Result<Vec<_>, _>>()?;
        Ok((
            (arrays.into_iter().flatten().collect(), records.rows),
            visited.length,
        ))
    }
}

#[derive(Default)]
enum Builder<'a> {
    /// For a column that is not wanted.
    #[default]
    Skip,
    Scalar(ColumnBuilder<'a>),
    /// Keeps each value as it is written.
    Json(ColumnBuilder<'a>),
    List(Box<Lists<'a>>),
    Struct(Objects<'a>, NullBufferBuilder),
}

struct Lists<'a> {
    item: &'a Column,
    path: &'a str,
    items: Builder<'a>,
    offsets: Vec<i32>,
    nulls: NullBufferBuilder,
}

struct Objects<'a> {
    members: &'a Members,
    path: &'a str,
    slots: Vec<Slot<'a>>,
    rows: usize,
}

struct Slot<'a> {
    quoted: &'a str,
    builder: Builder<'a>,
    /// The number of the last object that had this key, from 1.
    last_row: usize,
}

#[cold]
fn unfit(record: usize, path: &str, kind: &str) -> Refusal {
    Fault::new(record, format!("`{path}` is not {kind} here. {WAY_OUT}")).into()
}

impl<'a> Builder<'a> {
    fn scalar(values: ColumnBuilder<'a>, column: &Column) -> Self {
        match column.data_type() {
            JSON => Self::Json(values),
            _ => Self::Scalar(values),
        }
    }

    fn nested(column: &'a Column, path: &'a str, rows: usize) -> Self {
        match column {
            Column::Scalar(parser) => {
                Self::scalar(ColumnBuilder::nested(path, parser, rows), column)
            }
            Column::List(item) => Self::List(Box::new(Lists {
                item,
                path,
                items: Self::nested(item, path, rows),
                offsets: vec![0],
                nulls: NullBufferBuilder::new(rows),
            })),
            Column::Struct(members) => {
                let mut objects = Objects::new(members, path);
                for (slot, member) in objects.slots.iter_mut().zip(members.columns.values()) {
                    slot.builder = Self::nested(&member.column, &member.path, rows);
                }
                Self::Struct(objects, NullBufferBuilder::new(rows))
            }
        }
    }

    /// Reads the next value, which is in the record at the offset `record`.
    #[inline(always)]
    fn append(&mut self, json: &mut JsonScanner<'_>, record: usize) -> Result<(), Refusal> {
        let first = json.peek();
        let mut scratch = String::new();
        let text = match (&mut *self, first) {
            (Self::List(lists), Some(b'[')) => return lists.append(json, record),
            (Self::Struct(objects, nulls), Some(b'{')) => {
                nulls.append_non_null();
                return objects.append(json, record);
            }
            (Self::Scalar(_), Some(b'"')) => json.string(&mut scratch)?,
            _ => json.value()?,
        };
        match self {
            Self::Skip => {}
            _ if first == Some(b'n') && text == "null" => self.append_null(),
            Self::Scalar(values) | Self::Json(values) => values.append(text, record)?,
            Self::List(lists) => return Err(unfit(record, lists.path, "an array")),
            Self::Struct(objects, _) => return Err(unfit(record, objects.path, "an object")),
        }
        Ok(())
    }

    fn append_null(&mut self) {
        match self {
            Self::Skip => {}
            Self::Scalar(values) | Self::Json(values) => values.append_null(),
            Self::List(lists) => {
                lists.offsets.push(lists.end());
                lists.nulls.append_null();
            }
            Self::Struct(objects, nulls) => {
                (objects.slots.iter_mut()).for_each(|slot| slot.builder.append_null());
                nulls.append_null();
            }
        }
    }

    fn finish(self) -> Result<Option<ArrayRef>, Fault> {
        let inner = |builder: Self, field: &Field| -> Result<_, Fault> {
            let values = builder.finish()?.map(|it| cast(&it, field.data_type()));
            Ok(values.transpose()?)
        };
        Ok(Some(match self {
            Self::Skip => return Ok(None),
            Self::Scalar(values) | Self::Json(values) => values.finish()?,
            Self::List(mut lists) => {
                let field = Field::new_list_field(lists.item.nested_type(), true);
                let Some(items) = inner(lists.items, &field)? else {
                    return Ok(None);
                };
                let (offsets, nulls) = (
                    OffsetBuffer::new(lists.offsets.into()),
                    lists.nulls.finish(),
                );
                Arc::new(ListArray::try_new(Arc::new(field), offsets, items, nulls)?)
            }
            Self::Struct(objects, mut nulls) => {
                let (fields, mut children) = (objects.members.nested_fields(), Vec::new());
                for (slot, field) in objects.slots.into_iter().zip(&fields) {
                    children.extend(inner(slot.builder, field)?);
                }
                Arc::new(StructArray::try_new(fields, children, nulls.finish())?)
            }
        }))
    }
}

impl Lists<'_> {
    fn end(&self) -> i32 {
        self.offsets.last().copied().unwrap_or(0)
    }

    #[inline(never)]
    fn append(&mut self, json: &mut JsonScanner<'_>, record: usize) -> Result<(), Refusal> {
        let (mut end, mut more) = (self.end(), json.open(b']'));
        while more {
            self.items.append(json, record)?;
            end += 1;
            more = json.more(b']')?;
        }
        self.offsets.push(end);
        self.nulls.append_non_null();
        Ok(())
    }
}

impl<'a> Objects<'a> {
    /// A builder that skips every member.
    fn new(members: &'a Members, path: &'a str) -> Self {
        let slot = |member: &'a Member| Slot {
            quoted: &member.quoted,
            builder: Builder::Skip,
            last_row: 0,
        };
        Self {
            members,
            path,
            slots: members.columns.values().map(slot).collect(),
            rows: 0,
        }
    }

    #[inline(never)]
    fn append(&mut self, json: &mut JsonScanner<'_>, record: usize) -> Result<(), Refusal> {
        self.rows += 1;
        let (mut next, mut found, mut more) = (0, 0, json.open(b'}'));
        while more {
            let before = *json;
            // Most records have their keys in the order of the columns.
            let position = match self.slots.get(next) {
                Some(slot) if json.eat_key(slot.quoted)? => Some(next),
                _ => self.position(json)?,
            };
            match position {
                Some(at) if self.slots[at].last_row != self.rows => {
                    let slot = &mut self.slots[at];
                    slot.last_row = self.rows;
                    slot.builder.append(json, record)?;
                    (next, found) = (at + 1, found + 1);
                }
                None if self.members.declared => _ = json.value()?,
                _ => return Err(self.refuse(before, position.is_some(), record)),
            }
            more = json.more(b'}')?;
        }
        if found < self.slots.len() {
            let absent = self
                .slots
                .iter_mut()
                .filter(|slot| slot.last_row != self.rows);
            absent.for_each(|slot| slot.builder.append_null());
        }
        Ok(())
    }

    /// Reads a key, and finds its slot.
    #[inline(never)]
    fn position(&self, json: &mut JsonScanner<'_>) -> Result<Option<usize>, Refusal> {
        Ok(self.members.position(json.key(&mut String::new())?))
    }

    /// The fault of the key that comes next.
    #[cold]
    fn refuse(&self, mut json: JsonScanner<'_>, is_repeated: bool, record: usize) -> Refusal {
        let key = quoted(&join(
            self.path,
            json.key(&mut String::new()).unwrap_or_default(),
        ));
        let fault = match is_repeated {
            true => "comes twice in one object, ignoring case; remove or rename one".to_owned(),
            false => format!("is in none of the sampled records. {WAY_OUT}"),
        };
        Fault::new(record, format!("the key {key} {fault}")).into()
    }
}
