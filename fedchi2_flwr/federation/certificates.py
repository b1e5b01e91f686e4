"""The federation's own certificate authority, and the SuperLink's certificate."""

import ipaddress
from datetime import UTC, datetime, timedelta

from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding

Key = ec.EllipticCurvePrivateKey
_AUTHORITY = "Federation authority"
_AUTHORITY_DAYS, _SERVER_DAYS = 3650, 365


def fresh_key() -> Key:
    return ec.generate_private_key(ec.SECP256R1())


def for_authority(authority: Key) -> bytes:
    signs_certificates = x509.KeyUsage(False, False, False, False, False, True, True, False, False)
    return _issued(authority, _AUTHORITY, authority, signs_certificates, _AUTHORITY_DAYS)


def for_server(authority: Key, key: Key, host: str) -> bytes:
    try:
        name: x509.GeneralName = x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        name = x509.DNSName(host)
    return _issued(authority, "SuperLink", key, x509.SubjectAlternativeName([name]), _SERVER_DAYS)


def expiry(certificate: bytes) -> datetime:
    return x509.load_pem_x509_certificate(certificate).not_valid_after_utc


def _issued(authority: Key, name: str, owner: Key, use: x509.ExtensionType, days: int) -> bytes:
    issuer = x509.AuthorityKeyIdentifier.from_issuer_public_key(authority.public_key())
    builder = (
        x509.CertificateBuilder()
        .issuer_name(x509.Name.from_rfc4514_string(f"CN={_AUTHORITY}"))
        .subject_name(x509.Name.from_rfc4514_string(f"CN={name}"))
        .public_key(owner.public_key())
        .serial_number(x509.random_serial_number())
        .not_valid_before(datetime.now(UTC) - timedelta(days=1))
        .not_valid_after(datetime.now(UTC) + timedelta(days=days))
        .add_extension(x509.BasicConstraints(owner is authority, None), critical=True)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(owner.public_key()), False)
        .add_extension(issuer, critical=False)
        .add_extension(use, critical=False)
    )
    return builder.sign(authority, hashes.SHA256()).public_bytes(Encoding.PEM)
