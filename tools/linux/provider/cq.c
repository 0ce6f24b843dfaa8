// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
/* Completion queues, ordinary and extended. */

#include "provider.h"

#define to_cq_ex(object) container_of(object, struct ehca_cq, verbs.cq_ex)

/* Returns 0, ENOENT for an empty queue, or EIO once nothing more can come. */
static int ehca_poll_one(struct ehca_cq *cq, struct ibv_wc *wc)
{
	struct ehca_qp **qps = to_context(cq->verbs.cq.context)->qps;
	const struct ehca_cqe *cqe;
	struct ehca_qp *qp;

	do {
		cqe = ehca_cq_peek(&cq->ring, 0);
		if (!cqe)
			return READ_ONCE(cq->ring.page->stopped) ? EIO : ENOENT;
		ehca_cq_advance(&cq->ring);
		wc->qp_num = be32toh(cqe->local_qp_number);
		qp = qps[wc->qp_num % EHCA_QP_NUMBERS];
	} while (!qp);

	ehca_read_cqe(cqe, wc);
	wc->imm_data = cqe->immediate_data;
	if (cqe->w_completion_flags & EHCA_COMPLETION_FLAG_INVALIDATED) {
		wc->wc_flags |= IBV_WC_WITH_INV;
		wc->invalidated_rkey = be32toh(cqe->immediate_data);
	}
	if (!ehca_is_receive(cqe)) {
		wc->wr_id = ehca_wq_complete(&qp->sq, cqe);
	} else if (!qp->verbs.qp.srq) {
		wc->wr_id = ehca_wq_complete(&qp->rq, cqe);
	} else {
		struct ehca_srq *srq = to_srq(qp->verbs.qp.srq);

		wc->wr_id = be64toh(cqe->work_request_id);
		pthread_spin_lock(&srq->lock);
		srq->rq.tail++;
		pthread_spin_unlock(&srq->lock);
	}
	/* Release the slot before the caller can post again, or an exactly sized CQ could overrun. */
	ehca_cq_release(&cq->ring);
	return 0;
}

static int ehca_poll_cq(struct ibv_cq *ibv_cq, int room, struct ibv_wc *wc)
{
	struct ehca_cq *cq = to_cq(ibv_cq);
	int count = 0, err = 0;

	pthread_spin_lock(&cq->lock);
	while (count < room && !(err = ehca_poll_one(cq, &wc[count])))
		count++;
	pthread_spin_unlock(&cq->lock);
	return !count && err == EIO ? -EIO : count;
}

static int ehca_req_notify_cq(struct ibv_cq *ibv_cq, int solicited_only)
{
	struct ehca_cq *cq = to_cq(ibv_cq);

	pthread_spin_lock(&cq->lock);
	ehca_cq_arm(&cq->ring, solicited_only);
	pthread_spin_unlock(&cq->lock);
	return READ_ONCE(cq->ring.page->stopped) ? EIO : 0;
}

static int ehca_next_poll(struct ibv_cq_ex *cq_ex)
{
	struct ehca_cq *cq = to_cq_ex(cq_ex);
	int err;

	pthread_spin_lock(&cq->lock);
	err = ehca_poll_one(cq, &cq->current);
	pthread_spin_unlock(&cq->lock);
	cq_ex->status = cq->current.status;
	cq_ex->wr_id = cq->current.wr_id;
	return err;
}

static void ehca_end_poll(struct ibv_cq_ex *cq_ex)
{
	pthread_spin_unlock(&to_cq_ex(cq_ex)->batch_lock);
}

static int ehca_start_poll(struct ibv_cq_ex *cq_ex, struct ibv_poll_cq_attr *attr)
{
	int err;

	if (attr->comp_mask)
		return EINVAL;
	pthread_spin_lock(&to_cq_ex(cq_ex)->batch_lock);
	err = ehca_next_poll(cq_ex);
	if (err)
		ehca_end_poll(cq_ex);
	return err;
}

#define EHCA_WC_READER(type, member)				\
	static type ehca_read_##member(struct ibv_cq_ex *cq_ex)	\
	{							\
		return to_cq_ex(cq_ex)->current.member;		\
	}

EHCA_WC_READER(enum ibv_wc_opcode, opcode)
EHCA_WC_READER(uint32_t, vendor_err)
EHCA_WC_READER(uint32_t, byte_len)
EHCA_WC_READER(__be32, imm_data)
EHCA_WC_READER(uint32_t, qp_num)
EHCA_WC_READER(uint32_t, src_qp)
EHCA_WC_READER(unsigned int, wc_flags)
EHCA_WC_READER(uint32_t, slid)
EHCA_WC_READER(uint8_t, sl)
EHCA_WC_READER(uint8_t, dlid_path_bits)

static void ehca_set_readers(struct ibv_cq_ex *cq)
{
	cq->start_poll = ehca_start_poll;
	cq->next_poll = ehca_next_poll;
	cq->end_poll = ehca_end_poll;
	cq->read_opcode = ehca_read_opcode;
	cq->read_vendor_err = ehca_read_vendor_err;
	cq->read_byte_len = ehca_read_byte_len;
	cq->read_imm_data = ehca_read_imm_data;
	cq->read_qp_num = ehca_read_qp_num;
	cq->read_src_qp = ehca_read_src_qp;
	cq->read_wc_flags = ehca_read_wc_flags;
	cq->read_slid = ehca_read_slid;
	cq->read_sl = ehca_read_sl;
	cq->read_dlid_path_bits = ehca_read_dlid_path_bits;
}

static struct ibv_cq_ex *ehca_create_cq_ex(struct ibv_context *context,
					   struct ibv_cq_init_attr_ex *attr)
{
	EHCA_RESPONSE(ib_uverbs_ex_create_cq_resp) response = {};
	struct ibv_create_cq_ex command = {};
	struct ehca_cq *cq;
	int err;

	if (attr->wc_flags & ~IBV_WC_STANDARD_FLAGS || attr->comp_mask & ~IBV_CQ_INIT_ATTR_MASK_FLAGS)
		return ehca_made(NULL, EOPNOTSUPP);
	cq = calloc(1, sizeof(*cq));
	if (!cq)
		return NULL;
	err = ibv_cmd_create_cq_ex(context, attr NULL_SINCE_59, &cq->verbs, &command,
				   sizeof(command), &response.verbs, sizeof(response), 0);
	if (err)
		return ehca_made(cq, err);

	err = ehca_map_queue(context, &response.info, false, &cq->queue);
	if (err) {
		ibv_cmd_destroy_cq(&cq->verbs.cq);
		return ehca_made(cq, err);
	}
	pthread_spin_init(&cq->lock, PTHREAD_PROCESS_PRIVATE);
	pthread_spin_init(&cq->batch_lock, PTHREAD_PROCESS_PRIVATE);
	ehca_cq_init(&cq->ring, &response.info, cq->queue.page);
	ehca_set_readers(&cq->verbs.cq_ex);
	return &cq->verbs.cq_ex;
}

static struct ibv_cq *ehca_create_cq(struct ibv_context *context, int entries,
				     struct ibv_comp_channel *channel, int vector)
{
	struct ibv_cq_init_attr_ex attr = { .cqe = entries, .channel = channel,
					    .comp_vector = vector };

	return ibv_cq_ex_to_cq(ehca_create_cq_ex(context, &attr));
}

/*
 * The device starts at the first slot of the new ring, and counts the unread entries against
 * its capacity. So they are copied to the ring's end, as the last entries of the previous lap.
 */
static void ehca_move_ring(struct ehca_cq_ring *ring, struct ehca_cqe *entries, uint32_t slots)
{
	uint32_t unread = ehca_cq_unread(ring), first = slots - unread;

	for (uint32_t i = 0; i < unread; i++) {
		struct ehca_cqe cqe = *ehca_cq_peek(ring, i);

		cqe.cqe_flags &= ~EHCA_CQE_VALID;
		entries[first + i] = cqe;
	}
	ring->entries = entries;
	ring->slots = slots;
	ring->slot = first % slots;
	ring->valid = unread ? 0 : EHCA_CQE_VALID;
}

static int ehca_resize_locked(struct ehca_cq *cq, int entries)
{
	EHCA_RESPONSE(ib_uverbs_resize_cq_resp) response = {};
	const struct ehca_ring_info *ring = &response.info.primary;
	struct ibv_resize_cq command = {};
	struct ehca_queue resized = {};
	int err;

	if (entries < 1 || (uint32_t)entries < ehca_cq_unread(&cq->ring))
		return EINVAL;
	err = ibv_cmd_resize_cq(&cq->verbs.cq, entries, &command, sizeof(command), &response.verbs,
				sizeof(response));
	if (err)
		return err;
	err = ehca_map_queue(cq->verbs.cq.context, &response.info, false, &resized);
	if (err) {
		/* Completions now go where we cannot see them. */
		WRITE_ONCE(cq->ring.page->stopped, 1);
		return err;
	}
	ehca_move_ring(&cq->ring, (void *)resized.page + ring->offset, ring->slots);
	ehca_unmap_queue(&cq->resized);
	cq->resized = resized;
	return 0;
}

static int ehca_resize_cq(struct ibv_cq *ibv_cq, int entries)
{
	struct ehca_cq *cq = to_cq(ibv_cq);
	struct ibv_port_attr port;
	int err;

	/*
	 * Programs expect short requests to have completed by now, as they would on hardware,
	 * but the emulator may be waiting for a CPU. It handles posted work before it answers
	 * any query, so a query brings the count of unread entries up to date.
	 */
	err = ibv_query_port(ibv_cq->context, 1, &port);
	if (err)
		return err;
	pthread_spin_lock(&cq->lock);
	err = ehca_resize_locked(cq, entries);
	pthread_spin_unlock(&cq->lock);
	return err;
}

static int ehca_destroy_cq(struct ibv_cq *ibv_cq)
{
	struct ehca_cq *cq = to_cq(ibv_cq);
	int err = ibv_cmd_destroy_cq(ibv_cq);

	if (!err) {
		ehca_unmap_queue(&cq->queue);
		ehca_unmap_queue(&cq->resized);
	}
	return ehca_gone(cq, err);
}

const struct verbs_context_ops ehca_cq_ops = {
	.create_cq = ehca_create_cq,
	.create_cq_ex = ehca_create_cq_ex,
	.destroy_cq = ehca_destroy_cq,
	.poll_cq = ehca_poll_cq,
	.req_notify_cq = ehca_req_notify_cq,
	.resize_cq = ehca_resize_cq,
};
