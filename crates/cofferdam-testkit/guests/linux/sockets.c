#include "check.h"

#include <arpa/inet.h>
#include <linux/errqueue.h>
#include <sys/ioctl.h>
#include <sys/socket.h>
#include <sys/un.h>

static struct sockaddr_in bound(int fd) {
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
    CHECK(bind(fd, &address, sizeof address) == 0);
    CHECK(getsockname(fd, &address, &(socklen_t){sizeof address}) == 0);
    return address;
}

static union {
    struct cmsghdr header;
    char room[256];
} control;

static struct msghdr message_of(struct iovec *part, size_t control_length) {
    return (struct msghdr){NULL, 0, part, 1, &control, control_length, 0};
}

static void passing_a_descriptor(void) {
    int pair[2], sent = file_with("passed", "abcd"), received;
    char byte = '!';
    CHECK(socketpair(AF_UNIX, SOCK_SEQPACKET, 0, pair) == 0 && lseek(sent, 2, SEEK_SET) == 2);
    struct iovec part = {&byte, 1};
    struct msghdr message = message_of(&part, CMSG_SPACE(sizeof sent));
    control.header = (struct cmsghdr){CMSG_LEN(sizeof sent), SOL_SOCKET, SCM_RIGHTS};
    memcpy(CMSG_DATA(&control.header), &sent, sizeof sent);
    CHECK(sendmsg(pair[0], &message, 0) == 1 && close(sent) == 0);

    memset(&control, 0, sizeof control);
    message = message_of(&part, sizeof control);
    CHECK(recvmsg(pair[1], &message, MSG_CMSG_CLOEXEC) == 1);
    CHECK(message.msg_controllen == CMSG_SPACE(sizeof sent) && control.header.cmsg_type == SCM_RIGHTS);
    memcpy(&received, CMSG_DATA(&control.header), sizeof received);
    CHECK(read(received, &byte, 1) == 1 && byte == 'c' && fcntl(received, F_GETFD) == FD_CLOEXEC);
}

static void datagrams(void) {
    int receiver = socket(AF_INET, SOCK_DGRAM, 0), sender = socket(AF_INET, SOCK_DGRAM, 0);
    struct sockaddr_in address = bound(receiver);
    char text[] = "xyz";
    struct iovec parts[] = {{text, 1}, {text + 1, 2}};
    struct mmsghdr two[] = {{message_of(&parts[0], 0), 0}, {message_of(&parts[1], 0), 0}};
    CHECK(connect(sender, &address, sizeof address) == 0 && sendmmsg(sender, two, 2, 0) == 2);
    memset(text, 0, sizeof text);
    CHECK(recvmmsg(receiver, two, 2, 0, NULL) == 2 && two[1].msg_len == 2 && !strcmp(text, "xyz"));

    // Connected to itself, the receiver keeps its port and refuses every other sender.
    CHECK(connect(receiver, &address, sizeof address) == 0);
    CHECK(setsockopt(sender, IPPROTO_IP, IP_RECVERR, &(int){1}, sizeof(int)) == 0);
    struct pollfd error = {sender, 0, 0};
    CHECK(send(sender, "?", 1, 0) == 1 && poll(&error, 1, -1) == 1);
    struct msghdr message = message_of(parts, sizeof control);
    CHECK(recvmsg(sender, &message, MSG_ERRQUEUE) == 1 && poll(&error, 1, 0) == 0);
    CHECK(((struct sock_extended_err *)CMSG_DATA(&control.header))->ee_errno == ECONNREFUSED);
    FAILS(recvmsg(sender, &message, MSG_ERRQUEUE), EAGAIN);
}

static void *send_the_rest(void *fd) {
    usleep(20000);
    CHECK(write(*(int *)fd, "cd", 2) == 2);
    return NULL;
}

static void streams(void) {
    int listener = socket(AF_INET, SOCK_STREAM, 0), client = socket(AF_INET, SOCK_STREAM, 0);
    struct sockaddr_in address = bound(listener);
    CHECK(listen(listener, 1) == 0 && connect(client, &address, sizeof address) == 0);
    int server = accept(listener, NULL, NULL);
    char text[5] = "";
    pthread_t sender;
    CHECK(write(client, "ab", 2) == 2 && pthread_create(&sender, NULL, send_the_rest, &client) == 0);
    CHECK(recv(server, text, 4, MSG_PEEK | MSG_WAITALL) == 4 && !strcmp(text, "abcd"));
    CHECK(pthread_join(sender, NULL) == 0 && read(server, text, 4) == 4);

    struct linger linger = {1, 7};
    CHECK(setsockopt(client, SOL_SOCKET, SO_LINGER, &linger, sizeof linger) == 0);
    linger = (struct linger){0, 0};
    CHECK(getsockopt(client, SOL_SOCKET, SO_LINGER, &linger, &(socklen_t){sizeof linger}) == 0);
    CHECK(linger.l_onoff == 1 && linger.l_linger == 7);
    CHECK(setsockopt(client, SOL_SOCKET, SO_LINGER, &(struct linger){1, 0}, sizeof linger) == 0);
    CHECK(close(client) == 0);
    FAILS(read(server, text, 1), ECONNRESET);
}

static void named_sockets(void) {
    struct sockaddr_un address = {AF_UNIX, "door"};
    int listener = socket(AF_UNIX, SOCK_STREAM, 0), client = socket(AF_UNIX, SOCK_STREAM, 0);
    FAILS(connect(client, &address, sizeof address), ENOENT);
    CHECK(bind(listener, &address, sizeof address) == 0 && listen(listener, 1) == 0);
    CHECK(connect(client, &address, sizeof address) == 0 && write(client, "k", 1) == 1);
    CHECK(read(accept(listener, NULL, NULL), address.sun_path, 1) == 1 && *address.sun_path == 'k');
}

static int reused[2];

// It waits until the reader has taken the first bytes, and so is in the midst of its call.
static void *replace_the_descriptor(void *unused) {
    int unread = 1;
    while (ioctl(reused[0], FIONREAD, &unread) == 0 && unread > 0) usleep(1000);
    CHECK(dup2(open("/dev/zero", O_RDONLY), reused[0]) == reused[0]);
    CHECK(write(reused[1], "cde", 3) == 3);
    return unused;
}

static void a_waiting_read_keeps_its_socket_and_its_low_water_mark(void) {
    pthread_t thread;
    char text[8] = "";
    CHECK(socketpair(AF_UNIX, SOCK_STREAM, 0, reused) == 0 && write(reused[1], "ab", 2) == 2);
    CHECK(setsockopt(reused[0], SOL_SOCKET, SO_RCVLOWAT, &(int){5}, sizeof(int)) == 0);
    CHECK(pthread_create(&thread, NULL, replace_the_descriptor, NULL) == 0);
    CHECK(read(reused[0], text, 7) == 5 && !strcmp(text, "abcde"));
    CHECK(pthread_join(thread, NULL) == 0);
}

static void a_pipe_that_is_opened_again_has_its_own_flags(void) {
    int ends[2];
    char path[32];
    CHECK(pipe(ends) == 0 && snprintf(path, sizeof path, "/dev/fd/%d", ends[0]) > 0);
    FAILS(read(open(path, O_RDONLY | O_NONBLOCK), path, 1), EAGAIN);
    CHECK(!(fcntl(ends[0], F_GETFL) & O_NONBLOCK));
}

static void checks(void) {
    a_waiting_read_keeps_its_socket_and_its_low_water_mark();
    a_pipe_that_is_opened_again_has_its_own_flags();
    passing_a_descriptor();
    datagrams();
    streams();
    named_sockets();
}
