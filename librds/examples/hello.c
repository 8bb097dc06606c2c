/* Sends a message from one RDS socket to another, and answers it in place.
 *
 *     cc hello.c $(pkg-config --cflags --libs librds) -o hello && ./hello [ADDRESS]
 */
#include <arpa/inet.h>
#include <err.h>
#include <librds.h>
#include <stdio.h>
#include <string.h>

/* Binds a new socket to a free port of `address`, and writes its name to `name`. */
static int open_socket(const char *address, struct sockaddr_in *name)
{
    socklen_t length = sizeof *name;
    *name = (struct sockaddr_in){.sin_family = AF_INET};
    if (inet_pton(AF_INET, address, &name->sin_addr) != 1)
        errx(2, "%s is not an IPv4 address", address);

    int fd = rds_socket(AF_RDS, SOCK_SEQPACKET, 0);
    if (fd < 0)
        err(1, "socket");
    if (rds_bind(fd, (struct sockaddr *)name, length) < 0 ||
        rds_getsockname(fd, (struct sockaddr *)name, &length) < 0)
        err(1, "bind to %s", address);
    return fd;
}

static int fill(void *text, void *data, size_t length)
{
    memcpy(data, text, length);
    return 0;
}

static void print(void *who, const void *data, size_t length)
{
    printf("%s got \"%.*s\"\n", (const char *)who, (int)length, (const char *)data);
}

int main(int argc, char **argv)
{
    const char *address = argc > 1 ? argv[1] : "127.0.0.1";
    struct sockaddr_in client_name, server_name, sender;
    socklen_t sender_length = sizeof sender;
    int client = open_socket(address, &client_name);
    int server = open_socket(address, &server_name);
    char request[64], answer[] = "hello, client";

    if (rds_sendto(client, "hello, server", 13, 0, (struct sockaddr *)&server_name,
                   sizeof server_name) < 0)
        err(1, "send");
    if (rds_flush(client, -1) < 0)
        err(1, "flush");

    ssize_t length = rds_recvfrom(server, request, sizeof request, 0, (struct sockaddr *)&sender,
                                  &sender_length);
    if (length < 0)
        err(1, "receive");
    print("server", request, (size_t)length);

    if (rds_send_in_place(server, strlen(answer), 0, (struct sockaddr *)&sender, sender_length,
                          fill, answer) < 0)
        err(1, "send in place");
    if (rds_recv_in_place(client, 0, NULL, NULL, print, "client") < 0)
        err(1, "receive in place");

    rds_close(client);
    rds_close(server);
    return 0;
}
