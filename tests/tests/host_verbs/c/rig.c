/* Runs the scenario that its argument names. */
#include <dlfcn.h>
#include <pthread.h>
#include <sys/mman.h>

#include "rig.h"

struct ibv_context *open_device(void)
{
	struct ibv_device **list = ibv_get_device_list(NULL);
	CHECK(list && list[0] && !list[1]);
	struct ibv_context *context = ibv_open_device(list[0]);
	ibv_free_device_list(list);
	CHECK(context);
	return context;
}

void make_side(struct side *side, enum ibv_qp_type type, bool shared_receives)
{
	struct ibv_port_attr port;

	*side = (struct side){ .context = open_device(), .buffer = calloc(1, BUFFER), .mtu = IBV_MTU_1024 };
	CHECK(!ibv_query_port(side->context, 1, &port));
	side->lid = port.lid;
	CHECK(side->pd = ibv_alloc_pd(side->context));
	CHECK(side->mr = ibv_reg_mr(side->pd, side->buffer, BUFFER, ALL_ACCESS));
	CHECK(side->channel = ibv_create_comp_channel(side->context));
	struct ibv_cq_init_attr_ex cq = {
		.cqe = 512, .cq_context = side, .channel = side->channel, .wc_flags = IBV_WC_STANDARD_FLAGS,
	};
	CHECK(side->cq_ex = ibv_create_cq_ex(side->context, &cq));
	side->cq = ibv_cq_ex_to_cq(side->cq_ex);
	if (shared_receives) {
		struct ibv_srq_init_attr srq = { .attr = { .max_wr = 16, .max_sge = 1 } };
		CHECK(side->srq = ibv_create_srq(side->pd, &srq));
	}
	struct ibv_qp_init_attr_ex qp = {
		.send_cq = side->cq, .recv_cq = side->cq, .srq = side->srq, .qp_type = type,
		.cap = { 32, 32, 2, 2, 64 }, .pd = side->pd,
		.comp_mask = IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS,
		.send_ops_flags = IBV_QP_EX_WITH_SEND | IBV_QP_EX_WITH_SEND_WITH_IMM |
			(type == IBV_QPT_RC ? IBV_QP_EX_WITH_ATOMIC_FETCH_AND_ADD | IBV_QP_EX_WITH_BIND_MW |
					      IBV_QP_EX_WITH_LOCAL_INV : 0),
	};
	CHECK(side->qp = ibv_create_qp_ex(side->context, &qp));
}

void free_side(struct side *side)
{
	CHECK(!ibv_destroy_qp(side->qp) && !(side->srq && ibv_destroy_srq(side->srq)) && !ibv_destroy_cq(side->cq));
	CHECK(!ibv_destroy_comp_channel(side->channel) && !ibv_dereg_mr(side->mr));
	CHECK(!ibv_dealloc_pd(side->pd) && !ibv_close_device(side->context));
	free(side->buffer);
}

void connect_side(struct side *side, uint16_t lid, uint32_t qp_num)
{
	bool rc = side->qp->qp_type == IBV_QPT_RC, ud = side->qp->qp_type == IBV_QPT_UD;
	struct ibv_qp_attr attr = {
		.port_num = 1, .qkey = QKEY, .qp_access_flags = ALL_ACCESS, .path_mtu = side->mtu,
		.ah_attr = { .dlid = lid, .port_num = 1 }, .dest_qp_num = qp_num,
		.max_dest_rd_atomic = 4, .max_rd_atomic = 4,
		.min_rnr_timer = 12, .timeout = 14, .retry_cnt = 7, .rnr_retry = 7,
	};
	const int masks[] = {
		[IBV_QPS_INIT] = IBV_QP_PKEY_INDEX | IBV_QP_PORT | (ud ? IBV_QP_QKEY : IBV_QP_ACCESS_FLAGS),
		[IBV_QPS_RTR] = (ud ? 0 : IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN) |
			(rc ? IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER : 0),
		[IBV_QPS_RTS] = IBV_QP_SQ_PSN |
			(rc ? IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC : 0),
	};
	for (attr.qp_state = IBV_QPS_INIT; attr.qp_state <= IBV_QPS_RTS; attr.qp_state++)
		CHECK(!ibv_modify_qp(side->qp, &attr, IBV_QP_STATE | masks[attr.qp_state]));
}

void make_pair(struct side *a, struct side *b, enum ibv_qp_type type)
{
	make_side(a, type, false);
	make_side(b, type, false);
	connect_side(a, b->lid, b->qp->qp_num);
	connect_side(b, a->lid, a->qp->qp_num);
}

struct ibv_sge sge_of(struct ibv_mr *mr, size_t offset, uint32_t length)
{
	return (struct ibv_sge){ (uintptr_t)mr->addr + offset, length, mr->lkey };
}

void receive(struct side *side, uint64_t id)
{
	struct ibv_sge sge = sge_of(side->mr, 0, BUFFER);
	struct ibv_recv_wr wr = { .wr_id = id, .sg_list = &sge, .num_sge = 1 }, *bad;
	CHECK(!(side->srq ? ibv_post_srq_recv(side->srq, &wr, &bad) : ibv_post_recv(side->qp, &wr, &bad)));
}

struct ibv_wc next_completion(struct side *side)
{
	struct ibv_wc wc;
	int count;

	while (!(count = ibv_poll_cq(side->cq, 1, &wc)))
		;
	CHECK(count == 1);
	return wc;
}

enum ibv_wc_status run(struct side *side, struct ibv_send_wr wr, struct ibv_sge sge)
{
	struct ibv_send_wr *bad;

	wr.sg_list = &sge;
	wr.num_sge = 1;
	wr.send_flags |= IBV_SEND_SIGNALED;
	CHECK(!ibv_post_send(side->qp, &wr, &bad));
	return next_completion(side).status;
}

struct ibv_send_wr rdma(enum ibv_wr_opcode opcode, const void *address, uint32_t rkey)
{
	return (struct ibv_send_wr){ .opcode = opcode, .wr.rdma = { (uintptr_t)address, rkey } };
}

struct ibv_async_event await_event(struct side *side, enum ibv_event_type type)
{
	struct ibv_async_event event;

	do {
		CHECK(!ibv_get_async_event(side->context, &event));
		ibv_ack_async_event(&event);
	} while (event.event_type != type);
	return event;
}

void *map_pages(size_t size, int sharing)
{
	void *pages = mmap(NULL, size, PROT_READ | PROT_WRITE, sharing | MAP_ANONYMOUS, -1, 0);
	CHECK(pages != MAP_FAILED);
	return pages;
}

struct ibv_qp *make_qp(struct side *side, uint32_t depth)
{
	struct ibv_qp_init_attr init = {
		.send_cq = side->cq, .recv_cq = side->cq, .qp_type = IBV_QPT_RC, .cap = { depth, depth, 1, 1, 0 },
	};
	struct ibv_qp *qp = ibv_create_qp(side->pd, &init);
	CHECK(qp);
	return qp;
}

void *map_meeting(size_t size, int count)
{
	pthread_barrier_t *barrier = map_pages(size, MAP_SHARED);
	pthread_barrierattr_t between;

	CHECK(!pthread_barrierattr_init(&between) && !pthread_barrierattr_setpshared(&between, PTHREAD_PROCESS_SHARED));
	CHECK(!pthread_barrier_init(barrier, &between, count));
	return barrier;
}

int main(int count, char **arguments)
{
	CHECK(count == 2);
	void (*scenario)(void) = dlsym(RTLD_DEFAULT, arguments[1]);
	CHECK(scenario);
	scenario();
	puts("passed");
	return 0;
}
