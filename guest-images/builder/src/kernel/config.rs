//! The options that are laid over tinyconfig.

use anyhow::{Result, ensure};

use crate::pages::PageSize;

/// A configuration fragment.
pub(super) struct Config {
    lines: Vec<String>,
    excused: Vec<String>,
    pub(super) pages: PageSize,
}

impl Config {
    /// Drops comments and blank lines, so that editing them rebuilds nothing.
    pub(super) fn new(fragment: &str) -> Self {
        let lines = fragment
            .lines()
            .filter(|line| line.starts_with("CONFIG_") || line.starts_with("# CONFIG_"))
            .map(str::to_owned)
            .collect();
        Self {
            lines,
            excused: Vec::new(),
            pages: PageSize::default(),
        }
    }

    /// The size also ends the kernel's release, so that results tell which one ran.
    pub(super) fn with_pages(mut self, pages: PageSize) -> Self {
        if pages != self.pages {
            let option = |pages| format!("CONFIG_ARM64_{}K_PAGES=y", pages as u8);
            self.lines.retain(|line| *line != option(self.pages));
            let name = format!("CONFIG_LOCALVERSION=\"{}\"", pages.suffix());
            self.lines.extend([option(pages), name]);
        }
        Self { pages, ..self }
    }

    /// Allows an option, named without `CONFIG_`, not to survive.
    pub(super) fn excuse(&mut self, option: &str) {
        self.excused.push(format!("CONFIG_{option}="));
    }

    pub(super) fn fragment(&self) -> String {
        self.lines.join("\n") + "\n"
    }

    /// Kconfig silently drops an option that is unknown or whose dependencies are unmet.
    pub(super) fn check_survival(&self, dot_config: &str) -> Result<()> {
        let lost: Vec<&str> = self
            .lines
            .iter()
            .map(String::as_str)
            .filter(|wanted| !wanted.starts_with('#'))
            .filter(|wanted| !self.excused.iter().any(|name| wanted.starts_with(name)))
            .filter(|wanted| !dot_config.lines().any(|line| line == *wanted))
            .collect();
        ensure!(
            lost.is_empty(),
            "{} did not survive configuration: the source lacks the option, or a dependency of it \
             is off. Use a source of the chosen release, or adapt guest-images/kernel.config",
            lost.join(", ")
        );
        Ok(())
    }
}
