/*
 * checked OPERATIONS ROUNDS BYTES [SERVER]
 *
 * Moves data over an RDMA CM connection and checks every byte. Without SERVER it is the server. OPERATIONS has
 * any of the letters s (send), w (write), r (read) and a (atomics).
 */
#include <rdma/rdma_verbs.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define CHECK(condition) \
	do { \
		if (!(condition)) { \
			fprintf(stderr, "line %d: %s: %m\n", __LINE__, #condition); \
			exit(1); \
		} \
	} while (0)

struct place {
	uint64_t address;
	uint32_t key;
};

static struct rdma_cm_id *id;
static struct ibv_mr *mr;
static struct place remote;
static size_t words;
/* `data` is for one-sided operations and sends, and `inbox` takes each message. */
static uint64_t *data, *inbox;

static uint64_t pattern(uint64_t seed, size_t index)
{
	return (seed << 32 | index) * 0x9e3779b97f4a7c15;
}

static void fill(uint64_t seed)
{
	for (size_t index = 0; index < words; index++)
		data[index] = pattern(seed, index);
}

static void verify(const uint64_t *buffer, uint64_t seed)
{
	for (size_t index = 0; index < words; index++)
		CHECK(buffer[index] == pattern(seed, index));
}

static void complete(int (*wait)(struct rdma_cm_id *, struct ibv_wc *))
{
	struct ibv_wc wc;

	CHECK(wait(id, &wc) == 1);
	if (wc.status)
		fprintf(stderr, "%s\n", ibv_wc_status_str(wc.status));
	CHECK(wc.status == IBV_WC_SUCCESS);
}

static void post(enum ibv_wr_opcode opcode, size_t length, uint64_t operand, uint64_t swap)
{
	struct ibv_sge sge = {(uintptr_t)data, length, mr->lkey};
	struct ibv_send_wr *bad, wr = {.opcode = opcode, .sg_list = &sge, .num_sge = length > 0};

	if (opcode == IBV_WR_ATOMIC_FETCH_AND_ADD || opcode == IBV_WR_ATOMIC_CMP_AND_SWP) {
		wr.wr.atomic.remote_addr = remote.address;
		wr.wr.atomic.rkey = remote.key;
		wr.wr.atomic.compare_add = operand;
		wr.wr.atomic.swap = swap;
	} else {
		wr.wr.rdma.remote_addr = remote.address;
		wr.wr.rdma.rkey = remote.key;
	}
	CHECK(!ibv_post_send(id->qp, &wr, &bad));
	complete(rdma_get_send_comp);
}

/* The two sides take turns, so one receive is always enough. */
static void await_turn(void)
{
	complete(rdma_get_recv_comp);
	CHECK(!rdma_post_recv(id, NULL, inbox, 8 * words, mr));
}

static void as_client(char operation, uint64_t seed)
{
	fill(operation == 'r' ? 0 : seed);
	if (operation == 'w')
		post(IBV_WR_RDMA_WRITE, 8 * words, 0, 0);
	post(IBV_WR_SEND, operation == 's' ? 8 * words : 0, 0, 0);
	await_turn();
	if (operation == 'r') {
		post(IBV_WR_RDMA_READ, 8 * words, 0, 0);
		verify(data, seed);
	}
	for (uint64_t step = 0, value = pattern(seed, 0); operation == 'a' && step < 20; step++) {
		post(IBV_WR_ATOMIC_FETCH_AND_ADD, 8, step + 255, 0);
		CHECK(data[0] == value);
		value += step + 255;
		post(IBV_WR_ATOMIC_CMP_AND_SWP, 8, value, ~value);
		CHECK(data[0] == value);
		value = ~value;
	}
}

static void as_server(char operation, uint64_t seed)
{
	await_turn();
	if (operation == 's' || operation == 'w')
		verify(operation == 's' ? inbox : data, seed);
	else
		fill(seed);
	post(IBV_WR_SEND, 0, 0, 0);
}

static void connect_to(const char *server)
{
	struct rdma_addrinfo *address, hints = {.ai_port_space = RDMA_PS_TCP, .ai_flags = server ? 0 : RAI_PASSIVE};
	struct ibv_qp_init_attr queues = {.cap = {2, 2, 1, 1, 0}, .sq_sig_all = 1};
	struct rdma_conn_param terms = {
		.responder_resources = 4, .initiator_depth = 4, .retry_count = 7, .rnr_retry_count = 7,
	};
	struct place own;
	uint8_t timeout;

	CHECK(!rdma_getaddrinfo(server ? server : "::", "7471", &hints, &address));
	CHECK(!rdma_create_ep(&id, address, NULL, &queues));
	if (!server) {
		struct rdma_cm_id *listener = id;

		CHECK(!rdma_listen(listener, 1) && !rdma_get_request(listener, &id));
	}
	/* Ours starts at 67 ms and backs off. Soft-RoCE does not back off, and needs 0.54 s to outlast a stalled host. */
	timeout = strncmp(ibv_get_device_name(id->verbs->device), "rxe", 3) ? 14 : 17;
	CHECK(!rdma_set_option(id, RDMA_OPTION_ID, RDMA_OPTION_ID_ACK_TIMEOUT, &timeout, 1));
	CHECK(data = calloc(2 * words, 8));
	inbox = data + words;
	CHECK(mr = ibv_reg_mr(id->pd, data, 16 * words, IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE |
				      IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_ATOMIC));
	CHECK(!rdma_post_recv(id, NULL, inbox, 8 * words, mr));
	own = (struct place){(uintptr_t)data, mr->rkey};
	terms.private_data = &own;
	terms.private_data_len = sizeof(own);
	CHECK(!(server ? rdma_connect : rdma_accept)(id, &terms));
	if (server)
		memcpy(&remote, id->event->param.conn.private_data, sizeof(remote));
}

int main(int argc, char **argv)
{
	CHECK(argc == 4 || argc == 5);
	const char *server = argv[4];
	uint64_t seed = 0;

	words = strtoul(argv[3], NULL, 0) / 8;
	connect_to(server);
	for (int round = atoi(argv[2]); round > 0; round--)
		for (const char *operation = argv[1]; *operation; operation++)
			(server ? as_client : as_server)(*operation, ++seed);
	/*
	 * Each side must stay to repeat any ACK that is lost. So the server leaves last, and its last send, whose
	 * completion it does not need, tells the client that all its others are complete.
	 */
	if (server) {
		post(IBV_WR_SEND, 0, 0, 0);
		await_turn();
		CHECK(!rdma_disconnect(id));
	} else {
		struct ibv_send_wr *bad, last = {.opcode = IBV_WR_SEND};
		struct rdma_cm_event *event;

		complete(rdma_get_recv_comp);
		CHECK(!ibv_post_send(id->qp, &last, &bad));
		CHECK(!rdma_get_cm_event(id->channel, &event) && event->event == RDMA_CM_EVENT_DISCONNECTED);
	}
	printf("%lu operations were right\n", seed);
	return 0;
}
