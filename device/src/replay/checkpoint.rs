//! A moment of a replay, and returning to it.

use std::collections::BTreeMap;
use std::io::Read;

use super::image::Image;
use super::player::{Progress, Replay};
use super::reader::Place;
use crate::error::Error;
use crate::hca::Monitor;
use crate::lock;
use crate::offer::Offer;

/// All that a [`Replay`] is between two events.
pub struct Checkpoint {
    place: Place,
    progress: Progress,
    offer: Offer,
    has_external_manager: bool,
    subnet: Vec<u8>,
    /// By adapter index. Saved state leaves out the reports of mistakes.
    monitors: BTreeMap<usize, Monitor>,
    memory: Image,
}

impl Checkpoint {
    /// How many events had run.
    pub fn events(&self) -> u64 {
        self.progress.events
    }

    /// Where in the file the replay reads on.
    pub fn offset(&self) -> u64 {
        self.place.offset
    }

    /// The most bytes that it holds. Checkpoints share what has not changed between them.
    pub fn size(&self) -> usize {
        self.subnet.len() + self.memory.size() + self.place.frame.len()
    }
}

#[doc(hidden)]
impl Replay {
    /// Notes the present moment.
    pub fn checkpoint(&self) -> Result<Checkpoint, Error> {
        let subnet = self.subnet().save()?;
        let fabric = &self.subnet().lock().fabric;
        let monitor = |&index| Some((index, fabric.adapter(index)?.monitor.clone()));
        Ok(Checkpoint {
            place: self.reader.place.clone(),
            progress: self.progress.clone(),
            offer: fabric.offer,
            has_external_manager: fabric.has_external_manager(),
            subnet,
            monitors: self.adapters.keys().filter_map(monitor).collect(),
            memory: lock(&self.guests).image.clone(),
        })
    }

    /// How many adapters the recording has now.
    pub fn adapter_count(&self) -> usize {
        self.adapters.len()
    }

    /// Whether someone else's handle keeps an adapter on the subnet that the recording does not have now.
    pub fn has_other_adapters(&self) -> bool {
        self.subnet().lock().fabric.adapter_count() > self.adapters.len()
    }

    /// Returns to a checkpoint of this replay, and reads on from `rest`, which is the file from
    /// [`Checkpoint::offset`]. It fails while someone else holds an adapter that was not there then,
    /// and can then be called again.
    pub fn rewind(
        &mut self,
        to: &Checkpoint,
        rest: impl Read + Send + 'static,
    ) -> Result<(), Error> {
        self.subnet().lock().fabric.offer = to.offer;
        self.subnet()
            .lock()
            .fabric
            .rewind_manager(to.has_external_manager);
        let is_wanted = |index: &usize| to.monitors.contains_key(index);
        for &index in to.monitors.keys() {
            // An adapter gets the lowest free index, so any gaps below are filled for the moment.
            while self.subnet().adapter(index).is_none() {
                self.attach()?;
            }
        }
        self.adapters.retain(|index, _| is_wanted(index));
        if self.subnet().lock().fabric.adapter_count() != to.monitors.len()
            || self.adapters.len() != to.monitors.len()
        {
            return Err(Error::BadState("has other adapters than the subnet".into()));
        }
        self.subnet().restore(&to.subnet)?;

        for (&index, monitor) in &to.monitors {
            (self.subnet().lock().fabric).with(index, |hca, _| hca.monitor.go_back_to(monitor));
        }
        // What has been written since then is no effect of the next event.
        self.collect_effects();
        self.progress = to.progress.clone();
        lock(&self.guests).image = to.memory.clone();
        self.reader.go_to(to.place.clone(), Box::new(rest));
        Ok(())
    }
}
