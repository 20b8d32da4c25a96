//! The query that reads the files back, with the model's values and types.

use datafusion::arrow::datatypes::{DataType, FieldRef, Fields};
use itertools::Itertools;

use super::folder::Holds;
use super::{Export, Format};
use crate::catalog::sql_type;
use crate::sql::{self, JSON, quote, quote_text};

/// Read options with which the user takes over the columns' names or types.
const OWN_TYPES: &str = "all_varchar auto_detect column_names column_types columns date_format dateformat \
    decimal_separator dtypes header hive_partitioning hive_types names skip timestamp_format timestampformat types";

impl Export {
    /// The query for the rows in the files, which were written from a model's `columns`.
    pub(super) fn reader(&self, columns: &Fields, holds: Holds) -> String {
        if holds == Holds::Nothing {
            return no_rows(columns);
        }
        let mut path = self.location.clone();
        if self.is_folder() {
            let partitions = "/*".repeat(self.partition_by.len());
            path = format!("{path}{partitions}/*.{}", self.extension());
        }
        let mut own = self.layout_options(columns);
        let mut casts = Vec::new();
        if !self.has_own_types() {
            let (keys, values): (Vec<_>, Vec<_>) = columns.iter().partition(|it| self.is_key(it));
            let keys = keys.iter().filter(|key| key.data_type().is_string());
            let keys = keys.map(|key| (key.name().as_str(), "varchar"));
            own.extend(types("hive_types", keys));
            // The first file may be from before the model had a column that `types` names.
            if self.format == Format::Csv && holds == Holds::Others {
                own.push(("union_by_name", "true".into()));
            }
            // Readers make up a name for a column whose own is blank or taken.
            let named = values.into_iter().map(|it| (self.read_name(it), it));
            let named = named.filter(|(name, _)| !name.is_empty());
            let named = named.unique_by(|(name, _)| name.to_lowercase());
            let read = named.filter_map(|(name, field)| {
                let (read_as, cast) = self.reading(field)?;
                // Older files may have had another type here.
                if cast.is_some() && holds == Holds::Others {
                    return None;
                }
                let column = quote(name);
                casts.extend(cast.map(|to| format!("cast({column} as {to}) as {column}")));
                Some((name, read_as))
            });
            own.extend(types("types", read));
        }
        // Of two values for an option, the later holds.
        let given = self.read_options.iter();
        let options = (own.into_iter()).chain(given.map(|it| (it.0.as_str(), it.1.clone())));
        let options = options
            .map(|(name, value)| format!(", {name} = {value}"))
            .join("");
        let casts = match casts.is_empty() {
            true => String::new(),
            false => format!(" replace ({})", casts.join(", ")),
        };
        format!(
            "select *{casts} from read_{}({}{options})",
            self.format.name(),
            quote_text(&path)
        )
    }

    fn has_own_types(&self) -> bool {
        self.read_options.iter().any(|(name, value)| {
            let is_default = name == "auto_detect" && value == "true";
            !is_default && OWN_TYPES.split(' ').any(|it| it.eq_ignore_ascii_case(name))
        })
    }

    fn is_key(&self, field: &FieldRef) -> bool {
        let mut keys = self.partition_by.iter();
        keys.any(|key| key.to_lowercase() == field.name().to_lowercase())
    }

    /// A CSV header loses the spaces around a name.
    fn read_name<'a>(&self, field: &'a FieldRef) -> &'a str {
        match self.format == Format::Csv && self.header {
            true => field.name().trim(),
            false => field.name(),
        }
    }

    /// The type as which a column of a text file is read, and the one to which it is then cast.
    /// A guess would turn the text `1.10` into a number, and an infinite date into text.
    fn reading(&self, field: &FieldRef) -> Option<(&'static str, Option<String>)> {
        let name = sql_type(field.data_type());
        Some(match field.data_type() {
            _ if self.format == Format::Parquet => return None,
            found if *found == JSON => ("json", None),
            found if found.is_string() => ("varchar", None),
            found if found.is_integer() && *found != DataType::UInt64 => ("bigint", None),
            found if found.is_nested() && self.format == Format::Csv => ("varchar", None),
            // A tuple's type has no spelling.
            _ if sql::data_type(&name).is_err() => return None,
            found if found.is_nested() => ("json", Some(name)),
            _ => ("varchar", Some(name)),
        })
    }

    /// The options that say how the files were written.
    fn layout_options(&self, columns: &Fields) -> Vec<(&'static str, String)> {
        let mut own = Vec::new();
        if self.format == Format::Csv {
            own.push(("header", self.header.to_string()));
            own.push(("skip", "0".into()));
            own.push(("delim", quote_text(&self.delimiter)));
            own.push(("quote", quote_text(&self.quote.to_string())));
            own.extend(
                self.escape
                    .map(|it| ("escape", quote_text(&it.to_string()))),
            );
            own.extend((!self.null.is_empty()).then(|| ("nullstr", quote_text(&self.null))));
            own.push(("allow_quoted_nulls", "false".into()));
            let written = columns
                .iter()
                .filter(|it| self.writes_partition_columns || !self.is_key(it));
            let names = written.map(|field| quote_text(field.name())).join(", ");
            own.extend((!self.header).then(|| ("names", format!("[{names}]"))));
        }
        let codec = (self.codec.as_ref()).filter(|_| self.format != Format::Parquet);
        own.extend(codec.map(|codec| ("compression", quote_text(codec))));
        own
    }
}

/// An option that gives columns their types, unless there are none.
fn types<'a>(
    option: &'static str,
    columns: impl Iterator<Item = (&'a str, &'static str)>,
) -> Option<(&'static str, String)> {
    let pairs = columns
        .map(|(name, to)| format!("{}: '{to}'", quote_text(name)))
        .join(", ");
    (!pairs.is_empty()).then(|| (option, format!("{{{pairs}}}")))
}

/// A query with these columns and no rows. Empty text files cannot give their types.
fn no_rows(columns: &Fields) -> String {
    let mut columns = columns.iter().map(|field| {
        let name = quote(field.name());
        format!("cast(null as {}) as {name}", sql_type(field.data_type()))
    });
    format!("select {} where false", columns.join(", "))
}
