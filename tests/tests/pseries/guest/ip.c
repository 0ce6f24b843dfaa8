/* IP traffic. */
#include <net/if.h>
#include <netinet/ip.h>
#include <netinet/ip_icmp.h>
#include <poll.h>
#include <sys/ioctl.h>

#include "common.h"

#define CHUNK 65536

/* ifup INTERFACE ADDRESS: returns once the interface has joined the broadcast group. */
void ifup(char **args)
{
	int control = socket(AF_INET, SOCK_DGRAM, 0);
	struct sockaddr_in own = address(args[1]);
	struct ifreq request = { 0 };

	strncpy(request.ifr_name, args[0], IFNAMSIZ - 1);
	memcpy(&request.ifr_addr, &own, sizeof(own));
	must(ioctl(control, SIOCSIFADDR, &request) == 0);
	request.ifr_flags = IFF_UP | IFF_MULTICAST;
	must(ioctl(control, SIOCSIFFLAGS, &request) == 0);
	do {
		usleep(20000);
		must(ioctl(control, SIOCGIFFLAGS, &request) == 0);
	} while (!(request.ifr_flags & IFF_RUNNING));
}

static uint16_t internet_checksum(const void *data, size_t bytes)
{
	const uint16_t __attribute__((may_alias)) *halves = data;
	uint64_t sum = 0;

	for (size_t i = 0; i < bytes / 2; i++)
		sum += halves[i];
	while (sum >> 16)
		sum = (sum & 0xffff) + (sum >> 16);
	return ~sum;
}

/* ping ADDRESS COUNT BYTES MILLISECONDS: each request needs its own intact reply in that time. */
void ping(char **args)
{
	static struct {
		struct icmphdr header;
		uint64_t data[CHUNK / 8];
	} echo;
	static char packet[sizeof(struct iphdr) + sizeof(echo)];
	const char *reply = packet + sizeof(struct iphdr);
	struct sockaddr_in peer = address(args[0]);
	struct pollfd raw = { socket(AF_INET, SOCK_RAW, IPPROTO_ICMP), POLLIN };
	size_t bytes = atoi(args[2]);
	ssize_t size = sizeof(echo.header) + bytes;
	uint64_t state = getpid();

	for (int i = 0; i < atoi(args[1]); i++) {
		echo.header = (struct icmphdr){ .type = ICMP_ECHO, .un.echo = { getpid(), i } };
		fill(echo.data, bytes, &state);
		echo.header.checksum = internet_checksum(&echo, size);
		must(sendto(raw.fd, &echo, size, 0, (void *)&peer, sizeof(peer)) == size);
		do {
			if (poll(&raw, 1, atoi(args[3])) != 1)
				errx(1, "no reply to request %d", i);
			must(recv(raw.fd, packet, sizeof(packet), 0) > 0);
		} while (reply[0] != ICMP_ECHOREPLY || memcmp(reply + 4, &echo.header.un, 4));
		must(memcmp(reply + sizeof(echo.header), echo.data, bytes) == 0);
	}
}

/* tcp-receive: prints the length and checksum of one stream. */
void tcp_receive(char **args)
{
	static uint64_t chunk[CHUNK / 8];
	int stream = tcp_accept();
	uint64_t total = 0, sum = 0;
	ssize_t got;

	while ((got = recv(stream, chunk, CHUNK, MSG_WAITALL)) > 0) {
		sum = checksum(sum, chunk, got);
		total += got;
	}
	must(got == 0);
	printf("%lu bytes, checksum %016lx\n", total, sum);
}

/* tcp-send ADDRESS MIB: prints the same for the stream that it sends. It ends early once /stop exists. */
void tcp_send(char **args)
{
	static uint64_t chunk[CHUNK / 8];
	int stream = tcp_connect(args[0]);
	uint64_t total = 0, sum = 0, state = getpid();

	for (; total < atol(args[1]) << 20 && access("/stop", F_OK) != 0; total += CHUNK) {
		fill(chunk, CHUNK, &state);
		sum = checksum(sum, chunk, CHUNK);
		must(send(stream, chunk, CHUNK, 0) == CHUNK);
	}
	printf("%lu bytes, checksum %016lx\n", total, sum);
}
