//! Where log and metrics lines go.

use std::fs::File;
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use anyhow::{Context, Result};

use crate::devices::console::Output;

/// Takes whole lines, and never waits for its reader.
pub struct LineSink(Output);

impl LineSink {
    pub fn new(file: File) -> Self {
        Self(Output::new(file))
    }

    /// Opens a file or a FIFO. Opening it for reading too means that a FIFO needs no reader yet.
    pub fn open(path: &Path) -> Result<Self> {
        let mut options = File::options();
        options.read(true).append(true).create(true);
        let file = options.custom_flags(libc::O_NONBLOCK).open(path);
        let file = file.with_context(|| format!("cannot open {}", path.display()))?;
        Ok(Self::new(file))
    }

    /// Returns false, and drops the line, if the reader has not yet taken all of the one before.
    pub fn offer(&mut self, line: &str) -> bool {
        self.0.send();
        let taken = self.0.is_empty() && self.0.write_all(line.as_bytes()).is_ok();
        self.0.send();
        taken
    }
}

#[cfg(test)]
mod tests {
    use std::io::{self, Read};
    use std::os::fd::OwnedFd;

    use super::*;

    #[test]
    fn a_full_pipe_loses_whole_lines_only() {
        let (mut reader, writer) = io::pipe().unwrap();
        let mut sink = LineSink::new(OwnedFd::from(writer).into());
        let line = "x".repeat(9999) + "\n";
        let taken = (0..1000).filter(|_| sink.offer(&line)).count();
        assert!((2..1000).contains(&taken));

        let mut text = vec![0; (taken - 1) * line.len()];
        reader.read_exact(&mut text).unwrap();
        assert!(sink.offer("last\n"));
        drop(sink);
        reader.read_to_end(&mut text).unwrap();
        assert!(text == (line.repeat(taken) + "last\n").into_bytes());
    }
}
