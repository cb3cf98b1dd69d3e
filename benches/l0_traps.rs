//! Traps to L0, as a unit that criterion can analyse.

use criterion::Throughput;
use criterion::measurement::{Measurement, ValueFormatter};

/// Usable with `iter_custom` only: the counts come from the stack, not from this process.
pub struct L0Traps;

impl Measurement for L0Traps {
    type Intermediate = ();
    type Value = f64;

    fn start(&self) {}

    fn end(&self, (): ()) -> f64 {
        unreachable!("traps are reported through iter_custom")
    }

    fn add(&self, a: &f64, b: &f64) -> f64 {
        a + b
    }

    fn zero(&self) -> f64 {
        0.0
    }

    fn to_f64(&self, traps: &f64) -> f64 {
        *traps
    }

    fn formatter(&self) -> &dyn ValueFormatter {
        self
    }
}

impl ValueFormatter for L0Traps {
    fn scale_values(&self, _: f64, _: &mut [f64]) -> &'static str {
        "traps"
    }

    fn scale_throughputs(&self, _: f64, _: &Throughput, _: &mut [f64]) -> &'static str {
        "traps"
    }

    fn scale_for_machines(&self, _: &mut [f64]) -> &'static str {
        "traps"
    }
}
