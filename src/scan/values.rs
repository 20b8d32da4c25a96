//! What the log and the footers tell of a column, without reading any of its values.

use itertools::Itertools;

use super::{DataFile, FileSet, load_footers};
use crate::delta::find_field;
use crate::error::Result;
use crate::prune::Nulls;

/// A path such as `address.zip` in lower case, without the levels that Parquet adds for a list.
fn plain(path: &str) -> String {
    let path = path.to_lowercase();
    let is_name =
        |(depth, name): &(usize, &str)| *depth == 0 || !["list", "element"].contains(name);
    let names = path.split('.').enumerate().filter(is_name);
    names.map(|(_, name)| name).join(".")
}

impl DataFile {
    /// Whether any row, live or dead, may hold a value in the column or nested field at `path`.
    async fn may_have_values(&self, path: &str) -> Result<bool> {
        let (wanted, footer) = (plain(path), self.footer().await?);
        let groups = footer.parquet().row_groups().iter();
        Ok(groups.flat_map(|group| group.columns()).any(|chunk| {
            let own = plain(&chunk.column_path().string());
            let below = own.strip_prefix(&wanted);
            let nulls = chunk.statistics().and_then(|it| it.null_count_opt());
            below.is_some_and(|below| below.is_empty() || below.starts_with('.'))
                && nulls.unwrap_or(0) != chunk.num_values() as u64
        }))
    }
}

impl FileSet {
    /// Whether the column or nested field at `path` is certain to be NULL in every row.
    pub async fn is_blank(&self, path: &str) -> Result<bool> {
        let field = find_field(self.schema.fields(), path).map(|(_, field)| field);
        let bounds = field.and_then(|field| self.bounds(field));
        for (position, file) in self.files.iter().enumerate().rev() {
            let has_values = match bounds.as_ref().map(|bounds| bounds.nulls[position]) {
                Some(Nulls::All) => false,
                Some(Nulls::None) => true,
                _ => file.may_have_values(path).await?,
            };
            if has_values {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// How many of the files hold a column of that name themselves.
    pub async fn count_holding(&self, column: &str) -> Result<usize> {
        let footers = load_footers(&self.files).await?.into_iter();
        Ok(footers.filter(|it| it.position(column).is_some()).count())
    }
}
