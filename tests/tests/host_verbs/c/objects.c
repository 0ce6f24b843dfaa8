#include <fcntl.h>
#include <sys/wait.h>

#include "rig.h"

void unsupported_verbs_fail_with_their_errno(void)
{
	struct side s;

	make_side(&s, IBV_QPT_RC, false);
	struct ibv_qp_init_attr raw = { .send_cq = s.cq, .recv_cq = s.cq, .qp_type = IBV_QPT_RAW_PACKET };
	struct ibv_cq_init_attr_ex timed = { .cqe = 1, .wc_flags = IBV_WC_EX_WITH_COMPLETION_TIMESTAMP };
	REFUSED(ibv_create_qp(s.pd, &raw), EOPNOTSUPP);
	REFUSED(ibv_create_cq_ex(s.context, &timed), EOPNOTSUPP);
	REFUSED(ibv_reg_dmabuf_mr(s.pd, 0, 1, 0, 0, 0), EOPNOTSUPP);
	REFUSED(ibv_import_pd(s.context, s.pd->handle), EOPNOTSUPP);
	REFUSED(ibv_open_xrcd(s.context, &(struct ibv_xrcd_init_attr){ 0 }), EOPNOTSUPP);
	REFUSED(ibv_alloc_dm(s.context, &(struct ibv_alloc_dm_attr){ 0 }), EOPNOTSUPP);
	CHECK(ibv_query_ece(s.qp, &(struct ibv_ece){ 0 }) == EOPNOTSUPP);
}

void an_object_in_use_is_busy(void)
{
	struct side s;

	make_side(&s, IBV_QPT_RC, true);
	CHECK(ibv_destroy_srq(s.srq) == EBUSY && ibv_destroy_cq(s.cq) == EBUSY && !ibv_destroy_qp(s.qp));
	CHECK(ibv_destroy_comp_channel(s.channel) == EBUSY && !ibv_destroy_cq(s.cq));
	CHECK(!ibv_destroy_comp_channel(s.channel) && !ibv_destroy_srq(s.srq));
	CHECK(ibv_dealloc_pd(s.pd) == EBUSY && !ibv_dereg_mr(s.mr) && !ibv_dealloc_pd(s.pd));
	CHECK(!ibv_close_device(s.context));
}

void closing_a_context_frees_what_it_holds(void)
{
	struct side a, b;

	make_pair(&a, &b, IBV_QPT_RC);
	struct ibv_send_wr write = rdma(IBV_WR_RDMA_WRITE, b.buffer, b.mr->rkey);
	int descriptor = b.channel->fd;
	CHECK(!ibv_close_device(b.context) && fcntl(descriptor, F_GETFD) == -1);
	CHECK(run(&a, write, sge_of(a.mr, 0, 1)) == IBV_WC_RETRY_EXC_ERR);
}

void the_granted_capacity_can_be_asked_for_again(void)
{
	struct ibv_device_attr limits;
	struct side s;

	make_side(&s, IBV_QPT_RC, false);
	CHECK(!ibv_query_device(s.context, &limits));
	uint32_t depth = limits.max_qp_wr, sges = limits.max_sge;
	struct ibv_qp_cap wishes[] = { { 0 }, { depth, depth, 1, 1, 0 }, { 1, 1, sges, sges, 1024 } };
	for (int index = 0; index < 9; index++) {
		struct ibv_qp_init_attr init = {
			.send_cq = s.cq, .recv_cq = s.cq, .cap = wishes[index / 3], .qp_type = IBV_QPT_RC + index % 3,
		};
		for (int round = 0; round < 2; round++) {
			struct ibv_qp_cap wish = init.cap;
			struct ibv_qp *qp = ibv_create_qp(s.pd, &init);
			CHECK(qp && !ibv_qp_to_qp_ex(qp) && !ibv_destroy_qp(qp));
			CHECK(init.cap.max_send_wr >= wish.max_send_wr && init.cap.max_recv_wr >= wish.max_recv_wr);
			CHECK(init.cap.max_send_sge >= wish.max_send_sge && init.cap.max_inline_data >= wish.max_inline_data);
		}
	}
}

void missing_attributes(void)
{
	struct ibv_qp_attr attr = { .qp_state = IBV_QPS_INIT, .port_num = 1 };
	struct side s;

	make_side(&s, IBV_QPT_RC, false);
	CHECK(ibv_modify_qp(s.qp, &attr, IBV_QP_STATE | IBV_QP_PORT) == EINVAL);
	attr.qp_state = 99;
	CHECK(ibv_modify_qp(s.qp, &attr, IBV_QP_STATE) == EINVAL && s.qp->state == IBV_QPS_RESET);
}

void a_forked_child_gets_its_own_adapter(void)
{
	struct side a, b;
	int status;

	make_pair(&a, &b, IBV_QPT_RC);
	receive(&b, 3);
	if (!fork()) {
		struct side c, d;
		CHECK(ibv_destroy_qp(b.qp) == EACCES && !ibv_close_device(b.context));
		make_pair(&c, &d, IBV_QPT_RC);
		strcpy(c.buffer, "child");
		CHECK(c.lid != a.lid && !run(&c, rdma(IBV_WR_RDMA_WRITE, d.buffer, d.mr->rkey), sge_of(c.mr, 0, 6)));
		_exit(strcmp(d.buffer, "child"));
	}
	CHECK(wait(&status) > 0 && status == 0);
	strcpy(a.buffer, "parent");
	CHECK(!run(&a, (struct ibv_send_wr){ .opcode = IBV_WR_SEND }, sge_of(a.mr, 0, 7)));
	CHECK(next_completion(&b).wr_id == 3 && !strcmp(b.buffer, "parent"));
}
