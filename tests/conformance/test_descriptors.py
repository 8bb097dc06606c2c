"""More ways to copy, pass, close and wait on a socket. Run through af_rds.py."""

import ctypes
import errno
import fcntl
import functools
import os
import select
import signal
import socket
import struct
import subprocess
import sys
from ctypes import byref
from select import EPOLLET, EPOLLIN, EPOLLONESHOT, EPOLLOUT, POLLIN, POLLOUT

from af_rds import (
    LIBC,
    PATIENCE,
    PAUSE,
    RDS_CANCEL_SENT_TO,
    RDS_RECVERR,
    SILENT_ADDR,
    SOL_RDS,
    Case,
    Job,
    Pollfd,
    events,
    fork,
    libc,
    size_t,
    sockaddr,
    ticking,
)

CLOSE_RANGE_CLOEXEC = 4
SYS_CLOSE = {"x86_64": 3, "aarch64": 57}


def close_as_a_stream(fd):
    LIBC.fdopen.restype = ctypes.c_void_p
    LIBC.fclose(ctypes.c_void_p(LIBC.fdopen(fd, b"r")))


def close_by_system_call(fd):
    libc("syscall", SYS_CLOSE[os.uname().machine], fd)


class Copies(Case):
    def test_every_kind_of_copy_is_the_same_socket(self):
        tx, rx, to = self.pair()
        self.allow_descriptors(4096)
        copies = [libc("dup2", rx, 100), libc("dup3", rx, 101, os.O_CLOEXEC),
                  libc("fcntl", rx, fcntl.F_DUPFD, 200),
                  libc("fcntl64", rx, fcntl.F_DUPFD_CLOEXEC, 1000)]
        rx.setsockopt(SOL_RDS, RDS_RECVERR, 1)
        rx.close()
        for fd in copies:
            with socket.socket(fileno=fd) as copy:
                self.assertEqual(copy.getsockname(), to)
                self.assertEqual(copy.getsockopt(SOL_RDS, RDS_RECVERR), 1)
                self.assert_next_is_fresh(tx, copy)
        self.bound(to[1])

    def test_failed_or_idle_dup_leaves_the_target_alone(self):
        tx, rx, _ = self.pair()
        self.assertEqual(libc("dup2", rx, rx), rx.fileno())
        for code, *arguments in ((errno.EBADF, "dup2", 999, rx), (errno.EINVAL, "dup3", rx, rx, 0),
                                 (errno.EINVAL, "dup3", tx, rx, 1)):
            with self.fails(code):
                libc(*arguments)
        self.assert_next_is_fresh(tx, rx)

    def test_dup2_of_one_socket_over_another(self):
        (tx, rx, to), other = self.pair(), self.bound()
        port = other.getsockname()[1]
        os.dup2(rx.fileno(), other.fileno())
        self.assertEqual(other.getsockname(), to)
        self.assert_next_is_fresh(tx, other)
        self.bound(port)

    def test_socket_can_be_passed_to_another_program(self):
        (tx, rx, to), (here, there) = self.pair(), socket.socketpair()
        program = ("import socket; channel = socket.socket(fileno=0); "
                   "s = socket.socket(fileno=socket.recv_fds(channel, 1, 1)[1][0]); "
                   "s.sendto(*s.recvfrom(64))")
        tx.sendto(b"queued", to)
        socket.send_fds(here, [b"x"], [rx.fileno()])
        rx.close()
        subprocess.run([sys.executable, "-S", "-c", program], stdin=there, check=True)
        self.assertEqual(tx.recvfrom(64), (b"queued", to))

    def test_socket_can_be_the_standard_input_of_a_shell(self):
        tx, rx, to = self.pair()
        tx.sendto(b"through", to)
        output = subprocess.check_output("dd bs=64 count=1 status=none; :", shell=True, stdin=rx)
        self.assertEqual(output, b"through")
        self.assert_next_is_fresh(tx, rx)

    def test_options_set_by_a_child_hold_in_the_parent(self):
        tx, rx, to = self.pair()
        self.assert_exits_cleanly(fork(lambda: (tx.connect(to), tx.setblocking(False))))
        tx.send(b"connected")
        self.assert_receives(rx, [b"connected"])
        with self.fails(errno.EAGAIN):
            os.read(tx.fileno(), 1)


class Closing(Case):
    def test_number_can_be_reused_however_it_was_closed(self):
        for close in (close_as_a_stream, close_by_system_call,
                      lambda fd: libc("close_range", fd, fd, 0), LIBC.closefrom):
            sock = self.bound()
            port, fd = sock.getsockname()[1], sock.detach()
            close(fd)
            read_end, write_end = os.pipe()
            self.assertEqual(read_end, fd)
            os.write(write_end, b"pipe")
            self.assertEqual(os.read(read_end, 64), b"pipe")
            os.closerange(read_end, write_end + 1)

            sock = self.bound(port)
            close(sock.detach())
            one, other = socket.socketpair()
            with one, other:
                self.assertEqual(one.fileno(), fd)
                one.send(b"unix")
                self.assertEqual(other.recv(64), b"unix")

    def test_close_range_may_only_mark_or_may_fail(self):
        tx, rx, _ = self.pair()
        rx.set_inheritable(True)
        libc("close_range", rx, rx, CLOSE_RANGE_CLOEXEC)
        self.assertFalse(rx.get_inheritable())
        with self.fails(errno.EINVAL):
            libc("close_range", rx, rx, 0x100)
        self.assert_next_is_fresh(tx, rx)


class Waiting(Case):
    def test_one_shot_epoll_fires_once_until_armed_again(self):
        (tx, rx, to), epoll = self.pair(), select.epoll()
        tx.sendto(b"x", to)
        rx.recv(1, socket.MSG_PEEK)
        epoll.register(rx, EPOLLIN | EPOLLONESHOT)
        for _ in range(2):
            self.assertEqual(epoll.poll(PATIENCE), [(rx.fileno(), EPOLLIN)])
            tx.sendto(b"y", to)
            self.assertEqual(epoll.poll(PAUSE), [])
            epoll.modify(rx, EPOLLIN | EPOLLONESHOT)

    def test_socket_read_dry_before_it_is_first_polled_is_not_readable(self):
        tx, rx, _ = self.pair()
        self.assert_next_is_fresh(tx, rx)
        self.assert_goes_quiet(lambda: events(rx, POLLIN))

    def test_epoll_set_can_be_polled_and_outlives_the_registered_number(self):
        (tx, rx, to), epoll = self.pair(), select.epoll()
        epoll.register(rx, EPOLLIN)
        number, copy = rx.fileno(), rx.dup()
        rx.close()
        self.assert_goes_quiet(lambda: epoll.poll(0.05))
        Job(tx.sendto, b"x", to, delay=PAUSE)
        self.assertEqual(events(epoll, POLLIN, PATIENCE), POLLIN)
        self.assertEqual(epoll.poll(0), [(number, EPOLLIN)])
        copy.recv(1)
        self.assertEqual(epoll.poll(0), [])

    def test_ppoll_and_pselect_follow_the_queue(self):
        zero, forever = struct.pack("ll", 0, 0), None

        def ppoll(sock, timeout):
            return libc("ppoll", byref(Pollfd(sock.fileno(), POLLIN)), size_t(1), timeout, None)

        def checked_ppoll(sock, timeout):
            watched = Pollfd(sock.fileno(), POLLIN)
            return libc("__ppoll_chk", byref(watched), size_t(1), timeout, None, size_t(8))

        def pselect(sock, timeout):
            readers = ctypes.create_string_buffer((1 << sock.fileno()).to_bytes(128, "little"))
            return libc("pselect", sock.fileno() + 1, readers, None, None, timeout, None)

        for wait in (ppoll, checked_ppoll, pselect):
            tx, rx, to = self.pair()
            self.assert_next_is_fresh(tx, rx)
            self.assert_goes_quiet(functools.partial(wait, rx, zero))
            Job(tx.sendto, b"x", to, delay=PAUSE)
            self.assertEqual(wait(rx, forever), 1)

    def test_poll_is_interrupted_even_with_sa_restart(self):
        rx = self.bound()
        self.assert_goes_quiet(lambda: events(rx, POLLIN, 0.05))
        with ticking(restart=True), self.fails(errno.EINTR):
            libc("poll", byref(Pollfd(rx.fileno(), POLLIN)), size_t(1), -1)

    def test_stopping_and_continuing_does_not_end_a_receive(self):
        tx, rx, to = self.pair()

        def receive():
            rx.sendto(b"ready", tx.getsockname())
            self.assertEqual(libc("recv", rx, ctypes.create_string_buffer(8), size_t(8), 0), 4)

        pid = fork(receive)
        tx.recv(64)
        os.kill(pid, signal.SIGSTOP)
        os.waitpid(pid, os.WUNTRACED)
        os.kill(pid, signal.SIGCONT)
        Job(tx.sendto, b"late", to, delay=PAUSE)
        self.assert_exits_cleanly(pid)


class SilentPeerWaiting(Case):
    enabled = bool(SILENT_ADDR)

    def test_last_message_may_overfill_the_send_buffer(self):
        tx, nowhere = self.networked(), (SILENT_ADDR, 4000)
        tx.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4000)
        for size in (3999, 4000):
            self.assertEqual(tx.sendto(bytes(size), socket.MSG_DONTWAIT, nowhere), size)
        with self.fails(errno.EAGAIN):
            tx.sendto(b"", socket.MSG_DONTWAIT, nowhere)

    def test_larger_send_buffer_makes_the_socket_writable(self):
        tx, nowhere = self.stalled()
        self.assertEqual(events(tx, POLLOUT), 0)
        tx.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 16384)
        self.assertEqual(events(tx, POLLOUT), POLLOUT)
        self.assertEqual(tx.sendto(b"x", socket.MSG_DONTWAIT, nowhere), 1)

    def test_cancel_gives_an_edge(self):
        (tx, nowhere), epoll = self.stalled(), select.epoll()
        epoll.register(tx, EPOLLOUT | EPOLLET)
        self.assertEqual(epoll.poll(PAUSE), [])
        tx.setsockopt(SOL_RDS, RDS_CANCEL_SENT_TO, sockaddr(*nowhere))
        self.assertEqual(epoll.poll(0), [(tx.fileno(), EPOLLOUT)])

    def test_signal_interrupts_a_send_that_waits_for_room(self):
        tx, nowhere = self.stalled()
        with ticking(restart=False), self.fails(errno.EINTR):
            libc("sendto", tx, b"x", size_t(1), 0, sockaddr(*nowhere), 16)
