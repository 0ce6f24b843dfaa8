/* SPDX-License-Identifier: GPL-2.0-only OR BSD-3-Clause */
/*
 * The data path, shared by the module and the provider: work and completion
 * rings, driven through shadow doorbells. Callers do the locking.
 *
 * The includer supplies the kernel's byte order, READ_ONCE, barrier and writeq
 * macros, and VERB() and verb(), which give a name its ib_ or ibv_ prefix.
 */
#ifndef EHCA_RINGS_H
#define EHCA_RINGS_H

#include "ehca_abi.h"

struct ehca_wq {
	struct ehca_ring_info info;
	void *ring;
	__u64 *ids;	/* the caller's id for each slot; NULL in an SRQ */
	__u32 slot;	/* where the next entry goes */
	__u32 head;	/* entries written, modulo 2^32 */
	__u32 tail;	/* entries known to be finished */
	__be32 *total;
	const __be32 *kick;
	const __u32 *stopped;
	void __iomem *doorbell;
	__u32 list_offset;	/* of the scatter list in an entry */
	__u8 service;
};

struct ehca_cq_ring {
	struct ehca_queue_page *page;
	struct ehca_cqe *entries;
	__u32 slots;
	__u32 slot;
	__u32 consumed;
	__u8 valid;	/* the valid bit on this lap */
};

static inline void ehca_sq_init(struct ehca_wq *wq, const struct ehca_queue_info *info,
				struct ehca_queue_page *page, void __iomem *registers,
				__u8 service)
{
	*wq = (struct ehca_wq) {
		.info = info->primary,
		.ring = (void *)page + info->primary.offset,
		.total = &page->qp.sq_total,
		.kick = &page->qp.sq_kick,
		.stopped = &page->stopped,
		.doorbell = registers + EHCA_QPX_SQA,
		.list_offset = service == EHCA_SERVICE_TYPE_UD ?
			       EHCA_WQE_UD_SGE_OFFSET : EHCA_WQE_SGE_OFFSET,
		.service = service,
	};
}

static inline void ehca_rq_init(struct ehca_wq *wq, const struct ehca_queue_info *info,
				struct ehca_queue_page *page, void __iomem *registers)
{
	*wq = (struct ehca_wq) {
		.info = info->receive,
		.ring = (void *)page + info->receive.offset,
		.total = &page->qp.rq_total,
		.kick = &page->qp.rq_kick,
		.stopped = &page->stopped,
		.doorbell = registers + EHCA_QPX_RQA,
		.list_offset = EHCA_WQE_SGE_OFFSET,
	};
}

/* For a queue pair that the device already has in RESET. */
static inline void ehca_wq_reset(struct ehca_wq *wq)
{
	wq->slot = 0;
	wq->head = 0;
	wq->tail = 0;
	WRITE_ONCE(*wq->total, 0);
}

/* The bytes that an entry has for a scatter list or for inline data. */
static inline __u32 ehca_wq_room(const struct ehca_wq *wq)
{
	return wq->info.slots ? wq->info.entry_size - wq->list_offset : 0;
}

/* Clears the next entry. It does not count until ehca_wq_advance(). */
static inline int ehca_wq_prepare(struct ehca_wq *wq, __u64 id,
				  struct ehca_wqe_header **entry)
{
	struct ehca_wqe_header *wqe;

	if (READ_ONCE(*wq->stopped))
		return EIO;
	if (wq->head - READ_ONCE(wq->tail) >= wq->info.capacity)
		return ENOMEM;

	wqe = wq->ring + (size_t)wq->slot * wq->info.entry_size;
	*wqe = (struct ehca_wqe_header) {};
	if (wq->ids) {
		/* One completion also frees the unsignalled entries before it. */
		wq->ids[wq->slot] = id;
		id = (__u64)wq->head << 32 | wq->slot;
	}
	wqe->work_request_id = cpu_to_be64(id);
	*entry = wqe;
	return 0;
}

static inline void ehca_wq_advance(struct ehca_wq *wq)
{
	wq->head++;
	if (++wq->slot == wq->info.slots)
		wq->slot = 0;
}

/* Hands the entries to the device. The doorbell traps, so it is rung only if kick is set. */
static inline void ehca_wq_publish(struct ehca_wq *wq)
{
	/* A post that was refused rings no doorbell. */
	if (READ_ONCE(*wq->total) == cpu_to_be32(wq->head))
		return;
	dma_wmb();
	WRITE_ONCE(*wq->total, cpu_to_be32(wq->head));
	/* The device sets kick and then reads the total, so one side sees the other. */
	mb();
	if (READ_ONCE(*wq->kick) && !READ_ONCE(*wq->stopped))
		writeq(0, wq->doorbell);
}

/* Frees what a completion covers, and returns the caller's id. Not for an SRQ. */
static inline __u64 ehca_wq_complete(struct ehca_wq *wq, const struct ehca_cqe *cqe)
{
	__u64 position = be64_to_cpu(cqe->work_request_id);
	__u64 id = (__u32)position < wq->info.slots ? wq->ids[(__u32)position] : 0;

	/* The slot can be reused as soon as the tail moves. */
	smp_store_release(&wq->tail, (__u32)(position >> 32) + 1);
	return id;
}

static inline int ehca_set_list(const struct ehca_wq *wq, struct ehca_wqe_header *wqe,
				const struct verb(sge) *list, size_t count)
{
	struct ehca_vsgentry *out = (void *)wqe + wq->list_offset;
	size_t i;

	if (count > ehca_wq_room(wq) / sizeof(*out))
		return EINVAL;
	for (i = 0; i < count; i++) {
		out[i].vaddr = cpu_to_be64(list[i].addr);
		out[i].lkey = cpu_to_be32(list[i].lkey);
		out[i].length = cpu_to_be32(list[i].length);
	}
	wqe->nr_of_data_seg = count;
	return 0;
}

/* Returns a positive errno, as do the other functions here. */
static inline int ehca_post_receives(struct ehca_wq *wq, const struct verb(recv_wr) **wr)
{
	struct ehca_wqe_header *wqe;
	int err = 0;

	for (; *wr; *wr = (*wr)->next) {
		err = ehca_wq_prepare(wq, (*wr)->wr_id, &wqe);
		if (!err)
			err = ehca_set_list(wq, wqe, (*wr)->sg_list, (*wr)->num_sge);
		if (err)
			break;
		ehca_wq_advance(wq);
	}
	ehca_wq_publish(wq);
	return err;
}

/* The device's operation for a verb, or 0 if the transport has none. */
static inline __u8 ehca_operation(__u8 service, enum verb(wr_opcode) opcode)
{
	bool reliable = service == EHCA_SERVICE_TYPE_RC;
	bool connected = service != EHCA_SERVICE_TYPE_UD;

	switch (opcode) {
	case VERB(WR_SEND):
	case VERB(WR_SEND_WITH_IMM):
		return EHCA_OPERATION_SEND;
	case VERB(WR_SEND_WITH_INV):
		return reliable ? EHCA_OPERATION_SEND : 0;
	case VERB(WR_LOCAL_INV):
		return connected ? EHCA_OPERATION_LOCAL_INVALIDATE : 0;
#ifdef __KERNEL__
	case IB_WR_REG_MR:
		return connected ? EHCA_OPERATION_FAST_REGISTER : 0;
#else
	case IBV_WR_BIND_MW:
		return connected ? EHCA_OPERATION_BIND_TYPE_2 : 0;
#endif
	case VERB(WR_RDMA_WRITE):
	case VERB(WR_RDMA_WRITE_WITH_IMM):
		return connected ? EHCA_OPERATION_RDMA_WRITE : 0;
	case VERB(WR_RDMA_READ):
		return reliable ? EHCA_OPERATION_RDMA_READ : 0;
	case VERB(WR_ATOMIC_CMP_AND_SWP):
		return reliable ? EHCA_OPERATION_COMP_SWAP : 0;
	case VERB(WR_ATOMIC_FETCH_AND_ADD):
		return reliable ? EHCA_OPERATION_FETCH_ADD : 0;
	default:
		return 0;
	}
}

static inline int ehca_prepare_send(struct ehca_wq *wq, __u64 id, __u8 operation,
				    unsigned int flags, struct ehca_wqe_header **entry)
{
	int err = operation ? ehca_wq_prepare(wq, id, entry) : EINVAL;

	if (err)
		return err;
	(*entry)->optype = operation;
	(*entry)->wr_flag = (flags & VERB(SEND_SIGNALED) ? EHCA_WORK_FLAG_SIGNALLED : 0) |
			    (flags & VERB(SEND_FENCE) ? EHCA_WORK_FLAG_FENCE : 0) |
			    (flags & VERB(SEND_SOLICITED) ? EHCA_WORK_FLAG_SOLICITED : 0);
	return 0;
}

static inline void ehca_set_immediate(struct ehca_wqe_header *wqe, __be32 value)
{
	wqe->wr_flag |= EHCA_WORK_FLAG_IMMEDIATE;
	wqe->immediate_data = value;
}

/* For a local invalidation, or a send that invalidates a key of its receiver. */
static inline void ehca_set_invalidation(struct ehca_wqe_header *wqe, __u32 key)
{
	if (wqe->optype == EHCA_OPERATION_SEND)
		wqe->wr_flag |= EHCA_WORK_FLAG_INVALIDATE;
	wqe->immediate_data = cpu_to_be32(key);
}

/* The operands matter only to atomics. */
static inline void ehca_set_remote(struct ehca_wqe_header *wqe, __u32 rkey, __u64 address,
				   __u64 compare_or_add, __u64 swap)
{
	struct ehca_wqe_remote *remote = (void *)wqe + EHCA_WQE_REMOTE_OFFSET;

	*remote = (struct ehca_wqe_remote) {
		.remote_virtual_address = cpu_to_be64(address),
		.rkey = cpu_to_be32(rkey),
		.atomic_1st_op_dma_len = cpu_to_be64(compare_or_add),
		.atomic_2nd_op = cpu_to_be64(swap),
	};
}

/* A Q_Key with its top bit set asks for the queue pair's own. */
static inline void ehca_set_destination(struct ehca_wqe_header *wqe, const struct ehca_ud_av *av,
					__u32 qp_number, __u32 qkey, __u32 own_qkey)
{
	*(struct ehca_ud_av *)((void *)wqe + EHCA_UD_AV_OFFSET) = *av;
	wqe->destination_qp_number = cpu_to_be32(qp_number << 8);
	wqe->local_ee_context_qkey = cpu_to_be32(qkey >> 31 ? own_qkey : qkey);
}

static inline void ehca_cq_init(struct ehca_cq_ring *cq, const struct ehca_queue_info *info,
				struct ehca_queue_page *page)
{
	*cq = (struct ehca_cq_ring) {
		.page = page,
		.entries = (void *)page + info->primary.offset,
		.slots = info->primary.slots,
		.valid = EHCA_CQE_VALID,
	};
}

/* The unread completion that has `skip` others before it, or NULL. */
static inline struct ehca_cqe *ehca_cq_peek(const struct ehca_cq_ring *cq, __u32 skip)
{
	__u32 slot = cq->slot + skip;
	__u8 valid = cq->valid;

	if (slot >= cq->slots) {
		slot -= cq->slots;
		valid ^= EHCA_CQE_VALID;
	}
	if ((READ_ONCE(cq->entries[slot].cqe_flags) & EHCA_CQE_VALID) != valid)
		return NULL;
	dma_rmb();
	return &cq->entries[slot];
}

static inline __u32 ehca_cq_unread(const struct ehca_cq_ring *cq)
{
	__u32 unread = 0;

	while (unread < cq->slots && ehca_cq_peek(cq, unread))
		unread++;
	return unread;
}

/* The entry stays readable until ehca_cq_release(). */
static inline void ehca_cq_advance(struct ehca_cq_ring *cq)
{
	cq->consumed++;
	if (++cq->slot == cq->slots) {
		cq->slot = 0;
		cq->valid ^= EHCA_CQE_VALID;
	}
}

static inline void ehca_cq_release(struct ehca_cq_ring *cq)
{
	/* Our reads of the entries must finish before the device may reuse them. */
	smp_store_release(&cq->page->cq.consumed_total, cpu_to_be32(cq->consumed));
}

static inline void ehca_cq_arm(struct ehca_cq_ring *cq, bool solicited_only)
{
	struct ehca_cq_shadow *shadow = &cq->page->cq;
	__be32 *total = solicited_only ? &shadow->arm_solicited_total : &shadow->arm_any_total;

	WRITE_ONCE(*total, cpu_to_be32(be32_to_cpu(*total) + 1));
	/* Either the device sees this, or the next poll sees the device's completion. */
	mb();
}

static inline bool ehca_is_receive(const struct ehca_cqe *cqe)
{
	return cqe->w_completion_flags & EHCA_COMPLETION_FLAG_RECEIVE;
}

/* Removes a stopped queue pair's completions, and returns how many were receives. */
static inline __u32 ehca_cq_forget(struct ehca_cq_ring *cq, __u32 qp_number)
{
	__u32 unread = ehca_cq_unread(cq), removed = 0, receives = 0;

	/* Older entries move up into the gaps, so the device's position is unchanged. */
	while (unread--) {
		struct ehca_cqe *cqe = ehca_cq_peek(cq, unread);

		if (be32_to_cpu(cqe->local_qp_number) == qp_number) {
			removed++;
			receives += ehca_is_receive(cqe);
		} else if (removed) {
			struct ehca_cqe *gap = ehca_cq_peek(cq, unread + removed);
			__u8 lap = gap->cqe_flags;

			*gap = *cqe;
			gap->cqe_flags = lap;
		}
	}
	while (removed--)
		ehca_cq_advance(cq);
	ehca_cq_release(cq);
	return receives;
}

static inline enum verb(wc_status) ehca_wc_status(__u32 status)
{
	switch (status) {
	case EHCA_STATUS_SUCCESS:
		return VERB(WC_SUCCESS);
	case EHCA_STATUS_LOCAL_LENGTH:
	case EHCA_STATUS_RECEIVE_LENGTH:
		return VERB(WC_LOC_LEN_ERR);
	case EHCA_STATUS_LOCAL_OPERATION:
	case EHCA_STATUS_RECEIVE_OPERATION:
		return VERB(WC_LOC_QP_OP_ERR);
	case EHCA_STATUS_LOCAL_PROTECTION:
	case EHCA_STATUS_RECEIVE_PROTECTION:
		return VERB(WC_LOC_PROT_ERR);
	case EHCA_STATUS_RECEIVE_ACCESS:
		return VERB(WC_LOC_ACCESS_ERR);
	case EHCA_STATUS_FLUSHED:
	case EHCA_STATUS_RECEIVE_FLUSHED:
	case EHCA_STATUS_PURGED:
		return VERB(WC_WR_FLUSH_ERR);
	case EHCA_STATUS_BIND_ERROR:
		return VERB(WC_MW_BIND_ERR);
	case EHCA_STATUS_REMOTE_INVALID_REQUEST:
		return VERB(WC_REM_INV_REQ_ERR);
	case EHCA_STATUS_REMOTE_ACCESS:
		return VERB(WC_REM_ACCESS_ERR);
	case EHCA_STATUS_REMOTE_OPERATION:
		return VERB(WC_REM_OP_ERR);
	case EHCA_STATUS_RETRY_EXCEEDED:
		return VERB(WC_RETRY_EXC_ERR);
	case EHCA_STATUS_RNR_RETRY_EXCEEDED:
		return VERB(WC_RNR_RETRY_EXC_ERR);
	case EHCA_STATUS_BAD_RESPONSE:
		return VERB(WC_BAD_RESP_ERR);
	default:
		return VERB(WC_GENERAL_ERR);
	}
}

static inline enum verb(wc_opcode) ehca_wc_opcode(__u8 operation)
{
	switch (operation) {
	case EHCA_OPERATION_RECV:
		return VERB(WC_RECV);
	case EHCA_OPERATION_RECV_RDMA_WITH_IMM:
		return VERB(WC_RECV_RDMA_WITH_IMM);
#ifdef __KERNEL__
	case EHCA_OPERATION_FAST_REGISTER:
		return IB_WC_REG_MR;
#else
	case EHCA_OPERATION_BIND_MW:
	case EHCA_OPERATION_BIND_TYPE_2:
		return IBV_WC_BIND_MW;
#endif
	case EHCA_OPERATION_LOCAL_INVALIDATE:
		return VERB(WC_LOCAL_INV);
	case EHCA_OPERATION_FETCH_ADD:
		return VERB(WC_FETCH_ADD);
	case EHCA_OPERATION_COMP_SWAP:
		return VERB(WC_COMP_SWAP);
	case EHCA_OPERATION_RDMA_WRITE:
		return VERB(WC_RDMA_WRITE);
	case EHCA_OPERATION_RDMA_READ:
		return VERB(WC_RDMA_READ);
	default:
		return VERB(WC_SEND);
	}
}

/* Fills all but the id, the queue pair, and the immediate data or invalidated key. */
static inline void ehca_read_cqe(const struct ehca_cqe *cqe, struct verb(wc) *wc)
{
	__u32 status = be32_to_cpu(cqe->status);
	__u8 flags = cqe->w_completion_flags;

	wc->status = ehca_wc_status(status);
	wc->opcode = ehca_wc_opcode(cqe->optype);
	wc->vendor_err = status;
	wc->byte_len = be32_to_cpu(cqe->nr_bytes_transferred);
	wc->src_qp = be32_to_cpu(cqe->remote_qp_number);
	wc->wc_flags = (flags & EHCA_COMPLETION_FLAG_GRH ? VERB(WC_GRH) : 0) |
		       (flags & EHCA_COMPLETION_FLAG_IMMEDIATE ? VERB(WC_WITH_IMM) : 0);
	wc->pkey_index = be16_to_cpu(cqe->pkey_index);
	wc->slid = be16_to_cpu(cqe->rlid);
	wc->sl = cqe->service_level;
	wc->dlid_path_bits = be16_to_cpu(cqe->dlid);
}

#endif
