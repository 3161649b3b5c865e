/* Loads the library, leaves a limiter running in it, and unloads it, as a server's reload does. */

#define _GNU_SOURCE

#include <assert.h>
#include <dlfcn.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

#include <tidegate.h>

int main(int argc, char **argv) {
    assert(argc == 3);
    void *library = dlopen(argv[1], RTLD_NOW);
    assert(library);
    tidegate_limiter *(*make)(const char *, const tidegate_options *);
    bool (*allow)(const tidegate_limiter *, const void *, size_t);
    *(void **)&make = dlsym(library, "tidegate_limiter_new");
    *(void **)&allow = dlsym(library, "tidegate_allow");

    tidegate_options options = {.size = sizeof options, .name = "plugin", .store = argv[2]};
    options.timeout_us = 60 * TIDEGATE_SECOND;
    assert(allow(make("5/366 days", &options), "k", 1));
    assert(dlclose(library) == 0);
    assert(dlopen(argv[1], RTLD_NOW | RTLD_NOLOAD));

    int status;
    if (fork() == 0) exit(0);
    assert(wait(&status) > 0 && status == 0);
}
