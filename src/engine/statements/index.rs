//! `create unique index` and `drop index`. An index is one of its table's rules, and holds no data.

use std::sync::Arc;

use super::{Executor, rules};
use crate::catalog::TableName;
use crate::engine::Action;
use crate::engine::transaction::StagedWrite;
use crate::error::{Error, Result};
use crate::figures::Figures;
use crate::sql::statement::{Index, Rules, Statement};
use crate::table::{Edit, NewSchema, Staged};

impl Executor<'_> {
    pub(super) async fn create_index(
        self,
        statement: &Arc<Statement>,
        table: &[String],
        index: &Index,
        if_not_exists: bool,
    ) -> Result<()> {
        if self.scope.catalog().temporary_table(table).is_some() {
            return Err(Error::unsupported(
                "a unique index on a temporary table is not supported",
            ));
        }
        let table = self.table(table)?;
        let mut rules = rules::of(&*self.stored(&table).await?)?;
        match rules.indexes.iter().find(|it| it.is_named(&index.name)) {
            // An incremental model's hook makes the same index in each run.
            Some(existing) if if_not_exists || existing.keys == index.keys => Ok(()),
            Some(existing) => Err(Error::Config(format!(
                "the index {} already exists on {table}, with the key ({}); drop it first, or choose another name",
                existing.name,
                existing.keys.join(", ")
            ))),
            None => {
                if !self.is_dry() {
                    let catalog = self.scope.catalog();
                    catalog.record_index(&table, &index.name).await?;
                }
                let model = self.transaction.model_of(&table);
                let listed = model.and_then(|it| it.configured_indexes.as_ref());
                rules.indexes.push(Index {
                    configured: listed.is_some_and(|it| it.contains(&index.name)),
                    ..index.clone()
                });
                self.set_rules(statement, &table, &rules, "create index")
                    .await
            }
        }
    }

    /// Only unique indexes are kept, so an unknown name may be that of a plain index, and is no error.
    pub(super) async fn drop_index(
        self,
        statement: &Arc<Statement>,
        name: &[String],
    ) -> Result<()> {
        let Some((index, schema)) = name.split_last() else {
            return Ok(());
        };
        let schema = self.schema(schema)?;
        let schema_of = |it: &TableName| [it.database(), it.schema()].map(str::to_lowercase);
        let is_beside = |table: &TableName| schema_of(table) == schema_of(&schema);
        // A bare name in a hook means the model's own index, in whatever schema that is.
        let own = self.transaction.owner.iter().map(|owner| owner.0.clone());
        let own: Vec<_> = own.filter(|it| name.len() == 1 || is_beside(it)).collect();
        if self.drop_index_among(statement, index, own).await?
            || !self.scope.catalog().knows_index(&schema, index).await?
        {
            return Ok(());
        }
        let mut others = self.scope.candidates().await?;
        others.retain(is_beside);
        self.drop_index_among(statement, index, others)
            .await
            .map(drop)
    }

    /// Whether one of `tables` had the index.
    async fn drop_index_among(
        self,
        statement: &Arc<Statement>,
        index: &str,
        tables: Vec<TableName>,
    ) -> Result<bool> {
        // Searching a table must not pin its version for the rest of the run.
        let searching = self.scope.frozen();
        for table in tables {
            let Some(version) = searching.version(&table).await? else {
                continue;
            };
            let is_meant = |it: &Index| it.is_named(index);
            let is_seen = self.transaction.trial || !version.is_trial();
            if is_seen && rules::of(&version)?.indexes.iter().any(is_meant) {
                let mut rules = rules::of(&*self.stored(&table).await?)?;
                rules.indexes.retain(|it| !is_meant(it));
                self.set_rules(statement, &table, &rules, "drop index")
                    .await?;
                return Ok(true);
            }
        }
        Ok(false)
    }

    async fn set_rules(
        self,
        statement: &Arc<Statement>,
        table: &TableName,
        rules: &Rules,
        verb: &str,
    ) -> Result<()> {
        let (stored, location) = (
            self.stored(table).await?,
            self.scope.catalog().location(table)?,
        );
        let next = NewSchema::Keep(stored.schema().clone());
        let mut staged = Staged::new(&location, Some(stored), next, self.scope.meter())?;
        rules::record(rules, &mut staged, &self.scope.planner()).await?;
        staged.carry_state(Edit::Layout).await?;
        let action = Action::Incremented {
            strategy: verb.into(),
        };
        let write = StagedWrite::of(&Arc::new(staged), action, Ok(Figures::default())).await?;
        self.advance(statement, table, write).await.map(drop)
    }
}
