//! Tells a stack the time. A level starts from a clock that counts whole seconds, and an emulator's
//! counts instructions, so it falls behind under load.

use std::io;
use std::thread;
use std::time::{Duration, SystemTime};

use nestvm_protocol::{Request, Sender};

/// Only L0 wakes for it, unless the time is off.
const INTERVAL: Duration = Duration::from_secs(2);
/// A smaller lag is not worth waking every level for.
const TOLERANCE: Duration = Duration::from_millis(500);

fn tell(requests: &Sender<Request>, tolerance: Duration) -> io::Result<()> {
    let now = SystemTime::now();
    requests.send(&Request::Clock { now, tolerance })
}

/// Comes before a command, so that no file which the host has saved lies in its future.
pub fn set_right(requests: &Sender<Request>) -> io::Result<()> {
    tell(requests, Duration::ZERO)
}

/// Goes on until the stack has ended.
pub fn keep_right(requests: Sender<Request>) {
    thread::spawn(move || {
        while {
            thread::sleep(INTERVAL);
            tell(&requests, TOLERANCE).is_ok()
        } {}
    });
}
