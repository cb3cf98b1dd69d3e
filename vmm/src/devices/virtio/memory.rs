//! Guest memory as a device addresses it.

use std::iter::FusedIterator;
use std::ops::Range;
use std::sync::Arc;

use vm_memory::guest_memory::{GuestMemorySliceIterator, Result};
use vm_memory::{
    GuestAddress, GuestMemory, GuestMemoryError, GuestMemoryMmap, GuestRegionMmap, MmapRegion,
    Permissions, VolatileSlice,
};

use super::address_map::{AddressMap, Extent};
use crate::memory::Ram;

/// The only way from a driver's addresses to RAM, for rings and buffers alike.
#[derive(Clone)]
pub struct DeviceMemory(Arc<View>);

struct View {
    ram: Arc<Ram>,
    /// `None` while the driver is in the VM itself.
    map: Option<AddressMap>,
}

impl DeviceMemory {
    pub fn new(ram: Arc<Ram>) -> Self {
        Self(Arc::new(View { ram, map: None }))
    }

    pub fn map(&self) -> AddressMap {
        let own = || AddressMap::identity(self.0.ram.region());
        self.0.map.clone().unwrap_or_else(own)
    }

    /// The same RAM, as another driver addresses it.
    pub fn through(&self, map: AddressMap) -> Self {
        let (ram, map) = (self.0.ram.clone(), Some(map));
        Self(Arc::new(View { ram, map }))
    }

    /// How many of these bytes can be in one slice.
    pub fn contiguous(&self, address: GuestAddress, len: usize) -> usize {
        let rest = self.0.map.as_ref().and_then(|map| map.locate(address.0));
        rest.and_then(|rest| rest.size.try_into().ok())
            .map_or(len, |rest| len.min(rest))
    }

    /// Where in RAM a driver's bytes lie, if they do so in one piece.
    fn translate(&self, address: GuestAddress, len: usize) -> Result<Range<usize>> {
        let own = match &self.0.map {
            None => Some(address.0),
            Some(map) => (map.locate(address.0))
                .filter(|rest| len as u64 <= rest.size)
                .map(|rest| rest.base),
        };
        own.and_then(|own| self.0.ram.offsets(own, len))
            .ok_or(GuestMemoryError::InvalidGuestAddress(address))
    }

    pub fn slice(&self, address: GuestAddress, len: usize) -> Result<VolatileSlice<'_>> {
        Ok(self.0.ram.slice(self.translate(address, len)?))
    }

    /// The same for a write, of which a diff snapshot must know.
    pub fn slice_to_write(&self, address: GuestAddress, len: usize) -> Result<VolatileSlice<'_>> {
        let place = self.translate(address, len)?;
        // No snapshot can come between this and the write, since a pause waits for devices.
        self.0.ram.changes.note_write(place.clone());
        Ok(self.0.ram.slice(place))
    }

    pub fn is_tracked(&self) -> bool {
        self.0.ram.changes.is_tracked()
    }

    /// See [`Ram::page_len`].
    pub fn page_len(&self) -> usize {
        self.0.ram.page_len()
    }

    /// See [`Ram::discard`].
    pub fn discard(&self, address: GuestAddress, len: usize) -> Result<()> {
        self.0.ram.discard(self.translate(address, len)?);
        Ok(())
    }

    /// The same translation as a table, for the host's kernel.
    ///
    /// # Safety
    ///
    /// The table and its clones do not keep RAM mapped, so `self` must outlive them.
    pub unsafe fn table(&self) -> anyhow::Result<GuestMemoryMmap> {
        let region = |Extent { region, .. }: &Extent| {
            let (base, len) = (GuestAddress(region.base), region.size.try_into()?);
            let start = self.slice(base, len)?.ptr_guard_mut().as_ptr();
            let access = libc::PROT_READ | libc::PROT_WRITE;
            // SAFETY: the range is RAM, which the caller keeps mapped.
            let mapping = unsafe { MmapRegion::build_raw(start, len, access, libc::MAP_PRIVATE) }?;
            let region = GuestRegionMmap::new(mapping, base);
            anyhow::Ok(region.ok_or(GuestMemoryError::GuestAddressOverflow)?)
        };
        let regions = self
            .map()
            .extents()
            .iter()
            .map(region)
            .collect::<anyhow::Result<_>>()?;
        Ok(GuestMemoryMmap::from_regions(regions)?)
    }
}

impl GuestMemory for DeviceMemory {
    type PhysicalMemory = GuestMemoryMmap;
    type Bitmap = ();

    fn check_range(&self, address: GuestAddress, len: usize, _: Permissions) -> bool {
        self.translate(address, len).is_ok()
    }

    fn get_slices<'a>(
        &'a self,
        address: GuestAddress,
        len: usize,
        access: Permissions,
    ) -> Result<impl GuestMemorySliceIterator<'a, ()>> {
        Ok(Slices(Some(match access.has_write() {
            true => self.slice_to_write(address, len)?,
            false => self.slice(address, len)?,
        })))
    }
}

/// Buffers are split beforehand, and a ring must be in one piece, so there is one.
struct Slices<'a>(Option<VolatileSlice<'a>>);

impl<'a> Iterator for Slices<'a> {
    type Item = Result<VolatileSlice<'a>>;

    fn next(&mut self) -> Option<Self::Item> {
        self.0.take().map(Ok)
    }
}

impl FusedIterator for Slices<'_> {}

impl<'a> GuestMemorySliceIterator<'a, ()> for Slices<'a> {}
