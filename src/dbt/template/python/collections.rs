//! The methods of lists, tuples, dicts and sets.

use std::cmp::Ordering;
use std::sync::Arc;

use super::value::Items;
use super::{Args, DictKey, Entries, EvalError, Interpreter, Result, Value, check_length, fail};

pub(super) const LIST_METHODS: &str =
    "append clear copy count extend index insert pop remove reverse sort";
pub(super) const TUPLE_METHODS: &str = "count index";
pub(super) const DICT_METHODS: &str =
    "get items keys values update clear copy fromkeys pop popitem setdefault";
pub(super) const SET_METHODS: &str = "add clear copy difference difference_update discard \
    intersection intersection_update isdisjoint issubset issuperset pop remove \
    symmetric_difference union update";

/// Stably sorts pairs of key and item by key, and returns the items.
pub fn sorted(keyed: Vec<(Value, Value)>, reverse: bool) -> Result<Vec<Value>> {
    let before = if reverse {
        Ordering::Greater
    } else {
        Ordering::Less
    };
    let sorted = merge_sort(keyed, before)?;
    Ok(sorted.into_iter().map(|(_, item)| item).collect())
}

/// Rust's sort cannot be used: comparisons here may fail, and NaN makes the order partial.
fn merge_sort(mut left: Vec<(Value, Value)>, before: Ordering) -> Result<Vec<(Value, Value)>> {
    if left.len() < 2 {
        return Ok(left);
    }
    let mut merged = Vec::with_capacity(left.len());
    let right = left.split_off(left.len() / 2);
    let mut right = merge_sort(right, before)?.into_iter().peekable();
    for ours in merge_sort(left, before)? {
        while let Some(theirs) = right.peek()
            && theirs.0.compare(&ours.0)? == Some(before)
        {
            merged.extend(right.next());
        }
        merged.push(ours);
    }
    merged.extend(right);
    Ok(merged)
}

pub(super) fn of_list(
    run: &mut dyn Interpreter,
    list: &Items,
    method: &str,
    args: Args,
) -> Result<Value> {
    let position = |value: &Value, from: usize| {
        let found = (list.to_vec().iter().skip(from)).position(|item| item.equals(value));
        let missing = || EvalError::error(format!("{method}() did not find the value in the list"));
        found.map(|index| index + from).ok_or_else(missing)
    };
    match method {
        "append" => {
            let item = args.one("object")?;
            list.lock().push(item);
        }
        "extend" => {
            let items = args.one("iterable")?.to_vec()?;
            list.lock().extend(items);
        }
        "insert" => {
            let [index, item] = args.bind(["index", "object"])?;
            let (index, item, mut items) = (index.int()?, item.value()?, list.lock());
            let len = items.len() as i64;
            let index = if index < 0 { index + len } else { index };
            items.insert(index.clamp(0, len) as usize, item);
        }
        "remove" => {
            let index = position(&args.one("value")?, 0)?;
            list.lock().remove(index);
        }
        "pop" => {
            let ([index], mut items) = (args.bind(["index"])?, list.lock());
            return match Value::from(index.int_or(-1)?).as_index(items.len()) {
                Some(index) => Ok(items.remove(index)),
                None => fail("pop() found no item at that place in the list"),
            };
        }
        "clear" => list.lock().clear(),
        "reverse" => list.lock().reverse(),
        "sort" => {
            let [key, reverse] = args.bind(["key", "reverse"])?;
            let mut keyed = Vec::new();
            for item in list.to_vec() {
                keyed.push(match key.given() {
                    Some(key) => (run.call(key, Args::of([item.clone()]))?, item),
                    None => (item.clone(), item),
                });
            }
            let items = sorted(keyed, reverse.is_true())?;
            *list.lock() = items;
        }
        "copy" => return Ok(list.to_vec().into()),
        "count" => {
            let (value, items) = (args.one("value")?, list.to_vec());
            return Ok(items.iter().filter(|it| it.equals(&value)).count().into());
        }
        _ => {
            let [value, start] = args.bind(["value", "start"])?;
            return position(&value.value()?, start.count_or(0)?).map(Value::from);
        }
    }
    check_length(list.lock().len())?;
    Ok(Value::None)
}

/// Adds what `dict(...)` and `update(...)` take: a mapping or pairs, and named values.
pub fn update(dict: &Entries, args: Args) -> Result<()> {
    for other in &args.positional {
        if let Some(pairs) = other.defined()?.pairs() {
            for (key, value) in pairs {
                dict.insert(key, value)?;
            }
            continue;
        }
        for member in other.to_vec()? {
            match <[Value; 2]>::try_from(member.to_vec()?) {
                Ok([key, value]) => dict.insert(key, value)?,
                Err(_) => return fail("a dict is made from another, or from pairs"),
            }
        }
    }
    for (name, value) in args.named {
        dict.insert(Value::Str(name), value)?;
    }
    Ok(())
}

pub(super) fn of_dict(dict: &Arc<Entries>, method: &str, args: Args) -> Result<Value> {
    let pair = |(key, value): (Value, Value)| Value::tuple([key, value]);
    Ok(match method {
        "get" | "setdefault" => {
            let [key, default] = args.bind(["key", "default"])?;
            let key = key.value()?;
            let value = dict.get(&key).unwrap_or_else(|| default.or_none());
            if method == "setdefault" {
                dict.insert(key, value.clone())?;
            }
            value
        }
        "items" => Value::list(dict.pairs().into_iter().map(pair)),
        "keys" => dict.keys().into(),
        "values" => Value::list(dict.lock().values().cloned()),
        "update" => update(dict, args).map(|()| Value::None)?,
        "pop" => {
            let [key, default] = args.bind(["key", "default"])?;
            let key = key.value()?;
            let removed = dict.lock().shift_remove(&DictKey::new(key.clone())?);
            match removed.or(default.value) {
                Some(value) => value,
                None => Value::Dict(dict.clone()).lacking(key).defined()?.clone(),
            }
        }
        "popitem" => match dict.lock().pop() {
            Some((key, value)) => pair((key.0, value)),
            None => return fail("popitem() needs a dict that is not empty"),
        },
        "clear" => {
            dict.lock().clear();
            Value::None
        }
        "fromkeys" => {
            let ([keys, value], made) = (args.bind(["iterable", "value"])?, Entries::default());
            for key in keys.items()? {
                made.insert(key, value.or_none())?;
            }
            Value::Dict(Arc::new(made))
        }
        _ => {
            let copy = Entries::default();
            copy.lock().clone_from(&dict.lock());
            Value::Dict(Arc::new(copy))
        }
    })
}

pub(super) fn of_set(set: &Entries, method: &str, args: Args) -> Result<Value> {
    match method {
        "add" => set.insert(args.one("element")?, Value::None)?,
        "discard" | "remove" => {
            let key = DictKey::new(args.one("element")?)?;
            if set.lock().shift_remove(&key).is_none() && method == "remove" {
                return fail("remove() did not find the value in the set");
            }
        }
        "clear" => set.lock().clear(),
        "pop" => {
            let first = set.lock().shift_remove_index(0).map(|(key, _)| key.0);
            return first.ok_or_else(|| EvalError::error("pop() needs a set that is not empty"));
        }
        _ => {
            let mut members = set.keys();
            for other in args.positional {
                let (ours, theirs) = (Value::set(members.clone())?, other.to_vec()?);
                let other = Value::set(theirs.clone())?;
                let holds = |set: &Value, member: &Value| set.contains(member).unwrap_or(false);
                match method.trim_end_matches("_update") {
                    "issubset" => return Ok(members.iter().all(|it| holds(&other, it)).into()),
                    "issuperset" => return Ok(theirs.iter().all(|it| holds(&ours, it)).into()),
                    "isdisjoint" => return Ok((!theirs.iter().any(|it| holds(&ours, it))).into()),
                    "intersection" => members.retain(|it| holds(&other, it)),
                    "difference" => members.retain(|it| !holds(&other, it)),
                    "symmetric_difference" => {
                        members.retain(|it| !holds(&other, it));
                        members.extend(theirs.into_iter().filter(|it| !holds(&ours, it)));
                    }
                    _ => members.extend(theirs),
                }
            }
            if !method.ends_with("update") {
                return Value::set(members);
            }
            set.lock().clear();
            for member in members {
                set.insert(member, Value::None)?;
            }
        }
    }
    Ok(Value::None)
}
