//! Runs the user's command, in the manner of sshd.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::OwnedFd;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::Path;
use std::process::{Command, ExitStatus};
use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use anyhow::Result;
use nestvm_protocol::{
    Chunk, ChunkWriter, Event, Receiver, Request, Run, Sender, Terminal, WindowSize, archive,
};
use nix::fcntl::{FcntlArg, FdFlag, fcntl};

use crate::uplink::Uplink;

/// How long a terminal's last output may take, once the command has ended. Background jobs can
/// hold a terminal open for ever.
const TERMINAL_DRAIN: Duration = Duration::from_secs(1);

const END_OF_INPUT: u8 = 0x04;

type Output = (File, fn(Vec<u8>) -> Event);

pub fn run(run: &Run, uplink: Uplink) -> Result<()> {
    let status = execute(run, uplink.requests, &uplink.events)?;
    uplink.events.send(&Event::Exited(status))?;
    for path in &run.copy_out {
        copy_out(path, &uplink.events)?;
    }
    Ok(())
}

fn execute(run: &Run, requests: Receiver<Request>, events: &Sender<Event>) -> Result<u8> {
    let mut command = Command::new(&run.program);
    command.args(&run.args);
    let (input, outputs) = match &run.terminal {
        Some(terminal) => attach_terminal(&mut command, terminal)?,
        None => attach_pipes(&mut command)?,
    };
    let spawned = command.spawn();
    // It holds the command's ends of the streams, which would never end otherwise.
    drop(command);

    let is_terminal = run.terminal.is_some();
    thread::spawn(move || feed(requests, input, is_terminal));
    let mut child = match spawned {
        Ok(child) => child,
        Err(error) => {
            let message = format!("nestvm: cannot run {}: {error}\n", run.program.display());
            events.send(&Event::Stderr(message.into_bytes()))?;
            return Ok(if error.kind() == io::ErrorKind::NotFound {
                127
            } else {
                126
            });
        }
    };

    let (pumping, drained) = mpsc::channel::<()>();
    for (output, wrap) in outputs {
        let (events, pumping) = (events.clone(), pumping.clone());
        thread::spawn(move || {
            // A terminal ends with an error, and a broken link fails the next send too.
            let _ = events.pump(output, wrap);
            drop(pumping);
        });
    }
    drop(pumping);
    let status = child.wait()?;
    let _ = drained.recv_timeout(if is_terminal {
        TERMINAL_DRAIN
    } else {
        Duration::MAX
    });
    Ok(shell_status(status))
}

fn shell_status(status: ExitStatus) -> u8 {
    let code = status.code().or(status.signal().map(|signal| 128 + signal));
    code.and_then(|code| u8::try_from(code).ok())
        .unwrap_or(u8::MAX)
}

fn attach_pipes(command: &mut Command) -> io::Result<(File, Vec<Output>)> {
    let (stdin, stdout, stderr) = (io::pipe()?, io::pipe()?, io::pipe()?);
    command.stdin(stdin.0).stdout(stdout.1).stderr(stderr.1);
    let outputs: Vec<Output> = vec![
        (OwnedFd::from(stdout.0).into(), Event::Stdout),
        (OwnedFd::from(stderr.0).into(), Event::Stderr),
    ];
    Ok((OwnedFd::from(stdin.1).into(), outputs))
}

fn attach_terminal(command: &mut Command, terminal: &Terminal) -> io::Result<(File, Vec<Output>)> {
    let pty = nix::pty::openpty(None, None)?;
    for end in [&pty.master, &pty.slave] {
        fcntl(end, FcntlArg::F_SETFD(FdFlag::FD_CLOEXEC))?;
    }
    let master = File::from(pty.master);
    resize(&master, terminal.size)?;
    command
        .env("TERM", &terminal.kind)
        .stdin(pty.slave.try_clone()?)
        .stdout(pty.slave.try_clone()?)
        .stderr(pty.slave);
    let take_terminal = || {
        rustix::process::setsid()?;
        Ok(rustix::process::ioctl_tiocsctty(rustix::stdio::stdin())?)
    };
    // SAFETY: the closure makes two system calls, and neither allocates nor takes a lock.
    unsafe { command.pre_exec(take_terminal) };
    Ok((master.try_clone()?, vec![(master, Event::Stdout)]))
}

fn resize(terminal: &File, size: WindowSize) -> io::Result<()> {
    let size = rustix::termios::Winsize {
        ws_row: size.rows,
        ws_col: size.columns,
        ws_xpixel: 0,
        ws_ypixel: 0,
    };
    Ok(rustix::termios::tcsetwinsize(terminal, size)?)
}

/// Passes input on until it ends or the command stops taking it.
fn feed(mut requests: Receiver<Request>, mut input: File, is_terminal: bool) -> io::Result<()> {
    while let Some(request) = requests.receive()? {
        match request {
            Request::Chunk(Chunk(bytes)) if !bytes.is_empty() => input.write_all(&bytes)?,
            Request::Resize(size) => resize(&input, size)?,
            _ if is_terminal => input.write_all(&[END_OF_INPUT])?,
            _ => break,
        }
    }
    Ok(())
}

fn copy_out(path: &Path, events: &Sender<Event>) -> io::Result<()> {
    ChunkWriter::stream(
        |chunk| events.send(&Event::Chunk(chunk)),
        |out| archive::pack(path, out),
    )
    .or_else(|error| events.send(&Event::CopyFailed(error.to_string())))
}
