/* A library that depends on libm, for `loading.c`. */
#include <dlfcn.h>

void *next_definition(const char *name)
{
	/* A tail call would make the program the caller. */
	void *volatile found = dlsym(RTLD_NEXT, name);

	return found;
}
