"""Logins and outages on the default transport: the real SDK, gRPC and TLS, against a server on loopback."""

import datetime
import functools
import ipaddress
from concurrent.futures import ThreadPoolExecutor

import google.auth
import google.auth.credentials
import grpc
import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from google.auth.exceptions import RefreshError, TransportError

from ctrforge.errors import JobError, SettingsError
from vertex.jobs.service import Service

PARENT = "projects/1/locations/us-central1"
JOB = f"{PARENT}/customJobs/1"
# Taken before the `offline` fixture replaces it.
SECURE_CHANNEL = grpc.secure_channel


def self_signed():
    """A private key and a certificate for 127.0.0.1, as PEM."""
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.datetime.now(datetime.timezone.utc)
    name, day = x509.Name.from_rfc4514_string("CN=stand-in"), datetime.timedelta(days=1)
    certificate = (
        x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
        .add_extension(
            x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))]), False
        )
        .sign(key, hashes.SHA256())
    )
    pem = serialization.Encoding.PEM
    private = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    return private, certificate.public_bytes(pem)


class Login(google.auth.credentials.Credentials):
    """Each refresh raises the next of `faults`, and succeeds once there are none."""

    def __init__(self):
        super().__init__()
        self.faults = []

    def refresh(self, request):
        if self.faults:
            raise self.faults.pop(0)
        self.token = "made-up"


class JobService:
    """Each call takes the next of `answers`: a gRPC status, or a job's state. The last one is repeated."""

    def __init__(self):
        from google.cloud import aiplatform_v1

        self.answers, self.calls, self.login, self._job = ["RUNNING"], 0, Login(), aiplatform_v1.CustomJob
        method = grpc.unary_unary_rpc_method_handler(self._answer, response_serializer=self._job.serialize)
        self.handler = grpc.method_handlers_generic_handler(
            "google.cloud.aiplatform.v1.JobService", {"CreateCustomJob": method, "GetCustomJob": method}
        )

    def _answer(self, request, context):
        assert dict(context.invocation_metadata())["authorization"] == "Bearer made-up"
        self.calls += 1
        answer = self.answers.pop(0) if len(self.answers) > 1 else self.answers[0]
        if answer == "login expires":
            self.login.token, self.login.faults = None, [RefreshError("invalid_grant")] * 99
            answer = "RUNNING"
        if isinstance(answer, grpc.StatusCode):
            context.abort(answer, f"the stand-in answers {answer.name}")
        return self._job(name=JOB, state=f"JOB_STATE_{answer}")


@pytest.fixture
def remote(offline, monkeypatch):
    remote, (key, certificate) = JobService(), self_signed()
    server = grpc.server(ThreadPoolExecutor(1), [remote.handler])
    port = server.add_secure_port("127.0.0.1:0", grpc.ssl_server_credentials([(key, certificate)]))
    remote.endpoint = f"127.0.0.1:{port}"

    def own_channel(target, credentials, options=(), **rest):
        assert target == remote.endpoint
        return SECURE_CHANNEL(target, credentials, [*options, ("grpc.enable_http_proxy", 0)], **rest)

    trusting = functools.partial(
        grpc.composite_channel_credentials, grpc.ssl_channel_credentials(certificate)
    )
    monkeypatch.setattr(grpc, "secure_channel", own_channel)
    monkeypatch.setattr(grpc, "compute_engine_channel_credentials", trusting)
    monkeypatch.setattr(google.auth, "default", lambda *given, **named: (remote.login, None))
    monkeypatch.setattr("vertex.jobs.connection._RETRY_SECONDS", 0.3)
    server.start()
    yield remote
    server.stop(None).wait()


@pytest.fixture
def status(cli, remote):
    return lambda *words: cli(
        "vertex", "status", JOB, "--api_endpoint", remote.endpoint, "--poll_seconds", 0.01, *words
    )


def test_an_expired_login_is_named_and_not_retried(remote, status):
    remote.login.faults = [RefreshError("invalid_grant: Token has been expired")] * 2
    status().refused("Token has been expired", "gcloud auth application-default login")
    with pytest.raises(SettingsError, match="gcloud auth application-default login"):
        Service("us-central1", remote.endpoint).create(PARENT, "customJobs", {})
    assert remote.calls == 0
    assert Service("us-central1", remote.endpoint).create(PARENT, "customJobs", {})["name"] == JOB


def test_a_login_that_expires_during_a_wait_ends_it_and_says_how_to_go_on(remote, status):
    remote.answers = ["RUNNING", "login expires"]
    outcome = status("--wait")
    outcome.refused("invalid_grant", "gcloud auth application-default login")
    assert f"ctrforge vertex status --wait {JOB}" in outcome.err
    assert len(remote.login.faults) == 98


@pytest.mark.parametrize("fault", [TransportError("no route"), RefreshError("try later", retryable=True)])
def test_an_outage_of_the_token_service_is_not_an_expired_login(fault, remote, status):
    remote.login.faults = [fault] * 99
    status().refused(fault.args[0], "Check your connection", code=1)
    remote.login.faults = [fault]
    assert Service("us-central1", remote.endpoint).get(JOB, 60)["name"] == JOB


@pytest.mark.parametrize(
    "code",
    [
        *("CANCELLED", "ABORTED", "UNAUTHENTICATED", "UNAVAILABLE"),
        *("INTERNAL", "UNKNOWN", "DEADLINE_EXCEEDED", "RESOURCE_EXHAUSTED"),
    ],
)
@pytest.mark.slow
def test_a_wait_outlasts_a_transient_code_and_exhausted_retries_name_it(code, remote, status):
    remote.answers = ["RUNNING", grpc.StatusCode[code], "SUCCEEDED"]
    assert status("--wait", "--json").json["state"] == "SUCCEEDED"
    remote.answers = [grpc.StatusCode[code]]
    remedy, exit_code = ("gcloud auth", 2) if code == "UNAUTHENTICATED" else ("Check your connection", 1)
    status().refused(f"the stand-in answers {code}", remedy, code=exit_code)


@pytest.mark.parametrize(
    ("code", "fault"),
    [
        ("PERMISSION_DENIED", SettingsError),
        ("RESOURCE_EXHAUSTED", SettingsError),
        ("CANCELLED", JobError),
        ("UNAVAILABLE", JobError),
    ],
)
def test_creation_is_never_retried_and_a_refusal_differs_from_an_unknown_outcome(code, fault, remote):
    remote.answers = [grpc.StatusCode[code], "PENDING"]
    with pytest.raises(fault, match=code):
        Service("us-central1", remote.endpoint).create(PARENT, "customJobs", {})
    assert remote.calls == 1
