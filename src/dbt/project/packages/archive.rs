//! Unpacks a package's tarball, refusing entries that would escape its folder.

use std::fs;
use std::io::{self, Read};
use std::path::{Component, Path, PathBuf};

use flate2::read::MultiGzDecoder;
use itertools::Itertools;
use walkdir::WalkDir;

/// No package comes near this, and a damaged archive must not fill the disk.
const MAX_BYTES: u64 = 2 << 30;

/// Unpacks into the new folder `into`, and gives the project's folder there.
pub(super) fn unpack(bytes: &[u8], into: &Path) -> io::Result<PathBuf> {
    fs::create_dir(into)?;
    let input: Box<dyn Read> = match bytes.starts_with(&[0x1f, 0x8b]) {
        true => Box::new(MultiGzDecoder::new(bytes)),
        false => Box::new(bytes),
    };
    for entry in tar::Archive::new(input.take(MAX_BYTES)).entries()? {
        let mut entry = entry?;
        let (path, kind) = (entry.path()?.into_owned(), entry.header().entry_type());
        let stays = |part| matches!(part, Component::Normal(_) | Component::CurDir);
        if !path.components().all(stays) {
            return Err(leaves(&path));
        }
        if kind.is_file() || kind.is_symlink() || kind.is_hard_link() {
            // This also refuses to write through a link that leads outside.
            entry.unpack_in(into)?;
        }
    }
    let project = project_in(into)?;
    let top = project.canonicalize()?;
    for entry in WalkDir::new(&project) {
        let entry = entry?;
        if entry.path_is_symlink() {
            match entry.path().canonicalize() {
                Ok(target) if target.starts_with(&top) => {}
                Ok(_) => return Err(leaves(entry.path().strip_prefix(into).unwrap_or(into))),
                // Remove a dangling link, since it might resolve once the package has been moved.
                Err(_) => fs::remove_file(entry.path())?,
            }
        }
    }
    Ok(project)
}

/// An archive holds its project at the top, or in its one folder.
fn project_in(top: &Path) -> io::Result<PathBuf> {
    if top.join("dbt_project.yml").is_file() {
        return Ok(top.to_owned());
    }
    let entries = fs::read_dir(top)?.flatten();
    let folders = entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()));
    match folders.exactly_one() {
        Ok(folder) => Ok(folder.path()),
        Err(_) => Err(io::Error::other(
            "it must hold one folder, with the package in it",
        )),
    }
}

fn leaves(path: &Path) -> io::Error {
    io::Error::other(format!(
        "its entry {} leads out of the package's folder",
        path.display()
    ))
}
