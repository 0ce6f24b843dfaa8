/* Scenarios for RDMA CM, through the stock librdmacm. The argument names one. */
#include <arpa/inet.h>
#include <fcntl.h>
#include <infiniband/ib.h>
#include <poll.h>
#include <pthread.h>
#include <rdma/rdma_cma.h>
#include <rdma/rdma_verbs.h>
#include <signal.h>
#include <sys/epoll.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/time.h>
#include <sys/wait.h>

#include "rig.h"

#define PORT 7471
#define PATIENCE_MS 60000
#define FAILS(call, code) do { errno = 0; CHECK((call) == -1 && errno == (code)); } while (0)

static struct rdma_event_channel *channel;

static struct sockaddr *address(const char *text, uint16_t port)
{
	static struct sockaddr_storage recent[4];
	static unsigned next;
	struct sockaddr_storage *storage = memset(&recent[next++ % 4], 0, sizeof(*storage));
	struct sockaddr_in *v4 = (void *)storage;
	struct sockaddr_in6 *v6 = (void *)storage;

	storage->ss_family = strchr(text, ':') ? AF_INET6 : AF_INET;
	v4->sin_port = htons(port);
	CHECK(inet_pton(storage->ss_family, text, strchr(text, ':') ? (void *)&v6->sin6_addr : &v4->sin_addr) == 1);
	return (struct sockaddr *)storage;
}

static struct rdma_cm_id *new_id(enum rdma_port_space space)
{
	struct rdma_cm_id *id;

	CHECK(channel || (channel = rdma_create_event_channel()));
	CHECK(!rdma_create_id(channel, &id, NULL, space));
	return id;
}

/* The event is acknowledged, and a copy is given that lasts until the next. */
static struct rdma_cm_event *expect_on(struct rdma_event_channel *on, enum rdma_cm_event_type type)
{
	static struct rdma_cm_event copy;
	static char data[256];
	struct rdma_cm_event *event;

	CHECK(!rdma_get_cm_event(on, &event));
	if (event->event != type)
		fprintf(stderr, "%s, status %d\n", rdma_event_str(event->event), event->status);
	CHECK(event->event == type);
	copy = *event;
	if (copy.param.conn.private_data_len)
		copy.param.conn.private_data = memcpy(data, event->param.conn.private_data, copy.param.conn.private_data_len);
	CHECK(!rdma_ack_cm_event(event));
	return &copy;
}

#define EXPECT(type) expect_on(channel, RDMA_CM_EVENT_##type)

static bool is_readable(struct rdma_event_channel *which, int milliseconds)
{
	return poll(&(struct pollfd){ which->fd, POLLIN, 0 }, 1, milliseconds) == 1;
}

static struct rdma_cm_id *listener_at(enum rdma_port_space space, struct sockaddr *own)
{
	struct rdma_cm_id *id = new_id(space);

	CHECK(!rdma_bind_addr(id, own) && !rdma_listen(id, 8));
	return id;
}

static void give_qp(struct rdma_cm_id *id)
{
	struct ibv_qp_init_attr attr = { .cap = { 4, 4, 1, 1, 16 }, .qp_type = id->qp_type, .sq_sig_all = 1 };

	CHECK(!rdma_create_qp(id, NULL, &attr));
}

static struct rdma_cm_id *routed(struct rdma_cm_id *id, struct sockaddr *to)
{
	CHECK(!rdma_resolve_addr(id, NULL, to, PATIENCE_MS) && EXPECT(ADDR_RESOLVED));
	CHECK(!rdma_resolve_route(id, PATIENCE_MS) && EXPECT(ROUTE_RESOLVED));
	give_qp(id);
	return id;
}

static struct rdma_cm_id *requesting(const char *host, uint16_t port)
{
	struct rdma_cm_id *id = routed(new_id(RDMA_PS_TCP), address(host, port));

	CHECK(!rdma_connect(id, NULL));
	return id;
}

static struct rdma_cm_id *accepted(void)
{
	struct rdma_cm_id *id = EXPECT(CONNECT_REQUEST)->id;

	give_qp(id);
	CHECK(!rdma_accept(id, NULL));
	return id;
}

static void send_between(struct rdma_cm_id *from, struct rdma_cm_id *to)
{
	static char received[8];
	struct ibv_mr *mr = rdma_reg_msgs(to, memset(received, 0, 8), 8);
	struct ibv_wc wc;

	CHECK(mr && !rdma_post_recv(to, NULL, received, 8, mr));
	CHECK(!rdma_post_send(from, NULL, "arrived", 8, NULL, IBV_SEND_INLINE));
	CHECK(rdma_get_recv_comp(to, &wc) == 1 && !wc.status && !strcmp(received, "arrived"));
}

static void private_data_and_parameters(void)
{
	static const char longest[255] = "data";
	struct rdma_conn_param asked = { longest, 57, 1, 2, 1, 5, 6, 0, 0 }, given = { longest, 196, 2, 1, 0, 0, 3, 0, 0 };
	struct rdma_cm_id *listener = listener_at(RDMA_PS_TCP, address("0.0.0.0", PORT));
	struct rdma_cm_id *active = new_id(RDMA_PS_TCP), *passive;
	struct rdma_cm_event *event;
	struct ibv_qp_init_attr init;
	struct ibv_qp_attr attr;

	CHECK(!listener->verbs);
	CHECK(!rdma_set_option(active, RDMA_OPTION_ID, RDMA_OPTION_ID_ACK_TIMEOUT, &(uint8_t){ 19 }, 1));
	FAILS(rdma_set_option(active, RDMA_OPTION_ID, RDMA_OPTION_ID_TOS, &(int){ 1 }, sizeof(int)), EINVAL);
	FAILS(rdma_set_option(active, RDMA_OPTION_ID, 99, &(int){ 1 }, sizeof(int)), ENOSYS);
	routed(active, address("127.0.0.1", PORT));
	FAILS(rdma_connect(active, &asked), EINVAL);
	asked.private_data_len = 56;
	CHECK(!rdma_connect(active, &asked));

	event = EXPECT(CONNECT_REQUEST);
	passive = event->id;
	CHECK(event->listen_id == listener && event->param.conn.qp_num == active->qp->qp_num);
	CHECK(event->param.conn.private_data_len == 56 && !strcmp(event->param.conn.private_data, "data"));
	CHECK(event->param.conn.responder_resources == 2 && event->param.conn.initiator_depth == 1);
	CHECK(rdma_get_src_port(passive) == htons(PORT) && rdma_get_dst_port(passive) == rdma_get_src_port(active));
	give_qp(passive);
	CHECK(!rdma_accept(passive, &given));
	event = EXPECT(ESTABLISHED);
	CHECK(event->id == active && event->param.conn.private_data_len == 196);
	CHECK(!strcmp(event->param.conn.private_data, "data") && EXPECT(ESTABLISHED)->id == passive);

	CHECK(!ibv_query_qp(active->qp, &attr, IBV_QP_STATE | IBV_QP_TIMEOUT, &init));
	CHECK(attr.timeout == 19 && attr.retry_cnt == 5 && attr.rnr_retry == 3 && attr.max_rd_atomic == 2);
	send_between(active, passive);
	send_between(passive, active);
	FAILS(rdma_notify(passive, IBV_EVENT_COMM_EST), EISCONN);
	CHECK(!rdma_disconnect(active) && EXPECT(DISCONNECTED)->id == passive);
	CHECK(!rdma_disconnect(passive) && EXPECT(DISCONNECTED)->id == active);
	CHECK(EXPECT(TIMEWAIT_EXIT) && EXPECT(TIMEWAIT_EXIT));
}

static void rejections(void)
{
	struct rdma_cm_id *listener, *id;
	struct rdma_cm_event *event;

	requesting("127.0.0.1", PORT);
	CHECK(EXPECT(REJECTED)->status == 8);
	CHECK(!rdma_connect(routed(new_id(RDMA_PS_UDP), address("127.0.0.1", PORT)), NULL));
	CHECK(EXPECT(UNREACHABLE)->status == 1);

	listener = listener_at(RDMA_PS_TCP, address("0.0.0.0", PORT));
	requesting("::1", PORT);
	CHECK(EXPECT(REJECTED)->status == 8);
	id = requesting("127.0.0.1", PORT);
	CHECK(!rdma_reject(EXPECT(CONNECT_REQUEST)->id, "busy", 5));
	event = EXPECT(REJECTED);
	CHECK(event->id == id && event->status == 28 && !strcmp(event->param.conn.private_data, "busy"));

	/* A request that the program never saw goes with its listener. */
	requesting("127.0.0.1", PORT);
	CHECK(is_readable(channel, -1) && !rdma_destroy_id(listener));
	CHECK(EXPECT(REJECTED)->status == 28 && !is_readable(channel, 0));
}

static void addresses(void)
{
	struct rdma_cm_id *id = new_id(RDMA_PS_TCP), *active, *passive;
	struct sockaddr_ib ib = { .sib_family = AF_IB, .sib_pkey = 0xffff, .sib_sid_mask = ~0ULL };

	/* These belong to no machine, and with no guest nothing answers for them. */
	FAILS(rdma_bind_addr(id, address("203.0.113.9", PORT)), EADDRNOTAVAIL);
	CHECK(!rdma_resolve_addr(id, NULL, address("203.0.113.9", PORT), 100));
	CHECK(EXPECT(ADDR_ERROR)->status == -ETIMEDOUT);
	if (geteuid())
		FAILS(rdma_bind_addr(new_id(RDMA_PS_TCP), address("0.0.0.0", 80)), EACCES);

	listener_at(RDMA_PS_TCP, address("::", PORT));
	for (int v6 = 0; v6 < 2; v6++) {
		active = requesting(v6 ? "::1" : "127.1.2.3", PORT);
		passive = accepted();
		CHECK(rdma_get_peer_addr(passive)->sa_family == (v6 ? AF_INET6 : AF_INET));
		CHECK(!memcmp(rdma_get_local_addr(passive), rdma_get_peer_addr(active), v6 ? 24 : 8));
		CHECK(EXPECT(ESTABLISHED) && EXPECT(ESTABLISHED));
	}

	ib.sib_sid = htobe64(RDMA_PS_IB << 16 | PORT);
	CHECK(!ibv_query_gid(active->verbs, 2, 0, (union ibv_gid *)&ib.sib_addr));
	CHECK(listener_at(RDMA_PS_IB, (struct sockaddr *)&ib)->port_num == 2);
	active = routed(new_id(RDMA_PS_IB), (struct sockaddr *)&ib);
	CHECK(!rdma_connect(active, NULL));
	passive = accepted();
	CHECK(passive->port_num == 2 && EXPECT(ESTABLISHED) && EXPECT(ESTABLISHED));
	send_between(active, passive);
}

static void listen_in_child(void)
{
	channel = NULL;
	listener_at(RDMA_PS_TCP, address("0.0.0.0", PORT));
	raise(SIGSTOP);
	accepted();
	EXPECT(ESTABLISHED);
	raise(SIGKILL);
}

/* The port is the other process's until it dies, and its death ends the connection. */
static void ports_and_death(void)
{
	struct rdma_cm_id *id = new_id(RDMA_PS_TCP), *active, *sharers[2];
	pid_t child = fork();
	int status;

	if (!child)
		listen_in_child();
	CHECK(waitpid(child, &status, WUNTRACED) == child && WIFSTOPPED(status));
	FAILS(rdma_bind_addr(id, address("0.0.0.0", PORT)), EADDRINUSE);
	FAILS(rdma_bind_addr(id, address("127.0.0.1", PORT)), EADDRINUSE);
	CHECK(!rdma_bind_addr(new_id(RDMA_PS_UDP), address("0.0.0.0", PORT)));
	active = requesting("127.0.0.1", PORT);
	CHECK(!kill(child, SIGCONT) && EXPECT(ESTABLISHED) && EXPECT(DISCONNECTED)->id == active);
	CHECK(!rdma_bind_addr(id, address("0.0.0.0", PORT)) && !rdma_destroy_id(id));

	for (int i = 0; i < 2; i++) {
		sharers[i] = new_id(RDMA_PS_TCP);
		CHECK(!rdma_set_option(sharers[i], RDMA_OPTION_ID, RDMA_OPTION_ID_REUSEADDR, &(int){ 1 }, sizeof(int)));
		CHECK(!rdma_bind_addr(sharers[i], address("0.0.0.0", PORT)));
	}
	FAILS(rdma_listen(sharers[0], 1), EADDRINUSE);

	/* Closing a channel destroys its ids. */
	rdma_destroy_event_channel(channel);
	channel = NULL;
	listener_at(RDMA_PS_TCP, address("0.0.0.0", PORT));
}

static void *wait_for_ever(void *unused)
{
	EXPECT(ESTABLISHED);
	return unused;
}

static void channels(void)
{
	struct rdma_cm_id *id = new_id(RDMA_PS_TCP);
	struct rdma_event_channel *other = rdma_create_event_channel();
	struct epoll_event ready = { .events = EPOLLIN };
	int watcher = epoll_create1(0), number = other->fd, ends[2];
	struct rdma_cm_event *event;
	pthread_t waiter;
	struct stat node;
	void *ending;
	char byte;

	CHECK(!fstat(number, &node) && S_ISCHR(node.st_mode));
	CHECK(!pthread_create(&waiter, NULL, wait_for_ever, NULL) && !usleep(50000) && !pthread_cancel(waiter));
	CHECK(!pthread_join(waiter, &ending) && ending == PTHREAD_CANCELED);
	CHECK(!fcntl(number, F_SETFL, O_NONBLOCK) && !epoll_ctl(watcher, EPOLL_CTL_ADD, number, &ready));
	FAILS(rdma_get_cm_event(other, &event), EAGAIN);

	/* A waiting event moves with its id. */
	CHECK(!rdma_resolve_addr(id, NULL, address("127.0.0.1", PORT), PATIENCE_MS) && is_readable(channel, -1));
	CHECK(!rdma_migrate_id(id, other) && !is_readable(channel, 0) && epoll_wait(watcher, &ready, 1, 0) == 1);
	CHECK(expect_on(other, RDMA_CM_EVENT_ADDR_RESOLVED)->id == id && !epoll_wait(watcher, &ready, 1, 0));
	CHECK(!rdma_resolve_route(id, PATIENCE_MS) && epoll_wait(watcher, &ready, 1, -1) == 1);
	CHECK(!rdma_destroy_id(id) && !is_readable(other, 0));

	/* The descriptor's next owner is left alone. */
	CHECK(!pipe(ends));
	rdma_destroy_event_channel(other);
	CHECK(dup2(ends[1], number) == number && write(number, "x", 1) == 1 && read(ends[0], &byte, 1) == 1);
}

static volatile pid_t waiting_thread;

static void *take_one_event(void *unused)
{
	struct rdma_cm_event *event;

	waiting_thread = gettid();
	CHECK(!rdma_get_cm_event(channel, &event) && !rdma_ack_cm_event(event));
	return unused;
}

static bool is_in_recv(pid_t thread)
{
	char path[64];
	FILE *file;
	int call = -1;

	snprintf(path, sizeof(path), "/proc/self/task/%d/syscall", thread);
	CHECK((file = fopen(path, "r")));
	bool is_in_call = fscanf(file, "%d", &call) == 1;
	fclose(file);
	return is_in_call && call == SYS_recvfrom;
}

/* As rping does at its end. The waiting thread gets the event or goes on waiting, but gets no error. */
static void closing_under_a_waiter(void)
{
	for (int round = 0; round < 200; round++) {
		struct rdma_cm_id *id = new_id(RDMA_PS_TCP);
		pthread_t waiter;

		waiting_thread = 0;
		CHECK(!pthread_create(&waiter, NULL, take_one_event, NULL));
		while (!waiting_thread || !is_in_recv(waiting_thread))
			usleep(100);
		/* So that waking it does not preempt this thread. */
		CHECK(!pthread_setschedparam(waiter, SCHED_BATCH, &(struct sched_param){ 0 }));
		CHECK(!rdma_resolve_addr(id, NULL, address("127.0.0.1", PORT), PATIENCE_MS));
		CHECK(!rdma_destroy_id(id));
		rdma_destroy_event_channel(channel);
		usleep(1000);
		pthread_cancel(waiter);
		CHECK(!pthread_join(waiter, NULL));
		channel = NULL;
	}
}

static __thread bool closes_in_recv;

/* The library sleeps in `recv`, so this closes the channel when a wait has begun but has not yet slept. */
ssize_t recv(int socket, void *buffer, size_t length, int flags)
{
	if (closes_in_recv) {
		closes_in_recv = false;
		rdma_destroy_event_channel(channel);
		channel = NULL;
	}
	return recvfrom(socket, buffer, length, flags, NULL, NULL);
}

static void interrupt(int number)
{
	(void)number;
}

/* On Linux the call holds the channel open, so only a signal ends the wait. */
static void closing_as_a_wait_begins(void)
{
	struct rdma_cm_event *event;

	CHECK(!rdma_destroy_id(new_id(RDMA_PS_TCP)));
	CHECK(!sigaction(SIGALRM, &(struct sigaction){ .sa_handler = interrupt }, NULL));
	ualarm(50000, 50000);
	closes_in_recv = true;
	CHECK(rdma_get_cm_event(channel, &event) && errno == EINTR && !channel);
	ualarm(0, 0);
}

static void edge_triggered(void)
{
	struct rdma_cm_id *ids[] = { new_id(RDMA_PS_TCP), new_id(RDMA_PS_TCP) };
	struct epoll_event ready = { .events = EPOLLIN | EPOLLET };
	int watcher = epoll_create1(0);

	CHECK(!epoll_ctl(watcher, EPOLL_CTL_ADD, channel->fd, &ready));
	for (int i = 0; i < 2; i++) {
		CHECK(!rdma_resolve_addr(ids[i], NULL, address("127.0.0.1", PORT), PATIENCE_MS));
		CHECK(epoll_wait(watcher, &ready, 1, PATIENCE_MS) == 1);
	}
	CHECK(EXPECT(ADDR_RESOLVED) && EXPECT(ADDR_RESOLVED) && !is_readable(channel, 0));
}

static struct rdma_cm_id *signalled_id;
static volatile sig_atomic_t signals;

static void command_in_handler(int number)
{
	int before = errno;

	CHECK(!rdma_set_option(signalled_id, RDMA_OPTION_ID, RDMA_OPTION_ID_TOS, &(uint8_t){ number }, 1));
	signals++;
	errno = before;
}

static void signal_handler(void)
{
	struct rdma_cm_event *event;

	signalled_id = new_id(RDMA_PS_TCP);
	CHECK(!fcntl(channel->fd, F_SETFL, O_NONBLOCK) && signal(SIGPROF, command_in_handler) != SIG_ERR);
	CHECK(!setitimer(ITIMER_PROF, &(struct itimerval){ { 0, 1000 }, { 0, 1000 } }, NULL));
	while (signals < 50)
		FAILS(rdma_get_cm_event(channel, &event), EAGAIN);
}

/* More requests at once than a QP1 has send entries. */
static void many_at_once(void)
{
	enum { COUNT = 300 };
	struct rdma_cm_id *listener = new_id(RDMA_PS_TCP), *ids[COUNT];
	struct rdma_conn_param own = { .qp_num = 5 };
	struct rdma_cm_event *event;

	CHECK(!rdma_bind_addr(listener, address("0.0.0.0", PORT)) && !rdma_listen(listener, 0));
	for (int i = 0; i < COUNT; i++) {
		ids[i] = new_id(RDMA_PS_TCP);
		CHECK(!rdma_resolve_addr(ids[i], NULL, address("127.0.0.1", PORT), PATIENCE_MS) && EXPECT(ADDR_RESOLVED));
		CHECK(!rdma_resolve_route(ids[i], PATIENCE_MS) && EXPECT(ROUTE_RESOLVED));
	}
	for (int i = 0; i < COUNT; i++)
		CHECK(!rdma_connect(ids[i], &own));
	for (int established = 0; established < COUNT; rdma_ack_cm_event(event)) {
		CHECK(!rdma_get_cm_event(channel, &event));
		if (event->event == RDMA_CM_EVENT_CONNECT_REQUEST)
			CHECK(!rdma_accept(event->id, &own));
		else if (event->event == RDMA_CM_EVENT_CONNECT_RESPONSE)
			CHECK(!rdma_establish(event->id));
		else
			CHECK(event->event == RDMA_CM_EVENT_ESTABLISHED && ++established);
	}
}

static void *connect_to_self(void *unused)
{
	listener_at(RDMA_PS_TCP, address("0.0.0.0", PORT));
	struct rdma_cm_id *active = requesting("127.0.0.1", PORT), *passive = accepted();

	CHECK(EXPECT(ESTABLISHED) && EXPECT(ESTABLISHED));
	send_between(active, passive);
	return unused;
}

static void small_stack(void)
{
	pthread_attr_t attributes;
	pthread_t thread;

	CHECK(!pthread_attr_init(&attributes) && !pthread_attr_setstacksize(&attributes, PTHREAD_STACK_MIN));
	CHECK(!pthread_create(&thread, &attributes, connect_to_self, NULL) && !pthread_join(thread, NULL));
}

int main(int count, char **arguments)
{
#define SCENARIO(name) if (count == 2 && !strcmp(arguments[1], #name)) return name(), 0
	alarm(120);
	SCENARIO(private_data_and_parameters);
	SCENARIO(rejections);
	SCENARIO(addresses);
	SCENARIO(ports_and_death);
	SCENARIO(channels);
	SCENARIO(closing_under_a_waiter);
	SCENARIO(closing_as_a_wait_begins);
	SCENARIO(edge_triggered);
	SCENARIO(signal_handler);
	SCENARIO(many_at_once);
	SCENARIO(small_stack);
	return 2;
}
