//! `unnest` in the select list.

use std::collections::HashMap;
use std::sync::Arc;

use datafusion::arrow::datatypes::DataType;
use datafusion::common::{self, NullHandling, Result, UnnestOptions};
use datafusion::logical_expr::LogicalPlan;
use datafusion::sql::sqlparser::ast::{
    Expr as Sql, FunctionArg, FunctionArgExpr, FunctionArguments, Value,
};
use datafusion::sql::sqlparser::tokenizer::Span;
use itertools::Itertools;

use super::scope::Column;
use super::{Planner, nodes};
use crate::sql::functions::Typed;
use crate::sql::functions::cast::convert;
use crate::sql::names::same;
use crate::sql::syntax::{self, call};
use crate::sql::{errors, types};

pub(super) fn is_unnest(sql: &Sql) -> bool {
    syntax::called(sql) == Some("unnest")
}

/// A call of `unnest`, rewritten as one call for each level of lists.
struct BoundUnnest {
    value: Sql,
    /// How many levels of structs are still to be spread over columns.
    struct_levels: usize,
}

impl Planner<'_> {
    /// Binds a call within an expression, where it must give one column.
    pub(super) fn bind_unnest(&mut self, args: Vec<FunctionArg>, span: Span) -> Result<Sql> {
        let opened = self.bind_unnest_call(args, span)?;
        if opened.struct_levels > 0 {
            let message = "unnest of a struct gives several columns, so it must stand alone";
            return Err(errors::at(span, message));
        }
        Ok(opened.value)
    }

    /// The columns of a select item that unnests a struct.
    pub(super) fn unnest_struct(&mut self, item: &Sql) -> Result<Option<Vec<Column>>> {
        let (Sql::Function(function), Some("unnest" | "unlist")) = (item, syntax::called(item))
        else {
            return Ok(None);
        };
        let FunctionArguments::List(list) = &function.args else {
            return Ok(None);
        };
        let opened =
            self.bind_unnest_call(list.args.clone(), syntax::span_of(&mut item.clone()))?;
        self.expand_struct(&opened.value, opened.struct_levels)
    }

    fn expand_struct(&mut self, value: &Sql, levels: usize) -> Result<Option<Vec<Column>>> {
        if levels == 0 {
            return Ok(None);
        }
        let Some(fields) = self.fields(value)? else {
            return Ok(None);
        };
        let mut columns = Vec::new();
        for field in fields {
            let inner = self.expand_struct(&field.value, levels - 1)?;
            columns.extend(inner.unwrap_or_else(|| vec![field]));
        }
        Ok(Some(columns))
    }

    /// Binds the arguments, and writes one `unnest` for each level of lists that they ask for.
    fn bind_unnest_call(&mut self, args: Vec<FunctionArg>, span: Span) -> Result<BoundUnnest> {
        let usage = || {
            let usage = "unnest takes a list or a struct, and recursive := true or max_depth := n";
            errors::at(span, usage)
        };
        let mut args = args.into_iter();
        let Some(FunctionArg::Unnamed(FunctionArgExpr::Expr(value))) = args.next() else {
            return Err(usage());
        };
        let (mut recursive, mut max_depth) = (false, None);
        for arg in args {
            let FunctionArg::Named {
                name,
                arg: FunctionArgExpr::Expr(setting),
                ..
            } = arg
            else {
                return Err(usage());
            };
            match (syntax::as_number(&setting), &setting) {
                (Some(depth @ 1..), _) if same(&name.value, "max_depth") => max_depth = Some(depth),
                (_, Sql::Value(flag))
                    if let (Value::Boolean(flag), true) =
                        (&flag.value, same(&name.value, "recursive")) =>
                {
                    recursive = *flag;
                }
                _ => return Err(usage()),
            }
        }
        let mut levels = max_depth.unwrap_or(if recursive { usize::MAX } else { 1 });
        let mut value = self.bind(value)?;
        let mut found = self.type_of(&value)?;
        if !matches!(found, DataType::Struct(_)) && item_type(&found).is_none() {
            let message = format!(
                "unnest takes a list or a struct, not {}",
                types::name(&found)
            );
            return Err(errors::at(span, message));
        }
        while let Some(item) = item_type(&found).filter(|_| levels > 0) {
            value = call("unnest", [value]);
            levels = if item.is_null() { 0 } else { levels - 1 };
            found = item;
        }
        let is_struct = matches!(found, DataType::Struct(_));
        Ok(BoundUnnest {
            value,
            struct_levels: if is_struct { levels } else { 0 },
        })
    }

    /// Repeats each row for the items of the lists that are unnested `later`, side by side, and puts
    /// placeholders in their place. With `keep_empty`, a row that has no items stays, with NULLs.
    pub(super) fn unnest(
        &mut self,
        plan: LogicalPlan,
        later: Vec<&mut Sql>,
        keep_empty: bool,
    ) -> Result<LogicalPlan> {
        let calls = later
            .into_iter()
            .flat_map(|sql| syntax::find(sql, &is_unnest));
        let calls = calls.collect_vec();
        if calls.is_empty() {
            return Ok(plan);
        }
        let distinct = Vec::from_iter(calls.iter().map(|call| (**call).clone()).unique());
        let lists = distinct.iter().flat_map(syntax::arguments);
        let mut lists = lists.cloned().collect_vec();
        let mut plan = self.unnest(plan, lists.iter_mut().collect(), keep_empty)?;
        let (mut exprs, mut columns, mut items) = (Vec::new(), Vec::new(), HashMap::new());
        for (call, mut list) in distinct.into_iter().zip(lists) {
            let span = syntax::span_of(&mut list);
            let list = self.evaluate(&mut plan, list)?;
            let Some(data_type) = item_type(&list.data_type) else {
                let message = format!("unnest takes a list, not {}", types::name(&list.data_type));
                return Err(errors::at(span, message));
            };
            // Arrow cannot take items from a list that has no type.
            let data_type = if data_type.is_null() {
                DataType::Int32
            } else {
                data_type
            };
            let name = self.names.fresh("item");
            let wanted = match &list.data_type {
                DataType::List(item) => {
                    let item = item.as_ref().clone().with_data_type(data_type.clone());
                    DataType::List(Arc::new(item))
                }
                _ => DataType::new_list(data_type.clone(), true),
            };
            exprs.push(convert(list, &wanted).alias(&name));
            let expr = nodes::column(&name);
            items.insert(call, self.placeholder(Typed { expr, data_type }));
            columns.push(common::Column::new_unqualified(name));
        }
        for call in calls {
            if let Some(item) = items.get(call) {
                *call = item.clone();
            }
        }
        let options = UnnestOptions::new().with_null_handling(match keep_empty {
            true => NullHandling::PreserveAndExpandEmpty,
            false => NullHandling::Drop,
        });
        nodes::unnest(nodes::extend(plan, exprs)?, columns, options)
    }
}

fn item_type(list: &DataType) -> Option<DataType> {
    match list {
        DataType::List(item) | DataType::LargeList(item) | DataType::FixedSizeList(item, _) => {
            Some(item.data_type().clone())
        }
        DataType::Null => Some(DataType::Null),
        _ => None,
    }
}
