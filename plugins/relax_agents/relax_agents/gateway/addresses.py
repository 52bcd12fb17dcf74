"""Where the gateway listens, and which machines it deals with."""

import socket
from dataclasses import dataclass
from functools import cached_property
from ipaddress import IPv4Network, IPv6Network, ip_address, ip_network
from urllib.parse import urlsplit

from relax_core import UserError, option


@dataclass
class GatewaySettings:
    host: str = option("127.0.0.1", "The address to listen on, which agents are told.")
    port: int = option(0, "The first rank's port; each rank adds its number. Default: any.", at_least=0, at_most=65535)
    allow: list[str] = option(["127.0.0.0/8", "::1"], "The networks of the gateway, its callers and NeMo Gym.")
    max_body_mib: int = option(32, "Larger requests are refused.", at_least=1)

    @cached_property
    def _networks(self) -> list[IPv4Network | IPv6Network]:
        try:
            return [ip_network(network) for network in self.allow]
        except ValueError as error:
            raise UserError(f"agent.gateway.allow: {error}.") from error

    def allows(self, address: str) -> bool:
        parsed = ip_address(address)
        return any(parsed in network for network in self._networks)

    def check(self) -> None:
        self._check_host(self.host, "agent.gateway.host")

    def check_url(self, url: str) -> None:
        try:
            parts = urlsplit(url)
        except ValueError as error:
            raise UserError(f"{url!r} is not a URL: {error}.") from error
        if parts.scheme not in ("http", "https") or not parts.hostname:
            raise UserError(f"{url!r} is not an http or https URL.")
        self._check_host(parts.hostname, url)

    def _check_host(self, host: str, what: str) -> None:
        try:
            addresses = sorted({str(found[4][0]) for found in socket.getaddrinfo(host, None)})
        except (OSError, UnicodeError) as error:
            raise UserError(f"{what}: cannot resolve {host!r}. {error}") from error
        if outside := [address for address in addresses if not self.allows(address)]:
            raise UserError(f"{what}: the address {outside[0]} is not in agent.gateway.allow.")
