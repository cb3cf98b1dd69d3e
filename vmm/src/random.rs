//! Random bytes. In a static program the `getrandom` crate opens `/dev/random`, which a jailed or
//! confined VMM cannot do.

use std::io;

pub fn fill(mut space: &mut [u8]) -> io::Result<()> {
    while !space.is_empty() {
        // SAFETY: the call writes at most `space.len()` bytes, to `space`.
        let filled = unsafe { libc::getrandom(space.as_mut_ptr().cast(), space.len(), 0) };
        match usize::try_from(filled).map_err(|_| io::Error::last_os_error()) {
            Ok(filled) => space = &mut space[filled..],
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            Err(error) => return Err(error),
        }
    }
    Ok(())
}
