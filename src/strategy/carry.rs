//! Keeps, in an updated row, the struct fields that the model no longer selects.

use std::sync::Arc;

use datafusion::arrow::array::{Array, ArrayRef, AsArray, BooleanArray, StructArray};
use datafusion::arrow::compute::nullif;
use datafusion::arrow::datatypes::DataType;
use datafusion::error::Result;
use datafusion::logical_expr::{
    ColumnarValue, Expr, ScalarFunctionArgs, ScalarUDF, ScalarUDFImpl, Signature, Volatility,
};

use crate::delta::find_field;

/// Whether a struct of the type `selected` lacks some field of `stored`, at any depth outside lists.
pub(super) fn lacks_fields(selected: &DataType, stored: &DataType) -> bool {
    let (DataType::Struct(selected), DataType::Struct(stored)) = (selected, stored) else {
        return false;
    };
    stored.iter().any(|field| {
        find_field(selected, field.name())
            .is_none_or(|(_, own)| lacks_fields(own.data_type(), field.data_type()))
    })
}

/// The struct `new`, with the fields that the type `selected` lacks taken from `old`.
pub(super) fn with_stored_fields(new: Expr, old: Expr, selected: DataType) -> Expr {
    CarryFields::function(selected).call(vec![new, old])
}

#[derive(Debug, PartialEq, Eq, Hash)]
pub(crate) struct CarryFields {
    pub selected: DataType,
    signature: Signature,
}

impl CarryFields {
    pub fn function(selected: DataType) -> ScalarUDF {
        let signature = Signature::any(2, Volatility::Immutable);
        ScalarUDF::new_from_impl(Self {
            selected,
            signature,
        })
    }
}

impl ScalarUDFImpl for CarryFields {
    fn name(&self) -> &str {
        "carry_fields"
    }

    fn signature(&self) -> &Signature {
        &self.signature
    }

    fn return_type(&self, arguments: &[DataType]) -> Result<DataType> {
        Ok(arguments[0].clone())
    }

    fn invoke_with_args(&self, call: ScalarFunctionArgs) -> Result<ColumnarValue> {
        let (new, old) = (
            call.args[0].to_array(call.number_rows)?,
            call.args[1].to_array(call.number_rows)?,
        );
        Ok(carry(&new, &old, &self.selected)?.into())
    }
}

fn carry(new: &ArrayRef, old: &ArrayRef, selected: &DataType) -> Result<ArrayRef> {
    let (Some(new), Some(old), DataType::Struct(selected)) =
        (new.as_struct_opt(), old.as_struct_opt(), selected)
    else {
        return Ok(new.clone());
    };
    let absent: BooleanArray = (0..old.len()).map(|row| Some(old.is_null(row))).collect();
    let members = new
        .fields()
        .iter()
        .zip(new.columns())
        .zip(old.columns())
        .map(|((field, new), old)| {
            let old = nullif(old, &absent)?;
            find_field(selected, field.name()).map_or(Ok(old.clone()), |(_, own)| {
                carry(new, &old, own.data_type())
            })
        });
    Ok(Arc::new(StructArray::try_new(
        new.fields().clone(),
        members.collect::<Result<_>>()?,
        new.nulls().cloned(),
    )?))
}
