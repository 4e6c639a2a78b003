"""Says which of a prompt's tokens are scored, and puts a given answer behind it."""

from dataclasses import replace

from epd.errors import InvalidRequest
from epd.plan import check_tokens
from epd.scoring import Scoring
from epd_gateway import costs
from epd_gateway.budget import Account
from epd_gateway.planning.planner import Planned
from epd_gateway.request import ScoreRequest


def plan_scoring(
    planned: Planned, asked: ScoreRequest, vocabulary: int, account: Account
) -> tuple[Planned, Scoring]:
    plan, length = planned.plan, len(planned.plan.tokens) + len(asked.answer)
    if asked.answer:
        planned.group.check_length(length, "answer_token_ids", generates=False)
        check_tokens(asked.answer, vocabulary, "answer_token_ids")
        account.take(len(asked.answer) * costs.PROMPT_TOKEN, "the answer")
        plan = plan.extended(asked.answer)  # as a choice that resumes is, so the bits are its own
    if asked.start >= length:
        message = f"prompt_logprobs_from is {asked.start}, and the prompt has {length} tokens"
        raise InvalidRequest(message, "prompt_logprobs_from")
    scoring = Scoring(max(asked.start + length if asked.start < 0 else asked.start, 1), asked.top)
    scored = length - scoring.start
    arriving = min(scored * costs.waiting_token(scoring.top), costs.BACKLOG)
    account.take(
        arriving + scored * costs.scored_token(scoring.top),
        "the prompt's logprobs, which take less with fewer alternatives",
    )
    # Other answers to this prompt part from it here, so a recurrent model should keep its state.
    plan = replace(plan, history_len=scoring.reusable_len(plan) or plan.history_len)
    return replace(planned, plan=plan), scoring
