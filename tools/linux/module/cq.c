// SPDX-License-Identifier: GPL-2.0-only OR BSD-3-Clause
/* Completion queues. Only the kernel's own are polled here. */

#include "ib_ehca.h"

static int ehca_allocate_cq(struct ehca_dev *dev, u32 vector, u32 token, u32 entries,
			    struct ehca_outputs *out, struct ehca_queue_info *info)
{
	int err;

	if (!entries || entries > dev->ib.attrs.max_cqe || vector >= dev->ib.num_comp_vectors)
		return -EINVAL;
	err = ehca_allocate(dev, out, CQ, 0, dev->eqs[vector].handle, token, entries);
	if (err)
		return err;
	info->primary.entry_size = sizeof(struct ehca_cqe);
	info->primary.slots = out->r8 * PAGE_SIZE / sizeof(struct ehca_cqe);
	info->primary.capacity = out->r7;
	return 0;
}

static int ehca_create_cq(struct ib_cq *ibcq, const struct ib_cq_init_attr *attr,
			  ehca_cq_caller *caller)
{
	struct ib_udata *udata = ehca_cq_udata(caller);
	struct ehca_dev *dev = to_ehca(dev, ibcq->device);
	struct ehca_cq *cq = to_ehca(cq, ibcq);
	struct ehca_queue_info info = {};
	struct ehca_outputs out;
	int err;

	if (attr->flags)
		return -EOPNOTSUPP;

	err = ehca_table_reserve(&dev->cqs, EHCA_TOKENS, &cq->token);
	if (err)
		return err;
	err = ehca_allocate_cq(dev, attr->comp_vector, cq->token, attr->cqe, &out, &info);
	if (err)
		goto erase;
	cq->queue = ehca_queue_create(dev, out.r4, out.r9, &info);
	err = PTR_ERR_OR_ZERO(cq->queue);
	if (err)
		goto erase;

	ibcq->cqe = info.primary.capacity;
	spin_lock_init(&cq->lock);
	mutex_init(&cq->resize_lock);
	if (udata)
		err = ehca_queue_export(cq->queue, udata, false);
	else
		ehca_cq_init(&cq->ring, &cq->queue->info, cq->queue->memory.cpu);
	if (!err) {
		ehca_table_fill(&dev->cqs, cq->token, cq);
		return 0;
	}

	ehca_queue_destroy(cq->queue);
erase:
	xa_erase_irq(&dev->cqs.objects, cq->token);
	return err;
}

/*
 * Allocates a donor CQ of the new size, has the device swap the two rings, and frees
 * the donor's handle. Its memory is kept in uses[0] until the next resize, or until
 * the CQ is destroyed. The provider copies the unread entries to the new ring.
 */
static int ehca_resize_cq(struct ib_cq *ibcq, ehca_cq_size entries, struct ib_udata *udata)
{
	struct ehca_dev *dev = to_ehca(dev, ibcq->device);
	struct ehca_cq *cq = to_ehca(cq, ibcq);
	struct ehca_queue_info info = {};
	struct ehca_queue *donor;
	struct ehca_outputs out;
	int err;

	if (!udata)
		return -EOPNOTSUPP;
	err = ehca_allocate_cq(dev, 0, cq->token, entries, &out, &info);
	if (err)
		return err;
	donor = ehca_queue_create_unshadowed(dev, out.r4, out.r9, &info);
	if (IS_ERR(donor))
		return PTR_ERR(donor);

	mutex_lock(&cq->resize_lock);
	err = ehca_queue_export(donor, udata, false) ?:
	      ehca_call(dev, EHCA_H_RESIZE_CQ, cq->queue->handle, donor->handle);
	if (!err) {
		if (!ehca_free(dev, donor->handle))
			donor->handle = 0;
		/*
		 * The size asked for, not the ring's larger capacity: rdma-core's tests
		 * post cqe requests to a short send queue.
		 */
		ibcq->cqe = entries;
		swap(cq->queue->uses[0], donor);
	}
	mutex_unlock(&cq->resize_lock);
	/* Free the unused ring: the previous donor, or after a failure the new one. */
	if (donor)
		ehca_queue_destroy(donor);
	return err;
}

static int ehca_destroy_cq(struct ib_cq *ibcq, struct ib_udata *udata)
{
	struct ehca_cq *cq = to_ehca(cq, ibcq);

	xa_erase_irq(&cq->queue->dev->cqs.objects, cq->token);
	if (cq->queue->uses[0])
		ehca_queue_withdraw(cq->queue->uses[0]);
	ehca_queue_destroy(cq->queue);
	return 0;
}

static void ehca_complete(struct ehca_qp *qp, const struct ehca_cqe *cqe, struct ib_wc *wc)
{
	*wc = (struct ib_wc) {
		.qp = &qp->ib,
		.ex.imm_data = cqe->immediate_data,
		.port_num = qp->ib.port,
	};
	ehca_read_cqe(cqe, wc);
	if (cqe->w_completion_flags & EHCA_COMPLETION_FLAG_INVALIDATED) {
		wc->wc_flags |= IB_WC_WITH_INVALIDATE;
		wc->ex.invalidate_rkey = be32_to_cpu(cqe->immediate_data);
	}

	if (!ehca_is_receive(cqe)) {
		wc->wr_id = ehca_wq_complete(&qp->sq, cqe);
	} else if (!qp->ib.srq) {
		wc->wr_id = ehca_wq_complete(&qp->rq, cqe);
	} else {
		struct ehca_srq *srq = to_ehca(srq, qp->ib.srq);

		wc->wr_id = be64_to_cpu(cqe->work_request_id);
		spin_lock(&srq->lock);
		srq->rq.tail++;
		spin_unlock(&srq->lock);
	}
}

static int ehca_flush_wq(struct ehca_qp *qp, struct ehca_wq *wq, struct ib_wc *wc, int room)
{
	int count;

	for (count = 0; count < room && wq->tail != wq->head; count++, wq->tail++) {
		u32 slot = (wq->slot + wq->info.slots - (wq->head - wq->tail)) % wq->info.slots;

		wc[count] = (struct ib_wc) {
			.wr_id = wq->ids[slot],
			.qp = &qp->ib,
			.status = IB_WC_WR_FLUSH_ERR,
			.opcode = wq == &qp->rq ? IB_WC_RECV : IB_WC_SEND,
		};
	}
	return count;
}

/* Makes flush completions once the device has gone, since clients wait for every request. */
static int ehca_flush(struct ehca_cq *cq, struct ib_wc *wc, int room)
{
	struct xarray *qps = &cq->queue->dev->qps.objects;
	unsigned long token;
	struct ehca_qp *qp;
	int count = 0;

	/* The core frees a QP without a grace period, so ehca_destroy_qp() waits for one. */
	rcu_read_lock();
	xa_for_each(qps, token, qp) {
		if (qp->ib.send_cq == &cq->ib)
			count += ehca_flush_wq(qp, &qp->sq, wc + count, room - count);
		if (qp->ib.recv_cq == &cq->ib)
			count += ehca_flush_wq(qp, &qp->rq, wc + count, room - count);
	}
	rcu_read_unlock();
	return count;
}

static bool ehca_has_flushes(struct ehca_cq *cq)
{
	unsigned long token;
	struct ehca_qp *qp;
	bool found = false;

	if (!READ_ONCE(cq->ring.page->stopped))
		return false;
	rcu_read_lock();
	xa_for_each(&cq->queue->dev->qps.objects, token, qp)
		found |= (qp->ib.send_cq == &cq->ib && qp->sq.tail != qp->sq.head) ||
			 (qp->ib.recv_cq == &cq->ib && qp->rq.tail != qp->rq.head);
	rcu_read_unlock();
	return found;
}

static int ehca_poll_cq(struct ib_cq *ibcq, int room, struct ib_wc *wc)
{
	struct ehca_dev *dev = to_ehca(dev, ibcq->device);
	struct ehca_cq *cq = to_ehca(cq, ibcq);
	const struct ehca_cqe *cqe;
	unsigned long flags;
	int count = 0;

	spin_lock_irqsave(&cq->lock, flags);
	while (count < room && (cqe = ehca_cq_peek(&cq->ring, 0))) {
		struct ehca_qp *qp = xa_load(&dev->qps.objects, be32_to_cpu(cqe->qp_token));

		if (qp)
			ehca_complete(qp, cqe, &wc[count++]);
		ehca_cq_advance(&cq->ring);
	}
	ehca_cq_release(&cq->ring);
	if (READ_ONCE(cq->ring.page->stopped))
		count += ehca_flush(cq, wc + count, room - count);
	spin_unlock_irqrestore(&cq->lock, flags);
	return count;
}

static int ehca_req_notify_cq(struct ib_cq *ibcq, enum ib_cq_notify_flags notify)
{
	struct ehca_cq *cq = to_ehca(cq, ibcq);
	unsigned long flags;
	bool missed;

	spin_lock_irqsave(&cq->lock, flags);
	ehca_cq_arm(&cq->ring, (notify & IB_CQ_SOLICITED_MASK) == IB_CQ_SOLICITED);
	missed = notify & IB_CQ_REPORT_MISSED_EVENTS &&
		 (ehca_cq_peek(&cq->ring, 0) || ehca_has_flushes(cq));
	spin_unlock_irqrestore(&cq->lock, flags);
	return missed;
}

const struct ib_device_ops ehca_cq_ops = {
	.create_cq = ehca_create_cq,
	.destroy_cq = ehca_destroy_cq,
	.poll_cq = ehca_poll_cq,
	.req_notify_cq = ehca_req_notify_cq,
	.resize_user_cq = ehca_resize_cq,

	INIT_RDMA_OBJ_SIZE(ib_cq, ehca_cq, ib),
};
