#include <sys/mman.h>
#include <sys/prctl.h>

#include "rig.h"

static char *map(size_t length, int protection)
{
	char *start = mmap(NULL, length, protection, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	CHECK(start != MAP_FAILED);
	return start;
}

void heap_stack_and_mappings_carry_data(void)
{
	enum { LENGTH = 100001 };
	static char global[LENGTH];
	char stack[LENGTH], *expected = malloc(LENGTH);
	char *places[] = { malloc(LENGTH + 3) + 3, stack, global, map(LENGTH, PROT_READ | PROT_WRITE) };
	struct side a, b;

	make_pair(&a, &b, IBV_QPT_RC);
	for (int from = 0; from < 4; from++) {
		char *here = places[from], *there = places[(from + 1) % 4];
		char *iova = (char *)0x500000 + (uintptr_t)there % sysconf(_SC_PAGESIZE);
		struct ibv_mr *local = ibv_reg_mr(a.pd, here, LENGTH, ALL_ACCESS);
		struct ibv_mr *remote = ibv_reg_mr_iova(b.pd, there, LENGTH, (uintptr_t)iova, ALL_ACCESS);
		CHECK(local && remote);
		for (int index = 0; index < LENGTH; index++)
			here[index] = expected[index] = rand();
		struct ibv_sge sge = sge_of(local, 0, LENGTH);
		CHECK(!run(&a, rdma(IBV_WR_RDMA_WRITE, iova, remote->rkey), sge));
		CHECK(!memcmp(there, expected, LENGTH));
		memset(here, 0, LENGTH);
		CHECK(!run(&a, rdma(IBV_WR_RDMA_READ, iova, remote->rkey), sge));
		CHECK(!memcmp(here, expected, LENGTH));
		CHECK(!ibv_dereg_mr(local) && !ibv_dereg_mr(remote));
	}
}

void unmapped_memory_gives_an_error_completion(void)
{
	for (int is_remote = 0; is_remote < 2; is_remote++) {
		struct side a, b;
		make_pair(&a, &b, IBV_QPT_RC);
		char *gone = map(BUFFER, PROT_READ | PROT_WRITE);
		struct ibv_mr *mr = ibv_reg_mr(is_remote ? b.pd : a.pd, gone, BUFFER, ALL_ACCESS);
		CHECK(mr && !munmap(gone, BUFFER));
		struct ibv_mr *source = is_remote ? a.mr : mr, *target = is_remote ? mr : b.mr;
		enum ibv_wc_status status =
			run(&a, rdma(IBV_WR_RDMA_WRITE, target->addr, target->rkey), sge_of(source, 0, BUFFER));
		CHECK(status == (is_remote ? IBV_WC_REM_ACCESS_ERR : IBV_WC_LOC_PROT_ERR));
	}
}

void memory_that_cannot_be_pinned_is_refused(void)
{
	struct ibv_pd *pd = ibv_alloc_pd(open_device());
	size_t page = sysconf(_SC_PAGESIZE);
	char *readable = map(3 * page, PROT_READ);

	CHECK(ibv_reg_mr(pd, readable, 3 * page, IBV_ACCESS_REMOTE_READ));
	REFUSED(ibv_reg_mr(pd, readable, page, IBV_ACCESS_LOCAL_WRITE), EFAULT);
	REFUSED(ibv_reg_mr(pd, readable, SIZE_MAX, 0), EINVAL);
	REFUSED(ibv_reg_mr(pd, NULL, page, 0), EFAULT);
	CHECK(!munmap(readable + page, page));
	REFUSED(ibv_reg_mr(pd, readable, 3 * page, 0), EFAULT);
}

void a_window_grants_and_revokes(void)
{
	struct side a, b;

	make_pair(&a, &b, IBV_QPT_RC);
	struct ibv_mw *mw = ibv_alloc_mw(b.pd, IBV_MW_TYPE_1);
	struct ibv_mw_bind bind = {
		7, IBV_SEND_SIGNALED, { b.mr, (uintptr_t)b.buffer + 8, 8, IBV_ACCESS_REMOTE_WRITE },
	};
	CHECK(mw && !ibv_bind_mw(b.qp, mw, &bind));
	struct ibv_wc wc = next_completion(&b);
	CHECK(!wc.status && wc.wr_id == 7 && wc.opcode == IBV_WC_BIND_MW);
	struct ibv_send_wr write = rdma(IBV_WR_RDMA_WRITE, b.buffer + 8, mw->rkey);
	strcpy(a.buffer, "granted");
	CHECK(!run(&a, write, sge_of(a.mr, 0, 8)) && !strcmp(b.buffer + 8, "granted"));
	CHECK(ibv_dereg_mr(b.mr) == EBUSY);

	bind.bind_info = (struct ibv_mw_bind_info){ 0 };
	CHECK(!ibv_bind_mw(b.qp, mw, &bind) && !next_completion(&b).status);
	CHECK(run(&a, write, sge_of(a.mr, 0, 8)) == IBV_WC_REM_ACCESS_ERR);
	CHECK(!ibv_dereg_mr(b.mr) && !ibv_dealloc_mw(mw));
}

void forbidden_memory(void)
{
	char byte;

	CHECK(!prctl(PR_SET_DUMPABLE, 0));
	REFUSED(ibv_reg_mr(ibv_alloc_pd(open_device()), &byte, 1, 0), EACCES);
}
