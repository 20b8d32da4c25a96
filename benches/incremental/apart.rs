//! Steps that run once, each in a process of its own, so that its peak memory is its own.

use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Instant;

use accrete::{Engine, Figures, Memory, MemoryLimit};
use serde::{Deserialize, Serialize};

const STEP: &str = "ACCRETE_BENCH_STEP";
/// Half of the lowest default, which is that of macOS.
const OPEN_FILES: u32 = 128;

/// Work to do on the lake in the current folder.
#[derive(Serialize, Deserialize)]
pub enum Step {
    Memory(crate::memory::Step),
    Breadth(crate::breadth::Step),
    Audit(crate::audit::Step),
}

/// What a step did and cost.
#[derive(Serialize, Deserialize)]
pub struct Cost {
    pub seconds: f64,
    /// 0 where the system does not tell.
    pub peak_bytes: u64,
    pub bytes_spilled: u64,
    pub rows_inserted: u64,
    pub rows_updated: u64,
    pub rows_deleted: u64,
}

/// Whether the command line asks for `group`. Criterion's own filter would run a step ten times.
pub fn is_wanted(group: &str) -> bool {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let mut filters = arguments
        .iter()
        .filter(|it| !it.starts_with('-'))
        .peekable();
    let only_lists = arguments.iter().any(|it| it == "--list");
    let names = |filter: &String| filter.split('|').any(|name| name == group);
    !only_lists && (filters.peek().is_none() || filters.any(names))
}

impl Step {
    pub fn run(&self, folder: &Path, limit: MemoryLimit) -> Cost {
        let output = Command::new("sh")
            .args(["-c", &format!("ulimit -n {OPEN_FILES} && exec \"$0\"")])
            .arg(std::env::current_exe().unwrap())
            .env(STEP, serde_json::to_string(&(self, limit.bytes())).unwrap())
            .current_dir(folder)
            .stderr(Stdio::inherit())
            .output()
            .unwrap();
        assert!(
            output.status.success(),
            "the step failed: {}",
            output.status
        );
        serde_json::from_slice(&output.stdout).unwrap()
    }

    async fn work(&self, engine: &Engine) -> Figures {
        let model = match self {
            Self::Memory(step) => step.model(),
            Self::Breadth(step) => step.model(),
            Self::Audit(step) => {
                step.run(engine).await;
                return Figures::default();
            }
        };
        engine.run(&model).await.unwrap().figures
    }
}

/// Runs the step that this process was started for, and tells whether there was one.
pub fn run_own_step() -> bool {
    let Ok(text) = std::env::var(STEP) else {
        return false;
    };
    let (step, limit): (Step, usize) = serde_json::from_str(&text).unwrap();
    let memory = Memory::new(limit.to_string().parse().unwrap());
    let engine = Engine::open("lake").unwrap().with_memory(&memory);
    let (runtime, started) = (tokio::runtime::Runtime::new().unwrap(), Instant::now());
    let figures = runtime.block_on(step.work(&engine));
    let cost = Cost {
        seconds: started.elapsed().as_secs_f64(),
        peak_bytes: peak_bytes().unwrap_or(0),
        bytes_spilled: memory.bytes_spilled(),
        rows_inserted: figures.rows_inserted,
        rows_updated: figures.rows_updated,
        rows_deleted: figures.rows_deleted,
    };
    println!("{}", serde_json::to_string(&cost).unwrap());
    true
}

/// The most that this process has had resident, on Linux.
fn peak_bytes() -> Option<u64> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    let line = status.lines().find_map(|it| it.strip_prefix("VmHWM:"))?;
    Some(line.split_whitespace().next()?.parse::<u64>().ok()? * 1024)
}
