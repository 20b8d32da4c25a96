//! Compares a maintained table's state tables with what its inputs give.

use async_trait::async_trait;
use datafusion::arrow::datatypes::DataType;
use datafusion::functions_window::expr_fn::row_number;
use datafusion::logical_expr::{Expr, LogicalPlanBuilder, cast, ident, lit};
use futures::future::BoxFuture;
use parking_lot::Mutex;

use super::attempt::Attempt;
use crate::drift::Comparison;
use crate::error::Result;
use crate::exec::{Planner, conform};
use crate::ivm::StateCheck;
use crate::scan::{FILE, ROW};
use crate::strategy::{Auto, Change, Increment, InputChange, RebuildReason, Strategy, WriteMode};

impl Attempt {
    /// Says what is wrong with the table's state. That can be known only while its inputs are as its last run saw them.
    pub fn audit_state(&self) -> BoxFuture<'_, Result<Vec<String>>> {
        Box::pin(async move {
            // Nothing is written, so no history is at stake.
            let (mut attempt, audit) = (self.clone(), StateAudit::default());
            attempt.allow_deletes = true;
            let decision = attempt.decide(&audit, true).await?;
            let mut faults = audit.0.into_inner();
            if let Some(RebuildReason::RefreshFailed { cause }) = decision.change.rebuild {
                faults.push(format!("it cannot be read: {cause}"));
            }
            Ok(faults)
        })
    }
}

/// Stands in for [`Auto`], to be given its state.
#[derive(Debug, Default)]
struct StateAudit(Mutex<Vec<String>>);

#[async_trait]
impl Strategy for StateAudit {
    fn name(&self) -> &str {
        Auto.name()
    }

    fn write_mode(&self) -> WriteMode {
        WriteMode::Mirror
    }

    async fn plan(&self, increment: &Increment) -> Result<Change> {
        *self.0.lock() = faults(increment).await?;
        Ok(Change::no_op())
    }
}

fn faults(increment: &Increment) -> BoxFuture<'_, Result<Vec<String>>> {
    Box::pin(async move {
        let (planner, mut faults) = (increment.planner(), Vec::new());
        let Some(last) = (increment.last_run.as_ref()).filter(|it| !it.state_tables.is_empty())
        else {
            return Ok(faults);
        };
        let inputs = increment.input_changes().await?;
        if !inputs.is_ok_and(|all| all.iter().all(InputChange::is_empty)) {
            return Ok(faults);
        }
        let (query, state) = (increment.selected.clone(), last.state.as_ref());
        for check in Auto::state_checks(planner, query, last.file_sizes, state, &last.state_tables)?
        {
            let name = check.name.clone();
            match rows_that_differ(planner, check).await? {
                0 => {}
                rows => faults.push(format!("that of the {name} differs in {rows} of its rows")),
            }
        }
        Ok(faults)
    })
}

async fn rows_that_differ(planner: &Planner, check: StateCheck) -> Result<u64> {
    // The two plans have the same columns by position.
    let numbered = |rows| {
        let rows = LogicalPlanBuilder::new(rows);
        let columns = rows.schema().iter().map(Expr::from).collect::<Vec<_>>();
        rows.project(crate::exec::numbered(columns))?.build()
    };
    let (expected, stored) = (numbered(check.expected)?, numbered(check.stored)?);
    let schema = stored.schema().as_arrow().clone();
    let columns = || schema.fields().iter();
    // A comparison tells stored rows apart by their addresses.
    let address = [
        lit(0_u32).alias(FILE),
        cast(ident(ROW), DataType::UInt64).alias(ROW),
    ];
    let stored = LogicalPlanBuilder::new(stored)
        .window([row_number().alias(ROW)])?
        .project(columns().map(|it| ident(it.name())).chain(address))?;
    let stored = planner.evaluate(stored.build()?).await?.plan();
    let rebuilt = conform(expected.clone(), &schema)?;
    let drift = Comparison::new(planner, &expected, rebuilt, stored).run();
    Ok(drift.await?.rows_that_differ())
}
