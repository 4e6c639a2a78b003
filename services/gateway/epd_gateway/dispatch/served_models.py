"""What a request's `model` may be: a name of the base model, or a LoRA adapter of the workers'."""

from collections.abc import Sequence

from epd.errors import Unavailable
from epd.status import UnknownModel
from epd_gateway.dispatch.cluster import Cluster


class ServedModels:
    def __init__(self, names: Sequence[str], cluster: Cluster) -> None:
        self.names = tuple(names)  # the base model's, of which replies carry the first
        self._cluster = cluster

    @property
    def adapters(self) -> list[str]:
        return [name for name in self._cluster.adapters() if name not in self.names]

    def adapter_of(self, name: str | None) -> str:
        """Empty for the base model."""
        return name if name and name not in self.names else ""

    def in_replies(self, name: str | None) -> str:
        return self.adapter_of(name) or self.names[0]

    async def check(self, name: str | None) -> None:
        """Only workers know the adapters, so a name is not called unknown while there are none."""
        if not (adapter := self.adapter_of(name)):
            return
        cluster = self._cluster

        def is_settled() -> bool:
            wanted = adapter if adapter in self.adapters else ""
            return cluster.group(media=False, adapter=wanted) is not None

        try:
            await cluster.wait_for(is_settled)
        except Unavailable:
            if cluster.group(media=False) is None:
                raise
            raise Unavailable(
                f"no prefill and decode worker hold the same weights for the adapter {adapter!r} "
                f"(--lora-modules); waited {cluster.wait_s:g} s (--worker-wait-s)"
            ) from None
        if adapter not in self.adapters:
            known = [repr(each) for each in (*self.names, *self.adapters)]
            subject = "the only model here is" if len(known) == 1 else "the models here are"
            raise UnknownModel(f"{subject} {', '.join(known)}", "model")
