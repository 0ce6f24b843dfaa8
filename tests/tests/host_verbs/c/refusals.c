/* What Linux's uverbs and verbs core refuse, whatever the adapter. */
#include <sys/mman.h>

#include "rig.h"

void a_protected_page_inside_a_region_is_refused(void)
{
	struct ibv_pd *pd = ibv_alloc_pd(open_device());
	size_t page = sysconf(_SC_PAGESIZE), lengths[] = { 3 * page, 1ul << 30 };

	for (int index = 0; index < 2; index++) {
		size_t length = lengths[index];
		char *start = mmap(NULL, length, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
		CHECK(ibv_reg_mr(pd, start, length, ALL_ACCESS) && !mprotect(start + page, page, PROT_READ));
		REFUSED(ibv_reg_mr(pd, start, length, ALL_ACCESS), EFAULT);
		REFUSED(ibv_reg_mr(pd, start, length, IBV_ACCESS_MW_BIND), EFAULT);
		CHECK(ibv_reg_mr(pd, start, length, IBV_ACCESS_REMOTE_READ) && !mprotect(start + page, page, PROT_NONE));
		REFUSED(ibv_reg_mr(pd, start, length, IBV_ACCESS_REMOTE_READ), EFAULT);
		CHECK(!munmap(start + page, page));
		REFUSED(ibv_reg_mr(pd, start, length, 0), EFAULT);
	}
}

void a_region_needs_a_matching_iova_and_coherent_rights(void)
{
	struct side s;

	make_side(&s, IBV_QPT_RC, false);
	uintptr_t iova = (uintptr_t)s.buffer + (1 << 20);
	CHECK(ibv_reg_mr_iova(s.pd, s.buffer, 8, iova, 0));
	REFUSED(ibv_reg_mr_iova(s.pd, s.buffer, 8, iova + 1, 0), EINVAL);
	REFUSED(ibv_reg_mr(s.pd, s.buffer, 8, IBV_ACCESS_REMOTE_WRITE), EINVAL);
	REFUSED(ibv_reg_mr(s.pd, s.buffer, 8, IBV_ACCESS_REMOTE_ATOMIC), EINVAL);
	REFUSED(ibv_reg_mr(s.pd, s.buffer, 8, 1 << 15), EINVAL);
}

/* `check` must hold while the object's handle is wrong. */
#define GARBLED(object, check) do { (object)->handle ^= 0xdead; CHECK(check); (object)->handle ^= 0xdead; } while (0)

void a_garbled_handle_names_no_object(void)
{
	struct ibv_ah_attr path = { .dlid = 1, .port_num = 1 };
	struct ibv_qp_attr attr = { .qp_state = IBV_QPS_RESET };
	union ibv_gid group = { .raw = { 0xff } };
	struct ibv_srq_attr limit = { 0 };
	struct side s;

	make_side(&s, IBV_QPT_UD, true);
	struct ibv_qp_init_attr init = { .send_cq = s.cq, .recv_cq = s.cq, .srq = s.srq, .qp_type = IBV_QPT_RC };
	struct ibv_ah *ah = ibv_create_ah(s.pd, &path);
	struct ibv_mw *mw = ibv_alloc_mw(s.pd, IBV_MW_TYPE_1);

	GARBLED(s.pd, !ibv_reg_mr(s.pd, s.buffer, 1, 0) && errno == ENOENT && !ibv_create_ah(s.pd, &path));
	GARBLED(s.pd, !ibv_alloc_mw(s.pd, IBV_MW_TYPE_1) && !ibv_create_qp(s.pd, &init));
	GARBLED(s.pd, !ibv_create_srq(s.pd, &(struct ibv_srq_init_attr){ .attr = { 1, 1, 0 } }));
	GARBLED(s.cq, !ibv_create_qp(s.pd, &init) && errno == ENOENT);
	GARBLED(s.srq, !ibv_create_qp(s.pd, &init) && errno == ENOENT);
	GARBLED(s.srq, ibv_query_srq(s.srq, &limit) == ENOENT && ibv_modify_srq(s.srq, &limit, IBV_SRQ_LIMIT) == ENOENT);
	GARBLED(s.qp, ibv_modify_qp(s.qp, &attr, IBV_QP_STATE) == ENOENT && ibv_query_qp(s.qp, &attr, 0, &init) == ENOENT);
	GARBLED(s.qp, ibv_attach_mcast(s.qp, &group, 0xc001) == ENOENT && ibv_destroy_qp(s.qp) == ENOENT);
	GARBLED(ah, ibv_destroy_ah(ah) == ENOENT);
	GARBLED(mw, ibv_dealloc_mw(mw) == ENOENT);
	GARBLED(s.mr, ibv_dereg_mr(s.mr) == ENOENT);
	GARBLED(s.srq, ibv_destroy_srq(s.srq) == ENOENT);
	GARBLED(s.cq, ibv_destroy_cq(s.cq) == ENOENT);
	GARBLED(s.pd, ibv_dealloc_pd(s.pd) == ENOENT);
	CHECK(!ibv_destroy_ah(ah) && !ibv_dealloc_mw(mw));
	free_side(&s);
}

/* The change `attr` must fail with `code` if `member` has `value`. */
#define SPOILT(member, value, mask, code) do { \
	struct ibv_qp_attr spoilt = attr; \
	spoilt.member = value; \
	CHECK(ibv_modify_qp(s.qp, &spoilt, mask) == code); \
} while (0)

void a_path_must_name_the_queue_pairs_port(void)
{
	const int to_init = IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS;
	const int to_rtr = IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN | IBV_QP_ALT_PATH;
	struct ibv_qp_attr attr = {
		.qp_state = IBV_QPS_INIT, .port_num = 1, .path_mtu = IBV_MTU_1024, .alt_port_num = 2,
		.ah_attr = { .dlid = 9, .port_num = 1, .is_global = 1 }, .alt_ah_attr = { .dlid = 9, .port_num = 2 },
	};
	struct side s;

	make_side(&s, IBV_QPT_UC, false);
	SPOILT(port_num, 0, to_init, EINVAL);
	SPOILT(port_num, 3, to_init, EINVAL);
	SPOILT(pkey_index, 16, to_init, EINVAL);
	CHECK(ibv_modify_qp(s.qp, &attr, to_init | 1 << 22) == EOPNOTSUPP && !ibv_modify_qp(s.qp, &attr, to_init));
	attr.qp_state = IBV_QPS_RTR;
	SPOILT(ah_attr.port_num, 0, to_rtr, EINVAL);
	SPOILT(ah_attr.port_num, 2, to_rtr, EINVAL);
	SPOILT(ah_attr.grh.sgid_index, 1, to_rtr, EINVAL);
	SPOILT(alt_port_num, 1, to_rtr, EINVAL);
	SPOILT(alt_ah_attr.port_num, 0, to_rtr, EINVAL);
	SPOILT(path_mtu, 6, to_rtr, EINVAL);
	CHECK(!ibv_modify_qp(s.qp, &attr, to_rtr));
	REFUSED(ibv_create_ah(s.pd, &(struct ibv_ah_attr){ .dlid = 9 }), EINVAL);
}

void a_controlled_qkey_needs_privilege(void)
{
	struct ibv_qp_attr attr = { .qkey = 0x7fffffff };
	struct side s;

	make_side(&s, IBV_QPT_UD, false);
	connect_side(&s, 0, 0);
	SPOILT(qkey, 0x80010000, IBV_QP_QKEY, EPERM);
	CHECK(!ibv_modify_qp(s.qp, &attr, IBV_QP_QKEY));
}

void only_a_ud_queue_pair_joins_and_only_a_multicast_group(void)
{
	union ibv_gid group = { .raw = { 0xff } }, unicast = { .raw = { 0xfe } };
	struct side rc, ud;

	make_side(&rc, IBV_QPT_RC, false);
	make_side(&ud, IBV_QPT_UD, false);
	CHECK(ibv_attach_mcast(rc.qp, &group, 0xc001) == EINVAL && ibv_attach_mcast(ud.qp, &unicast, 0xc001) == EINVAL);
	CHECK(ibv_attach_mcast(ud.qp, &group, 0xbfff) == EINVAL && ibv_attach_mcast(ud.qp, &group, 0xffff) == EINVAL);
	CHECK(ibv_detach_mcast(ud.qp, &group, 0xc001) == EINVAL && !ibv_attach_mcast(ud.qp, &group, 0xc001));
}

void unknown_types_vectors_and_masks_are_invalid(void)
{
	struct ibv_device_attr_ex device;
	struct side s;

	make_side(&s, IBV_QPT_RC, false);
	struct ibv_qp_init_attr init = { .send_cq = s.cq, .recv_cq = s.cq, .qp_type = 1 };
	REFUSED(ibv_create_qp(s.pd, &init), EINVAL);
	REFUSED(ibv_alloc_mw(s.pd, 3), EINVAL);
	REFUSED(ibv_create_cq(s.context, 1, NULL, NULL, s.context->num_comp_vectors), EINVAL);
	CHECK(ibv_query_device_ex(s.context, &(struct ibv_query_device_ex_input){ 1 }, &device) == EINVAL);
	CHECK(ibv_start_poll(s.cq_ex, &(struct ibv_poll_cq_attr){ 1 }) == EINVAL);
}

/* The test reads the log. */
void common_errors(void)
{
	struct side a, b;

	make_pair(&a, &b, IBV_QPT_RC);
	REFUSED(ibv_reg_mr(a.pd, NULL, 8, 0), EFAULT);
	struct ibv_send_wr write = rdma(IBV_WR_RDMA_WRITE, b.buffer, b.mr->rkey);
	struct ibv_sge stale = sge_of(a.mr, 0, 8);
	stale.lkey++;
	write.wr_id = 0x77;
	CHECK(run(&a, write, stale) == IBV_WC_LOC_PROT_ERR);

	make_pair(&a, &b, IBV_QPT_RC);
	CHECK(run(&a, rdma(IBV_WR_RDMA_WRITE, b.buffer + BUFFER, b.mr->rkey), sge_of(a.mr, 0, 8)) == IBV_WC_REM_ACCESS_ERR);
}
