//! Stopping, saving and restoring, as the handles offer them.

use crate::adapter::Adapter;
use crate::error::{Error, require};
use crate::fabric::{Fabric, Offers};
use crate::offer::Offer;
use crate::record::{Input, offers};
use crate::saved::{Content, subnet as format};
use crate::subnet::Subnet;

/// Saved state names an offer as a recording does.
struct RecordedNames;

impl Offers for RecordedNames {
    fn save(offer: &Offer) -> format::Offer {
        let members = offers::describe(offer).into_iter();
        members.map(|(name, value)| (name.into(), value)).collect()
    }

    fn restore(saved: &format::Offer) -> Result<Offer, Error> {
        let mut offer = offers::VERSION_1;
        for (name, value) in &**saved {
            offers::set(&mut offer, name, *value).ok_or_else(|| {
                let name: String = name.chars().take(40).collect();
                Error::BadState(format!(
                    "has a driver that was offered {name:?} = {value:#x}, which this release cannot offer"
                ))
            })?;
        }
        Ok(offer)
    }
}

/// RoCE rules out snapshots, since peers on other machines cannot be paused or rolled back.
fn require_no_network(fabric: &Fabric) -> Result<(), Error> {
    require(
        fabric.network().is_none(),
        "a subnet that speaks RoCE cannot be saved or restored",
    )
}

impl Subnet {
    /// Everything on the subnet as it is between two steps: the adapters, the faults, the packets on their
    /// way, and the time. Guest memory, PCI configuration and driver mistakes are left out.
    pub fn save(&self) -> Result<Vec<u8>, Error> {
        let state = self.lock();
        require_no_network(&state.fabric)?;
        let saved = state.fabric.save::<RecordedNames>();
        drop(state);
        Content::Subnet(Box::new(saved)).to_bytes()
    }

    /// Returns to what [`save`](Self::save) gave, from which the same calls then have the same results.
    ///
    /// Adapters must be attached at the same indices as then, and their memory is the caller's to restore.
    /// The time is set too, so start a [`Runner`](crate::Runner) or a server only afterwards. After an error,
    /// nothing has changed.
    ///
    /// ```
    /// use ehca_device::{Bar, Memory, Subnet, mmio::bar0::page_base};
    ///
    /// let subnet = Subnet::new();
    /// let adapter = subnet.attach(Memory::new(), |_vector: u16| {})?;
    /// let saved = subnet.save()?;
    /// adapter.store(Bar::Control, page_base::OFFSET, 0x4000_0000);
    /// subnet.restore(&saved)?;
    /// assert_eq!(adapter.load(Bar::Control, page_base::OFFSET), 0);
    /// # Ok::<(), ehca_device::Error>(())
    /// ```
    pub fn restore(&self, saved: &[u8]) -> Result<(), Error> {
        match Content::from_bytes(saved)? {
            Content::Subnet(saved) => self.restore_with(|fabric| {
                require_no_network(fabric)?;
                fabric.restore::<RecordedNames>(&saved)
            }),
            other => Err(other.is_not("a subnet")),
        }
    }

    /// Whether it is being recorded, during which nothing can be restored.
    #[doc(hidden)]
    pub fn is_recording(&self) -> bool {
        self.lock().is_recording()
    }

    fn restore_with(
        &self,
        restore: impl FnOnce(&mut Fabric) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let mut state = self.lock();
        require(
            !state.is_recording(),
            "nothing can be restored while the subnet is being recorded",
        )?;
        restore(&mut state.fabric)?;
        self.wake_stepper(&mut state);
        Ok(())
    }
}

impl Adapter {
    /// Stops the adapter until [`start`](Self::start) or a reset, so that it can be saved or restored.
    ///
    /// Unlike a pause, this costs its peers nothing: their work waits, and they spend no retries.
    pub fn stop(&self) {
        let (adapter, stopped) = (self.index(), true);
        (self.subnet()).apply(
            |fabric| fabric.stop(adapter),
            |()| Input::Stop { adapter, stopped },
        );
    }

    /// Ends a stop. It fails, and the adapter stays stopped, if a restored copy of it is running.
    pub fn start(&self) -> Result<(), Error> {
        let (adapter, stopped) = (self.index(), false);
        (self.subnet()).apply(
            |fabric| fabric.start(adapter),
            |_| Input::Stop { adapter, stopped },
        )
    }

    /// The state of a stopped adapter. Guest memory is the caller's to save.
    pub fn save(&self) -> Result<Vec<u8>, Error> {
        self.save_as(Content::Adapter)
    }

    /// Makes a stopped adapter the one that was saved, with its LIDs, GUIDs, numbers and keys.
    ///
    /// Another adapter of the subnet that holds those LIDs gives them up if it has no resources, or is
    /// stopped and saved. Otherwise this fails. After an error, nothing has changed.
    pub fn restore(&self, saved: &[u8]) -> Result<(), Error> {
        match Content::from_bytes(saved)? {
            Content::Adapter(saved) => self.restore_from(&saved),
            other => Err(other.is_not("an adapter")),
        }
    }

    pub(crate) fn save_as(
        &self,
        wrap: impl FnOnce(Box<format::Adapter>) -> Content,
    ) -> Result<Vec<u8>, Error> {
        let fabric = &mut self.subnet().lock().fabric;
        let bytes = wrap(Box::new(
            fabric.save_adapter::<RecordedNames>(self.index())?,
        ))
        .to_bytes()?;
        fabric.mark_saved(self.index());
        Ok(bytes)
    }

    pub(crate) fn restore_from(&self, saved: &format::Adapter) -> Result<(), Error> {
        (self.subnet())
            .restore_with(|fabric| fabric.restore_adapter::<RecordedNames>(self.index(), saved))
    }
}
