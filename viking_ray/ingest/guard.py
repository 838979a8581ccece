"""Keeping a URL that came over the API away from the server's own network.

A name can resolve differently a moment later, so whoever checks a host must connect to the address returned here.
"""

import socket
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network

from viking_ray.errors import PermissionDenied, Unavailable

CURE = "The server's operator can allow that with the setting allow_private_networks."
_CLOUD_INTERNAL = (ip_network("168.63.129.16/32"), ip_network("192.0.0.0/24"))  # `is_global` lets these through.
_UNICAST, _NAT64 = ip_network("2000::/3"), ip_network("64:ff9b::/96")


def checked_address(host: str) -> str:
    try:
        addresses = resolve(host)
    except (OSError, UnicodeError):
        raise Unavailable(f"The host {host} cannot be found. Check the address.") from None
    if not all(map(is_public, addresses)):
        raise PermissionDenied(f"{host} is not a public address, so a URL given over the API may not reach it. {CURE}")
    return addresses[0]


def resolve(host: str) -> list[str]:
    return [str(found[4][0]) for found in socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)]


def is_public(text: str) -> bool:
    address = ip_address(text)
    if isinstance(address, IPv6Address):
        inner = IPv4Address(address.packed[-4:]) if address in _NAT64 else address.ipv4_mapped or address.sixtofour
        return is_public(str(inner)) if inner else address in _UNICAST and address.is_global
    return address.is_global and not address.is_multicast and not any(address in net for net in _CLOUD_INTERNAL)
