/* Making, querying, changing and destroying objects. */
#include "rig.h"

CASE(device)
{
	struct ibv_device_attr_ex extended;
	struct ibv_port_attr port;
	union ibv_gid gid;
	__be16 pkey;

	say_whether("has type 2B windows", limits.device_cap_flags & IBV_DEVICE_MEM_WINDOW_TYPE_2B);
	say_whether("has 16 reads", limits.max_qp_rd_atom >= 16 && limits.max_qp_init_rd_atom >= 16);
	say("firmware", "%s", limits.fw_ver);
	say_code("query with an unknown mask",
		 ibv_query_device_ex(context, &(struct ibv_query_device_ex_input){ 1 }, &extended));
	say_code("port 0", ibv_query_port(context, 0, &port));
	say_code("a port past the last", ibv_query_port(context, limits.phys_port_cnt + 1, &port));
	NEED(!ibv_query_port(context, 1, &port));
	say_whether("a GID past the table is refused", ibv_query_gid(context, 1, port.gid_tbl_len, &gid));
	say_whether("a P_Key past the table is refused", ibv_query_pkey(context, 1, port.pkey_tbl_len, &pkey));
	NEED(!ibv_query_pkey(context, 1, 0, &pkey));
	say("the first P_Key", "%#x", pkey);
}

CASE(create_cq)
{
	struct ibv_cq_init_attr_ex timed = { .cqe = 1, .wc_flags = IBV_WC_EX_WITH_COMPLETION_TIMESTAMP };
	struct ibv_cq_init_attr_ex unknown = { .cqe = 1, .comp_mask = 1 << 20 };
	struct ibv_cq_init_attr_ex single = {
		.cqe = 1, .comp_mask = IBV_CQ_INIT_ATTR_MASK_FLAGS, .flags = IBV_CREATE_CQ_ATTR_SINGLE_THREADED,
	};

	say_made("no entries", ibv_create_cq(context, 0, NULL, NULL, 0));
	say_made("a negative size", ibv_create_cq(context, -1, NULL, NULL, 0));
	say_made("too many entries", ibv_create_cq(context, limits.max_cqe + 1, NULL, NULL, 0));
	say_made("the last vector", ibv_create_cq(context, 1, NULL, NULL, context->num_comp_vectors - 1));
	say_made("a vector past the last", ibv_create_cq(context, 1, NULL, NULL, context->num_comp_vectors));
	say_made("a negative vector", ibv_create_cq(context, 1, NULL, NULL, -1));
	say_made("timestamps", ibv_create_cq_ex(context, &timed));
	say_made("an unknown mask", ibv_create_cq_ex(context, &unknown));
	say_made("single-threaded", ibv_create_cq_ex(context, &single));
}

static struct ibv_qp *qp_with(enum ibv_qp_type type, struct ibv_qp_cap cap)
{
	struct ibv_qp_init_attr init = { .send_cq = a.cq, .recv_cq = a.cq, .qp_type = type, .cap = cap };

	return ibv_create_qp(pd, &init);
}

static struct ibv_qp *qp_for(enum ibv_qp_type type, uint64_t operations)
{
	struct ibv_qp_init_attr_ex init = {
		.send_cq = a.cq, .recv_cq = a.cq, .qp_type = type, .cap = { 1, 1, 1, 1, 0 }, .pd = pd,
		.comp_mask = IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS, .send_ops_flags = operations,
	};

	return ibv_create_qp_ex(context, &init);
}

CASE(create_qp)
{
	uint32_t deep = limits.max_qp_wr + 1, wide = limits.max_sge + 1;

	make_side(&a, IBV_QPT_RC);
	say_made("empty queues", qp_with(IBV_QPT_RC, (struct ibv_qp_cap){ 0 }));
	say_made("too many sends", qp_with(IBV_QPT_RC, (struct ibv_qp_cap){ deep, 1, 1, 1, 0 }));
	say_made("too many receives", qp_with(IBV_QPT_RC, (struct ibv_qp_cap){ 1, deep, 1, 1, 0 }));
	say_made("too long a gather list", qp_with(IBV_QPT_RC, (struct ibv_qp_cap){ 1, 1, wide, 1, 0 }));
	say_made("too long a scatter list", qp_with(IBV_QPT_RC, (struct ibv_qp_cap){ 1, 1, 1, wide, 0 }));
	say_made("too much inline data", qp_with(IBV_QPT_RC, (struct ibv_qp_cap){ 1, 1, 1, 1, 1 << 20 }));
	say_made("an unknown type", qp_with(1, (struct ibv_qp_cap){ 0 }));
	say_made("raw packets", qp_with(IBV_QPT_RAW_PACKET, (struct ibv_qp_cap){ 0 }));
	say_made("reads on UC", qp_for(IBV_QPT_UC, IBV_QP_EX_WITH_RDMA_READ));
	say_made("binds on UC", qp_for(IBV_QPT_UC, IBV_QP_EX_WITH_BIND_MW));
	say_made("writes on UD", qp_for(IBV_QPT_UD, IBV_QP_EX_WITH_RDMA_WRITE));
	say_made("segmentation on RC", qp_for(IBV_QPT_RC, IBV_QP_EX_WITH_TSO));
}

/* Says how the step to `state` ends when one attribute is wrong. */
#define SPOILT(what, state, member, value) do { \
	struct ibv_qp_attr spoilt = attr; \
	spoilt.member = value; \
	make_side(&a, IBV_QPT_RC); \
	for (enum ibv_qp_state before = IBV_QPS_INIT; before < state; before++) \
		NEED(!advance(&a, attr, before)); \
	say_code(what, advance(&a, spoilt, state)); \
} while (0)

CASE(modify_qp)
{
	make_side(&b, IBV_QPT_RC);
	struct ibv_qp_attr attr = connection_to(&b);

	say_code("RESET to RTR", advance(&b, attr, IBV_QPS_RTR));
	say_code("RESET to ERR", move(&b, IBV_QPS_ERR));
	say_code("to RESET", move(&b, IBV_QPS_RESET));
	say_code("to INIT without attributes", move(&b, IBV_QPS_INIT));
	say_code("to an unknown state", move(&b, 99));
	say_code("an unknown attribute", ibv_modify_qp(b.qp, &attr, 1 << 22));
	say_state("after those", &b);
	SPOILT("port 0", IBV_QPS_INIT, port_num, 0);
	SPOILT("a P_Key index past the table", IBV_QPS_INIT, pkey_index, 200);
	SPOILT("an unknown MTU", IBV_QPS_RTR, path_mtu, 6);
	SPOILT("a path from port 0", IBV_QPS_RTR, ah_attr.port_num, 0);
	SPOILT("a PSN of 25 bits", IBV_QPS_RTR, rq_psn, 1 << 24);
	SPOILT("too many responder resources", IBV_QPS_RTR, max_dest_rd_atomic, limits.max_qp_rd_atom + 1);
	SPOILT("too many reads", IBV_QPS_RTS, max_rd_atomic, limits.max_qp_init_rd_atom + 1);
	SPOILT("a timeout of 32", IBV_QPS_RTS, timeout, 32);
}

CASE(query_qp)
{
	struct ibv_qp_init_attr init;

	make_side(&a, IBV_QPT_RC);
	struct ibv_qp_attr attr = connection_to(&a);
	attr.ah_attr = loopback(true);
	attr.ah_attr.grh.flow_label = 0xfedcb;
	attr.ah_attr.grh.traffic_class = 0xa4;
	attr.sq_psn = 0x123456;
	attr.rq_psn = 0xabcdef;
	connect_side(&a, attr);
	memset(&attr, 0, sizeof(attr));
	NEED(!ibv_query_qp(a.qp, &attr, (IBV_QP_DEST_QPN << 1) - 1, &init));
	say("PSNs", "%#x %#x", attr.sq_psn, attr.rq_psn);
	say("reads", "%d %d", attr.max_rd_atomic, attr.max_dest_rd_atomic);
	say("timers", "%d %d %d %d", attr.timeout, attr.retry_cnt, attr.rnr_retry, attr.min_rnr_timer);
	say("rights", "%#x", attr.qp_access_flags);
	say("flow and class", "%#x %#x", attr.ah_attr.grh.flow_label, attr.ah_attr.grh.traffic_class);
	say_whether("keeps its peer and queues", attr.dest_qp_num == a.qp->qp_num && init.send_cq == a.cq);
}

CASE(shared_receive_queue)
{
	struct ibv_srq_init_attr deep = { .attr = { limits.max_srq_wr + 1, 1, 0 } };
	struct ibv_srq_init_attr wide = { .attr = { 1, limits.max_srq_sge + 1, 0 } };
	struct ibv_srq_init_attr init = { .attr = { 8, 1, 0 } };
	struct ibv_recv_wr wr = { 0 }, *bad;
	struct ibv_srq_attr attr;

	say_made("too many receives", ibv_create_srq(pd, &deep));
	say_made("too long a scatter list", ibv_create_srq(pd, &wide));
	NEED(b.srq = ibv_create_srq(pd, &init));
	attr.srq_limit = init.attr.max_wr + 1;
	say_code("a limit above its size", ibv_modify_srq(b.srq, &attr, IBV_SRQ_LIMIT));
	attr.srq_limit = 2;
	make_side(&a, IBV_QPT_RC);
	make_side(&b, IBV_QPT_RC);
	connect_side(&a, connection_to(&b));
	connect_side(&b, connection_to(&a));
	say_code("a receive on its queue pair", ibv_post_recv(b.qp, &wr, &bad));
	NEED(!receive(&b, 1, 8) && !receive(&b, 2, 8));
	NEED(!ibv_modify_srq(b.srq, &attr, IBV_SRQ_LIMIT) && !ibv_query_srq(b.srq, &attr));
	say("the limit", "%u", attr.srq_limit);
	say_outcome("a send", &a, request(IBV_WR_SEND), piece(&a, 0, 8));
	say_event("the event");
	NEED(!ibv_query_srq(b.srq, &attr));
	say("the limit afterwards", "%u", attr.srq_limit);
	say_code("destroying it in use", ibv_destroy_srq(b.srq));
}

CASE(in_use)
{
	make_side(&a, IBV_QPT_RC);
	say_code("a completion queue", ibv_destroy_cq(a.cq));
	say_code("a channel", ibv_destroy_comp_channel(a.channel));
	say_code("a protection domain", ibv_dealloc_pd(pd));
	NEED(!ibv_destroy_qp(a.qp) && !ibv_destroy_cq(a.cq) && !ibv_dereg_mr(a.mr));
	say_code("the domain once empty", ibv_dealloc_pd(pd));
}

CASE(garbled_handles)
{
	make_side(&a, IBV_QPT_RC);
	a.qp->handle ^= 0xdead;
	say_code("modifying a queue pair", move(&a, IBV_QPS_RESET));
	say_code("destroying a queue pair", ibv_destroy_qp(a.qp));
	a.mr->handle ^= 0xdead;
	say_code("deregistering", ibv_dereg_mr(a.mr));
	pd->handle ^= 0xdead;
	say_made("registering in a domain", ibv_reg_mr(pd, a.buffer, 1, 0));
}

CASE(addresses)
{
	union ibv_gid group = { .raw = { 0xff, 0x12, [15] = 7 } }, unicast = { .raw = { 0xfe } };
	struct ibv_ah_attr path = loopback(true);

	path.grh.sgid_index = 200;
	say_made("a GID index past the table", ibv_create_ah(pd, &path));
	path = loopback(false);
	path.port_num = 0;
	say_made("port 0", ibv_create_ah(pd, &path));
	make_side(&a, IBV_QPT_RC);
	make_side(&b, IBV_QPT_UD);
	say_code("joining on RC", ibv_attach_mcast(a.qp, &group, 0xc007));
	say_code("joining a unicast GID", ibv_attach_mcast(b.qp, &unicast, 0xc007));
	say_code("leaving without joining", ibv_detach_mcast(b.qp, &group, 0xc007));
}
