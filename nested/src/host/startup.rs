//! What it takes to start L0.

use std::path::PathBuf;

use nestvm_protocol::{LevelConfig, Plan, Share};

use super::cpu::Cpu;
use super::ports::Ports;
use super::reach::Reach;

pub struct Startup {
    pub reach: Reach,
    pub plan: Plan,
    /// `None` if the host is real.
    pub emulated: Option<EmulatedMachine>,
    pub agent: PathBuf,
    pub ports: Ports,
    /// The shares that nestvm serves to the emulator.
    pub served: Vec<Share>,
    /// Whether people or their tools compare its clock with this machine's.
    pub keeps_time: bool,
}

impl Startup {
    pub fn has_wall_clock(&self) -> bool {
        (self.emulated.as_ref()).is_none_or(|machine| machine.clock == EmulatorClock::RealTime)
    }
}

#[derive(Clone)]
pub struct EmulatedMachine {
    pub cpu: Cpu,
    pub kernel: PathBuf,
    pub config: LevelConfig,
    pub clock: EmulatorClock,
    /// Its console takes input, and its kernel has a gdb stub there.
    pub is_debugged: bool,
}

/// How time passes in an emulated machine.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum EmulatorClock {
    /// An instruction takes 2 to the power of `shift` nanoseconds, so more makes spinning cheaper.
    /// An idle machine follows the wall clock.
    Counting { shift: u8 },
    /// An instruction takes a nanosecond, and a run repeats exactly. The price is a clock that leaps
    /// ahead whenever the machine is idle, and a date that is always the same.
    Repeatable,
    /// The wall clock. An L3 then cannot keep up with its own timer ticks.
    RealTime,
}

impl Default for EmulatorClock {
    fn default() -> Self {
        Self::Counting { shift: 0 }
    }
}
