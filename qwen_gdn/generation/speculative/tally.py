"""Tells the policy and the draft vocabulary what each round has given."""

from collections.abc import Sequence

from qwen_gdn.generation.speculative.acceptance import Acceptance
from qwen_gdn.generation.speculative.context import RoundContext
from qwen_gdn.generation.speculative.policy import DraftPolicy
from qwen_gdn.generation.speculative.rounds import Outcome


def tally(context: RoundContext, policy: DraftPolicy, outcomes: Sequence[Outcome]) -> Acceptance:
    """Returns the round's acceptance."""
    rounds = drafted = accepted = right = wrong = 0
    always_drafts = context.drafting.kind == "lookup"
    for tokens, _, count, first_was_right in outcomes:
        if count:
            rounds, drafted, accepted = rounds + 1, drafted + count, accepted + len(tokens) - 1
            wrong += len(tokens) <= count
        elif tokens and always_drafts:
            right, wrong = right + first_was_right, wrong + (not first_was_right)
    policy.observe(rounds, right + accepted, wrong)
    context.vocabulary.note_generated(token for outcome in outcomes for token in outcome.tokens)
    return Acceptance(rounds, drafted, accepted)
