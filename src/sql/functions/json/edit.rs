//! Functions from documents to changed documents.

use std::borrow::Cow;
use std::iter;

use recursive::recursive;

use super::extract::plain_path;
use super::path::Step;
use super::value::{self, Json, Kind};
use super::{JSON, document};
use crate::sql::functions::prelude::*;

/// What a `null` in a patch does.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Nulls {
    Remove,
    Skip,
}

pub(super) fn merge(args: Vec<Typed>, name: &str, nulls: Nulls) -> Result<Expr> {
    if args.len() < 2 {
        return plan_err!("{name} takes at least two documents");
    }
    let merged = Kernel::rows_with_nulls(name, JSON, move |row| {
        let mut merged: Option<String> = None;
        for arg in 0..row.len() {
            if row.is_null(arg) {
                merged = None;
                continue;
            }
            let patch = Json::parse(row.text(arg))?;
            let target = merged.as_deref().map(Json::parse).transpose()?;
            merged = Some(match target {
                Some(target) if nulls == Nulls::Skip || target.kind() == Kind::Object => {
                    patched(target, patch, nulls)
                }
                _ => patch.to_string(),
            });
        }
        Ok(merged.into())
    });
    let args = args.into_iter().map(|arg| document(arg, name));
    Ok(merged.call(args.collect::<Result<Vec<_>>>()?))
}

/// The members that the patch leaves alone come first, and then the patch's.
#[recursive]
fn patched(target: Json, patch: Json, nulls: Nulls) -> String {
    match (nulls, target.kind(), patch.kind()) {
        (Nulls::Skip, _, Kind::Null) => return target.to_string(),
        (Nulls::Skip, Kind::Object, Kind::Object) | (Nulls::Remove, _, Kind::Object) => {}
        _ => return patch.to_string(),
    }
    let stays = |key: &str| match patch.member(key) {
        Some(new) => nulls == Nulls::Skip && new.kind() == Kind::Null,
        None => true,
    };
    let kept = target.members().filter(|(key, _)| stays(key));
    let kept = kept.map(|(key, old)| (key, old.to_string()));
    let changed = patch.members().filter_map(|(key, new)| {
        let old = target.member(&key).unwrap_or(Json::NULL);
        Some((key, patched(old, new.unless_null()?, nulls)))
    });
    value::object(kept.chain(changed))
}

/// The patch that turns one document into another.
pub(super) fn difference(args: Vec<Typed>) -> Result<Expr> {
    const NAME: &str = "json_merge_patch_diff";
    let [old, new] = take(args, "json_merge_patch_diff(old, new)")?;
    let patch = Kernel::rows_with_nulls(NAME, JSON, |row| {
        if row.is_null(1) {
            return Ok(Cell::Null);
        }
        let old = if row.is_null(0) {
            Json::NULL
        } else {
            Json::parse(row.text(0))?
        };
        Ok(patch_between(old, Json::parse(row.text(1))?).into())
    });
    Ok(patch.call([document(old, NAME)?, document(new, NAME)?]))
}

#[recursive]
fn patch_between(old: Json, new: Json) -> String {
    if old.kind() != Kind::Object || new.kind() != Kind::Object {
        return new.to_string();
    }
    let removed = old.members().filter(|(key, _)| new.member(key).is_none());
    let removed = removed.map(|(key, _)| (key, Json::NULL.to_string()));
    let changed = new
        .members()
        .filter_map(|(key, new)| match old.member(&key) {
            Some(old) if sorted(old) == sorted(new) => None,
            old => Some((key, patch_between(old.unwrap_or(Json::NULL), new))),
        });
    value::object(removed.chain(changed))
}

/// A function of one document.
fn rewrite(
    args: Vec<Typed>,
    name: &str,
    is_json: bool,
    change: fn(Json) -> String,
) -> Result<Expr> {
    let [json] = take(args, name)?;
    let returns = if is_json { JSON } else { TEXT };
    let changed = Kernel::rows(name, returns, move |row| {
        Ok(change(Json::parse(row.text(0))?).into())
    });
    Ok(changed.call([document(json, name)?]))
}

pub(super) fn strip_nulls(args: Vec<Typed>) -> Result<Expr> {
    rewrite(args, "json_strip_nulls", true, |json| {
        rebuilt(json, |members| {
            members.retain(|(_, value)| value.kind() != Kind::Null)
        })
    })
}

pub(super) fn normalize(args: Vec<Typed>) -> Result<Expr> {
    rewrite(args, "json_normalize", false, sorted)
}

fn sorted(json: Json) -> String {
    rebuilt(json, |members| members.sort_by(|a, b| a.0.cmp(&b.0)))
}

/// The value with `change` made to the members of each object in it.
#[recursive]
fn rebuilt(json: Json, change: fn(&mut Vec<(Cow<str>, Json)>)) -> String {
    match json.kind() {
        Kind::Array => value::array(json.items().map(|item| rebuilt(item, change))),
        Kind::Object => {
            let mut members = json.members().collect_vec();
            change(&mut members);
            value::object(
                members
                    .into_iter()
                    .map(|(key, value)| (key, rebuilt(value, change))),
            )
        }
        _ => json.to_string(),
    }
}

pub(super) fn pretty(args: Vec<Typed>) -> Result<Expr> {
    rewrite(args, "json_pretty", false, |json| {
        let mut out = String::new();
        indent(json, 0, &mut out);
        out
    })
}

#[recursive]
fn indent(json: Json, depth: usize, out: &mut String) {
    if json.children().next().is_none() {
        return json.write(out);
    }
    let line =
        |out: &mut String, depth| out.extend(iter::once("\n").chain(iter::repeat_n("    ", depth)));
    let mut keys = json.members().map(|(key, _)| key);
    let (open, close) = if json.kind() == Kind::Array {
        ('[', ']')
    } else {
        ('{', '}')
    };
    for (index, child) in json.children().enumerate() {
        out.push(if index == 0 { open } else { ',' });
        line(out, depth + 1);
        if let Some(key) = keys.next() {
            value::quote(&key, out);
            out.push_str(": ");
        }
        indent(child, depth + 1, out);
    }
    line(out, depth);
    out.push(close);
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Edit {
    Set,
    Insert,
    Replace,
    Remove,
}

impl Edit {
    pub fn call(self, mut args: Vec<Typed>, name: &str) -> Result<Expr> {
        let wanted = if self == Self::Remove { 2 } else { 3 };
        if args.len() != wanted {
            return plan_err!("{name} takes {wanted} arguments, not {}", args.len());
        }
        let path = implicit(args.remove(1), &TEXT, name)?;
        let documents = args.into_iter().map(|arg| document(arg, name));
        let edited = Kernel::rows(name, JSON, move |row| {
            let (path, json) = (plain_path(row.text(0))?, Json::parse(row.text(1))?);
            let new = if self == Self::Remove {
                Json::NULL
            } else {
                Json::parse(row.text(2))?
            };
            if self == Self::Remove && path.0.is_empty() {
                return Ok(Cell::Null);
            }
            let edited = self.apply(Some(json), &path.0, new);
            Ok(edited.unwrap_or_else(|| json.to_string()).into())
        });
        Ok(edited.call(
            iter::once(Ok(path))
                .chain(documents)
                .collect::<Result<Vec<_>>>()?,
        ))
    }

    /// What takes the place of `old`, which may be missing: `None` for no change, and '' for nothing.
    #[recursive]
    fn apply(self, old: Option<Json>, steps: &[Step], new: Json) -> Option<String> {
        let Some((step, rest)) = steps.split_first() else {
            return match (self, old) {
                (Self::Insert, Some(_)) | (Self::Replace | Self::Remove, None) => None,
                (Self::Remove, _) => Some(String::new()),
                _ => Some(new.to_string()),
            };
        };
        let old = old.unwrap_or(if step.key().is_some() {
            Json::EMPTY_OBJECT
        } else {
            Json::EMPTY_ARRAY
        });
        let mut keys = old.members().map(|(key, _)| key).collect_vec();
        let children = old.children().collect_vec();
        let at = match old.kind() {
            Kind::Array => step
                .position(|| children.len())
                .filter(|at| *at <= children.len())?,
            Kind::Object => {
                keys.push(step.key()?.into());
                keys.iter().position(|key| Some(key) == keys.last())?
            }
            _ => return None,
        };
        let changed = self.apply(children.get(at).copied(), rest, new)?;
        let mut texts = children.iter().map(Json::to_string).collect_vec();
        texts.resize(texts.len().max(at + 1), String::new());
        texts[at] = changed;
        Some(match old.kind() {
            Kind::Array => value::array(texts.iter().filter(|text| !text.is_empty())),
            _ => value::object(keys.iter().zip(&texts).filter(|(_, text)| !text.is_empty())),
        })
    }
}
