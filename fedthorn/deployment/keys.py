"""Certificates for the server's two processes, and a key pair for each node."""

import ipaddress
from collections.abc import Iterable
from datetime import UTC, datetime, timedelta
from typing import NamedTuple

from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives import serialization as formats
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

LIFETIME = timedelta(days=3650)
CLOCK_SKEW = timedelta(days=1)


class KeyPair(NamedTuple):
    public: bytes
    private: bytes


class Authority:
    """A deployment's certificate authority. Its key is never stored, so it cannot be stolen."""

    def __init__(self) -> None:
        self._key = ec.generate_private_key(ec.SECP256R1())
        self._name = _name("fedthorn deployment")
        signs_only = x509.KeyUsage(
            key_cert_sign=True,
            crl_sign=True,
            digital_signature=False,
            content_commitment=False,
            key_encipherment=False,
            data_encipherment=False,
            key_agreement=False,
            encipher_only=False,
            decipher_only=False,
        )
        own = self._draft(self._name, self._key).add_extension(signs_only, critical=True)
        self.certificate = self._sign(own.add_extension(x509.BasicConstraints(True, 0), True))

    def issue(self, service: str, hosts: Iterable[str]) -> KeyPair:
        """A certificate and key for a service, valid under its own name and the `hosts`."""
        key = ec.generate_private_key(ec.SECP256R1())
        names = [_host(host) for host in dict.fromkeys([service, *hosts])]
        draft = (
            self._draft(_name(service), key)
            .add_extension(x509.BasicConstraints(False, None), critical=True)
            .add_extension(x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]), False)
            .add_extension(x509.SubjectAlternativeName(names), critical=False)
        )
        return KeyPair(self._sign(draft), _private(key, formats.PrivateFormat.PKCS8))

    def _draft(self, name: x509.Name, key: ec.EllipticCurvePrivateKey) -> x509.CertificateBuilder:
        now = datetime.now(UTC)
        signer = x509.AuthorityKeyIdentifier.from_issuer_public_key(self._key.public_key())
        return (
            x509.CertificateBuilder(self._name, name, key.public_key(), x509.random_serial_number())
            .not_valid_before(now - CLOCK_SKEW)
            .not_valid_after(now + LIFETIME)
            .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), False)
            .add_extension(signer, critical=False)
        )

    def _sign(self, draft: x509.CertificateBuilder) -> bytes:
        return draft.sign(self._key, hashes.SHA256()).public_bytes(formats.Encoding.PEM)


def node_keys() -> KeyPair:
    """A P-384 key pair in the format that Flower reads, which is `ssh-keygen`'s."""
    key = ec.generate_private_key(ec.SECP384R1())
    public = key.public_key().public_bytes(formats.Encoding.OpenSSH, formats.PublicFormat.OpenSSH)
    return KeyPair(public + b"\n", _private(key, formats.PrivateFormat.OpenSSH))


def as_registered(public: bytes) -> bytes:
    """A node's public key as the SuperLink stores it."""
    key = formats.load_ssh_public_key(public)
    return key.public_bytes(formats.Encoding.PEM, formats.PublicFormat.SubjectPublicKeyInfo)


def _private(key: ec.EllipticCurvePrivateKey, format: formats.PrivateFormat) -> bytes:
    return key.private_bytes(formats.Encoding.PEM, format, formats.NoEncryption())


def _name(text: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, text)])


def _host(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        return x509.DNSName(host)
