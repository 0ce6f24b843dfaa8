/* conformance DEVICE [CASE...]: runs the cases, and prints what each verb answered. */
#include <stdarg.h>
#include <sys/wait.h>

#include "rig.h"

#define MAX_CASES 128
#define CASE_LIMIT_S 120

static struct test_case {
	const char *name;
	void (*run)(void);
} cases[MAX_CASES], *current;
static int case_count;

struct ibv_context *context;
struct ibv_pd *pd;
struct ibv_device_attr limits;

void add_case(const char *name, void (*run)(void))
{
	if (case_count == MAX_CASES)
		abort();
	cases[case_count++] = (struct test_case){ name, run };
}

void say(const char *what, const char *format, ...)
{
	va_list values;

	printf("%s: %s = ", current->name, what);
	va_start(values, format);
	vprintf(format, values);
	va_end(values);
	putchar('\n');
	fflush(stdout);
}

void say_whether(const char *what, bool holds)
{
	say(what, holds ? "yes" : "no");
}

void say_code(const char *what, int code)
{
	const char *name = strerrorname_np(code < 0 ? errno : code);

	say(what, "%s", code ? name ?: "an unknown error" : "ok");
}

static void run_on(struct ibv_device **devices, const char *name)
{
	alarm(CASE_LIMIT_S);
	while (*devices && strcmp(ibv_get_device_name(*devices), name))
		devices++;
	NEED(*devices && (context = ibv_open_device(*devices)));
	NEED(!ibv_query_device(context, &limits) && (pd = ibv_alloc_pd(context)));
	current->run();
	exit(0);
}

static bool is_chosen(char **names)
{
	for (char **name = names; *name; name++)
		if (!strcmp(*name, current->name))
			return true;
	return !*names;
}

int main(int count, char **arguments)
{
	if (count < 2) {
		fputs("usage: conformance DEVICE [CASE...]\n", stderr);
		return 2;
	}
	for (current = cases; current < cases + case_count; current++) {
		int status = 0;

		if (!is_chosen(arguments + 2))
			continue;
		if (!fork()) {
			struct ibv_device **devices = ibv_get_device_list(NULL);

			NEED(devices);
			run_on(devices, arguments[1]);
		}
		if (wait(&status) < 0 || status)
			say("ended with", "status %#x", status);
	}
	return 0;
}
