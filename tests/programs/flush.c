/* rds_flush after a loss. Run at 198.18.0.1, with a peer at 198.18.0.2. */
#include "check.h"

#include <librds.h>

static struct sockaddr_in peer;

static void send_some(int fd, int count)
{
    while (count--)
        CHECK(rds_sendto(fd, "x", 1, 0, NAME(peer)) == 1);
}

/* Tells the test how far the program is, and waits for its byte. */
static void meet(const char *stage)
{
    CHECK(puts(stage) >= 0 && fflush(stdout) == 0 && getchar() != EOF);
}

static void peer_loses_its_state(void)
{
    struct sockaddr_in name = {.sin_family = AF_INET, .sin_addr = {inet_addr("198.18.0.1")}};
    peer = (struct sockaddr_in){AF_INET, htons(5000), {inet_addr("198.18.0.2")}, {0}};
    int fd = rds_socket(AF_RDS, SOCK_SEQPACKET, 0);
    CHECK(rds_bind(fd, NAME(name)) == 0);
    send_some(fd, 1);
    CHECK(rds_flush(fd, PATIENCE_MS) == 0);

    meet("linked");
    send_some(fd, 100);
    FAILS(rds_flush(fd, 0), ETIMEDOUT);
    meet("sent");
    FAILS(rds_flush(fd, PATIENCE_MS), EIO);
    CHECK(rds_flush(fd, 0) == 0);
    send_some(fd, 1);
    CHECK(rds_flush(fd, PATIENCE_MS) == 0);

    meet("recovered");
    send_some(fd, 100);
    FAILS(rds_flush(fd, 0), ETIMEDOUT);
    CHECK(rds_setsockopt(fd, SOL_RDS, RDS_CANCEL_SENT_TO, &peer, sizeof peer) == 0);
    CHECK(rds_flush(fd, PATIENCE_MS) == 0);
}

int main(int argc, char **argv)
{
    static const struct scenario scenarios[] = {SCENARIO(peer_loses_its_state), {0}};
    return run_scenario(scenarios, argc, argv);
}
