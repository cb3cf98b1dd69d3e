//! A VMM in a directory of its own, and a client for it.

use std::io::{BufRead, BufReader, Read, Write};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::Duration;
use std::{fs, thread};

use serde_json::Value;
use tempfile::TempDir;

pub struct Vmm {
    pub child: Child,
    dir: TempDir,
}

impl Vmm {
    /// Its directory holds `Image`, which is no kernel, and `data.img`.
    pub fn start(flags: &str) -> Self {
        let dir = tempfile::tempdir().unwrap();
        fs::write(dir.path().join("Image"), [1; 4096]).unwrap();
        fs::write(dir.path().join("data.img"), [0; 4096]).unwrap();
        let child = Command::new(env!("CARGO_BIN_EXE_nestvm-vmm"))
            .arg("--api-sock")
            .arg(dir.path().join("api"))
            .args(flags.split_whitespace())
            .current_dir(&dir)
            .stdin(Stdio::null())
            .stdout(fs::File::create(dir.path().join("stdout")).unwrap())
            .stderr(fs::File::create(dir.path().join("stderr")).unwrap())
            .spawn()
            .unwrap();
        let mut vmm = Self { child, dir };
        while UnixStream::connect(vmm.path("api")).is_err() {
            assert_eq!(
                vmm.child.try_wait().unwrap(),
                None,
                "{}",
                vmm.read("stderr")
            );
            thread::sleep(Duration::from_millis(5));
        }
        vmm
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.dir.path().join(name)
    }

    pub fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap()
    }

    pub fn connect(&self) -> Client {
        let stream = UnixStream::connect(self.path("api")).unwrap();
        // Only ends a hung test.
        let patience = Duration::from_secs(120);
        stream.set_read_timeout(Some(patience)).unwrap();
        Client(BufReader::new(stream))
    }

    /// `line` is a method and a path.
    pub fn request(&self, line: &str, body: &str) -> Reply {
        self.connect().request(line, body)
    }

    #[track_caller]
    pub fn get(&self, path: &str) -> Value {
        let reply = self.request(&format!("GET {path}"), "");
        assert_eq!(reply.status, 200, "{reply:?}");
        reply.body
    }

    #[track_caller]
    pub fn accepts(&self, line: &str, body: &str) {
        let reply = self.request(line, body);
        assert_eq!((reply.status, &reply.body), (204, &Value::Null), "{line}");
    }

    #[track_caller]
    pub fn refuses(&self, line: &str, body: &str, cause: &str) {
        let reply = self.request(line, body);
        assert!(
            reply.status == 400 && reply.fault().contains(cause),
            "{line} {body}: no {cause:?} in {reply:?}"
        );
    }

    pub fn wait(&mut self) -> ExitStatus {
        self.child.wait().unwrap()
    }
}

impl Drop for Vmm {
    fn drop(&mut self) {
        self.child.kill().unwrap();
        self.wait();
    }
}

pub struct Client(pub BufReader<UnixStream>);

#[derive(Debug)]
pub struct Reply {
    pub status: u16,
    pub head: String,
    pub body: Value,
}

impl Reply {
    pub fn fault(&self) -> &str {
        self.body["fault_message"].as_str().unwrap_or_default()
    }
}

impl Client {
    pub fn send(&mut self, text: &str) {
        self.0.get_mut().write_all(text.as_bytes()).unwrap();
    }

    pub fn request(&mut self, line: &str, body: &str) -> Reply {
        let length = body.len();
        self.send(&format!(
            "{line} HTTP/1.1\r\nContent-Length: {length}\r\n\r\n{body}"
        ));
        self.reply()
    }

    pub fn reply(&mut self) -> Reply {
        let mut head = String::new();
        while !head.ends_with("\r\n\r\n") {
            assert_ne!(self.0.read_line(&mut head).unwrap(), 0, "closed: {head}");
        }
        let length = (head.lines()).find_map(|line| line.strip_prefix("Content-Length: "));
        let body = length.map_or(Value::Null, |length| {
            serde_json::from_reader((&mut self.0).take(length.parse().unwrap())).unwrap()
        });
        let status = head["HTTP/1.1 ".len()..][..3].parse().unwrap();
        Reply { status, head, body }
    }

    pub fn is_closed(&mut self) -> bool {
        self.0.fill_buf().unwrap().is_empty()
    }
}
