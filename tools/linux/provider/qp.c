// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
/* The life of queue pairs and shared receive queues. */

#include "provider.h"

#define EHCA_SEND_OPS								\
	(IBV_QP_EX_WITH_SEND | IBV_QP_EX_WITH_SEND_WITH_IMM)
#define EHCA_CONNECTED_OPS							\
	(EHCA_SEND_OPS | IBV_QP_EX_WITH_RDMA_WRITE | IBV_QP_EX_WITH_RDMA_WRITE_WITH_IMM | \
	 IBV_QP_EX_WITH_BIND_MW | IBV_QP_EX_WITH_LOCAL_INV)
#define EHCA_RELIABLE_OPS							\
	(IBV_QP_EX_WITH_RDMA_READ | IBV_QP_EX_WITH_ATOMIC_CMP_AND_SWP |		\
	 IBV_QP_EX_WITH_ATOMIC_FETCH_AND_ADD | IBV_QP_EX_WITH_SEND_WITH_INV)

static const struct ehca_transport {
	uint8_t service;
	uint64_t operations;
} ehca_transports[] = {
	[IBV_QPT_RC] = { EHCA_SERVICE_TYPE_RC, EHCA_CONNECTED_OPS | EHCA_RELIABLE_OPS },
	[IBV_QPT_UC] = { EHCA_SERVICE_TYPE_UC, EHCA_CONNECTED_OPS },
	[IBV_QPT_UD] = { EHCA_SERVICE_TYPE_UD, EHCA_SEND_OPS },
};

static bool ehca_is_a_type(enum ibv_qp_type type)
{
	return (type >= IBV_QPT_RC && type <= IBV_QPT_UD) ||
	       (type >= IBV_QPT_RAW_PACKET && type <= IBV_QPT_XRC_RECV) || type == IBV_QPT_DRIVER;
}

static bool ehca_supports(const struct ibv_qp_init_attr_ex *attr)
{
	const uint32_t known = IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_CREATE_FLAGS |
			       IBV_QP_INIT_ATTR_SEND_OPS_FLAGS;

	if (attr->qp_type < IBV_QPT_RC || attr->qp_type > IBV_QPT_UD || attr->comp_mask & ~known)
		return false;
	return !(attr->comp_mask & IBV_QP_INIT_ATTR_SEND_OPS_FLAGS) ||
	       !(attr->send_ops_flags & ~ehca_transports[attr->qp_type].operations);
}

static int ehca_open_qp(struct ibv_context *context, struct ehca_qp *qp,
			const struct ehca_queue_info *info, uint8_t service)
{
	__u64 *ids = calloc(info->primary.slots + info->receive.slots, sizeof(*ids));
	struct ehca_queue *queue = &qp->queue;
	int err = ids ? ehca_map_queue(context, info, true, queue) : ENOMEM;

	if (err) {
		free(ids);
		return err;
	}
	pthread_spin_init(&qp->sq_lock, PTHREAD_PROCESS_PRIVATE);
	pthread_spin_init(&qp->rq_lock, PTHREAD_PROCESS_PRIVATE);
	ehca_sq_init(&qp->sq, info, queue->page, queue->registers, service);
	ehca_rq_init(&qp->rq, info, queue->page, queue->registers);
	qp->sq.ids = ids;
	qp->rq.ids = ids + info->primary.slots;
	to_context(context)->qps[qp->verbs.qp.qp_num % EHCA_QP_NUMBERS] = qp;
	return 0;
}

static struct ibv_qp *ehca_create_qp_ex(struct ibv_context *context,
					struct ibv_qp_init_attr_ex *attr)
{
	EHCA_RESPONSE(ib_uverbs_ex_create_qp_resp) response = {};
	struct ibv_create_qp_ex command = {};
	struct ehca_qp *qp;
	int err;

	if (!ehca_is_a_type(attr->qp_type))
		return ehca_made(NULL, EINVAL);
	if (!ehca_supports(attr))
		return ehca_made(NULL, EOPNOTSUPP);
	qp = calloc(1, sizeof(*qp));
	if (!qp)
		return NULL;
	err = ibv_cmd_create_qp_ex2(context, &qp->verbs, attr, &command, sizeof(command),
				    &response.verbs, sizeof(response) NULL_SINCE_64);
	if (err)
		return ehca_made(qp, err);

	qp->max_inline = attr->cap.max_inline_data;
	err = ehca_open_qp(context, qp, &response.info, ehca_transports[attr->qp_type].service);
	if (err) {
		ibv_cmd_destroy_qp(&qp->verbs.qp);
	} else if (attr->comp_mask & IBV_QP_INIT_ATTR_SEND_OPS_FLAGS) {
		ehca_set_builders(&qp->verbs.qp_ex);
		qp->verbs.comp_mask |= VERBS_QP_EX;
	}
	return ehca_made(qp, err);
}

static struct ibv_qp *ehca_create_qp(struct ibv_pd *pd, struct ibv_qp_init_attr *attr)
{
	struct ibv_qp_init_attr_ex extended = { .comp_mask = IBV_QP_INIT_ATTR_PD, .pd = pd };
	struct ibv_qp *qp;

	/* The extended structure starts with the plain one, but comp_mask overlaps its padding. */
	memcpy(&extended, attr, offsetof(struct ibv_qp_init_attr_ex, comp_mask));
	qp = ehca_create_qp_ex(pd->context, &extended);
	if (qp)
		attr->cap = extended.cap;
	return qp;
}

static uint32_t ehca_forget_in(struct ibv_cq *ibv_cq, uint32_t qp_number)
{
	struct ehca_cq *cq = to_cq(ibv_cq);
	uint32_t receives;

	pthread_spin_lock(&cq->lock);
	receives = ehca_cq_forget(&cq->ring, qp_number);
	pthread_spin_unlock(&cq->lock);
	return receives;
}

/* For a queue pair that the device has stopped. */
static void ehca_forget_work(struct ibv_qp *qp)
{
	uint32_t receives = ehca_forget_in(qp->send_cq, qp->qp_num) +
			    ehca_forget_in(qp->recv_cq, qp->qp_num);

	if (qp->srq) {
		struct ehca_srq *srq = to_srq(qp->srq);

		pthread_spin_lock(&srq->lock);
		srq->rq.tail += receives;
		pthread_spin_unlock(&srq->lock);
	}
	ehca_wq_reset(&to_qp(qp)->sq);
	ehca_wq_reset(&to_qp(qp)->rq);
}

static int ehca_modify_qp(struct ibv_qp *qp, struct ibv_qp_attr *attr, int mask)
{
	struct ibv_modify_qp command = {};
	int err = ibv_cmd_modify_qp(qp, attr, mask, &command, sizeof(command));

	if (err)
		return err;
	if (mask & IBV_QP_QKEY)
		to_qp(qp)->qkey = attr->qkey;
	if (mask & IBV_QP_STATE && attr->qp_state == IBV_QPS_RESET)
		ehca_forget_work(qp);
	return 0;
}

static int ehca_query_qp(struct ibv_qp *qp, struct ibv_qp_attr *attr, int mask,
			 struct ibv_qp_init_attr *init)
{
	struct ibv_query_qp command;

	return ibv_cmd_query_qp(qp, attr, mask, init, &command, sizeof(command));
}

static int ehca_destroy_qp(struct ibv_qp *ibv_qp)
{
	struct ehca_qp *qp = to_qp(ibv_qp);
	int err = ibv_cmd_destroy_qp(ibv_qp);

	if (err)
		return err;
	/* The number cannot go to another queue pair while the register page is mapped. */
	ehca_forget_work(ibv_qp);
	to_context(ibv_qp->context)->qps[ibv_qp->qp_num % EHCA_QP_NUMBERS] = NULL;
	ehca_unmap_queue(&qp->queue);
	free(qp->sq.ids);
	free(qp);
	return 0;
}

static struct ibv_srq *ehca_create_srq(struct ibv_pd *pd, struct ibv_srq_init_attr *attr)
{
	EHCA_RESPONSE(ib_uverbs_create_srq_resp) response = {};
	struct ehca_srq *srq = calloc(1, sizeof(*srq));
	struct ibv_create_srq command = {};
	int err;

	if (!srq)
		return NULL;
	err = ibv_cmd_create_srq(pd, &srq->srq, attr, &command, sizeof(command), &response.verbs,
				 sizeof(response));
	if (err)
		return ehca_made(srq, err);

	err = ehca_map_queue(pd->context, &response.info, true, &srq->queue);
	if (err) {
		ibv_cmd_destroy_srq(&srq->srq);
		return ehca_made(srq, err);
	}
	pthread_spin_init(&srq->lock, PTHREAD_PROCESS_PRIVATE);
	ehca_rq_init(&srq->rq, &response.info, srq->queue.page, srq->queue.registers);
	return &srq->srq;
}

static int ehca_modify_srq(struct ibv_srq *srq, struct ibv_srq_attr *attr, int mask)
{
	struct ibv_modify_srq command;

	return ibv_cmd_modify_srq(srq, attr, mask, &command, sizeof(command));
}

static int ehca_query_srq(struct ibv_srq *srq, struct ibv_srq_attr *attr)
{
	struct ibv_query_srq command;

	return ibv_cmd_query_srq(srq, attr, &command, sizeof(command));
}

static int ehca_destroy_srq(struct ibv_srq *ibv_srq)
{
	struct ehca_srq *srq = to_srq(ibv_srq);
	int err = ibv_cmd_destroy_srq(ibv_srq);

	if (!err)
		ehca_unmap_queue(&srq->queue);
	return ehca_gone(srq, err);
}

const struct verbs_context_ops ehca_qp_ops = {
	.attach_mcast = ibv_cmd_attach_mcast,
	.create_qp = ehca_create_qp,
	.create_qp_ex = ehca_create_qp_ex,
	.create_srq = ehca_create_srq,
	.destroy_qp = ehca_destroy_qp,
	.destroy_srq = ehca_destroy_srq,
	.detach_mcast = ibv_cmd_detach_mcast,
	.modify_qp = ehca_modify_qp,
	.modify_srq = ehca_modify_srq,
	.query_qp = ehca_query_qp,
	.query_srq = ehca_query_srq,
};
