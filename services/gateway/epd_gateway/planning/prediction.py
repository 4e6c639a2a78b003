"""Tokenises the text that a request expects as its reply. It is in no plan, and so in no key."""

from epd.errors import InvalidRequest
from epd_gateway import costs
from epd_gateway.budget import Account
from epd_gateway.planning.planner import Planner
from epd_gateway.request import Request

_WHAT = "the prediction"


async def predicted_tokens(request: Request, planner: Planner, account: Account) -> tuple[int, ...]:
    if (prediction := request.options.prediction) is None or not request.generates:
        return ()
    tokenizer, texts = planner.tokenizer, [part.text for part in prediction.content]
    _check_length(sum(map(len, texts)) // tokenizer.longest_token, planner.max_model_len)
    utf8_bytes = sum(len(text) * (1 if text.isascii() else 4) for text in texts)
    tokens = await account.budget.run(
        costs.tokenising(utf8_bytes), _WHAT, lambda: tokenizer.encode_plain("".join(texts))
    )
    _check_length(len(tokens), planner.max_model_len)
    each = costs.PROMPT_TOKEN + request.options.n * costs.CHOICE_PREDICTED_TOKEN
    account.take(len(tokens) * each, _WHAT)
    return tuple(tokens)


def _check_length(tokens: int, most: int) -> None:
    if tokens > most:
        raise InvalidRequest(
            f"prediction has at least {tokens} tokens, and no reply can be longer than the "
            f"context of {most} (--max-model-len)",
            "prediction",
        )
