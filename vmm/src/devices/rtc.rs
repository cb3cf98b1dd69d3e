//! The PL031 real-time clock. It has no interrupt.

use vm_superio::rtc_pl031::NoEvents;

use super::bus::Registers;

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
}
