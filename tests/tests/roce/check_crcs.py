"""Has Scapy compute the invariant CRC of each RoCEv2 packet in a capture, and prints how many agreed."""

import sys

from scapy.contrib.roce import BTH
from scapy.layers.inet import UDP
from scapy.utils import rdpcap

count = 0
for frame in rdpcap(sys.argv[1]):
    if BTH in frame:
        sent = bytes(frame[UDP])[-4:]
        if frame[BTH].compute_icrc(None) != sent:
            sys.exit(f"wrong CRC: {frame!r}")
        count += 1
print(count)
