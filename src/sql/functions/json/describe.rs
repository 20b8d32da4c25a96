//! Functions that describe a whole document: its validity, its structure, what it contains, and its nodes.

use datafusion::arrow::array::{LargeStringArray, StringViewArray, UInt64Array};
use datafusion::arrow::datatypes::{Field, Fields};
use indexmap::IndexMap;
use recursive::recursive;

use super::extract::{plain_path, root};
use super::path::descendants;
use super::value::{self, Json, Kind};
use super::{JSON, Texts, document};
use crate::sql::functions::list::arrays::{ListOffsets, kernel};
use crate::sql::functions::list::list_type;
use crate::sql::functions::prelude::*;

pub(super) fn valid(args: Vec<Typed>) -> Result<Expr> {
    let [json] = take(args, "json_valid(json)")?;
    let valid = Kernel::rows("json_valid", DataType::Boolean, |row| {
        Ok(Json::is_valid(row.text(0)).into())
    });
    Ok(valid.call([document(json, "json_valid")?]))
}

pub(super) fn contains(args: Vec<Typed>) -> Result<Expr> {
    const NAME: &str = "json_contains";
    let [json, part] = take(args, "json_contains(json, part)")?;
    let found = Kernel::rows(NAME, DataType::Boolean, |row| {
        let (json, part) = (Json::parse(row.text(0))?, Json::parse(row.text(1))?);
        Ok(descendants(json).any(|value| covers(value, part)).into())
    });
    Ok(found.call([document(json, NAME)?, document(part, NAME)?]))
}

/// Whether `value` is `part`, apart from further items and members.
#[recursive]
fn covers(value: Json, part: Json) -> bool {
    match part.kind() {
        kind if kind != value.kind() => false,
        Kind::Array => part
            .items()
            .all(|wanted| value.items().any(|item| covers(item, wanted))),
        Kind::Object => part.members().all(|(key, wanted)| {
            value
                .member(&key)
                .is_some_and(|member| covers(member, wanted))
        }),
        _ => value.text() == part.text(),
    }
}

pub(super) fn structure(args: Vec<Typed>) -> Result<Expr> {
    let [json] = take(args, "json_structure(json)")?;
    Ok(structure_of(document(json, "json_structure")?))
}

pub(super) fn structure_of(json: Expr) -> Expr {
    Kernel::rows("json_structure", JSON, |row| {
        Ok(shared_structure(&[Json::parse(row.text(0))?]).into())
    })
    .call([json])
}

/// The structure that fits all `values`, in the form that `from_json` takes.
#[recursive]
fn shared_structure(values: &[Json]) -> String {
    let types = values
        .iter()
        .filter_map(|value| Some(value.unless_null()?.type_name()));
    let name = match types.unique().sorted().collect_vec()[..] {
        [] => "NULL",
        ["ARRAY"] => {
            let items = values.iter().flat_map(|value| value.items());
            return value::array([shared_structure(&items.collect_vec())]);
        }
        ["OBJECT"] => {
            let mut members = IndexMap::<_, Vec<_>>::new();
            for (key, member) in values.iter().flat_map(|value| value.members()) {
                members.entry(key).or_default().push(member);
            }
            if !members.is_empty() {
                let members = members.iter();
                return value::object(members.map(|(key, all)| (key, shared_structure(all))));
            }
            "JSON"
        }
        [only] => only,
        ["BIGINT", "UBIGINT"] => "HUGEINT",
        ["BIGINT", "DOUBLE"] | ["DOUBLE", "UBIGINT"] | ["BIGINT", "DOUBLE", "UBIGINT"] => "DOUBLE",
        _ => "JSON",
    };
    format!("\"{name}\"")
}

/// A row of `json_each` or `json_tree`.
struct Node<'a> {
    key: Option<String>,
    value: Json<'a>,
    /// The number of values and keys before it in the document.
    id: u64,
    parent: Option<u64>,
    full_key: String,
    path: String,
}

impl<'a> Node<'a> {
    /// The node of `value`, which is a part of `document`.
    fn start(document: Json<'a>, value: Json<'a>, path: &str) -> Self {
        let offset = value.raw().as_ptr().addr() - document.raw().as_ptr().addr();
        let path = match path.chars().next() {
            Some('$' | '/') => path.to_owned(),
            Some(_) => format!("$.\"{path}\""),
            None => "$".to_owned(),
        };
        Self {
            key: None,
            value,
            id: document.count_within(offset),
            parent: None,
            full_key: path.clone(),
            path,
        }
    }

    fn children(&self, parent: Option<u64>) -> Vec<Self> {
        let (mut keys, mut next) = (self.value.members().map(|(key, _)| key), self.id + 1);
        let children = self.value.children().enumerate().map(|(index, value)| {
            let mut full_key = self.full_key.clone();
            let key = keys.next();
            match &key {
                Some(key) => push_key(key, &mut full_key),
                None => full_key += &format!("[{index}]"),
            }
            let id = next + u64::from(key.is_some());
            next = id + value.count_within(usize::MAX);
            Self {
                key: Some(key.map_or_else(|| index.to_string(), String::from)),
                value,
                id,
                parent,
                full_key,
                path: self.full_key.clone(),
            }
        });
        children.collect()
    }
}

fn push_key(key: &str, path: &mut String) {
    let is_plain = key.starts_with(|first: char| first.is_ascii_alphabetic())
        && key
            .bytes()
            .all(|byte| byte.is_ascii_alphanumeric() || byte == b'_');
    match is_plain {
        true => *path += &format!(".{key}"),
        false => *path += &format!(".\"{}\"", key.replace('\\', "\\\\").replace('"', "\\\"")),
    }
}

fn node_fields() -> Fields {
    let fields = [
        ("key", TEXT),
        ("value", JSON),
        ("type", TEXT),
        ("atom", JSON),
        ("id", DataType::UInt64),
        ("parent", DataType::UInt64),
        ("fullkey", TEXT),
        ("path", TEXT),
    ];
    let fields = fields.map(|(name, data_type)| Field::new(name, data_type, true));
    fields.into_iter().collect()
}

fn node_rows(nodes: &[Node]) -> Result<ArrayRef> {
    let text = |get: for<'n> fn(&'n Node) -> Option<&'n str>| -> ArrayRef {
        Arc::new(nodes.iter().map(get).collect::<StringViewArray>())
    };
    let json = |keep: fn(Json) -> bool| -> ArrayRef {
        let values = nodes
            .iter()
            .map(|node| keep(node.value).then(|| node.value.to_string()));
        Arc::new(values.collect::<LargeStringArray>())
    };
    let number = |get: fn(&Node) -> Option<u64>| -> ArrayRef {
        Arc::new(nodes.iter().map(get).collect::<UInt64Array>())
    };
    let columns = vec![
        text(|node| node.key.as_deref()),
        json(|_| true),
        text(|node| Some(node.value.type_name())),
        json(|value| !value.is_container() && value.kind() != Kind::Null),
        number(|node| Some(node.id)),
        number(|node| node.parent),
        text(|node| Some(&node.full_key)),
        text(|node| Some(&node.path)),
    ];
    struct_array(node_fields(), columns, None)
}

/// The rows of `json_each`, or with `deep` of `json_tree`, as a list.
pub(super) fn nodes(mut args: Vec<Typed>, name: &str, deep: bool) -> Result<Expr> {
    if args.len() == 1 {
        args.push(root());
    }
    let [json, path] = take(args, &format!("{name}(json, path)"))?;
    let returns = list_type(&DataType::Struct(node_fields()));
    let listed = kernel(name, returns, move |batch| {
        let (documents, paths) = (Texts::new(batch.array(0)?)?, Texts::new(batch.array(1)?)?);
        let (mut shape, mut nodes) = (ListOffsets::new(), Vec::new());
        for row in 0..batch.rows {
            let (before, mut waiting) = (nodes.len(), Vec::new());
            if let (Some(text), Some(path)) = (documents.get(row), paths.get(row)) {
                let document = Json::parse(text)?;
                let found = plain_path(path)?.find(document);
                waiting.extend(found.map(|value| Node::start(document, value, path)));
            }
            while let Some(node) = waiting.pop() {
                if deep {
                    waiting.extend(node.children(Some(node.id)).into_iter().rev());
                } else if node.value.is_container() {
                    nodes.extend(node.children(None));
                    continue;
                }
                nodes.push(node);
            }
            shape.push(Some(nodes.len() - before))?;
        }
        shape.finish(node_rows(&nodes)?)
    });
    Ok(listed.call([document(json, name)?, implicit(path, &TEXT, name)?]))
}
