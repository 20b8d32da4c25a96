//! The functions that read something from the value at a path.

use std::borrow::Cow;

use datafusion::arrow::array::{BooleanArray, StringViewArray, StringViewBuilder, UInt64Array};
use datafusion::arrow::compute::cast;
use datafusion::arrow::datatypes::Int64Type;

use super::encoder::minified;
use super::finder::Finder;
use super::path::{Path, Step};
use super::value::{Json, Kind};
use super::{JSON, Texts, document};
use crate::sql::functions::list::arrays::{Batch, ListOffsets, kernel};
use crate::sql::functions::list::{List, list_type};
use crate::sql::functions::prelude::*;

/// What a function makes of the value that it finds.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Extraction {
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
pub(crate) enum PathSyntax {
    Path,
    Wildcard,
    Paths,
    Key,
    Index,
}

impl PathSyntax {
    pub(super) fn gives_many(self) -> bool {
        matches!(self, Self::Wildcard | Self::Paths)
    }
}

/// `None` stands for a NULL argument, and `Some(None)` for a path that leads nowhere.
type Found<'a> = Option<Option<Json<'a>>>;

impl Extraction {
    /// A call with a document and, for some extractions optionally, a path.
    pub(super) fn call(self, mut args: Vec<Typed>, name: &str) -> Result<Expr> {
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

    pub(super) fn returns(self) -> DataType {
        match self {
            Self::Json => JSON,
            Self::Text | Self::Value | Self::Scalar | Self::Type => TEXT,
            Self::Length => DataType::UInt64,
            Self::Exists => DataType::Boolean,
            Self::Keys | Self::ItemTexts => list_type(&TEXT),
            Self::Items => list_type(&JSON),
        }
    }

    /// Makes one call of `x::json -> 'a' ->> 'b'`, which then reads each document once.
    fn along(self, syntax: PathSyntax, mut json: Expr, path: Expr) -> Expr {
        let Some(mut spelled) = constant_path(&path, syntax).and_then(|it| it.spelled()) else {
            return self.kernel_call(syntax, json, path);
        };
        if let Expr::ScalarFunction(inner) = &json {
            match (FunctionId::of(&json), &inner.args[..]) {
                (FunctionId::Cast(JSON), [value]) => json = value.clone(),
                // `json_exists` tells a missing outer value from a missing inner one.
                (&FunctionId::JsonExtract(Self::Json, syntax), [document, before])
                    if self != Self::Exists =>
                {
                    if let Some(before) = constant_path(before, syntax).and_then(|it| it.spelled())
                    {
                        (json, spelled) = (document.clone(), before + &spelled[1..]);
                    }
                }
                _ => {}
            }
        }
        self.kernel_call(PathSyntax::Path, json, constant::of_text(&spelled).expr)
    }

    fn kernel_call(self, syntax: PathSyntax, json: Expr, path: Expr) -> Expr {
        let returns = match syntax.gives_many() {
            true => list_type(&self.returns()),
            false => self.returns(),
        };
        let name = format!("json_{self:?}_by_{syntax:?}").to_lowercase();
        let run = move |batch: &Batch| {
            let documents = documents(batch.array(0)?)?;
            if !syntax.gives_many() {
                return self.read(&find_one(&documents, batch, syntax)?);
            }
            let (shape, found) = find_many(&documents, batch, syntax)?;
            shape.finish(self.read(&found)?)
        };
        let id = FunctionId::JsonExtract(self, syntax);
        let kernel = kernel(name, returns, run).with_id(id);
        kernel.with_may_fail(true).call([json, path])
    }

    pub(super) fn read(self, found: &[Found]) -> Result<ArrayRef> {
        let values = found.iter().map(|found| found.flatten());
        let scalars = values.clone().map(|value| value?.unless_null());
        let scalars = scalars.map(|value| value.filter(|value| !value.is_container()));
        Ok(match self {
            Self::Json => minified(&values.collect_vec())?,
            Self::Text => plain_texts(values.map(|value| value?.unless_null())),
            Self::Value => cast(&minified(&scalars.collect_vec())?, &TEXT)?,
            Self::Scalar => plain_texts(scalars),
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

fn plain_texts<'a>(values: impl ExactSizeIterator<Item = Option<Json<'a>>>) -> ArrayRef {
    let (mut texts, mut scratch) = (
        StringViewBuilder::with_capacity(values.len()),
        String::new(),
    );
    for value in values {
        match value {
            Some(value) => texts.append_value(value.text_in(&mut scratch)),
            None => texts.append_null(),
        }
    }
    Arc::new(texts.finish())
}

/// The documents of an extraction, which may have been spared their cast to JSON.
pub(super) fn documents(values: &ArrayRef) -> Result<Texts> {
    match values.data_type().is_string() {
        true => Texts::new(values),
        false => Texts::new(&convert::array(values, &JSON, OnFailure::Error)?),
    }
}

/// The steps of a constant path.
fn constant_path(path: &Expr, syntax: PathSyntax) -> Option<Path> {
    let path = constant::value(&Typed::of(path.clone(), TEXT)).filter(|_| !syntax.gives_many())?;
    paths(&path.to_array().ok()?, syntax).ok()?.pop()?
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
pub(super) fn paths(given: &ArrayRef, syntax: PathSyntax) -> Result<Vec<Option<Path>>> {
    if syntax == PathSyntax::Index {
        let indexes = cast(given, &DataType::Int64)?;
        let indexes = indexes.as_primitive::<Int64Type>().iter();
        return Ok(indexes
            .map(|index| Some(Path(vec![Step::index(index?)])))
            .collect());
    }
    let (texts, rows) = (Texts::new(given)?, 0..given.len());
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

/// For each of `paths`, what it finds in each document.
pub(super) fn find_each<'a>(
    documents: &'a Texts,
    rows: usize,
    paths: &[Path],
) -> Result<Vec<Vec<Found<'a>>>> {
    let finder = Finder::new(paths);
    let nothing = (0..rows).map(|row| documents.get(row).map(|_| None));
    let mut found = vec![nothing.collect_vec(); paths.len()];
    for (row, text) in (0..rows).filter_map(|row| Some((row, documents.get(row)?))) {
        finder.find(text, &mut |path, value| {
            found[path][row] = Some(Some(value))
        })?;
    }
    Ok(found)
}

fn find_one<'a>(documents: &'a Texts, batch: &Batch, syntax: PathSyntax) -> Result<Vec<Found<'a>>> {
    let paths = paths(batch.array(1)?, syntax)?;
    if let [Some(path)] = &paths[..] {
        return Ok(find_each(documents, batch.rows, std::slice::from_ref(path))?.remove(0));
    }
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
        None => paths(batch.array(1)?, syntax)?,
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
    let is_constant = batch.array(1)?.len() == 1;
    let finder = is_constant.then(|| Finder::new(paths.iter().flatten()));
    for row in 0..batch.rows {
        let indices = lists.as_ref().map_or(Some(0..1), |lists| lists.get(row));
        let (Some(text), Some(indices)) = (documents.get(row), indices) else {
            shape.push(None)?;
            continue;
        };
        let before = found.len();
        if let Some(finder) = finder.as_ref().filter(|_| syntax == PathSyntax::Wildcard) {
            finder.find(text, &mut |_, value| found.push(Some(Some(value))))?;
        } else if let Some(finder) = &finder {
            found.resize(before + paths.len(), Some(None));
            finder.find(text, &mut |at, value| {
                found[before + at] = Some(Some(value))
            })?;
        } else {
            let root = Json::parse(text)?;
            for path in paths[indices].iter().flatten() {
                match syntax {
                    PathSyntax::Paths => found.push(Some(path.find(root))),
                    _ => path.find_all(root, &mut |value| found.push(Some(Some(value)))),
                }
            }
        }
        shape.push(Some(found.len() - before))?;
    }
    Ok((shape, found))
}
