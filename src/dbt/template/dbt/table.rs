//! A query's result, with the everyday part of the interface of agate's tables.

use std::sync::Arc;

use datafusion::arrow::array::RecordBatch;
use itertools::Itertools;

use super::{Context, rows};
use crate::dbt::template::python::{
    Arg, Args, Entries, Interpreter, Iter, Object, Result, Value, check_length, fail, sorted,
};
use crate::dbt::template::{Host, did_you_mean};

#[derive(Clone)]
pub(super) struct AgateTable {
    /// Receives the output of `print_table`.
    host: Option<Arc<dyn Host>>,
    names: Arc<[Value]>,
    types: Vec<&'static str>,
    rows: Arc<[Arc<[Value]>]>,
}

impl AgateTable {
    pub(super) fn empty(context: &Context) -> Self {
        Self {
            host: context.host().cloned(),
            names: Arc::default(),
            types: Vec::new(),
            rows: Arc::default(),
        }
    }

    pub(super) fn of(context: &Context, batch: &RecordBatch) -> Result<Self> {
        check_length(batch.num_rows())?;
        let columns = batch.columns().iter().map(|it| rows::column(it));
        let (columns, types): (Vec<_>, _) = columns.process_results(|it| it.unzip())?;
        let row = |row: usize| {
            columns
                .iter()
                .filter_map(|it| it.get(row).cloned())
                .collect()
        };
        let mut names: Vec<String> = Vec::new();
        for field in batch.schema_ref().fields() {
            // A name that comes again is numbered, as in dbt.
            let numbered = (2..).map(|number| format!("{}_{number}", field.name()));
            let mut choices = std::iter::once(field.name().clone()).chain(numbered);
            let free = choices.find(|name| !names.contains(name));
            names.extend(free);
        }
        Ok(Self {
            names: names.into_iter().map(Value::from).collect(),
            types,
            rows: (0..batch.num_rows()).map(row).collect(),
            ..Self::empty(context)
        })
    }

    fn row(&self, values: &Arc<[Value]>) -> Value {
        Value::object(AgateSequence {
            class: "Row",
            keys: Arc::clone(&self.names),
            values: Arc::clone(values),
            column: None,
        })
    }

    fn cells(&self, index: usize) -> impl Iterator<Item = Value> {
        self.rows
            .iter()
            .filter_map(move |row| row.get(index).cloned())
    }

    fn columns(&self) -> Value {
        let described = self.names.iter().zip(&self.types).enumerate();
        let columns = described.map(|(index, (name, kind))| {
            Value::object(AgateSequence {
                class: "Column",
                keys: Arc::default(),
                values: self.cells(index).collect(),
                column: Some((name.clone(), *kind)),
            })
        });
        AgateSequence::mapped(Arc::clone(&self.names), columns.collect())
    }

    /// The indexes of the columns in `key`, which is one name or a list.
    fn indexes(&self, key: &Arg) -> Result<Vec<usize>> {
        let keys = match key.value()? {
            one @ (Value::Str(_) | Value::Int(_)) => vec![one],
            several => several.to_vec()?,
        };
        let index = |key: &Value| {
            let named = self.names.iter().position(|name| name.equals(key));
            named.or(key.as_index(self.names.len())).map_or_else(
                || {
                    let hint = did_you_mean(
                        &key.to_string(),
                        self.names.iter().filter_map(Value::as_str),
                    );
                    fail(format!("the result has no column `{key}`{hint}"))
                },
                Ok,
            )
        };
        keys.iter().map(index).collect()
    }

    fn select(&self, indexes: &[usize]) -> Self {
        let pick = |all: &[Value]| {
            indexes
                .iter()
                .filter_map(|it| all.get(*it).cloned())
                .collect()
        };
        Self {
            host: self.host.clone(),
            names: pick(&self.names),
            types: indexes
                .iter()
                .filter_map(|it| self.types.get(*it).copied())
                .collect(),
            rows: self.rows.iter().map(|row| pick(row)).collect(),
        }
    }

    fn with_rows(&self, indexes: impl IntoIterator<Item = Value>) -> Self {
        let row = |index: Value| self.rows.get(index.as_index(self.rows.len())?).cloned();
        Self {
            rows: indexes.into_iter().filter_map(row).collect(),
            ..self.clone()
        }
    }

    /// For each row, its sort key (the columns in `key`, or else all) and its index.
    fn keyed(&self, key: &Arg) -> Result<Vec<(Value, Value)>> {
        let table = match key.given() {
            Some(_) => self.select(&self.indexes(key)?),
            None => self.clone(),
        };
        // Nulls sort last.
        let part = |value: &Value| Value::tuple([value.is_none().into(), value.clone()]);
        let keys = table
            .rows
            .iter()
            .map(|row| Value::tuple(row.iter().map(part).collect_vec()));
        Ok(keys.zip((0_usize..).map(Value::from)).collect())
    }

    fn print(&self, mut args: Args) -> Result<String> {
        args.named
            .retain(|(name, _)| name.starts_with("max_") && &**name != "max_precision");
        args.positional.truncate(2);
        let [rows, columns, width] = args.bind(["max_rows", "max_columns", "max_column_width"])?;
        let limit = |arg: &Arg, default| arg.value.as_ref().map_or(Ok(default), |_| arg.limit());
        let (rows, columns, width) = (limit(&rows, 20)?, limit(&columns, 6)?, limit(&width, 20)?);
        let cell = |value: Value| match value.to_string() {
            _ if value.is_none() => String::new(),
            text if text.chars().count() <= width => text,
            text => text
                .chars()
                .take(width.saturating_sub(3))
                .chain("...".chars())
                .collect(),
        };
        let cut_rows = (self.rows.len() > rows).then(|| "...".to_owned());
        let mut lines =
            vec![String::from("|"); 2 + self.rows.len().min(rows) + cut_rows.iter().len()];
        for (index, (name, kind)) in self.names.iter().zip(&self.types).enumerate().take(columns) {
            let values = self
                .cells(index)
                .take(rows)
                .map(cell)
                .chain(cut_rows.clone());
            let mut texts = std::iter::once(cell(name.clone()))
                .chain(values)
                .collect_vec();
            let width = texts.iter().map(|it| it.chars().count()).max().unwrap_or(0);
            texts.insert(1, "-".repeat(width));
            for (line, text) in lines.iter_mut().zip(texts) {
                let gap = " ".repeat(width - text.chars().count());
                line.push_str(&match *kind {
                    "Text" => format!(" {text}{gap} |"),
                    _ => format!(" {gap}{text} |"),
                });
            }
        }
        let cut_columns = if self.names.len() > columns {
            " ... |"
        } else {
            ""
        };
        Ok(lines
            .iter()
            .map(|line| format!("{line}{cut_columns}"))
            .join("\n"))
    }
}

impl Object for AgateTable {
    fn type_name(&self) -> &'static str {
        "a query's result"
    }

    fn text(&self) -> String {
        format!("<agate.Table {}>", Value::tuple(&*self.names))
    }

    fn attribute(&self, name: &str) -> Option<Value> {
        Some(match name {
            "columns" => self.columns(),
            "rows" => AgateSequence::mapped(Arc::default(), self.iter()?.collect()),
            "column_names" => Value::tuple(&*self.names),
            "column_types" => {
                Value::tuple(self.types.iter().map(|it| Value::from(*it)).collect_vec())
            }
            _ => return None,
        })
    }

    fn attributes(&self) -> Vec<String> {
        ["columns", "rows", "column_names", "column_types"]
            .map(str::to_owned)
            .into()
    }

    fn item(&self, key: &Value) -> Option<Value> {
        Some(self.row(self.rows.get(key.as_index(self.rows.len())?)?))
    }

    fn len(&self) -> Option<usize> {
        Some(self.rows.len())
    }

    fn iter(&self) -> Option<Iter> {
        let table = self.clone();
        Some(Box::new(
            (0_usize..).map_while(move |index| table.item(&index.into())),
        ))
    }

    fn methods(&self) -> &'static str {
        "print_table select exclude limit order_by distinct"
    }

    fn call_method(&self, _: &mut dyn Interpreter, name: &str, args: Args) -> Result<Value> {
        Ok(Value::object(match name {
            "print_table" => {
                let text = self.print(args)?;
                self.host.iter().for_each(|host| host.log(text.clone()));
                return Ok(Value::None);
            }
            "select" => self.select(&self.indexes(&args.bind(["key"])?[0])?),
            "exclude" => {
                let unwanted = self.indexes(&args.bind(["key"])?[0])?;
                self.select(
                    &(0..self.names.len())
                        .filter(|it| !unwanted.contains(it))
                        .collect_vec(),
                )
            }
            "limit" => {
                let [first, stop, step] = args.bind(["start_or_stop", "stop", "step"])?;
                let bounds = match stop.given() {
                    Some(_) => [first.or_none(), stop.or_none(), step.or_none()],
                    None => [Value::None, first.or_none(), step.or_none()],
                };
                self.with_rows(Value::list(0..self.rows.len()).slice(bounds)?.to_vec()?)
            }
            "order_by" => {
                let [key, reverse] = args.bind(["key", "reverse"])?;
                self.with_rows(sorted(self.keyed(&key)?, reverse.is_true())?)
            }
            _ => {
                let keyed = self.keyed(&args.bind(["key"])?[0])?.into_iter();
                self.with_rows(
                    keyed
                        .unique_by(|(key, _)| key.repr())
                        .map(|(_, index)| index),
                )
            }
        }))
    }
}

/// agate's `MappedSequence`, indexed by position or key: a row, a column, or a table's rows or columns.
struct AgateSequence {
    class: &'static str,
    /// Empty if it is indexed only by position.
    keys: Arc<[Value]>,
    values: Arc<[Value]>,
    /// A column's name and type.
    column: Option<(Value, &'static str)>,
}

impl AgateSequence {
    fn mapped(keys: Arc<[Value]>, values: Arc<[Value]>) -> Value {
        Value::object(Self {
            class: "MappedSequence",
            keys,
            values,
            column: None,
        })
    }
}

impl Object for AgateSequence {
    fn type_name(&self) -> &'static str {
        match self.class {
            "Row" => "the row",
            "Column" => "the column",
            _ => "the result",
        }
    }

    fn text(&self) -> String {
        let more = if self.values.len() > 5 { ", ..." } else { "" };
        let shown = self.values.iter().take(5).map(Value::repr).join(", ");
        format!("<agate.{}: ({shown}{more})>", self.class)
    }

    fn attribute(&self, name: &str) -> Option<Value> {
        let (column, kind) = self.column.as_ref()?;
        match name {
            "name" => Some(column.clone()),
            "data_type" => Some(Value::from(*kind)),
            _ => None,
        }
    }

    fn attributes(&self) -> Vec<String> {
        self.keys.iter().map(Value::to_string).collect()
    }

    fn item(&self, key: &Value) -> Option<Value> {
        let index = key.as_index(self.values.len());
        let index = index.or_else(|| self.keys.iter().position(|it| it.equals(key)))?;
        self.values.get(index).cloned()
    }

    fn pairs(&self) -> Option<Vec<(Value, Value)>> {
        Some(
            self.keys
                .iter()
                .cloned()
                .zip(self.values.iter().cloned())
                .collect(),
        )
    }

    fn len(&self) -> Option<usize> {
        Some(self.values.len())
    }

    fn iter(&self) -> Option<Iter> {
        let values = Arc::clone(&self.values);
        Some(Box::new(
            (0_usize..).map_while(move |index| values.get(index).cloned()),
        ))
    }

    fn equals(&self, other: &Value) -> bool {
        let theirs = other.to_vec().ok().filter(|_| other.len() == self.len());
        theirs.is_some_and(|theirs| self.values.iter().zip(&theirs).all(|(a, b)| a.equals(b)))
    }

    fn methods(&self) -> &'static str {
        match self.column {
            Some(_) => "values get values_distinct values_without_nulls values_sorted",
            None => "values get keys items dict",
        }
    }

    fn call_method(&self, _: &mut dyn Interpreter, name: &str, args: Args) -> Result<Value> {
        let (values, pairs) = (
            self.values.iter().cloned(),
            self.pairs().unwrap_or_default(),
        );
        Ok(match name {
            "get" => self.get_item(args)?,
            "keys" => Value::tuple(&*self.keys),
            "items" => Value::tuple(
                pairs
                    .into_iter()
                    .map(|it| Value::tuple([it.0, it.1]))
                    .collect_vec(),
            ),
            "dict" => {
                let entries = Entries::default();
                pairs
                    .into_iter()
                    .try_for_each(|(key, it)| entries.insert(key, it))?;
                Value::Dict(Arc::new(entries))
            }
            "values_distinct" => Value::tuple(Value::set(values.collect())?.to_vec()?),
            "values_without_nulls" => Value::tuple(values.filter(|it| !it.is_none()).collect_vec()),
            "values_sorted" => {
                let keyed = values.map(|it| (Value::tuple([it.is_none().into(), it.clone()]), it));
                sorted(keyed.collect(), false)?.into()
            }
            _ => Value::tuple(&*self.values),
        })
    }
}
