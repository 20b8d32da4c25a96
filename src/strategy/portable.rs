//! The strategies' own functions as plain data, from which another process makes them again.

use datafusion::arrow::datatypes::{DataType, Field};
use datafusion::logical_expr::ScalarUDF;
use serde::{Deserialize, Serialize};

use super::carry::CarryFields;
use crate::exec::conform::ExactCast;

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum PortableFunction {
    ExactCast(Field),
    CarryFields(DataType),
    RowHash,
}

impl PortableFunction {
    pub fn of(function: &ScalarUDF) -> Option<Self> {
        if let Some(cast) = function.inner().downcast_ref::<ExactCast>() {
            return Some(Self::ExactCast(cast.column.clone()));
        }
        if let Some(carry) = function.inner().downcast_ref::<CarryFields>() {
            return Some(Self::CarryFields(carry.selected.clone()));
        }
        (*function == crate::exec::row_hash::function()).then_some(Self::RowHash)
    }

    pub fn function(self) -> ScalarUDF {
        match self {
            Self::ExactCast(column) => ExactCast::function(column),
            Self::CarryFields(selected) => CarryFields::function(selected),
            Self::RowHash => crate::exec::row_hash::function(),
        }
    }
}
