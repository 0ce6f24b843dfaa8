/* What the cases share. They use nothing but libibverbs, and state what they see without judging it. */
#pragma once

#include <errno.h>
#include <infiniband/verbs.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define REMOTE (IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_ATOMIC)
#define ALL_ACCESS (IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_MW_BIND | REMOTE)
#define QKEY 0x1234
#define BUFFER 16384
#define DEPTH 32
#define RECEIVES 1024
/* Only a case that has gone wrong waits this long. */
#define PATIENCE_MS 20000
#define GRH sizeof(struct ibv_grh)

/* Defines a case. Each runs in a process of its own, with a fresh context and protection domain. */
#define CASE(name) \
	static void name(void); \
	static __attribute__((constructor)) void add_##name(void) { add_case(#name, name); } \
	static void name(void)
void add_case(const char *name, void (*run)(void));

extern struct ibv_context *context;
extern struct ibv_pd *pd;
extern struct ibv_device_attr limits;

/* Each of these prints one line of the transcript. */
void say(const char *what, const char *format, ...) __attribute__((format(printf, 2, 3)));
void say_whether(const char *what, bool holds);
/* For a verb that returns an errno, or a negative number with errno set. */
void say_code(const char *what, int code);
/* For a verb that returns an object. */
#define say_made(what, call) (errno = 0, say_code(what, (call) ? 0 : -1))

/* A step that the rest of the case needs. If it fails, the case says so and ends. */
#define NEED(condition) do { \
	if (!(condition)) { \
		say("stopped at", "%s", #condition); \
		exit(0); \
	} \
} while (0)

/* One end of a connection. */
struct side {
	struct ibv_comp_channel *channel;
	struct ibv_cq_ex *cq_ex;
	struct ibv_cq *cq;
	struct ibv_srq *srq;
	struct ibv_qp *qp;
	struct ibv_mr *mr;
	char *buffer;
};

extern struct side a, b;

/* A path to the port itself, by LID or by GID as its link layer needs. */
struct ibv_ah_attr loopback(bool global);
/* If the side already has a shared receive queue or a completion queue, its queue pair uses that. */
void make_side(struct side *side, enum ibv_qp_type type);
struct ibv_qp_attr connection_to(const struct side *peer);
/* One step towards RTS, with the attributes that the step needs. */
int advance(struct side *side, struct ibv_qp_attr attr, enum ibv_qp_state state);
void connect_side(struct side *side, struct ibv_qp_attr attr);
int move(struct side *side, enum ibv_qp_state state);
/* Makes `a` and `b` anew, connected to each other. */
void make_pair(enum ibv_qp_type type);

struct ibv_sge piece(const struct side *side, size_t offset, uint32_t length);
struct ibv_send_wr request(enum ibv_wr_opcode opcode);
struct ibv_send_wr remote(enum ibv_wr_opcode opcode, const void *address, uint32_t rkey);
struct ibv_send_wr datagram_to(const struct side *peer, struct ibv_ah_attr path);
int post(struct side *side, struct ibv_send_wr wr, struct ibv_sge sge);
int receive(struct side *side, uint64_t id, uint32_t length);

/* Waits for a completion. The case ends if none comes. */
struct ibv_wc completion(struct side *side);
struct ibv_wc say_completion(const char *what, struct side *side);
/* Posts a request, and says why it was refused or how it completed. */
void say_outcome(const char *what, struct side *side, struct ibv_send_wr wr, struct ibv_sge sge);
void say_state(const char *what, struct side *side);
void say_event(const char *what);
bool is_readable(int descriptor, int milliseconds);
