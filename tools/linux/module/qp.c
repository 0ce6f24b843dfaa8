// SPDX-License-Identifier: GPL-2.0-only OR BSD-3-Clause
/* Making and destroying queue pairs, and shared receive queues, which the device sees as QPs. */

#include "ib_ehca.h"

#define EHCA_SGE_SIZE sizeof(struct ehca_vsgentry)

struct ehca_qp_request {
	u64 controls;
	u64 sizes;
	u32 token;
	struct ib_pd *pd;
	struct ehca_queue *send_cq;
	struct ehca_queue *recv_cq;
	struct ehca_srq *srq;
};

/* One slot of each ring stays free. */
static u64 ehca_sizes(u32 sends, u32 send_sges, u32 receives, u32 receive_sges)
{
	return EHCA_PUT(EHCA_ALLOC_QP_SIZES_SEND_WQES, sends + 1) |
	       EHCA_PUT(EHCA_ALLOC_QP_SIZES_SEND_SGES, send_sges) |
	       EHCA_PUT(EHCA_ALLOC_QP_SIZES_RECV_WQES, receives + 1) |
	       EHCA_PUT(EHCA_ALLOC_QP_SIZES_RECV_SGES, receive_sges);
}

static struct ehca_ring_info ehca_granted_ring(u32 pages, u32 sges, u32 capacity)
{
	u32 entry_size = EHCA_WQE_SGE_OFFSET + sges * EHCA_SGE_SIZE;

	return (struct ehca_ring_info) {
		.slots = pages * PAGE_SIZE / entry_size,
		.entry_size = entry_size,
		.capacity = pages ? capacity : 0,
	};
}

static struct ehca_queue *ehca_allocate_qp(const struct ehca_qp_request *request, u32 *number)
{
	struct ehca_dev *dev = to_ehca(dev, request->pd->device);
	u64 token = EHCA_PUT(EHCA_ALLOC_QP_OWNER_TOKEN, request->token);
	struct ehca_queue_info info = {};
	struct ehca_outputs out;
	struct ehca_queue *queue;
	int err;

	err = ehca_allocate(dev, &out, QP, request->controls,
			    request->send_cq ? request->send_cq->handle : 0,
			    request->recv_cq ? request->recv_cq->handle : 0,
			    dev->eqs[0].handle, token | to_ehca(pd, request->pd)->number,
			    request->sizes, request->srq ? token : 0,
			    request->srq ? request->srq->number : 0);
	if (err)
		return ERR_PTR(err);

	*number = out.r5;
	info.primary = ehca_granted_ring(EHCA_GET(EHCA_ALLOC_QP_PAGES_SEND, out.r8),
					 EHCA_GET(EHCA_ALLOC_QP_SGES_SEND, out.r7),
					 EHCA_GET(EHCA_ALLOC_QP_WQES_SEND, out.r6));
	info.receive = ehca_granted_ring(EHCA_GET(EHCA_ALLOC_QP_PAGES_RECV, out.r8),
					 EHCA_GET(EHCA_ALLOC_QP_SGES_RECV, out.r7),
					 EHCA_GET(EHCA_ALLOC_QP_WQES_RECV, out.r6));
	queue = ehca_queue_create(dev, out.r4, out.r10, &info);
	if (IS_ERR(queue))
		return queue;

	if (request->send_cq) {
		ehca_queue_use(queue, 0, request->send_cq);
		ehca_queue_use(queue, 1, request->recv_cq);
	}
	if (request->srq)
		ehca_queue_use(queue, 2, request->srq->queue);
	return queue;
}

static int ehca_service(const struct ib_qp_init_attr *init, bool user)
{
	switch (init->qp_type) {
	case IB_QPT_RC:
		return EHCA_SERVICE_TYPE_RC;
	case IB_QPT_UC:
		return init->srq ? -EOPNOTSUPP : EHCA_SERVICE_TYPE_UC;
	case IB_QPT_UD:
		return EHCA_SERVICE_TYPE_UD;
	case IB_QPT_SMI:
	case IB_QPT_GSI:
		return user ? -EOPNOTSUPP : EHCA_SERVICE_TYPE_UD;
	default:
		return -EOPNOTSUPP;
	}
}

static bool ehca_within_limits(const struct ib_qp_init_attr *init, u32 max_wr, bool user)
{
	const struct ib_qp_cap *cap = &init->cap;

	if (!init->srq && (cap->max_recv_wr > max_wr || cap->max_recv_sge > EHCA_MAX_SGE))
		return false;
	return cap->max_send_wr <= max_wr && cap->max_send_sge <= EHCA_MAX_SGE &&
	       cap->max_inline_data <= (user ? EHCA_MAX_INLINE : 0);
}

static struct ehca_queue *ehca_qp_queue(struct ehca_qp *qp, const struct ib_qp_init_attr *init,
					u8 service, bool user)
{
	const struct ib_qp_cap *cap = &init->cap;
	u32 sges = max_t(u32, cap->max_send_sge, DIV_ROUND_UP(cap->max_inline_data, EHCA_SGE_SIZE));
	struct ehca_qp_request request = {
		.token = qp->token,
		.pd = qp->ib.pd,
		.send_cq = to_ehca(cq, init->send_cq)->queue,
		.recv_cq = to_ehca(cq, init->recv_cq)->queue,
		.srq = init->srq ? to_ehca(srq, init->srq) : NULL,
	};

	if (service == EHCA_SERVICE_TYPE_UD)
		sges += (EHCA_WQE_UD_SGE_OFFSET - EHCA_WQE_SGE_OFFSET) / EHCA_SGE_SIZE;
	request.sizes = ehca_sizes(cap->max_send_wr, sges, init->srq ? 0 : cap->max_recv_wr,
				   init->srq ? 0 : cap->max_recv_sge);
	request.controls =
		EHCA_PUT(EHCA_ALLOC_CONTROLS_KIND,
			 init->srq ? EHCA_QP_KIND_SRQ_BASE : EHCA_QP_KIND_NORMAL) |
		EHCA_PUT(EHCA_ALLOC_CONTROLS_SERVICE_TYPE, service) |
		EHCA_PUT(EHCA_ALLOC_CONTROLS_SIGNAL_TYPE, init->sq_sig_type == IB_SIGNAL_ALL_WR ?
			 EHCA_SIGNAL_TYPE_EVERY : EHCA_SIGNAL_TYPE_BY_WQE);
	/* Fast registration names DMA addresses, which a process must not choose. */
	request.controls |= user ? 0 : EHCA_ALLOC_CONTROLS_PRIVILEGED_MASK;
	return ehca_allocate_qp(&request, &qp->number);
}

static int ehca_start_kernel_qp(struct ehca_qp *qp, const struct ib_qp_init_attr *init)
{
	qp->sq.ids = kvcalloc(qp->sq.info.slots + qp->rq.info.slots, sizeof(u64), GFP_KERNEL);
	if (!qp->sq.ids)
		return -ENOMEM;
	qp->rq.ids = qp->sq.ids + qp->sq.info.slots;
	if (init->qp_type == IB_QPT_SMI) {
		qp->ib.qp_num = 0;
		return ehca_call(qp->queue->dev, EHCA_H_DEFINE_AQP0, qp->queue->handle,
				 init->port_num);
	}
	if (init->qp_type != IB_QPT_GSI)
		return 0;

	/* Under the built-in subnet manager, this also makes the port active. */
	qp->ib.qp_num = 1;
	return ehca_call(qp->queue->dev, EHCA_H_DEFINE_AQP1, qp->queue->handle, init->port_num);
}

static int ehca_create_qp(struct ib_qp *ibqp, struct ib_qp_init_attr *init, struct ib_udata *udata)
{
	struct ehca_dev *dev = to_ehca(dev, ibqp->device);
	u32 max_wr = dev->ib.attrs.max_qp_wr;
	struct ehca_qp *qp = to_ehca(qp, ibqp);
	int service = ehca_service(init, udata);
	struct ehca_queue *queue;
	int err;

	if (service < 0 || init->create_flags || init->rwq_ind_tbl)
		return -EOPNOTSUPP;
	if (!init->send_cq || !init->recv_cq || !ehca_within_limits(init, max_wr, udata))
		return -EINVAL;

	err = ehca_table_reserve(&dev->qps, EHCA_TOKENS, &qp->token);
	if (err)
		return err;
	queue = ehca_qp_queue(qp, init, service, udata);
	err = PTR_ERR_OR_ZERO(queue);
	if (err)
		goto erase;

	qp->queue = queue;
	qp->signalling = init->sq_sig_type;
	ibqp->qp_num = qp->number;
	mutex_init(&qp->modify_lock);
	spin_lock_init(&qp->sq_lock);
	spin_lock_init(&qp->rq_lock);
	ehca_sq_init(&qp->sq, &queue->info, queue->memory.cpu, ehca_registers(queue), service);
	ehca_rq_init(&qp->rq, &queue->info, queue->memory.cpu, ehca_registers(queue));
	qp->cap = (struct ib_qp_cap) {
		.max_send_wr = qp->sq.info.capacity,
		.max_recv_wr = qp->rq.info.capacity,
		.max_send_sge = min_t(u32, ehca_wq_room(&qp->sq) / EHCA_SGE_SIZE, EHCA_MAX_SGE),
		.max_recv_sge = min_t(u32, ehca_wq_room(&qp->rq) / EHCA_SGE_SIZE, EHCA_MAX_SGE),
		.max_inline_data = udata ? min_t(u32, ehca_wq_room(&qp->sq), EHCA_MAX_INLINE) : 0,
		.max_rdma_ctxs = init->cap.max_rdma_ctxs,
	};

	err = udata ? ehca_queue_export(queue, udata, true) : ehca_start_kernel_qp(qp, init);
	if (!err) {
		init->cap = qp->cap;
		ehca_table_fill(&dev->qps, qp->token, qp);
		return 0;
	}

	kvfree(qp->sq.ids);
	ehca_queue_destroy(queue);
erase:
	xa_erase_irq(&dev->qps.objects, qp->token);
	return err;
}

static u32 ehca_forget_in(struct ib_cq *ibcq, struct ehca_qp *qp)
{
	struct ehca_cq *cq = to_ehca(cq, ibcq);
	u32 receives;

	spin_lock_irq(&cq->lock);
	receives = ehca_cq_forget(&cq->ring, qp->number);
	spin_unlock_irq(&cq->lock);
	return receives;
}

/* Removes a kernel QP's completions, and gives its SRQ back the receives among them. */
static void ehca_forget_completions(struct ehca_qp *qp)
{
	u32 receives;

	if (!qp->sq.ids)
		return;
	receives = ehca_forget_in(qp->ib.send_cq, qp) + ehca_forget_in(qp->ib.recv_cq, qp);
	if (qp->ib.srq) {
		struct ehca_srq *srq = to_ehca(srq, qp->ib.srq);

		spin_lock_irq(&srq->lock);
		srq->rq.tail += receives;
		spin_unlock_irq(&srq->lock);
	}
}

/* Follows a move to RESET. The provider does the same for a process's queue pair. */
void ehca_qp_forget_work(struct ehca_qp *qp)
{
	if (!qp->sq.ids)
		return;
	ehca_forget_completions(qp);
	ehca_wq_reset(&qp->sq);
	ehca_wq_reset(&qp->rq);
}

static int ehca_destroy_qp(struct ib_qp *ibqp, struct ib_udata *udata)
{
	struct ehca_qp *qp = to_ehca(qp, ibqp);
	struct ehca_dev *dev = qp->queue->dev;

	/* Its process may still be posting, if the module is being unloaded. */
	ehca_queue_stop(qp->queue);
	/* A mapping may keep the device's QP allocated after this call, so stop its work. */
	ehca_set_attribute(qp->queue, QP_STATE, qp_state, EHCA_QP_STATE_RESET);
	/* While a poll can still find the QP, or it would drop receives without counting them. */
	ehca_forget_completions(qp);
	xa_erase_irq(&dev->qps.objects, qp->token);
	if (READ_ONCE(dev->failed))
		synchronize_rcu();
	/* This also waits for any poll that has found the QP. */
	ehca_qp_forget_work(qp);
	ehca_queue_destroy(qp->queue);
	kvfree(qp->sq.ids);
	return 0;
}

static int ehca_multicast(struct ib_qp *ibqp, u64 opcode, const union ib_gid *gid, u16 lid)
{
	struct ehca_queue *queue = to_ehca(qp, ibqp)->queue;

	return ehca_call(queue->dev, opcode, queue->handle, lid,
			 be64_to_cpu(gid->global.interface_id),
			 be64_to_cpu(gid->global.subnet_prefix));
}

static int ehca_attach_mcast(struct ib_qp *ibqp, union ib_gid *gid, u16 lid)
{
	return ehca_multicast(ibqp, EHCA_H_ATTACH_MCQP, gid, lid);
}

static int ehca_detach_mcast(struct ib_qp *ibqp, union ib_gid *gid, u16 lid)
{
	int err = ehca_multicast(ibqp, EHCA_H_DETACH_MCQP, gid, lid);

	/* The core cannot destroy a queue pair that it believes attached. */
	return err && ehca_is_gone(to_ehca(dev, ibqp->device)) ? 0 : err;
}

static int ehca_create_srq(struct ib_srq *ibsrq, struct ib_srq_init_attr *init,
			   struct ib_udata *udata)
{
	struct ehca_dev *dev = to_ehca(dev, ibsrq->device);
	struct ehca_srq *srq = to_ehca(srq, ibsrq);
	struct ib_srq_attr *attr = &init->attr;
	struct ehca_qp_request request = {
		.controls = EHCA_PUT(EHCA_ALLOC_CONTROLS_KIND, EHCA_QP_KIND_SRQ) |
			    EHCA_PUT(EHCA_ALLOC_CONTROLS_SIGNAL_TYPE, EHCA_SIGNAL_TYPE_BY_WQE),
		.sizes = ehca_sizes(0, 0, attr->max_wr, attr->max_sge),
		.pd = ibsrq->pd,
	};
	struct ehca_queue *queue;
	int err;

	if (init->srq_type != IB_SRQT_BASIC)
		return -EOPNOTSUPP;
	if (attr->max_wr > dev->ib.attrs.max_srq_wr || attr->max_sge > EHCA_MAX_SRQ_SGE)
		return -EINVAL;

	err = ehca_table_reserve(&dev->srqs, EHCA_SRQ_TOKENS, &srq->token);
	if (err)
		return err;
	request.token = srq->token;
	queue = ehca_allocate_qp(&request, &srq->number);
	err = PTR_ERR_OR_ZERO(queue);
	if (err)
		goto erase;

	srq->queue = queue;
	spin_lock_init(&srq->lock);
	ehca_rq_init(&srq->rq, &queue->info, queue->memory.cpu, ehca_registers(queue));
	err = ehca_set_attribute(queue, QP_STATE, qp_state, EHCA_QP_STATE_INIT) ?:
	      ehca_set_attribute(queue, QP_ENABLE, qp_enable, 1) ?:
	      ehca_set_attribute(queue, QP_STATE, qp_state, EHCA_QP_STATE_RTR);
	if (!err && udata)
		err = ehca_queue_export(queue, udata, true);
	if (!err) {
		attr->max_wr = srq->rq.info.capacity;
		attr->max_sge = EHCA_MAX_SRQ_SGE;
		ehca_table_fill(&dev->srqs, srq->token, srq);
		return 0;
	}

	ehca_queue_destroy(queue);
erase:
	xa_erase_irq(&dev->srqs.objects, srq->token);
	return err;
}

static int ehca_destroy_srq(struct ib_srq *ibsrq, struct ib_udata *udata)
{
	struct ehca_srq *srq = to_ehca(srq, ibsrq);

	xa_erase_irq(&srq->queue->dev->srqs.objects, srq->token);
	ehca_queue_destroy(srq->queue);
	return 0;
}

const struct ib_device_ops ehca_qp_ops = {
	.attach_mcast = ehca_attach_mcast,
	.create_qp = ehca_create_qp,
	.create_srq = ehca_create_srq,
	.destroy_qp = ehca_destroy_qp,
	.destroy_srq = ehca_destroy_srq,
	.detach_mcast = ehca_detach_mcast,

	INIT_RDMA_OBJ_SIZE(ib_qp, ehca_qp, ib),
	INIT_RDMA_OBJ_SIZE(ib_srq, ehca_srq, ib),
};
