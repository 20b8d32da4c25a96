//! The types of a JSON source's columns, at any depth.

use datafusion::arrow::datatypes::{DataType, Field, Fields};
use indexmap::IndexMap;

use crate::sources::parser::ValueParser;

#[derive(Debug)]
pub(super) enum Column {
    Scalar(ValueParser),
    List(Box<Column>),
    Struct(Members),
}

#[derive(Debug, Default)]
pub(super) struct Members {
    /// By key in lower case.
    pub columns: IndexMap<String, Member, foldhash::fast::RandomState>,
    /// Whether the user listed the keys, so that others are left out.
    pub declared: bool,
}

#[derive(Debug)]
pub(super) struct Member {
    pub name: String,
    /// The name as a JSON string, which is how most records spell it.
    pub quoted: String,
    /// For messages, as in `address.zip`.
    pub path: String,
    pub column: Column,
}

pub(super) fn join(path: &str, key: &str) -> String {
    if path.is_empty() {
        key.to_owned()
    } else {
        format!("{path}.{key}")
    }
}

impl Column {
    pub(super) fn data_type(&self) -> DataType {
        match self {
            Self::Scalar(parser) => parser.data_type(),
            Self::List(item) => DataType::new_list(item.nested_type(), true),
            Self::Struct(members) => DataType::Struct(members.nested_fields()),
        }
    }

    /// Text is a view only at the top level, as in stored tables.
    pub(super) fn nested_type(&self) -> DataType {
        match self.data_type() {
            DataType::Utf8View => DataType::Utf8,
            other => other,
        }
    }
}

impl Members {
    pub(super) fn nested_fields(&self) -> Fields {
        let field = |member: &Member| Field::new(&member.name, member.column.nested_type(), true);
        self.columns.values().map(field).collect()
    }

    pub(super) fn position(&self, key: &str) -> Option<usize> {
        let may_differ = || {
            key.bytes()
                .any(|it| it.is_ascii_uppercase() || !it.is_ascii())
        };
        let other_case = || may_differ().then(|| self.columns.get_index_of(&key.to_lowercase()))?;
        self.columns.get_index_of(key).or_else(other_case)
    }
}
