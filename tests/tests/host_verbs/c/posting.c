#include <arpa/inet.h>
#include <pthread.h>

#include "rig.h"

void atomics_are_in_the_hosts_byte_order(void)
{
	struct side a, b;

	make_pair(&a, &b, IBV_QPT_RC);
	uint64_t *old = (uint64_t *)a.buffer, *word = (uint64_t *)b.buffer;
	struct ibv_send_wr wr = {
		.opcode = IBV_WR_ATOMIC_FETCH_AND_ADD, .wr.atomic = { (uintptr_t)word, 3, 0, b.mr->rkey },
	};
	*word = 255;
	CHECK(!run(&a, wr, sge_of(a.mr, 0, 8)) && *old == 255 && *word == 258);
	wr.opcode = IBV_WR_ATOMIC_CMP_AND_SWP;
	wr.wr.atomic.swap = 9;
	CHECK(!run(&a, wr, sge_of(a.mr, 0, 8)) && *old == 258 && *word == 258);
	wr.wr.atomic.compare_add = 258;
	CHECK(!run(&a, wr, sge_of(a.mr, 0, 8)) && *word == 9);
}

void a_list_is_posted_up_to_its_first_bad_request(void)
{
	struct side a, b;
	struct ibv_sge pieces[] = { { (uintptr_t)"in", 2, 0 }, { (uintptr_t)"line", 5, 0 } };
	struct ibv_send_wr *bad, second = { .opcode = IBV_WR_RDMA_READ }, first = {
		.next = &second, .sg_list = pieces, .num_sge = 2, .opcode = IBV_WR_SEND_WITH_IMM,
		.send_flags = IBV_SEND_INLINE, .imm_data = htonl(0x01020304),
	};

	make_pair(&a, &b, IBV_QPT_UC);
	receive(&b, 5);
	CHECK(ibv_post_send(a.qp, &first, &bad) == EINVAL && bad == &second);
	struct ibv_wc wc = next_completion(&b);
	CHECK(!wc.status && wc.wr_id == 5 && wc.opcode == IBV_WC_RECV && wc.byte_len == 7);
	CHECK(wc.wc_flags == IBV_WC_WITH_IMM && wc.imm_data == first.imm_data && !strcmp(b.buffer, "inline"));

	first.next = NULL;
	pieces[1].length = UINT32_MAX;
	CHECK(ibv_post_send(a.qp, &first, &bad) == EINVAL && bad == &first);
	struct ibv_recv_wr *full, endless = { .next = &endless };
	CHECK(ibv_post_recv(b.qp, &endless, &full) == ENOMEM && full == &endless);
}

static void draft_send(struct ibv_qp_ex *qp, uint32_t immediate, size_t length)
{
	static char text[] = "drafted";

	qp->wr_flags = 0;
	ibv_wr_send_imm(qp, immediate);
	ibv_wr_set_inline_data(qp, text, length);
}

void drafted_requests_are_posted_all_or_none(void)
{
	struct ibv_poll_cq_attr attr = { 0 };
	struct side a, b;
	int result;

	make_pair(&a, &b, IBV_QPT_RC);
	struct ibv_qp_ex *qp = ibv_qp_to_qp_ex(a.qp);
	receive(&b, 1);
	ibv_wr_start(qp);
	draft_send(qp, 1, 8);
	ibv_wr_abort(qp);
	ibv_wr_start(qp);
	draft_send(qp, 2, 8);
	draft_send(qp, 3, 1 << 20);
	CHECK(ibv_wr_complete(qp) == EINVAL);
	ibv_wr_start(qp);
	ibv_wr_send_tso(qp, a.buffer, 8, 1);
	CHECK(ibv_wr_complete(qp) == EOPNOTSUPP);
	ibv_wr_start(qp);
	draft_send(qp, 4, 8);
	CHECK(!ibv_wr_complete(qp));

	while ((result = ibv_start_poll(b.cq_ex, &attr)) == ENOENT)
		;
	CHECK(!result && !b.cq_ex->status && b.cq_ex->wr_id == 1 && ibv_wc_read_imm_data(b.cq_ex) == 4);
	CHECK(ibv_wc_read_byte_len(b.cq_ex) == 8 && ibv_wc_read_qp_num(b.cq_ex) == b.qp->qp_num);
	CHECK(ibv_next_poll(b.cq_ex) == ENOENT && !strcmp(b.buffer, "drafted"));
	ibv_end_poll(b.cq_ex);
}

void a_multicast_reaches_each_member_and_can_be_answered(void)
{
	struct ibv_ah_attr group = {
		.grh = { .dgid.raw = { 0xff, 0x12, [15] = 7 }, .hop_limit = 1 },
		.dlid = 0xc007, .is_global = 1, .port_num = 1,
	};
	struct side sender, members[2];

	make_side(&sender, IBV_QPT_UD, false);
	connect_side(&sender, 0, 0);
	make_pair(&members[0], &members[1], IBV_QPT_UD);
	for (struct side *member = members; member < members + 2; member++) {
		CHECK(!ibv_attach_mcast(member->qp, &group.grh.dgid, group.dlid));
		receive(member, 0);
	}
	struct ibv_send_wr wr = {
		.opcode = IBV_WR_SEND, .wr.ud = { ibv_create_ah(sender.pd, &group), 0xffffff, QKEY },
	};
	strcpy(sender.buffer, "to all");
	CHECK(!run(&sender, wr, sge_of(sender.mr, 0, 7)));

	for (struct side *member = members; member < members + 2; member++) {
		struct ibv_wc wc = next_completion(member);
		CHECK(!wc.status && wc.byte_len == GRH + 7 && !strcmp(member->buffer + GRH, "to all"));
		CHECK(wr.wr.ud.ah = ibv_create_ah_from_wc(member->pd, &wc, (void *)member->buffer, 1));
		wr.wr.ud.remote_qpn = wc.src_qp;
		receive(&sender, 0);
		CHECK(!run(member, wr, sge_of(member->mr, GRH, 7)));
		CHECK(next_completion(&sender).src_qp == member->qp->qp_num);

		CHECK(ibv_destroy_qp(member->qp) == EBUSY);
		CHECK(!ibv_detach_mcast(member->qp, &group.grh.dgid, group.dlid));
		CHECK(!ibv_destroy_qp(member->qp));
	}
}

enum { THREADS = 4, ROUNDS = 200 };

/* Shares one queue pair and one completion queue with the other threads, and churns objects. */
static void *count_up(void *argument)
{
	struct side *sides = argument;
	struct ibv_qp_ex *qp = ibv_qp_to_qp_ex(sides[0].qp);

	for (int round = 0; round < ROUNDS; round++) {
		ibv_wr_start(qp);
		qp->wr_flags = IBV_SEND_SIGNALED;
		ibv_wr_atomic_fetch_add(qp, sides[1].mr->rkey, (uintptr_t)sides[1].buffer, 1);
		ibv_wr_set_sge(qp, sides[0].mr->lkey, (uintptr_t)sides[0].buffer, 8);
		CHECK(!ibv_wr_complete(qp) && !next_completion(&sides[0]).status);
		if (round % 20 == 0) {
			struct side own;
			make_side(&own, IBV_QPT_RC, false);
			CHECK(!ibv_close_device(own.context));
		}
	}
	return NULL;
}

void threads_share_queues(void)
{
	pthread_t threads[THREADS];
	struct side sides[2];

	make_pair(&sides[0], &sides[1], IBV_QPT_RC);
	for (int index = 0; index < THREADS; index++)
		CHECK(!pthread_create(&threads[index], NULL, count_up, sides));
	for (int index = 0; index < THREADS; index++)
		CHECK(!pthread_join(threads[index], NULL));
	CHECK(*(uint64_t *)sides[1].buffer == THREADS * ROUNDS);
}
