//! An interrupt controller for tests.

use std::mem;
use std::sync::Mutex;

use super::{InterruptController, Msi};
use crate::events::lock;

/// Keeps the interrupts that it is sent.
#[derive(Default)]
pub struct Recorder {
    spis: Mutex<Vec<u32>>,
    msis: Mutex<Vec<Msi>>,
}

impl Recorder {
    pub fn take_msis(&self) -> Vec<Msi> {
        mem::take(&mut lock(&self.msis))
    }

    pub fn take_spis(&self) -> Vec<u32> {
        mem::take(&mut lock(&self.spis))
    }
}

impl InterruptController for Recorder {
    fn pulse(&self, spi: u32) {
        lock(&self.spis).push(spi);
    }

    fn send_msi(&self, msi: Msi) {
        lock(&self.msis).push(msi);
    }
}
