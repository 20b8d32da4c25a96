//! `append`: nothing retires, and the batch arrives.

use async_trait::async_trait;

use super::{Change, Increment, Strategy, WriteMode};
use crate::error::Result;

/// Adds the batch to the table. It reads nothing stored, so a row selected twice is stored twice.
#[derive(Debug, Clone, Copy, Default)]
pub struct Append;

#[async_trait]
impl Strategy for Append {
    fn name(&self) -> &str {
        "append"
    }

    fn describe(&self) -> String {
        "append: adds the selected rows, and retires none".into()
    }

    fn write_mode(&self) -> WriteMode {
        WriteMode::Append
    }

    async fn plan(&self, increment: &Increment) -> Result<Change> {
        Change::none().arrive(increment.batch())
    }
}
