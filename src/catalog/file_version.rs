//! What a table's state keeps of one source file, and whether the file has changed since.

use itertools::Itertools;
use serde::{Deserialize, Serialize};

use crate::sources::FileStamp;

/// Stored as one text of its words, since earlier releases expect one.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(from = "String", into = "String")]
pub(crate) struct FileVersion {
    /// As in [`FileStamp`].
    pub edition: String,
    /// Absent on an object store, and in the records of earlier releases.
    status: Option<String>,
    pub(super) bytes: Option<KnownBytes>,
}

#[derive(Debug, Clone, PartialEq)]
pub(super) struct KnownBytes {
    pub size: u64,
    pub hash: String,
    pub copy: Option<FileCopy>,
}

#[derive(Debug, Clone, PartialEq)]
pub(super) struct FileCopy {
    /// Its path in the table's folder.
    pub path: String,
    /// The original's path, as the query spells it.
    pub name: String,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum Verdict {
    Same,
    /// Only its status differs, as after `chmod` and after `cp -p` alike.
    Doubtful,
    Replaced,
}

impl FileVersion {
    /// The version of `file`, with what is known of its bytes if it still has those of `before`.
    pub(super) fn of(file: &FileStamp, before: Option<&Self>) -> Self {
        let read = file.hash.get().map(|hash| KnownBytes {
            size: file.bytes,
            hash: hash.clone(),
            copy: None,
        });
        let kept = before.filter(|it| it.verdict(file) == Verdict::Same);
        Self {
            edition: file.edition.clone(),
            status: file.status.clone(),
            bytes: kept.and_then(|it| it.bytes.clone()).or(read),
        }
    }

    /// By the hash of `file` if that has been read, and otherwise by its stamp.
    pub(super) fn verdict(&self, file: &FileStamp) -> Verdict {
        let has_status = self.status.is_none() || self.status == file.status;
        match self.bytes.as_ref().zip(file.hash.get()) {
            Some((known, hash)) if known.hash == *hash => Verdict::Same,
            Some(_) => Verdict::Replaced,
            None if self.edition != file.edition => Verdict::Replaced,
            None if has_status && file.is_conclusive => Verdict::Same,
            None => Verdict::Doubtful,
        }
    }

    /// Whether the hash of `file` could show that it has not changed, where its stamp does not.
    pub(super) fn wants_hash(&self, file: &FileStamp) -> bool {
        self.verdict(file) != Verdict::Same
            && (self.bytes.as_ref()).is_some_and(|known| known.size == file.bytes)
    }

    pub(super) fn copy(&self) -> Option<&FileCopy> {
        self.bytes.as_ref()?.copy.as_ref()
    }
}

const ABSENT: &str = "-";

impl From<String> for FileVersion {
    fn from(text: String) -> Self {
        let mut words = text.splitn(6, ' ');
        let edition = words.next().unwrap_or_default().to_owned();
        let status = words.next().filter(|it| *it != ABSENT).map(str::to_owned);
        let bytes = words.next_tuple().and_then(|(size, hash)| {
            let copy = words.next_tuple().map(|(path, name)| FileCopy {
                path: path.to_owned(),
                name: name.to_owned(),
            });
            let (size, hash) = (size.parse().ok()?, hash.to_owned());
            Some(KnownBytes { size, hash, copy })
        });
        Self {
            edition,
            status,
            bytes,
        }
    }
}

impl From<FileVersion> for String {
    fn from(file: FileVersion) -> Self {
        let mut words = vec![file.edition];
        let absent = file.bytes.is_some().then(|| ABSENT.to_owned());
        words.extend(file.status.or(absent));
        if let Some(KnownBytes { size, hash, copy }) = file.bytes {
            words.extend([size.to_string(), hash]);
            words.extend(copy.into_iter().flat_map(|it| [it.path, it.name]));
        }
        words.join(" ")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_form_reads_back_as_it_was_written() {
        for text in ["", "e", "e s", "e - 5 h", "e s 5 h copy in/my  file.csv"] {
            assert_eq!(String::from(FileVersion::from(text.to_owned())), text);
        }
        let full = FileVersion::from("e s 5 h copy a b".to_owned());
        assert_eq!(full.copy().unwrap().name, "a b");
    }
}
