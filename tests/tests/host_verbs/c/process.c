/* Things that a program does to its process, which the library must survive. */
#include <grp.h>
#include <limits.h>
#include <pthread.h>
#include <signal.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <sys/time.h>
#include <sys/wait.h>

#include "rig.h"

enum { NOBODY = 65534 };

static void exchange(struct side *a, struct side *b)
{
	memset(a->buffer, ++a->buffer[100], 64);
	receive(b, 1);
	CHECK(!run(a, (struct ibv_send_wr){ .opcode = IBV_WR_SEND }, sge_of(a->mr, 0, 64)));
	CHECK(next_completion(b).byte_len == 64 && !memcmp(a->buffer, b->buffer, 64));
}

/* Everything that a small program does, from opening the device to closing it. */
void whole_life(void)
{
	struct side a, b;

	make_pair(&a, &b, IBV_QPT_RC);
	exchange(&a, &b);
	free_side(&a);
	free_side(&b);
}

static void *keep_busy(void *argument)
{
	struct side *a = argument, *b = a + 1;

	for (;; pthread_testcancel()) {
		struct ibv_mr *mr = ibv_reg_mr(a->pd, a->buffer, BUFFER, ALL_ACCESS);
		struct ibv_comp_channel *channel = ibv_create_comp_channel(a->context);
		struct ibv_port_attr port;

		CHECK(mr && !run(a, rdma(IBV_WR_RDMA_WRITE, b->buffer, b->mr->rkey), sge_of(mr, 0, 8)));
		CHECK(!ibv_query_port(a->context, 1, &port) && !ibv_dereg_mr(mr));
		CHECK(channel && !ibv_destroy_comp_channel(channel));
	}
	return NULL;
}

void a_busy_thread_can_be_cancelled(void)
{
	struct side sides[2];

	make_pair(&sides[0], &sides[1], IBV_QPT_RC);
	for (int round = 0; round < 50; round++) {
		pthread_t thread;
		void *result;

		CHECK(!pthread_create(&thread, NULL, keep_busy, sides) && !usleep(round * 100));
		CHECK(!pthread_cancel(thread) && !pthread_join(thread, &result) && result == PTHREAD_CANCELED);
		exchange(&sides[0], &sides[1]);
	}
}

static void *live_while_cancelled(void *is_done)
{
	pthread_cancel(pthread_self());
	whole_life();
	*(bool *)is_done = true;
	pthread_testcancel();
	return NULL;
}

void only_a_verb_that_waits_is_a_cancellation_point(void)
{
	bool is_done = false;
	pthread_t thread;
	void *result;

	CHECK(!pthread_create(&thread, NULL, live_while_cancelled, &is_done));
	CHECK(!pthread_join(thread, &result) && result == PTHREAD_CANCELED && is_done);
}

static void do_nothing(int signal)
{
	(void)signal;
}

void signals_interrupt_no_verb_that_does_not_wait(void)
{
	struct itimerval often = { { 0, 200 }, { 0, 200 } };

	CHECK(!sigaction(SIGALRM, &(struct sigaction){ .sa_handler = do_nothing }, NULL));
	CHECK(!setitimer(ITIMER_REAL, &often, NULL));
	for (int round = 0; round < 10; round++)
		whole_life();
	CHECK(!setitimer(ITIMER_REAL, &(struct itimerval){ 0 }, NULL));
}

static void *use_every_kind_of_verb(void *unused)
{
	struct ibv_device_attr_ex device;
	struct ibv_qp_init_attr init;
	struct ibv_gid_entry gids[2];
	struct ibv_qp_attr attr;
	struct side a, b;
	__be16 pkey;

	whole_life();
	make_side(&a, IBV_QPT_UD, true);
	CHECK(!ibv_query_device_ex(a.context, NULL, &device) && !ibv_query_pkey(a.context, 1, 0, &pkey));
	CHECK(ibv_query_gid_table(a.context, gids, 2, 0) == 2 && !ibv_query_qp(a.qp, &attr, 0, &init));
	CHECK(ibv_create_ah(a.pd, &(struct ibv_ah_attr){ .dlid = a.lid, .port_num = 1, .is_global = 1 }));
	CHECK(ibv_get_pkey_index(a.context, 1, pkey) == 0 && ibv_alloc_mw(a.pd, IBV_MW_TYPE_1));
	make_pair(&a, &b, IBV_QPT_RC);
	CHECK(run(&a, rdma(IBV_WR_RDMA_WRITE, b.buffer, 0), sge_of(a.mr, 0, 8)) == IBV_WC_REM_ACCESS_ERR);
	return unused;
}

void the_smallest_stack_is_enough(void)
{
	pthread_attr_t attr;
	pthread_t thread;

	CHECK(!pthread_attr_init(&attr) && !pthread_attr_setstacksize(&attr, PTHREAD_STACK_MIN));
	CHECK(!pthread_create(&thread, &attr, use_every_kind_of_verb, NULL) && !pthread_join(thread, NULL));
}

static struct side parents[2];

static void start_again_in_child(void)
{
	CHECK(ibv_destroy_qp(parents[0].qp) == EACCES);
	whole_life();
}

static void await_child(void)
{
	int status;

	CHECK(wait(&status) > 0 && status == 0);
}

/* The program's handler is older than the library's, and so runs first. */
void a_fork_handler_can_open_the_device(void)
{
	CHECK(!pthread_atfork(whole_life, whole_life, start_again_in_child));
	make_pair(&parents[0], &parents[1], IBV_QPT_RC);
	if (!fork()) {
		whole_life();
		_exit(0);
	}
	await_child();
	exchange(&parents[0], &parents[1]);
}

void a_child_that_skips_fork_handlers_cannot_touch_its_parents_objects(void)
{
	make_pair(&parents[0], &parents[1], IBV_QPT_RC);
	if (!syscall(SYS_clone, SIGCHLD, 0, 0, 0, 0)) {
		struct ibv_wc wc;
		_exit(ibv_poll_cq(parents[0].cq, 1, &wc) >= 0 || errno != EACCES);
	}
	await_child();
	exchange(&parents[0], &parents[1]);
}

void a_child_forked_beside_a_busy_thread_works(void)
{
	pthread_t thread;

	make_pair(&parents[0], &parents[1], IBV_QPT_RC);
	CHECK(!pthread_create(&thread, NULL, keep_busy, parents));
	for (int round = 0; round < 10; round++) {
		if (!fork()) {
			whole_life();
			_exit(0);
		}
		await_child();
	}
}

static void drop_root(void)
{
	CHECK(!setgroups(0, NULL) && !setgid(NOBODY) && !setuid(NOBODY));
}

void open_after_dropping_root(void)
{
	drop_root();
	whole_life();
	CHECK(prctl(PR_GET_DUMPABLE) != 1);
}

void register_after_dropping_root(void)
{
	open_device();
	drop_root();
	whole_life();
}

void carry_on_after_dropping_root(void)
{
	make_pair(&parents[0], &parents[1], IBV_QPT_RC);
	drop_root();
	exchange(&parents[0], &parents[1]);
}

static void *outlive_main_thread(void *main_thread)
{
	enum { LARGE = 64 << 20 };

	CHECK(!pthread_join((pthread_t)main_thread, NULL) && !usleep(50000));
	exchange(&parents[0], &parents[1]);
	CHECK(ibv_reg_mr(parents[0].pd, malloc(LARGE), LARGE, ALL_ACCESS));
	puts("passed");
	exit(0);
}

void the_main_thread_can_end_first(void)
{
	pthread_t thread;

	make_pair(&parents[0], &parents[1], IBV_QPT_RC);
	CHECK(!pthread_create(&thread, NULL, outlive_main_thread, (void *)pthread_self()));
	pthread_exit(NULL);
}

void registered_memory_stays_reachable_when_access_is_forbidden(void)
{
	make_pair(&parents[0], &parents[1], IBV_QPT_RC);
	CHECK(!prctl(PR_SET_DUMPABLE, 0));
	exchange(&parents[0], &parents[1]);
}

/* It holds its adapter until the file `go` appears. */
void open_or_name_the_errno(void)
{
	struct ibv_context *context = ibv_open_device(ibv_get_device_list(NULL)[0]);
	char byte;

	if (context && ibv_reg_mr(ibv_alloc_pd(context), &byte, 1, 0))
		dprintf(1, "outcome: joined\n");
	else
		dprintf(1, "outcome: %s\n", strerrorname_np(errno));
	while (access("go", F_OK))
		usleep(20000);
}

void no_descriptor_is_left(void)
{
	CHECK(!setrlimit(RLIMIT_NOFILE, &(struct rlimit){ 3, 3 }));
	REFUSED(ibv_open_device(ibv_get_device_list(NULL)[0]), EMFILE);
}

void a_queue_is_over_the_file_size_limit(void)
{
	CHECK(!setrlimit(RLIMIT_FSIZE, &(struct rlimit){ 1 << 20, 1 << 20 }));
	whole_life();
	REFUSED(ibv_create_cq(open_device(), 1 << 20, NULL, NULL, 0), EFBIG);
}

enum { THREADS = 4 };

static void in_threads(void *(*body)(void *))
{
	pthread_t threads[THREADS];

	for (int index = 0; index < THREADS; index++)
		CHECK(!pthread_create(&threads[index], NULL, body, NULL));
	for (int index = 0; index < THREADS; index++)
		CHECK(!pthread_join(threads[index], NULL));
}

static void *churn_endpoints(void *unused)
{
	for (int round = 0; round < 5; round++) {
		struct ibv_cq *cq;
		struct side a, b;
		void *owner;

		make_pair(&a, &b, IBV_QPT_RC);
		CHECK(!ibv_req_notify_cq(b.cq, 0));
		exchange(&a, &b);
		CHECK(!ibv_get_cq_event(b.channel, &cq, &owner));
		ibv_ack_cq_events(cq, 1);
		free_side(&a);
		free_side(&b);
	}
	return unused;
}

/* It has no race and no leak, so checkers must pass it. */
void parallel_endpoints(void)
{
	in_threads(churn_endpoints);
}

int raced_over;

static void *race(void *unused)
{
	whole_life();
	raced_over++;
	return unused;
}

void a_race_of_its_own(void)
{
	in_threads(race);
}
