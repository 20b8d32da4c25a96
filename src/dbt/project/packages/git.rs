//! Checks out one revision of a repository, through the `git` program.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use super::spec::PackageUrl;
use crate::error::{Error, Result};

/// Variables to unset. If a git hook runs us, they point to its own repository.
const INHERITED: [&str; 5] = [
    "GIT_DIR",
    "GIT_WORK_TREE",
    "GIT_INDEX_FILE",
    "GIT_OBJECT_DIRECTORY",
    "GIT_COMMON_DIR",
];

pub(super) struct Checkout {
    pub url: PackageUrl,
    pub revision: String,
    /// Where a relative path in `url` starts.
    pub root: PathBuf,
    /// A new folder for the files. The `.git` folder is kept outside it, since it records the URL.
    pub into: PathBuf,
}

impl Checkout {
    /// Gives the commit's id.
    pub fn run(&self) -> Result<String> {
        let (url, revision) = (self.url.value.as_str(), self.revision.as_str());
        let is_odd = |c: char| c.is_whitespace() || c.is_control() || ":*?[\\^~".contains(c);
        if url.starts_with('-') {
            return Err(self.fail("this is not the address of a repository"));
        } else if revision.is_empty()
            || revision.starts_with(['-', '+'])
            || revision.contains(is_odd)
        {
            return Err(self.fail(&format!("`{revision}` is not a branch, tag or commit")));
        }
        std::fs::create_dir(&self.into).map_err(|cause| self.fail(&cause.to_string()))?;
        self.git(&["init", "--quiet"])?;
        let wanted = match self.git(&["fetch", "--quiet", "--depth=1", "--", url, revision]) {
            Ok(_) => "FETCH_HEAD",
            // A commit can be fetched only by its full id, and from some servers not at all. Fetch everything instead.
            Err(_) if revision.chars().all(|c| c.is_ascii_hexdigit()) => {
                let all = [
                    "+refs/heads/*:refs/remotes/origin/*",
                    "+refs/tags/*:refs/tags/*",
                ];
                self.git(&["fetch", "--quiet", "--", url, all[0], all[1]])?;
                revision
            }
            Err(error) => return Err(error),
        };
        let commit = self.git(&["rev-parse", "--verify", &format!("{wanted}^{{commit}}")]);
        let commit = commit.map_err(|_| self.fail(&format!("it has no revision {revision}")))?;
        self.git(&["checkout", "--quiet", "--force", &commit])?;
        Ok(commit)
    }

    fn git(&self, arguments: &[&str]) -> Result<String> {
        let mut command = Command::new("git");
        for name in INHERITED {
            command.env_remove(name);
        }
        let repository = self.into.with_extension("git");
        let places: [&OsStr; 4] = [
            "--git-dir".as_ref(),
            repository.as_ref(),
            "--work-tree".as_ref(),
            self.into.as_ref(),
        ];
        command.args(places).args(arguments).current_dir(&self.root);
        let output = command
            .env("GIT_TERMINAL_PROMPT", "0")
            .stdin(Stdio::null())
            .output();
        let output =
            output.map_err(|cause| self.fail(&format!("cannot run git ({cause}); install it")))?;
        match output.status.success() {
            true => Ok(String::from_utf8_lossy(&output.stdout).trim().to_owned()),
            false => {
                let message = self
                    .url
                    .scrub(String::from_utf8_lossy(&output.stderr).trim());
                Err(self.fail(&format!("git says: {message}")))
            }
        }
    }

    fn fail(&self, cause: &str) -> Error {
        Error::file(&self.url.label, cause)
    }
}

/// The folder `subdirectory` of a checkout, which must lie inside it.
pub(super) fn folder_in(checkout: &Path, subdirectory: Option<&str>) -> Option<PathBuf> {
    let folder = checkout.join(subdirectory.unwrap_or(".").trim_start_matches('/'));
    let (top, folder) = (checkout.canonicalize().ok()?, folder.canonicalize().ok()?);
    folder.starts_with(top).then_some(folder)
}
