//! Snapshot isolation for a run: resolves each name once, to one version.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use datafusion::arrow::array::RecordBatch;
use datafusion::catalog::TableProvider;
use datafusion::common::TableReference;
use datafusion::datasource::provider_as_source;
use datafusion::execution::SessionState;
use datafusion::logical_expr::{LogicalPlan, LogicalPlanBuilder, TableScan};
use futures::future::BoxFuture;
use parking_lot::{Mutex, RwLock};

use super::file_types::FileTypes;
use super::information::InformationTable;
use super::{Catalog, ColumnInfo, Definition, Dependencies, Input, TableName, TypeMemory};
use crate::error::{Error, Result};
use crate::exec::memory::Budget;
use crate::exec::{Offload, Planner, Workers};
use crate::scan::{FileTable, PruningMetrics, RowGroupCache};
use crate::sources;
use crate::sources::Blank;
use crate::sources::short_hash;
use crate::sql::statement::Query;
use crate::sql::{self, Relation, Relations};
use crate::storage::Meter;
use crate::table::{AsOf, QUERY, Sandbox, TableVersion};

/// The catalog as one run sees it. A table or set of files that is named twice is opened once ("pinned"), so that both
/// uses see the same rows.
#[derive(Clone)]
pub(crate) struct Scope {
    catalog: Catalog,
    state: Arc<SessionState>,
    meter: Arc<Meter>,
    tables: Arc<Mutex<HashMap<TableName, Option<Arc<TableVersion>>>>>,
    /// The tables that queries have named.
    read: Arc<Mutex<HashSet<TableName>>>,
    files: Arc<Mutex<HashMap<String, LogicalPlan>>>,
    pub types: FileTypes,
    /// What each scan that was planned reads, by its name.
    scanned: Arc<Mutex<HashMap<TableReference, Input>>>,
    /// Names that only the outermost query can use, not its views. In lower case.
    locals: HashMap<String, LogicalPlan>,
    /// The views that are being planned, outermost first.
    pub(super) open_views: Vec<String>,
    /// Where to note what its plans are made from.
    pub(super) dependencies: Option<Arc<Mutex<Dependencies>>>,
    /// For time travel, the version at which tables are opened.
    as_of: Option<AsOf>,
    /// Whether the scope is planning the query that reads an external model's files.
    reads_output: bool,
    /// Whether a later run may ask what has changed in the files that it opens.
    records_files: bool,
}

impl Scope {
    pub fn new(catalog: Catalog, state: Arc<SessionState>, meter: Arc<Meter>) -> Self {
        Self {
            catalog,
            state,
            meter,
            tables: Arc::default(),
            read: Arc::default(),
            files: Arc::default(),
            types: FileTypes::default(),
            scanned: Arc::default(),
            locals: HashMap::new(),
            open_views: Vec::new(),
            dependencies: None,
            as_of: None,
            reads_output: false,
            records_files: true,
        }
    }

    pub fn catalog(&self) -> &Catalog {
        &self.catalog
    }

    pub fn state(&self) -> &Arc<SessionState> {
        &self.state
    }

    pub fn meter(&self) -> &Arc<Meter> {
        &self.meter
    }

    pub fn planner(&self) -> Planner {
        Planner {
            state: self.state.clone(),
            relations: Arc::new(self.clone()),
            meter: self.meter.clone(),
        }
    }

    /// The same scope, in which `name` stands for `rows`.
    pub fn with_local(&self, name: &str, rows: LogicalPlan) -> Self {
        let mut scope = self.clone();
        scope.locals.insert(name.to_lowercase(), rows);
        scope
    }

    /// A read-only scope that opens tables as of an earlier version or time.
    pub fn rewound(self, as_of: AsOf) -> Self {
        let as_of = Some(as_of);
        Self { as_of, ..self }
    }

    /// A copy that sees `table` at `version`. With `None`, it opens the table again.
    pub fn seeing(&self, table: &TableName, version: Option<Arc<TableVersion>>) -> Self {
        let mut tables = self.tables.lock().clone();
        match version {
            Some(version) => tables.insert(table.clone(), Some(version)),
            None => tables.remove(table),
        };
        Self {
            tables: Arc::new(Mutex::new(tables)),
            ..self.clone()
        }
    }

    /// A copy that opens every table and file again.
    pub fn unpinned(&self) -> Self {
        Self::new(self.catalog.clone(), self.state.clone(), self.meter.clone())
            .remembering(self.types.memory.clone())
    }

    /// A scope that reads files with the types in `memory`.
    pub fn remembering(mut self, memory: Option<TypeMemory>) -> Self {
        self.types.memory = memory;
        self
    }

    /// Unless `wanted`, a scope that opens files a little sooner, and cannot tell whether they have been overwritten.
    pub fn recording_files(mut self, wanted: bool) -> Self {
        self.records_files = wanted;
        self
    }

    /// A copy that later calls of [`Self::pin`] and changes to temporary tables do not affect.
    pub fn frozen(&self) -> Self {
        let mut scope = self.clone();
        scope.tables = Arc::new(Mutex::new(self.tables.lock().clone()));
        scope.catalog.temporary = Arc::new(RwLock::new(self.catalog.temporary.read().clone()));
        scope
    }

    /// Makes this scope and its clones see `table` at `version` from now on.
    pub fn pin(&self, table: &TableName, version: Arc<TableVersion>) {
        self.tables.lock().insert(table.clone(), Some(version));
    }

    /// The tables that have been opened or staged.
    pub(super) fn pinned_names(&self) -> Vec<TableName> {
        let tables = self.tables.lock();
        let found = tables.iter().filter(|(_, version)| version.is_some());
        found.map(|(name, _)| name.clone()).collect()
    }

    /// The version number of each table that was looked up. `None` for one that does not exist.
    pub fn pinned_versions(&self) -> HashMap<TableName, Option<u64>> {
        let tables = self.tables.lock().clone().into_iter();
        (tables.map(|(name, version)| (name, version.map(|it| it.number())))).collect()
    }

    /// Forgets the file listings, because files have been written since.
    pub fn forget_files(&self) {
        self.files.lock().clear();
    }

    /// If `wanted`, a scope whose scans cache decoded row groups for each other.
    pub fn with_row_group_cache(mut self, wanted: bool) -> Self {
        if wanted {
            let budget = Budget::new(self.state.runtime_env());
            let cache = RowGroupCache::new(budget.limit(), budget.account("row groups"));
            Arc::make_mut(&mut self.state)
                .config_mut()
                .set_extension(Arc::new(cache));
        }
        self
    }

    /// A scope whose plans are offered to `workers`.
    pub fn offering(mut self, workers: &Arc<dyn Workers>) -> Self {
        Offload::to(workers.clone(), Arc::make_mut(&mut self.state));
        self
    }

    /// A scope whose workers take each part of `whole`, if they would take it all.
    pub async fn spreading(mut self, whole: &LogicalPlan) -> Result<Self> {
        self.state = Offload::spreading(&self.state, whole).await?;
        Ok(self)
    }

    /// A scope whose scans tell `pruning_metrics` what they prune.
    pub fn telling(mut self, pruning_metrics: &Arc<PruningMetrics>) -> Self {
        Arc::make_mut(&mut self.state)
            .config_mut()
            .set_extension(pruning_metrics.clone());
        self
    }

    pub fn plan<'a>(&'a self, query: &'a str) -> BoxFuture<'a, Result<LogicalPlan>> {
        Box::pin(async move {
            self.note_query(query).await?;
            let planned = self.plan_once(query).await;
            let planned = self.or_with_own_types(planned, query).await;
            let planned = self.or_with_absent_columns(planned, query).await;
            let planned = self.or_with_null_columns(planned, query).await;
            match self.open_views.is_empty() {
                true => self.or_with_borrowed_types(planned, query).await,
                false => planned,
            }
        })
    }

    pub(super) async fn plan_once(&self, query: &str) -> Result<LogicalPlan> {
        if self.catalog.macros().await?.is_empty() {
            return Ok(sql::plan_query(&self.state, query, self).await?);
        }
        self.plan_parsed(Query::parse(query)?).await
    }

    pub fn plan_parsed(&self, query: Query) -> BoxFuture<'_, Result<LogicalPlan>> {
        Box::pin(async move { Ok(query.plan(&self.state, self).await?) })
    }

    pub fn describe(&self, rows: LogicalPlan) -> Result<Vec<ColumnInfo>> {
        Ok(ColumnInfo::of(self.analyze(rows)?.schema().fields()))
    }

    /// The columns of a table or view.
    pub fn columns<'a>(&'a self, name: &'a TableName) -> BoxFuture<'a, Result<Vec<ColumnInfo>>> {
        Box::pin(async move { self.describe(self.named(name.parts()).await?) })
    }

    /// Runs DataFusion's analyzer, after which the plan's types are final.
    pub fn analyze(&self, plan: LogicalPlan) -> Result<LogicalPlan> {
        Ok(self
            .state
            .analyzer()
            .execute_and_check(plan, self.state.config_options(), |_, _| {})?)
    }

    /// The table's version for this run. It may be only the marker of a view.
    pub async fn version(&self, table: &TableName) -> Result<Option<Arc<TableVersion>>> {
        if let Some(pinned) = self.tables.lock().get(table) {
            return Ok(pinned.clone());
        }
        let location = self.catalog.location(table)?;
        if let Some(version) = Sandbox::of(&self.state).and_then(|it| it.version(&location)) {
            self.pin(table, version.clone());
            return Ok(Some(version));
        }
        let mut version = TableVersion::load(&location, &self.meter).await?;
        if let Some((latest, as_of)) = version.as_ref().zip(self.as_of) {
            version = Some(latest.as_of(as_of, &self.meter).await?);
        }
        Ok(self
            .tables
            .lock()
            .entry(table.clone())
            .or_insert(version.map(Arc::new))
            .clone())
    }

    /// The pinned versions of all tables except `table`.
    pub fn other_tables(&self, table: &TableName) -> Vec<Arc<TableVersion>> {
        self.tables
            .lock()
            .iter()
            .filter(|(name, _)| *name != table)
            .filter_map(|(_, version)| version.clone())
            .collect()
    }

    /// The tables that queries have named so far, at the versions that are pinned now.
    pub fn inputs(&self) -> HashMap<TableName, Arc<TableVersion>> {
        let (read, tables) = (self.read.lock(), self.tables.lock());
        let pinned = |name: &TableName| Some((name.clone(), tables.get(name)?.clone()?));
        read.iter().filter_map(pinned).collect()
    }

    /// A scan of `snapshot` under the name `table`.
    pub fn scan(table: &TableName, snapshot: &TableVersion) -> Result<LogicalPlan> {
        scan(
            table.reference(),
            Arc::new(FileTable::new(snapshot.files().clone())),
        )
    }

    /// The rows that a name of one to three parts stands for.
    pub async fn named(&self, parts: &[String]) -> Result<LogicalPlan> {
        if let [name] = parts
            && let Some(plan) = self.locals.get(&name.to_lowercase()).or(self
                .catalog
                .registered
                .read()
                .get(&name.to_lowercase()))
        {
            self.note_untracked(parts);
            return Ok(plan.clone());
        }
        if let Some((_, rows)) = self.catalog.temporary_table(parts) {
            self.note_untracked(parts);
            return Ok(rows);
        }
        if let [.., schema, name] = parts
            && schema.eq_ignore_ascii_case("information_schema")
        {
            self.note_untracked(parts);
            let reference = TableReference::partial("information_schema", name.to_lowercase());
            return scan(reference, Arc::new(InformationTable::new(self, name)?));
        }
        let definition = self
            .catalog
            .definitions
            .as_ref()
            .map(|definitions| definitions.lookup(parts));
        let definition = definition.transpose()?.flatten();
        let reads_output = definition.is_some();
        let table = match definition {
            Some(Definition::Query { sql, origin }) => return self.view(parts, &sql, origin).await,
            Some(Definition::Table(table)) => table,
            None => self.catalog.complete(parts)?,
        };
        self.read.lock().insert(table.clone());
        self.note("table", [parts.join("."), table.folder()]);
        match self.version(&table).await? {
            Some(snapshot) if !snapshot.is_view() => {
                let opened = sources::of_table(snapshot.clone());
                let rows =
                    self.scan_input(table.reference(), table.folder(), table.to_string(), opened)?;
                let rows = self.with_null_columns(rows, &snapshot).await?;
                self.note(&table.folder(), super::spelled(rows.schema().fields()));
                Ok(rows)
            }
            Some(mark) => match mark.pinned(QUERY) {
                Some(query) => {
                    let scope = Self {
                        reads_output,
                        ..self.clone()
                    };
                    scope.view(table.parts(), query, table.to_string()).await
                }
                None => Err(Error::NotFound(format!(
                    "{table} was dropped or last built as a view, and has no stored rows; build it again"
                ))),
            },
            None => Err(self.missing(&table)),
        }
    }

    fn scan_input(
        &self,
        scan_name: TableReference,
        id: String,
        name: String,
        (table, contents): sources::Opened,
    ) -> Result<LogicalPlan> {
        let input = Input {
            id,
            name,
            is_output: self.reads_output,
            contents,
        };
        self.scanned.lock().insert(scan_name.clone(), input);
        scan(scan_name, table)
    }

    /// What a scan that this scope has planned reads. `None` for registered data and the like.
    pub fn input(&self, scan: &TableScan) -> Option<Input> {
        self.scanned.lock().get(&scan.table_name).cloned()
    }

    pub fn missing(&self, table: &TableName) -> Error {
        Error::NotFound(format!(
            "the table {table} does not exist in the lake at {}; check its name, or build it first \
             (a model can read its own table only under ModelContext::is_incremental)",
            self.catalog.lake,
        ))
    }

    async fn view(&self, parts: &[String], query: &str, origin: String) -> Result<LogicalPlan> {
        let mut inner = Self {
            locals: HashMap::new(),
            ..self.clone()
        };
        inner.open_views.push(parts.join(".").to_lowercase());
        if inner
            .open_views
            .last()
            .is_some_and(|view| self.open_views.contains(view))
        {
            return Err(Error::Config(format!(
                "views read each other in a cycle: {}",
                inner.open_views.join(" -> ")
            )));
        }
        inner.plan(query).await.map_err(|cause| match cause {
            Error::Within { .. } => cause,
            _ => cause.within(origin),
        })
    }

    fn relation<'a>(
        &'a self,
        relation: &'a Relation,
    ) -> BoxFuture<'a, datafusion::error::Result<LogicalPlan>> {
        Box::pin(async move {
            let (function, paths, options) = match relation {
                Relation::Name(parts) => return Ok(self.named(parts).await?),
                Relation::Files {
                    function,
                    paths,
                    options,
                } => (function, paths, options),
            };
            let open = |blank| async move {
                let identity = format!("{relation:?}");
                let mut typing = self.types.begin(&identity, paths, blank);
                let borrowed = self.types.borrowed.as_ref().map(|it| it.len());
                let settings = (&typing.adopted, &typing.beside, &typing.wanted);
                let key = format!("{identity} {blank:?} {borrowed:?} {settings:?}");
                if let Some(opened) = self.files.lock().get(&key) {
                    return Ok::<_, Error>(opened.clone());
                }
                typing.known = self.known_types(&typing.source).await?;
                let source = typing.source.clone();
                let (function, catalog) = (function.as_deref(), &self.catalog);
                let input = sources::open(
                    function,
                    paths,
                    options,
                    &catalog.base(),
                    &mut typing,
                    &self.meter,
                    self.records_files,
                )
                .await;
                if input.is_err() || !typing.guessed.is_empty() {
                    self.types.doubtful.lock().insert(source);
                }
                let input = input?;
                let mut opened = self.files.lock();
                // Plans compare scans by name alone, and may merge those that look equal, so each gets a unique name.
                let name =
                    TableReference::bare(format!("{} #{}", paths.join(", "), opened.len() + 1));
                self.types.add(name.clone(), typing);
                let plan = self.scan_input(name, short_hash(&identity), paths.join(", "), input)?;
                Ok(opened.entry(key).or_insert(plan).clone())
            };
            let plan = open(Blank::Text).await?;
            if self.types.blank != Blank::Text
                && let LogicalPlan::TableScan(scan) = &plan
                && (self.types.of_scan(&scan.table_name)).is_some_and(|it| !it.untyped.is_empty())
            {
                return Ok(open(self.types.blank).await?);
            }
            Ok(plan)
        })
    }
}

impl Relations for Scope {
    fn resolve<'a>(
        &'a self,
        relation: &'a Relation,
    ) -> BoxFuture<'a, datafusion::error::Result<LogicalPlan>> {
        Box::pin(async move { self.relation(relation).await })
    }

    fn collect<'a>(
        &'a self,
        plan: LogicalPlan,
    ) -> BoxFuture<'a, datafusion::error::Result<RecordBatch>> {
        Box::pin(async move {
            let rows = crate::exec::collect(&self.state, &plan).await?;
            self.note_rows(&rows)?;
            Ok(rows)
        })
    }

    fn macros<'a>(
        &'a self,
    ) -> BoxFuture<'a, datafusion::error::Result<Arc<sql::statement::Macros>>> {
        Box::pin(async move { Ok(self.catalog.macros().await?) })
    }
}

fn scan(name: TableReference, table: Arc<dyn TableProvider>) -> Result<LogicalPlan> {
    Ok(LogicalPlanBuilder::scan(name, provider_as_source(table), None)?.build()?)
}
