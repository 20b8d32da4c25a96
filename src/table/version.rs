//! One version of a table: what Delta calls a snapshot.

use std::sync::Arc;

use datafusion::arrow::datatypes::{Field, SchemaRef};
use datafusion::common::ScalarValue;
use tokio::sync::OnceCell;

use super::state::StateFile;
use crate::delta::deletion_vector::DeletionVector;
use crate::delta::log::{Add, Log, Metadata, ReplayedLog};
use crate::delta::protocol::Protocol;
use crate::delta::stats::FileStats;
use crate::delta::{find_field, stored_schema};
use crate::error::{Error, Result};
use crate::scan::key_index::KeyIndexes;
use crate::scan::{DataFile, FileSet};
use crate::storage::{Location, Meter};

/// The table property that marks the empty version left by a model that became a view.
pub(super) const VIEW_PROPERTY: &str = "accrete.view";

/// A table as one version of its log describes it. Later commits do not change it.
#[derive(Debug)]
pub(crate) struct TableVersion {
    pub(super) location: Location,
    pub(super) version: u64,
    pub(super) protocol: Protocol,
    pub(super) metadata: Metadata,
    /// The `add` action of each of `files`, in the same order.
    pub(super) adds: Vec<Add>,
    files: Arc<FileSet>,
    pub(super) state: OnceCell<Option<StateFile>>,
    /// Set if the log does not have it.
    pub(super) staged: Option<super::changes::staged::StagedSteps>,
}

impl TableVersion {
    /// The latest version, or `None` if there is no table. Its reads are counted on `meter`.
    pub async fn load(location: &Location, meter: &Arc<Meter>) -> Result<Option<Self>> {
        let location = location.metered(meter);
        let replay = Log(&location).latest().await?;
        replay
            .map(|replay| Self::new(location, replay, meter))
            .transpose()
    }

    pub(super) fn new(location: Location, replay: ReplayedLog, meter: &Arc<Meter>) -> Result<Self> {
        let ReplayedLog {
            version,
            protocol,
            metadata,
            files: mut adds,
        } = replay;
        // Oldest first, so that a scan returns rows in the order in which they were written.
        adds.sort_by(|a, b| (a.modification_time, &*a.path).cmp(&(b.modification_time, &*b.path)));
        let unreadable = |cause| {
            Error::file(
                &location,
                format!("the table's schema cannot be read: {cause}"),
            )
        };
        let schema = stored_schema(&metadata.schema().map_err(unreadable)?)?;
        let partitions = metadata
            .partition_columns
            .iter()
            .filter_map(|name| find_field(schema.fields(), name));
        let partitions: Vec<_> = partitions.map(|(_, field)| field.as_ref()).collect();
        let files = adds
            .iter()
            .map(|add| data_file(&location, add, &partitions).map(Arc::new));
        let files = FileSet {
            files: files.collect::<Result<_>>()?,
            constants: partitions
                .iter()
                .map(|field| field.name().clone())
                .collect(),
            logged_schema: Some(schema.clone()),
            schema,
            indexes: Some(Arc::default()),
            meter: meter.clone(),
        };
        Ok(Self {
            location,
            version,
            protocol,
            metadata,
            adds,
            files: Arc::new(files),
            state: OnceCell::new(),
            staged: None,
        })
    }

    pub(super) fn with_key_indexes(mut self, indexes: Option<Arc<KeyIndexes>>) -> Self {
        Arc::make_mut(&mut self.files).indexes = indexes;
        self
    }

    /// The table's folder.
    pub fn location(&self) -> &Location {
        &self.location
    }

    pub fn schema(&self) -> &SchemaRef {
        &self.files.schema
    }

    pub fn files(&self) -> &Arc<FileSet> {
        &self.files
    }

    /// Whether this is the empty version that marks the name as a view.
    pub fn is_view(&self) -> bool {
        self.metadata.configuration.contains_key(VIEW_PROPERTY)
    }

    /// Fails if the table uses a Delta feature that we cannot write.
    pub fn check_writable(&self) -> Result<()> {
        match self
            .protocol
            .unwritable(&self.metadata.configuration, &self.metadata.schema_string)
        {
            Some(feature) => Err(Error::unsupported(format!(
                "{}: this table uses {feature}, which accrete cannot write; build the model under another name",
                self.location
            ))),
            None => Ok(()),
        }
    }

    /// Fails if adding rows could break the table's partitioning or constraints. Replacing it is still allowed.
    pub fn check_extendable(&self) -> Result<()> {
        let obstacle = match self.metadata.unenforced_constraint()? {
            _ if !self.metadata.partition_columns.is_empty() => "Delta partition columns".into(),
            Some(rule) => rule,
            None => return Ok(()),
        };
        let cause = format!(
            "another tool gave this table {obstacle}, which accrete does not maintain; build the model under another name, or give that up with RunOptions::full_refresh"
        );
        Err(Error::unsupported(format!("{}: {cause}", self.location)))
    }
}

fn data_file(table: &Location, add: &Add, partitions: &[&Field]) -> Result<DataFile> {
    if add.path.starts_with('/') || add.path.contains(":/") && url::Url::parse(&add.path).is_ok() {
        return Err(Error::unsupported(format!(
            "{table}: data files outside the table's folder are not supported"
        )));
    }
    let location = table.join(&add.path)?;
    let constant = |field: &&Field| match add.partition_values.get(field.name()) {
        // Delta writes NULL as the empty string.
        Some(Some(text)) if !text.is_empty() => {
            ScalarValue::try_from_string(text.clone(), field.data_type())
        }
        _ => ScalarValue::try_new_null(field.data_type()),
    };
    let constants = partitions
        .iter()
        .map(constant)
        .collect::<Result<_, _>>()
        .map_err(|cause| Error::file(&location, cause))?;
    let vector = add
        .deletion_vector
        .clone()
        .map(|descriptor| DeletionVector {
            table: table.clone(),
            descriptor,
        });
    Ok(DataFile::new(location, add.size as u64, constants).logged(
        table,
        &add.path,
        FileStats::of_action(add),
        vector,
    ))
}
