"""Has a prompt scored: one prefill call, and its encoders. No decode worker takes part.

It recovers as a choice does. The next attempt scores from the first token that has no logprob yet,
and may find what comes before that in a cache.
"""

from dataclasses import asdict, replace

from epd.errors import RequestError
from epd.plan import Ticket
from epd.scoring import Scores, Scoring
from epd.v1 import prefill_pb2
from epd_gateway.dispatch.attempt import PrefillAttempt
from epd_gateway.dispatch.contacts import Contacts
from epd_gateway.dispatch.members import Member
from epd_gateway.dispatch.recovery import Attempts, Dispatcher
from epd_gateway.dispatch.routing import Route
from epd_gateway.output import PromptScores
from epd_gateway.planning.planner import Planned
from epd_gateway.telemetry import events


async def score(
    dispatcher: Dispatcher,
    planned: Planned,
    ticket: Ticket,
    scores: PromptScores,
    emit: events.Listener,
) -> dict[str, int]:
    """Fills `scores`. Returns how many tokens' KV that left behind, by worker id."""
    attempts = _ScoringAttempts(dispatcher, planned, ticket, scores, emit)
    if not scores.is_full:
        await attempts.run()
    return attempts.holder


class _ScoringAttempts(Attempts):
    def __init__(
        self,
        dispatcher: Dispatcher,
        planned: Planned,
        ticket: Ticket,
        scores: PromptScores,
        emit: events.Listener,
    ) -> None:
        super().__init__(dispatcher, ticket, emit)
        self.holder: dict[str, int] = {}
        self._planned = planned
        self._scores = scores

    @property
    def _rest(self) -> Scoring:
        return Scoring(self._scores.next_index, self._scores.top)

    async def _route(self) -> tuple[Planned, Route]:
        plan, router = self._planned.plan, self._dispatcher.router
        group, on_missing = self._planned.group, self._planned.on_missing
        route = await router.route(plan, group, 0, self._avoid, self.holder, on_missing)
        most = self._rest.reusable_len(plan)
        held = {worker: min(tokens, most) for worker, tokens in route.held.items()}
        # No token follows, so the plan may fill a worker's context.
        return self._planned, replace(route, held=held, least_len=len(plan.tokens))

    async def _first_worker(self, route: Route) -> Member:
        return await route.scorer()

    async def _attempt(
        self, planned: Planned, ticket: Ticket, route: Route, contacts: Contacts
    ) -> None:
        member = await route.scorer()
        attempt = PrefillAttempt(
            planned, ticket, route, self._dispatcher.calls, contacts, self._emit
        )

        async def on_news(news: prefill_pb2.PrefillResponse) -> bool:
            if news.HasField("scores"):
                self._scores.add(Scores.from_proto(news.scores))
                self.holder = {member.worker.id: self._scores.next_index - 1}
                await self._advanced()
            elif news.finished_tokens == route.tokens:
                raise RequestError("the prefill worker is older than the gateway, and cannot score")
            return self._scores.is_full

        held, rest = route.held.get(member.worker.id, 0), prefill_pb2.Scoring(**asdict(self._rest))
        await attempt.prefill(member, route.source_for(member), held, on_news, rest)
