"""The messages between a federation's analyst and its sites.

The first exchange is signed and in clear, since the two have no key in common yet:

    Signed(StudyRequest) -> Signed(Hello), or Signed(Status)

Every later one is encrypted from end to end, so the SuperLink that relays it reads nothing:

    Encrypted(Step) -> Encrypted(Signed(Upload, or a keeper's reply))

A site may answer anything with Signed(Refused), and a request with Signed(Later). Sites sign their
replies so that the analyst can pass them on to other sites, and cannot alter them.
"""

from typing import Annotated, Literal

import msgspec
from msgspec import Meta

from fedchi2_flwr.wire.codec import Count, Key, Opaque
from fedchi2_flwr.wire.messages import (
    Calculated,
    Close,
    DataReleaseName,
    KeeperReply,
    Reason,
    Refused,
)

Purpose = Literal["run", "status"]
StepName = Literal[
    "collect", "tag", "judge", "unseal", "square", "cut", "resolve", "calculate", "close"
]

_SECONDS_IN_A_DAY = 86_400
# How many of one site's stamps another may recall.
MOST_RECALLED = 8


class Signed(Opaque, frozen=True, tag="signed"):
    """An encoded statement, and its signer's Ed25519 signature.

    The signature also covers a context, which does not travel: each side works it out for itself.
    """

    signer: Annotated[str, Meta(max_length=64)]
    body: bytes
    signature: bytes


class Encrypted(Opaque, frozen=True, tag="encrypted"):
    """A step or its reply. `run` is the hash of the signed request that began the run."""

    run: Key
    box: bytes


class StudyRequest(Opaque, frozen=True, tag="study-request"):
    """An analyst asks a site to run a study, or only to say whether it would.

    Attributes
    ----------
    purpose
        Which of the two.
    federation
        The digest of the analyst's federation file, which must be the site's too.
    key
        A fresh public key. It opens the channel to each site, and no site accepts it twice.
    timeout
        How many seconds the analyst waits for a reply.
    terms
        The encoded terms of the study. A site's approval holds the hash of these very bytes.
    """

    purpose: Purpose
    federation: Key
    key: Key
    timeout: Annotated[float, Meta(gt=0, le=_SECONDS_IN_A_DAY)]
    terms: bytes | None


class Status(Opaque, frozen=True, tag="status"):
    """The version of a site's software, and why it would refuse the study, if it would."""

    version: Annotated[str, Meta(max_length=40)]
    refusal: Reason | None


class Later(Opaque, frozen=True, tag="later"):
    """The analyst asks too much at once. The site has done nothing, and says when to ask again."""

    seconds: Annotated[float, Meta(gt=0, le=_SECONDS_IN_A_DAY)]


class Recollection(Opaque, frozen=True, tag="recollection"):
    """What a site remembers of runs, so that another can tell if it has forgotten one.

    Attributes
    ----------
    stamp
        When the site received this run, by its own clock.
    last_upload
        Its stamp of the latest run in which it uploaded, or 0.
    recalled
        For each of the study's sites in order, that site's stamps of earlier runs with this one.
    """

    stamp: Count
    last_upload: Count
    recalled: tuple[Annotated[tuple[Count, ...], Meta(max_length=MOST_RECALLED)], ...]


class Hello(Opaque, frozen=True, tag="hello"):
    """A site takes part, with a fresh public key for this run alone.

    `data_release` is the one that it will answer from, if it freezes its data. Every other site
    sees this before it uploads, and so knows which records an acceptance must cover.
    """

    key: Key
    data_release: DataReleaseName | None = None
    runs: Recollection | None = None


class Step(Opaque, frozen=True, tag="step"):
    """An instruction. `evidence` is what other sites signed: a site believes nothing else."""

    name: StepName
    evidence: tuple[Signed, ...] = ()


class Upload(Opaque, frozen=True, tag="upload"):
    """A site's masked values. A keeper adds the seeds that it deals, in a box for each fellow.

    `data_release` names the frozen copy of the site's data that they are of, if it has one.
    """

    values: bytes
    seeds: dict[Count, bytes]
    data_release: DataReleaseName | None = None


Statement = (
    StudyRequest | Status | Later | Hello | Upload | KeeperReply | Calculated | Close | Refused
)

# Decoding as a union checks the tag, so no kind of statement can stand for another.
STATEMENTS: msgspec.msgpack.Decoder[Statement] = msgspec.msgpack.Decoder(Statement)
ON_THE_WIRE: msgspec.msgpack.Decoder[Signed | Encrypted] = msgspec.msgpack.Decoder(
    Signed | Encrypted
)
STEPS = msgspec.msgpack.Decoder(Step)
SIGNED = msgspec.msgpack.Decoder(Signed)
