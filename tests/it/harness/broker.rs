//! The process.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus};
use std::sync::LazyLock;
use std::sync::atomic::{AtomicUsize, Ordering};

use rdkafka::ClientConfig;
use rdkafka::admin::AdminClient;
use rdkafka::client::DefaultClientContext;
use tempfile::TempDir;

use super::{PATIENCE, Wire, eventually};

pub const BINARY: &str = env!("CARGO_BIN_EXE_whittle");

/// Killed when dropped. If the test is failing, the end of its log is printed.
pub struct Broker {
    pub port: u16,
    pub admin_port: u16,
    /// They apply from the next start, and take the place of the harness's own.
    pub flags: Vec<String>,
    home: TempDir,
    process: Option<Child>,
}

/// Under `target/`, since `/tmp` may be tmpfs, which has no direct I/O.
pub fn scratch_dir() -> TempDir {
    tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap()
}

/// At any depth.
pub fn files_in(dir: &Path) -> Vec<PathBuf> {
    let entries = dir.read_dir().into_iter().flatten().flatten();
    let within = |path: PathBuf| match path.is_dir() {
        true => files_in(&path),
        false => vec![path],
    };
    entries.flat_map(|entry| within(entry.path())).collect()
}

/// Below the ephemeral range, so that no client takes a port while its broker is down.
pub fn free_port() -> u16 {
    static NEXT: LazyLock<AtomicUsize> = LazyLock::new(|| fastrand::usize(..10_000).into());
    let next = || 10_000 + (NEXT.fetch_add(1, Ordering::Relaxed) % 10_000) as u16;
    let mut ports = std::iter::repeat_with(next);
    ports.find(|port| is_free(*port)).unwrap()
}

fn is_free(port: u16) -> bool {
    TcpListener::bind(("127.0.0.1", port)).is_ok()
}

impl Broker {
    /// With 2 shards and 512 MiB.
    pub fn start() -> Self {
        Self::start_with(&[])
    }

    pub fn start_with(flags: &[&str]) -> Self {
        let mut broker = Self::new(flags);
        broker.restart();
        broker
    }

    /// It does not run until [`restart`](Self::restart).
    pub fn new(flags: &[&str]) -> Self {
        Self {
            port: free_port(),
            admin_port: free_port(),
            flags: flags.iter().map(|flag| flag.to_string()).collect(),
            home: scratch_dir(),
            process: None,
        }
    }

    pub fn command(&self) -> Command {
        let mut command = Command::new(BINARY);
        command.arg("serve").args(&self.flags);
        for (flag, value) in [
            ("--data-dir", self.data_dir().display().to_string()),
            ("--listen", self.address()),
            ("--admin-listen", format!("127.0.0.1:{}", self.admin_port)),
            ("--shards", "2".into()),
            ("--memory", "512MiB".into()),
        ] {
            if !self.flags.iter().any(|given| given == flag) {
                command.args([flag, &value]);
            }
        }
        command
    }

    /// Kills the process if it runs, as `kill -9` does, and starts it.
    pub fn restart(&mut self) {
        self.launch(self.command());
    }

    /// Like [`restart`](Self::restart), with a command made from [`command`](Self::command).
    pub fn launch(&mut self, command: Command) {
        self.spawn(command);
        self.await_ready();
    }

    /// Does not wait, since a node of a cluster needs the others to become ready.
    pub fn spawn(&mut self, mut command: Command) {
        self.kill();
        // The kernel lets go of a dead process's rings, and so of its ports, a moment later.
        eventually("the ports are free", || {
            [self.port, self.admin_port]
                .into_iter()
                .chain(self.peer_port())
                .chain(self.http_port())
                .all(is_free)
        });
        let log = File::options()
            .create(true)
            .append(true)
            .open(self.log_path());
        let log = log.unwrap();
        command.stdout(log.try_clone().unwrap()).stderr(log);
        self.process = Some(command.spawn().unwrap());
    }

    fn peer_port(&self) -> Option<u16> {
        let after = |flag| self.flags.iter().skip_while(|it| *it != flag).nth(1);
        let own = format!("{}@127.0.0.1:", after("--node-id")?);
        let mut peers = after("--peers")?.split(',');
        peers.find_map(|peer| peer.strip_prefix(&own)?.parse().ok())
    }

    fn http_port(&self) -> Option<u16> {
        let port = |flag: &String| flag.strip_prefix("--http-listen=127.0.0.1:")?.parse().ok();
        self.flags.iter().find_map(port)
    }

    pub fn is_running(&self) -> bool {
        self.process.is_some()
    }

    pub fn await_ready(&mut self) {
        eventually("the broker is ready", || {
            let exit = self.process.as_mut().unwrap().try_wait().unwrap();
            assert_eq!(exit, None, "the broker exited");
            self.try_http("/ready").is_ok_and(|(code, _)| code == 200)
        });
    }

    pub fn kill(&mut self) {
        if let Some(mut process) = self.process.take() {
            process.kill().unwrap();
            process.wait().unwrap();
        }
    }

    /// Sends SIGTERM, and waits.
    pub fn stop(&mut self) -> ExitStatus {
        // SAFETY: it takes no pointer. The child has not been waited for, so the id is still its own.
        assert_eq!(unsafe { libc::kill(self.pid() as i32, libc::SIGTERM) }, 0);
        let process = self.process.as_mut().unwrap();
        eventually("the broker stops", || process.try_wait().unwrap().is_some());
        self.process.take().unwrap().wait().unwrap()
    }

    pub fn pid(&self) -> u32 {
        self.process.as_ref().unwrap().id()
    }

    pub fn address(&self) -> String {
        format!("127.0.0.1:{}", self.port)
    }

    pub fn data_dir(&self) -> PathBuf {
        self.home.path().join("data")
    }

    /// How many files of its data directory hold this text.
    pub fn files_holding(&self, text: &str) -> usize {
        let files = files_in(&self.data_dir());
        let contents = files.iter().filter_map(|path| fs::read(path).ok());
        let holds = |content: &Vec<u8>| memchr::memmem::find(content, text.as_bytes()).is_some();
        contents.filter(holds).count()
    }

    fn log_path(&self) -> PathBuf {
        self.home.path().join("broker.log")
    }

    /// All that it has written, over every start.
    pub fn log(&self) -> String {
        String::from_utf8_lossy(&fs::read(self.log_path()).unwrap_or_default()).into_owned()
    }

    /// The most memory that the process has had resident, in bytes. An unoptimised program is
    /// over twice as large as the one that `--memory` allows for, and counts only as that.
    pub fn peak_memory(&self) -> usize {
        const RELEASE_PROGRAM_BYTES: usize = 20 << 20;
        let status = fs::read_to_string(format!("/proc/{}/status", self.pid())).unwrap();
        let bytes_of = |name: &str| {
            let line = status.lines().find_map(|line| line.strip_prefix(name));
            let kibibytes = line.unwrap().trim_end_matches("kB").trim();
            kibibytes.parse::<usize>().unwrap() << 10
        };
        bytes_of("VmHWM:") - bytes_of("RssFile:").saturating_sub(RELEASE_PROGRAM_BYTES)
    }

    /// The status and body of a GET on the admin port.
    pub fn http(&self, path: &str) -> (u16, String) {
        self.try_http(path).unwrap()
    }

    fn try_http(&self, path: &str) -> io::Result<(u16, String)> {
        let mut stream = TcpStream::connect(("127.0.0.1", self.admin_port))?;
        stream.set_read_timeout(Some(PATIENCE))?;
        stream.write_all(format!("GET {path} HTTP/1.1\r\nHost: test\r\n\r\n").as_bytes())?;
        let mut response = String::new();
        stream.read_to_string(&mut response)?;
        let parts = response.split_once("\r\n\r\n");
        let (head, body) = parts.ok_or(io::ErrorKind::UnexpectedEof)?;
        Ok((head[9..12].parse().unwrap(), body.to_owned()))
    }

    /// The sum of a metric's samples whose labels contain `labels`.
    pub fn metric(&self, name: &str, labels: &str) -> f64 {
        let value = |line: &str| {
            let (found, value) = line.strip_prefix(name)?.rsplit_once(' ')?;
            let is_match = (found.is_empty() || found.starts_with('{')) && found.contains(labels);
            is_match.then(|| value.parse::<f64>().unwrap())
        };
        self.http("/metrics").1.lines().filter_map(value).sum()
    }

    pub fn connect(&self) -> Wire {
        Wire::connect(self.port)
    }

    /// For any librdkafka client.
    pub fn client_config(&self, settings: &[(&str, &str)]) -> ClientConfig {
        let mut config = ClientConfig::new();
        config.set("bootstrap.servers", self.address());
        for (name, value) in settings {
            config.set(*name, *value);
        }
        config
    }

    /// Wait for its futures with `futures_lite::future::block_on`.
    pub fn admin(&self) -> AdminClient<DefaultClientContext> {
        self.client_config(&[]).create().unwrap()
    }
}

impl Drop for Broker {
    fn drop(&mut self) {
        self.kill();
        if std::thread::panicking() {
            let log = self.log();
            let last: Vec<_> = log.lines().rev().take(30).collect();
            last.iter()
                .rev()
                .for_each(|line| eprintln!("broker: {line}"));
        }
    }
}
