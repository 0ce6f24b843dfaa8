/*
 * An RC ping-pong in which every byte is checked: rally [SERVER]
 *
 * The client names the server, and goes on until /stop exists. The connection allows 4 ms for an
 * answer and no retry, so one lost packet ends it. Each side waits for interrupts.
 */
#define BYTES 200000
#define TIMEOUT 10
#define RETRIES 0

#include "connection.h"

#define MESSAGE (BYTES / 2)

static uint64_t *const outgoing = buffer, *const incoming = buffer + MESSAGE / 8;

static void post_receive(void)
{
	struct ibv_sge sge = { (uintptr_t)incoming, MESSAGE, mr->lkey };
	struct ibv_recv_wr *refused, request = { .sg_list = &sge, .num_sge = 1 };

	must(ibv_post_recv(qp, &request, &refused) == 0);
}

/* With no bytes, it ends the rally. */
static void post_send(uint64_t seed, uint32_t bytes)
{
	struct ibv_sge sge = { (uintptr_t)outgoing, bytes, mr->lkey };
	struct ibv_send_wr *refused, request = {
		.sg_list = &sge, .num_sge = bytes > 0, .opcode = IBV_WR_SEND, .send_flags = IBV_SEND_SIGNALED,
	};

	fill(outgoing, bytes, &seed);
	must(ibv_post_send(qp, &request, &refused) == 0);
}

static struct ibv_wc next_completion(void)
{
	struct ibv_wc completion;
	struct ibv_cq *signalled;
	void *cq_context;

	for (;;) {
		must(ibv_req_notify_cq(cq, 0) == 0);
		if (ibv_poll_cq(cq, 1, &completion) == 1)
			break;
		must(ibv_get_cq_event(channel, &signalled, &cq_context) == 0);
		ibv_ack_cq_events(signalled, 1);
	}
	if (completion.status != IBV_WC_SUCCESS)
		errx(1, "a completion has status %d", completion.status);
	return completion;
}

/* Takes `count` completions, of which one is a receive. Says whether the rally goes on. */
static bool receive(uint64_t seed, int count)
{
	static uint64_t expected[MESSAGE / 8];
	uint32_t bytes = 0;

	while (count--) {
		struct ibv_wc completion = next_completion();

		if (completion.opcode & IBV_WC_RECV)
			bytes = completion.byte_len;
	}
	fill(expected, MESSAGE, &seed);
	must(bytes == 0 || (bytes == MESSAGE && memcmp(incoming, expected, MESSAGE) == 0));
	post_receive();
	return bytes > 0;
}

int main(int argc, char **argv)
{
	bool client = argc > 1;
	int stream = client ? tcp_connect(argv[1]) : tcp_accept();
	struct endpoint own = open_endpoint(), peer;
	uint64_t round = 0;

	exchange(stream, &own, &peer);
	connect_to(&peer);
	post_receive();
	exchange(stream, &own, &peer);
	if (client) {
		for (; access("/stop", F_OK) != 0; round++) {
			post_send(2 * round, MESSAGE);
			must(receive(2 * round + 1, 2));
		}
		post_send(0, 0);
		next_completion();
	} else {
		for (; receive(2 * round, round ? 2 : 1); round++)
			post_send(2 * round + 1, MESSAGE);
	}
	exchange(stream, &own, &peer);
	printf("%lu rounds\n", round);
	return 0;
}
