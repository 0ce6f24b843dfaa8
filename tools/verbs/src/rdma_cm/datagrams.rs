//! A UD queue pair with buffers of its own: a QP0, a QP1, or that of the IPoIB interface.

use std::collections::VecDeque;

use ehca_driver::{Address, Buffer, Completion, GRH_SPACE, Notify, Qp, Result, Work};

/// Past this, datagrams that wait for the send queue are dropped, as a network might drop them.
const MAX_WAITING: usize = 4096;
/// Each datagram that we send fits in this.
const SEND_SIZE: usize = 256;

pub(crate) struct Outgoing {
    pub(crate) address: Address,
    pub(crate) qp: u32,
    pub(crate) qkey: u32,
    pub(crate) pkey_index: u16,
    pub(crate) bytes: Vec<u8>,
}

pub(crate) struct Incoming {
    pub(crate) completion: Completion,
    pub(crate) header: [u8; GRH_SPACE],
    pub(crate) bytes: Vec<u8>,
}

pub(crate) struct DatagramQueue {
    pub(crate) qp: &'static Qp,
    /// A work request's id is its offset here.
    buffer: Buffer,
    receive_size: usize,
    free_sends: Vec<usize>,
    waiting: VecDeque<Outgoing>,
}

impl DatagramQueue {
    /// Fills the receive queue, for datagrams of up to `longest` bytes.
    pub(crate) fn new(qp: &'static Qp, longest: usize) -> Result<Self> {
        let (capacity, receive_size) = (qp.capacity(), GRH_SPACE + longest);
        let sends_end = capacity.send_depth as usize * SEND_SIZE;
        let end = sends_end + capacity.receive_depth as usize * receive_size;
        let queue = Self {
            qp,
            buffer: qp.pd().allocate(end)?,
            receive_size,
            free_sends: (0..sends_end).step_by(SEND_SIZE).collect(),
            waiting: VecDeque::new(),
        };
        let mut receives = qp.receives()?;
        for offset in (sends_end..end).step_by(receive_size) {
            receives.push(
                offset as u64,
                &[queue.buffer.sge(offset..offset + receive_size)],
            )?;
        }
        receives.submit()?;
        Ok(queue)
    }

    pub(crate) fn send(&mut self, datagram: Outgoing) -> Result<()> {
        if self.waiting.len() < MAX_WAITING {
            self.waiting.push_back(datagram);
        }
        self.flush()
    }

    fn flush(&mut self) -> Result<()> {
        while let Some(&offset) = self.free_sends.last()
            && let Some(datagram) = self.waiting.pop_front()
        {
            self.buffer.write(offset, &datagram.bytes);
            let data = self.buffer.sge(offset..offset + datagram.bytes.len());
            let work = Work::datagram(data, &datagram.address, datagram.qp, datagram.qkey);
            self.qp
                .post(work.pkey_index(datagram.pkey_index).id(offset as u64))?;
            self.free_sends.pop();
        }
        Ok(())
    }

    /// What has arrived. It asks for an event when more does.
    pub(crate) fn receive(&mut self) -> Result<Vec<Incoming>> {
        let cq = self.qp.send_cq();
        cq.arm(Notify::Any)?;
        // One queueful at a time, so that a flood cannot keep the lock from the program.
        let mut completions = Vec::new();
        cq.poll_each(cq.capacity() as usize, |completion| {
            completions.push(completion)
        })?;
        let mut arrived = Vec::new();
        for completion in completions {
            let offset = completion.ok()?.id as usize;
            if !completion.is_receive() {
                self.free_sends.push(offset);
                continue;
            }
            let length = (completion.length as usize).clamp(GRH_SPACE, self.receive_size);
            let mut header = [0; _];
            self.buffer.read(offset, &mut header);
            arrived.push(Incoming {
                completion,
                header,
                bytes: self.buffer.to_vec(offset + GRH_SPACE..offset + length),
            });
            (self.qp).post_receive(
                completion.id,
                &[self.buffer.sge(offset..offset + self.receive_size)],
            )?;
        }
        self.flush()?;
        Ok(arrived)
    }
}
