//! Reaches a device from the host's side, while its transport serves the guest.

use std::any::Any;
use std::marker::PhantomData;
use std::sync::{Arc, Mutex};

use super::{CONFIG_CHANGED, Device, Virtio};
use crate::events::{EventSet, Handler, lock};

/// A device on either transport.
pub trait Attached: Handler {
    fn virtio(&mut self) -> &mut Virtio;
}

pub struct Handle<D> {
    attached: Arc<Mutex<dyn Attached>>,
    kind: PhantomData<D>,
}

impl<D: Device> Handle<D> {
    /// `attached` must hold a `D`.
    pub fn new(attached: Arc<Mutex<dyn Attached>>) -> Self {
        Self {
            attached,
            kind: PhantomData,
        }
    }

    fn device(attached: &mut dyn Attached) -> &mut D {
        let device: &mut dyn Any = &mut *attached.virtio().device;
        device.downcast_mut().expect("a handle fits its device")
    }

    pub fn inspect<T>(&self, look: impl FnOnce(&D) -> T) -> T {
        look(Self::device(&mut *lock(&self.attached)))
    }

    /// Changes the device and gives it a turn. The driver hears of a new configuration space.
    pub fn update<T>(&self, change: impl FnOnce(&mut D) -> T) -> T {
        let mut attached = lock(&self.attached);
        let device = Self::device(&mut *attached);
        let before = device.config();
        let result = change(device);
        if device.config() != before {
            attached.handle(CONFIG_CHANGED, EventSet::empty());
        }
        attached.virtio().schedule_turn();
        result
    }
}
