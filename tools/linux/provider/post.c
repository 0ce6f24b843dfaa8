// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
/* Posting work: ibv_post_send, the ibv_wr_* builders, window binds and receives. */

#include "provider.h"

#define to_qp_ex(object) container_of(object, struct ehca_qp, verbs.qp_ex)

static int ehca_begin_send(struct ehca_qp *qp, uint64_t id, uint8_t operation, unsigned int flags,
			   struct ehca_wqe_header **wqe)
{
	if (qp->verbs.qp.state < IBV_QPS_RTS)
		return EINVAL;
	return ehca_prepare_send(&qp->sq, id, operation, flags, wqe);
}

static bool ehca_carries_data(const struct ehca_wqe_header *wqe)
{
	return wqe->optype == EHCA_OPERATION_SEND || wqe->optype == EHCA_OPERATION_RDMA_WRITE;
}

static int ehca_append_inline(const struct ehca_qp *qp, struct ehca_wqe_header *wqe,
			      const void *data, size_t length)
{
	uint32_t used = be32toh(wqe->resync_psn_sqp);

	if (length > qp->max_inline - used || !ehca_carries_data(wqe))
		return EINVAL;
	memcpy((void *)wqe + qp->sq.list_offset + used, data, length);
	wqe->resync_psn_sqp = htobe32(used + length);
	wqe->wr_flag |= EHCA_WORK_FLAG_INLINE;
	return 0;
}

static int ehca_address(struct ehca_qp *qp, struct ehca_wqe_header *wqe, struct ibv_ah *ah,
			uint32_t qp_number, uint32_t qkey)
{
	if (!ah || qp->sq.service != EHCA_SERVICE_TYPE_UD)
		return EINVAL;
	ehca_set_destination(wqe, &to_ah(ah)->av, qp_number, qkey, qp->qkey);
	return 0;
}

/* Only the low byte of the key is the caller's to choose. The window takes the new key at once. */
static int ehca_set_bind(struct ehca_wqe_header *wqe, struct ibv_mw *mw, uint32_t rkey,
			 const struct ibv_mw_bind_info *info)
{
	struct ehca_wqe_bind *bind = (void *)wqe + EHCA_WQE_BIND_OFFSET;
	bool type_2 = wqe->optype == EHCA_OPERATION_BIND_TYPE_2;
	unsigned int access = info->mw_access_flags;

	if (type_2 != (mw->type == IBV_MW_TYPE_2) || info->length > UINT32_MAX ||
	    (type_2 ? !info->mr : access & IBV_ACCESS_ZERO_BASED))
		return EINVAL;
	rkey = (mw->rkey & ~0xff) | (rkey & 0xff);
	*bind = (struct ehca_wqe_bind) {
		.old_rkey = htobe32(mw->rkey),
		.rkey = htobe32(rkey),
		.lkey = htobe32(info->mr ? info->mr->lkey : 0),
		.virtual_address = htobe64(info->addr),
		.length = htobe32(info->length),
		.lr_ctl = (access & IBV_ACCESS_REMOTE_WRITE ? EHCA_BIND_RIGHTS_REMOTE_WRITE : 0) |
			  (access & IBV_ACCESS_REMOTE_READ ? EHCA_BIND_RIGHTS_REMOTE_READ : 0) |
			  (access & IBV_ACCESS_REMOTE_ATOMIC ? EHCA_BIND_RIGHTS_REMOTE_ATOMIC : 0) |
			  (access & IBV_ACCESS_ZERO_BASED ? EHCA_BIND_RIGHTS_ZERO_BASED : 0),
	};
	mw->rkey = rkey;
	return 0;
}

static int ehca_write_send(struct ehca_qp *qp, const struct ibv_send_wr *wr)
{
	uint8_t operation = ehca_operation(qp->sq.service, wr->opcode);
	struct ehca_wqe_header *wqe;
	int err = ehca_begin_send(qp, wr->wr_id, operation, wr->send_flags, &wqe);

	if (err)
		return err;
	if (wr->opcode == IBV_WR_SEND_WITH_IMM || wr->opcode == IBV_WR_RDMA_WRITE_WITH_IMM)
		ehca_set_immediate(wqe, wr->imm_data);
	if (wr->opcode == IBV_WR_SEND_WITH_INV || wr->opcode == IBV_WR_LOCAL_INV)
		ehca_set_invalidation(wqe, wr->invalidate_rkey);
	if (wr->opcode == IBV_WR_LOCAL_INV)
		return 0;
	if (wr->opcode == IBV_WR_BIND_MW)
		return ehca_set_bind(wqe, wr->bind_mw.mw, wr->bind_mw.rkey, &wr->bind_mw.bind_info);

	if (qp->sq.service == EHCA_SERVICE_TYPE_UD)
		err = ehca_address(qp, wqe, wr->wr.ud.ah, wr->wr.ud.remote_qpn,
				   wr->wr.ud.remote_qkey);
	else if (operation == EHCA_OPERATION_COMP_SWAP || operation == EHCA_OPERATION_FETCH_ADD)
		ehca_set_remote(wqe, wr->wr.atomic.rkey, wr->wr.atomic.remote_addr,
				wr->wr.atomic.compare_add, wr->wr.atomic.swap);
	else if (operation != EHCA_OPERATION_SEND)
		ehca_set_remote(wqe, wr->wr.rdma.rkey, wr->wr.rdma.remote_addr, 0, 0);

	/* The flag means nothing on a read or an atomic. */
	if (!(wr->send_flags & IBV_SEND_INLINE) || !ehca_carries_data(wqe))
		return err ?: ehca_set_list(&qp->sq, wqe, wr->sg_list, wr->num_sge);
	for (int i = 0; i < wr->num_sge && !err; i++)
		err = ehca_append_inline(qp, wqe, (void *)(uintptr_t)wr->sg_list[i].addr,
					 wr->sg_list[i].length);
	return err;
}

static int ehca_post_send(struct ibv_qp *ibv_qp, struct ibv_send_wr *wr,
			  struct ibv_send_wr **bad_wr)
{
	struct ehca_qp *qp = to_qp(ibv_qp);
	int err = 0;

	pthread_spin_lock(&qp->sq_lock);
	for (; wr; wr = wr->next) {
		err = ehca_write_send(qp, wr);
		if (err) {
			*bad_wr = wr;
			break;
		}
		ehca_wq_advance(&qp->sq);
	}
	ehca_wq_publish(&qp->sq);
	pthread_spin_unlock(&qp->sq_lock);
	return err;
}

static int ehca_bind_mw(struct ibv_qp *ibv_qp, struct ibv_mw *mw, struct ibv_mw_bind *request)
{
	struct ehca_qp *qp = to_qp(ibv_qp);
	struct ehca_wqe_header *wqe;
	int err;

	if (qp->sq.service == EHCA_SERVICE_TYPE_UD)
		return EINVAL;

	pthread_spin_lock(&qp->sq_lock);
	err = ehca_begin_send(qp, request->wr_id, EHCA_OPERATION_BIND_MW, request->send_flags, &wqe) ?:
	      ehca_set_bind(wqe, mw, ibv_inc_rkey(mw->rkey), &request->bind_info);
	if (!err) {
		ehca_wq_advance(&qp->sq);
		ehca_wq_publish(&qp->sq);
	}
	pthread_spin_unlock(&qp->sq_lock);
	return err;
}

static int ehca_post_locked(struct ehca_wq *rq, pthread_spinlock_t *lock,
			    const struct ibv_recv_wr *wr, struct ibv_recv_wr **bad_wr)
{
	int err;

	pthread_spin_lock(lock);
	err = ehca_post_receives(rq, &wr);
	pthread_spin_unlock(lock);
	if (err)
		*bad_wr = (struct ibv_recv_wr *)wr;
	return err;
}

static int ehca_post_recv(struct ibv_qp *qp, struct ibv_recv_wr *wr, struct ibv_recv_wr **bad_wr)
{
	if (qp->state == IBV_QPS_RESET || qp->srq) {
		*bad_wr = wr;
		return EINVAL;
	}
	return ehca_post_locked(&to_qp(qp)->rq, &to_qp(qp)->rq_lock, wr, bad_wr);
}

static int ehca_post_srq_recv(struct ibv_srq *srq, struct ibv_recv_wr *wr,
			      struct ibv_recv_wr **bad_wr)
{
	return ehca_post_locked(&to_srq(srq)->rq, &to_srq(srq)->lock, wr, bad_wr);
}

const struct verbs_context_ops ehca_post_ops = {
	.bind_mw = ehca_bind_mw,
	.post_recv = ehca_post_recv,
	.post_send = ehca_post_send,
	.post_srq_recv = ehca_post_srq_recv,
};

/* The builders. After the first error they do nothing, and ibv_wr_complete reports it. */

static void ehca_wr_start(struct ibv_qp_ex *qp_ex)
{
	struct ehca_qp *qp = to_qp_ex(qp_ex);

	pthread_spin_lock(&qp->sq_lock);
	qp->batch = (typeof(qp->batch)) { .first_slot = qp->sq.slot, .first_head = qp->sq.head };
}

static void ehca_wr_abort(struct ibv_qp_ex *qp_ex)
{
	struct ehca_qp *qp = to_qp_ex(qp_ex);

	qp->sq.slot = qp->batch.first_slot;
	qp->sq.head = qp->batch.first_head;
	pthread_spin_unlock(&qp->sq_lock);
}

static int ehca_wr_complete(struct ibv_qp_ex *qp_ex)
{
	struct ehca_qp *qp = to_qp_ex(qp_ex);
	int err = qp->batch.error;

	if (err) {
		ehca_wr_abort(qp_ex);
		return err;
	}
	ehca_wq_publish(&qp->sq);
	pthread_spin_unlock(&qp->sq_lock);
	return 0;
}

/* Adds an entry to the batch, or returns NULL. */
static struct ehca_wqe_header *ehca_wr_add(struct ibv_qp_ex *qp_ex, enum ibv_wr_opcode opcode)
{
	struct ehca_qp *qp = to_qp_ex(qp_ex);

	if (!qp->batch.error)
		qp->batch.error = ehca_begin_send(qp, qp_ex->wr_id,
						  ehca_operation(qp->sq.service, opcode),
						  qp_ex->wr_flags, &qp->batch.wqe);
	if (qp->batch.error)
		return NULL;
	ehca_wq_advance(&qp->sq);
	return qp->batch.wqe;
}

static struct ehca_wqe_header *ehca_wr_add_remote(struct ibv_qp_ex *qp, enum ibv_wr_opcode opcode,
						  uint32_t rkey, uint64_t address,
						  uint64_t compare_or_add, uint64_t swap)
{
	struct ehca_wqe_header *wqe = ehca_wr_add(qp, opcode);

	if (wqe)
		ehca_set_remote(wqe, rkey, address, compare_or_add, swap);
	return wqe;
}

static void ehca_wr_send(struct ibv_qp_ex *qp)
{
	ehca_wr_add(qp, IBV_WR_SEND);
}

static void ehca_wr_send_imm(struct ibv_qp_ex *qp, __be32 value)
{
	struct ehca_wqe_header *wqe = ehca_wr_add(qp, IBV_WR_SEND);

	if (wqe)
		ehca_set_immediate(wqe, value);
}

static void ehca_wr_send_inv(struct ibv_qp_ex *qp, uint32_t rkey)
{
	struct ehca_wqe_header *wqe = ehca_wr_add(qp, IBV_WR_SEND_WITH_INV);

	if (wqe)
		ehca_set_invalidation(wqe, rkey);
}

static void ehca_wr_local_inv(struct ibv_qp_ex *qp, uint32_t rkey)
{
	struct ehca_wqe_header *wqe = ehca_wr_add(qp, IBV_WR_LOCAL_INV);

	if (wqe)
		ehca_set_invalidation(wqe, rkey);
}

static void ehca_wr_bind_mw(struct ibv_qp_ex *qp, struct ibv_mw *mw, uint32_t rkey,
			    const struct ibv_mw_bind_info *info)
{
	struct ehca_wqe_header *wqe = ehca_wr_add(qp, IBV_WR_BIND_MW);

	if (wqe)
		to_qp_ex(qp)->batch.error = ehca_set_bind(wqe, mw, rkey, info);
}

static void ehca_wr_rdma_write(struct ibv_qp_ex *qp, uint32_t rkey, uint64_t address)
{
	ehca_wr_add_remote(qp, IBV_WR_RDMA_WRITE, rkey, address, 0, 0);
}

static void ehca_wr_rdma_write_imm(struct ibv_qp_ex *qp, uint32_t rkey, uint64_t address,
				   __be32 value)
{
	struct ehca_wqe_header *wqe = ehca_wr_add_remote(qp, IBV_WR_RDMA_WRITE, rkey, address, 0, 0);

	if (wqe)
		ehca_set_immediate(wqe, value);
}

static void ehca_wr_rdma_read(struct ibv_qp_ex *qp, uint32_t rkey, uint64_t address)
{
	ehca_wr_add_remote(qp, IBV_WR_RDMA_READ, rkey, address, 0, 0);
}

static void ehca_wr_atomic_cmp_swp(struct ibv_qp_ex *qp, uint32_t rkey, uint64_t address,
				   uint64_t compare, uint64_t swap)
{
	ehca_wr_add_remote(qp, IBV_WR_ATOMIC_CMP_AND_SWP, rkey, address, compare, swap);
}

static void ehca_wr_atomic_fetch_add(struct ibv_qp_ex *qp, uint32_t rkey, uint64_t address,
				     uint64_t add)
{
	ehca_wr_add_remote(qp, IBV_WR_ATOMIC_FETCH_AND_ADD, rkey, address, add, 0);
}

/* Whether there is an entry for a setter to change. */
static bool ehca_wr_open(struct ehca_qp *qp)
{
	if (!qp->batch.error && !qp->batch.wqe)
		qp->batch.error = EINVAL;
	return !qp->batch.error;
}

static void ehca_wr_set_ud_addr(struct ibv_qp_ex *qp_ex, struct ibv_ah *ah, uint32_t qp_number,
				uint32_t qkey)
{
	struct ehca_qp *qp = to_qp_ex(qp_ex);

	if (ehca_wr_open(qp))
		qp->batch.error = ehca_address(qp, qp->batch.wqe, ah, qp_number, qkey);
}

static void ehca_wr_set_sge_list(struct ibv_qp_ex *qp_ex, size_t count, const struct ibv_sge *list)
{
	struct ehca_qp *qp = to_qp_ex(qp_ex);

	if (ehca_wr_open(qp))
		qp->batch.error = ehca_set_list(&qp->sq, qp->batch.wqe, list, count);
}

static void ehca_wr_set_sge(struct ibv_qp_ex *qp, uint32_t lkey, uint64_t address, uint32_t length)
{
	struct ibv_sge sge = { .addr = address, .length = length, .lkey = lkey };

	ehca_wr_set_sge_list(qp, 1, &sge);
}

static void ehca_wr_set_inline_data_list(struct ibv_qp_ex *qp_ex, size_t count,
					 const struct ibv_data_buf *list)
{
	struct ehca_qp *qp = to_qp_ex(qp_ex);

	for (size_t i = 0; i < count && ehca_wr_open(qp); i++)
		qp->batch.error = ehca_append_inline(qp, qp->batch.wqe, list[i].addr,
						     list[i].length);
}

static void ehca_wr_set_inline_data(struct ibv_qp_ex *qp, void *address, size_t length)
{
	struct ibv_data_buf data = { .addr = address, .length = length };

	ehca_wr_set_inline_data_list(qp, 1, &data);
}

void ehca_set_builders(struct ibv_qp_ex *qp)
{
	qp->wr_start = ehca_wr_start;
	qp->wr_complete = ehca_wr_complete;
	qp->wr_abort = ehca_wr_abort;
	qp->wr_send = ehca_wr_send;
	qp->wr_send_imm = ehca_wr_send_imm;
	qp->wr_send_inv = ehca_wr_send_inv;
	qp->wr_local_inv = ehca_wr_local_inv;
	qp->wr_bind_mw = ehca_wr_bind_mw;
	qp->wr_rdma_write = ehca_wr_rdma_write;
	qp->wr_rdma_write_imm = ehca_wr_rdma_write_imm;
	qp->wr_rdma_read = ehca_wr_rdma_read;
	qp->wr_atomic_cmp_swp = ehca_wr_atomic_cmp_swp;
	qp->wr_atomic_fetch_add = ehca_wr_atomic_fetch_add;
	qp->wr_set_ud_addr = ehca_wr_set_ud_addr;
	qp->wr_set_sge = ehca_wr_set_sge;
	qp->wr_set_sge_list = ehca_wr_set_sge_list;
	qp->wr_set_inline_data = ehca_wr_set_inline_data;
	qp->wr_set_inline_data_list = ehca_wr_set_inline_data_list;
}
