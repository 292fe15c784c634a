"""Hosts in network namespaces, joined by a router that delays, drops and throttles. Needs root and iproute2.

Each host's only interface is a TUN device that this process holds, so nothing can leave the machine.
"""

import fcntl
import heapq
import os
import random
import select
import struct
import subprocess
import threading
import time
from collections.abc import Sequence
from typing import Self

TUNSETIFF, IFF_TUN_NO_PI = 0x400454CA, 0x1001
QUEUE_SECONDS = 0.2
"""A throttled uplink drops what would wait longer than this."""


def _opens_connection(packet: bytes) -> bool:
    """Whether it is TCP with SYN and without ACK."""
    return packet[9] == 6 and packet[4 * (packet[0] & 15) + 13] & 0x12 == 0x02


class Wan:
    def __init__(
        self, hosts: int, delay: float, loss: float = 0.0, megabits: Sequence[float | None] = (), mtu: int = 1500
    ) -> None:
        """`megabits` gives each host's uplink. Where it is None or left out, there is no limit."""
        self.addresses = [f"10.77.0.{index + 1}" for index in range(hosts)]
        self.cut_off: set[int] = set()
        """The hosts on the far side of a partition."""
        self.firewalled: set[int] = set()
        """The hosts that accept no connection."""
        self.carried = 0
        """Bytes delivered so far."""
        self._names = [f"phx{os.getpid()}h{index}" for index in range(hosts)]
        self._delay, self._loss, self._megabits, self._mtu = delay, loss, megabits or [None] * hosts, mtu
        self._devices: list[int] = []
        self._running = True
        self._router = threading.Thread(target=self._route)

    def on(self, host: int, *command: object) -> list[str]:
        """`command`, as run on that host."""
        return ["ip", "netns", "exec", self._names[host], *map(str, command)]

    def __enter__(self) -> Self:
        for name, address in zip(self._names, self.addresses, strict=True):
            self._devices.append(device := os.open("/dev/net/tun", os.O_RDWR))
            fcntl.ioctl(device, TUNSETIFF, struct.pack("16sH22x", name.encode(), IFF_TUN_NO_PI))
            for words in (
                f"netns add {name}",
                f"link set {name} netns {name}",
                f"-n {name} link set {name} name wan mtu {self._mtu}",
                f"-n {name} address add {address}/24 dev wan",
                f"-n {name} link set wan up",
                f"-n {name} link set lo up",
            ):
                subprocess.run(["ip", *words.split()], check=True)
        self._router.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._running = False
        self._router.join()
        for name, device in zip(self._names, self._devices, strict=True):
            os.close(device)
            subprocess.run(["ip", "netns", "delete", name], check=True)

    def _route(self) -> None:
        rng, free_at = random.Random(0), [0.0] * len(self._devices)
        flying: list[tuple[float, int, bytes]] = []
        while self._running:
            patience = max(0.0, min(0.1, flying[0][0] - time.monotonic())) if flying else 0.1
            for device in select.select(self._devices, [], [], patience)[0]:
                packet, source, now = os.read(device, 1 << 16), self._devices.index(device), time.monotonic()
                target = packet[19] - 1  # The last byte of an IPv4 destination.
                routable = packet[0] >> 4 == 4 and 0 <= target < len(self._devices)
                apart = (source in self.cut_off) != (target in self.cut_off)
                apart |= target in self.firewalled and _opens_connection(packet)
                if routable and not apart and rng.random() >= self._loss and free_at[source] < now + QUEUE_SECONDS:
                    megabits = self._megabits[source]
                    free_at[source] = max(free_at[source], now) + (8e-6 * len(packet) / megabits if megabits else 0)
                    heapq.heappush(flying, (free_at[source] + self._delay, target, packet))
            while flying and flying[0][0] <= time.monotonic():
                _, target, packet = heapq.heappop(flying)
                self.carried += os.write(self._devices[target], packet)
