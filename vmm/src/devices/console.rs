//! The host's end of the serial port.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, IsTerminal, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::FileTypeExt;

use crate::events::wait_writable;

/// How much output may wait for a slow reader before the guest has to.
const BACKLOG_LIMIT: usize = 256 << 10;
/// How long a reader may take nothing before it counts as gone.
const PATIENCE_MS: i32 = 5000;

/// Standard input, if it is a terminal or a pipe, and standard output.
pub fn standard_streams() -> io::Result<(Option<File>, Output)> {
    let input = File::from(io::stdin().as_fd().try_clone_to_owned()?);
    let is_stream = input.is_terminal() || input.metadata()?.file_type().is_fifo();
    let output = io::stdout().as_fd().try_clone_to_owned()?;
    Ok((is_stream.then_some(input), Output::new(output.into())))
}

/// Buffered output that loses nothing to a slow reader, and does not wait for an absent one.
pub struct Output {
    file: File,
    backlog: VecDeque<u8>,
    patience_ms: i32,
    /// The reader has used up our patience. Bytes that do not fit are dropped until it returns.
    stalled: bool,
}

impl Output {
    pub fn new(file: File) -> Self {
        Self {
            file,
            backlog: VecDeque::new(),
            patience_ms: PATIENCE_MS,
            stalled: false,
        }
    }

    /// Another way to the same file, without this one's backlog.
    pub fn try_clone(&self) -> io::Result<Self> {
        self.file.try_clone().map(Self::new)
    }

    pub fn is_empty(&self) -> bool {
        self.backlog.is_empty()
    }

    /// Writes what the reader has room for.
    pub fn send(&mut self) {
        self.send_down_to(0, 0);
    }

    /// Writes everything, unless the reader is gone.
    pub fn drain(&mut self) {
        self.drain_down_to(0);
    }

    fn drain_down_to(&mut self, len: usize) {
        self.send_down_to(len, if self.stalled { 0 } else { self.patience_ms });
        self.stalled = self.backlog.len() > len;
    }

    /// The file is shared with other processes, so it cannot be made non-blocking. A writable pipe
    /// takes `PIPE_BUF` bytes without blocking.
    fn send_down_to(&mut self, len: usize, timeout_ms: i32) {
        use io::ErrorKind::{Interrupted, WouldBlock};

        while self.backlog.len() > len && wait_writable(&self.file, timeout_ms) {
            let (front, _) = self.backlog.as_slices();
            match self.file.write(&front[..front.len().min(libc::PIPE_BUF)]) {
                Ok(count @ 1..) => drop(self.backlog.drain(..count)),
                Err(error) if matches!(error.kind(), Interrupted | WouldBlock) => return,
                _ => self.backlog.clear(),
            }
            self.stalled = false;
        }
    }
}

impl Write for Output {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.backlog.len() >= BACKLOG_LIMIT {
            // No further than needed: the event loop may be waiting for this device.
            self.drain_down_to(BACKLOG_LIMIT - 1);
        }
        if self.backlog.len() < BACKLOG_LIMIT {
            self.backlog.extend(bytes);
        }
        Ok(bytes.len())
    }

    /// Does nothing: the UART asks after every byte.
    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::io::{PipeReader, Read};
    use std::os::fd::OwnedFd;
    use std::thread;

    use super::*;

    fn piped() -> (PipeReader, Output) {
        let (reader, writer) = io::pipe().unwrap();
        (reader, Output::new(OwnedFd::from(writer).into()))
    }

    fn print(output: &mut Output, text: &[u8]) {
        text.chunks(64)
            .for_each(|part| output.write_all(part).unwrap());
        output.drain();
    }

    #[test]
    fn a_live_reader_gets_every_byte() {
        let (mut reader, mut output) = piped();
        output.patience_ms = -1;
        let text: Vec<u8> = (0..300_000_u32).flat_map(u32::to_le_bytes).collect();
        let mut received = Vec::new();
        thread::scope(|scope| {
            scope.spawn(|| reader.read_to_end(&mut received).unwrap());
            print(&mut output, &text);
            drop(output);
        });
        assert!(received == text);
    }

    #[test]
    fn an_idle_or_closed_reader_costs_bounded_memory() {
        let (reader, mut output) = piped();
        output.patience_ms = 1;
        print(&mut output, &vec![b'x'; 8 * BACKLOG_LIMIT]);
        assert_eq!(output.backlog.len(), BACKLOG_LIMIT);
        drop(reader);
        output.patience_ms = -1;
        output.stalled = false;
        output.drain();
        assert!(output.is_empty());
    }
}
