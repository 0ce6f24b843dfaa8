/* What it costs to make, connect and destroy queues. */
#include <pthread.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/wait.h>

#include "rig.h"

static long resident_pages(void)
{
	long size, resident;
	FILE *file = fopen("/proc/self/statm", "r");

	CHECK(file && fscanf(file, "%ld %ld", &size, &resident) == 2 && !fclose(file));
	return resident;
}

void destroying_unused_queues_touches_no_memory(void)
{
	struct side side;
	struct ibv_qp *qps[200];

	make_side(&side, IBV_QPT_RC, false);
	for (int i = 0; i < 200; i++)
		qps[i] = make_qp(&side, 8192);
	long before = resident_pages();
	for (int i = 0; i < 200; i++)
		CHECK(!ibv_destroy_qp(qps[i]));
	CHECK((resident_pages() - before) * sysconf(_SC_PAGESIZE) < 1 << 20);
}

/* The thread sleeps at most once for each reply. */
static long sleeps(void)
{
	struct rusage usage;

	CHECK(!getrusage(RUSAGE_THREAD, &usage));
	return usage.ru_nvcsw;
}

void the_largest_queues_take_few_round_trips(void)
{
	struct side side;
	struct ibv_device_attr limits;

	make_side(&side, IBV_QPT_RC, false);
	CHECK(!ibv_query_device(side.context, &limits));
	long before = sleeps();
	CHECK(ibv_create_cq(side.context, limits.max_cqe, NULL, NULL, 0));
	make_qp(&side, limits.max_qp_wr);
	CHECK(sleeps() - before < 40);
}

/* Each process has a queue pair for each other. `PROCESSES` says how many there are. */
void processes_connect_all_to_all(void)
{
	int count = atoi(getenv("PROCESSES") ?: "8"), status;
	struct {
		pthread_barrier_t barrier;
		struct { uint16_t lid; uint32_t qp; } ends[];
	} *shared = map_meeting(sizeof(*shared) + count * count * sizeof(shared->ends[0]), count);

	for (int me = 0; me < count; me++) {
		if (fork())
			continue;
		struct side side;
		struct ibv_qp *qps[count];
		make_side(&side, IBV_QPT_RC, false);
		for (int peer = 0; peer < count; peer++) {
			qps[peer] = make_qp(&side, 128);
			shared->ends[me * count + peer].lid = side.lid;
			shared->ends[me * count + peer].qp = qps[peer]->qp_num;
		}
		pthread_barrier_wait(&shared->barrier);
		for (int peer = 0; peer < count; peer++) {
			side.qp = qps[peer];
			connect_side(&side, shared->ends[peer * count + me].lid, shared->ends[peer * count + me].qp);
		}
		pthread_barrier_wait(&shared->barrier);
		side.qp = qps[(me + 1) % count];
		CHECK(run(&side, rdma(IBV_WR_RDMA_WRITE, NULL, 0), sge_of(side.mr, 0, 0)) == IBV_WC_SUCCESS);
		pthread_barrier_wait(&shared->barrier);
		_exit(0);
	}
	while (count--)
		CHECK(wait(&status) > 0 && status == 0);
}
