//! The named options of `read_parquet`, `read_csv` and `read_json`.

use datafusion::arrow::datatypes::DataType;
use datafusion::datasource::file_format::file_compression_type::FileCompressionType;

use super::format::Format;
use super::parser::{DatePattern, ValueFormats};
use super::same_name;
use crate::error::{Error, Result};
use crate::sql::{self, Literal};

const COMMON: &[&str] = &[
    "filename",
    "hive_partitioning",
    "hive_types",
    "union_by_name",
];
const TEXT: &[&str] = &[
    "auto_detect",
    "columns",
    "compression",
    "dateformat",
    "sample_size",
    "timestampformat",
    "types",
];
const CSV: &[&str] = &[
    "all_varchar",
    "allow_quoted_nulls",
    "decimal_separator",
    "delim",
    "escape",
    "header",
    "names",
    "null_padding",
    "nullstr",
    "quote",
    "skip",
];
const JSON: &[&str] = &["format"];

/// Column names with the types that the user gave them.
pub(super) type Declared = Vec<(String, DataType)>;

/// How much of the text files is read to infer their types.
#[derive(Debug, Default, Clone, Copy)]
pub(super) enum SampleSize {
    #[default]
    Default,
    Rows(u64),
    Everything,
}

#[derive(Debug, Default)]
pub(super) struct Options {
    /// The name of a column that holds each file's path.
    pub filename: Option<String>,
    pub hive_partitioning: Option<bool>,
    pub hive_types: Declared,
    pub union_by_name: bool,

    pub columns: Declared,
    pub types: Declared,
    pub compression: Option<FileCompressionType>,
    pub sample_size: SampleSize,
    pub formats: ValueFormats,

    pub all_varchar: bool,
    pub delim: Option<u8>,
    pub quote: Option<u8>,
    pub escape: Option<u8>,
    pub header: Option<bool>,
    pub skip: Option<u64>,
    pub names: Vec<String>,
    /// `types` given as a list, in the order of the columns.
    pub types_by_position: Vec<DataType>,
    pub nullstr: Vec<String>,
    pub null_padding: bool,
    /// `allow_quoted_nulls=false`: a quoted value is never NULL, and a blank row is a row.
    pub exact_nulls: bool,
}

impl Options {
    pub(super) fn parse(format: Format, given: &[(String, Literal)]) -> Result<Self> {
        let function = format.function();
        let mut known = match format {
            Format::Parquet => COMMON.to_vec(),
            Format::Csv => [COMMON, TEXT, CSV].concat(),
            Format::Json => [COMMON, TEXT, JSON].concat(),
        };
        known.sort_unstable();
        let mut options = Self {
            quote: Some(b'"'),
            nullstr: vec![String::new()],
            ..Self::default()
        };
        let mut auto_detect = true;
        for (name, value) in given {
            let option = canonical(name);
            if !known.contains(&option) {
                let known = known.join(", ");
                return Err(Error::Config(format!(
                    "{function} does not take the option `{name}`; it takes {known}"
                )));
            }
            match option {
                "auto_detect" => flag(value).map(|on| auto_detect = on),
                _ => options.set(option, value),
            }
            .map_err(|cause| Error::Config(format!("{function}: `{name}` {cause}")))?;
        }
        if !auto_detect {
            if options.columns.is_empty() {
                return Err(Error::Config(format!(
                    "{function}: `auto_detect=false` needs `columns`"
                )));
            }
            options.delim.get_or_insert(b',');
            options.header.get_or_insert(false);
            options.skip.get_or_insert(0);
        }
        if !options.columns.is_empty() {
            options.names = options.columns.iter().map(|it| it.0.clone()).collect();
        }
        Ok(options)
    }

    /// The type that the user gave to the column of this name and position.
    pub(super) fn declared(&self, name: &str, position: usize) -> Option<&DataType> {
        let mut named = self.types.iter().chain(&self.columns);
        let by_name = named.find_map(|(own, to)| same_name(own, name).then_some(to));
        by_name.or(self.types_by_position.get(position))
    }

    /// Whether `types` has an entry of this name.
    pub(super) fn names_type(&self, name: &str) -> bool {
        self.types.iter().any(|(own, _)| same_name(own, name))
    }

    fn set(&mut self, option: &str, value: &Literal) -> Result<(), String> {
        match (option, value) {
            ("filename", Literal::Text(name)) => self.filename = Some(name.clone()),
            ("filename", _) => self.filename = flag(value)?.then(|| "filename".into()),
            ("hive_partitioning", _) => self.hive_partitioning = Some(flag(value)?),
            ("hive_types", _) => self.hive_types = declared(value)?,
            ("union_by_name", _) => self.union_by_name = flag(value)?,
            ("columns", _) => self.columns = declared(value)?,
            ("types", Literal::List(types)) => {
                self.types_by_position = types.iter().map(data_type).collect::<Result<_, _>>()?;
            }
            ("types", _) => self.types = declared(value)?,
            ("compression", _) => {
                self.compression = match text(value)?.to_lowercase().as_str() {
                    "auto" | "auto_detect" => None,
                    "none" | "uncompressed" => Some(FileCompressionType::UNCOMPRESSED),
                    "gzip" => Some(FileCompressionType::GZIP),
                    "zstd" => Some(FileCompressionType::ZSTD),
                    _ => return Err("must be 'auto', 'none', 'gzip' or 'zstd'".into()),
                }
            }
            ("sample_size", Literal::Number(n)) if n == "-1" => {
                self.sample_size = SampleSize::Everything
            }
            ("sample_size", _) => self.sample_size = SampleSize::Rows(count(value)?),
            ("dateformat", _) => self.formats.date = Some(DatePattern::new(text(value)?)?),
            ("timestampformat", _) => {
                self.formats.timestamp = Some(DatePattern::new(text(value)?)?)
            }
            ("decimal_separator", _) => match text(value)? {
                "." => self.formats.decimal_comma = false,
                "," => self.formats.decimal_comma = true,
                _ => return Err("must be '.' or ','".into()),
            },
            ("all_varchar", _) => self.all_varchar = flag(value)?,
            ("delim", _) => self.delim = Some(character(value)?.ok_or("must not be empty")?),
            ("quote", _) => self.quote = character(value)?,
            ("escape", _) => self.escape = character(value)?,
            ("header", _) => self.header = Some(flag(value)?),
            ("skip", _) => self.skip = Some(count(value)?),
            ("names", _) => self.names = texts(value)?,
            ("nullstr", _) => self.nullstr = texts(value)?,
            ("allow_quoted_nulls", _) => self.exact_nulls = !flag(value)?,
            ("null_padding", _) => self.null_padding = flag(value)?,
            // The first character of a JSON file tells these apart without doubt.
            ("format", Literal::Text(layout))
                if ["auto", "array", "newline_delimited", "nd", "unstructured"]
                    .contains(&&*layout.to_lowercase()) => {}
            _ => {
                return Err(
                    "must be 'auto', 'array', 'newline_delimited' or 'unstructured'".into(),
                );
            }
        }
        Ok(())
    }
}

fn canonical(name: &str) -> &str {
    match name {
        "sep" | "delimiter" => "delim",
        "dtypes" | "column_types" => "types",
        "column_names" => "names",
        "date_format" => "dateformat",
        "timestamp_format" => "timestampformat",
        _ => name,
    }
}

fn flag(value: &Literal) -> Result<bool, String> {
    let word = match value {
        Literal::Bool(on) => return Ok(*on),
        Literal::Number(word) | Literal::Text(word) => word.to_ascii_lowercase(),
        _ => String::new(),
    };
    match word.as_str() {
        "1" | "true" => Ok(true),
        "0" | "false" => Ok(false),
        _ => Err("must be true or false".into()),
    }
}

fn count(value: &Literal) -> Result<u64, String> {
    match value {
        Literal::Number(number) => number.parse().ok(),
        _ => None,
    }
    .ok_or_else(|| "must be a whole number that is not negative".into())
}

fn text(value: &Literal) -> Result<&str, String> {
    match value {
        Literal::Text(text) => Ok(text),
        _ => Err("must be text in single quotes".into()),
    }
}

fn texts(value: &Literal) -> Result<Vec<String>, String> {
    match value {
        Literal::List(items) => items.iter().map(|it| Ok(text(it)?.into())).collect(),
        _ => Ok(vec![text(value)?.to_owned()]),
    }
}

fn character(value: &Literal) -> Result<Option<u8>, String> {
    match text(value)?.as_bytes() {
        [] => Ok(None),
        br"\t" => Ok(Some(b'\t')),
        [byte] if !matches!(byte, b'\n' | b'\r') => Ok(Some(*byte)),
        _ => Err("must be one ASCII character".into()),
    }
}

fn data_type(value: &Literal) -> Result<DataType, String> {
    let name = text(value)?;
    sql::data_type(name).map_err(|e| format!("has the type '{name}': {}", Error::from(e)))
}

fn declared(value: &Literal) -> Result<Declared, String> {
    match value {
        Literal::Struct(pairs) => pairs
            .iter()
            .map(|(name, ty)| Ok((name.clone(), data_type(ty)?)))
            .collect(),
        _ => Err("must look like {'id': 'bigint', 'zip': 'varchar'}".into()),
    }
}
