//! Named sets of the kernel series' optimisations.

use std::fmt;
use std::str::FromStr;

use nestvm_protocol::Switches;

const NAMED: [(&str, &[&str]); 2] = [("off", &[]), ("fp", &["fp_elision"])];

#[derive(Clone, Debug, PartialEq)]
pub struct Variant {
    name: String,
    switches: Switches,
}

impl Variant {
    /// Every variant that has a name.
    pub fn all() -> Vec<Self> {
        NAMED.iter().flat_map(|(name, _)| name.parse()).collect()
    }

    /// What each hypervisor of a stack switches on, L0 first.
    pub fn switches(&self, depth: usize) -> Vec<Switches> {
        vec![self.switches.clone(); depth]
    }

    /// The switches that any hypervisor has on.
    pub fn all_switches(&self) -> &Switches {
        &self.switches
    }
}

impl Default for Variant {
    fn default() -> Self {
        "fp".parse().expect("it is in the table")
    }
}

impl FromStr for Variant {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (name, switches) = NAMED
            .iter()
            .find(|(name, _)| *name == text.trim())
            .ok_or_else(|| format!("use {}", NAMED.map(|(name, _)| name).join(" or ")))?;
        Ok(Self {
            name: name.to_string(),
            switches: switches.iter().map(ToString::to_string).collect(),
        })
    }
}

impl fmt::Display for Variant {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(&self.name)
    }
}
