/* Each of libc's ways to a file finds the device, and other paths are left alone. */
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <glob.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#define DEVICE "/sys/class/infiniband/ehca0"
#define CHECK(condition) do { \
	if (!(condition)) \
		return fprintf(stderr, "line %d: %s (errno %d)\n", __LINE__, #condition, errno), 1; \
} while (0)

/* Allocators and signal handlers open files, so `open` must not allocate. */
static volatile int allocations;
void *__libc_malloc(size_t size);

void *malloc(size_t size)
{
	allocations++;
	return __libc_malloc(size);
}

static int holds(int descriptor, const char *expected)
{
	char text[64] = "";

	return read(descriptor, text, sizeof(text) - 1) > 0 && !strcmp(text, expected) && !close(descriptor);
}

int main(void)
{
	int port = open(DEVICE "/ports/2", O_RDONLY | O_DIRECTORY), own;
	char resolved[PATH_MAX];
	struct dirent **names;
	struct stat status;
	struct statx more;
	glob_t found;
	FILE *stream;
	unsigned lid;

	CHECK(holds(open(DEVICE "/ports/1/state", O_RDONLY), "4: ACTIVE\n"));
	CHECK(holds(open("//sys/./class//infiniband_verbs/uverbs0/ibdev", O_RDONLY), "ehca0\n"));
	CHECK(holds(openat(port, "lid", O_RDONLY), "0x3\n") && holds(openat(port, "../1/pkeys/0", O_RDONLY), "0xffff\n"));
	CHECK((stream = fopen(DEVICE "/ports/1/lid", "re")) && fscanf(stream, "%x", &lid) == 1 && lid == 2);
	CHECK(open(DEVICE "/node_desc", O_WRONLY) == -1 && errno == EACCES);
	CHECK(open(DEVICE "/ports/3/lid", O_RDONLY) == -1 && errno == ENOENT);

	CHECK(!stat("/dev/infiniband/uverbs0", &status) && S_ISCHR(status.st_mode));
	CHECK(!lstat("/dev/infiniband/rdma_cm", &status) && S_ISCHR(status.st_mode));
	CHECK(!statx(AT_FDCWD, DEVICE, 0, STATX_TYPE, &more) && S_ISDIR(more.stx_mode));
	CHECK(!access("/dev/infiniband/uverbs0", R_OK | W_OK) && access("/dev/infiniband/uverbs1", F_OK));
	CHECK(scandir("/sys/class/infiniband", &names, NULL, alphasort) == 3 && !strcmp(names[2]->d_name, "ehca0"));
	CHECK(!glob("/sys/class/infiniband/*/ports/*/lid", 0, NULL, &found) && found.gl_pathc == 2);
	CHECK(!strcmp(found.gl_pathv[1], DEVICE "/ports/2/lid"));
	CHECK(realpath("/sys/class/infiniband_verbs/uverbs0/device", resolved) && !strcmp(resolved, DEVICE "/device"));

	/* An empty file of the program's own may have an attribute's name. */
	umask(0);
	CHECK((own = open("lid", O_CREAT | O_WRONLY, 0640)) >= 0 && !fstat(own, &status) && (status.st_mode & 0777) == 0640);
	allocations = 0;
	CHECK(read(open("lid", O_RDONLY), resolved, 1) == 0 && !allocations);
	CHECK(realpath("lid", NULL));
	CHECK(access("/sys/class/infinity", F_OK) && errno == ENOENT && !access("/sys/class", F_OK));

	CHECK(!clearenv() && !chdir(DEVICE "/ports") && holds(open("1/lid", O_RDONLY), "0x2\n"));
	return 0;
}
