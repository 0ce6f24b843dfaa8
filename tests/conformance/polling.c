/* Completion queues: events, resizing, and calls from within a polling batch. */
#include <fcntl.h>

#include "rig.h"

/* Leaves receives `first` to `last` complete in b's queue. */
static void deliver(uint64_t first, uint64_t last, unsigned int flags)
{
	struct ibv_send_wr wr = request(IBV_WR_SEND);

	wr.send_flags |= flags;
	for (uint64_t id = first; id <= last; id++)
		NEED(!receive(&b, id, 8) && !post(&a, wr, piece(&a, 0, 8)) && !completion(&a).status);
}

static bool arrive_in_order(uint64_t first, uint64_t last)
{
	struct ibv_wc wc;

	while (first <= last && completion(&b).wr_id == first)
		first++;
	return first > last && !ibv_poll_cq(b.cq, 1, &wc);
}

static bool has_event(int milliseconds)
{
	struct ibv_cq *cq;
	void *owner;

	if (!is_readable(b.channel->fd, milliseconds))
		return false;
	NEED(!ibv_get_cq_event(b.channel, &cq, &owner) && cq == b.cq);
	ibv_ack_cq_events(cq, 1);
	return true;
}

CASE(notification)
{
	struct ibv_cq *cq;
	void *owner;

	make_pair(IBV_QPT_RC);
	NEED(!fcntl(b.channel->fd, F_SETFL, O_NONBLOCK));
	say_code("no event yet", ibv_get_cq_event(b.channel, &cq, &owner));
	NEED(!ibv_req_notify_cq(b.cq, 1));
	deliver(1, 1, 0);
	say_whether("an unsolicited message wakes", has_event(50));
	deliver(2, 2, IBV_SEND_SOLICITED);
	say_whether("a solicited message wakes", has_event(PATIENCE_MS));
	deliver(3, 3, IBV_SEND_SOLICITED);
	say_whether("it wakes again unarmed", has_event(50));
	NEED(arrive_in_order(1, 3) && !ibv_req_notify_cq(b.cq, 1) && !receive(&b, 4, 8) && !move(&b, IBV_QPS_ERR));
	say_whether("an error wakes", has_event(PATIENCE_MS));
}

CASE(vectors)
{
	int woken = 0;

	for (int vector = 0; vector < context->num_comp_vectors; vector++) {
		b = (struct side){ .channel = ibv_create_comp_channel(context) };
		NEED(b.cq = ibv_create_cq(context, 8, NULL, b.channel, vector));
		make_side(&b, IBV_QPT_RC);
		connect_side(&b, connection_to(&b));
		NEED(!ibv_req_notify_cq(b.cq, 0) && !post(&b, request(IBV_WR_RDMA_WRITE), piece(&b, 0, 0)));
		woken += has_event(PATIENCE_MS);
	}
	say_whether("each one wakes", woken == context->num_comp_vectors);
}

CASE(resize)
{
	make_pair(IBV_QPT_RC);
	int size = b.cq->cqe;

	say_code("to nothing", ibv_resize_cq(b.cq, 0));
	say_code("past the limit", ibv_resize_cq(b.cq, limits.max_cqe + 1));
	deliver(1, 20, 0);
	say_code("below what it holds", ibv_resize_cq(b.cq, 2));
	say_code("larger", ibv_resize_cq(b.cq, 2 * size));
	say_whether("it has grown", b.cq->cqe >= 2 * size);
	deliver(21, 2 * size, 0);
	say_whether("all arrive in order", arrive_in_order(1, 2 * size));
	deliver(1, 5, 0);
	NEED(!ibv_req_notify_cq(b.cq, 1));
	say_code("smaller", ibv_resize_cq(b.cq, 16));
	deliver(6, 6, 0);
	say_code("again before polling", ibv_resize_cq(b.cq, 64));
	deliver(7, 10, IBV_SEND_SOLICITED);
	say_whether("it stays armed", has_event(PATIENCE_MS));
	say_whether("those arrive in order", arrive_in_order(1, 10));
}

CASE(destroyed_queue_pair)
{
	struct ibv_wc wc[8];

	make_pair(IBV_QPT_RC);
	deliver(1, 3, 0);
	NEED(!ibv_destroy_qp(b.qp));
	say("completions left", "%d", ibv_poll_cq(b.cq, 8, wc));
}

CASE(within_a_batch)
{
	struct ibv_poll_cq_attr attr = { 0 };
	struct ibv_wc wc;

	make_pair(IBV_QPT_RC);
	say_code("starting when empty", ibv_start_poll(b.cq_ex, &attr));
	deliver(1, 2, 0);
	NEED(!ibv_start_poll(b.cq_ex, &attr));
	say("the first", "%lu, %u bytes", b.cq_ex->wr_id, ibv_wc_read_byte_len(b.cq_ex));
	say_code("posting a receive", receive(&b, 3, 8));
	say_code("arming", ibv_req_notify_cq(b.cq, 0));
	say_state("querying", &b);
	say_made("registering", ibv_reg_mr(pd, b.buffer, 8, 0));
	say("polling another queue", "%d", ibv_poll_cq(a.cq, 1, &wc));
	say_outcome("a send to this queue", &a, request(IBV_WR_SEND), piece(&a, 0, 8));
	say_code("posting a send", post(&b, (struct ibv_send_wr){ .opcode = IBV_WR_RDMA_WRITE }, piece(&b, 0, 0)));
	NEED(!ibv_next_poll(b.cq_ex));
	say("the second", "%lu", b.cq_ex->wr_id);
	ibv_end_poll(b.cq_ex);
	say_whether("the third follows", arrive_in_order(3, 3));
}

CASE(teardown_within_a_batch)
{
	make_pair(IBV_QPT_RC);
	struct side other = { .cq = b.cq };

	make_side(&other, IBV_QPT_RC);
	deliver(1, 2, 0);
	NEED(!ibv_start_poll(b.cq_ex, &(struct ibv_poll_cq_attr){ 0 }));
	say_code("resetting another queue pair", move(&other, IBV_QPS_RESET));
	say_code("destroying it", ibv_destroy_qp(other.qp));
	say_code("failing this one", move(&b, IBV_QPS_ERR));
	say("the current entry", "%lu, %u bytes", b.cq_ex->wr_id, ibv_wc_read_byte_len(b.cq_ex));
	ibv_end_poll(b.cq_ex);
	say_whether("the second follows", arrive_in_order(2, 2));
}
