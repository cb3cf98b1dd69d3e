//! What ten times the disk, the data or the results cost, in processor time and in memory.

#[allow(dead_code, reason = "the tests use the rest")]
#[path = "../tests/stacks/harness.rs"]
mod harness;

use std::fs::{self, File};
use std::path::Path;
use std::process::{Command, Stdio};
use std::thread;
use std::time::Duration;

use harness::{Invocation, emulated, image, nestvm, noise};
use nix::sys::resource::{UsageWho, getrusage};
use nix::sys::time::TimeValLike;
use serde_json::Value;

const SAMPLE_RESULTS: &str = include_str!("../tests/samples/result-format-1.json");
const SAMPLING_INTERVAL: Duration = Duration::from_millis(20);

/// A name, the usual size, its unit, and what prepares a command of any size in a directory.
type Case = (
    &'static str,
    usize,
    &'static str,
    fn(usize, &Path) -> Command,
);

/// Ten times the usual stream is more than L0 and L1 together could hold.
const CASES: [Case; 7] = [
    ("disk, attached", 10, "GiB", attach_disk),
    ("disk, read and written", 40, "MiB", rewrite_disk),
    ("standard input to output", 40, "MiB", pass_through),
    ("run --copy", 20, "MiB", copy_in),
    ("run --copy-out", 20, "MiB", copy_out),
    ("measure --copy", 20, "MiB", measure_copy),
    ("report, in every format", 200, "runs", report),
];

fn attach_disk(gib: usize, here: &Path) -> Command {
    let disk = File::create(here.join("disk")).unwrap();
    disk.set_len((gib as u64) << 30).unwrap();
    let last_mib = (gib << 10) - 1;
    let mut command = emulated("run --disk disk");
    command.script(&format!(
        "dd if=/dev/urandom of=/dev/vda bs=1M count=1 seek={last_mib} conv=fsync"
    ));
    command
}

fn rewrite_disk(mib: usize, here: &Path) -> Command {
    fs::write(here.join("disk"), noise(mib << 20)).unwrap();
    let mut command = emulated("run --memory 96M --disk disk");
    command.script("dd if=/dev/vda of=/dev/vda bs=1M iflag=direct oflag=direct conv=fsync");
    command
}

fn pass_through(mib: usize, _: &Path) -> Command {
    let mut command = emulated("run --memory 96M");
    command.script("cat").input(&noise(mib << 20));
    command
}

fn with_data(words: &str, mib: usize, here: &Path) -> Command {
    fs::write(here.join("data"), noise(mib << 20)).unwrap();
    let mut command = emulated(words);
    let has_arrived = format!("test $(stat -c %s data) = {}", mib << 20);
    command.copy("data", "data").script(&has_arrived);
    command
}

fn copy_in(mib: usize, here: &Path) -> Command {
    with_data("run", mib, here)
}

fn measure_copy(mib: usize, here: &Path) -> Command {
    with_data("measure --depth 1", mib, here)
}

fn copy_out(mib: usize, _: &Path) -> Command {
    let mut command = emulated("run --copy-out data:data");
    command.script(&format!(
        "dd if=/dev/urandom of=data bs=1M count={mib} iflag=fullblock"
    ));
    command
}

fn report(count: usize, here: &Path) -> Command {
    let mut results: Value = serde_json::from_str(SAMPLE_RESULTS).unwrap();
    let samples = results["runs"].as_array().unwrap().clone();
    let distinct = |(index, run): (usize, &Value)| {
        let mut run = run.clone();
        run["kernel"] = format!("7.3.{}", index / samples.len()).into();
        run
    };
    let runs = samples.iter().cycle().take(count).enumerate();
    results["runs"] = runs.map(distinct).collect();
    fs::write(here.join("in"), format!("{results:#}")).unwrap();
    nestvm("report in --html html --svg svg --csv csv --baseline in --fail-over 1")
}

/// The processor time of every child that has ended, and of theirs.
fn seconds_of_children() -> f64 {
    let usage = getrusage(UsageWho::RUSAGE_CHILDREN).unwrap();
    (usage.user_time() + usage.system_time()).num_milliseconds() as f64 / 1e3
}

fn peak_kib(pid: u32) -> Option<u64> {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
    let peak = status.split_once("VmHWM:")?.1;
    peak.split_whitespace().next()?.parse().ok()
}

/// The seconds of nestvm and its emulator, and nestvm's own peak memory in MiB.
fn cost(prepare: fn(usize, &Path) -> Command, size: usize) -> (f64, f64) {
    let here = tempfile::tempdir().unwrap();
    let errors = here.path().join("errors");
    let mut command = prepare(size, here.path());
    command.current_dir(&here).stdout(Stdio::null());
    command.stderr(File::create(&errors).unwrap());

    let (before, mut peak) = (seconds_of_children(), 0);
    let mut child = command.spawn().unwrap();
    while child.try_wait().unwrap().is_none() {
        peak = peak_kib(child.id()).unwrap_or(peak);
        thread::sleep(SAMPLING_INTERVAL);
    }
    let errors = fs::read_to_string(errors).unwrap();
    assert!(child.wait().unwrap().success(), "{command:?}: {errors}");
    (seconds_of_children() - before, peak as f64 / 1024.0)
}

fn main() {
    image("kernel");
    for (name, size, unit, prepare) in CASES {
        let (seconds, mib) = cost(prepare, size);
        let (more_seconds, more_mib) = cost(prepare, 10 * size);
        println!(
            "scaling: {name}, {size} and {} {unit}: {seconds:.2} and {more_seconds:.2} s ({:.1}x), \
             {mib:.0} and {more_mib:.0} MiB",
            10 * size,
            more_seconds / seconds
        );
    }
}
