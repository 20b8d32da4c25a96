//! Source files as tables.

use std::path::Path;
use std::sync::Arc;

use datafusion::catalog::TableProvider;

use crate::error::{Error, Result};
use crate::sql::Literal;
use crate::storage::Meter;

pub(crate) async fn open(
    _function: Option<&str>,
    paths: &[String],
    _options: &[(String, Literal)],
    _base: &Path,
    _meter: &Arc<Meter>,
) -> Result<Arc<dyn TableProvider>> {
    Err(Error::file(paths.join(", "), "file sources are not supported yet"))
}
