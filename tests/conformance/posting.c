/* Work requests: each operation, its flags, and the ways it fails. */
#include <arpa/inet.h>

#include "rig.h"

static struct ibv_send_wr on_b(enum ibv_wr_opcode opcode, size_t offset)
{
	return remote(opcode, b.buffer + offset, b.mr->rkey);
}

static struct ibv_send_wr with_flags(struct ibv_send_wr wr, unsigned int flags)
{
	wr.send_flags |= flags;
	return wr;
}

CASE(operations)
{
	struct ibv_send_wr wr = request(IBV_WR_SEND_WITH_IMM);

	make_pair(IBV_QPT_RC);
	for (int index = 0; index < 5000; index++)
		a.buffer[index] = index % 251;
	NEED(!receive(&b, 1, BUFFER) && !receive(&b, 2, 0) && !receive(&b, 3, 0));
	wr.imm_data = htonl(0x01020304);
	say_outcome("a send", &a, wr, piece(&a, 0, 5000));
	say("its immediate data", "%#x", ntohl(say_completion("its receive", &b).imm_data));
	say_outcome("an empty send", &a, request(IBV_WR_SEND), piece(&a, 0, 0));
	say_completion("its empty receive", &b);
	say_outcome("a write", &a, on_b(IBV_WR_RDMA_WRITE_WITH_IMM, 5000), piece(&a, 0, 3000));
	say_completion("its notice", &b);
	say_outcome("a fenced read", &a, with_flags(on_b(IBV_WR_RDMA_READ, 0), IBV_SEND_FENCE), piece(&a, 8000, 8000));
	say_whether("the bytes came back", !memcmp(a.buffer, a.buffer + 8000, 5000) && !memcmp(a.buffer, a.buffer + 13000, 3000));
	say_outcome("an empty write with no key", &a, remote(IBV_WR_RDMA_WRITE, NULL, 0), piece(&a, 0, 0));
	say_outcome("an empty read with no key", &a, remote(IBV_WR_RDMA_READ, NULL, 0), piece(&a, 0, 0));
}

CASE(atomics)
{
	make_pair(IBV_QPT_RC);
	uint64_t *old = (uint64_t *)a.buffer, *word = (uint64_t *)b.buffer;
	struct ibv_send_wr wr = on_b(IBV_WR_ATOMIC_FETCH_AND_ADD, 0);

	*word = 255;
	wr.wr.atomic.compare_add = 3;
	say_outcome("adding", &a, wr, piece(&a, 0, 8));
	say("before and after adding", "%lu %lu", *old, *word);
	wr.opcode = IBV_WR_ATOMIC_CMP_AND_SWP;
	wr.wr.atomic.compare_add = 258;
	wr.wr.atomic.swap = 9;
	say_outcome("swapping", &a, wr, piece(&a, 0, 8));
	say("before and after swapping", "%lu %lu", *old, *word);
	say_outcome("a misaligned word", &a, on_b(IBV_WR_ATOMIC_FETCH_AND_ADD, 4), piece(&a, 0, 8));
}

CASE(many_reads)
{
	int in_order = 0;

	make_pair(IBV_QPT_RC);
	for (int index = 0; index < BUFFER; index++)
		b.buffer[index] = index % 251;
	for (size_t index = 0, length = BUFFER / DEPTH; index < DEPTH; index++) {
		struct ibv_send_wr wr = on_b(IBV_WR_RDMA_READ, index * length);
		wr.wr_id = index;
		NEED(!post(&a, wr, piece(&a, index * length, length)));
	}
	for (uint64_t index = 0; index < DEPTH; index++) {
		struct ibv_wc wc = completion(&a);
		in_order += !wc.status && wc.wr_id == index;
	}
	say("completed in order", "%d", in_order);
	say_whether("the bytes came", !memcmp(a.buffer, b.buffer, BUFFER));
}

CASE(inline_data)
{
	struct ibv_send_wr send = with_flags(request(IBV_WR_SEND), IBV_SEND_INLINE);
	struct ibv_qp_init_attr init;
	struct ibv_qp_attr attr;

	make_pair(IBV_QPT_RC);
	NEED(!ibv_query_qp(a.qp, &attr, IBV_QP_CAP, &init) && !receive(&b, 1, BUFFER) && !receive(&b, 2, BUFFER));
	say_outcome("with no key", &a, send, (struct ibv_sge){ (uintptr_t)"inline", 7, 0 });
	say("it arrives", "%s", b.buffer);
	say_outcome("at the limit", &a, send, piece(&a, 0, attr.cap.max_inline_data));
	say_outcome("past the limit", &a, send, piece(&a, 0, attr.cap.max_inline_data + 1));
	say_outcome("on a read", &a, with_flags(on_b(IBV_WR_RDMA_READ, 0), IBV_SEND_INLINE), piece(&a, 0, 8));
}

CASE(refused_posts)
{
	struct ibv_sge list[256] = { 0 };
	struct ibv_send_wr *bad, second = { .sg_list = list, .num_sge = 256, .opcode = IBV_WR_SEND };
	struct ibv_send_wr first = request(IBV_WR_RDMA_WRITE);
	struct ibv_recv_wr *full, wide = { .sg_list = list, .num_sge = 256 }, endless = { .next = &endless };

	make_pair(IBV_QPT_RC);
	first.next = &second;
	say_code("too long a gather list", ibv_post_send(a.qp, &first, &bad));
	say_whether("the bad request is named", bad == &second);
	say_completion("the request before it", &a);
	say_code("too long a scatter list", ibv_post_recv(b.qp, &wide, &full));
	say_code("too many receives", ibv_post_recv(b.qp, &endless, &full));
	say_code("an unknown opcode", post(&a, request(99), piece(&a, 0, 0)));
	make_pair(IBV_QPT_UC);
	say_code("a read on UC", post(&a, on_b(IBV_WR_RDMA_READ, 0), piece(&a, 0, 8)));
}

CASE(posts_by_state)
{
	make_side(&a, IBV_QPT_RC);
	say_code("a receive in RESET", receive(&a, 1, 8));
	say_code("a send in RESET", post(&a, request(IBV_WR_SEND), piece(&a, 0, 8)));
	make_side(&b, IBV_QPT_RC);
	NEED(!advance(&b, connection_to(&b), IBV_QPS_INIT));
	say_code("a receive in INIT", receive(&b, 1, 8));
	say_code("a send in INIT", post(&b, request(IBV_WR_SEND), piece(&b, 0, 8)));

	make_pair(IBV_QPT_RC);
	NEED(!receive(&a, 1, 8) && !move(&a, IBV_QPS_ERR));
	say_completion("a receive before ERR", &a);
	say_outcome("an unsignalled send in ERR", &a, (struct ibv_send_wr){ .opcode = IBV_WR_SEND }, piece(&a, 0, 8));
	NEED(!move(&a, IBV_QPS_RESET));
	connect_side(&a, connection_to(&b));
	say_outcome("a write after RESET", &a, on_b(IBV_WR_RDMA_WRITE, 0), piece(&a, 0, 8));
}

CASE(local_errors)
{
	make_pair(IBV_QPT_RC);
	struct ibv_sge stale = piece(&a, 0, 8);
	stale.lkey++;
	say_outcome("a wrong key", &a, on_b(IBV_WR_RDMA_WRITE, 0), stale);
	say_state("the sender", &a);
	make_pair(IBV_QPT_RC);
	say_outcome("past the region", &a, on_b(IBV_WR_RDMA_WRITE, 0), piece(&a, BUFFER - 4, 8));
	make_pair(IBV_QPT_RC);
	NEED(a.mr = ibv_reg_mr(pd, a.buffer, BUFFER, 0));
	say_outcome("a read into a read-only region", &a, on_b(IBV_WR_RDMA_READ, 0), piece(&a, 0, 8));
}

CASE(remote_errors)
{
	make_pair(IBV_QPT_RC);
	say_outcome("a wrong key", &a, remote(IBV_WR_RDMA_WRITE, b.buffer, b.mr->rkey + 1), piece(&a, 0, 8));
	make_pair(IBV_QPT_RC);
	say_outcome("past the region", &a, on_b(IBV_WR_RDMA_READ, BUFFER - 4), piece(&a, 0, 8));
	make_pair(IBV_QPT_RC);
	NEED(!ibv_modify_qp(b.qp, &(struct ibv_qp_attr){ 0 }, IBV_QP_ACCESS_FLAGS));
	say_outcome("forbidden by the queue pair", &a, on_b(IBV_WR_RDMA_WRITE, 0), piece(&a, 0, 8));
	make_pair(IBV_QPT_RC);
	NEED(!receive(&b, 1, 4));
	say_outcome("too long a send", &a, request(IBV_WR_SEND), piece(&a, 0, 8));
	say_completion("its receive", &b);
}

CASE(retries)
{
	make_side(&a, IBV_QPT_RC);
	make_side(&b, IBV_QPT_RC);
	struct ibv_qp_attr impatient = connection_to(&b);
	impatient.rnr_retry = 1;
	connect_side(&a, impatient);
	connect_side(&b, connection_to(&a));
	say_outcome("no receive", &a, request(IBV_WR_SEND), piece(&a, 0, 8));

	impatient.timeout = 8;
	impatient.retry_cnt = 2;
	make_side(&a, IBV_QPT_RC);
	NEED(!move(&b, IBV_QPS_RESET));
	connect_side(&a, impatient);
	say_outcome("no peer", &a, request(IBV_WR_SEND), piece(&a, 0, 8));
}

CASE(datagrams)
{
	make_pair(IBV_QPT_UD);
	struct ibv_send_wr wr = datagram_to(&b, loopback(false)), stranger = wr;

	stranger.wr.ud.remote_qkey++;
	NEED(!receive(&b, 1, GRH + 16));
	say_outcome("a wrong Q_Key", &a, stranger, piece(&a, 0, 4));
	say_outcome("longer than the receive", &a, wr, piece(&a, 0, 100));
	say_outcome("one that fits", &a, wr, piece(&a, 0, 8));
	say_whether("it names its sender", say_completion("the first to arrive", &b).src_qp == a.qp->qp_num);
}

CASE(global_route)
{
	struct ibv_ah_attr path = loopback(true);

	make_pair(IBV_QPT_UD);
	path.grh.flow_label = 0xfedcb;
	path.grh.traffic_class = 0xa4;
	NEED(!receive(&b, 1, BUFFER) && !post(&a, datagram_to(&b, path), piece(&a, 0, 8)));
	say_whether("the header is announced", completion(&b).wc_flags & IBV_WC_GRH);
	say("version, class and flow", "%#x", ntohl(((struct ibv_grh *)b.buffer)->version_tclass_flow));
}

static void draft(struct ibv_qp_ex *qp, uint32_t immediate, size_t length)
{
	ibv_wr_start(qp);
	/* Soft-RoCE needs this flag as well as the setter. */
	qp->wr_flags = IBV_SEND_INLINE;
	ibv_wr_send_imm(qp, immediate);
	ibv_wr_set_inline_data(qp, a.buffer, length);
}

CASE(builders)
{
	make_pair(IBV_QPT_RC);
	struct ibv_qp_ex *qp = ibv_qp_to_qp_ex(a.qp);

	NEED(!receive(&b, 1, 8));
	draft(qp, 1, 8);
	ibv_wr_abort(qp);
	draft(qp, 2, 8);
	say_code("a batch", ibv_wr_complete(qp));
	say("the one that arrived", "%u", completion(&b).imm_data);
	draft(qp, 3, BUFFER);
	say_whether("too much data is refused", ibv_wr_complete(qp));
}
