/*
 * The guest's init: runs one command for each line of the console, then prints "@exit STATUS".
 * A line that starts with "&" leaves its command running.
 */
#include <fcntl.h>
#include <sys/klog.h>
#include <sys/mount.h>
#include <sys/reboot.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <termios.h>

#include "common.h"

#define MAX_WORDS 32
#define READ_AND_CLEAR_LOG 4

/* cat FILE */
static void cat(char **args)
{
	FILE *file = fopen(args[0], "r");

	must(file);
	for (int c; (c = getc(file)) != EOF;)
		putchar(c);
}

/* put FILE WORD */
static void put(char **args)
{
	must(dprintf(open(args[0], O_WRONLY | O_CREAT, 0644), "%s\n", args[1]) > 0);
}

/* Prints what the kernel has logged since the last time. */
static void dmesg(char **args)
{
	static char log[1 << 20];

	must(klogctl(READ_AND_CLEAR_LOG, log, sizeof(log) - 1) >= 0);
	fputs(log, stdout);
}

static void restart(char **args)
{
	must(reboot(RB_AUTOBOOT) == 0);
}

static void power_off(char **args)
{
	must(reboot(RB_POWER_OFF) == 0);
}

static const struct {
	const char *name;
	void (*run)(char **args);
} commands[] = {
	{ "cat", cat }, { "put", put }, { "dmesg", dmesg }, { "reboot", restart },
	{ "poweroff", power_off }, { "ifup", ifup }, { "ping", ping },
	{ "tcp-receive", tcp_receive }, { "tcp-send", tcp_send },
	{ "rds-serve", rds_serve }, { "rds-send", rds_send }, { "rds-rdma", rds_rdma },
};

static _Noreturn void run(char *line)
{
	char *words[MAX_WORDS + 1] = { strtok(line, "& \n") ?: "" };

	for (int i = 1; i < MAX_WORDS; i++)
		words[i] = strtok(NULL, " \n");
	for (size_t i = 0; i < sizeof(commands) / sizeof(*commands); i++) {
		if (strcmp(words[0], commands[i].name) == 0) {
			commands[i].run(words + 1);
			exit(0);
		}
	}
	execv(words[0], words);
	err(127, "%s", words[0]);
}

static void mount_at(const char *path, const char *type)
{
	mkdir(path, 0755);
	must(mount(type, path, type, 0, NULL) == 0);
}

int main(void)
{
	const struct rlimit unlimited = { RLIM_INFINITY, RLIM_INFINITY };
	struct termios terminal;
	char line[512];
	int console;

	mount_at("/dev", "devtmpfs");
	must((console = open("/dev/console", O_RDWR)) >= 0);
	for (int fd = 0; fd < 3; fd++)
		dup2(console, fd);
	must(tcgetattr(console, &terminal) == 0);
	terminal.c_lflag &= ~ECHO;
	must(tcsetattr(console, TCSANOW, &terminal) == 0);
	setlinebuf(stdout);
	mount_at("/proc", "proc");
	mount_at("/sys", "sysfs");
	must(setrlimit(RLIMIT_MEMLOCK, &unlimited) == 0);

	printf("\n@exit 0\n");
	while (fgets(line, sizeof(line), stdin)) {
		pid_t child = fork();
		int status = 0;

		if (child == 0)
			run(line);
		must(child > 0);
		if (line[0] != '&')
			waitpid(child, &status, 0);
		printf("\n@exit %d\n", status);
	}
	return 1;
}
