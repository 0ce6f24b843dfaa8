//! Keys that come and go among the requests, as a storage protocol's do.
//!
//! An end may reach its own memory through a fast region, and may lend its peer a key, which the peer
//! uses until it gives it back with a send. Each such key covers the whole buffer, at the buffer's addresses.

use ehca_driver::*;

use crate::world::{Host, Request, World};

const REMOTE: Rights = (Rights::all()).difference(Rights::BIND);

/// The keys of an end whose adapter has the extension.
pub(crate) struct Keys {
    own: FastRegion,
    lent: FastRegion,
    window: Type2Window,
    pub loan: Loan,
}

/// The key that an end has lent to its peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Loan {
    None,
    /// The request with this id makes it valid.
    Posted {
        id: u64,
        key: u32,
    },
    Valid(u32),
    /// The peer has posted the send that invalidates it.
    Returning(u32),
}

impl Keys {
    pub(crate) fn new(host: &Host) -> Result<Option<Self>> {
        if !host.has(Features::FAST_REGISTRATION) {
            return Ok(None);
        }
        let pd = host.buffer.pd();
        Ok(Some(Self {
            own: pd.create_fast_region(&host.buffer)?,
            lent: pd.create_fast_region(&host.buffer)?,
            window: pd.create_type_2_window()?,
            loan: Loan::None,
        }))
    }
}

impl World {
    pub(crate) fn loan_of(&self, end: usize) -> Loan {
        (self.ends[end].keys.as_ref()).map_or(Loan::None, |keys| keys.loan)
    }

    pub(crate) fn set_loan(&mut self, end: usize, loan: Loan) {
        self.ends[end].keys.as_mut().unwrap().loan = loan;
    }

    /// Whether the end can post requests that change keys, and has room for them.
    fn can_change_keys(&self, end: usize) -> bool {
        let end = &self.ends[end];
        end.keys.is_some() && end.address.is_none() && end.requests.len() < 100
    }

    pub(crate) fn lend_key(&mut self, index: usize) -> Result<()> {
        let is_possible = self.can_change_keys(index)
            && self.ends[index].qp.transport() == Transport::Rc
            && self.ends[index ^ 1].keys.is_some();
        if !is_possible || self.loan_of(index) != Loan::None {
            return Ok(());
        }
        let (end, id) = (&self.ends[index], self.last_id + 1);
        let (keys, buffer) = (end.keys.as_ref().unwrap(), &self.hosts[end.host].buffer);
        let (operation, key) = if self.random.bool() {
            let mapping = keys.lent.map(.., buffer.address(), REMOTE)?;
            end.qp.post(Work::fast_register(&mapping).id(id))?;
            (Operation::FAST_REGISTER, mapping.key())
        } else {
            let (low_byte, length) = (self.random.u8(..), buffer.size() as u32);
            let grant = (keys.window).grant(low_byte, buffer, buffer.address(), length, REMOTE)?;
            end.qp.post(Work::bind_type_2(&grant).id(id))?;
            (Operation::BIND_TYPE_2, grant.key())
        };
        self.expect_key_change(index, operation, true);
        self.set_loan(index, Loan::Posted { id, key });
        Ok(())
    }

    /// Now and then registers a key for the end's next request, with no wait for the completion.
    pub(crate) fn register_own_key(&mut self, index: usize) -> Result<Option<u32>> {
        if !self.can_change_keys(index) || self.random.u8(..4) != 0 {
            return Ok(None);
        }
        let (end, signalled) = (&self.ends[index], self.random.bool());
        let (keys, buffer) = (end.keys.as_ref().unwrap(), &self.hosts[end.host].buffer);
        let mapping = keys.own.map(.., buffer.address(), Rights::LOCAL_WRITE)?;
        let work = Work::fast_register(&mapping).signalled(signalled);
        end.qp.post(work.id(self.last_id + 1))?;
        let key = mapping.key();
        self.expect_key_change(index, Operation::FAST_REGISTER, signalled);
        Ok(Some(key))
    }

    /// A key that the request before has used needs a fence.
    pub(crate) fn invalidate_own_key(&mut self, end: usize, key: u32, is_used: bool) -> Result<()> {
        let signalled = self.random.bool();
        let work = Work::invalidate(key).fenced(is_used).signalled(signalled);
        self.ends[end].qp.post(work.id(self.last_id + 1))?;
        self.expect_key_change(end, Operation::LOCAL_INVALIDATE, signalled);
        Ok(())
    }

    fn expect_key_change(&mut self, end: usize, operation: Operation, signalled: bool) {
        self.last_id += 1;
        let end = &mut self.ends[end];
        end.requests.push_back(Request {
            id: self.last_id,
            operation,
            signalled,
            doomed: end.doomed,
            changes: Vec::new(),
            fetched: None,
            messages: end.sent.len(),
        });
    }
}
