"""Fixed randomness for the real code, and a record of what each party draws and derives."""

import hashlib
import random
from collections import Counter
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from unittest import mock

from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from fedchi2_flwr.secagg import primitives, range_check, sealing, shamir, squaring, wide
from fedchi2_flwr.site.gate import Gate

SERVER = "server"


class Recorder:
    """Stands in for the operating system's generator during one run.

    A party's random bytes depend only on the run's name, on the party, and on how many messages it
    has had. So one site can be replayed without the others.

    `drawn` holds the secrets of the party whose turn it is, and `trace` its intermediate values.
    """

    def __init__(self, run):
        self._run = run
        self._messages = Counter()
        self._draws = Counter()
        self._turn = SERVER
        self._latest_elements = None
        self.drawn = {}
        self.trace = {}

    @contextmanager
    def turn_of(self, site):
        """Let a site answer one message, and yield what it draws and derives meanwhile."""
        self._messages[site] += 1
        of_server = self.drawn, self.trace
        self._turn = f"{site}/{self._messages[site]}"
        self.drawn = {}
        self.trace = {}
        try:
            yield self.drawn, self.trace
        finally:
            self._turn = SERVER
            self.drawn, self.trace = of_server

    @contextmanager
    def installed(self):
        """Replace all sources of randomness, and watch the functions that handle secrets."""
        replacements = {
            "os.urandom": self._random_bytes,
            f"{primitives.__name__}.HKDF": self._watched_hkdf,
            "secrets.SystemRandom": lambda: random.Random(self._random_bytes(16)),
        }
        watched = [
            (primitives, "private_key", self._on_private_key),
            (shamir, "_random_elements", self._on_field_elements),
            (shamir, "random_secret", self._on_seed),
            (shamir, "split", self._on_split),
            (sealing, "deal", self._on_deal),
            (Gate, "contribute", self._on_values),
            (range_check, "share_of_a", self._on_share),
            (range_check, "share_of_b", self._on_share),
            (range_check, "judge", self._on_verdict),
            (squaring, "shares", self._on_forms),
            (squaring, "_view", self._on_view),
        ]
        with ExitStack() as stack:
            for target, replacement in replacements.items():
                stack.enter_context(mock.patch(target, replacement))
            for owner, name, note in watched:
                watcher = _watching(getattr(owner, name), note)
                stack.enter_context(mock.patch.object(owner, name, watcher))
            yield self

    def _random_bytes(self, length):
        self._draws[self._turn] += 1
        label = f"{self._run}/{self._turn}/{self._draws[self._turn]}"
        return hashlib.shake_256(label.encode()).digest(length)

    def _on_private_key(self, _, secret):
        self.drawn["x25519"] = secret.hex()

    def _watched_hkdf(self, algorithm, length, salt, info):
        """One key for each label is enough to find a mistake, and keeps the files small."""

        def derive(secret):
            key = HKDF(algorithm, length, salt, info).derive(secret)
            keys = self.trace.setdefault("keys", {})
            labels = {earlier.split("/")[0] for earlier in keys}
            if info.decode().split("/")[0] not in labels:
                keys[info.decode()] = key.hex()
            return key

        return SimpleNamespace(derive=derive)

    def _on_field_elements(self, elements, _count):
        self._latest_elements = elements

    def _on_seed(self, seed):
        self.drawn["seeds"] = self.drawn.get("seeds", "") + seed.hex()

    def _on_split(self, _, _secrets, _shares, threshold):
        _, *coefficients = self._latest_elements.astype("<u2").reshape(threshold, -1)
        self.drawn["coefficients"] = [row.tobytes().hex() for row in coefficients]

    def _on_deal(self, dealt, me, *_):
        secrets, _ = dealt
        own = secrets.seeds[me]
        self.drawn["keeper_seeds"] = {str(mask): seed.hex() for mask, seed in own.items()}

    def _on_values(self, values, *_):
        self.drawn["values"] = values.to_bytes().hex()

    def _on_share(self, share, *_):
        self.trace["share"] = share.astype("<u8").tobytes().hex()

    def _on_verdict(self, judged, *_):
        verdict, _ = judged
        self.trace["verdict"] = list(verdict)

    def _on_forms(self, _, _seal, _request, _z, forms):
        self.trace["forms"] = [described(form) for form in forms]

    def _on_view(self, view, *_):
        self.trace["view"] = view.hex()


def described(form):
    """Return a form's public numbers. The wide ones are text, since JSON has no room for them."""
    weights = wide.to_integers(form.weights.reshape(2, -1))
    return {
        "weights": list(map(str, weights)),
        "step_bits": form.step_bits.tolist(),
        "point_bits": form.point_bits.tolist(),
    }


def _watching(function, note):
    def watcher(*arguments):
        outcome = function(*arguments)
        note(outcome, *arguments)
        return outcome

    return watcher
