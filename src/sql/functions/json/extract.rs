//! The functions that read something from the value at a path.

use std::borrow::Cow;

use datafusion::arrow::array::{BooleanArray, LargeStringArray, StringViewArray, UInt64Array};

use super::path::{Path, Step};
use super::value::{Json, Kind};
use super::{JSON, Texts, document};
use crate::sql::functions::list::arrays::{Batch, ListOffsets, kernel};
use crate::sql::functions::list::{List, list_type};
use crate::sql::functions::prelude::*;

/// What a function makes of the value that it finds.
#[derive(Clone, Copy, Debug)]
pub(super) enum Extraction {
    Json,
    Text,
    /// A scalar as JSON text, with a string's quotes.
    Value,
    /// A scalar as plain text.
    Scalar,
    Length,
    Keys,
    Type,
    Exists,
    Items,
    ItemTexts,
}

/// How the second argument is understood.
#[derive(Clone, Copy, Debug, PartialEq)]
enum PathSyntax {
    Path,
    Wildcard,
    Paths,
    Key,
    Index,
}

/// `None` stands for a NULL argument, and `Some(None)` for a path that leads nowhere.
type Found<'a> = Option<Option<Json<'a>>>;

impl Extraction {
    /// A call with a document and, for some extractions optionally, a path.
    pub fn call(self, mut args: Vec<Typed>, name: &str) -> Result<Expr> {
        let usage = format!("{name}(json, path)");
        if args.len() == 1 && !matches!(self, Self::Json | Self::Text | Self::Exists) {
            args.push(root());
        }
        let [json, path] = take(args, &usage)?;
        let (syntax, path) = if path.value_type().is_integer() {
            (PathSyntax::Index, implicit(path, &DataType::Int64, &usage)?)
        } else if let Some(item) = types::item(&path.data_type) {
            if !item.is_string() && !item.is_null() {
                return plan_err!("{usage} takes a list of paths as text");
            }
            (PathSyntax::Paths, List::new(path, name)?.of(&TEXT))
        } else {
            let constant = path.text_literal().map(Path::parse).transpose()?;
            let syntax = match constant {
                Some(path) if path.has_wildcard() => PathSyntax::Wildcard,
                _ => PathSyntax::Path,
            };
            (syntax, implicit(path, &TEXT, &usage)?)
        };
        Ok(self.along(syntax, document(json, name)?, path))
    }

    fn along(self, syntax: PathSyntax, json: Expr, path: Expr) -> Expr {
        let returns = match self {
            Self::Json => JSON,
            Self::Text | Self::Value | Self::Scalar | Self::Type => TEXT,
            Self::Length => DataType::UInt64,
            Self::Exists => DataType::Boolean,
            Self::Keys | Self::ItemTexts => list_type(&TEXT),
            Self::Items => list_type(&JSON),
        };
        let returns = match syntax {
            PathSyntax::Wildcard | PathSyntax::Paths => list_type(&returns),
            _ => returns,
        };
        let name = format!("json_{self:?}_by_{syntax:?}").to_lowercase();
        let run = move |batch: &Batch| {
            let documents = Texts::new(batch.array(0)?)?;
            match syntax {
                PathSyntax::Wildcard | PathSyntax::Paths => {
                    let (shape, found) = find_many(&documents, batch, syntax)?;
                    shape.finish(self.read(&found)?)
                }
                _ => self.read(&find_one(&documents, batch, syntax)?),
            }
        };
        kernel(name, returns, run).call([json, path])
    }

    fn read(self, found: &[Found]) -> Result<ArrayRef> {
        let values = found.iter().map(|found| found.flatten());
        let scalars = values.clone().map(|value| value?.unless_null());
        let scalars = scalars.map(|value| value.filter(|value| !value.is_container()));
        Ok(match self {
            Self::Json => {
                let texts = values.map(|value| Some(value?.to_string()));
                Arc::new(texts.collect::<LargeStringArray>())
            }
            Self::Text => texts(&mut values.map(|value| Some(value?.unless_null()?.text()))),
            Self::Value => texts(&mut scalars.map(|value| Some(value?.to_string().into()))),
            Self::Scalar => texts(&mut scalars.map(|value| Some(value?.text()))),
            Self::Type => texts(&mut values.map(|value| Some(value?.type_name().into()))),
            Self::Length => {
                let lengths = values.map(|value| Some(value?.items().count() as u64));
                Arc::new(lengths.collect::<UInt64Array>())
            }
            Self::Exists => {
                let exists = found.iter().map(|found| found.map(|value| value.is_some()));
                Arc::new(exists.collect::<BooleanArray>())
            }
            Self::Keys => {
                let (mut shape, mut keys) = (ListOffsets::new(), Vec::new());
                for value in values {
                    let before = keys.len();
                    let members = value.into_iter().flat_map(Json::members);
                    keys.extend(members.map(|(key, _)| key));
                    shape.push(value.map(|_| keys.len() - before))?;
                }
                shape.finish(texts(&mut keys.into_iter().map(Some)))?
            }
            Self::Items | Self::ItemTexts => {
                let (mut shape, mut items) = (ListOffsets::new(), Vec::new());
                for value in values {
                    let (array, before) = (value.filter(|v| v.kind() == Kind::Array), items.len());
                    let own = array.into_iter().flat_map(Json::items);
                    items.extend(own.map(|v| Some(Some(v))));
                    shape.push(array.map(|_| items.len() - before))?;
                }
                let each = if matches!(self, Self::Items) {
                    Self::Json
                } else {
                    Self::Scalar
                };
                shape.finish(each.read(&items)?)?
            }
        })
    }
}

pub(super) fn root() -> Typed {
    constant::of_text("$")
}

fn texts(values: &mut dyn Iterator<Item = Option<Cow<'_, str>>>) -> ArrayRef {
    Arc::new(values.collect::<StringViewArray>())
}

/// `json[index]`, `json['key']` and `json.key`.
pub(in crate::sql::functions) fn subscript(args: Vec<Typed>) -> Result<Expr> {
    let [json, key] = take(args, "json[key]")?;
    let (syntax, to) = match key.value_type().is_integer() {
        true => (PathSyntax::Index, DataType::Int64),
        false => (PathSyntax::Key, TEXT),
    };
    Ok(Extraction::Json.along(syntax, json.expr, implicit(key, &to, "json[key]")?))
}

pub(super) fn plain_path(text: &str) -> Result<Path> {
    let path = Path::parse(text)?;
    if path.has_wildcard() {
        return exec_err!(
            "the JSON path '{text}' has a wildcard, which only reads, alone and as a constant"
        );
    }
    Ok(path)
}

/// A path for each row, or one for all.
fn paths(batch: &Batch, syntax: PathSyntax) -> Result<Vec<Option<Path>>> {
    let rows = 0..batch.array(1)?.len();
    if syntax == PathSyntax::Index {
        let indexes = batch.integers(1)?;
        return Ok(rows
            .map(|row| Some(Path(vec![Step::index(indexes.get(row)?)])))
            .collect());
    }
    let texts = Texts::new(batch.array(1)?)?;
    let parse = |text: &str| match syntax {
        PathSyntax::Key => Ok(Path(vec![Step::Key(text.to_owned())])),
        PathSyntax::Wildcard => Path::parse(text),
        _ => plain_path(text),
    };
    rows.map(|row| texts.get(row).map(parse).transpose())
        .collect()
}

fn path_of(paths: &[Option<Path>], row: usize) -> Option<&Path> {
    paths.get(row).or(paths.first())?.as_ref()
}

fn find_one<'a>(documents: &'a Texts, batch: &Batch, syntax: PathSyntax) -> Result<Vec<Found<'a>>> {
    let paths = paths(batch, syntax)?;
    let found = (0..batch.rows).map(|row| match (documents.get(row), path_of(&paths, row)) {
        (Some(text), Some(path)) => Ok(Some(path.find(Json::parse(text)?))),
        _ => Ok(None),
    });
    found.collect()
}

fn find_many<'a>(
    documents: &'a Texts,
    batch: &Batch,
    syntax: PathSyntax,
) -> Result<(ListOffsets, Vec<Found<'a>>)> {
    let lists = (syntax == PathSyntax::Paths)
        .then(|| batch.lists(1))
        .transpose()?;
    let paths: Vec<_> = match &lists {
        None => paths(batch, syntax)?,
        Some(lists) => {
            let texts = Texts::new(&lists.values)?;
            let paths = (0..lists.values.len()).map(|at| match texts.get(at) {
                Some(text) => plain_path(text).map(Some),
                None => exec_err!("a list of JSON paths cannot hold NULL"),
            });
            paths.try_collect()?
        }
    };
    let (mut shape, mut found) = (ListOffsets::new(), Vec::new());
    for row in 0..batch.rows {
        let indices = lists.as_ref().map_or(Some(0..1), |lists| lists.get(row));
        let (Some(text), Some(indices)) = (documents.get(row), indices) else {
            shape.push(None)?;
            continue;
        };
        let (root, before) = (Json::parse(text)?, found.len());
        for path in paths[indices].iter().flatten() {
            match syntax {
                PathSyntax::Paths => found.push(Some(path.find(root))),
                _ => found.extend(path.find_all(root).into_iter().map(|v| Some(Some(v)))),
            }
        }
        shape.push(Some(found.len() - before))?;
    }
    Ok((shape, found))
}
