//! The thread that compresses a recording's frames and writes them.

use std::io::{self, Write};
use std::sync::mpsc::{Receiver, Sender, SyncSender, channel, sync_channel};
use std::thread::{self, JoinHandle};

use lz4_flex::block::{compress_into, get_maximum_output_size};

use super::format::{FrameHeader, SIGNATURE, VERSION, checksum};

/// The most frames that wait to be written. A recording can have no gaps, so beyond that the subnet waits.
const QUEUE_LENGTH: usize = 16;

type Thread = JoinHandle<io::Result<()>>;

pub(super) struct Writer {
    /// The queue of frames and the thread that takes them, until the writer is closed.
    running: Option<(SyncSender<Vec<u8>>, Thread)>,
    /// Frames that have been written. Using them again saves the page faults of new memory.
    emptied: Receiver<Vec<u8>>,
}

impl Writer {
    /// Writes the file's header, and starts the thread.
    pub(super) fn start(mut out: Box<dyn Write + Send>) -> io::Result<Self> {
        out.write_all(&[&SIGNATURE[..], &VERSION.to_be_bytes()].concat())?;
        out.flush()?;
        let (queue, frames) = sync_channel(QUEUE_LENGTH);
        let (recycle, emptied) = channel();
        let thread = thread::Builder::new().name("ehca-recorder".into());
        let thread = thread.spawn(move || {
            _ = recycle.send(Vec::new());
            write_frames(&mut out, &frames, &recycle).inspect_err(log_failure)
        })?;
        // The caller may filter system calls next, and a thread that is still starting needs more of them.
        _ = emptied.recv();
        let running = Some((queue, thread));
        Ok(Self { running, emptied })
    }

    /// Queues a frame's items, and leaves `frame` empty.
    pub(super) fn send(&mut self, frame: &mut Vec<u8>) -> io::Result<()> {
        let full = std::mem::replace(frame, self.emptied.try_recv().unwrap_or_default());
        match &self.running {
            Some((queue, _)) if queue.send(full).is_ok() => Ok(()),
            // The thread leaves early only with an error.
            _ => self.close(),
        }
    }

    /// Waits until every frame has been written, and gives the first error.
    pub(super) fn close(&mut self) -> io::Result<()> {
        let (queue, thread) = self.running.take().ok_or(io::ErrorKind::BrokenPipe)?;
        drop(queue);
        (thread.join()).unwrap_or_else(|_| Err(io::Error::other("writing it has panicked")))
    }
}

impl Drop for Writer {
    fn drop(&mut self) {
        // The thread has logged any error.
        _ = self.close();
    }
}

pub(super) fn log_failure(error: &io::Error) {
    log::error!("the recording has stopped: {error}");
}

fn write_frames(
    out: &mut dyn Write,
    frames: &Receiver<Vec<u8>>,
    recycle: &Sender<Vec<u8>>,
) -> io::Result<()> {
    let mut buffer = Vec::new();
    for mut items in frames {
        out.write_all(pack(&items, &mut buffer))?;
        out.flush()?;
        items.clear();
        _ = recycle.send(items);
    }
    Ok(())
}

/// Makes the frame that holds `items`, at the start of `buffer`.
fn pack<'a>(items: &[u8], buffer: &'a mut Vec<u8>) -> &'a [u8] {
    const HEADER: usize = size_of::<FrameHeader>();
    const BLOCK: usize = HEADER + size_of::<u32>();
    let room = BLOCK + get_maximum_output_size(items.len());
    buffer.resize(room.max(buffer.len()), 0);
    let compressed = compress_into(items, &mut buffer[BLOCK..]);
    let end = BLOCK + compressed.expect("there is room for the worst case");
    buffer[HEADER..BLOCK].copy_from_slice(&(items.len() as u32).to_be_bytes());
    let length = ((end - HEADER) as u32).to_be_bytes();
    let header: FrameHeader = [length, checksum(&length), checksum(&buffer[HEADER..end])];
    buffer[..HEADER].copy_from_slice(header.as_flattened());
    &buffer[..end]
}
