//! Checksums inside the JSON files that we write, since most bit flips leave JSON valid.
//!
//! The checksum is the file's first key, and covers everything after it. It is optional, so damage to the key itself
//! must not look like its absence: a file whose start nearly matches the key counts as damaged.

use xxhash_rust::xxh3::Xxh3;

const KEY: &str = r#""checksum":"xxh3:"#;
/// The digits, a quote and a comma.
const VALUE_BYTES: usize = 18;
/// If more bytes than this differ from the expected start, the file never had a checksum.
const MAX_DAMAGED_BYTES: usize = 3;

/// Where a kind of file has its checksum, given as the text before the key.
#[derive(Clone, Copy)]
pub(crate) struct Checksum(&'static str);

#[derive(Debug, PartialEq)]
pub(crate) enum Integrity {
    Valid,
    Damaged,
    /// The file has no checksum.
    Unknown,
}

impl Checksum {
    /// In a file that is one object.
    pub const OBJECT: Self = Self("{");
    /// In an entry of the log.
    pub const ENTRY: Self = Self(r#"{"commitInfo":{"accrete":{"#);

    /// Inserts the checksum into `text`, whose object must have at least one other key.
    pub fn add(self, text: &str) -> String {
        match text.strip_prefix(self.0) {
            Some(rest) => self.start(rest.as_bytes()) + rest,
            None => text.to_owned(),
        }
    }

    pub fn verify(self, file: &[u8]) -> Integrity {
        let length = self.0.len() + KEY.len();
        let expected = self.0.bytes().chain(KEY.bytes());
        if expected.zip(file).filter(|(a, b)| a == *b).count() + MAX_DAMAGED_BYTES < length {
            return Integrity::Unknown;
        }
        match file.get(length + VALUE_BYTES..) {
            Some(rest) if file.starts_with(self.start(rest).as_bytes()) => Integrity::Valid,
            _ => Integrity::Damaged,
        }
    }

    /// The file's start up to `rest`, with the checksum. Line endings are not hashed, since Git and editors change
    /// them.
    fn start(self, rest: &[u8]) -> String {
        let mut hash = Xxh3::new();
        for line in rest.split(|byte| *byte == b'\n') {
            hash.update(line.trim_ascii_end());
        }
        format!("{}{KEY}{:016x}\",", self.0, hash.digest())
    }
}
