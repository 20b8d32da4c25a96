//! Runs a model's query over given rows, and compares what it gives with the expected rows.

mod diff;
mod fixture;

use std::collections::HashMap;
use std::sync::Arc;

use futures::future::BoxFuture;
use itertools::Itertools;

use self::fixture::Columns;
use super::task::{NodeRun, subquery};
use super::{NodeResult, Status, seed};
use crate::Connection;
use crate::catalog::sql_type;
use crate::dbt::project::{Fixture, Node, NodeId, NodeKind, RenderOptions, Resource, UnitTestNode};
use crate::dbt::template::Overrides;
use crate::error::{Error, Result};
use crate::sql::quote;

/// The columns that a snapshot adds to those of its query.
const SNAPSHOT_COLUMNS: [(&str, &str); 4] = [
    ("dbt_scd_id", "VARCHAR"),
    ("dbt_updated_at", "TIMESTAMP"),
    ("dbt_valid_from", "TIMESTAMP"),
    ("dbt_valid_to", "TIMESTAMP"),
];

pub(super) async fn run(job: &NodeRun, test: &UnitTestNode) -> Result<NodeResult> {
    let nodes = &job.manifest().graph.nodes;
    let mut input_columns = InputColumns {
        job,
        test,
        connection: job.task.connection().trial(true),
        known: HashMap::new(),
    };
    let mut given = HashMap::new();
    for input in &test.given {
        let sql = match &input.rows {
            Fixture::Sql(sql) => subquery(sql),
            Fixture::Rows(rows) => fixture::query(&input_columns.of(input.input).await?, rows)
                .map_err(|cause| {
                    Error::Config(format!(
                        "in the rows given for {}, {cause}",
                        call(&nodes[input.input])
                    ))
                })?,
        };
        given.insert(input.input, sql);
    }
    let rendering = input_columns.rendering(test.model, given, test.overrides.clone());
    let model = &nodes[test.model];
    let within = |cause: Error| cause.within(model.path.clone());
    let sql = job.compile(test.model, rendering)?.sql;
    let selected = input_columns.describe(&sql).await.map_err(within)?;
    let in_expect = |cause| Error::Config(format!("under `expect`, {cause}"));
    let (compared, expected) = match &test.expect {
        Fixture::Sql(expected) => {
            let columns = input_columns.describe(expected).await?;
            let compared = fixture::among(&selected, columns.iter().map(|(name, _)| name));
            (compared.map_err(in_expect)?, subquery(expected))
        }
        Fixture::Rows(rows) => {
            let named = fixture::among(&selected, rows.iter().flat_map(|row| row.keys()));
            let named = Some(named.map_err(in_expect)?).filter(|named| !named.is_empty());
            let compared = named.unwrap_or(selected);
            let expected = fixture::query(&compared, rows).map_err(in_expect)?;
            (compared, expected)
        }
    };
    // The union gives both sides the same types.
    let list = compared.iter().map(|(name, _)| quote(name)).join(", ");
    let both = format!(
        "select true as \"is actual\", {list} from {} union all select false, {list} from {expected}",
        subquery(&sql)
    );
    let both = input_columns
        .connection
        .execute(&both)
        .await
        .map_err(within)?;
    let status = diff::describe(&both.rows)?.map_or(Status::Pass, Status::Fail);
    Ok(NodeResult {
        failures: Some(i64::from(!matches!(status, Status::Pass))),
        cost: Some(both.figures),
        ..NodeResult::new(job.node(), status)
    })
}

/// A node as `given` names it.
fn call(node: &Node) -> String {
    match node.source() {
        Some(source) => format!("source('{}', '{}')", source.source_name, node.name),
        None => format!("ref('{}')", node.name),
    }
}

/// Finds the columns of a test's inputs, whether or not they have been built.
struct InputColumns<'a> {
    job: &'a NodeRun,
    test: &'a UnitTestNode,
    connection: Connection,
    known: HashMap<NodeId, Columns>,
}

impl InputColumns<'_> {
    /// The columns of the node's relation, or else those that it would be built with.
    fn of(&mut self, id: NodeId) -> BoxFuture<'_, Result<Columns>> {
        Box::pin(async move {
            if let Some(columns) = self.known.get(&id) {
                return Ok(columns.clone());
            }
            let job = self.job;
            let node = &job.manifest().graph.nodes[id];
            let relation = match node.source() {
                Some(source) => source.relation.clone().map_err(Error::Config)?.sql,
                None => node.table().map(|table| table.quoted()).unwrap_or_default(),
            };
            let columns = match (self.describe(&format!("select * from {relation}")).await, &node.kind) {
                (Ok(columns), _) => columns,
                (Err(_), NodeKind::Model(_)) => self.planned(id, node).await?,
                (Err(_), NodeKind::Seed(file)) => {
                    let rows = seed::read(job, id, file).await?;
                    let fields = rows.schema_ref().fields().iter();
                    fields.map(|it| (it.name().clone(), sql_type(it.data_type()))).collect()
                }
                (Err(cause), _) => declared(node).ok_or_else(|| {
                    Error::Config(format!(
                        "the types of {} are unknown: {cause}. Give each of its `columns` a `data_type`, or use `format: sql`",
                        call(node)
                    ))
                })?,
            };
            self.known.insert(id, columns.clone());
            Ok(columns)
        })
    }

    /// The columns of a model's query, planned over empty inputs.
    async fn planned(&mut self, id: NodeId, node: &Node) -> Result<Columns> {
        let (mut inputs, test) = (HashMap::new(), self.test);
        for &parent in &node.parents {
            let given = test.given.iter().find(|it| it.input == parent);
            let sql = match given.map(|it| &it.rows) {
                Some(Fixture::Sql(sql)) => subquery(sql),
                _ => fixture::query(&self.of(parent).await?, &[]).map_err(Error::Config)?,
            };
            inputs.insert(parent, sql);
        }
        let mut overrides = test.overrides.clone();
        overrides
            .macros
            .insert("is_incremental".to_owned(), false.into());
        let rendering = RenderOptions {
            log: None,
            warn: None,
            ..self.rendering(id, inputs, overrides)
        };
        let sql = self.job.manifest().compile(id, rendering)?.sql;
        let mut columns = self
            .describe(&sql)
            .await
            .map_err(|cause| cause.within(node.path.clone()))?;
        if node.resource == Resource::Snapshot {
            columns.extend(SNAPSHOT_COLUMNS.map(|(name, it)| (name.to_owned(), it.to_owned())));
        }
        Ok(columns)
    }

    /// The rendering for the model `id`, which may read only `inputs`.
    fn rendering(
        &self,
        id: NodeId,
        inputs: HashMap<NodeId, String>,
        overrides: Overrides,
    ) -> RenderOptions {
        let manifest = Arc::clone(self.job.manifest());
        let substitute = move |input: NodeId, _: &str| match inputs.get(&input) {
            None if input != id => Err(format!(
                "the unit test gives no rows for {}; add it as an `input` under `given`",
                call(&manifest.graph.nodes[input])
            )),
            sql => Ok(sql.cloned()),
        };
        RenderOptions {
            is_incremental: overrides
                .macros
                .get("is_incremental")
                .is_some_and(|it| *it == true),
            full_refresh: false,
            overrides: Some(Arc::new(overrides)),
            substitute: Some(Arc::new(substitute)),
            ..self.job.rendering(&self.connection)
        }
    }

    async fn describe(&self, query: &str) -> Result<Columns> {
        let columns = self.connection.describe(query).await?.into_iter();
        Ok(columns
            .map(|column| (column.name, column.sql_type))
            .collect())
    }
}

/// The node's `columns`, if it has some and each has a `data_type`.
fn declared(node: &Node) -> Option<Columns> {
    let columns = node.columns.iter();
    let columns: Option<Columns> = columns
        .map(|it| Some((it.name.clone(), it.data_type.clone()?)))
        .collect();
    columns.filter(|columns| !columns.is_empty())
}
