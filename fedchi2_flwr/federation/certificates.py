"""The federation's own certificate authority, and the SuperLink's certificate.

The federation file holds the authority's certificate, and members trust no other. So the
SuperLink's certificate can be renewed without anyone joining again.
"""

import ipaddress
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Self

from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding

CertificateKey = ec.EllipticCurvePrivateKey
AUTHORITY_NAME = "Federation authority"
_AUTHORITY_DAYS = 3650
_SERVER_DAYS = 365
# A new certificate must also be valid for a member whose clock is behind.
_BACKDATING = timedelta(days=1)
_WARNING_TIME = timedelta(days=30)


@dataclass(frozen=True)
class Lifetime:
    """How long members can go on connecting, as seen at the time `now`."""

    server_end: datetime
    authority_end: datetime
    now: datetime

    @classmethod
    def of(cls, server: bytes, authority: bytes, now: datetime) -> Self:
        """Read the SuperLink's and the authority's certificates, in PEM."""
        return cls(expiry(server), expiry(authority), now)

    @property
    def end(self) -> datetime:
        """When the first of the two certificates expires."""
        return min(self.server_end, self.authority_end)

    @property
    def is_near_its_end(self) -> bool:
        """Whether it is time to renew, or past it."""
        return self.end - self.now < _WARNING_TIME

    @property
    def statement(self) -> str:
        """When it ends, as a clause."""
        if self.end < self.now:
            return f"the certificate has expired, on {self.end:%Y-%m-%d}"
        return f"the certificate expires on {self.end:%Y-%m-%d}, and then no member can connect"

    @property
    def remedy(self) -> str:
        """How to renew. A new certificate from an authority that is ending would gain nothing."""
        return renewal_advice(self.authority_end - self.now < _WARNING_TIME)

    def __str__(self) -> str:
        return f"{self.statement}. {self.remedy}"


def renewal_advice(of_authority: bool) -> str:
    """Say how to renew the SuperLink's certificate, or the authority with it."""
    if of_authority:
        return (
            "The coordinator must run `fedchi2 federation renew DIR --authority`, and every member "
            "must then join the new federation file"
        )
    return "The coordinator must run `fedchi2 federation renew DIR`"


def fresh_key() -> CertificateKey:
    """Draw a private key for the authority or for the SuperLink."""
    return ec.generate_private_key(ec.SECP256R1())


def for_authority(authority: CertificateKey) -> bytes:
    """Return the authority's self-signed certificate, in PEM."""
    signs_certificates = x509.KeyUsage(
        digital_signature=False,
        content_commitment=False,
        key_encipherment=False,
        data_encipherment=False,
        key_agreement=False,
        key_cert_sign=True,
        crl_sign=True,
        encipher_only=False,
        decipher_only=False,
    )
    return _issued(authority, AUTHORITY_NAME, authority, signs_certificates, _AUTHORITY_DAYS)


def for_server(authority: CertificateKey, key: CertificateKey, host: str) -> bytes:
    """Return the SuperLink's certificate for a host name or an IP address, in PEM."""
    try:
        name: x509.GeneralName = x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        name = x509.DNSName(host)
    return _issued(authority, "SuperLink", key, x509.SubjectAlternativeName([name]), _SERVER_DAYS)


def expiry(certificate: bytes) -> datetime:
    """Return the last moment at which a certificate in PEM is valid."""
    return x509.load_pem_x509_certificate(certificate).not_valid_after_utc


def _issued(
    authority: CertificateKey,
    name: str,
    owner: CertificateKey,
    purpose: x509.ExtensionType,
    days: int,
) -> bytes:
    now = datetime.now(UTC)
    constraints = x509.BasicConstraints(ca=owner is authority, path_length=None)
    owner_id = x509.SubjectKeyIdentifier.from_public_key(owner.public_key())
    issuer_id = x509.AuthorityKeyIdentifier.from_issuer_public_key(authority.public_key())
    builder = (
        x509.CertificateBuilder()
        .issuer_name(x509.Name.from_rfc4514_string(f"CN={AUTHORITY_NAME}"))
        .subject_name(x509.Name.from_rfc4514_string(f"CN={name}"))
        .public_key(owner.public_key())
        .serial_number(x509.random_serial_number())
        .not_valid_before(now - _BACKDATING)
        .not_valid_after(now + timedelta(days=days))
        .add_extension(constraints, critical=True)
        .add_extension(owner_id, critical=False)
        .add_extension(issuer_id, critical=False)
        .add_extension(purpose, critical=False)
    )
    return builder.sign(authority, hashes.SHA256()).public_bytes(Encoding.PEM)
