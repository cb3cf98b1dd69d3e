//! Messages for the person waiting, on standard error.

use std::fmt::Display;

use crate::stdio::write_error_stream;

/// Prints one line.
pub fn say(message: impl Display) {
    write_error_stream(format!("nestvm: {message}\n").as_bytes());
}

/// Progress of one piece of work, which `--quiet` silences.
#[derive(Clone, Default)]
pub struct Progress {
    pub quiet: bool,
    /// Tells apart stacks that run side by side. Empty for a lone one.
    pub label: String,
}

impl Progress {
    pub fn say(&self, message: impl Display) {
        if !self.quiet {
            self.warn(message);
        }
    }

    /// Speaks even when quiet.
    pub fn warn(&self, message: impl Display) {
        match self.label.as_str() {
            "" => say(message),
            label => say(format_args!("{label}: {message}")),
        }
    }
}

/// Text from a guest, made safe to print on a terminal.
pub fn printable(text: &str) -> String {
    const LONGEST: usize = 1000;
    let visible = |c: char| if c.is_control() && c != '\n' { ' ' } else { c };
    text.chars().take(LONGEST).map(visible).collect()
}
