//! Results of functions that take a list of names and give a field for each.

use datafusion::arrow::array::{ListArray, StructArray};
use datafusion::arrow::datatypes::{Field, Fields};
use datafusion::common::internal_err;

use super::prelude::*;

/// A struct of `values`, which is NULL where `subject` is.
pub(super) fn record(names: &[String], values: Vec<Typed>, subject: Expr) -> Result<Expr> {
    let fields = fields(names, values.iter().map(|value| value.data_type.clone()))?;
    let returns = DataType::Struct(fields.clone());
    let kernel = Kernel::over_arrays("named_results", returns, move |args| {
        let nulls = args[0].logical_nulls();
        let columns = args[1..].to_vec();
        struct_array(fields.clone(), columns, nulls)
    });
    let values = values.into_iter().map(|value| value.expr);
    Ok(kernel.call([subject].into_iter().chain(values).collect_vec()))
}

/// A list of structs, from lists of text that have the same length in each row.
pub(super) fn records(names: &[String], lists: Vec<Expr>) -> Result<Expr> {
    let fields = fields(names, names.iter().map(|_| TEXT))?;
    let item = Arc::new(Field::new_list_field(
        DataType::Struct(fields.clone()),
        true,
    ));
    let returns = DataType::List(Arc::clone(&item));
    let kernel = Kernel::over_arrays("named_results", returns, move |args| {
        let lists = args.iter().map(|list| list.as_list::<i32>());
        let first = args[0].as_list::<i32>();
        if lists
            .clone()
            .any(|list| list.value_offsets() != first.value_offsets())
        {
            return internal_err!("the lists of named results are not aligned");
        }
        let columns = lists.map(|list| Arc::clone(list.values())).collect();
        Ok(Arc::new(ListArray::try_new(
            Arc::clone(&item),
            first.offsets().clone(),
            Arc::new(StructArray::try_new(fields.clone(), columns, None)?),
            first.nulls().cloned(),
        )?))
    });
    Ok(kernel.call(lists))
}

fn fields(names: &[String], types: impl Iterator<Item = DataType>) -> Result<Fields> {
    if let Some(name) = names
        .iter()
        .duplicates_by(|name| name.to_lowercase())
        .next()
    {
        return plan_err!("the name '{name}' is in the list twice");
    }
    let fields = names.iter().zip(types);
    Ok(fields
        .map(|(name, found)| Field::new(name, found, true))
        .collect())
}
