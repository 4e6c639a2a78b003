"""OPT as it is published: without a chat template, and so through /v1/completions."""

from tests.support import families
from tests.support.requests import chat, completion, letters


def test_it_answers_the_same_with_and_without_the_prefix_cache(new_fleet, tmp_path):
    folder = families.opt(tmp_path, template=None)
    cached = new_fleet("pd", folder)
    uncached = new_fleet("pd", folder, enable_prefix_caching=False)
    sampled = {"temperature": 1, "seed": 3, "max_tokens": 32}
    bodies = [completion(letters(0, 150) + letters(n, 3 * n), **sampled) for n in range(6)]
    replies = [cached.ask(body) for body in bodies]
    assert all(reply.cached > 100 for reply in replies[1:])
    assert [r.bits for r in replies] == [r.bits for r in uncached.ask_together(bodies)]
    assert "use /v1/completions" in cached.refusal(chat("Hello"))["message"]
