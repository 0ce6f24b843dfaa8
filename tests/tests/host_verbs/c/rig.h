/* What the scenarios share. They use nothing but libibverbs. */
#pragma once

#include <errno.h>
#include <infiniband/verbs.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define CHECK(condition) do { \
	if (!(condition)) { \
		fprintf(stderr, "%s:%d: %s (errno %d)\n", __FILE__, __LINE__, #condition, errno); \
		_exit(1); \
	} \
} while (0)

/* For a call that fails with NULL. */
#define REFUSED(call, code) do { errno = 0; CHECK(!(call) && errno == (code)); } while (0)

#define ALL_ACCESS (IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ | \
		    IBV_ACCESS_REMOTE_ATOMIC | IBV_ACCESS_MW_BIND)
#define QKEY 0x1234
#define BUFFER 4096
#define GRH sizeof(struct ibv_grh)

/* One end of a connection, in a context of its own. */
struct side {
	struct ibv_context *context;
	struct ibv_pd *pd;
	struct ibv_comp_channel *channel;
	struct ibv_cq_ex *cq_ex;
	struct ibv_cq *cq;
	struct ibv_srq *srq;
	struct ibv_qp *qp;
	struct ibv_mr *mr;
	char *buffer;
	uint16_t lid;
	enum ibv_mtu mtu;
};

struct ibv_context *open_device(void);
void make_side(struct side *side, enum ibv_qp_type type, bool shared_receives);
void free_side(struct side *side);
void connect_side(struct side *side, uint16_t lid, uint32_t qp_num);
void make_pair(struct side *a, struct side *b, enum ibv_qp_type type);
struct ibv_sge sge_of(struct ibv_mr *mr, size_t offset, uint32_t length);
void receive(struct side *side, uint64_t id);
struct ibv_wc next_completion(struct side *side);
/* Posts one signalled request and waits for it. */
enum ibv_wc_status run(struct side *side, struct ibv_send_wr wr, struct ibv_sge sge);
struct ibv_send_wr rdma(enum ibv_wr_opcode opcode, const void *address, uint32_t rkey);
/* Takes and acknowledges asynchronous events up to one of this type. */
struct ibv_async_event await_event(struct side *side, enum ibv_event_type type);
void *map_pages(size_t size, int sharing);
/* Another RC queue pair, with one scatter entry. */
struct ibv_qp *make_qp(struct side *side, uint32_t depth);
/* Memory that children share. It starts with a barrier for `count` processes. */
void *map_meeting(size_t size, int count);
