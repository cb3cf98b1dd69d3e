//! The names of a file's extended attributes.

use rustix::io::{Errno, Result};

/// Linux's limit on a value, and on a list of names.
pub const MAX_BYTES: usize = 64 << 10;

/// `list` is one of the `listxattr` calls. A file system without attributes gives none.
pub fn names(list: impl Fn(&mut [u8]) -> Result<usize>) -> Result<Vec<Vec<u8>>> {
    let read = |size| {
        let mut buffer = vec![0; size];
        let length = list(&mut buffer)?;
        let names = buffer[..length].split(|byte| *byte == 0);
        Ok(names.filter(|it| !it.is_empty()).map(Vec::from).collect())
    };
    // Most files have few or none.
    match read(256) {
        Err(Errno::RANGE) => read(MAX_BYTES),
        Err(Errno::NOTSUP) => Ok(Vec::new()),
        outcome => outcome,
    }
}
