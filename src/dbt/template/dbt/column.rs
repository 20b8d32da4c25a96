//! What `adapter.get_columns_in_relation` and `api.Column` give.

use crate::ColumnInfo;
use crate::dbt::template::python::{Args, Interpreter, Module, Object, Result, Value, fail};
use crate::sql::quote;
use datafusion::arrow::datatypes::DataType;
use itertools::Itertools;

const STRINGS: [&str; 4] = ["text", "character varying", "character", "varchar"];
const FLOATS: [&str; 5] = ["real", "float", "float4", "float8", "double"];
const NUMERICS: [&str; 2] = ["numeric", "decimal"];
const INTEGERS: [&str; 17] = [
    "tinyint",
    "smallint",
    "integer",
    "bigint",
    "hugeint",
    "utinyint",
    "usmallint",
    "uinteger",
    "ubigint",
    "int1",
    "int2",
    "int4",
    "int8",
    "short",
    "int",
    "signed",
    "long",
];

/// The parameters of dbt's `Column`, in order.
const PARAMETERS: [&str; 5] = [
    "column",
    "dtype",
    "char_size",
    "numeric_precision",
    "numeric_scale",
];

#[derive(Clone, Default)]
struct ColumnObject {
    name: String,
    dtype: String,
    char_size: Option<i64>,
    precision: Option<i64>,
    scale: Option<i64>,
    /// The fields of a struct.
    fields: Vec<ColumnObject>,
}

pub(super) fn list(columns: &[ColumnInfo]) -> Value {
    let column =
        |it: &ColumnInfo| ColumnObject::typed(&it.name, it.sql_type.clone(), &it.data_type);
    Value::list(columns.iter().map(column).map(Value::object))
}

fn numeric_type(dtype: &str, precision: Option<i64>, scale: Option<i64>) -> String {
    match precision.zip(scale) {
        Some((precision, scale)) => format!("{dtype}({precision},{scale})"),
        None => dtype.to_owned(),
    }
}

fn translate_type(dtype: &str) -> &str {
    if dtype.eq_ignore_ascii_case("string") {
        "TEXT"
    } else {
        dtype
    }
}

impl ColumnObject {
    fn new(name: &str, dtype: &str) -> Self {
        Self {
            name: name.to_owned(),
            dtype: dtype.to_owned(),
            ..Self::default()
        }
    }

    fn typed(name: &str, dtype: String, data_type: &DataType) -> Self {
        let fields = match data_type {
            DataType::Struct(fields) => &fields[..],
            _ => &[],
        };
        let fields = fields.iter().map(|field| {
            let data_type = field.data_type();
            Self::typed(field.name(), crate::catalog::sql_type(data_type), data_type)
        });
        Self {
            fields: fields.collect(),
            ..Self::new(name, &dtype)
        }
    }

    fn is(&self, types: &[&str]) -> bool {
        types.iter().any(|it| self.dtype.eq_ignore_ascii_case(it))
    }

    /// dbt assumes a length of 256 for text that has none.
    fn string_size(&self) -> i64 {
        self.char_size
            .filter(|_| self.dtype != "text")
            .unwrap_or(256)
    }

    fn data_type(&self) -> String {
        match () {
            () if self.is(&STRINGS) => format!("character varying({})", self.string_size()),
            () if self.is(&NUMERICS) => numeric_type(&self.dtype, self.precision, self.scale),
            () => self.dtype.clone(),
        }
    }

    /// Itself, or for a struct each field within it, by its path.
    fn flatten(&self) -> Vec<Self> {
        if self.fields.is_empty() {
            return vec![self.clone()];
        }
        let leaves = self.fields.iter().flat_map(Self::flatten);
        (leaves.map(|it| Self::new(&format!("{}.{}", self.name, it.name), &it.dtype))).collect()
    }
}

impl Object for ColumnObject {
    fn type_name(&self) -> &'static str {
        "a column"
    }

    fn text(&self) -> String {
        let names = PARAMETERS.into_iter().chain(["fields"]);
        let mut shown = names.map(|it| format!("{it}={}", Value::from(self.attribute(it)).repr()));
        format!("DuckDBColumn({})", shown.join(", "))
    }

    fn attribute(&self, name: &str) -> Option<Value> {
        Some(match name {
            "name" | "column" => self.name.as_str().into(),
            "quoted" => quote(&self.name).into(),
            "dtype" => self.dtype.as_str().into(),
            "data_type" | "expanded_data_type" => self.data_type().into(),
            "char_size" => self.char_size.into(),
            "numeric_precision" => self.precision.into(),
            "numeric_scale" => self.scale.into(),
            "fields" => Value::list(self.fields.iter().cloned().map(Value::object)),
            _ => return None,
        })
    }

    fn attributes(&self) -> Vec<String> {
        let names = "name column quoted dtype data_type char_size numeric_precision numeric_scale";
        names.split(' ').map(str::to_owned).collect()
    }

    fn equals(&self, other: &Value) -> bool {
        (other.downcast::<Self>()).is_some_and(|other| other.text() == self.text())
    }

    fn methods(&self) -> &'static str {
        "is_string is_number is_integer is_float is_numeric is_struct string_size can_expand_to \
         literal flatten string_type numeric_type translate_type"
    }

    fn call_method(&self, run: &mut dyn Interpreter, name: &str, args: Args) -> Result<Value> {
        Ok(match name {
            "is_string" => self.is(&STRINGS).into(),
            "is_integer" => self.is(&INTEGERS).into(),
            "is_float" => self.is(&FLOATS).into(),
            "is_numeric" => self.is(&NUMERICS).into(),
            "is_number" => (self.is(&INTEGERS) || self.is(&FLOATS) || self.is(&NUMERICS)).into(),
            "is_struct" => self.dtype.to_lowercase().starts_with("struct").into(),
            "string_size" if self.is(&STRINGS) => self.string_size().into(),
            "string_size" => return fail(format!("the column `{}` holds no text", self.name)),
            "can_expand_to" => {
                let other = args.one("other_column")?;
                let other = other
                    .downcast::<Self>()
                    .filter(|it| it.is(&STRINGS) && self.is(&STRINGS));
                other
                    .is_some_and(|it| it.string_size() > self.string_size())
                    .into()
            }
            "literal" => format!("{}::{}", args.one("value")?, self.data_type()).into(),
            "flatten" => Value::list(self.flatten().into_iter().map(Value::object)),
            _ => call_class(run, name, args)?,
        })
    }
}

/// `api.Column`.
pub(super) fn class() -> Value {
    Value::object(Module {
        functions: "create from_description string_type numeric_type translate_type",
        call: call_class,
        constant: |_| None,
        constructor: Some("new"),
    })
}

fn call_class(_: &mut dyn Interpreter, name: &str, args: Args) -> Result<Value> {
    let size = |value: Option<&Value>| value?.to_string().trim().parse().ok();
    Ok(match name {
        "translate_type" => translate_type(args.bind(["dtype"])?[0].text()?).into(),
        "string_type" => format!("character varying({})", args.one("size")?).into(),
        "numeric_type" => {
            let [dtype, precision, scale] = args.bind(["dtype", "precision", "scale"])?;
            numeric_type(dtype.text()?, size(precision.given()), size(scale.given())).into()
        }
        "create" => {
            let [name, dtype] = args.bind(["name", "label_or_dtype"])?;
            Value::object(ColumnObject::new(
                name.text()?,
                translate_type(dtype.text()?),
            ))
        }
        "from_description" => {
            let [name, described] = args.bind(["name", "raw_data_type"])?;
            let mut parts = described.text()?.split(['(', ',', ')']);
            let mut column = ColumnObject::new(name.text()?, parts.next().unwrap_or_default());
            let sizes: Vec<i64> = parts.filter_map(|it| it.trim().parse().ok()).collect();
            match sizes[..] {
                [size] => column.char_size = Some(size),
                [precision, scale] => {
                    (column.precision, column.scale) = (Some(precision), Some(scale))
                }
                _ => {}
            }
            Value::object(column)
        }
        _ => {
            let [name, dtype, char_size, precision, scale] = args.bind(PARAMETERS)?;
            Value::object(ColumnObject {
                char_size: size(char_size.given()),
                precision: size(precision.given()),
                scale: size(scale.given()),
                ..ColumnObject::new(name.text()?, dtype.text()?)
            })
        }
    })
}
