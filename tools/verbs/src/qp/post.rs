//! Posting lists of work requests.

use std::ffi::c_int;
use std::mem::{MaybeUninit, offset_of};

use ehca_driver::{Address, Data, Grant, ReceiveBatch, Remote, SendBatch, Sge, Transport, Work};

use super::{Pair, Qp};
use crate::abi::*;
use crate::error::{Error, Result, quick_errno, require};
use crate::explain;

/// A send request apart from its data, from either way of posting.
pub(super) struct Request<A> {
    pub(super) id: u64,
    pub(super) flags: u32,
    pub(super) opcode: u32,
    /// Immediate data in network order, or a key to invalidate.
    pub(super) immediate: u32,
    pub(super) remote: Remote,
    pub(super) compare_or_add: u64,
    pub(super) swap: u64,
    /// A datagram's address, queue pair and Q_Key.
    pub(super) addressee: Option<(A, u32, u32)>,
}

impl Pair {
    #[inline]
    pub(crate) fn with_flags<'a>(&self, work: Work<'a>, flags: u32) -> Work<'a> {
        work.signalled(self.signal_all || flags & IBV_SEND_SIGNALED != 0)
            .fenced(flags & IBV_SEND_FENCE != 0)
            .solicited(flags & IBV_SEND_SOLICITED != 0)
    }

    #[inline]
    pub(super) fn push(
        &self,
        batch: &mut SendBatch,
        request: &Request<impl std::borrow::Borrow<Address>>,
        data: Data,
    ) -> Result<()> {
        let (remote, operand) = (request.remote, request.compare_or_add);
        let mut work = match (request.opcode, &request.addressee) {
            (IBV_WR_SEND | IBV_WR_SEND_WITH_IMM, None) => Work::send(data),
            (IBV_WR_SEND | IBV_WR_SEND_WITH_IMM, Some((address, qp, qkey))) => {
                Work::datagram(data, address.borrow(), *qp, *qkey)
            }
            (IBV_WR_RDMA_WRITE | IBV_WR_RDMA_WRITE_WITH_IMM, _) => Work::write(data, remote),
            (IBV_WR_RDMA_READ, _) => {
                if remote == explain::UCX_FLUSH {
                    explain::ucx_flush();
                }
                Work::read(data, remote)
            }
            (IBV_WR_ATOMIC_FETCH_AND_ADD, _) => Work::fetch_add(data, remote, operand),
            (IBV_WR_ATOMIC_CMP_AND_SWP, _) => {
                Work::compare_swap(data, remote, operand, request.swap)
            }
            (IBV_WR_SEND_WITH_INV, _) => Work::send(data).invalidating(request.immediate),
            (IBV_WR_LOCAL_INV, _) => Work::invalidate(request.immediate),
            _ => return Err(Error::invalid("the adapter has no such opcode")),
        };
        if matches!(
            request.opcode,
            IBV_WR_SEND_WITH_IMM | IBV_WR_RDMA_WRITE_WITH_IMM
        ) {
            work = work.immediate(u32::from_be(request.immediate));
        }
        Ok(batch.push(self.with_flags(work.id(request.id), request.flags))?)
    }

    #[inline(never)]
    pub(super) fn push_bind(
        &self,
        batch: &mut SendBatch,
        grant: &Grant,
        (id, flags): (u64, u32),
    ) -> Result<()> {
        Ok(batch.push(self.with_flags(Work::bind_type_2(grant).id(id), flags))?)
    }

    /// A piece of inline data, which is to follow `before` bytes of it.
    ///
    /// # Safety
    /// `length` bytes at `start` must be readable, if the queue pair has room for them.
    #[inline]
    pub(super) unsafe fn inline<'a>(
        &self,
        before: usize,
        start: *const u8,
        length: usize,
    ) -> Result<&'a [u8]> {
        let fits = before.saturating_add(length) <= self.capacity.max_inline_data as usize;
        require(fits, "more inline data than max_inline_data")?;
        // SAFETY: as the caller promises.
        unsafe { array(start, length) }
    }
}

/// # Safety
/// As for [`array`].
#[inline]
pub(super) unsafe fn scatter_list<'a>(
    first: *const ibv_sge,
    count: impl TryInto<usize>,
) -> Result<&'a [Sge]> {
    const _: () = assert!(
        size_of::<Sge>() == size_of::<ibv_sge>()
            && offset_of!(Sge, address) == offset_of!(ibv_sge, addr)
            && offset_of!(Sge, length) == offset_of!(ibv_sge, length)
            && offset_of!(Sge, key) == offset_of!(ibv_sge, lkey)
    );
    // SAFETY: as the caller promises, and the two types have one layout.
    unsafe { array(first.cast(), count) }
}

#[inline]
fn describe<'a>(wr: &ibv_send_wr<'a>, transport: Transport) -> Result<Request<&'a Address>> {
    let mut request = Request {
        id: wr.wr_id,
        flags: wr.send_flags,
        opcode: wr.opcode,
        immediate: wr.imm_data,
        remote: Remote::default(),
        compare_or_add: 0,
        swap: 0,
        addressee: None,
    };
    // SAFETY: the opcode and the transport say which member of the union the program has set.
    unsafe {
        match wr.opcode {
            IBV_WR_SEND | IBV_WR_SEND_WITH_IMM if transport == Transport::Ud => {
                let ud = wr.wr.ud;
                let ah = ud.ah.ok_or(Error::invalid("the address handle is NULL"))?;
                request.addressee = Some((&ah.address, ud.remote_qpn, ud.remote_qkey));
            }
            IBV_WR_RDMA_WRITE | IBV_WR_RDMA_WRITE_WITH_IMM | IBV_WR_RDMA_READ => {
                let Rdma { remote_addr, rkey } = wr.wr.rdma;
                (request.remote.address, request.remote.key) = (remote_addr, rkey);
            }
            IBV_WR_ATOMIC_CMP_AND_SWP | IBV_WR_ATOMIC_FETCH_AND_ADD => {
                let atomic = wr.wr.atomic;
                (request.remote.address, request.remote.key) = (atomic.remote_addr, atomic.rkey);
                (request.compare_or_add, request.swap) = (atomic.compare_add, atomic.swap);
            }
            _ => {}
        }
    }
    Ok(request)
}

/// A bind or an invalidation, whose scatter list means nothing.
#[inline(never)]
fn push_key_change(qp: &Qp, batch: &mut SendBatch, wr: &ibv_send_wr) -> Result<()> {
    if wr.opcode == IBV_WR_LOCAL_INV {
        return qp.push(
            batch,
            &describe(wr, qp.driver.transport())?,
            Data::List(&[]),
        );
    }
    // SAFETY: with this opcode, the program has set the member.
    let bind = unsafe { wr.bind_mw.assume_init_ref() };
    let mw = bind.mw.ok_or(Error::invalid("the window is NULL"))?;
    let grant = mw.grant(bind.rkey, &bind.bind_info)?;
    qp.push_bind(batch, &grant, (wr.wr_id, wr.send_flags))
}

#[inline]
fn push_send(qp: &Qp, batch: &mut SendBatch, wr: &ibv_send_wr) -> Result<()> {
    if matches!(wr.opcode, IBV_WR_LOCAL_INV | IBV_WR_BIND_MW) {
        return push_key_change(qp, batch, wr);
    }
    let request = describe(wr, qp.driver.transport())?;
    // SAFETY: the request's list has that many entries.
    let sges = unsafe { scatter_list(wr.sg_list, wr.num_sge) }?;
    // Other adapters ignore the flag where it makes no sense, and programs rely on that.
    let is_fetch = (IBV_WR_RDMA_READ..=IBV_WR_ATOMIC_FETCH_AND_ADD).contains(&wr.opcode);
    if wr.send_flags & IBV_SEND_INLINE == 0 || is_fetch {
        return qp.push(batch, &request, Data::List(sges));
    }
    let piece = |before, sge: &Sge| {
        let start = std::ptr::with_exposed_provenance(sge.address as usize);
        // SAFETY: with that flag, the entries describe the program's own memory.
        unsafe { qp.inline(before, start, sge.length as usize) }
    };
    if let [only] = sges {
        return qp.push(batch, &request, Data::Inline(piece(0, only)?));
    }
    let mut bytes = Vec::new();
    for sge in sges {
        bytes.extend_from_slice(piece(bytes.len(), sge)?);
    }
    qp.push(batch, &request, Data::Inline(&bytes))
}

/// Runs `post`, which moves its argument along a list. On failure that is the first one not posted.
#[inline]
fn post_list<'a, R>(
    verb: &str,
    mut next: Option<&'a R>,
    bad: Option<&mut MaybeUninit<Option<&'a R>>>,
    post: impl FnOnce(&mut Option<&'a R>) -> Result<()>,
) -> c_int {
    let failure = quick_errno(verb, || post(&mut next));
    if let Some(bad) = bad.filter(|_| failure != 0) {
        bad.write(next);
    }
    failure
}

pub(crate) extern "C" fn post_send<'a>(
    qp: &Qp,
    first: Option<&'a ibv_send_wr<'a>>,
    bad: Option<&mut MaybeUninit<Option<&'a ibv_send_wr<'a>>>>,
) -> c_int {
    post_list("ibv_post_send", first, bad, |next| {
        qp.context.adapter.require_alive()?;
        let (mut batch, mut result) = (qp.driver.sends()?, Ok(()));
        while let (Some(wr), Ok(())) = (*next, &result) {
            result = push_send(qp, &mut batch, wr).map(|()| *next = wr.next);
        }
        batch.submit().inspect_err(|_| *next = first)?;
        result
    })
}

#[inline]
pub(crate) fn post_receives<'a, 'q>(
    verb: &str,
    first: Option<&'a ibv_recv_wr<'a>>,
    bad: Option<&mut MaybeUninit<Option<&'a ibv_recv_wr<'a>>>>,
    begin: impl FnOnce() -> Result<ReceiveBatch<'q>>,
) -> c_int {
    post_list(verb, first, bad, |next| {
        let (mut batch, mut result) = (begin()?, Ok(()));
        while let (Some(wr), Ok(())) = (*next, &result) {
            // SAFETY: the request's list has that many entries.
            result = unsafe { scatter_list(wr.sg_list, wr.num_sge) }
                .and_then(|sges| Ok(batch.push(wr.wr_id, sges)?))
                .map(|()| *next = wr.next);
        }
        batch.submit().inspect_err(|_| *next = first)?;
        result
    })
}

pub(crate) extern "C" fn post_recv<'a>(
    qp: &Qp,
    first: Option<&'a ibv_recv_wr<'a>>,
    bad: Option<&mut MaybeUninit<Option<&'a ibv_recv_wr<'a>>>>,
) -> c_int {
    post_receives("ibv_post_recv", first, bad, || {
        qp.context.adapter.require_alive()?;
        Ok(qp.driver.receives()?)
    })
}
