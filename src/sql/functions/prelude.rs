//! What most files of functions import.

pub(super) use std::sync::Arc;

pub(super) use datafusion::arrow::array::{Array, ArrayRef, AsArray};
pub(super) use datafusion::arrow::datatypes::DataType;
pub(super) use datafusion::common::{
    Result, ScalarValue, exec_datafusion_err, exec_err, plan_datafusion_err, plan_err,
};
pub(super) use datafusion::logical_expr::{Expr, lit};
pub(super) use itertools::Itertools;

pub(super) use super::cast::{convert, implicit};
pub(super) use super::convert::{self, OnFailure};
pub(super) use super::id::FunctionId;
pub(super) use super::kernel::Kernel;
pub(super) use super::record::struct_array;
pub(super) use super::rows::{Cell, Nulls, Row, TextBuffer};
pub(super) use super::{Typed, bind, constant, take};
pub(super) use crate::sql::errors::unsupported_err;
pub(super) use crate::sql::types::{
    self, HUGEINT, INTERVAL, TEXT, TIME, TIMESTAMP, is_instant, is_interval, is_time, is_whole,
    is_zoned,
};
