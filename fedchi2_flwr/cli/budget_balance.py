"""What is spent and left of a site's privacy budget.

Only the operator is told. An analyst would learn from it of other analysts' studies.
"""

from fedchi2_flwr.screen_sentences import Sentence, Statement
from fedchi2_flwr.site.node import Node

# Three budgets of 0.1 leave nothing of 0.3, and not a rounding error.
_DECIMALS = 15


def balance(node: Node) -> list[Statement]:
    """Return the sentence on the budget, or none if the policy has no cap or the log cannot say."""
    policy = node.policy
    if policy.total_epsilon is None or not node.keeps_log:
        return []
    past = node.past()
    if past.has_uncharged_gap:
        return []
    statement = Sentence.BUDGET_LEFT(
        epsilon=past.epsilon,
        delta=past.delta,
        epsilon_left=_left(policy.total_epsilon, past.epsilon),
        delta_left=_left(policy.total_delta, past.delta),
    )
    return [statement]


def _left(total: float, spent: float) -> float:
    return round(max(total - spent, 0), _DECIMALS)
