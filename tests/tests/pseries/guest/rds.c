/* RDS traffic: messages, and RDMA to a window that the kernel maps with an FMR. */
#include "common.h"

#include <linux/rds.h>

#define MESSAGE 40000
#define WINDOW (64 << 10)
#define AS_U64(pointer) ((uintptr_t)(pointer))

/*
 * With 64 KiB pages, Linux 4.4 reads the peer's congestion map from the wrong fragment, which may hold
 * an old message. So every fragment starts with 64 clear bits, and the ports are among those.
 */
#define FRAGMENT 4096
#define SERVER_PORT 1
#define FIRST_CLIENT_PORT 2
#define CLIENT_PORTS 62

struct answer {
	uint64_t clear, message_sum, window_sum;
	rds_rdma_cookie_t cookie;
};

static struct sockaddr_in endpoint(const char *ip, uint16_t port)
{
	struct sockaddr_in place = address(ip);

	place.sin_port = htons(port);
	return place;
}

/* Takes a free one of `count` ports. The search starts by process ID, so that a late answer seldom reaches the next client. */
static int bound_socket(const char *ip, uint16_t first, int count)
{
	int rds = socket(AF_RDS, SOCK_SEQPACKET, 0);

	for (int tried = 1;; tried++) {
		struct sockaddr_in own = endpoint(ip, first + (getpid() + tried) % count);

		if (bind(rds, (void *)&own, sizeof(own)) == 0)
			return rds;
		must(errno == EADDRINUSE && tried < count);
	}
}

/* rds-serve OWN: answers each message, and maps the window afresh for each long one. */
void rds_serve(char **args)
{
	static uint64_t message[MESSAGE / 8], window[WINDOW / 8];
	struct answer answer = { 0 };
	struct rds_get_mr_args map = { { AS_U64(window), WINDOW }, AS_U64(&answer.cookie), RDS_RDMA_READWRITE };
	int rds = bound_socket(args[0], SERVER_PORT, 1);

	puts("serving");
	for (;;) {
		struct sockaddr_in peer;
		socklen_t size = sizeof(peer);
		ssize_t got = recvfrom(rds, message, MESSAGE, 0, (void *)&peer, &size);
		struct rds_free_mr_args unmap = { answer.cookie, RDS_RDMA_INVALIDATE };

		must(got >= 0);
		if (got < MESSAGE)
			continue;
		if (answer.cookie)
			must(setsockopt(rds, SOL_RDS, RDS_FREE_MR, &unmap, sizeof(unmap)) == 0);
		must(setsockopt(rds, SOL_RDS, RDS_GET_MR, &map, sizeof(map)) == 0);
		answer.message_sum = checksum(0, message, got);
		answer.window_sum = checksum(0, window, WINDOW);
		must(sendto(rds, &answer, sizeof(answer), 0, (void *)&peer, sizeof(peer)) > 0);
	}
}

static struct answer ask(int rds, struct sockaddr_in *peer)
{
	static uint64_t message[MESSAGE / 8];
	uint64_t state = getpid();
	struct answer answer;

	fill(message, MESSAGE, &state);
	for (int at = 0; at < MESSAGE; at += FRAGMENT)
		message[at / 8] = 0;
	must(sendto(rds, message, MESSAGE, 0, (void *)peer, sizeof(*peer)) == MESSAGE);
	must(recv(rds, &answer, sizeof(answer), 0) == sizeof(answer));
	must(answer.message_sum == checksum(0, message, MESSAGE));
	return answer;
}

/* rds-send OWN PEER */
void rds_send(char **args)
{
	struct sockaddr_in peer = endpoint(args[1], SERVER_PORT);

	ask(bound_socket(args[0], FIRST_CLIENT_PORT, CLIENT_PORTS), &peer);
}

/* Returns the status that RDS reports for one RDMA at the start of the window. */
static int transfer(int rds, struct sockaddr_in *peer, rds_rdma_cookie_t cookie, void *buffer, size_t bytes,
		    bool write)
{
	struct rds_iovec local = { AS_U64(buffer), bytes };
	struct rds_rdma_args rdma = {
		.cookie = cookie, .remote_vec = { 0, bytes }, .local_vec_addr = AS_U64(&local), .nr_local = 1,
		.flags = RDS_RDMA_NOTIFY_ME | RDS_RDMA_FENCE | (write ? RDS_RDMA_READWRITE : 0),
	};
	union {
		struct cmsghdr header;
		char space[CMSG_SPACE(sizeof(rdma))];
	} control = { .header = { CMSG_LEN(sizeof(rdma)), SOL_RDS, RDS_CMSG_RDMA_ARGS } };
	char note[8] = { 0 };
	struct iovec body = { note, sizeof(note) };
	struct msghdr message = { peer, sizeof(*peer), &body, 1, &control, sizeof(control) };
	struct rds_rdma_notify result;

	memcpy(CMSG_DATA(&control.header), &rdma, sizeof(rdma));
	must(sendmsg(rds, &message, 0) == sizeof(note));
	must(recvmsg(rds, &message, 0) == 0 && control.header.cmsg_type == RDS_CMSG_RDMA_STATUS);
	memcpy(&result, CMSG_DATA(&control.header), sizeof(result));
	return result.status;
}

/* rds-rdma OWN PEER good-key|bad-key */
void rds_rdma(char **args)
{
	static uint64_t written[WINDOW / 8], read_back[WINDOW / 8];
	struct sockaddr_in peer = endpoint(args[1], SERVER_PORT);
	int rds = bound_socket(args[0], FIRST_CLIENT_PORT, CLIENT_PORTS);
	struct answer before = ask(rds, &peer);
	uint64_t state = getpid();

	fill(written, WINDOW, &state);
	if (strcmp(args[2], "bad-key") == 0) {
		/* RDS reports the status of only the last work request, so this must fit in one. */
		must(transfer(rds, &peer, before.cookie ^ 0x5a5a5a5a, written, 512, true) == RDS_RDMA_REMOTE_ERROR);
		must(ask(rds, &peer).window_sum == before.window_sum);
		return;
	}
	must(transfer(rds, &peer, before.cookie, written, WINDOW, true) == RDS_RDMA_SUCCESS);
	must(transfer(rds, &peer, before.cookie, read_back, WINDOW, false) == RDS_RDMA_SUCCESS);
	must(memcmp(written, read_back, WINDOW) == 0);
	must(ask(rds, &peer).window_sum == checksum(0, written, WINDOW));
}
