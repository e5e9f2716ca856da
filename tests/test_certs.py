import ipaddress
import os
import socket
import stat
from pathlib import Path

import pytest
from cryptography import x509
from cryptography.x509.oid import ExtendedKeyUsageOID

from securebroker import ConfigError
from securebroker.security.authority import Authority


def read(path):
    return x509.load_pem_x509_certificate(path.read_bytes())


def extension(path, kind):
    return read(path).extensions.get_extension_for_class(kind).value


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_init_makes_a_ca_and_what_it_signs(certs):
    assert sorted(contents(certs)) == [f"{n}.{e}" for n in ("admin", "broker", "ca", "client") for e in ("key", "pem")]
    for name in ("admin", "broker", "client"):
        certificate = read(certs / f"{name}.pem")
        certificate.verify_directly_issued_by(read(certs / "ca.pem"))
        assert certificate.subject.rfc4514_string() == f"CN={name}"
        assert certificate.public_key().curve.name == "secp256r1"
        assert not extension(certs / f"{name}.pem", x509.BasicConstraints).ca


def test_each_certificate_is_for_one_end_only(certs):
    assert list(extension(certs / "broker.pem", x509.ExtendedKeyUsage)) == [ExtendedKeyUsageOID.SERVER_AUTH]
    assert list(extension(certs / "client.pem", x509.ExtendedKeyUsage)) == [ExtendedKeyUsageOID.CLIENT_AUTH]


def test_broker_is_named_for_this_machine_and_the_hosts_given():
    list(Authority(Path("c")).init(["Bücher.example", "192.0.2.1"]))
    assert {entry.value for entry in extension(Path("c/broker.pem"), x509.SubjectAlternativeName)} == {
        *("localhost", socket.gethostname().lower(), "xn--bcher-kva.example"),
        *map(ipaddress.ip_address, ("127.0.0.1", "::1", "192.0.2.1")),
    }


def test_keys_are_owner_only_whatever_the_umask(cleanup):
    cleanup.callback(os.umask, os.umask(0))
    authority = Authority(Path("c"))
    list(authority.init())
    Path("c/client.key").chmod(0o666)
    list(authority.issue(["client"], force=True))
    assert {stat.S_IMODE(path.stat().st_mode) for path in Path("c").glob("*.key")} == {0o600}


def test_init_again_makes_only_what_is_missing(certs):
    before = contents(certs)
    assert [issued.certificate.name for issued in Authority(certs).init(clients=["pump"])] == ["pump.pem"]
    assert contents(certs).items() > before.items()


def test_force_replaces_the_brokers_certificate_and_never_the_ca(certs):
    before = contents(certs)
    with pytest.raises(ConfigError, match=r"does not name mqtt\.example; add --force"):
        list(Authority(certs).init(["mqtt.example"]))
    list(Authority(certs).init(["mqtt.example"], force=True))
    assert {name for name, data in contents(certs).items() if data != before[name]} == {"broker.pem", "broker.key"}


def test_new_broker_certificate_keeps_the_earlier_names(certs):
    for hosts in (["a.example"], ["b.example"], []):
        list(Authority(certs).init(hosts, force=True))
    assert {"a.example", "b.example"} < {n.value for n in extension(certs / "broker.pem", x509.SubjectAlternativeName)}


def test_key_without_its_certificate_is_reported(certs):
    (certs / "broker.pem").unlink()
    with pytest.raises(ConfigError, match=r"broker\.pem is missing but its key is here"):
        list(Authority(certs).init())
    assert [issued.certificate.name for issued in Authority(certs).init(force=True)] == ["broker.pem"]


@pytest.mark.parametrize("lost", [["ca.key"], ["ca.pem"], ["ca.key", "ca.pem"]])
def test_lost_ca_is_not_silently_replaced(certs, lost):
    for name in lost:
        (certs / name).unlink()
    before = contents(certs)
    with pytest.raises(ConfigError, match=r"ca\.(key|pem)"):
        list(Authority(certs).init(clients=["pump"]))
    assert contents(certs) == before


@pytest.mark.parametrize("name", ["../x", "a/b", "", ".hidden", "CA", "broker", "anonymous", "x" * 65, "client"])
def test_bad_or_taken_name_writes_nothing(certs, name):
    before = contents(certs)
    with pytest.raises(ConfigError):
        list(Authority(certs).issue(["good", name]))
    assert contents(certs) == before
