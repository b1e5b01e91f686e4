"""Each step at which a connection can fail is named, and following the advice mends it."""

import json
import os
import shlex
import socket
import ssl
import time
from base64 import b64encode
from contextlib import closing
from pathlib import Path
from unittest import mock

import httpx
import pytest

from fedchi2_flwr.federation import certificates
from fedchi2_flwr.federation.coordinator import Coordinator
from fedchi2_flwr.federation.member import Member
from fedchi2_flwr.federation.member_keys import MemberKeys, node_pem
from fedchi2_flwr.flower import internals
from fedchi2_flwr.flower.link import analyst, link_clock, obstacles, route, superlink_client
from fedchi2_flwr.flower.link.serving_label import ServingLabel
from tests.support.stand_ins import HOST, StandIn, issuing_days_ago, local_resolver

PASSWORD = "s3cr#t/p@ss"
DAY = 86400


class Setting:
    """Three sites that have joined, and a server with the certificate of their coordinator."""

    def __init__(self, server, cli):
        self.server = server
        self.cli = cli
        self.sites = [Member.create(Path(n), MemberKeys.fresh("site"), n) for n in "abc"]
        cards = [site.card for site in self.sites]
        self.hub = Coordinator.create(Path("hub"), f"{HOST}:{server.port}", cards, "Ada", ())
        server.folder = self.hub.folder.resolve()
        self.join()

    def join(self):
        self.sites[0].join(self.hub.roster())
        self.serve()

    def serve(self, label=None):
        roster = self.hub.roster()
        name = str(ServingLabel.own(roster)) if label is None else label
        nodes = [{"public_key": node_pem(card), "name": name} for card in roster.sites.values()]
        listing = internals.control_pb2.ListNodesResponse(nodes_info=nodes)
        self.server.answer = 200, listing.SerializeToString()

    def diagnosis(self, failing=None, role="site"):
        finished = self.cli(role, "diagnose", "a" if role == "site" else "hub")
        failed = [line.split()[0] for line in finished.stdout.splitlines() if "FAILED" in line]
        assert (finished.returncode, failed) == ((1, [failing]) if failing else (0, []))
        assert PASSWORD not in finished.stdout + finished.stderr
        return finished.stdout

    def error(self):
        """Return what a node or an analyst is told."""
        roster = self.sites[0].roster()
        with (
            closing(superlink_client.client(internals.ControlHttpClient, roster)) as control,
            pytest.raises(superlink_client.LinkError) as raised,
            superlink_client.talking_to(roster),
        ):
            control.ListNodes(internals.control_pb2.ListNodesRequest())
        return str(raised.value)

    def follow(self, advice):
        """Run the last command that the advice quotes."""
        _, *words = shlex.split(advice.split("`")[-2].replace("DIR", "hub"))
        assert self.cli(*words).returncode == 0


@pytest.fixture(autouse=True)
def plain_network(monkeypatch):
    for name in list(os.environ):
        if name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    monkeypatch.setattr(socket, "getaddrinfo", local_resolver(**{HOST: "127.0.0.1"}))
    link_clock.clock_at.cache_clear()
    yield
    link_clock.clock_at.cache_clear()


@pytest.fixture
def setting(cli):
    with closing(StandIn()) as server:
        yield Setting(server, cli)


@pytest.fixture
def proxy(monkeypatch):
    with closing(StandIn()) as server:
        monkeypatch.setenv("HTTPS_PROXY", f"http://ward:{PASSWORD}@127.0.0.1:{server.port}")
        yield server


def test_a_working_connection_passes_every_step_and_only_asks(setting):
    before = {path: path.stat().st_mtime_ns for path in Path("a").iterdir()}
    steps = [line.split()[:2] for line in setting.diagnosis().splitlines()[1:-1]]
    names = "proxy", "name", "port", "certificate", "clock", "version", "registration"
    assert steps == [[name, "ok"] for name in names]
    assert [path for _, path, _ in setting.server.requests] == ["/v1/control/list-nodes"]
    assert before == {path: path.stat().st_mtime_ns for path in Path("a").iterdir()}


def test_a_name_that_does_not_resolve(setting, monkeypatch):
    monkeypatch.setattr(socket, "getaddrinfo", local_resolver())
    assert f"{HOST} does not resolve" in setting.diagnosis("name")
    assert f"{HOST} does not resolve" in setting.error()


def test_a_closed_port(setting):
    setting.server.close()
    assert "allow outgoing TCP" in setting.diagnosis("port")
    assert "the connection was refused" in setting.error()


def test_a_port_that_speaks_no_tls(setting):
    setting.server.folder = None
    # A web server answers a TLS greeting with an error in plain text.
    setting.server.finish_request = lambda request, _: (
        request.recv(4096),
        request.sendall(b"HTTP/1.1 400 Bad Request\r\n\r\n"),
    )
    assert "does not speak TLS" in setting.diagnosis("port")


@pytest.mark.parametrize(
    ("status", "words"),
    [
        (407, "refused the user name or password"),
        (403, "allow CONNECT"),
        (502, "could not connect"),
    ],
)
def test_a_proxys_refusal_is_named_without_the_password(setting, proxy, status, words):
    proxy.answer = status, b""
    proxy.reason = f"No entry for {PASSWORD}"
    assert words in setting.diagnosis("proxy")
    assert words in setting.error()
    assert PASSWORD not in setting.error()
    method, target, headers = proxy.requests[0]
    assert (method, target) == ("CONNECT", setting.hub.roster().address)
    expected = b64encode(f"ward:{PASSWORD}".encode()).decode()
    assert headers["Proxy-Authorization"] == f"Basic {expected}"


def test_a_proxy_that_is_down_is_blamed_and_no_proxy_goes_round_it(setting, proxy, monkeypatch):
    proxy.close()
    assert "by way of the proxy" in setting.diagnosis("proxy")
    monkeypatch.setenv("NO_PROXY", HOST)
    setting.diagnosis()


@pytest.mark.parametrize(
    "url", ["http://ward:{}", "ftp://ward:{}@host", "ward:{}@host:99999", "http://a:{}@unknown:1"]
)
def test_an_unusable_proxy_setting_is_not_quoted(setting, monkeypatch, url):
    monkeypatch.setenv("HTTPS_PROXY", url.format(PASSWORD.replace("@", "%40")))
    printed = setting.diagnosis("proxy")
    assert "HTTPS_PROXY" in printed
    assert "s3cr" not in printed


@pytest.mark.parametrize(
    ("exceptions", "address", "is_direct"),
    [
        ("example.org", "fed.example.org:9443", True),
        ("other, .EXAMPLE.org", "fed.example.org:9443", True),
        ("*.example.org:9443", "fed.example.org:9443", True),
        ("example.org:443", "fed.example.org:9443", False),
        ("ample.org", "fed.example.org:9443", False),
        ("192.0.2.0/24", "192.0.2.10:9443", True),
        ("192.0.2.1", "192.0.2.10:9443", False),
        ("2001:db8::/32", "[2001:db8::1]:9443", True),
        ("*", "fed.example.org:9443", True),
        ("", "127.0.0.1:9443", True),
    ],
)
def test_no_proxy(monkeypatch, exceptions, address, is_direct):
    monkeypatch.setenv("all_proxy", f"ward:{PASSWORD}@proxy.example.org:3128")
    monkeypatch.setenv("no_proxy", exceptions)
    chosen = route.proxy_for(address)
    assert (chosen is None) == is_direct
    assert PASSWORD not in repr(chosen)


def test_a_certificate_from_a_proxy_that_inspects_tls(setting):
    cards = [site.card for site in setting.sites]
    with mock.patch.object(certificates, "AUTHORITY_NAME", "Ward firewall"):
        other = Coordinator.create(Path("other"), setting.hub.roster().address, cards, "Ada", ())
    setting.server.folder = other.folder.resolve()
    printed = setting.diagnosis("certificate")
    assert "issued by 'CN=Ward firewall'" in printed
    assert f"exempt {HOST} from TLS inspection" in printed
    assert "inspects TLS" in setting.error()


def test_a_renewed_authority(setting):
    setting.hub.renew(authority=True, address=None)
    assert "from another authority" in setting.diagnosis("certificate")
    setting.join()
    setting.diagnosis()


def test_a_certificate_for_another_name(setting):
    setting.hub.renew(authority=False, address="elsewhere.test:9443")
    printed = setting.diagnosis("certificate")
    assert f"not for the name {HOST}" in printed
    setting.follow(printed)
    setting.diagnosis()


@pytest.mark.parametrize(("age", "authority"), [(366, False), (3651, True)])
def test_an_expired_certificate(setting, age, authority):
    with issuing_days_ago(age):
        setting.hub.renew(authority, None)
    setting.join()
    printed = setting.diagnosis("certificate")
    assert "has expired" in printed
    assert printed.split("`")[-2] in setting.cli("federation", "serve", "hub").stderr
    setting.follow(printed)
    setting.join()
    assert "warning" not in setting.diagnosis()


@pytest.mark.parametrize(("age", "authority"), [(350, False), (3640, True)])
def test_a_certificate_near_its_end(setting, age, authority):
    with issuing_days_ago(age):
        setting.hub.renew(authority, None)
    if authority:
        assert "--authority" in setting.cli("federation", "renew", "hub").stdout
    setting.join()
    printed = setting.diagnosis()
    assert "certificate   warning  the certificate expires on" in printed
    with mock.patch.object(analyst.Federation, "status", return_value=[]):
        status = setting.cli("federation", "status", "hub", "--json")
    assert json.loads(status.stdout) == []
    assert printed.split("`")[-2] in status.stderr
    setting.follow(printed)
    setting.join()
    assert "warning" not in setting.diagnosis()


@pytest.mark.parametrize(("days", "words"), [(3, "3 days slow"), (-400, "400 days fast")])
def test_a_clock_that_puts_the_certificate_out_of_date_is_named(setting, days, words):
    setting.server.seconds_ahead = days * DAY
    with issuing_days_ago(-days):
        setting.hub.renew(authority=False, address=None)
    assert words in setting.diagnosis("clock")
    assert words in setting.error()


def test_a_member_signs_no_time_that_is_days_ahead_and_names_the_clock(setting):
    setting.server.seconds_ahead = 30 * DAY
    assert "30 days slow" in setting.diagnosis("clock")
    assert abs(superlink_client.superlink_now(setting.hub.roster()) - time.time()) < 5
    setting.server.answer = 401, b""
    assert "clock is 30 days slow" in setting.error()


def test_a_client_keeps_no_cookie():
    with route.http_client(ssl.create_default_context(), None) as client:
        request = httpx.Request("GET", "https://superlink.example/")
        response = httpx.Response(200, headers={"set-cookie": "a=b"}, request=request)
        client.cookies.extract_cookies(response)
        assert not client.cookies


def test_a_proxys_malformed_reply_is_not_quoted(setting):
    proxy = route.NamedProxy("HTTPS_PROXY", "http", "127.0.0.1:3128", ("u", PASSWORD))
    error = httpx.RemoteProtocolError(f"illegal header line: {PASSWORD}")
    assert PASSWORD not in str(obstacles.obstacle_of(error, setting.hub.roster(), proxy))


def test_a_clock_that_is_ten_minutes_slow_is_only_a_warning(setting):
    setting.server.seconds_ahead = 600
    assert "about 10 minutes slow" in setting.diagnosis()
    now = superlink_client.superlink_now(setting.hub.roster())
    # The header is cut to whole seconds, and takes a moment to arrive.
    assert 590 < now - time.time() <= 600


def test_a_refused_signature_is_repeated_once_in_the_superlinks_time(setting):
    setting.server.seconds_ahead = 600
    setting.server.answer = 401, b""
    signer = link_clock.AnalystSigner(b"secret")
    roster = setting.hub.roster()
    with (
        superlink_client.client(internals.RuntimeHttpClient, roster, signer) as runtime,
        pytest.raises(superlink_client.LinkError),
        superlink_client.talking_to(roster),
    ):
        runtime.AcquireTask(internals.runtime_pb2.AcquireTaskRequest())
    first, second = (headers for _, _, headers in setting.server.requests)
    assert 590 < int(second["flwr-superexec-ts"]) - int(first["flwr-superexec-ts"]) < 610
    assert first["flwr-superexec-nonce"] != second["flwr-superexec-nonce"]


def test_another_version(setting):
    own = ServingLabel.own(setting.hub.roster())
    setting.serve(str(own._replace(version="9.0")))
    assert "version       warning" in setting.diagnosis()
    setting.serve(str(own._replace(version="9.0", protocol=99)))
    assert "the coordinator 9.0 (protocol 99)" in setting.diagnosis("version")
    setting.serve("")
    assert "an earlier release" in setting.diagnosis("version")


def test_a_site_that_the_superlink_does_not_know(setting):
    setting.hub.add([setting.sites[0].renew()], replace=True)
    setting.serve()
    assert "does not admit a" in setting.diagnosis("registration")
    setting.join()
    setting.diagnosis()


def test_a_federation_file_that_is_out_of_date(setting):
    setting.hub.add([MemberKeys.fresh("site").card("d")], replace=False)
    setting.serve()
    assert "another federation file" in setting.diagnosis("registration")
    setting.join()
    setting.diagnosis()


def test_a_folder_that_has_not_joined_is_bad_input(setting):
    finished = setting.cli("site", "diagnose", "b")
    assert (finished.returncode, "site join" in finished.stderr) == (2, True)
