/* One-way latency at a given rate of messages, for any stack whose two ends share a clock.
 *
 * Each message holds the time at which it was due, not the time at which it was sent. So a stack
 * that makes its sender wait is charged for that wait too. */
#include <sched.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

enum { PACED_BYTES = 64, LATENCY_SAMPLES = 1 << 20 };
static const uint64_t LAST_MESSAGE = UINT64_MAX;

static uint64_t now_ns(void) {
  struct timespec t;
  clock_gettime(CLOCK_MONOTONIC, &t);
  return t.tv_sec * 1000000000ull + t.tv_nsec;
}

/* Calls send_stamped for each message when it is due, and last with LAST_MESSAGE. */
static void pace(double per_s, double seconds, void (*send_stamped)(uint64_t due_ns)) {
  uint64_t start_ns = now_ns(), clock_ns = start_ns, end_ns = start_ns + seconds * 1e9;
  for (uint64_t count = 0, due_ns; (due_ns = start_ns + count * 1e9 / per_s) < end_ns; count++) {
    while (clock_ns < due_ns && (clock_ns = now_ns()) < due_ns) sched_yield();
    send_stamped(due_ns);
  }
  send_stamped(LAST_MESSAGE);
}

static float latencies_us[LATENCY_SAMPLES];
static size_t latency_count;

/* Reading the clock costs as much as a message, so only one in 16 is timed. */
static void note_arrival(uint64_t due_ns) {
  static uint64_t arrivals;
  if (arrivals++ % 16 == 0 && latency_count < LATENCY_SAMPLES)
    latencies_us[latency_count++] = (now_ns() - due_ns) / 1e3;
}

static int ascending(const void *a, const void *b) { return (*(float *)a > *(float *)b) - (*(float *)a < *(float *)b); }

static void print_latencies(const char *name) {
  qsort(latencies_us, latency_count, sizeof *latencies_us, ascending);
  printf("%s_p50_us=%.1f %s_p99_us=%.1f\n", name, latencies_us[latency_count / 2], name, latencies_us[latency_count * 99 / 100]);
}
