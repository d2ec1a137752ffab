// Stands in for libcuda.so, and forwards every call to emulator/server.py, which defines FUNCTIONS and the layout.
#define _GNU_SOURCE
#include <errno.h>
#include <pthread.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

typedef uint64_t word;
enum { RETURN, READ, READ_STRING, WRITE, EXIT };
enum { NOT_INITIALIZED = 3, NO_DEVICE = 100, NOT_FOUND = 500, UNKNOWN = 999 };

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static int server = -1;
static pid_t owner;
static word threads;
static __thread word thread;

static int transfer(int sending, void *data, word size) {
  while (size) {
    ssize_t moved = sending ? send(server, data, size, MSG_NOSIGNAL) : recv(server, data, size, 0);
    if (moved < 0 && errno == EINTR) continue;
    if (moved <= 0) return 0;
    data = (char *)data + moved, size -= moved;
  }
  return 1;
}

// The server answers with the file that holds all memory. Only pinned and managed memory is mapped here.
static int connect_to_server(void) {
  struct sockaddr_un address = {AF_UNIX};
  const char *path = getenv("EMULATED_CUDA_SOCKET");
  if (!path) return 0;
  strncpy(address.sun_path, path, sizeof address.sun_path - 1);
  char byte, control[CMSG_SPACE(sizeof(int))];
  struct iovec part = {&byte, 1};
  struct msghdr message = {.msg_iov = &part, .msg_iovlen = 1, .msg_control = control, .msg_controllen = sizeof control};
  server = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
  if (connect(server, (void *)&address, sizeof address) || recvmsg(server, &message, MSG_CMSG_CLOEXEC) != 1) return 0;
  int file = *(int *)CMSG_DATA(CMSG_FIRSTHDR(&message));
  void *start = (void *)(BASE + HALF);
  owner = getpid();
  return mmap(start, HALF, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_NORESERVE, file, HALF) == start;
}

static int forward(word *call, word size) {
  word reply[4] = {0};
  if (owner && owner != getpid()) return NOT_INITIALIZED;  // As with NVIDIA's driver, a forked child is refused.
  pthread_mutex_lock(&lock);
  static int connected;
  if (server < 0) connected = connect_to_server();
  call[1] = thread = thread ? thread : ++threads;
  int alive = connected && transfer(1, call, size);
  while (alive && (alive = transfer(0, reply, sizeof reply)) && reply[0] != RETURN) {
    if (reply[0] == EXIT) _exit(reply[1]);
    if (reply[0] == READ_STRING) reply[2] = strlen((char *)reply[1]), transfer(1, &reply[2], sizeof(word));
    alive = transfer(reply[0] != WRITE, (void *)reply[1], reply[2]);
  }
  pthread_mutex_unlock(&lock);
  if (alive && reply[2]) ((void (*)(word))reply[2])(reply[3]);  // The callback of cuLaunchHostFunc.
  return alive ? reply[1] : connected ? UNKNOWN : NO_DEVICE;
}

// Every argument of the driver's is an integer or a pointer, and none of its functions has more than eleven.
#define X(number, name)                                                                             \
  int name(word a, word b, word c, word d, word e, word f, word g, word h, word i, word j, word k) { \
    word call[] = {number, 0, a, b, c, d, e, f, g, h, i, j, k};                                     \
    return forward(call, sizeof call);                                                              \
  }                                                                                                 \
  int name##_v2() __attribute__((alias(#name)));
FUNCTIONS
#undef X

int cuGetProcAddress(const char *wanted, void **function) {
#define X(number, name) if (!strcmp(wanted, #name)) return *function = name, 0;
  FUNCTIONS X(0, cuGetProcAddress)
  return NOT_FOUND;
}
