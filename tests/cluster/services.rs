//! A scheduler and its executors, which end with the test.

use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};

use accrete::cluster::Cluster;
use tempfile::TempDir;

pub const KEY_ID: &str = "writer-key-id";
pub const SECRET: &str = "writer-secret";

pub fn s3_server() -> Option<String> {
    std::env::var("ACCRETE_TEST_S3").ok()
}

/// The binary, with none of the developer's own settings, and credentials for the S3 server if there is one.
pub fn accrete(args: &[&str]) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_accrete"));
    command.args(args).env_clear();
    if let Some(endpoint) = s3_server() {
        command.envs([
            ("AWS_ENDPOINT", endpoint.as_str()),
            ("AWS_ALLOW_HTTP", "true"),
            ("AWS_ACCESS_KEY_ID", KEY_ID),
            ("AWS_SECRET_ACCESS_KEY", SECRET),
        ]);
    }
    command
}

pub struct Service {
    process: Child,
    /// Its host and port.
    pub name: String,
    _folder: TempDir,
}

impl Service {
    pub fn scheduler() -> Self {
        Self::start(&["scheduler", "--port", "0", "--executor-timeout", "8s"])
    }

    pub fn executor(scheduler: &str) -> Self {
        Self::start(&[
            "executor",
            "--port=0",
            "--tasks=1",
            "--work-dir=.",
            "--cluster",
            scheduler,
        ])
    }

    fn start(args: &[&str]) -> Self {
        let (folder, mut command) = (tempfile::tempdir().unwrap(), accrete(args));
        let mut process = command
            .current_dir(&folder)
            .stderr(Stdio::piped())
            .spawn()
            .unwrap();
        let mut lines = BufReader::new(process.stderr.take().unwrap())
            .lines()
            .map_while(Result::ok);
        let first = lines.next().unwrap();
        let name = first
            .split([' ', '/'])
            .find(|word| word.starts_with("127.0.0.1:"));
        let name = name
            .unwrap_or_else(|| panic!("not on loopback: {first}"))
            .to_owned();
        if args[0] == "executor" {
            assert_eq!(lines.next().unwrap(), "It has joined");
        }
        std::thread::spawn(move || lines.for_each(|line| println!("{line}")));
        Self {
            process,
            name,
            _folder: folder,
        }
    }

    /// Whether it ends by itself and in order, within a minute.
    pub fn ends(&mut self) -> bool {
        let ended = (0..600).find_map(|_| {
            std::thread::sleep(std::time::Duration::from_millis(100));
            self.process.try_wait().unwrap()
        });
        ended.is_some_and(|status| status.success())
    }

    /// Sends `KILL`, `STOP` or the like.
    pub fn signal(&self, name: &str) {
        let kill = format!("kill -{name} {}", self.process.id());
        assert!(
            Command::new("sh")
                .args(["-c", &kill])
                .status()
                .unwrap()
                .success()
        );
    }
}

impl Drop for Service {
    fn drop(&mut self) {
        _ = self.process.kill();
        _ = self.process.wait();
    }
}

pub struct Services {
    pub scheduler: Service,
    pub executors: [Service; 2],
}

impl Services {
    pub fn start() -> Self {
        let scheduler = Service::scheduler();
        let executors = [(); 2].map(|()| Service::executor(&scheduler.name));
        Self {
            scheduler,
            executors,
        }
    }

    pub fn forced(&self) -> Cluster {
        forced(&self.scheduler.name)
    }
}

/// The cluster at `url`, for every write however small.
pub fn forced(url: &str) -> Cluster {
    Cluster::new(url).unwrap().with_threshold(0)
}
