"""Proposes what a request's `prediction` has next."""

from epd.engine.sequence import Sequence
from epd.engine.speculation.proposer import Guess
from epd.prediction import Prediction


class Predicted:
    name = "prediction"
    costly = False

    def __init__(self) -> None:
        self._predictions: dict[Sequence, Prediction] = {}

    async def propose(self, sequences: list[Sequence], most: int) -> list[Guess | None]:
        return [self._guess(sequence, most) for sequence in sequences]

    def release(self, sequence: Sequence) -> None:
        self._predictions.pop(sequence, None)

    def _guess(self, sequence: Sequence, most: int) -> Guess | None:
        if not sequence.sampling or not sequence.sampling.prediction:
            return None
        if (prediction := self._predictions.get(sequence)) is None:
            prediction = self._predictions[sequence] = Prediction(sequence.sampling.prediction)
        for token in sequence.tokens[sequence.prompt_len + prediction.reply_len :]:
            prediction.push(token)
        tokens = tuple(prediction.ahead(most))
        return Guess(tokens, grade=prediction.is_in_step) if tokens else None
