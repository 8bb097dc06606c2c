#!/usr/bin/env python3
"""Sends a message from one RDS socket to another, with nothing but the standard library.

    rdsctl run -- python3 hello.py [ADDRESS]
"""

import socket
import sys


def open_socket(address: str) -> socket.socket:
    sock = socket.socket(socket.AF_RDS, socket.SOCK_SEQPACKET)
    sock.bind((address, 0))
    return sock


def main(address: str = "127.0.0.1") -> None:
    with open_socket(address) as client, open_socket(address) as server:
        client.sendto(b"hello, server", server.getsockname())
        request, sender = server.recvfrom(64)
        print(f'server got "{request.decode()}"')
        server.sendto(b"hello, client", sender)
        print(f'client got "{client.recv(64).decode()}"')


if __name__ == "__main__":
    main(*sys.argv[1:2])
