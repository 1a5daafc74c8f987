// Ways in which processes find each other, and which need no network.
#include "check.h"

#include <pty.h>
#include <sys/socket.h>
#include <sys/un.h>

static void sockets_in_tmp(void) {
    char directory[] = "/tmp/meeting-XXXXXX", byte;
    struct sockaddr_un address = {AF_UNIX, ""}, shown;
    socklen_t length = sizeof shown;
    struct stat status;
    CHECK(mkdtemp(directory) != NULL);
    snprintf(address.sun_path, sizeof address.sun_path, "%s/door", directory);
    int listener = socket(AF_UNIX, SOCK_STREAM, 0), client = socket(AF_UNIX, SOCK_STREAM, 0);
    mode_t mask = umask(077);
    CHECK(bind(listener, &address, sizeof address) == 0 && listen(listener, 1) == 0);
    umask(mask);
    CHECK(stat(address.sun_path, &status) == 0 && status.st_mode == (S_IFSOCK | 0700));
    CHECK(chmod(address.sun_path, 0600) == 0 && mode_of(address.sun_path) == 0600);
    FAILS(bind(client, &address, sizeof address), EADDRINUSE);
    CHECK(connect(client, &address, sizeof address) == 0 && write(client, "k", 1) == 1);
    CHECK(read(accept(listener, NULL, NULL), &byte, 1) == 1 && byte == 'k');
    CHECK(close(listener) == 0 && getpeername(client, &shown, &length) == 0);
    CHECK(strcmp(shown.sun_path, address.sun_path) == 0 && length == SUN_LEN(&address) + 1);
    FAILS(connect(socket(AF_UNIX, SOCK_STREAM, 0), &address, sizeof address), ECONNREFUSED);
    CHECK(unlink(address.sun_path) == 0 && rmdir(directory) == 0);
}

static void pseudo_terminals(void) {
    int master, other, second = posix_openpt(O_RDWR | O_NOCTTY);
    char text[8];
    CHECK(openpty(&master, &other, NULL, NULL, NULL) == 0);
    CHECK(strcmp(ttyname(other), ptsname(master)) == 0);
    CHECK(write(master, "hi\n", 3) == 3 && read(other, text, sizeof text) == 3);
    CHECK(second >= 0 && grantpt(second) == 0 && unlockpt(second) == 0);
    other = open(ptsname(second), O_RDWR | O_NOCTTY);
    CHECK(write(other, "x", 1) == 1 && read(second, text, sizeof text) == 1 && *text == 'x');
}

static void checks(void) {
    sockets_in_tmp();
    pseudo_terminals();
}
