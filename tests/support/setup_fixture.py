"""Meddling with a communicator's creation, from between two ranks that are threads."""

import contextlib
import hashlib
import itertools
import os
import select
import socket
import time
import uuid
from concurrent.futures import ThreadPoolExecutor

import r4d


def outcome(create):
    try:
        create().close()
    except r4d.Error as error:
        return type(error), str(error)
    return None, "it worked"


def this_build():
    """The release and the hash of its sources, as the ranks send them to each other."""
    sent = []
    r4d.Communicator(0, 1, "cpu", exchange=lambda mine: sent.append(mine) or [mine]).close()
    return sent[0][1 : 1 + sent[0][0]]


def held():
    """This process's descriptors, and its mappings of r4d's shared memory."""
    with open("/proc/self/maps") as maps:
        return len(os.listdir("/proc/self/fd")), maps.read().count("memfd:r4d")


def resident_bytes():
    with open("/proc/self/statm") as pages:
        return int(pages.read().split()[1]) * os.sysconf("SC_PAGESIZE")


def join(name, rank, world=2, timeout=20):
    return r4d.Communicator(rank, world, "cpu", rendezvous=name, timeout=timeout, max_bytes=1024)


def address(name):
    """As in src/bootstrap/socket.rs."""
    return f"\0r4d/{os.geteuid()}/{hashlib.sha1(name.encode()).hexdigest()}"


def listen(name):
    listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    listener.bind(address(name))
    listener.listen()
    return listener


def dial(name, keep_trying=lambda: True):
    caller = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    while caller.connect_ex(address(name)) and keep_trying():
        time.sleep(0.0005)
    return caller


def _relay(one, other, meddle):
    for number in itertools.count():
        source = select.select([one, other], [], [])[0][0]
        packet, descriptors, *_ = socket.recv_fds(source, 4096, 1)
        try:
            if not (passed := packet and meddle(number, packet, descriptors)):
                return
            socket.send_fds(other if source is one else one, [passed], descriptors)
        finally:
            for descriptor in descriptors:
                os.close(descriptor)


def create_through(meddle, timeout):
    """The outcomes of two ranks whose packets become `meddle(number, packet, descriptors)`.

    It may change the list of descriptors. If it gives nothing, both ranks are cut off.
    """
    names = [str(uuid.uuid4()) for _ in range(2)]
    with listen(names[1]) as listener, ThreadPoolExecutor() as threads:
        ranks = [threads.submit(outcome, lambda r=r: join(names[r], r, 2, timeout)) for r in (0, 1)]
        with (
            dial(names[0], lambda: not ranks[0].done()) as root,
            listener.accept()[0] as peer,
            contextlib.suppress(OSError),
        ):
            _relay(root, peer, meddle)
        return [rank.result() for rank in ranks]
