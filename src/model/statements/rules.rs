//! The defaults and constraints of `create table`, which the table keeps and each statement obeys.

use datafusion::common::DFSchema;
use datafusion::logical_expr::{Expr, LogicalPlan, LogicalPlanBuilder, ident};
use itertools::Itertools;

use crate::error::{Error, Result};
use crate::sql::statement::Rules;
use crate::strategy::{Planner, repeated_key};
use crate::table::{Staged, TableVersion, find_field};

const SETTING: &str = "rules";

pub(super) async fn record(rules: &Rules, staged: &mut Staged, planner: &Planner) -> Result<()> {
    if *rules == Rules::default() {
        return Ok(());
    }
    for (_, value) in &rules.defaults {
        planner
            .expr("the default", value, &DFSchema::empty())
            .await?;
    }
    let mut keys = rules.unique.iter().flatten();
    if let Some(name) = keys.find(|name| find_field(staged.schema().fields(), name).is_none()) {
        return Err(Error::Config(format!(
            "the key names \"{name}\", which is not a column"
        )));
    }
    let text = serde_json::to_string(rules).map_err(Error::external)?;
    staged.pin(SETTING, Some(text))
}

pub(super) fn of(table: &TableVersion) -> Result<Rules> {
    let rules = table.pinned(SETTING).map(serde_json::from_str::<Rules>);
    Ok(rules
        .transpose()
        .map_err(Error::external)?
        .unwrap_or_default())
}

/// Refuses a table whose `rows` break a constraint. A key with a NULL in it repeats no other.
pub(super) async fn check(rules: &Rules, rows: LogicalPlan, planner: &Planner) -> Result<()> {
    let column = |name: &str| Some(ident(find_field(rows.schema().fields(), name)?.1.name()));
    let those = |condition: Expr| LogicalPlanBuilder::new(rows.clone()).filter(condition);
    for name in &rules.not_null {
        if let Some(value) = column(name) {
            let nulls = those(value.is_null())?.limit(0, Some(1))?.build()?;
            if planner.collect(nulls).await?.num_rows() > 0 {
                return Err(Error::Column {
                    column: name.clone(),
                    cause: "is declared NOT NULL, and would get a NULL".into(),
                });
            }
        }
    }
    for names in &rules.unique {
        let key: Vec<_> = names.iter().filter_map(|name| column(name)).collect();
        let whole = key.iter().cloned().map(Expr::is_not_null).reduce(Expr::and);
        if let Some(whole) = whole.filter(|_| key.len() == names.len())
            && let Some(values) = repeated_key(planner, those(whole)?.build()?, key).await?
        {
            let parts = names.iter().zip(values);
            let key = parts
                .map(|(name, value)| format!("{name} = {value}"))
                .join(", ");
            return Err(Error::Rows(format!(
                "the table's key is declared unique, and two rows would have {key}"
            )));
        }
    }
    Ok(())
}
