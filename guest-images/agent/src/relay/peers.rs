//! Makes the guests that do the same work look like one to the levels above.

use std::mem;
use std::sync::{Mutex, MutexGuard, PoisonError};

use nestvm_protocol::{Measurement, Request, Sender};

use crate::measure::merge::merge;

pub struct Peers {
    count: usize,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    links: Vec<Sender<Request>>,
    at_rendezvous: usize,
    measurements: Vec<Measurement>,
}

impl Peers {
    pub fn new(count: usize) -> Self {
        Self {
            count,
            state: Mutex::default(),
        }
    }

    pub fn join(&self, link: Sender<Request>) {
        self.state().links.push(link);
    }

    /// Returns whether this guest is the last to reach the rendezvous.
    pub fn arrive(&self) -> bool {
        let mut state = self.state();
        state.at_rendezvous = (state.at_rendezvous + 1) % self.count;
        state.at_rendezvous == 0
    }

    /// Ends the rendezvous.
    pub fn resume(&self) {
        let links = self.state().links.clone();
        for link in links {
            // A guest that has gone is reported by the thread that reads its link.
            let _ = link.send(&Request::Resume);
        }
    }

    /// Returns the measurement of them all, once this is the last.
    pub fn gather(&self, measurement: Measurement) -> Option<Measurement> {
        let mut state = self.state();
        state.measurements.push(measurement);
        (state.measurements.len() == self.count).then(|| merge(mem::take(&mut state.measurements)))
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
