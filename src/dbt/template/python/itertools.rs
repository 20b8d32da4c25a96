//! `modules.itertools` and `zip`. Finite results are lists.

use itertools::Itertools;

use super::error::MAX_ITEMS;
use super::{
    Args, Interpreter, Iter, Module, Object, Operator, Result, SafeDrop, Value, check_length,
    check_size, fail,
};

pub fn module() -> Value {
    Value::object(Module {
        functions: "accumulate chain combinations combinations_with_replacement compress count \
            cycle islice permutations product repeat starmap tee zip_longest",
        call,
        constant: |_| None,
        constructor: None,
    })
}

/// An infinite sequence, as a function of the index.
struct Endless(std::sync::Arc<dyn Fn(usize) -> Option<Value> + Send + Sync>);

impl Object for Endless {
    fn type_name(&self) -> &'static str {
        "an endless series"
    }

    fn iter(&self) -> Option<Iter> {
        let item = self.0.clone();
        Some(Box::new((0..).map_while(move |index| item(index))))
    }
}

fn endless(item: impl Fn(usize) -> Option<Value> + Send + Sync + 'static) -> Value {
    Value::object(Endless(std::sync::Arc::new(item)))
}

/// A list of tuples, unless they hold too many values in all.
fn tuples(rows: impl Iterator<Item = Vec<Value>>) -> Result<Value> {
    let (mut all, mut values) = (Vec::new(), 0);
    for row in rows {
        values += row.len().max(1);
        check_length(values)?;
        all.push(Value::tuple(row));
    }
    Ok(all.into())
}

pub fn zip(columns: &[Value]) -> Result<Value> {
    let mut columns: Vec<Iter> = columns.iter().map(Value::iter).collect::<Result<_>>()?;
    let row = || columns.iter_mut().map(Iterator::next).collect();
    tuples(std::iter::from_fn(row).take_while(|row: &Vec<Value>| !row.is_empty()))
}

fn lists(args: &Args) -> Result<Vec<Vec<Value>>> {
    let mut items = 0;
    let list = |value: &Value| {
        let list = value.to_vec()?;
        items += list.len();
        check_length(items).map(|()| list)
    };
    args.positional.iter().map(list).collect()
}

fn call(run: &mut dyn Interpreter, name: &str, mut args: Args) -> Result<Value> {
    match name {
        "chain" => Ok(lists(&args)?.concat().into()),
        "product" => {
            let (times, lists) = (args.take("repeat").count_or(1)?, lists(&args)?);
            let width = lists.len().saturating_mul(times);
            check_length(width.saturating_mul(lists.iter().map(Vec::len).max().unwrap_or(0)))?;
            check_length(width)?;
            tuples(
                lists
                    .into_iter()
                    .cycle()
                    .take(width)
                    .multi_cartesian_product(),
            )
        }
        "zip_longest" => {
            let (fill, lists) = (args.take("fillvalue").or_none(), lists(&args)?);
            let longest = lists.iter().map(Vec::len).max().unwrap_or(0);
            let row = |at: usize| {
                lists
                    .iter()
                    .map(|it| it.get(at).unwrap_or(&fill).clone())
                    .collect()
            };
            tuples((0..longest).map(row))
        }
        "permutations" | "combinations" | "combinations_with_replacement" => {
            let [items, size] = args.bind(["iterable", "r"])?;
            let items = items.items()?;
            let (size, items) = (size.count_or(items.len())?, items.into_iter());
            check_length(size)?;
            match name {
                "permutations" => tuples(items.permutations(size)),
                "combinations" => tuples(items.combinations(size)),
                _ => tuples(items.combinations_with_replacement(size)),
            }
        }
        "count" => {
            let [start, step] = args.bind(["start", "step"])?;
            let (start, step) = (SafeDrop(start.or(0_i64)), SafeDrop(step.or(1_i64)));
            Ok(endless(move |index| {
                let gone = step.operate(Operator::Multiply, &index.into()).ok()?;
                start.operate(Operator::Add, &gone).ok()
            }))
        }
        "cycle" => {
            let items = Value::tuple(args.one("iterable")?.to_vec()?);
            Ok(endless(move |at| {
                items.item(&at.checked_rem(items.len()?)?.into())
            }))
        }
        "repeat" => {
            let [item, times] = args.bind(["object", "times"])?;
            let item = item.value()?;
            match times.given() {
                Some(times) => Value::list([item]).operate(Operator::Multiply, times),
                None => {
                    let item = SafeDrop(item);
                    Ok(endless(move |_| Some(Value::clone(&item))))
                }
            }
        }
        "islice" => {
            let [items, first, second, step] = args.bind(["iterable", "start", "stop", "step"])?;
            let (start, stop) = match second.value {
                Some(_) => (first.count_or(0)?, second.limit()?),
                None => (0, first.limit()?),
            };
            let items: Vec<_> = items
                .value()?
                .iter()?
                .take(stop.min(MAX_ITEMS + 1))
                .collect();
            check_length(items.len())?;
            Ok(Value::list(
                items
                    .into_iter()
                    .skip(start)
                    .step_by(step.count_or(1)?.max(1)),
            ))
        }
        "compress" => {
            let [items, wanted] = args.bind(["data", "selectors"])?;
            let pairs = items.items()?.into_iter().zip(wanted.value()?.iter()?);
            Ok(Value::list(
                pairs.filter(|(_, it)| it.is_true()).map(|(item, _)| item),
            ))
        }
        "accumulate" => {
            let [items, combine, initial] = args.bind(["iterable", "func", "initial"])?;
            let mut totals: Vec<Value> = initial.given().cloned().into_iter().collect();
            let (mut bytes, mut members) = (0, 0);
            for item in items.items()? {
                match totals.last() {
                    Some(Value::Str(text)) => bytes += text.len(),
                    other => members += other.and_then(Value::len).unwrap_or(0),
                }
                check_size(bytes).and(check_length(members))?;
                totals.push(match (totals.last(), combine.given()) {
                    (None, _) => item,
                    (Some(total), None) => total.operate(Operator::Add, &item)?,
                    (Some(total), Some(it)) => run.call(it, Args::of([total.clone(), item]))?,
                });
            }
            Ok(totals.into())
        }
        "starmap" => {
            let [callee, rows] = args.bind(["function", "iterable"])?;
            let (callee, rows) = (callee.value()?, rows.items()?);
            let results = rows
                .iter()
                .map(|row| run.call(&callee, Args::of(row.to_vec()?)));
            results.collect::<Result<Vec<_>>>().map(Value::from)
        }
        "tee" => {
            let [items, copies] = args.bind(["iterable", "n"])?;
            Value::tuple([items.items()?.into()]).operate(Operator::Multiply, &copies.or(2_i64))
        }
        _ => fail(format!("itertools has no `{name}`")),
    }
}
