//! Finds symbolic links that lead nowhere. The local store lists them as if they were not there,
//! though each stands for rows that are missing, as on a volume that is not mounted.

use std::path::Path;

use crate::error::Error;
use crate::storage::Location;

/// Stands for the store in the error about such a link.
const DANGLING: &str = "link";

/// A failure to list the glob `path`.
pub(super) fn listing_error(path: &str, error: object_store::Error) -> Error {
    match error {
        object_store::Error::Generic {
            store: DANGLING,
            source,
        } => Error::file(path, source),
        error => Error::file(path, error),
    }
}

fn refuse_dangling(link: &Path) -> object_store::Result<()> {
    match std::fs::read_link(link) {
        Ok(target) if link.try_exists().is_ok_and(|exists| !exists) => {
            let cause = format!(
                "{} is a link to {}, which does not exist; restore its target, or remove the link",
                link.display(),
                target.display()
            );
            Err(object_store::Error::Generic {
                store: DANGLING,
                source: cause.into(),
            })
        }
        _ => Ok(()),
    }
}

/// Fails if `location` is a dangling link.
pub(super) fn check(location: &Location) -> object_store::Result<()> {
    location
        .local_path()
        .map_or(Ok(()), |path| refuse_dangling(&path))
}

/// Fails if `folder` holds a dangling link whose name is `wanted`.
pub(super) async fn check_in(
    folder: &Location,
    wanted: impl Fn(&str) -> bool,
) -> object_store::Result<()> {
    let Some(folder) = folder.local_path() else {
        return Ok(());
    };
    // The listing itself reports a folder that cannot be read.
    let links = tokio::task::spawn_blocking(move || {
        let entries = std::fs::read_dir(folder).into_iter().flatten().flatten();
        let links = entries.filter(|entry| entry.file_type().is_ok_and(|it| it.is_symlink()));
        let links = links.map(|link| link.path());
        links.filter(|link| !link.exists()).collect::<Vec<_>>()
    });
    let links = links.await?;
    links
        .iter()
        .filter(|link| wanted(&link.file_name().unwrap_or_default().to_string_lossy()))
        .try_for_each(|link| refuse_dangling(link))
}
