//! H_RESIZE_CQ.

use ehca_mmio::hypercall::ReturnCode;
use ehca_mmio::query::ErrorCause;

use super::allocate::usable_cq;
use super::call::{Args, Outcome, bare, ensure, success};
use crate::hca::adapter::Hca;
use crate::hca::doorbells;

pub(super) fn resize_cq(hca: &mut Hca, args: Args) -> Outcome {
    let (number, donor) = (usable_cq(hca, args.r(5))?, usable_cq(hca, args.r(6))?);
    let queues = &hca.completions.queues;
    ensure!(
        number != donor && queues[donor].is_unused(),
        H_PARAMETER,
        queues.handle(donor),
        "it has been used, or has a shadow, and so cannot give its ring away",
        "allocate another completion queue, and register only its pages"
    );
    doorbells::read_consumed_total(hca, number);
    let [cq, donor] = hca.completions.queues.pair_mut([number, donor]);
    let unread = cq.unread();
    if cq.cause != ErrorCause::NONE || unread > donor.ring.slots() {
        return Ok(bare(ReturnCode::H_R_STATE));
    }
    cq.exchange_ring(&mut donor.ring);
    success([(4, unread.into())])
}
