//! The PL031 real-time clock. It has no interrupt.

use anyhow::Result;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use vm_superio::rtc_pl031::{NoEvents, RtcState};

use super::bus::Registers;

#[derive(Serialize, Deserialize)]
#[serde(remote = "RtcState")]
struct Fields {
    lr: u32,
    /// From the host's clock, so a restored clock has kept time.
    offset: i64,
    mr: u32,
    imsc: u32,
    ris: u32,
}

#[derive(Serialize)]
struct Saved(#[serde(with = "Fields")] RtcState);

#[derive(Default)]
pub struct Rtc(vm_superio::Rtc<NoEvents>);

impl Registers for Rtc {
    fn read(&mut self, offset: usize, data: &mut [u8]) {
        if let (Ok(offset), Ok(word)) = (offset.try_into(), data.try_into()) {
            self.0.read(offset, word);
        }
    }

    fn write(&mut self, offset: usize, data: &[u8]) {
        if let (Ok(offset), Ok(word)) = (offset.try_into(), data.try_into()) {
            self.0.write(offset, word);
        }
    }

    fn save(&self) -> Value {
        json!(Saved(self.0.state()))
    }

    fn restore(&mut self, state: Value) -> Result<()> {
        self.0 = vm_superio::Rtc::from_state(&Fields::deserialize(state)?, NoEvents);
        Ok(())
    }
}
