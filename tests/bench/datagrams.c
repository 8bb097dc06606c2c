/* What the yardstick does not measure, on AF_RDS or on UDP.
 *
 *   datagrams rds|udp echo  LOCAL_IP PEER_IP THREADS         answers `ping` on so many blocked threads
 *   datagrams rds|udp ping  LOCAL_IP PEER_IP SECONDS         times round trips
 *   datagrams rds|udp sink  LOCAL_IP PEER_IP                 takes `pace` or `churn`, and times `pace`
 *   datagrams rds|udp pace  LOCAL_IP PEER_IP SECONDS PER_S   sends at a given rate
 *   datagrams rds|udp churn LOCAL_IP PEER_IP SECONDS         opens, binds, sends and closes */
#define _GNU_SOURCE
#include "pace.h"
#include <arpa/inet.h>
#include <errno.h>
#include <pthread.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

enum { SERVER_PORT = 4700, CLIENT_PORT = 4701, WARM_UP_TRIPS = 20 };
static int is_rds, fd;
static struct sockaddr_in local = {AF_INET}, peer = {AF_INET};

static void require(int holds, const char *what) {
  if (!holds) { fprintf(stderr, "datagrams: %s (errno: %s)\n", what, strerror(errno)); exit(1); }
}

static void open_socket(void) {
  fd = is_rds ? socket(AF_RDS, SOCK_SEQPACKET, 0) : socket(AF_INET, SOCK_DGRAM, 0);
  require(fd >= 0 && bind(fd, (void *)&local, sizeof local) == 0, "open");
}

static void widen_buffers(void) {
  int bytes = 1 << 20;
  setsockopt(fd, SOL_SOCKET, SO_SNDBUF, &bytes, sizeof bytes);
  setsockopt(fd, SOL_SOCKET, SO_RCVBUF, &bytes, sizeof bytes);
}

static void transmit(uint64_t word) {
  uint64_t message[PACED_BYTES / 8] = {word};
  require(sendto(fd, message, sizeof message, 0, (void *)&peer, sizeof peer) == sizeof message, "send");
}

static uint64_t receive(void) {
  uint64_t message[PACED_BYTES / 8];
  require(recv(fd, message, sizeof message, 0) == sizeof message, "receive");
  return message[0];
}

static void *echo(void *unused) {
  for (uint64_t word; (word = receive()) != LAST_MESSAGE;) transmit(word);
  _exit(0);
}

static void ping(double seconds) {
  for (int trip = 0; trip < WARM_UP_TRIPS; trip++) transmit(trip), receive();
  for (uint64_t start_ns = now_ns(), end_ns = start_ns + seconds * 1e9; start_ns < end_ns && latency_count < LATENCY_SAMPLES;) {
    transmit(start_ns);
    require(receive() == start_ns, "wrong echo");
    uint64_t answered_ns = now_ns();
    latencies_us[latency_count++] = (answered_ns - start_ns) / 1e3, start_ns = answered_ns;
  }
  transmit(LAST_MESSAGE);
  print_latencies("rtt");
}

static void churn(double seconds) {
  uint64_t cycles = 0, start_ns = now_ns();
  local.sin_port = 0;
  for (; now_ns() - start_ns < seconds * 1e9; cycles++) open_socket(), transmit(start_ns), close(fd);
  printf("churn_per_s=%.0f\n", cycles * 1e9 / (now_ns() - start_ns));
  /* UDP drops what the sink has no room for. */
  usleep(100000), open_socket(), transmit(LAST_MESSAGE);
}

int main(int argc, char **argv) {
  require(argc >= 5, "usage: datagrams rds|udp echo|ping|sink|pace|churn LOCAL_IP PEER_IP [NUMBER...]");
  const char *role = argv[2];
  int serves = !strcmp(role, "echo") || !strcmp(role, "sink");
  double number = argc > 5 ? atof(argv[5]) : 1;
  is_rds = !strcmp(argv[1], "rds");
  local.sin_port = htons(serves ? SERVER_PORT : CLIENT_PORT), peer.sin_port = htons(serves ? CLIENT_PORT : SERVER_PORT);
  require(inet_pton(AF_INET, argv[3], &local.sin_addr) && inet_pton(AF_INET, argv[4], &peer.sin_addr), "not an IPv4 address");
  alarm(120);
  if (!strcmp(role, "churn")) return churn(number), 0;
  open_socket(), widen_buffers();
  if (!strcmp(role, "echo")) {
    for (pthread_t thread; number > 1; number--) require(pthread_create(&thread, NULL, echo, NULL) == 0, "thread");
    echo(NULL);
  } else if (!strcmp(role, "ping")) {
    ping(number);
  } else if (!strcmp(role, "sink")) {
    for (uint64_t due_ns; (due_ns = receive()) != LAST_MESSAGE;) note_arrival(due_ns);
    print_latencies("one_way");
  } else {
    require(!strcmp(role, "pace") && argc == 7, "unknown role");
    pace(atof(argv[6]), number, transmit);
  }
}
