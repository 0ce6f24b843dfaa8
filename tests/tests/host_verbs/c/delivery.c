/* What stays true of messages between two processes, however the adapter makes its copies. */
#include <pthread.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <time.h>

#include "rig.h"

#define PAGE 4096

/* Two processes with an adapter each. It returns in both, and says whether this is the receiver. */
static bool split(struct side *side, char *memory, size_t size, uint32_t *rkey, pthread_barrier_t **meeting)
{
	struct {
		pthread_barrier_t barrier;
		struct { uint16_t lid; uint32_t qp, rkey; } ends[2];
	} *shared = map_meeting(sizeof(*shared), 2);

	*meeting = &shared->barrier;
	bool me = fork() == 0;
	make_side(side, IBV_QPT_RC, false);
	side->qp = make_qp(side, 256);
	/* Only then is a burst at its longest. */
	side->mtu = IBV_MTU_4096;
	CHECK(side->mr = ibv_reg_mr(side->pd, memory, size, ALL_ACCESS));
	shared->ends[me].lid = side->lid;
	shared->ends[me].qp = side->qp->qp_num;
	shared->ends[me].rkey = side->mr->rkey;
	pthread_barrier_wait(*meeting);
	connect_side(side, shared->ends[!me].lid, shared->ends[!me].qp);
	*rkey = shared->ends[!me].rkey;
	return me;
}

static void join(bool is_receiver, pthread_barrier_t *meeting)
{
	int status;

	pthread_barrier_wait(meeting);
	if (is_receiver)
		_exit(0);
	CHECK(wait(&status) > 0 && status == 0);
}

/* One list of 64-byte sends, from and to three pages. The third is protected on one side. */
static void send_up_to_a_protected_page(bool at_receiver)
{
	enum { SIZE = 64, COUNT = 3 * PAGE / SIZE - 10, GOOD = 2 * PAGE / SIZE - 10, START = 10 * SIZE };
	size_t host_page = sysconf(_SC_PAGESIZE);
	char *guard = (char *)map_pages(3 * host_page, MAP_PRIVATE) + 2 * host_page, *memory = guard - 2 * PAGE;
	struct ibv_sge sges[COUNT];
	struct side side;
	pthread_barrier_t *meeting;
	uint32_t rkey;
	bool is_receiver = split(&side, memory, 3 * PAGE, &rkey, &meeting);

	for (int i = 0; i < COUNT; i++) {
		struct ibv_recv_wr wr = { .wr_id = i, .sg_list = &sges[i], .num_sge = 1 }, *bad;
		sges[i] = sge_of(side.mr, START + i * SIZE, SIZE);
		if (is_receiver)
			CHECK(!ibv_post_recv(side.qp, &wr, &bad));
		else
			memset(memory + START + i * SIZE, i + 1, SIZE);
	}
	if (is_receiver == at_receiver)
		CHECK(!mprotect(guard, host_page, PROT_NONE));
	pthread_barrier_wait(meeting);
	if (!is_receiver) {
		struct ibv_send_wr wrs[COUNT], *bad;
		for (int i = 0; i < COUNT; i++)
			wrs[i] = (struct ibv_send_wr){
				.wr_id = i, .next = i + 1 < COUNT ? &wrs[i + 1] : NULL, .sg_list = &sges[i], .num_sge = 1,
				.opcode = IBV_WR_SEND, .send_flags = IBV_SEND_SIGNALED,
			};
		CHECK(!ibv_post_send(side.qp, wrs, &bad));
	}
	for (int i = 0; i < GOOD; i++) {
		struct ibv_wc wc = next_completion(&side);
		CHECK(wc.status == IBV_WC_SUCCESS && wc.wr_id == (uint64_t)i);
		for (int at = 0; at < SIZE; at++)
			CHECK(memory[START + i * SIZE + at] == (char)(i + 1));
	}
	if (at_receiver || !is_receiver) {
		struct ibv_wc wc = next_completion(&side);
		CHECK(wc.wr_id == GOOD);
		CHECK(wc.status == (is_receiver == at_receiver ? IBV_WC_LOC_PROT_ERR : IBV_WC_REM_OP_ERR));
	}
	join(is_receiver, meeting);
}

void a_fault_in_a_list_is_that_messages_error(void)
{
	send_up_to_a_protected_page(false);
	send_up_to_a_protected_page(true);
}

void the_last_byte_of_a_long_write_lands_last(void)
{
	enum { SIZE = (1 << 20) + (200 << 10) + 3, START = 5, ROUNDS = 50 };
	char *memory = map_pages(START + SIZE + 1, MAP_PRIVATE), *data = memory + START;
	struct side side;
	pthread_barrier_t *meeting;
	uint32_t rkey;
	bool is_receiver = split(&side, memory, START + SIZE + 1, &rkey, &meeting);

	for (int round = 1; round <= ROUNDS; round++) {
		for (int at = 0; at < SIZE && !is_receiver; at++)
			data[at] = (SIZE - 1 - at) % 199 + round;
		pthread_barrier_wait(meeting);
		if (!is_receiver) {
			struct ibv_send_wr write = rdma(IBV_WR_RDMA_WRITE, data, rkey);
			CHECK(run(&side, write, sge_of(side.mr, START, SIZE)) == IBV_WC_SUCCESS);
			continue;
		}
		while (__atomic_load_n(&data[SIZE - 1], __ATOMIC_ACQUIRE) != round)
			sched_yield();
		/* The middle of the last piece is the likeliest to be late. */
		CHECK(data[SIZE - 1 - 199 * 520] == round);
		for (int at = 0; at < SIZE; at++)
			CHECK(data[at] == (char)((SIZE - 1 - at) % 199 + round));
		CHECK(!data[-1] && !data[SIZE]);
	}
	join(is_receiver, meeting);
}

/* Posts `count` requests as one list. The last is signalled, and must succeed. */
static void run_list(struct side *side, struct ibv_send_wr *wrs, struct ibv_sge *sges, int count)
{
	struct ibv_send_wr *bad;

	for (int i = 0; i < count; i++) {
		wrs[i].next = i + 1 < count ? &wrs[i + 1] : NULL;
		wrs[i].sg_list = &sges[i];
		wrs[i].num_sge = 1;
	}
	wrs[count - 1].send_flags = IBV_SEND_SIGNALED;
	CHECK(!ibv_post_send(side->qp, wrs, &bad) && next_completion(side).status == IBV_WC_SUCCESS);
}

static bool is_all(const char *bytes, size_t size, char value)
{
	while (size && bytes[size - 1] == value)
		size--;
	return !size;
}

/* Short writes and a long one, and after them in turn a send or a write of a flag. */
void writes_land_before_what_follows_them(void)
{
	enum { SHORT = 40, SIZE = 48, LONG = 300 << 10, DATA = LONG + SHORT * SIZE, ROUNDS = 120 };
	char *memory = map_pages(DATA + 1, MAP_PRIVATE);
	struct side side;
	pthread_barrier_t *meeting;
	uint32_t rkey;
	bool is_receiver = split(&side, memory, DATA + 1, &rkey, &meeting);

	for (int round = 1; round <= ROUNDS; round++) {
		struct ibv_send_wr wrs[SHORT + 2];
		struct ibv_sge sges[SHORT + 2] = { sge_of(side.mr, DATA, 1) };
		struct ibv_recv_wr wr = { .sg_list = sges, .num_sge = 1 }, *bad;
		bool is_send = round % 2;

		if (!is_receiver)
			memset(memory, round, DATA + 1);
		else if (is_send)
			CHECK(!ibv_post_recv(side.qp, &wr, &bad));
		pthread_barrier_wait(meeting);
		if (is_receiver) {
			if (is_send)
				CHECK(next_completion(&side).status == IBV_WC_SUCCESS);
			while (!is_send && __atomic_load_n(&memory[DATA], __ATOMIC_ACQUIRE) != round)
				sched_yield();
			CHECK(is_all(memory, DATA + 1, round));
			continue;
		}
		for (int i = 0, at = 0; i < SHORT + 2; at += sges[i++].length) {
			sges[i] = sge_of(side.mr, at, i == 0 ? LONG : i <= SHORT ? SIZE : 1);
			wrs[i] = rdma(i > SHORT && is_send ? IBV_WR_SEND : IBV_WR_RDMA_WRITE, memory + at, rkey);
		}
		run_list(&side, wrs, sges, SHORT + 2);
	}
	join(is_receiver, meeting);
}

/* One list of short writes, in runs and with gaps, backwards through two pages, and some over others. */
void short_writes_land_just_where_they_should(void)
{
	enum { COUNT = 150, SIZE = 2 * PAGE };
	char *memory = map_pages(SIZE, MAP_PRIVATE), expected[SIZE] = { 0 };
	struct ibv_send_wr wrs[COUNT];
	struct ibv_sge sges[COUNT];
	struct side side;
	pthread_barrier_t *meeting;
	uint32_t rkey;
	bool is_receiver = split(&side, memory, SIZE, &rkey, &meeting);

	for (int i = 0, from = 0, to = 0, length = 0; i < COUNT; i++) {
		from += length;
		to = i % 3 ? to + length : SIZE - 100 - i * (i % 2 ? 45 : 44);
		length = 1 + i * 7 % 32;
		memset(expected + to, i + 1, length);
		if (!is_receiver)
			memset(memory + from, i + 1, length);
		sges[i] = sge_of(side.mr, from, length);
		wrs[i] = rdma(IBV_WR_RDMA_WRITE, memory + to, rkey);
	}
	pthread_barrier_wait(meeting);
	if (!is_receiver)
		run_list(&side, wrs, sges, COUNT);
	pthread_barrier_wait(meeting);
	CHECK(!is_receiver || !memcmp(memory, expected, SIZE));
	join(is_receiver, meeting);
}

/* Writes to one word, each followed by an atomic and a read of it, all in one list. */
void a_list_sees_its_own_writes(void)
{
	enum { GROUPS = 8, TARGET = 0, VALUES = 1, FETCHED = VALUES + 3 * GROUPS, READ = FETCHED + GROUPS };
	uint64_t *words = map_pages(PAGE, MAP_PRIVATE);
	struct ibv_send_wr wrs[5 * GROUPS];
	struct ibv_sge sges[5 * GROUPS];
	struct side side;
	pthread_barrier_t *meeting;
	uint32_t rkey;
	bool is_receiver = split(&side, (char *)words, PAGE, &rkey, &meeting);

	pthread_barrier_wait(meeting);
	for (int group = 0, count = 0; group < GROUPS && !is_receiver; group++) {
		for (int i = 3 * group; i < 3 * group + 3; i++) {
			words[VALUES + i] = 100 * i;
			sges[count] = sge_of(side.mr, 8 * (VALUES + i), 8);
			wrs[count++] = rdma(IBV_WR_RDMA_WRITE, &words[TARGET], rkey);
		}
		sges[count] = sge_of(side.mr, 8 * (FETCHED + group), 8);
		wrs[count++] = (struct ibv_send_wr){
			.opcode = IBV_WR_ATOMIC_FETCH_AND_ADD, .wr.atomic = { (uintptr_t)&words[TARGET], 1, 0, rkey },
		};
		sges[count] = sge_of(side.mr, 8 * (READ + group), 8);
		wrs[count++] = rdma(IBV_WR_RDMA_READ, &words[TARGET], rkey);
		/* Without it, the next write may pass the read. */
		if (group > 0)
			wrs[count - 5].send_flags = IBV_SEND_FENCE;
	}
	if (!is_receiver)
		run_list(&side, wrs, sges, 5 * GROUPS);
	for (uint64_t group = 0; group < GROUPS && !is_receiver; group++)
		CHECK(words[FETCHED + group] == 300 * group + 200 && words[READ + group] == 300 * group + 201);
	join(is_receiver, meeting);
}

enum { PIECE = 64, PIECES = 100, WHOLE = 512 << 10, LONG_PIECE = 256 << 10 };

/* The sender fills the receiver's memory with `value`, by short writes and a long one. */
static void fill_peer(struct side *side, bool is_receiver, uint32_t rkey, pthread_barrier_t *meeting, char value)
{
	struct ibv_send_wr wrs[PIECES + 1];
	struct ibv_sge sges[PIECES + 1];

	pthread_barrier_wait(meeting);
	if (!is_receiver) {
		memset(side->mr->addr, value, WHOLE);
		for (int i = 0; i <= PIECES; i++) {
			sges[i] = sge_of(side->mr, i * PIECE, i < PIECES ? PIECE : WHOLE - i * PIECE);
			wrs[i] = rdma(IBV_WR_RDMA_WRITE, (void *)(uintptr_t)sges[i].addr, rkey);
		}
		run_list(side, wrs, sges, PIECES + 1);
	}
	pthread_barrier_wait(meeting);
	CHECK(is_all(side->mr->addr, WHOLE, value));
}

/* The page is at the start or in the middle of a burst, on either side. The write before it wakes the receiver's copier. */
void a_long_write_fails_at_a_protected_page(void)
{
	for (int variant = 0; variant < 4; variant++) {
		char *memory = map_pages(WHOLE, MAP_PRIVATE);
		struct side side;
		pthread_barrier_t *meeting;
		uint32_t rkey;
		bool at_receiver = variant % 2, is_receiver = split(&side, memory, WHOLE, &rkey, &meeting);

		memset(memory, !is_receiver, WHOLE);
		if (is_receiver == at_receiver)
			CHECK(!mprotect(memory + (variant / 2 ? LONG_PIECE / 2 : 0), 1, PROT_NONE));
		pthread_barrier_wait(meeting);
		if (!is_receiver) {
			struct ibv_send_wr write = rdma(IBV_WR_RDMA_WRITE, memory + LONG_PIECE, rkey);
			CHECK(run(&side, write, sge_of(side.mr, LONG_PIECE, LONG_PIECE)) == IBV_WC_SUCCESS);
			write = rdma(IBV_WR_RDMA_WRITE, memory, rkey);
			enum ibv_wc_status status = run(&side, write, sge_of(side.mr, 0, LONG_PIECE));
			CHECK(status == (at_receiver ? IBV_WC_REM_ACCESS_ERR : IBV_WC_LOC_PROT_ERR));
		}
		pthread_barrier_wait(meeting);
		CHECK(!is_receiver || !memory[LONG_PIECE - 1]);
		join(is_receiver, meeting);
	}
}

void registered_memory_keeps_its_meaning(void)
{
	char *memory = map_pages(WHOLE, MAP_PRIVATE);
	struct side side;
	pthread_barrier_t *meeting, *family;
	uint32_t rkey;
	int status;
	bool is_receiver = split(&side, memory, WHOLE, &rkey, &meeting);

	fill_peer(&side, is_receiver, rkey, meeting, 1);
	/* A child has a copy, which neither the adapter nor its parent shares. */
	family = map_meeting(sizeof(*family), 2);
	pid_t child = fork();
	if (!child) {
		pthread_barrier_wait(family);
		CHECK(is_all(memory, WHOLE, 1));
		memset(memory, 9, WHOLE);
		_exit(0);
	}
	fill_peer(&side, is_receiver, rkey, meeting, 2);
	pthread_barrier_wait(family);
	CHECK(waitpid(child, &status, 0) == child && status == 0 && is_all(memory, WHOLE, 2));

	CHECK(!madvise(memory, WHOLE, MADV_DONTNEED) && is_all(memory, WHOLE, 0));
	fill_peer(&side, is_receiver, rkey, meeting, 3);

	if (is_receiver)
		CHECK(!munmap(memory, WHOLE));
	pthread_barrier_wait(meeting);
	if (!is_receiver)
		CHECK(run(&side, rdma(IBV_WR_RDMA_WRITE, memory, rkey), sge_of(side.mr, 0, WHOLE)) == IBV_WC_REM_ACCESS_ERR);
	join(is_receiver, meeting);
}

static pid_t victim;

static void *stop_and_continue(void *unused)
{
	for (;; usleep(300)) {
		kill(victim, SIGSTOP);
		usleep(1000);
		kill(victim, SIGCONT);
	}
	return unused;
}

/* The receiver makes long copies itself, and a stop mostly finds it in one. Then it stays stopped, and is then killed. */
void a_stopped_receiver_holds_nothing_up(void)
{
	char *memory = map_pages(2 * WHOLE, MAP_PRIVATE), *back = memory + WHOLE;
	struct side side;
	pthread_barrier_t *meeting;
	pthread_t stopper;
	uint32_t rkey;
	pid_t *receiver = map_pages(PAGE, MAP_SHARED);
	bool is_receiver = split(&side, memory, 2 * WHOLE, &rkey, &meeting);

	if (is_receiver)
		*receiver = getpid();
	pthread_barrier_wait(meeting);
	while (is_receiver)
		pause();
	victim = *receiver;
	CHECK(!pthread_create(&stopper, NULL, stop_and_continue, NULL));
	for (int round = 1; round <= 120; round++) {
		if (round == 100)
			CHECK(!pthread_cancel(stopper) && !pthread_join(stopper, NULL) && !kill(victim, SIGSTOP));
		memset(memory, round, WHOLE);
		for (int i = 0; i < 4; i++)
			CHECK(run(&side, rdma(IBV_WR_RDMA_WRITE, memory, rkey), sge_of(side.mr, 0, WHOLE)) == IBV_WC_SUCCESS);
		CHECK(run(&side, rdma(IBV_WR_RDMA_READ, memory, rkey), sge_of(side.mr, WHOLE, WHOLE)) == IBV_WC_SUCCESS);
		CHECK(is_all(back, WHOLE, round));
	}
	CHECK(!kill(victim, SIGKILL) && wait(NULL) == victim);
}

static double cpu_seconds(pid_t pid)
{
	clockid_t clock;
	struct timespec time;

	CHECK(!clock_getcpuclockid(pid, &clock) && !clock_gettime(clock, &time));
	return time.tv_sec + time.tv_nsec / 1e9;
}

/* The parent of this process is the private subnet. A thread that polled would take tens of times as much. */
void after_traffic_nothing_uses_a_cpu(void)
{
	char *memory = map_pages(WHOLE, MAP_PRIVATE);
	struct side side;
	pthread_barrier_t *meeting;
	uint32_t rkey;
	pid_t subnet = getppid();
	bool is_receiver = split(&side, memory, WHOLE, &rkey, &meeting);

	fill_peer(&side, is_receiver, rkey, meeting, 1);
	double before = cpu_seconds(subnet) + cpu_seconds(getpid());
	sleep(1);
	CHECK(cpu_seconds(subnet) + cpu_seconds(getpid()) - before < 0.02);
	join(is_receiver, meeting);
}
