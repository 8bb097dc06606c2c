"""Socket options, ioctls and the RDS_INFO tables. Run through af_rds.py."""

import errno
import fcntl
import os
import socket
import struct
import termios
from ctypes import byref, c_int, create_string_buffer
from socket import MSG_PEEK, SO_RCVBUF, SO_SNDBUF, SOCK_SEQPACKET, SOL_SOCKET

from af_rds import (
    ADDR,
    ADDR6,
    AF_RDS,
    RDS_CANCEL_SENT_TO,
    RDS_CONG_MONITOR,
    RDS_INFO_SOCKETS,
    RDS_RECVERR,
    RDS_TRANS_TCP,
    SILENT_ADDR,
    SIOCRDSGETTOS,
    SIOCRDSSETTOS,
    SO_RDS_TRANSPORT,
    SO_SNDBUFFORCE,
    SOL_RDS,
    Case,
    info_table,
    libc,
    sockaddr,
    timeval,
)

RDS_TRANS_IB = 0
SO_RCVBUFFORCE = 33
SO_PEERNAME = 28
SIOCGIFINDEX = 0x8933
RDS_INFO_CONNECTIONS = 10001
RDS_INFO_SEND_MESSAGES = 10003
RDS_INFO_RETRANS_MESSAGES = 10004
RDS_INFO_RECV_MESSAGES = 10005
RDS6_INFO_SOCKETS = 10015
RECORD_SIZES = {10000: 40, 10001: 42, 10003: 26, 10004: 26, 10005: 26, 10006: 28, 10007: 41,
                10008: 68, 10011: 65, 10012: 50, 10013: 50, 10014: 50, 10015: 52, 10016: 64,
                10017: 92}


def get(sock, level, option, room):
    value, length = create_string_buffer(64), c_int(room)
    libc("getsockopt", sock, level, option, value, byref(length))
    return value.raw[:length.value]


def records(sock, option, layout):
    return list(struct.iter_unpack(layout, info_table(sock, option)[1]))


def messages(sock, option):
    """Length, local address and port, and remote address and port of each message in a table."""
    return [(length, (socket.inet_ntoa(local), socket.ntohs(local_port)),
             (socket.inet_ntoa(remote), socket.ntohs(remote_port)))
            for length, local, remote, local_port, remote_port
            in records(sock, option, "=8xI4s4sHH2x")]


class OtherCalls(Case):
    def test_protocol_must_be_zero_and_type_flags_known(self):
        with self.fails(errno.ESOCKTNOSUPPORT):
            libc("socket", AF_RDS, int(SOCK_SEQPACKET), 1)
        for kind in (11, SOCK_SEQPACKET | 0x100):
            with self.fails(errno.EINVAL):
                libc("socket", AF_RDS, kind, 0)

    def test_socketpair_is_not_supported(self):
        with self.fails(errno.EOPNOTSUPP):
            socket.socketpair(AF_RDS, SOCK_SEQPACKET)

    def test_shutdown_is_not_supported_and_changes_nothing(self):
        tx, rx, _ = self.pair()
        for sock in (tx, rx):
            for how in (0, 1, 2, 9):
                with self.fails(errno.EOPNOTSUPP):
                    sock.shutdown(how)
        self.assert_next_is_fresh(tx, rx)

    def test_queue_length_ioctls_are_unknown(self):
        sock = self.bound()
        for request in (termios.FIONREAD, termios.TIOCOUTQ, termios.TCGETS, 0x8905, 0x89E2):
            with self.fails(errno.ENOTTY):
                fcntl.ioctl(sock, request, bytes(64))

    def test_file_and_interface_ioctls_work(self):
        sock = self.bound()
        fcntl.ioctl(sock, termios.FIONBIO, struct.pack("i", 1))
        with self.fails(errno.EAGAIN):
            os.read(sock.fileno(), 1)
        fcntl.ioctl(sock, termios.FIONCLEX)
        self.assertTrue(sock.get_inheritable())
        self.assertEqual(fcntl.ioctl(sock, SIOCGIFINDEX, b"lo" + bytes(38))[16], 1)


class SocketLevel(Case):
    def test_buffer_sizes_have_defaults_and_minima(self):
        sock = self.rds()
        for option, least in ((SO_SNDBUF, 4608), (SO_RCVBUF, 2304)):
            self.assertEqual(sock.getsockopt(SOL_SOCKET, option), 212992)
            for asked, reported in ((0, least), (least // 2, least), (least // 2 + 1, least + 2)):
                sock.setsockopt(SOL_SOCKET, option, asked)
                self.assertEqual(sock.getsockopt(SOL_SOCKET, option), reported)

    def test_negative_size_is_the_most_unless_forced(self):
        sock = self.rds()
        for option, forced, least in ((SO_SNDBUF, SO_SNDBUFFORCE, 4608),
                                      (SO_RCVBUF, SO_RCVBUFFORCE, 2304)):
            sock.setsockopt(SOL_SOCKET, option, -1)
            self.assertGreaterEqual(sock.getsockopt(SOL_SOCKET, option), 425984)
            if os.geteuid() == 0:
                sock.setsockopt(SOL_SOCKET, forced, -1)
                self.assertEqual(sock.getsockopt(SOL_SOCKET, option), least)
            with self.fails(errno.ENOPROTOOPT):
                sock.getsockopt(SOL_SOCKET, forced)

    def test_values_are_cut_to_the_room_given(self):
        sock = self.rds()
        for option, value in ((socket.SO_DOMAIN, AF_RDS), (SO_SNDBUF, 212992)):
            for room in (0, 1, 4, 8):
                self.assertEqual(get(sock, SOL_SOCKET, option, room),
                                 struct.pack("i", value)[:room])
            with self.fails(errno.EINVAL):
                get(sock, SOL_SOCKET, option, -1)

    def test_short_and_null_values_are_refused(self):
        sock = self.rds()
        for code, value, length in ((errno.EINVAL, bytes(4), 3), (errno.EINVAL, bytes(4), -1),
                                    (errno.EFAULT, None, 4)):
            with self.fails(code):
                libc("setsockopt", sock, SOL_SOCKET, SO_SNDBUF, value, length)

    def test_timeouts_read_back_and_are_checked(self):
        sock = self.rds()
        for option in (socket.SO_RCVTIMEO, socket.SO_SNDTIMEO):
            self.assertEqual(get(sock, SOL_SOCKET, option, 64), bytes(16))
            sock.setsockopt(SOL_SOCKET, option, timeval(1.5))
            for code, value in ((errno.EDOM, struct.pack("ll", 0, 1_000_000)),
                                (errno.EDOM, struct.pack("ll", 0, -1)), (errno.EINVAL, bytes(15))):
                with self.fails(code):
                    sock.setsockopt(SOL_SOCKET, option, value)
            self.assertEqual(get(sock, SOL_SOCKET, option, 64), timeval(1.5))
            for seconds in (2**62, -1):
                sock.setsockopt(SOL_SOCKET, option, struct.pack("ll", seconds, 0))
                self.assertEqual(get(sock, SOL_SOCKET, option, 64), bytes(16))

    def test_generic_options_read_back_and_do_no_harm(self):
        tx, rx, _ = self.pair()
        for option in (socket.SO_REUSEADDR, socket.SO_BROADCAST, socket.SO_KEEPALIVE,
                       socket.SO_DONTROUTE, socket.SO_OOBINLINE, socket.SO_PRIORITY,
                       socket.SO_PASSCRED, socket.SO_PASSSEC):
            for sock in (tx, rx):
                self.assertEqual(sock.getsockopt(SOL_SOCKET, option), 0)
                sock.setsockopt(SOL_SOCKET, option, 1)
                self.assertEqual(sock.getsockopt(SOL_SOCKET, option), 1)
        self.assert_next_is_fresh(tx, rx)
        self.assert_empty(rx)

    def test_options_of_unix_sockets_are_absent(self):
        sock = self.bound()
        self.assertEqual(get(sock, SOL_SOCKET, socket.SO_PEERCRED, 12),
                         struct.pack("iii", 0, -1, -1))
        with self.fails(errno.EOPNOTSUPP):
            sock.setsockopt(SOL_SOCKET, 42, 0)  # SO_PEEK_OFF

    def test_peername_option_follows_connect(self):
        sock = self.bound()
        with self.fails(errno.ENOTCONN):
            get(sock, SOL_SOCKET, SO_PEERNAME, 16)
        sock.connect((ADDR, 9))
        self.assertEqual(get(sock, SOL_SOCKET, SO_PEERNAME, 16), sockaddr(ADDR, 9))

    def test_other_levels_are_unknown(self):
        sock = self.bound()
        for level in (socket.IPPROTO_IP, socket.IPPROTO_TCP, socket.IPPROTO_IPV6, 999):
            with self.fails(errno.ENOPROTOOPT):
                sock.setsockopt(level, 1, 1)
            with self.fails(errno.ENOPROTOOPT):
                sock.getsockopt(level, 1)


class RdsLevel(Case):
    def test_booleans_need_a_whole_int(self):
        sock = self.rds()
        for option in (RDS_RECVERR, RDS_CONG_MONITOR):
            with self.fails(errno.EINVAL):
                sock.setsockopt(SOL_RDS, option, b"\1")
            with self.fails(errno.EFAULT):
                libc("setsockopt", sock, SOL_RDS, option, None, 4)
            sock.setsockopt(SOL_RDS, option, bytes(8))
        with self.fails(errno.EINVAL):
            get(sock, SOL_RDS, RDS_RECVERR, 3)
        self.assertEqual(get(sock, SOL_RDS, RDS_RECVERR, 8), bytes(4))

    def test_monitor_and_cancel_cannot_be_read_nor_tables_set(self):
        sock = self.bound()
        for option in (RDS_CONG_MONITOR, RDS_CANCEL_SENT_TO):
            with self.fails(errno.ENOPROTOOPT):
                sock.getsockopt(SOL_RDS, option)
        with self.fails(errno.ENOPROTOOPT):
            sock.setsockopt(SOL_RDS, RDS_INFO_SOCKETS, 1)

    def test_transport_is_exactly_an_int_and_is_chosen_once(self):
        sock = self.rds()
        for code, value in ((errno.EINVAL, struct.pack("ii", 2, 0)), (errno.EINVAL, -1),
                            (errno.EINVAL, 3), (errno.ENOPROTOOPT, 1)):
            with self.fails(code):
                sock.setsockopt(SOL_RDS, SO_RDS_TRANSPORT, value)
        sock.setsockopt(SOL_RDS, SO_RDS_TRANSPORT, RDS_TRANS_TCP)
        self.assertEqual(sock.getsockopt(SOL_RDS, SO_RDS_TRANSPORT), RDS_TRANS_TCP)
        with self.fails(errno.EOPNOTSUPP):
            sock.setsockopt(SOL_RDS, SO_RDS_TRANSPORT, 99)

    def test_cancel_takes_any_address_of_either_length(self):
        for sock in (self.bound(), self.bound6()[0]):
            for name in (bytes(16), sockaddr(ADDR, 9), sockaddr(ADDR6, 9), sockaddr("ff02::1", 9)):
                sock.setsockopt(SOL_RDS, RDS_CANCEL_SENT_TO, name)

    def test_tos_is_fixed_by_the_first_send(self):
        tx, rx = self.networked(), self.networked()
        for request in (SIOCRDSSETTOS, SIOCRDSGETTOS):
            with self.fails(errno.EFAULT):
                libc("ioctl", tx, request, None)
        self.assert_next_is_fresh(tx, rx)
        with self.fails(errno.EINVAL):
            fcntl.ioctl(tx, SIOCRDSSETTOS, b"\0")

    def test_tos_is_kept_once_on_rdma_and_is_zero_on_tcp(self):
        rdma, tcp = self.rds(), self.rds()
        for sock, transport, kept in ((rdma, RDS_TRANS_IB, b"\3"), (tcp, RDS_TRANS_TCP, b"\0")):
            sock.setsockopt(SOL_RDS, SO_RDS_TRANSPORT, transport)
            fcntl.ioctl(sock, SIOCRDSSETTOS, b"\3")
            self.assertEqual(fcntl.ioctl(sock, SIOCRDSGETTOS, b"\xff"), kept)
        with self.fails(errno.EINVAL):
            fcntl.ioctl(rdma, SIOCRDSSETTOS, b"\4")


class Tables(Case):
    def test_every_table_has_its_record_size(self):
        sock = self.bound()
        for option in range(10000, 10019):
            if option in RECORD_SIZES:
                each, table = info_table(sock, option)
                self.assertEqual((option, each, len(table) % each),
                                 (option, RECORD_SIZES[option], 0))
            else:
                with self.fails(errno.ENOPROTOOPT):
                    info_table(sock, option)

    def test_short_buffer_gives_enospc_and_the_size_needed(self):
        sock, length = self.bound(), c_int(8)
        with self.fails(errno.ENOSPC):
            libc("getsockopt", sock, SOL_RDS, RDS_INFO_SOCKETS, create_string_buffer(8),
                 byref(length))
        self.assertTrue(length.value >= 28 and length.value % 28 == 0)
        with self.fails(errno.EINVAL):
            get(sock, SOL_RDS, RDS_INFO_SOCKETS, -1)

    def test_socket_record_has_sizes_peer_and_inode(self):
        sock = self.bound()
        sock.setsockopt(SOL_SOCKET, SO_SNDBUF, 20000)
        sock.setsockopt(SOL_SOCKET, SO_RCVBUF, 30000)
        sock.connect((ADDR, 9))
        host, port = socket.inet_aton(ADDR), socket.htons(sock.getsockname()[1])
        self.assertIn((20000, host, host, port, socket.htons(9), 30000,
                       os.fstat(sock.fileno()).st_ino),
                      records(sock, RDS_INFO_SOCKETS, "=I4s4sHHIQ"))

    def test_ipv6_table_lists_every_socket_and_ipv4_table_only_its_own(self):
        four, (six, _), unbound = self.bound(), self.bound6(), self.rds()
        inodes = [os.fstat(sock.fileno()).st_ino for sock in (four, six, unbound)]
        hosts = {inode: host for host, inode in records(four, RDS6_INFO_SOCKETS, "=4x16s24xQ")}
        self.assertEqual([hosts[inode] for inode in inodes],
                         [socket.inet_pton(socket.AF_INET6, host)
                          for host in ("::ffff:" + ADDR, ADDR6, "::")])
        listed = [inode for inode, in records(four, RDS_INFO_SOCKETS, "=20xQ")]
        self.assertEqual([inode in listed for inode in inodes], [True, False, False])

    def test_unread_messages_are_listed_until_they_are_read(self):
        tx, rx, to = self.pair()
        sent = [b"abc", b"defgh"]
        for message in sent:
            tx.sendto(message, to)
        rx.recv(1, MSG_PEEK)

        def unread():
            return [record for record in messages(tx, RDS_INFO_RECV_MESSAGES) if record[1] == to]

        expected = [(len(message), to, tx.getsockname()) for message in sent]
        self.eventually(lambda: unread() == expected, "both messages listed")
        self.assert_receives(rx, sent)
        self.assertEqual(unread(), [])


class SilentPeerTables(Case):
    enabled = bool(SILENT_ADDR)

    def test_connection_is_listed_as_not_connected(self):
        tx, _ = self.stalled()
        pair = (socket.inet_aton(ADDR), socket.inet_aton(SILENT_ADDR))
        found = [(name.rstrip(b"\0"), flags & 4) for *hosts, name, flags
                 in records(tx, RDS_INFO_CONNECTIONS, "=16x4s4s16sBx") if tuple(hosts) == pair]
        self.assertIn(found[0], [(b"tcp", 0), (b"infiniband", 0)])

    def test_waiting_messages_are_listed_until_they_are_cancelled(self):
        tx, nowhere = self.stalled()

        def waiting():
            return [(length, remote[1])
                    for table in (RDS_INFO_SEND_MESSAGES, RDS_INFO_RETRANS_MESSAGES)
                    for length, local, remote in messages(tx, table)
                    if local[1] == tx.getsockname()[1]]

        self.eventually(lambda: waiting() == [(1024, nowhere[1])] * 8, "eight messages listed")
        tx.setsockopt(SOL_RDS, RDS_CANCEL_SENT_TO, sockaddr(*nowhere))
        self.assertEqual(waiting(), [])
