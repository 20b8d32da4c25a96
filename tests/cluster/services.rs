//! A scheduler and its executors, which end with the test.

use std::io::{BufRead, BufReader};
use std::net::SocketAddr;
use std::process::{Child, Command, Stdio};

use accrete::cluster::Cluster;
use tempfile::TempDir;

pub const KEY_ID: &str = "writer-key-id";
pub const SECRET: &str = "writer-secret";

pub fn s3_server() -> Option<String> {
    std::env::var("ACCRETE_TEST_S3").ok()
}

/// This process's address. Under `.ci/cluster-namespaces`, each service has another.
pub fn own_host() -> String {
    std::env::var("ACCRETE_TEST_HOST").unwrap_or("127.0.0.1".into())
}

/// The script that starts a service on a host of its own, if the tests run under it.
pub fn launcher() -> Option<String> {
    std::env::var("ACCRETE_TEST_LAUNCHER").ok()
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

/// The same on `host`, if there is a launcher.
fn accrete_on(host: &str, args: &[&str]) -> Command {
    let plain = accrete(args);
    let Some(launcher) = launcher() else {
        return plain;
    };
    let mut command = Command::new(launcher);
    command.args(["--service", host]);
    command.arg(plain.get_program()).args(args).env_clear();
    command.envs(plain.get_envs().map(|(key, value)| (key, value.unwrap())));
    command.envs(["PATH", "TMPDIR"].map(|key| (key, std::env::var(key).unwrap())));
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
        Self::start(
            "scheduler",
            &["scheduler", "--port=0", "--executor-timeout=8s"],
        )
    }

    pub fn executor(scheduler: &str) -> Self {
        Self::executor_on(0, scheduler)
    }

    fn executor_on(host: usize, scheduler: &str) -> Self {
        let cluster = format!("--cluster={scheduler}");
        let args = [
            "executor",
            "--port=0",
            "--tasks=1",
            "--work-dir=.",
            &cluster,
        ];
        Self::start(&format!("executor-{host}"), &args)
    }

    fn start(host: &str, args: &[&str]) -> Self {
        let (folder, mut command) = (tempfile::tempdir().unwrap(), accrete_on(host, args));
        let mut process = command
            .current_dir(&folder)
            .stderr(Stdio::piped())
            .spawn()
            .unwrap();
        let mut lines = BufReader::new(process.stderr.take().unwrap())
            .lines()
            .map_while(Result::ok)
            .filter(|line| !line.contains("authenticates no one"));
        let first = lines.next().unwrap();
        let name = first
            .split([' ', '/'])
            .find(|word| word.parse::<SocketAddr>().is_ok());
        let name = name
            .unwrap_or_else(|| panic!("no address: {first}"))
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
        let executors = [0, 1].map(|host| Service::executor_on(host, &scheduler.name));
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
