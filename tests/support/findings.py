"""Reading what an approval screen says that the site found."""

from fedchi2_flwr.federation.approval_screen import FOUND
from fedchi2_flwr.screen_sentences import Sentence


def found(sites, site=0, **study):
    """Return what the site found in its records. It counts its other questions in any case."""
    statements = sites.screen_sections(site, **study)[FOUND]
    kept = [each for each in statements if each.sentence is not Sentence.OTHER_QUESTIONS]
    return "".join(f"{each.text}\n" for each in kept)
