/*
 * RDMA through libibverbs and libehca: rdma good-key|bad-key [TARGET]
 *
 * The initiator names the target. It reads the target's buffer and then overwrites it. With a bad
 * key the write must fail, both ends must hear of it, and the buffer must stay as it was.
 */
#define BYTES 1000000
#define TIMEOUT 18
#define RETRIES 7
#define INITIATOR_SEED 1
#define TARGET_SEED 2

#include "connection.h"

static enum ibv_wc_status transfer(enum ibv_wr_opcode opcode, const struct endpoint *peer)
{
	struct ibv_sge whole = { (uintptr_t)buffer, BYTES, mr->lkey };
	struct ibv_send_wr *refused, request = {
		.wr_id = 0x1122334455667788, .sg_list = &whole, .num_sge = 1, .opcode = opcode,
		.send_flags = IBV_SEND_SIGNALED, .wr.rdma = { peer->address, peer->rkey },
	};
	struct ibv_wc completion;
	struct ibv_cq *signalled;
	void *cq_context;

	must(ibv_req_notify_cq(cq, 0) == 0 && ibv_post_send(qp, &request, &refused) == 0);
	must(ibv_get_cq_event(channel, &signalled, &cq_context) == 0);
	ibv_ack_cq_events(signalled, 1);
	must(ibv_poll_cq(cq, 1, &completion) == 1 && completion.wr_id == request.wr_id);
	return completion.status;
}

static bool buffer_holds(uint64_t seed)
{
	static uint64_t expected[BYTES / 8];

	fill(expected, BYTES, &seed);
	return memcmp(buffer, expected, BYTES) == 0;
}

static void initiate(struct endpoint peer, bool bad_key)
{
	uint64_t seed = INITIATOR_SEED;

	must(transfer(IBV_WR_RDMA_READ, &peer) == IBV_WC_SUCCESS && buffer_holds(TARGET_SEED));
	fill(buffer, BYTES, &seed);
	peer.rkey ^= bad_key ? 0x5a5a5a5a : 0;
	must(transfer(IBV_WR_RDMA_WRITE, &peer) == (bad_key ? IBV_WC_REM_ACCESS_ERR : IBV_WC_SUCCESS));
}

static void expect_fatal_event(void)
{
	struct ibv_async_event event;

	must(ibv_get_async_event(context, &event) == 0);
	must(event.event_type == IBV_EVENT_QP_FATAL && event.element.qp == qp);
	ibv_ack_async_event(&event);
}

int main(int argc, char **argv)
{
	bool bad_key = strcmp(argv[1], "bad-key") == 0, initiator = argc > 2;
	int stream = initiator ? tcp_connect(argv[2]) : tcp_accept();
	struct endpoint own = open_endpoint(), peer;
	uint64_t seed = TARGET_SEED;

	if (!initiator)
		fill(buffer, BYTES, &seed);
	exchange(stream, &own, &peer);
	connect_to(&peer);
	/* The later exchanges only keep the two ends in step. */
	exchange(stream, &own, &peer);
	if (initiator)
		initiate(peer, bad_key);
	else if (bad_key)
		expect_fatal_event();
	exchange(stream, &own, &peer);
	must(initiator || buffer_holds(bad_key ? TARGET_SEED : INITIATOR_SEED));

	must(ibv_destroy_qp(qp) == 0 && ibv_destroy_cq(cq) == 0 && ibv_dereg_mr(mr) == 0);
	must(ibv_dealloc_pd(pd) == 0 && ibv_destroy_comp_channel(channel) == 0 && ibv_close_device(context) == 0);
	return 0;
}
