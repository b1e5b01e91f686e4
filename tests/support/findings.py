"""Reading what an approval screen says that the site found."""

from fedchi2_flwr.federation.approval_screen import FOUND, lines
from fedchi2_flwr.screen_sentences import Sentence


def found(sites, site=0, **study):
    """Return what the site found in its records. It counts its other questions in any case."""
    statements = sites.screen_sections(site, **study)[FOUND]
    kept = [each for each in statements if each.sentence is not Sentence.OTHER_QUESTIONS]
    return "".join(f"{each.text}\n" for each in kept)


def shown(findings, details=False):
    """Return the number of lines under the heading, and the items that they make."""
    _, _, *rest = lines({FOUND: findings}, details)
    return len(rest), [" ".join(item.split()) for item in "\n".join(["", *rest]).split("\n- ")[1:]]
