//! Spill files, as lists of blocks in one file that has no name.
//!
//! However many there are, they take one descriptor, and the system frees them even if the process
//! is killed. The file is closed whenever no block is in use.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::path::PathBuf;
use std::pin::Pin;
use std::sync::Arc;

use bytes::Bytes;
use datafusion::error::Result;
use datafusion::execution::{SpillFile, SpillWriter, TempFileFactory};
use futures::Stream;
use parking_lot::Mutex;

use crate::error::Error;

const BLOCK: usize = 256 << 10;

#[derive(Debug)]
pub(super) struct Disk {
    folder: Option<PathBuf>,
    blocks: Mutex<Blocks>,
}

#[derive(Debug, Default)]
struct Blocks {
    file: Option<File>,
    /// Where the next new block starts.
    end: u64,
    free: Vec<u64>,
    written: u64,
}

/// `TMPDIR` if that is set, and else `/var/tmp`, since `/tmp` is often in memory.
pub(crate) fn usual_spill_dir() -> PathBuf {
    let usable = |folder: &PathBuf| tempfile::tempfile_in(folder).is_ok();
    let on_disk =
        Some("/var/tmp".into()).filter(|it| std::env::var_os("TMPDIR").is_none() && usable(it));
    on_disk.unwrap_or_else(std::env::temp_dir)
}

impl Disk {
    pub fn new(folder: Option<PathBuf>) -> Self {
        Self {
            folder,
            blocks: Mutex::default(),
        }
    }

    pub fn bytes_written(&self) -> u64 {
        self.blocks.lock().written
    }

    pub fn bytes_held(&self) -> u64 {
        self.blocks.lock().end
    }

    fn folder(&self) -> PathBuf {
        self.folder.clone().unwrap_or_else(usual_spill_dir)
    }

    /// The file, positioned at `offset`.
    fn at<'a>(&self, blocks: &'a mut Blocks, offset: u64) -> io::Result<&'a mut File> {
        let file = match blocks.file.take() {
            Some(file) => file,
            None => {
                let folder = self.folder();
                std::fs::create_dir_all(&folder)?;
                tempfile::tempfile_in(folder)?
            }
        };
        let file = blocks.file.insert(file);
        file.seek(SeekFrom::Start(offset))?;
        Ok(file)
    }

    fn failure(&self, cause: io::Error) -> Error {
        Error::file(
            self.folder().display(),
            format!(
                "cannot spill rows here ({cause}); set Memory::with_spill_dir to a folder with room, or raise the MemoryLimit"
            ),
        )
    }
}

/// Makes DataFusion's spill files, and ours.
pub(super) struct SpillFileFactory(pub Arc<Disk>);

impl TempFileFactory for SpillFileFactory {
    fn create_temp_file(&self, _: &str) -> Result<Arc<dyn SpillFile>> {
        Ok(Arc::new(Handle(Arc::new(BlockFile {
            disk: self.0.clone(),
            extent: Mutex::default(),
        }))))
    }
}

/// One spill file. It may be read while it is being written.
struct BlockFile {
    disk: Arc<Disk>,
    extent: Mutex<Extent>,
}

#[derive(Default)]
struct Extent {
    starts: Vec<u64>,
    length: usize,
}

impl BlockFile {
    /// Appends as much of `bytes` as fits in a block.
    fn append(&self, bytes: &[u8]) -> io::Result<usize> {
        let (mut extent, mut blocks) = (self.extent.lock(), self.disk.blocks.lock());
        let (block, within) = (extent.length / BLOCK, extent.length % BLOCK);
        if block == extent.starts.len() {
            let start = blocks.free.pop().unwrap_or(blocks.end);
            blocks.end = blocks.end.max(start + BLOCK as u64);
            extent.starts.push(start);
        }
        let bytes = &bytes[..bytes.len().min(BLOCK - within)];
        let offset = extent.starts[block] + within as u64;
        self.disk.at(&mut blocks, offset)?.write_all(bytes)?;
        blocks.written += bytes.len() as u64;
        extent.length += bytes.len();
        Ok(bytes.len())
    }

    /// The bytes from `position` to the end of its block, or `None` at the end.
    fn read(&self, position: usize) -> io::Result<Option<Bytes>> {
        let extent = self.extent.lock();
        let (block, within) = (position / BLOCK, position % BLOCK);
        let mut bytes = vec![0; (extent.length - position).min(BLOCK - within)];
        if bytes.is_empty() {
            return Ok(None);
        }
        let (offset, mut blocks) = (
            extent.starts[block] + within as u64,
            self.disk.blocks.lock(),
        );
        self.disk.at(&mut blocks, offset)?.read_exact(&mut bytes)?;
        Ok(Some(bytes.into()))
    }
}

impl Drop for BlockFile {
    fn drop(&mut self) {
        let mut blocks = self.disk.blocks.lock();
        // In reverse, so that they are used again in order.
        let starts = self.extent.get_mut().starts.iter().rev();
        blocks.free.extend(starts);
        if blocks.free.len() as u64 * BLOCK as u64 == blocks.end {
            *blocks = Blocks {
                written: blocks.written,
                ..Blocks::default()
            };
        }
    }
}

struct Handle(Arc<BlockFile>);

impl SpillFile for Handle {
    fn size(&self) -> Option<u64> {
        Some(self.0.extent.lock().length as u64)
    }

    fn read_stream(&self) -> Result<Pin<Box<dyn Stream<Item = Result<Bytes>> + Send>>> {
        let (file, mut position) = (self.0.clone(), 0);
        let blocks = std::iter::from_fn(move || match file.read(position) {
            Ok(bytes) => bytes.inspect(|bytes| position += bytes.len()).map(Ok),
            Err(cause) => Some(Err(file.disk.failure(cause).into())),
        });
        Ok(Box::pin(futures::stream::iter(blocks)))
    }

    fn open_writer(&self) -> Result<Box<dyn SpillWriter>> {
        let file = Handle(self.0.clone());
        Ok(Box::new(Writer(io::BufWriter::new(file))))
    }
}

impl Write for Handle {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        (self.0.append(bytes)).map_err(|cause| io::Error::other(self.0.disk.failure(cause)))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Arrow writes each buffer's padding on its own.
struct Writer(io::BufWriter<Handle>);

impl Write for Writer {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.0.flush()
    }
}

impl SpillWriter for Writer {
    fn finish(&mut self) -> Result<()> {
        Ok(self.0.flush()?)
    }
}
