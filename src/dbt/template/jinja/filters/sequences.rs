//! The filters that go through a value's items. Where Jinja gives a generator, these give a list.

use std::cmp::Ordering;

use parking_lot::Mutex;

use crate::dbt::template::jinja::predicates;
use crate::dbt::template::jinja::render::Renderer;
use crate::dbt::template::python::{
    Arg, Args, Entries, Iter, Object, Operator, Result, Value, check_length, check_size, fail,
    sorted, strings,
};

pub(super) const NAMES: &str = "length join list map select reject selectattr rejectattr first last \
    batch count dictsort groupby items max min random reverse slice sort sum unique";

/// What a path such as `config.meta.0` reaches in `item`.
fn follow(item: &Value, path: &Value) -> Result<Value> {
    let Some(path) = path.as_str() else {
        return Ok(item.subscript(path));
    };
    path.split('.').try_fold(item.clone(), |owner, part| {
        let key = part
            .parse::<usize>()
            .map_or_else(|_| part.into(), Value::from);
        Ok(owner.defined()?.subscript(&key))
    })
}

fn part(item: &Value, attribute: &Arg) -> Result<Value> {
    attribute
        .given()
        .map_or_else(|| Ok(item.clone()), |path| follow(item, path))
}

/// What a value is compared by. Jinja ignores case unless told otherwise.
fn folded(value: Value, case_sensitive: &Arg) -> Value {
    match value.as_str() {
        Some(text) if !case_sensitive.is_true() => text.to_lowercase().into(),
        _ => value,
    }
}

fn or_empty(item: Option<Value>) -> Value {
    item.unwrap_or_else(|| Value::undefined(|| "the list is empty".to_owned()))
}

pub(super) fn apply(
    run: &mut Renderer,
    name: &str,
    value: &Value,
    mut args: Args,
) -> Result<Value> {
    match name {
        "length" | "count" => {
            let no_length = || fail(format!("{} has no length", value.type_name()));
            return value.len().map_or_else(no_length, |len| Ok(len.into()));
        }
        "first" => return Ok(or_empty(value.iter()?.next())),
        "items" | "dictsort" => return entries(name, value, args),
        "reverse" if let Some(text) = value.as_str() => {
            return Ok(text.chars().rev().collect::<String>().into());
        }
        // In Jinja these accept none, and return an empty list.
        "map" | "select" | "reject" | "selectattr" | "rejectattr" if !value.is_true() => {
            return Ok(Vec::new().into());
        }
        _ => {}
    }
    let mut items = value.to_vec()?;
    run.spend(items.len() / 4)?;
    // These make a lower-case copy of each string, and a list may hold the same one many times.
    if matches!(name, "sort" | "groupby" | "unique" | "min" | "max") {
        check_size(items.iter().filter_map(Value::as_str).map(str::len).sum())?;
    }
    Ok(match name {
        "list" => items.into(),
        "last" => or_empty(items.pop()),
        "reverse" => Value::list(items.into_iter().rev()),
        "random" => {
            let index = uuid::Uuid::new_v4()
                .as_u128()
                .checked_rem(items.len() as u128);
            or_empty(index.and_then(|index| items.get(index as usize).cloned()))
        }
        "join" => {
            let [separator, attribute] = args.bind(["d", "attribute"])?;
            let parts = items.iter().map(|item| part(item, &attribute));
            strings::join(
                &parts.collect::<Result<Vec<_>>>()?,
                &separator.or("").to_string(),
            )?
            .into()
        }
        "sum" => {
            let [attribute, start] = args.bind(["attribute", "start"])?;
            let add = |sum: Value, item: &Value| {
                run.made(sum.operate(Operator::Add, &part(item, &attribute)?)?)
            };
            items.iter().try_fold(start.or(0_i64), add)?
        }
        "map" if args.positional.is_empty() => {
            let [attribute, default] = args.bind(["attribute", "default"])?;
            let path = attribute.value()?;
            for item in &mut items {
                *item = match (follow(item, &path)?, default.given()) {
                    (Value::Undefined(_), Some(default)) => default.clone(),
                    (found, _) => found,
                };
            }
            items.into()
        }
        "map" => {
            let filter = args.positional.remove(0).to_string();
            for item in &mut items {
                let apply =
                    |run: &mut Renderer| super::apply(run, &filter, item.clone(), args.clone());
                let result = run.descend("map", apply)?;
                *item = run.made(result)?;
            }
            items.into()
        }
        "select" | "reject" | "selectattr" | "rejectattr" => select(name, items, args)?,
        "sort" => sort(items, args)?,
        "groupby" => group(items, args)?,
        "batch" | "slice" => divide(name, &items, args)?,
        _ => {
            let [case_sensitive, attribute] = args.bind(["case_sensitive", "attribute"])?;
            let key = |item: Value| Ok((folded(part(&item, &attribute)?, &case_sensitive), item));
            pick(name, items.into_iter().map(key).collect::<Result<_>>()?)?
        }
    })
}

/// `unique`, `min` and `max`, over pairs of key and item.
fn pick(name: &str, keyed: Vec<(Value, Value)>) -> Result<Value> {
    if name == "unique" {
        let firsts = Entries::default();
        for (key, item) in keyed {
            if firsts.get(&key).is_none() {
                firsts.insert(key, item)?;
            }
        }
        return Ok(Value::list(
            firsts.pairs().into_iter().map(|(_, item)| item),
        ));
    }
    let better = if name == "min" {
        Ordering::Less
    } else {
        Ordering::Greater
    };
    let mut best: Option<(Value, Value)> = None;
    for (key, item) in keyed {
        match &best {
            Some((known, _)) if key.compare(known)? != Some(better) => {}
            _ => best = Some((key, item)),
        }
    }
    Ok(or_empty(best.map(|(_, item)| item)))
}

fn entries(name: &str, value: &Value, args: Args) -> Result<Value> {
    let pairs = value
        .pairs()
        .or_else(|| value.is_undefined().then(Vec::new));
    let Some(pairs) = pairs else {
        return fail(format!("`{name}` needs a dict, not {}", value.type_name()));
    };
    let [case_sensitive, by, reverse] = args.bind(["case_sensitive", "by", "reverse"])?;
    let by_value = by.optional_text()? == Some("value");
    let keyed = pairs.into_iter().map(|(key, value)| {
        let order = if by_value { value.clone() } else { key.clone() };
        (folded(order, &case_sensitive), Value::tuple([key, value]))
    });
    match name {
        "items" => Ok(Value::list(keyed.map(|(_, pair)| pair))),
        _ => sorted(keyed.collect(), reverse.is_true()).map(Value::from),
    }
}

fn select(name: &str, items: Vec<Value>, mut args: Args) -> Result<Value> {
    let mut shift = || (!args.positional.is_empty()).then(|| args.positional.remove(0));
    let path = match name.ends_with("attr").then(&mut shift) {
        Some(None) => return fail(format!("`{name}` needs the name of an attribute")),
        path => path.flatten(),
    };
    let (test, mut kept) = (shift().map(|test| test.to_string()), Vec::new());
    for item in items {
        let tested = path
            .as_ref()
            .map_or_else(|| Ok(item.clone()), |path| follow(&item, path))?;
        let passes = match &test {
            Some(test) => predicates::apply(test, &tested, args.clone())?,
            None => tested.is_true(),
        };
        kept.extend((passes == name.starts_with("select")).then_some(item));
    }
    Ok(kept.into())
}

fn sort(items: Vec<Value>, args: Args) -> Result<Value> {
    let [reverse, case_sensitive, attribute] =
        args.bind(["reverse", "case_sensitive", "attribute"])?;
    let key = |item: &Value| match attribute.given().and_then(Value::as_str) {
        Some(paths) => {
            let parts = paths.split(',').map(|path| follow(item, &path.into()));
            let parts = parts.map(|part| Ok(folded(part?, &case_sensitive)));
            parts.collect::<Result<Vec<_>>>().map(Value::from)
        }
        None => Ok(Value::list([folded(
            part(item, &attribute)?,
            &case_sensitive,
        )])),
    };
    let keyed = items.into_iter().map(|item| Ok((key(&item)?, item)));
    sorted(keyed.collect::<Result<_>>()?, reverse.is_true()).map(Value::from)
}

fn group(items: Vec<Value>, args: Args) -> Result<Value> {
    let [attribute, default, case_sensitive] =
        args.bind(["attribute", "default", "case_sensitive"])?;
    let (path, mut groups) = (attribute.value()?, Vec::<(Value, Value, Vec<Value>)>::new());
    for item in items {
        let grouper = match (follow(&item, &path)?, default.given()) {
            (Value::Undefined(_), Some(default)) => default.clone(),
            (found, _) => found,
        };
        let key = folded(grouper.clone(), &case_sensitive);
        match groups.iter_mut().rfind(|(known, ..)| known.equals(&key)) {
            Some((.., members)) => members.push(item),
            None => groups.push((key, grouper, vec![item])),
        }
    }
    let group = |(key, grouper, members): (_, _, Vec<Value>)| {
        (
            key,
            Value::object(Group(
                Value::tuple([grouper, members.into()]),
                Mutex::default(),
            )),
        )
    };
    sorted(groups.into_iter().map(group).collect(), false).map(Value::from)
}

/// A pair whose members are also called `grouper` and `list`.
struct Group(Value, Mutex<()>);

impl Object for Group {
    fn type_name(&self) -> &'static str {
        "a group"
    }

    fn text(&self) -> String {
        // The list can be mutated to contain the group itself. The lock detects that cycle, which `repr` cannot.
        let Some(_open) = self.1.try_lock() else {
            return "(...)".to_owned();
        };
        stacker::maybe_grow(256 << 10, 2 << 20, || self.0.repr())
    }

    fn attribute(&self, name: &str) -> Option<Value> {
        self.0.item(
            &["grouper", "list"]
                .iter()
                .position(|it| *it == name)?
                .into(),
        )
    }

    fn item(&self, key: &Value) -> Option<Value> {
        self.0.item(key)
    }

    fn len(&self) -> Option<usize> {
        self.0.len()
    }

    fn iter(&self) -> Option<Iter> {
        self.0.iter().ok()
    }
}

/// `batch(n)` makes lists of n items, and `slice(n)` makes n lists.
fn divide(name: &str, items: &[Value], args: Args) -> Result<Value> {
    let first = if name == "batch" {
        "linecount"
    } else {
        "slices"
    };
    let [count, fill] = args.bind([first, "fill_with"])?;
    let count = match usize::try_from(count.int()?) {
        Ok(count @ 1..) => check_length(count).map(|()| count)?,
        _ => return fail(format!("`{name}` needs a number above zero")),
    };
    let (short, longer) = (items.len() / count, items.len() % count);
    let (parts, full): (Vec<&[Value]>, _) = match name {
        "batch" => (items.chunks(count).collect(), count),
        _ => {
            let start = |index: usize| index * short + index.min(longer);
            let parts = (0..count).map(|index| &items[start(index)..start(index + 1)]);
            (parts.collect(), short + 1)
        }
    };
    Ok(Value::list(parts.into_iter().map(|part| {
        let mut part = part.to_vec();
        if let Some(fill) = fill.given() {
            part.resize(full, fill.clone());
        }
        part
    })))
}
