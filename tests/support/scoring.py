"""Has a chat answered, and its answer scored."""

from dataclasses import dataclass


def posted(client, body):
    response = client.post(body)
    assert response.status_code == 200, response.text
    return response.json()


@dataclass
class Answer:
    body: dict
    ids: list
    bits: list  # for each token, the logprobs of itself and of the likeliest ones, by id

    @staticmethod
    def generated(client, body):
        wishes = {"return_token_ids": True, "return_tokens_as_token_ids": True}
        (choice,) = posted(client, body | wishes)["choices"]
        bits = [
            {e["token"].removeprefix("token_id:"): e["logprob"] for e in (t, *t["top_logprobs"])}
            for t in choice["logprobs"]["content"]
        ]
        return Answer(body, choice["token_ids"], bits)

    def assert_scores_alike(self, client, **options):
        """Returns the reply."""
        wishes = {"answer_token_ids": self.ids, "prompt_logprobs": self.body["top_logprobs"]}
        reply = posted(client, self.body | wishes | options)
        scored = reply["prompt_logprobs"][-len(self.ids) :]
        assert [{id: e["logprob"] for id, e in each.items()} for each in scored] == self.bits
        return reply


def cached(reply):
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"]
