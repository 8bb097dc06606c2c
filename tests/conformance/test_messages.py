"""Flags, lengths, control messages and bad pointers in send and receive. Run through af_rds.py."""

import errno
import os
import select
import socket
import struct
import time
from ctypes import addressof, byref, c_int, create_string_buffer
from socket import MSG_CTRUNC, MSG_DONTWAIT, MSG_PEEK, MSG_TRUNC, SOL_SOCKET

from af_rds import (
    ADDR,
    MAX_MESSAGE,
    PATIENCE,
    PAUSE,
    RDS_CONG_MONITOR,
    SO_TIMESTAMP,
    SOL_RDS,
    Case,
    Iovec,
    Job,
    Msghdr,
    events,
    libc,
    message_vector,
    size_t,
    sockaddr,
    timeval,
)

MSG_WAITFORONE = 0x10000
SO_TIMESTAMPNS = 35
SO_TIMESTAMP_NEW = 63


def header(name=None, control=None, **fields):
    """A struct msghdr with one buffer of 16 bytes, which keeps all its parts alive."""
    data = create_string_buffer(16)
    parts = (Iovec * 1025)(Iovec(addressof(data), 16))
    message = Msghdr(iov=parts, iovlen=1)
    message.kept = [data]
    for field, value in (("name", name), ("control", control)):
        if value is not None:
            message.kept.append(create_string_buffer(value, 256))
            setattr(message, field, addressof(message.kept[-1]))
            setattr(message, field + "len", len(value))
    for field, value in fields.items():
        setattr(message, field, value)
    return message


def control(level, kind, data=b"", length=None):
    length = 16 + len(data) if length is None else length
    return struct.pack("Lii", length, level, kind) + data + bytes(-len(data) % 8)


def arrive(tx, rx, message=b"x"):
    tx.sendto(message, rx.getsockname())
    rx.recv(1, MSG_PEEK)


class SendArguments(Case):
    def test_flags_that_mean_nothing_to_rds_are_refused(self):
        tx, rx, to = self.pair()
        for flag in (MSG_PEEK, socket.MSG_DONTROUTE, MSG_TRUNC, socket.MSG_EOR, socket.MSG_WAITALL,
                     socket.MSG_CONFIRM, socket.MSG_FASTOPEN):
            with self.fails(errno.EOPNOTSUPP):
                tx.sendto(b"x", flag, to)
        self.assertEqual(libc("sendmsg", tx, byref(header(sockaddr(*to), flags=0x81)), 0), 16)
        self.assert_receives(rx, [bytes(16)])

    def test_checks_come_in_order_flags_address_binding_size_control(self):
        unbound, (tx, _, to) = self.rds(), self.pair()
        large, unknown = [bytes(2 * MAX_MESSAGE)], [(SOL_RDS, 999, b"")]
        for code, sock, flags, name in ((errno.EOPNOTSUPP, unbound, socket.MSG_OOB, ("0.0.0.0", 9)),
                                        (errno.EINVAL, unbound, 0, ("0.0.0.0", 9)),
                                        (errno.ENOTCONN, unbound, 0, to),
                                        (errno.EMSGSIZE, tx, 0, to)):
            with self.fails(code):
                sock.sendmsg(large, unknown, flags, name)

    def test_null_pointers_fault_and_send_nothing(self):
        tx, rx, to = self.pair()
        with self.fails(errno.EFAULT):
            libc("sendto", tx, None, size_t(1), 0, sockaddr(*to), 16)
        with self.fails(errno.EFAULT):
            libc("sendmsg", tx, None, 0)
        with self.fails(errno.EFAULT):
            libc("sendmsg", tx, byref(header(sockaddr(*to), iov=None)), 0)
        with self.fails(errno.EFAULT):
            libc("sendmmsg", tx, None, 1, 0)
        self.assertEqual(libc("sendmmsg", tx, None, 0, 0), 0)
        self.assertEqual(libc("sendto", tx, None, size_t(0), 0, sockaddr(*to), 16), 0)
        self.assertEqual(rx.recv(64), b"")

    def test_vector_and_length_limits(self):
        tx, _, to = self.pair()
        name = sockaddr(*to)
        self.assertEqual(libc("sendmsg", tx, byref(header(name, iovlen=0)), 0), 0)
        self.assertEqual(libc("sendmsg", tx, byref(header(name, iovlen=1024)), 0), 16)
        self.assertEqual(libc("sendmsg", tx, byref(header(name, namelen=200)), 0), 16)
        negative = header(name)
        negative.iov[0].len = 1 << 63
        for code, message in ((errno.EMSGSIZE, header(name, iovlen=1025)),
                              (errno.EINVAL, negative),
                              (errno.EINVAL, header(name, namelen=-1)),
                              (errno.ENOTCONN, header(namelen=16)),
                              (errno.ENOBUFS, header(name, b"", controllen=1 << 32))):
            with self.fails(code):
                libc("sendmsg", tx, byref(message), 0)
        with self.fails(errno.EMSGSIZE):
            libc("sendto", tx, b"x", size_t(-1), 0, name, 16)

    def test_control_messages_of_other_levels_are_ignored(self):
        tx, rx, to = self.pair()
        for buffer in (control(0, 1, bytes(4)), control(SOL_SOCKET, socket.SCM_RIGHTS, bytes(4)),
                       bytes(8), control(0, 1, bytes(8)) + bytes(8)):
            libc("sendmsg", tx, byref(header(sockaddr(*to), buffer)), 0)
            self.assertEqual(rx.recvmsg(64, 64)[:3], (bytes(16), [], 0))

    def test_malformed_and_receive_only_control_messages_are_invalid(self):
        tx, rx, to = self.pair()
        for buffer in (control(0, 1, length=8), control(0, 1, length=99), bytes(16),
                       control(0, 1, bytes(8)) + bytes(16), control(SOL_RDS, 5, bytes(8))):
            with self.fails(errno.EINVAL):
                libc("sendmsg", tx, byref(header(sockaddr(*to), buffer)), 0)
        self.assert_next_is_fresh(tx, rx)

    def test_ping_with_a_payload_gets_an_empty_answer(self):
        sock = self.bound()
        self.assertEqual(sock.sendto(b"abc", (ADDR, 0)), 3)
        self.assertEqual(sock.recvfrom(64), (b"", (ADDR, 0)))

    def test_sendfile_and_splice_are_refused(self):
        (tx, rx, to), (read_end, write_end) = self.pair(), os.pipe()
        tx.connect(to)
        os.write(write_end, b"abc")
        with self.fails(errno.EOPNOTSUPP):
            os.splice(read_end, tx.fileno(), 3)
        with open(__file__, "rb") as file, self.fails(errno.EOPNOTSUPP):
            os.sendfile(tx.fileno(), file.fileno(), 0, 5)
        self.assert_next_is_fresh(tx, rx)


class ReceiveArguments(Case):
    def test_unbound_socket_is_merely_empty(self):
        sock = self.rds()
        self.assert_empty(sock)
        self.assertTrue(events(sock, select.POLLOUT))

    def test_oob_and_error_queue_give_nothing_and_take_nothing(self):
        tx, rx, _ = self.pair()
        arrive(tx, rx)
        self.assertEqual(rx.recvmsg(64, 64, socket.MSG_OOB), (b"", [], 0, None))
        with self.fails(errno.EAGAIN):
            rx.recv(64, socket.MSG_ERRQUEUE)
        self.assertEqual(rx.recv(64, socket.MSG_WAITALL | socket.MSG_NOSIGNAL), b"x")

    def test_trunc_flag_gives_the_whole_length(self):
        tx, rx, _ = self.pair()
        arrive(tx, rx, bytes(100))
        message = header()
        self.assertEqual(libc("recvmsg", rx, byref(message), int(MSG_TRUNC)), 100)
        self.assertEqual(message.flags, MSG_TRUNC)
        self.assert_empty(rx)

    def test_empty_read_keeps_the_message_and_empty_recv_takes_it(self):
        tx, rx, _ = self.pair()
        arrive(tx, rx)
        self.assertEqual(libc("read", rx, None, size_t(0)), 0)
        self.assertEqual(os.readv(rx.fileno(), [bytearray()]), 0)
        self.assertEqual(rx.recv(1, MSG_PEEK | MSG_DONTWAIT), b"x")
        self.assertEqual(libc("recv", rx, None, size_t(0), 0), 0)
        self.assert_empty(rx)

    def test_readv_and_preadv2_scatter_one_message(self):
        tx, rx, _ = self.pair()
        for read in (os.readv, lambda fd, parts: os.preadv(fd, parts, -1, os.RWF_NOWAIT)):
            arrive(tx, rx, b"abcde")
            parts = [bytearray(2), bytearray(2)]
            self.assertEqual((read(rx.fileno(), parts), parts), (4, [b"ab", b"cd"]))
        with self.fails(errno.EAGAIN):
            os.preadv(rx.fileno(), parts, -1, os.RWF_NOWAIT)

    def test_bad_arguments_leave_the_message_queued(self):
        tx, rx, _ = self.pair()
        arrive(tx, rx)
        for code, function, *arguments in (
                (errno.EFAULT, "recv", None, size_t(1), 0),
                (errno.EFAULT, "read", None, size_t(1)),
                (errno.EFAULT, "recvmsg", None, 0),
                (errno.EINVAL, "recvmsg", byref(header(b"", namelen=-1)), 0),
                (errno.EMSGSIZE, "recvmsg", byref(header(iovlen=1025)), 0),
                (errno.EINVAL, "readv", header().iov, 1025)):
            with self.fails(code):
                libc(function, rx, *arguments)
        self.assertEqual(rx.recv(64, MSG_DONTWAIT), b"x")

    def test_bad_name_length_is_noticed_after_the_message_is_taken(self):
        tx, rx, _ = self.pair()
        for code, length in ((errno.EFAULT, None), (errno.EINVAL, byref(c_int(-1)))):
            arrive(tx, rx)
            with self.fails(code):
                libc("recvfrom", rx, None, size_t(0), 0, create_string_buffer(16), length)
            self.assert_empty(rx)

    def test_name_is_cut_to_its_buffer_and_absent_name_keeps_its_length(self):
        tx, rx, _ = self.pair()
        arrive(tx, rx)
        short, absent = header(b"\xee" * 8, namelen=4), header(namelen=7, controllen=9, flags=0x55)
        libc("recvmsg", rx, byref(short), int(MSG_PEEK))
        self.assertEqual((short.namelen, short.kept[1].raw[:8]),
                         (16, sockaddr(*tx.getsockname())[:4] + b"\xee" * 4))
        libc("recvmsg", rx, byref(absent), 0)
        self.assertEqual((absent.namelen, absent.controllen, absent.flags), (7, 0, 0))

    def test_long_timeout_is_not_cut_short(self):
        rx, start = self.bound(), time.monotonic()
        rx.setsockopt(SOL_SOCKET, socket.SO_RCVTIMEO, timeval(1.5))
        with self.fails(errno.ETIMEDOUT):
            rx.recv(1)
        self.assertGreater(time.monotonic() - start, 1.45)

    def test_blocked_call_ignores_a_later_timeout_and_o_nonblock(self):
        tx, rx, to = self.pair()
        job = Job(rx.recv, 8)
        time.sleep(5 * PAUSE)
        rx.setsockopt(SOL_SOCKET, socket.SO_RCVTIMEO, timeval(0.001))
        os.set_blocking(rx.fileno(), False)
        time.sleep(1.5)
        tx.sendto(b"late", to)
        self.assertEqual(job.result(), b"late")

    def test_negative_timeout_means_no_wait(self):
        rx = self.bound()
        rx.setsockopt(SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack("ll", -1, 0))
        with self.fails(errno.ETIMEDOUT):
            rx.recv(1)


class Batches(Case):
    def setUp(self):
        self.tx, self.rx, self.to = self.pair()
        self.buffers = [create_string_buffer(16) for _ in range(6)]
        self.vector = message_vector(self.buffers[:3], self.buffers[3:])

    def receive(self, flags=0, timeout=None):
        return libc("recvmmsg", self.rx, self.vector, 3, int(flags), timeout)

    def test_waitforone_waits_only_for_the_first(self):
        Job(self.tx.sendto, b"x", self.to, delay=PAUSE)
        self.assertEqual(self.receive(MSG_WAITFORONE), 1)

    def test_dontwait_takes_what_is_there(self):
        arrive(self.tx, self.rx)
        self.assertEqual(self.receive(MSG_DONTWAIT), 1)
        with self.fails(errno.EAGAIN):
            self.receive(MSG_DONTWAIT)

    def test_timeout_is_looked_at_after_each_message(self):
        for _ in range(2):
            arrive(self.tx, self.rx)
        with self.fails(errno.EINVAL):
            self.receive(timeout=create_string_buffer(struct.pack("ll", 0, -1)))
        self.assertEqual(self.receive(timeout=create_string_buffer(16)), 1)

    def test_socket_timeout_ends_a_partial_batch(self):
        arrive(self.tx, self.rx)
        self.rx.setsockopt(SOL_SOCKET, socket.SO_RCVTIMEO, timeval(0.05))
        self.assertEqual(self.receive(), 1)


class Timestamps(Case):
    def test_each_option_gives_microseconds(self):
        for option, kind in ((SO_TIMESTAMPNS, SO_TIMESTAMP), (SO_TIMESTAMP_NEW, SO_TIMESTAMP_NEW)):
            tx, rx, _ = self.pair()
            rx.setsockopt(SOL_SOCKET, option, 1)
            self.assertEqual([rx.getsockopt(SOL_SOCKET, o) for o in (SO_TIMESTAMP, option)], [0, 1])
            arrive(tx, rx)
            [(level, found, data)] = rx.recvmsg(1, 64)[1]
            seconds, micros = struct.unpack("ll", data)
            self.assertEqual((level, found), (SOL_SOCKET, kind))
            self.assertLess(micros, 1_000_000)
            self.assertAlmostEqual(seconds, time.time(), delta=PATIENCE)

    def test_short_control_buffer_is_flagged_and_filled(self):
        tx, rx, _ = self.pair()
        rx.setsockopt(SOL_SOCKET, SO_TIMESTAMP, 1)
        arrive(tx, rx)
        for room, used in ((0, 0), (8, 0), (16, 16), (20, 20), (31, 31), (32, 32), (64, 32)):
            message = header(control=bytes(room))
            libc("recvmsg", rx, byref(message), int(MSG_PEEK))
            self.assertEqual((message.controllen, message.flags), (used, MSG_CTRUNC * (room < 32)))
            self.assertEqual(struct.unpack_from("L", message.kept[1].raw)[0], used)

    def test_option_must_be_on_at_arrival_and_at_reading(self):
        tx, rx, _ = self.pair()
        for at_arrival in (0, 1):
            rx.setsockopt(SOL_SOCKET, SO_TIMESTAMP, at_arrival)
            arrive(tx, rx)
            rx.setsockopt(SOL_SOCKET, SO_TIMESTAMP, 1 - at_arrival)
            self.assertEqual(rx.recvmsg(1, 64)[1], [])


class CongestionNotices(Case):
    def noticed(self):
        """A monitoring socket that has a notice waiting."""
        tx = self.networked()
        rx, held = self.congested(tx)
        time.sleep(PAUSE)
        tx.setsockopt(SOL_RDS, RDS_CONG_MONITOR, 1)
        with self.fails(errno.ENOBUFS):
            tx.sendto(b"x", MSG_DONTWAIT, rx.getsockname())
        self.assertEqual(events(tx, select.POLLOUT), select.POLLOUT)
        self.assert_receives(rx, held)
        self.assertEqual(events(tx, select.POLLIN, PATIENCE), select.POLLIN)
        return tx

    def test_notice_is_lost_without_room_for_it(self):
        tx = self.noticed()
        self.assertEqual(tx.recvmsg(64, 0, MSG_DONTWAIT), (b"", [], MSG_CTRUNC, None))
        self.assert_empty(tx)

    def test_peek_takes_the_notice(self):
        tx = self.noticed()
        self.assertEqual(len(tx.recvmsg(64, 64, MSG_PEEK | MSG_DONTWAIT)[1]), 1)
        self.assert_empty(tx)

    def test_notice_comes_before_messages(self):
        tx = self.noticed()
        self.networked().sendto(b"later", tx.getsockname())
        self.assertEqual([tx.recv(64), tx.recv(64)], [b"", b"later"])
