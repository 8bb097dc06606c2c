"""Every form of address, and the errno for each bad one. Run through af_rds.py."""

import ctypes
import errno
import os
import socket
import struct
from ctypes import byref, c_int, create_string_buffer

from af_rds import (
    ADDR,
    ADDR6,
    SO_RDS_TRANSPORT,
    SOL_RDS,
    Case,
    libc,
    raw_name,
    size_t,
    sockaddr,
)

LINK_LOCAL = os.environ.get("RDS_TEST_LINK_LOCAL")
NOT_UNICAST = ["0.0.0.0", "255.255.255.255", "224.0.0.1", "::", "ff02::1", "::ffff:0.0.0.0",
               "::ffff:224.0.0.1", "::ffff:255.255.255.255", "fe80::1"]


def scoped(host, port, scope):
    return sockaddr(host, port)[:24] + struct.pack("=I", scope)


def with_family(family, name):
    return struct.pack("=H", family) + name[2:]


def port_of(sock):
    return struct.unpack_from("!H", raw_name("getsockname", sock), 2)[0]


def call(function, sock, name, length=None):
    """bind or connect, with a length that may run past the name."""
    return libc(function, sock, name + bytes(128), len(name) if length is None else length)


def send(sock, name, length=None):
    length = len(name) if length is None else length
    return libc("sendto", sock, b"x", size_t(1), 0, name + bytes(128), length)


def sender(sock):
    name, length = create_string_buffer(128), c_int(128)
    libc("recvfrom", sock, None, size_t(0), 0, name, byref(length))
    return name.raw[:length.value]


class BindForms(Case):
    def test_only_unicast_addresses_can_be_bound(self):
        sock = self.rds()
        for host in NOT_UNICAST:
            with self.fails(errno.EINVAL):
                call("bind", sock, sockaddr(host, 4000))

    def test_port_one_is_reserved(self):
        with self.fails(errno.EINVAL):
            self.bound(1)

    def test_length_may_exceed_the_family_but_not_sockaddr_storage(self):
        for name in (sockaddr(ADDR, 0), sockaddr(ADDR6, 0)):
            for length in (-1, 0, 1, 2, len(name) - 1, 129):
                with self.fails(errno.EINVAL):
                    call("bind", self.rds(), name, length)
            for length in (len(name), len(name) + 1, 128):
                call("bind", self.rds(), name, length)

    def test_unspecified_and_rds_families_are_refused(self):
        for family in (socket.AF_UNSPEC, socket.AF_RDS):
            with self.fails(errno.EINVAL):
                call("bind", self.rds(), with_family(family, sockaddr(ADDR, 0)))

    def test_second_bind_is_invalid_before_its_address_is_looked_for(self):
        with self.fails(errno.EINVAL):
            self.bound().bind(("203.0.113.77", 0))

    def test_failed_bind_leaves_the_socket_as_new(self):
        sock = self.rds()
        with self.fails(errno.EADDRINUSE):
            sock.bind(self.bound().getsockname())
        self.assertEqual(raw_name("getsockname", sock), bytes(16))
        self.assertEqual(sock.getsockopt(SOL_RDS, SO_RDS_TRANSPORT), -1)
        sock.bind((ADDR, 0))

    def test_flow_label_and_scope_of_a_global_address_are_dropped(self):
        sock, name = self.rds(), scoped(ADDR6, 0, 1)
        call("bind", sock, name[:4] + b"\0\0\0\5" + name[8:])
        self.assertEqual(raw_name("getsockname", sock), sockaddr(ADDR6, port_of(sock)))

    def test_mapped_address_is_an_ipv4_address(self):
        mapped, plain = self.rds(), self.bound()
        call("bind", mapped, sockaddr("::ffff:" + ADDR, 0))
        self.assertEqual(raw_name("getsockname", mapped), sockaddr(ADDR, port_of(mapped)))
        send(plain, sockaddr("::ffff:" + ADDR, port_of(mapped)))
        self.assertEqual(sender(mapped), sockaddr(*plain.getsockname()))
        with self.fails(errno.EADDRINUSE):
            self.bound(port_of(mapped))


class NameBuffers(Case):
    def test_short_buffer_gets_a_part_and_the_whole_length(self):
        sock = self.bound()
        sock.connect(sock.getsockname())
        whole = sockaddr(*sock.getsockname())
        for function in ("getsockname", "getpeername"):
            for room in (0, 4, 16, 20):
                name, length = create_string_buffer(b"\xee" * 20, 20), c_int(room)
                libc(function, sock, name, byref(length))
                self.assertEqual((name.raw, length.value), (whole[:room].ljust(20, b"\xee"), 16))

    def test_negative_length_is_invalid(self):
        with self.fails(errno.EINVAL):
            libc("getsockname", self.bound(), create_string_buffer(16), byref(c_int(-1)))

    def test_null_pointers_fault(self):
        sock = self.rds()
        for function, *arguments in (("bind", None, 16), ("bind", ctypes.c_void_p(8), 16),
                                     ("connect", None, 16),
                                     ("getsockname", None, byref(c_int(16))),
                                     ("getsockname", create_string_buffer(16), None)):
            with self.fails(errno.EFAULT):
                libc(function, sock, *arguments)
        libc("getsockname", sock, None, byref(c_int(0)))


class ConnectForms(Case):
    def test_each_bad_address_has_its_own_errno(self):
        sock = self.bound()
        codes = [errno.EDESTADDRREQ] + [errno.EINVAL] * 2 + [errno.EPROTOTYPE] * 5 + [errno.EINVAL]
        for host, code in zip(NOT_UNICAST, codes):
            with self.fails(code):
                call("connect", sock, sockaddr(host, 4000))
        with self.fails(errno.ENOTCONN):
            sock.getpeername()

    def test_family_is_checked_before_the_length(self):
        sock, name = self.rds(), sockaddr(ADDR, 9)
        with self.fails(errno.EAFNOSUPPORT):
            call("connect", sock, with_family(socket.AF_UNIX, name), 2)
        for length in (-1, 0, 1, 15, 129):
            with self.fails(errno.EINVAL):
                call("connect", sock, name, length)

    def test_socket_can_be_pointed_elsewhere_but_not_disconnected(self):
        tx, rx, to = self.pair()
        tx.connect((ADDR, 9))
        tx.connect(to)
        with self.fails(errno.EAFNOSUPPORT):
            call("connect", tx, bytes(16))
        tx.send(b"moved")
        self.assert_receives(rx, [b"moved"])

    def test_connect_does_not_bind_but_sets_the_family(self):
        for host, zero in ((ADDR, "0.0.0.0"), (ADDR6, "::")):
            sock = self.rds()
            call("connect", sock, sockaddr(host, 9))
            self.assertEqual(raw_name("getpeername", sock), sockaddr(host, 9))
            self.assertEqual(raw_name("getsockname", sock), sockaddr(zero, 0))
            with self.fails(errno.ENOTCONN):
                sock.send(b"x")

    def test_mapped_peer_reads_back_as_ipv4(self):
        sock = self.bound()
        call("connect", sock, sockaddr("::ffff:" + ADDR, 9))
        self.assertEqual(raw_name("getpeername", sock), sockaddr(ADDR, 9))

    def test_explicit_address_overrides_the_peer(self):
        tx, rx, _ = self.pair()
        tx.connect((ADDR, 9))
        self.assert_next_is_fresh(tx, rx)
        self.assertEqual(tx.getpeername(), (ADDR, 9))


class SendForms(Case):
    def test_bad_destination_is_invalid_even_on_an_unbound_socket(self):
        names = [sockaddr(host, 4000) for host in NOT_UNICAST]
        names.append(with_family(socket.AF_UNSPEC, sockaddr(ADDR, 4000)))
        for sock in (self.rds(), self.bound(), self.bound6()[0]):
            for name in names:
                with self.fails(errno.EINVAL):
                    send(sock, name)

    def test_destination_lengths(self):
        tx, _, to = self.pair()
        for length in (-1, 1, 15, 129):
            with self.fails(errno.EINVAL):
                send(tx, sockaddr(*to), length)
        with self.fails(errno.ENOTCONN):
            send(tx, sockaddr(*to), 0)
        with self.fails(errno.ENOTCONN):
            libc("sendto", tx, b"x", size_t(1), 0, None, 16)
        self.assertEqual(send(tx, sockaddr(*to), 128), 1)


class LinkLocal(Case):
    enabled = bool(LINK_LOCAL)

    def setUp(self):
        self.host, interface = LINK_LOCAL.split("%")
        self.scope = socket.if_nametoindex(interface)

    def on_link(self):
        sock = self.rds()
        call("bind", sock, scoped(self.host, 0, self.scope))
        return sock, raw_name("getsockname", sock)

    def test_names_carry_the_scope(self):
        (tx, tx_name), (rx, rx_name) = self.on_link(), self.on_link()
        self.assertEqual(rx_name, scoped(self.host, port_of(rx), self.scope))
        send(tx, rx_name)
        self.assertEqual(sender(rx), tx_name)
        call("connect", rx, tx_name)
        self.assertEqual(raw_name("getpeername", rx), tx_name)
        rx.send(b"back")
        self.assertEqual(sender(tx), rx_name)

    def test_missing_scope_fails_at_once(self):
        (sock, _), name = self.on_link(), sockaddr(self.host, 4000)
        for attempt in (lambda: call("bind", self.rds(), name), lambda: send(sock, name),
                        lambda: call("connect", sock, name)):
            with self.fails(errno.EINVAL):
                attempt()

    def test_another_scope_is_refused(self):
        (sock, _), elsewhere = self.on_link(), scoped(self.host, 4000, self.scope + 100)
        with self.fails(errno.EADDRNOTAVAIL):
            call("bind", self.rds(), elsewhere)
        with self.fails(errno.EINVAL):
            send(sock, elsewhere)
        with self.fails(errno.EINVAL):
            call("connect", sock, elsewhere)
        connected = self.rds()
        call("connect", connected, elsewhere)
        with self.fails(errno.EINVAL):
            call("bind", connected, scoped(self.host, 0, self.scope))
