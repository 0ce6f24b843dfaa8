//! A queue of events for the program, with a descriptor that is readable while it is not empty.

use std::collections::{HashMap, VecDeque};
use std::ffi::{c_int, c_void};
use std::io;
use std::net::Shutdown;
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::sync::{Condvar, Mutex};

use rustix::net::{RecvFlags, SendFlags};

use crate::abi::ibv_async_event;
use crate::error::{Error, Result};
use crate::lock;
use crate::shield::TsanIgnore;

// Programs stop a waiting thread with `pthread_cancel`, which unwinds out of these calls.
unsafe extern "C-unwind" {
    fn recv(socket: c_int, buffer: *mut c_void, length: usize, flags: c_int) -> isize;
    safe fn pause() -> c_int;
}

/// Waits until a signal has been handled, and returns -1 with `errno` set.
pub(crate) fn await_signal() -> isize {
    pause() as isize
}

/// Waits for a byte on a socket and leaves it there. Returns 1, 0 at the end, or -1 with `errno` set.
pub(crate) fn peek(socket: c_int) -> isize {
    let mut byte = 0_u8;
    // SAFETY: the buffer holds one byte.
    unsafe { recv(socket, (&raw mut byte).cast(), 1, libc::MSG_PEEK) }
}

pub(crate) struct Notices {
    state: Mutex<State>,
    acknowledged: Condvar,
    /// Holds one byte while events are waiting. The program may make it non-blocking.
    reader: UnixStream,
    writer: UnixStream,
}

#[derive(Default)]
struct State {
    waiting: VecDeque<ibv_async_event>,
    /// For each object's address, how many events the program has read and not acknowledged.
    unacknowledged: HashMap<usize, u32>,
}

impl Notices {
    pub(crate) fn new() -> io::Result<Self> {
        let (reader, writer) = UnixStream::pair()?;
        Ok(Self {
            state: Mutex::default(),
            acknowledged: Condvar::new(),
            reader,
            writer,
        })
    }

    pub(crate) fn descriptor(&self) -> c_int {
        self.reader.as_raw_fd()
    }

    pub(crate) fn push(&self, event: ibv_async_event) {
        let mut state = lock(&self.state);
        if state.waiting.is_empty() {
            _ = rustix::net::send(&self.writer, &[0], SendFlags::NOSIGNAL);
        }
        state.waiting.push_back(event);
    }

    /// Makes [`next`](Self::next) fail once the queue is empty.
    pub(crate) fn end(&self) {
        _ = self.writer.shutdown(Shutdown::Write);
    }

    /// Waits as `read` would: it honours `O_NONBLOCK`, `SA_RESTART` and cancellation. Since a
    /// cancellation unwinds, neither this nor a caller may hold anything that has a destructor.
    pub(crate) fn next(&self) -> Result<ibv_async_event> {
        loop {
            if let Some(event) = self.take() {
                return Ok(event);
            }
            match peek(self.descriptor()) {
                1.. => {}
                0 => return Err(Error::subnet_gone()),
                _ => return Err(io::Error::last_os_error().into()),
            }
        }
    }

    fn take(&self) -> Option<ibv_async_event> {
        let _tsan = TsanIgnore::new();
        let mut state = lock(&self.state);
        let event = state.waiting.pop_front()?;
        let count = state.unacknowledged.entry(event.element).or_default();
        *count = count.wrapping_add(1);
        self.silence_if_empty(&state);
        Some(event)
    }

    pub(crate) fn acknowledge(&self, element: usize, events: u32) {
        let _tsan = TsanIgnore::new();
        let mut state = lock(&self.state);
        if let Some(count) = state.unacknowledged.get_mut(&element) {
            *count = count.saturating_sub(events);
        }
        // Under the lock: the thread that wakes may go on to free this queue.
        self.acknowledged.notify_all();
    }

    /// Withdraws the unread events of `element`, and waits until the rest are acknowledged.
    pub(crate) fn retire(&self, element: usize) {
        let mut state = lock(&self.state);
        state.waiting.retain(|event| event.element != element);
        self.silence_if_empty(&state);
        while let Some(count @ 1..) = state.unacknowledged.get(&element) {
            log::info!("destroying an object waits until {count} of its events are acknowledged");
            state = (self.acknowledged.wait(state)).unwrap_or_else(|poison| poison.into_inner());
        }
        state.unacknowledged.remove(&element);
    }

    fn silence_if_empty(&self, state: &State) {
        if state.waiting.is_empty() {
            _ = rustix::net::recv(&self.reader, &mut [0], RecvFlags::DONTWAIT);
        }
    }
}
