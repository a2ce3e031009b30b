"""Lets a process reach the tests' own loopback servers and nothing else."""

import os
import sys

PORTS = "CTRFORGE_TEST_PORTS"
RECORD = "CTRFORGE_TEST_REFUSALS"
_LOOKUPS = ("socket.getaddrinfo", "socket.gethostbyname", "socket.gethostbyaddr")


class Refused(BaseException):
    """Not an Exception, because Google's libraries swallow those."""


def refuse(*details, **named):
    with open(os.environ[RECORD], "a") as record:
        print(details, named, file=record)
    raise Refused(details)


def audit(event, arguments):
    if not event.startswith("socket.") or PORTS not in os.environ:
        return
    if event in _LOOKUPS and arguments[0] != "127.0.0.1":
        refuse(event, arguments[0])
    if event in ("socket.connect", "socket.sendto") and isinstance(address := arguments[1], tuple):
        host, port = address[:2]
        if host != "127.0.0.1" or str(port) not in os.environ[PORTS].split():
            refuse(event, address)


def close_other_doors(replace):
    """gRPC opens its sockets in C, where no audit hook sees them."""
    import google.auth
    import grpc

    replace(google.auth, "default", refuse)

    def to_an_open_port(target, *details, real=grpc.insecure_channel, **named):
        host, _, port = target.partition(":")
        if host != "127.0.0.1" or port not in os.environ.get(PORTS, "").split():
            refuse(target)
        return real(target, *details, **named)

    for module in (grpc, grpc.aio):
        for name in ("secure_channel", "insecure_channel"):
            replace(module, name, refuse)
    replace(grpc, "insecure_channel", to_an_open_port)


sys.addaudithook(audit)
