"""Flat settings as a user gave them: a study file, and keywords or options that win over it."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fedchi2_flwr.errors import InputError
from fedchi2_flwr.study.files import read_settings
from fedchi2_flwr.study.origin import Origin, Reading
from fedchi2_flwr.study.settings import build, declared


class Given:
    def __init__(self, study: str | os.PathLike[str] | None, keywords: Mapping[str, Any]) -> None:
        self.keywords = dict(keywords)
        self.from_file = read_settings(study) if study else {}
        # Found from the working folder, a ledger would start afresh in each new one.
        if study and isinstance(ledger := self.from_file.get("ledger"), str):
            self.from_file["ledger"] = str(Path(study).resolve().parent / ledger)

    def take_reading(self) -> Reading:
        return build(Reading, self._take(Reading))

    def take_origin(self, data: object, fallback_seed: int) -> Origin:
        if data == "sites":
            self.leave_origin_to_sites()
        seed = (self.from_file | self.keywords).get("seed")
        seed = seed if isinstance(seed, int) else fallback_seed % 2**63
        return build(Origin, self._take(Origin) | {"data": data, "partition_seed": seed})

    def leave_origin_to_sites(self) -> None:
        """Set aside what a study file says about local files, which real sites do not use."""
        if self.from_file.get("weight"):
            raise InputError(
                "the study file sets weight, but each site names its own column of counts in its "
                "node config; remove weight from the file"
            )
        for name in declared(Origin):
            self.from_file.pop(name, None)

    def _take(self, kind: type[Origin | Reading]) -> dict[str, Any]:
        return {
            name: source.pop(name)
            for source in (self.from_file, self.keywords)
            for name in declared(kind)
            if name in source
        }
