//! As much of a client for Firecracker's API as the workloads need.

use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;
use std::process::Child;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Value, json};

use super::config::API_SOCKET;
use super::prepared::PreparedVm;

const POLL: Duration = Duration::from_micros(200);
/// For a guest that shares its processor with a hundred others.
const BALLOON_PATIENCE: Duration = Duration::from_mins(1);

pub struct Api(BufReader<UnixStream>);

impl Api {
    /// Waits for the VMM to listen.
    pub fn connect(vm: &PreparedVm, vmm: &mut Child) -> Result<Self> {
        loop {
            if let Ok(stream) = UnixStream::connect(vm.path(API_SOCKET)) {
                return Ok(Self(BufReader::new(stream)));
            }
            if vmm.try_wait()?.is_some() {
                bail!("the VMM did not serve its API: {}", vm.wait(vmm)?);
            }
            thread::sleep(POLL);
        }
    }

    /// `line` is a method and a path.
    pub fn send(&mut self, line: &str, body: &Value) -> Result<()> {
        self.request(line, &body.to_string()).map(drop)
    }

    /// Has the guest's balloon take so much memory, which the VMM frees, and then give it back.
    pub fn cycle_balloon(&mut self, mib: u32) -> Result<()> {
        for amount in [mib, 0] {
            self.send("PATCH /balloon", &json!({"amount_mib": amount}))?;
            let start = Instant::now();
            loop {
                thread::sleep(POLL.max(start.elapsed() / 2));
                let statistics = self.request("GET /balloon/statistics", "")?;
                if statistics["actual_pages"] == statistics["target_pages"] {
                    break;
                }
                ensure!(
                    start.elapsed() < BALLOON_PATIENCE,
                    "its guest's balloon does not move; that kernel needs CONFIG_VIRTIO_BALLOON=y"
                );
            }
        }
        Ok(())
    }

    fn request(&mut self, line: &str, body: &str) -> Result<Value> {
        let request = format!(
            "{line} HTTP/1.1\r\nContent-Length: {}\r\n\r\n{body}",
            body.len()
        );
        (self.0.get_mut().write_all(request.as_bytes()))
            .with_context(|| format!("the VMM ended before {line}"))?;
        let mut head = String::new();
        while !head.ends_with("\r\n\r\n") {
            ensure!(
                self.0.read_line(&mut head)? > 0,
                "the VMM ended during {line}"
            );
        }
        if head.starts_with("HTTP/1.1 204") {
            return Ok(Value::Null);
        }
        let mut replies = serde_json::Deserializer::from_reader(&mut self.0).into_iter();
        let reply: Value = replies.next().transpose()?.unwrap_or_default();
        ensure!(
            head.starts_with("HTTP/1.1 200"),
            "{line}: {}",
            reply["fault_message"]
        );
        Ok(reply)
    }
}
