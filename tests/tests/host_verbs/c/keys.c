/* Type 2 windows, re-registration and on-demand paging. */
#include <sys/mman.h>

#include "rig.h"

static struct ibv_send_wr bind_of(struct ibv_mw *mw, struct side *side, unsigned int access)
{
	return (struct ibv_send_wr){
		.opcode = IBV_WR_BIND_MW,
		.bind_mw = { mw, ibv_inc_rkey(mw->rkey), { side->mr, (uintptr_t)side->buffer + 64, 8, access } },
	};
}

void a_peer_invalidates_a_type_2_window(void)
{
	struct side a, b;

	make_pair(&a, &b, IBV_QPT_RC);
	struct ibv_mw *mw = ibv_alloc_mw(b.pd, IBV_MW_TYPE_2);
	CHECK(mw);
	struct ibv_send_wr bind = bind_of(mw, &b, IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_ZERO_BASED);
	struct ibv_sge eight = sge_of(a.mr, 0, 8);
	uint32_t key = bind.bind_mw.rkey;
	CHECK(!run(&b, bind, eight) && ibv_dereg_mr(b.mr) == EBUSY);
	strcpy(a.buffer, "granted");
	CHECK(!run(&a, rdma(IBV_WR_RDMA_WRITE, NULL, key), eight) && !strcmp(b.buffer + 64, "granted"));

	receive(&b, 3);
	struct ibv_send_wr send = { .opcode = IBV_WR_SEND_WITH_INV, .send_flags = IBV_SEND_INLINE, .invalidate_rkey = key };
	CHECK(!run(&a, send, (struct ibv_sge){ (uintptr_t)"inline", 7, 0 }));
	struct ibv_wc wc = next_completion(&b);
	CHECK(!wc.status && wc.wc_flags == IBV_WC_WITH_INV && wc.invalidated_rkey == key && !strcmp(b.buffer, "inline"));
	CHECK(run(&a, rdma(IBV_WR_RDMA_WRITE, NULL, key), eight) == IBV_WC_REM_ACCESS_ERR);
	CHECK(!ibv_dereg_mr(b.mr) && !ibv_dealloc_mw(mw));
}

void drafted_binds_and_invalidations_complete_in_order(void)
{
	const enum ibv_wc_opcode expected[] = { IBV_WC_BIND_MW, IBV_WC_LOCAL_INV, IBV_WC_BIND_MW };
	struct side a, b;

	make_pair(&a, &b, IBV_QPT_RC);
	struct ibv_qp_ex *qp = ibv_qp_to_qp_ex(b.qp);
	struct ibv_mw *mw = ibv_alloc_mw(b.pd, IBV_MW_TYPE_2);
	struct ibv_mw_bind_info info = { b.mr, (uintptr_t)b.buffer, 8, IBV_ACCESS_REMOTE_READ };
	uint32_t first = ibv_inc_rkey(mw->rkey), second = ibv_inc_rkey(first);
	ibv_wr_start(qp);
	qp->wr_flags = IBV_SEND_SIGNALED;
	ibv_wr_bind_mw(qp, mw, first, &info);
	ibv_wr_local_inv(qp, first);
	ibv_wr_bind_mw(qp, mw, second, &info);
	CHECK(!ibv_wr_complete(qp));
	for (int index = 0; index < 3; index++) {
		struct ibv_wc wc = next_completion(&b);
		CHECK(!wc.status && wc.opcode == expected[index]);
	}
	CHECK(!run(&a, rdma(IBV_WR_RDMA_READ, b.buffer, second), sge_of(a.mr, 0, 8)));
	CHECK(run(&b, bind_of(mw, &b, 0), sge_of(b.mr, 0, 0)) == IBV_WC_MW_BIND_ERR);
	/* The context is closed with the window still bound. */
	CHECK(!ibv_close_device(b.context));
}

void reregistration_changes_domain_memory_and_rights(void)
{
	const int both = IBV_REREG_MR_CHANGE_PD | IBV_REREG_MR_CHANGE_ACCESS;
	static char other[8];
	struct side a, b;

	make_pair(&a, &b, IBV_QPT_RC);
	struct ibv_pd *pd = ibv_alloc_pd(b.context);
	struct ibv_mr *mr = ibv_reg_mr(pd, b.buffer, 8, IBV_ACCESS_LOCAL_WRITE);
	struct ibv_sge eight = sge_of(a.mr, 0, 8);
	uint32_t key = mr->rkey;
	strcpy(a.buffer, "changed");
	CHECK(!ibv_rereg_mr(mr, both, b.pd, NULL, 0, IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE));
	CHECK(mr->pd == b.pd && mr->rkey == key && !ibv_dealloc_pd(pd));
	CHECK(!run(&a, rdma(IBV_WR_RDMA_WRITE, b.buffer, key), eight) && !strcmp(b.buffer, "changed"));

	CHECK(ibv_rereg_mr(mr, 8, NULL, NULL, 0, 0) == IBV_REREG_MR_ERR_INPUT && errno == EINVAL);
	CHECK(ibv_rereg_mr(mr, IBV_REREG_MR_CHANGE_TRANSLATION, NULL, (void *)"constant", 8, 0) == IBV_REREG_MR_ERR_CMD);
	CHECK(errno == EFAULT && mr->rkey == key);
	CHECK(!ibv_rereg_mr(mr, IBV_REREG_MR_CHANGE_TRANSLATION, NULL, other, 8, 0) && mr->addr == other);
	CHECK(!run(&a, rdma(IBV_WR_RDMA_WRITE, other, mr->rkey), eight) && !strcmp(other, "changed"));
	CHECK(!ibv_rereg_mr(mr, IBV_REREG_MR_CHANGE_ACCESS, NULL, NULL, 0, IBV_ACCESS_REMOTE_READ));
	CHECK(run(&a, rdma(IBV_WR_RDMA_WRITE, other, mr->rkey), eight) == IBV_WC_REM_ACCESS_ERR && !ibv_dereg_mr(mr));
}

void an_empty_region_grants_no_byte(void)
{
	struct side a, b;

	make_pair(&a, &b, IBV_QPT_RC);
	struct ibv_mr *mr = ibv_reg_mr(b.pd, b.buffer, 0, ALL_ACCESS);
	CHECK(mr && !run(&a, rdma(IBV_WR_RDMA_WRITE, b.buffer, mr->rkey), sge_of(a.mr, 0, 0)));
	CHECK(run(&a, rdma(IBV_WR_RDMA_WRITE, b.buffer, mr->rkey), sge_of(a.mr, 0, 1)) == IBV_WC_REM_ACCESS_ERR);
}

void an_on_demand_region_follows_the_mappings(void)
{
	const int access = ALL_ACCESS | IBV_ACCESS_ON_DEMAND, anonymous = MAP_PRIVATE | MAP_ANONYMOUS;
	size_t page = sysconf(_SC_PAGESIZE);
	unsigned char is_resident;
	struct side a, b;

	make_pair(&a, &b, IBV_QPT_RC);
	char *start = mmap(NULL, page, PROT_NONE, anonymous, -1, 0), stack[8] = "stacked";
	struct ibv_mr *mr = ibv_reg_mr(b.pd, start, page, access);
	struct ibv_mr *implicit = ibv_reg_mr(a.pd, NULL, SIZE_MAX, access);
	CHECK(mr && implicit);
	struct ibv_sge whole = sge_of(mr, 0, page), beyond = sge_of(mr, 1, page), pinned = sge_of(b.mr, 0, 8);
	const enum ibv_advise_mr_advice advice = IBV_ADVISE_MR_ADVICE_PREFETCH_WRITE;
	CHECK(ibv_advise_mr(b.pd, advice, IBV_ADVISE_MR_FLAG_FLUSH, &whole, 1) == EFAULT);
	CHECK(mmap(start, page, PROT_READ | PROT_WRITE, anonymous | MAP_FIXED, -1, 0) == start);
	CHECK(ibv_advise_mr(b.pd, advice, IBV_ADVISE_MR_FLAG_FLUSH, &beyond, 1) == EFAULT);
	CHECK(ibv_advise_mr(b.pd, advice, 0, &pinned, 1) == EINVAL);
	CHECK(!mincore(start, page, &is_resident) && !(is_resident & 1));
	CHECK(!ibv_advise_mr(b.pd, advice, IBV_ADVISE_MR_FLAG_FLUSH, &whole, 1));
	CHECK(!mincore(start, page, &is_resident) && is_resident & 1);

	struct ibv_send_wr write = rdma(IBV_WR_RDMA_WRITE, start, mr->rkey);
	struct ibv_sge anywhere = { (uintptr_t)stack, 8, implicit->lkey };
	CHECK(!run(&a, write, anywhere) && !strcmp(start, "stacked"));
	CHECK(!mprotect(start, page, PROT_READ) && run(&a, write, anywhere) == IBV_WC_REM_ACCESS_ERR);
}

void a_resized_queue_keeps_its_completions_and_its_channel(void)
{
	struct ibv_send_wr *bad;
	struct ibv_cq *woken;
	struct side a, b;
	void *context;

	make_pair(&a, &b, IBV_QPT_RC);
	for (int id = 0; id < 20; id++) {
		receive(&b, id);
		CHECK(!run(&a, (struct ibv_send_wr){ .opcode = IBV_WR_SEND }, sge_of(a.mr, 0, 8)));
	}
	CHECK(!ibv_req_notify_cq(b.cq, 0) && ibv_resize_cq(b.cq, 19) == EINVAL && ibv_resize_cq(b.cq, 0) == EINVAL);
	CHECK(!ibv_resize_cq(b.cq, 21) && b.cq->cqe >= 21 && b.cq->cqe < 512);
	receive(&b, 20);
	CHECK(!ibv_post_send(a.qp, &(struct ibv_send_wr){ .opcode = IBV_WR_SEND }, &bad));
	CHECK(!ibv_get_cq_event(b.channel, &woken, &context) && woken == b.cq);
	CHECK(!ibv_resize_cq(b.cq, 5000) && b.cq->cqe >= 5000);
	for (uint64_t id = 0; id <= 20; id++)
		CHECK(next_completion(&b).wr_id == id);
}

void the_last_vector_has_events_and_a_flow_label_has_20_bits(void)
{
	struct ibv_cq *woken;
	struct side a, b;
	void *context;

	make_side(&a, IBV_QPT_UD, false);
	make_side(&b, IBV_QPT_UD, false);
	CHECK(b.context->num_comp_vectors > 1);
	CHECK(b.cq = ibv_create_cq(b.context, 8, NULL, b.channel, b.context->num_comp_vectors - 1));
	struct ibv_qp_init_attr init = { .send_cq = b.cq, .recv_cq = b.cq, .cap = { 1, 1, 1, 1, 0 }, .qp_type = IBV_QPT_UD };
	CHECK(b.qp = ibv_create_qp(b.pd, &init));
	connect_side(&a, 0, 0);
	connect_side(&b, 0, 0);
	struct ibv_ah_attr path = {
		.grh = { .flow_label = 0xfabcd, .traffic_class = 0x5a }, .dlid = b.lid, .is_global = 1, .port_num = 1,
	};
	CHECK(!ibv_query_gid(b.context, 1, 0, &path.grh.dgid) && !ibv_req_notify_cq(b.cq, 0));
	receive(&b, 0);
	struct ibv_send_wr send = { .opcode = IBV_WR_SEND, .wr.ud = { ibv_create_ah(a.pd, &path), b.qp->qp_num, QKEY } };
	CHECK(!run(&a, send, sge_of(a.mr, 0, 8)));
	CHECK(!ibv_get_cq_event(b.channel, &woken, &context) && woken == b.cq && !next_completion(&b).status);
	CHECK(!memcmp(b.buffer, "\x65\xaf\xab\xcd", 4));
}
