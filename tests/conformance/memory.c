/* Regions and windows. */
#include <sys/mman.h>

#include "rig.h"

static struct ibv_send_wr write_to(const void *address, uint32_t rkey)
{
	return remote(IBV_WR_RDMA_WRITE, address, rkey);
}

CASE(register_region)
{
	char *pages = mmap(NULL, 3 * 4096, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

	say_made("remote write alone", ibv_reg_mr(pd, pages, 8, IBV_ACCESS_REMOTE_WRITE));
	say_made("remote atomics alone", ibv_reg_mr(pd, pages, 8, IBV_ACCESS_REMOTE_ATOMIC));
	say_made("an unknown flag", ibv_reg_mr(pd, pages, 8, 1 << 15));
	say_made("relaxed ordering", ibv_reg_mr(pd, pages, 8, IBV_ACCESS_RELAXED_ORDERING));
	say_made("no bytes", ibv_reg_mr(pd, pages, 0, ALL_ACCESS));
	say_made("no bytes at NULL", ibv_reg_mr(pd, NULL, 0, ALL_ACCESS));
	say_made("a page at NULL", ibv_reg_mr(pd, NULL, 4096, 0));
	say_made("a length that wraps", ibv_reg_mr(pd, pages, SIZE_MAX, 0));
	say_made("an iova with another offset", ibv_reg_mr_iova(pd, pages, 8, 1, 0));
	NEED(!mprotect(pages + 4096, 4096, PROT_READ));
	say_made("reading a read-only page", ibv_reg_mr(pd, pages, 3 * 4096, IBV_ACCESS_REMOTE_READ));
	say_made("writing a read-only page", ibv_reg_mr(pd, pages, 3 * 4096, IBV_ACCESS_LOCAL_WRITE));
	NEED(!munmap(pages + 4096, 4096));
	say_made("a hole", ibv_reg_mr(pd, pages, 3 * 4096, 0));
}

CASE(region_addresses)
{
	struct ibv_mr *mr;

	make_pair(IBV_QPT_RC);
	strcpy(a.buffer, "written");
	NEED(mr = ibv_reg_mr_iova(pd, b.buffer + 16, 64, 0x7010, ALL_ACCESS));
	say_outcome("a write by iova", &a, write_to((void *)0x7018, mr->rkey), piece(&a, 0, 8));
	say("at that iova", "%s", b.buffer + 24);
	NEED(mr = ibv_reg_mr(pd, b.buffer + 4096, 64, ALL_ACCESS | IBV_ACCESS_ZERO_BASED));
	say_outcome("a write by offset", &a, write_to((void *)8, mr->rkey), piece(&a, 0, 8));
	say("at that offset", "%s", b.buffer + 4096 + 8);
	say_made("zero-based from within a page", ibv_reg_mr(pd, b.buffer + 8, 8, IBV_ACCESS_ZERO_BASED));
}

CASE(empty_region)
{
	struct ibv_mr *mr;

	make_pair(IBV_QPT_RC);
	NEED(mr = ibv_reg_mr(pd, b.buffer, 0, ALL_ACCESS));
	say_outcome("writing nothing", &a, write_to(b.buffer, mr->rkey), piece(&a, 0, 0));
	say_outcome("writing a byte", &a, write_to(b.buffer, mr->rkey), piece(&a, 0, 1));
	say_code("deregistering", ibv_dereg_mr(mr));
}

CASE(reregister)
{
	make_pair(IBV_QPT_RC);
	strcpy(a.buffer, "moved");
	NEED(!ibv_rereg_mr(b.mr, IBV_REREG_MR_CHANGE_ACCESS, NULL, NULL, 0, IBV_ACCESS_REMOTE_READ));
	say_outcome("a read, still allowed", &a, remote(IBV_WR_RDMA_READ, b.buffer, b.mr->rkey), piece(&a, 8, 8));
	say_outcome("a write, no longer allowed", &a, write_to(b.buffer, b.mr->rkey), piece(&a, 0, 8));

	make_pair(IBV_QPT_RC);
	NEED(!ibv_rereg_mr(b.mr, IBV_REREG_MR_CHANGE_PD, ibv_alloc_pd(context), NULL, 0, 0));
	say_outcome("a write to another domain", &a, write_to(b.buffer, b.mr->rkey), piece(&a, 0, 8));

	make_pair(IBV_QPT_RC);
	say_whether("no flags are refused", ibv_rereg_mr(b.mr, 0, NULL, NULL, 0, 0));
	NEED(!ibv_rereg_mr(b.mr, IBV_REREG_MR_CHANGE_TRANSLATION, NULL, b.buffer + 4096, 64, 0));
	say_outcome("a write to the new range", &a, write_to(b.buffer + 4096, b.mr->rkey), piece(&a, 0, 8));
	say_outcome("a write to the old range", &a, write_to(b.buffer, b.mr->rkey), piece(&a, 0, 8));
}

static struct ibv_mw_bind_info second_word(void)
{
	return (struct ibv_mw_bind_info){ b.mr, (uintptr_t)b.buffer + 8, 8, IBV_ACCESS_REMOTE_WRITE };
}

CASE(type_1_window)
{
	struct ibv_mw_bind bind = { .send_flags = IBV_SEND_SIGNALED };
	struct ibv_mw *mw;

	say_made("an unknown type", ibv_alloc_mw(pd, 3));
	make_pair(IBV_QPT_RC);
	NEED(mw = ibv_alloc_mw(pd, IBV_MW_TYPE_1));
	bind.bind_info = second_word();
	bind.bind_info.mw_access_flags |= IBV_ACCESS_ZERO_BASED;
	say_code("a zero-based bind", ibv_bind_mw(b.qp, mw, &bind));
	bind.bind_info = second_word();
	NEED(!ibv_bind_mw(b.qp, mw, &bind));
	say_completion("a bind", &b);
	say_whether("its region is busy", ibv_dereg_mr(b.mr));
	say_outcome("a write inside", &a, write_to(b.buffer + 8, mw->rkey), piece(&a, 0, 8));
	say_outcome("a write outside", &a, write_to(b.buffer, mw->rkey), piece(&a, 0, 8));
}

static struct ibv_send_wr bind_request(struct ibv_mw *mw, uint32_t rkey, struct ibv_mw_bind_info info)
{
	struct ibv_send_wr wr = request(IBV_WR_BIND_MW);

	wr.bind_mw.mw = mw;
	wr.bind_mw.rkey = rkey;
	wr.bind_mw.bind_info = info;
	return wr;
}

static struct ibv_send_wr invalidation(enum ibv_wr_opcode opcode, uint32_t rkey)
{
	struct ibv_send_wr wr = request(opcode);

	wr.invalidate_rkey = rkey;
	return wr;
}

static struct ibv_mw *window;
static const struct ibv_sge no_data;

/* Makes a pair, binds a type 2 window to b's second word, and returns its key. */
static uint32_t bound_pair(unsigned int flags)
{
	make_pair(IBV_QPT_RC);
	NEED(window = ibv_alloc_mw(pd, IBV_MW_TYPE_2));
	uint32_t rkey = ibv_inc_rkey(window->rkey);
	struct ibv_mw_bind_info info = second_word();
	info.mw_access_flags |= flags;
	NEED(!post(&b, bind_request(window, rkey, info), no_data) && !completion(&b).status);
	/* Soft-RoCE finds a window by this member, and leaves it to the program to update. */
	window->rkey = rkey;
	return rkey;
}

CASE(type_2_window)
{
	uint32_t rkey = bound_pair(0);

	say_outcome("a write", &a, write_to(b.buffer + 8, rkey), piece(&a, 0, 8));
	say_outcome("invalidating", &b, invalidation(IBV_WR_LOCAL_INV, rkey), no_data);
	say_outcome("binding again", &b, bind_request(window, ibv_inc_rkey(rkey), second_word()), no_data);
	say_outcome("a write with the new key", &a, write_to(b.buffer + 8, ibv_inc_rkey(rkey)), piece(&a, 0, 8));
	say_outcome("a write with the old key", &a, write_to(b.buffer + 8, rkey), piece(&a, 0, 8));

	rkey = bound_pair(0);
	say_outcome("binding twice", &b, bind_request(window, ibv_inc_rkey(rkey), second_word()), no_data);
	say_code("freeing it bound", ibv_dealloc_mw(window));

	rkey = bound_pair(IBV_ACCESS_ZERO_BASED);
	strcpy(a.buffer, "offset");
	say_outcome("a zero-based write", &a, write_to(NULL, rkey), piece(&a, 0, 8));
	say("in the window", "%s", b.buffer + 8);

	rkey = bound_pair(0);
	char *word = b.buffer + 8;
	make_pair(IBV_QPT_RC);
	say_outcome("a write through another queue pair", &a, write_to(word, rkey), piece(&a, 0, 8));
}

CASE(send_with_invalidate)
{
	uint32_t rkey = bound_pair(0);

	NEED(!receive(&b, 1, 8));
	say_outcome("the send", &a, invalidation(IBV_WR_SEND_WITH_INV, rkey), piece(&a, 0, 8));
	say_whether("it names the key", say_completion("the receive", &b).invalidated_rkey == rkey);
	say_outcome("a write afterwards", &a, write_to(b.buffer + 8, rkey), piece(&a, 0, 8));

	make_pair(IBV_QPT_RC);
	say_outcome("invalidating a plain region", &b, invalidation(IBV_WR_LOCAL_INV, b.mr->rkey), no_data);
}

CASE(window_builders)
{
	make_pair(IBV_QPT_RC);
	struct ibv_qp_ex *binder = ibv_qp_to_qp_ex(b.qp), *sender = ibv_qp_to_qp_ex(a.qp);
	struct ibv_mw_bind_info info = second_word();
	NEED(window = ibv_alloc_mw(pd, IBV_MW_TYPE_2));
	uint32_t first = ibv_inc_rkey(window->rkey), second = ibv_inc_rkey(first);

	ibv_wr_start(binder);
	binder->wr_flags = IBV_SEND_SIGNALED;
	ibv_wr_bind_mw(binder, window, first, &info);
	window->rkey = first;
	ibv_wr_local_inv(binder, first);
	ibv_wr_bind_mw(binder, window, second, &info);
	NEED(!ibv_wr_complete(binder));
	say_completion("first", &b);
	say_completion("second", &b);
	say_completion("third", &b);

	NEED(!receive(&b, 1, 8));
	ibv_wr_start(sender);
	sender->wr_flags = IBV_SEND_SIGNALED;
	ibv_wr_send_inv(sender, second);
	ibv_wr_set_sge(sender, a.mr->lkey, (uintptr_t)a.buffer, 8);
	NEED(!ibv_wr_complete(sender) && !completion(&a).status);
	NEED(!ibv_start_poll(b.cq_ex, &(struct ibv_poll_cq_attr){ 0 }));
	say_whether("the batch names the key", ibv_wc_read_wc_flags(b.cq_ex) & IBV_WC_WITH_INV &&
		    ibv_wc_read_invalidated_rkey(b.cq_ex) == second);
	ibv_end_poll(b.cq_ex);
}
