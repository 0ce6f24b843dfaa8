// SPDX-License-Identifier: GPL-2.0-only OR BSD-3-Clause
/* Work requests from kernel clients. */

#include "ib_ehca.h"

static void ehca_set_registration(struct ehca_wqe_header *wqe, const struct ib_reg_wr *wr)
{
	struct ehca_wqe_fast_register *request = (void *)wqe + EHCA_WQE_FAST_REGISTER_OFFSET;
	const struct ehca_mr *mr = to_ehca(mr, wr->mr);

	*request = (struct ehca_wqe_fast_register) {
		.virtual_address = cpu_to_be64(mr->ib.iova),
		.length = cpu_to_be64(mr->ib.length),
		.page_list = cpu_to_be64(mr->pages_dma),
		.key = cpu_to_be32(wr->key),
		.access_word = cpu_to_be32(EHCA_PAGE_SIZE_SIZE_4K << 24 | ehca_rights(wr->access)),
		.first_offset = cpu_to_be32(mr->ib.iova % EHCA_PAGE_SIZE),
	};
}

static int ehca_write_send(struct ehca_qp *qp, const struct ib_send_wr *wr)
{
	u8 operation = ehca_operation(qp->sq.service, wr->opcode);
	struct ehca_wqe_header *wqe;
	int err;

	if (qp->state < IB_QPS_RTS || wr->send_flags & IB_SEND_INLINE)
		return EINVAL;
	err = ehca_prepare_send(&qp->sq, wr->wr_id, operation, wr->send_flags, &wqe);
	if (err)
		return err;

	if (wr->opcode == IB_WR_SEND_WITH_IMM || wr->opcode == IB_WR_RDMA_WRITE_WITH_IMM)
		ehca_set_immediate(wqe, wr->ex.imm_data);
	if (wr->opcode == IB_WR_SEND_WITH_INV || wr->opcode == IB_WR_LOCAL_INV)
		ehca_set_invalidation(wqe, wr->ex.invalidate_rkey);
	if (wr->opcode == IB_WR_REG_MR)
		ehca_set_registration(wqe, reg_wr(wr));
	/* For these opcodes, clients may leave sg_list and num_sge uninitialised. */
	if (wr->opcode == IB_WR_REG_MR || wr->opcode == IB_WR_LOCAL_INV)
		return 0;

	if (qp->sq.service == EHCA_SERVICE_TYPE_UD) {
		const struct ib_ud_wr *ud = ud_wr(wr);

		ehca_set_destination(wqe, &to_ehca(ah, ud->ah)->av, ud->remote_qpn, ud->remote_qkey,
				     qp->qkey);
		wqe->pkeyi = cpu_to_be16(ud->pkey_index);
	} else if (operation == EHCA_OPERATION_COMP_SWAP || operation == EHCA_OPERATION_FETCH_ADD) {
		const struct ib_atomic_wr *atomic = atomic_wr(wr);

		ehca_set_remote(wqe, atomic->rkey, atomic->remote_addr, atomic->compare_add,
				atomic->swap);
	} else if (operation != EHCA_OPERATION_SEND) {
		ehca_set_remote(wqe, rdma_wr(wr)->rkey, rdma_wr(wr)->remote_addr, 0, 0);
	}
	return ehca_set_list(&qp->sq, wqe, wr->sg_list, wr->num_sge);
}

static int ehca_post_send(struct ib_qp *ibqp, const struct ib_send_wr *wr,
			  const struct ib_send_wr **bad_wr)
{
	struct ehca_qp *qp = to_ehca(qp, ibqp);
	unsigned long flags;
	int err = 0;

	spin_lock_irqsave(&qp->sq_lock, flags);
	for (; wr; wr = wr->next) {
		err = ehca_write_send(qp, wr);
		if (err)
			break;
		ehca_wq_advance(&qp->sq);
	}
	ehca_wq_publish(&qp->sq);
	spin_unlock_irqrestore(&qp->sq_lock, flags);
	*bad_wr = wr;
	return -err;
}

static int ehca_post_locked(struct ehca_wq *rq, spinlock_t *lock, const struct ib_recv_wr **wr)
{
	unsigned long flags;
	int err;

	spin_lock_irqsave(lock, flags);
	err = ehca_post_receives(rq, wr);
	spin_unlock_irqrestore(lock, flags);
	return -err;
}

static int ehca_post_recv(struct ib_qp *ibqp, const struct ib_recv_wr *wr,
			  const struct ib_recv_wr **bad_wr)
{
	struct ehca_qp *qp = to_ehca(qp, ibqp);

	*bad_wr = wr;
	if (qp->state == IB_QPS_RESET || ibqp->srq)
		return -EINVAL;
	return ehca_post_locked(&qp->rq, &qp->rq_lock, bad_wr);
}

static int ehca_post_srq_recv(struct ib_srq *ibsrq, const struct ib_recv_wr *wr,
			      const struct ib_recv_wr **bad_wr)
{
	struct ehca_srq *srq = to_ehca(srq, ibsrq);

	*bad_wr = wr;
	return ehca_post_locked(&srq->rq, &srq->lock, bad_wr);
}

const struct ib_device_ops ehca_post_ops = {
	.post_recv = ehca_post_recv,
	.post_send = ehca_post_send,
	.post_srq_recv = ehca_post_srq_recv,
};
