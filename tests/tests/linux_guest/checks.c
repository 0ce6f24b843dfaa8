/* checks NAME: what the driver promises and no stock program tests. Both ends are in this guest. */
#include <linux/seccomp.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/syscall.h>

#include "ehca.h"
#include "verbs.h"

#define MULTICAST_LID 0xc123

static struct side a, b;
static struct ibv_qp *qa, *qb;

static void pair(struct ibv_srq *srq)
{
	qa = make_qp(&a, IBV_QPT_RC, NULL);
	qb = make_qp(&b, IBV_QPT_RC, srq);
	connect_qp(qa, b.lid, qb->qp_num);
	connect_qp(qb, a.lid, qa->qp_num);
}

/* Moves 8 bytes from the start of a's memory. */
static int post(struct ibv_qp *qp, struct ibv_send_wr wr, uint32_t lkey)
{
	struct ibv_sge sge = { (uintptr_t)a.memory, 8, lkey };
	struct ibv_send_wr *bad;

	wr.sg_list = &sge;
	wr.num_sge = 1;
	wr.send_flags |= IBV_SEND_SIGNALED;
	return ibv_post_send(qp, &wr, &bad);
}

static const struct ibv_send_wr plain_send = { .opcode = IBV_WR_SEND };

static enum ibv_wc_status outcome(struct ibv_send_wr wr, uint32_t lkey)
{
	CHECK(!post(qa, wr, lkey));
	return completion(a.cq).status;
}

static struct ibv_send_wr write_to(void *address, uint32_t rkey)
{
	return (struct ibv_send_wr) {
		.opcode = IBV_WR_RDMA_WRITE, .wr.rdma = { (uintptr_t)address, rkey },
	};
}

/* Strict seccomp kills the process at any system call but read, write and exit. */
static void no_system_call(void)
{
	pair(NULL);
	CHECK(!prctl(PR_SET_SECCOMP, SECCOMP_MODE_STRICT));
	/* Several laps of every ring. */
	for (uint64_t i = 0; i < 200; i++) {
		memcpy(a.memory, &i, 8);
		CHECK(!receive(qb, &b, i) && !ibv_req_notify_cq(b.cq, 1));
		CHECK(outcome(plain_send, a.mr->lkey) == IBV_WC_SUCCESS);
		CHECK(completion(b.cq).wr_id == i && !memcmp(b.memory, &i, 8));
	}
	syscall(SYS_exit, 0);
}

static void events(void)
{
	struct ibv_srq_init_attr init = { .attr = { .max_wr = 8, .max_sge = 1 } };
	struct ibv_srq *srq = ibv_create_srq(b.pd, &init);

	CHECK(srq);
	pair(srq);
	CHECK(!receive(qb, &b, 1) && !receive(qb, &b, 2));
	CHECK(!ibv_modify_srq(srq, &(struct ibv_srq_attr) { .srq_limit = 2 }, IBV_SRQ_LIMIT));
	CHECK(outcome(plain_send, a.mr->lkey) == IBV_WC_SUCCESS);
	expect_event(&b, IBV_EVENT_SRQ_LIMIT_REACHED);

	move(qa, (struct ibv_qp_attr) { .en_sqd_async_notify = 1 }, IBV_QPS_SQD,
	     IBV_QP_EN_SQD_ASYNC_NOTIFY);
	expect_event(&a, IBV_EVENT_SQ_DRAINED);
	move(qa, (struct ibv_qp_attr) {}, IBV_QPS_RTS, 0);

	CHECK(outcome(write_to(b.memory + SIZE, b.mr->rkey), a.mr->lkey) == IBV_WC_REM_ACCESS_ERR);
	expect_event(&b, IBV_EVENT_QP_ACCESS_ERR);
	expect_event(&b, IBV_EVENT_QP_LAST_WQE_REACHED);
}

static void multicast(void)
{
	union ibv_gid group = { .raw = { 0xff, 0x12, [15] = 0x23 } };
	struct ibv_ah_attr path = {
		.dlid = MULTICAST_LID, .port_num = 1, .is_global = 1, .grh.dgid = group,
	};
	struct ibv_qp_attr attr = { .port_num = 1, .qkey = 7 };
	struct ibv_send_wr wr = plain_send;
	struct ibv_qp *qps[3];

	for (int i = 0; i < 3; i++) {
		qps[i] = make_qp(i ? &b : &a, IBV_QPT_UD, NULL);
		move(qps[i], attr, IBV_QPS_INIT, IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY);
		move(qps[i], attr, IBV_QPS_RTR, 0);
		move(qps[i], attr, IBV_QPS_RTS, IBV_QP_SQ_PSN);
		CHECK(!i || (!ibv_attach_mcast(qps[i], &group, MULTICAST_LID) &&
			     !receive(qps[i], &b, i)));
	}
	qa = qps[0];
	CHECK(wr.wr.ud.ah = ibv_create_ah(a.pd, &path));
	wr.wr.ud.remote_qpn = 0xffffff;
	wr.wr.ud.remote_qkey = attr.qkey;
	strcpy(a.memory, "to all");
	CHECK(outcome(wr, a.mr->lkey) == IBV_WC_SUCCESS);
	CHECK(completion(b.cq).wr_id + completion(b.cq).wr_id == 3);
	CHECK(!memcmp(&((struct ibv_grh *)b.memory)->dgid, &group, sizeof(group)));
	CHECK(!strcmp(b.memory + sizeof(struct ibv_grh), "to all"));
	CHECK(ibv_destroy_qp(qps[1]) == EBUSY);
	CHECK(!ibv_detach_mcast(qps[1], &group, MULTICAST_LID) && !ibv_destroy_qp(qps[1]));
}

static void window(void)
{
	struct ibv_mw *mw = ibv_alloc_mw(b.pd, IBV_MW_TYPE_1);
	struct ibv_mw_bind bind = {
		.send_flags = IBV_SEND_SIGNALED,
		.bind_info = { b.mr, (uintptr_t)b.memory + 8, 8, IBV_ACCESS_REMOTE_WRITE },
	};

	pair(NULL);
	CHECK(mw && !ibv_bind_mw(qb, mw, &bind) && completion(b.cq).status == IBV_WC_SUCCESS);
	CHECK(ibv_dereg_mr(b.mr) == EBUSY);
	CHECK(outcome(write_to(b.memory + 8, mw->rkey), a.mr->lkey) == IBV_WC_SUCCESS);
	CHECK(outcome(write_to(b.memory, mw->rkey), a.mr->lkey) == IBV_WC_REM_ACCESS_ERR);
}

/* New rights keep the keys, but cannot open memory that the process itself may not write. */
static void reregister(void)
{
	void *constant = mmap(NULL, 4096, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	struct ibv_mr *mr = ibv_reg_mr(b.pd, constant, 4096, IBV_ACCESS_REMOTE_READ);
	const int flags = IBV_REREG_MR_CHANGE_ACCESS;
	uint32_t rkey = b.mr->rkey;

	CHECK(mr && ibv_rereg_mr(mr, flags, NULL, NULL, 0, IBV_ACCESS_LOCAL_WRITE | REMOTE));
	pair(NULL);
	CHECK(!ibv_rereg_mr(b.mr, flags, NULL, NULL, 0, IBV_ACCESS_LOCAL_WRITE | REMOTE));
	CHECK(outcome(write_to(b.memory, rkey), a.mr->lkey) == IBV_WC_SUCCESS);
	CHECK(!ibv_rereg_mr(b.mr, flags, NULL, NULL, 0, IBV_ACCESS_LOCAL_WRITE));
	CHECK(b.mr->rkey == rkey);
	CHECK(outcome(write_to(b.memory, rkey), a.mr->lkey) == IBV_WC_REM_ACCESS_ERR);
}

static void reregister_zero_based(void)
{
	const int access = IBV_ACCESS_ZERO_BASED | IBV_ACCESS_LOCAL_WRITE;
	char *page = mmap(NULL, 4096, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	struct ibv_mr *mr = ibv_reg_mr(b.pd, page, 4096, access);

	CHECK(mr && !ibv_rereg_mr(mr, IBV_REREG_MR_CHANGE_ACCESS, NULL, NULL, 0, access | REMOTE));
	pair(NULL);
	strcpy(a.memory, "arrived");
	CHECK(outcome(write_to((void *)16, mr->rkey), a.mr->lkey) == IBV_WC_SUCCESS);
	CHECK(!strcmp(page + 16, "arrived"));
}

/* The device fails the first H_FREE_RESOURCE. The region lives on, so its pages must stay pinned. */
static void failed_free(void)
{
	CHECK(ibv_dereg_mr(b.mr) == EIO);
	CHECK(!ibv_dereg_mr(b.mr));
}

/* A destroyed queue pair takes its own completions with it, and leaves the others in order. */
static void shared_cq(void)
{
	struct ibv_qp *doomed = make_qp(&b, IBV_QPT_RC, NULL), *first;
	struct ibv_wc wc;

	pair(NULL);
	first = make_qp(&a, IBV_QPT_RC, NULL);
	connect_qp(first, b.lid, doomed->qp_num);
	connect_qp(doomed, a.lid, first->qp_num);
	for (int i = 0; i < 10; i++) {
		CHECK(!receive(i % 2 ? doomed : qb, &b, i));
		CHECK(!post(i % 2 ? first : qa, plain_send, a.mr->lkey));
		CHECK(completion(a.cq).status == IBV_WC_SUCCESS);
	}
	CHECK(!ibv_destroy_qp(doomed));
	for (int i = 0; i < 10; i += 2)
		CHECK(completion(b.cq).wr_id == i);
	CHECK(!ibv_poll_cq(b.cq, 1, &wc));

	/* After an error, work is flushed; after RESET, the rings start again. */
	move(qb, (struct ibv_qp_attr) {}, IBV_QPS_ERR, 0);
	CHECK(!receive(qb, &b, 77));
	wc = completion(b.cq);
	CHECK(wc.wr_id == 77 && wc.status == IBV_WC_WR_FLUSH_ERR);
	move(qa, (struct ibv_qp_attr) {}, IBV_QPS_RESET, 0);
	move(qb, (struct ibv_qp_attr) {}, IBV_QPS_RESET, 0);
	connect_qp(qa, b.lid, qb->qp_num);
	connect_qp(qb, a.lid, qa->qp_num);
	CHECK(!receive(qb, &b, 78) && outcome(plain_send, a.mr->lkey) == IBV_WC_SUCCESS);
	CHECK(completion(b.cq).wr_id == 78);
}

/* Maps every single page that a context is offered. Those are its register pages. */
static int register_pages(struct ibv_context *context, volatile uint64_t **last)
{
	int count = 0;

	for (off_t key = 0; key < 256; key++) {
		void *page = mmap(NULL, 4096, PROT_READ, MAP_SHARED, context->cmd_fd, key * 4096);

		if (page != MAP_FAILED) {
			*last = page;
			count++;
		}
	}
	return count;
}

static void isolation(void)
{
	const int qpx_dqp = EHCA_QPX_DQP / 8;
	volatile uint64_t *page;

	/* Contexts are what keeps processes apart. One reaches neither another's pages... */
	qa = make_qp(&a, IBV_QPT_RC, NULL);
	CHECK(register_pages(b.context, &page) == 0);
	CHECK(register_pages(a.context, &page) == 1);

	/* ...nor, by keeping the page of a destroyed queue pair, the next one to be made... */
	connect_qp(qa, b.lid, 0x1234);
	CHECK(be64toh(page[qpx_dqp]) == 0x1234);
	CHECK(!ibv_destroy_qp(qa));
	for (int i = 0; i < 8; i++)
		connect_qp(make_qp(&b, IBV_QPT_RC, NULL), a.lid, 0x4321);
	CHECK(be64toh(page[qpx_dqp]) == 0);

	/* ...nor its memory, even knowing the key. */
	pair(NULL);
	a.memory = b.memory;
	CHECK(outcome(plain_send, b.mr->lkey) == IBV_WC_LOC_PROT_ERR);
}

/* Waits for the device to go, with work outstanding. Every verb must then fail and none hang. */
static void loss(void)
{
	struct ibv_port_attr port;
	struct ibv_wc wc;

	pair(NULL);
	CHECK(!receive(qb, &b, 0));
	puts("waiting");
	fflush(stdout);
	expect_event(&a, IBV_EVENT_DEVICE_FATAL);
	while (!ibv_poll_cq(b.cq, 1, &wc))
		usleep(10000);
	CHECK(ibv_poll_cq(b.cq, 1, &wc) == -EIO);
	CHECK(receive(qb, &b, 1) == EIO);
	CHECK(ibv_query_port(a.context, 1, &port));
	CHECK(!ibv_create_cq(a.context, 1, NULL, NULL, 0));
}

int main(int argc, char **argv)
{
#define NAMED(function) { #function, function }
	static const struct {
		const char *name;
		void (*run)(void);
	} checks[] = {
		NAMED(no_system_call), NAMED(events), NAMED(multicast), NAMED(window),
		NAMED(reregister), NAMED(shared_cq), NAMED(isolation), NAMED(loss),
		NAMED(reregister_zero_based), NAMED(failed_free),
	};

	for (size_t i = 0; argc == 2 && i < sizeof(checks) / sizeof(*checks); i++) {
		if (!strcmp(argv[1], checks[i].name)) {
			a = open_side();
			b = open_side();
			checks[i].run();
			return 0;
		}
	}
	errx(2, "no such check");
}
