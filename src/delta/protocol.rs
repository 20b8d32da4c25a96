//! Delta's table features: which ones we can read and write, and which a commit must declare.

use std::collections::{BTreeSet, HashMap};

use datafusion::arrow::datatypes::{DataType, Schema};
use serde::{Deserialize, Serialize};

const DELETION_VECTORS: &str = "deletionVectors";
const COLUMN_MAPPING: &str = "columnMapping";
const TIMESTAMP_NTZ: &str = "timestampNtz";

/// The protocol versions at which features are listed by name.
const READER_VERSION: u32 = 3;
const WRITER_VERSION: u32 = 7;

/// The reader features that we support, or that need no support while they are unused.
const READABLE: [&str; 6] = [
    DELETION_VECTORS,
    TIMESTAMP_NTZ,
    COLUMN_MAPPING,
    "v2Checkpoint",
    "vacuumProtocolCheck",
    "variantType",
];
/// The writer features that need no support while they are unused.
const WRITABLE: [&str; 6] = [
    "appendOnly",
    "invariants",
    "checkConstraints",
    "changeDataFeed",
    "generatedColumns",
    "identityColumns",
];

/// The log's `protocol` action.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Protocol {
    min_reader_version: u32,
    min_writer_version: u32,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    reader_features: Option<BTreeSet<String>>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    writer_features: Option<BTreeSet<String>>,
}

impl Default for Protocol {
    fn default() -> Self {
        Self {
            min_reader_version: 1,
            min_writer_version: 2,
            reader_features: None,
            writer_features: None,
        }
    }
}

impl Protocol {
    /// The protocol version or first feature that prevents us from reading the table.
    pub fn unreadable(&self, properties: &HashMap<String, String>) -> Option<String> {
        if self.min_reader_version > READER_VERSION {
            return Some(format!(
                "Delta's reader version {}",
                self.min_reader_version
            ));
        }
        if properties
            .get("delta.columnMapping.mode")
            .is_some_and(|mode| mode != "none")
        {
            return Some(feature_name(COLUMN_MAPPING));
        }
        self.reader_features
            .iter()
            .flatten()
            .find(|feature| !READABLE.contains(&feature.as_str()))
            .map(|feature| feature_name(feature))
    }

    /// The protocol version or first feature that prevents us from writing the table.
    pub fn unwritable(
        &self,
        properties: &HashMap<String, String>,
        schema_json: &str,
    ) -> Option<String> {
        if self.min_writer_version > WRITER_VERSION {
            return Some(format!(
                "Delta's writer version {}",
                self.min_writer_version
            ));
        }
        let on = |property| {
            properties
                .get(property)
                .is_some_and(|value| value.eq_ignore_ascii_case("true"))
        };
        let in_use = [
            ("appendOnly", on("delta.appendOnly")),
            ("changeDataFeed", on("delta.enableChangeDataFeed")),
            (
                "checkConstraints",
                properties
                    .keys()
                    .any(|key| key.starts_with("delta.constraints.")),
            ),
            ("invariants", schema_json.contains("\"delta.invariants\"")),
            (
                "generatedColumns",
                schema_json.contains("\"delta.generationExpression\""),
            ),
            ("identityColumns", schema_json.contains("\"delta.identity.")),
        ];
        let unknown = |feature: &&String| {
            !READABLE
                .iter()
                .chain(&WRITABLE)
                .any(|known| known == feature)
        };
        let used = in_use
            .into_iter()
            .find_map(|(feature, used)| used.then_some(feature));
        let unknown = self.writer_features.iter().flatten().find(unknown);
        used.or(unknown.map(String::as_str)).map(feature_name)
    }

    pub fn lists_vectors(&self) -> bool {
        (self.writer_features.as_ref()).is_some_and(|features| features.contains(DELETION_VECTORS))
    }

    /// This protocol, upgraded as far as `schema` needs. Some readers refuse a table that merely lists deletion
    /// vectors, so that feature is added only when the first one is written.
    pub fn supporting(&self, schema: &Schema, deletion_vectors: bool) -> Self {
        let zoneless = schema
            .flattened_fields()
            .iter()
            .any(|field| matches!(field.data_type(), DataType::Timestamp(_, None)));
        let needed = [
            (TIMESTAMP_NTZ, zoneless),
            (DELETION_VECTORS, deletion_vectors),
        ];
        let mut needed: Vec<_> = needed
            .into_iter()
            .filter(|(_, needed)| *needed)
            .map(|(name, _)| name.to_owned())
            .collect();
        if needed.is_empty() {
            return self.clone();
        }
        if self.min_reader_version == 2 {
            needed.push(COLUMN_MAPPING.to_owned());
        }
        let mut readers = self.reader_features.clone().unwrap_or_default();
        // A legacy writer version implies features, which must now be listed by name.
        let implied = [0, 0, 2, 3, 5, 5, 6]
            .get(self.min_writer_version as usize)
            .copied()
            .unwrap_or(0);
        let mut writers = self.writer_features.clone().unwrap_or_default();
        writers.extend(
            WRITABLE[..implied]
                .iter()
                .map(|&feature| feature.to_owned()),
        );
        readers.extend(needed.clone());
        writers.extend(needed);
        Self {
            min_reader_version: READER_VERSION,
            min_writer_version: WRITER_VERSION,
            reader_features: Some(readers),
            writer_features: Some(writers),
        }
    }
}

fn feature_name(feature: &str) -> String {
    format!("the Delta feature {feature}")
}
