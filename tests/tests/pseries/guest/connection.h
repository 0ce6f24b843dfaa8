/* One RC connection through libibverbs, with a registered buffer. Define BYTES, TIMEOUT and RETRIES first. */
#pragma once

#include <infiniband/verbs.h>

#include "common.h"

#define RIGHTS (IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE)

struct endpoint {
	uint64_t address;
	uint32_t rkey, qpn, lid;
};

/* The buffer starts inside a page. */
static uint64_t storage[BYTES / 8 + 3] __attribute__((aligned(65536))), *const buffer = storage + 3;
static struct ibv_context *context;
static struct ibv_comp_channel *channel;
static struct ibv_pd *pd;
static struct ibv_mr *mr;
static struct ibv_cq *cq;
static struct ibv_qp *qp;

static struct endpoint open_endpoint(void)
{
	struct ibv_device **devices = ibv_get_device_list(NULL);
	struct ibv_qp_init_attr shape = { .cap = { 4, 4, 1, 1 }, .qp_type = IBV_QPT_RC };
	struct ibv_port_attr port;

	must(devices && devices[0] && (context = ibv_open_device(devices[0])));
	must(ibv_query_port(context, 1, &port) == 0);
	must(channel = ibv_create_comp_channel(context));
	must(pd = ibv_alloc_pd(context));
	must(mr = ibv_reg_mr(pd, buffer, BYTES, RIGHTS));
	must(shape.send_cq = shape.recv_cq = cq = ibv_create_cq(context, 8, NULL, channel, 0));
	must(qp = ibv_create_qp(pd, &shape));
	return (struct endpoint){ (uintptr_t)buffer, mr->rkey, qp->qp_num, port.lid };
}

static void connect_to(const struct endpoint *peer)
{
	struct ibv_qp_attr attr = {
		.port_num = 1, .qp_access_flags = RIGHTS, .path_mtu = IBV_MTU_2048, .dest_qp_num = peer->qpn,
		.ah_attr = { .dlid = peer->lid, .port_num = 1 }, .max_dest_rd_atomic = 1, .max_rd_atomic = 1,
		.min_rnr_timer = 12, .timeout = TIMEOUT, .retry_cnt = RETRIES, .rnr_retry = 7,
	};

	attr.qp_state = IBV_QPS_INIT;
	must(ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS) == 0);
	attr.qp_state = IBV_QPS_RTR;
	must(ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN |
			   IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER) == 0);
	attr.qp_state = IBV_QPS_RTS;
	must(ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY |
			   IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC) == 0);
}

static void exchange(int stream, const struct endpoint *own, struct endpoint *peer)
{
	must(send(stream, own, sizeof(*own), 0) == sizeof(*own));
	must(recv(stream, peer, sizeof(*peer), MSG_WAITALL) == sizeof(*peer));
}
