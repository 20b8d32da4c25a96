//! Rows as one JSON array of objects.

use std::collections::HashSet;
use std::io::Write;

use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::datatypes::{FieldRef, Schema};
use itertools::Itertools;

use super::rows::{PrintError, Printer};

#[derive(Clone)]
pub(super) struct JsonPrinter {
    /// Each column's `"name":`.
    keys: Vec<String>,
    has_rows: bool,
}

impl JsonPrinter {
    pub(super) fn new(schema: &Schema) -> Self {
        // A join can give two columns one name, and most readers would keep only one of them.
        let mut taken = HashSet::new();
        let key = |field: &FieldRef| {
            let mut name = field.name().clone();
            for repeat in 1.. {
                if taken.insert(name.clone()) {
                    break;
                }
                name = format!("{}_{repeat}", field.name());
            }
            format!("{}:", serde_json::Value::String(name))
        };
        Self {
            keys: schema.fields().iter().map(key).collect(),
            has_rows: false,
        }
    }
}

impl Printer for JsonPrinter {
    fn batch(&mut self, batch: &RecordBatch, out: &mut dyn Write) -> Result<(), PrintError> {
        let columns = batch.columns().iter().map(accrete::to_json);
        let columns: Vec<_> = columns.try_collect().map_err(accrete::Error::from)?;
        let mut text = Vec::new();
        for row in 0..batch.num_rows() {
            text.extend(if self.has_rows { ",\n{" } else { "[{" }.as_bytes());
            self.has_rows = true;
            for (index, (key, column)) in self.keys.iter().zip(&columns).enumerate() {
                if index > 0 {
                    text.push(b',');
                }
                text.extend(key.as_bytes());
                text.extend(column.value(row).as_bytes());
            }
            text.push(b'}');
        }
        Ok(out.write_all(&text)?)
    }

    fn finish(&mut self, out: &mut dyn Write) -> Result<(), PrintError> {
        Ok(writeln!(out, "{}", if self.has_rows { "]" } else { "[]" })?)
    }

    fn fork(&self) -> Option<Box<dyn Printer>> {
        self.has_rows.then(|| Box::new(self.clone()) as _)
    }
}
