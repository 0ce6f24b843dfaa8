/* Queue pairs, requests and completions for the cases. */
#include <poll.h>
#include <time.h>

#include "rig.h"

struct side a, b;

struct ibv_ah_attr loopback(bool global)
{
	struct ibv_ah_attr path = { .port_num = 1 };
	struct ibv_port_attr port;

	NEED(!ibv_query_port(context, 1, &port));
	path.dlid = port.lid;
	if (global || port.link_layer == IBV_LINK_LAYER_ETHERNET) {
		path.is_global = 1;
		path.grh.hop_limit = 1;
		/* On Ethernet, this is the interface's IPv4 address. */
		path.grh.sgid_index = port.link_layer == IBV_LINK_LAYER_ETHERNET;
		NEED(!ibv_query_gid(context, 1, path.grh.sgid_index, &path.grh.dgid));
	}
	return path;
}

void make_side(struct side *side, enum ibv_qp_type type)
{
	NEED(side->buffer = aligned_alloc(4096, BUFFER));
	memset(side->buffer, 0, BUFFER);
	NEED(side->mr = ibv_reg_mr(pd, side->buffer, BUFFER, ALL_ACCESS));
	if (!side->cq) {
		NEED(side->channel = ibv_create_comp_channel(context));
		struct ibv_cq_init_attr_ex cq = {
			.cqe = 4 * DEPTH, .channel = side->channel,
			.wc_flags = IBV_WC_EX_WITH_BYTE_LEN | IBV_WC_EX_WITH_IMM | IBV_WC_EX_WITH_QP_NUM,
		};
		NEED(side->cq_ex = ibv_create_cq_ex(context, &cq));
		side->cq = ibv_cq_ex_to_cq(side->cq_ex);
	}
	struct ibv_qp_init_attr_ex qp = {
		.send_cq = side->cq, .recv_cq = side->cq, .srq = side->srq, .qp_type = type, .pd = pd,
		.cap = { DEPTH, RECEIVES, 2, 2, 64 },
		.comp_mask = IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS,
		.send_ops_flags = IBV_QP_EX_WITH_SEND | IBV_QP_EX_WITH_SEND_WITH_IMM,
	};
	if (type == IBV_QPT_RC)
		qp.send_ops_flags |= IBV_QP_EX_WITH_BIND_MW | IBV_QP_EX_WITH_LOCAL_INV |
				     IBV_QP_EX_WITH_SEND_WITH_INV;
	NEED(side->qp = ibv_create_qp_ex(context, &qp));
}

struct ibv_qp_attr connection_to(const struct side *peer)
{
	return (struct ibv_qp_attr){
		.port_num = 1, .qkey = QKEY, .qp_access_flags = REMOTE, .path_mtu = IBV_MTU_1024,
		.ah_attr = loopback(false), .dest_qp_num = peer->qp->qp_num,
		.max_dest_rd_atomic = 16, .max_rd_atomic = 16,
		.min_rnr_timer = 12, .timeout = 18, .retry_cnt = 7, .rnr_retry = 7,
	};
}

int advance(struct side *side, struct ibv_qp_attr attr, enum ibv_qp_state state)
{
	bool rc = side->qp->qp_type == IBV_QPT_RC, ud = side->qp->qp_type == IBV_QPT_UD;
	const int masks[] = {
		[IBV_QPS_INIT] = IBV_QP_PKEY_INDEX | IBV_QP_PORT | (ud ? IBV_QP_QKEY : IBV_QP_ACCESS_FLAGS),
		[IBV_QPS_RTR] = (ud ? 0 : IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN) |
			(rc ? IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER : 0),
		[IBV_QPS_RTS] = IBV_QP_SQ_PSN |
			(rc ? IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC : 0),
	};

	attr.qp_state = state;
	return ibv_modify_qp(side->qp, &attr, IBV_QP_STATE | masks[state]);
}

void connect_side(struct side *side, struct ibv_qp_attr attr)
{
	for (enum ibv_qp_state state = IBV_QPS_INIT; state <= IBV_QPS_RTS; state++)
		NEED(!advance(side, attr, state));
}

int move(struct side *side, enum ibv_qp_state state)
{
	return ibv_modify_qp(side->qp, &(struct ibv_qp_attr){ .qp_state = state }, IBV_QP_STATE);
}

void make_pair(enum ibv_qp_type type)
{
	a = b = (struct side){ 0 };
	make_side(&a, type);
	make_side(&b, type);
	connect_side(&a, connection_to(&b));
	connect_side(&b, connection_to(&a));
}

struct ibv_sge piece(const struct side *side, size_t offset, uint32_t length)
{
	return (struct ibv_sge){ (uintptr_t)side->buffer + offset, length, side->mr->lkey };
}

struct ibv_send_wr request(enum ibv_wr_opcode opcode)
{
	return (struct ibv_send_wr){ .opcode = opcode, .send_flags = IBV_SEND_SIGNALED };
}

struct ibv_send_wr remote(enum ibv_wr_opcode opcode, const void *address, uint32_t rkey)
{
	struct ibv_send_wr wr = request(opcode);

	if (opcode == IBV_WR_ATOMIC_CMP_AND_SWP || opcode == IBV_WR_ATOMIC_FETCH_AND_ADD) {
		wr.wr.atomic.remote_addr = (uintptr_t)address;
		wr.wr.atomic.rkey = rkey;
	} else {
		wr.wr.rdma.remote_addr = (uintptr_t)address;
		wr.wr.rdma.rkey = rkey;
	}
	return wr;
}

struct ibv_send_wr datagram_to(const struct side *peer, struct ibv_ah_attr path)
{
	struct ibv_send_wr wr = request(IBV_WR_SEND);

	NEED(wr.wr.ud.ah = ibv_create_ah(pd, &path));
	wr.wr.ud.remote_qpn = peer->qp->qp_num;
	wr.wr.ud.remote_qkey = QKEY;
	return wr;
}

int post(struct side *side, struct ibv_send_wr wr, struct ibv_sge sge)
{
	struct ibv_send_wr *bad;

	wr.sg_list = &sge;
	wr.num_sge = sge.length > 0;
	return ibv_post_send(side->qp, &wr, &bad);
}

int receive(struct side *side, uint64_t id, uint32_t length)
{
	struct ibv_sge sge = piece(side, 0, length);
	struct ibv_recv_wr wr = { .wr_id = id, .sg_list = &sge, .num_sge = 1 }, *bad;

	return side->srq ? ibv_post_srq_recv(side->srq, &wr, &bad) : ibv_post_recv(side->qp, &wr, &bad);
}

struct ibv_wc completion(struct side *side)
{
	time_t deadline = time(NULL) + PATIENCE_MS / 1000;
	struct ibv_wc wc;
	int completed;

	while (!(completed = ibv_poll_cq(side->cq, 1, &wc)) && time(NULL) < deadline)
		usleep(200);
	NEED(completed == 1);
	return wc;
}

static const char *opcode_name(enum ibv_wc_opcode opcode)
{
	switch (opcode) {
	case IBV_WC_SEND: return "send";
	case IBV_WC_RDMA_WRITE: return "write";
	case IBV_WC_RDMA_READ: return "read";
	case IBV_WC_COMP_SWAP: return "compare and swap";
	case IBV_WC_FETCH_ADD: return "fetch and add";
	case IBV_WC_BIND_MW: return "bind";
	case IBV_WC_LOCAL_INV: return "invalidation";
	case IBV_WC_RECV: return "receive";
	case IBV_WC_RECV_RDMA_WITH_IMM: return "receive of a write";
	default: return "unknown opcode";
	}
}

/* Says only what the verbs define: little after an error, and no length for a send. */
struct ibv_wc say_completion(const char *what, struct side *side)
{
	struct ibv_wc wc = completion(side);

	if (wc.status)
		say(what, "%s", ibv_wc_status_str(wc.status));
	else if (wc.opcode & IBV_WC_RECV || wc.opcode == IBV_WC_RDMA_READ)
		say(what, "%s of %u bytes%s%s", opcode_name(wc.opcode), wc.byte_len,
		    wc.wc_flags & IBV_WC_WITH_IMM ? " with immediate data" : "",
		    wc.wc_flags & IBV_WC_WITH_INV ? " with invalidation" : "");
	else
		say(what, "%s done", opcode_name(wc.opcode));
	return wc;
}

void say_outcome(const char *what, struct side *side, struct ibv_send_wr wr, struct ibv_sge sge)
{
	int code = post(side, wr, sge);

	if (code)
		say_code(what, code);
	else
		say_completion(what, side);
}

void say_state(const char *what, struct side *side)
{
	static const char *const names[] = { "RESET", "INIT", "RTR", "RTS", "SQD", "SQE", "ERR" };
	struct ibv_qp_init_attr init;
	struct ibv_qp_attr attr;

	NEED(!ibv_query_qp(side->qp, &attr, IBV_QP_STATE, &init) && attr.qp_state <= IBV_QPS_ERR);
	say(what, "%s", names[attr.qp_state]);
}

bool is_readable(int descriptor, int milliseconds)
{
	return poll(&(struct pollfd){ descriptor, POLLIN, 0 }, 1, milliseconds) == 1;
}

void say_event(const char *what)
{
	struct ibv_async_event event;

	NEED(is_readable(context->async_fd, PATIENCE_MS) && !ibv_get_async_event(context, &event));
	say(what, "%s", ibv_event_type_str(event.event_type));
	ibv_ack_async_event(&event);
}
