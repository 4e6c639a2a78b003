"""The jobs that a worker can do."""

import enum


class Roles(enum.Flag):
    """A set of roles, which may be just one."""

    NONE = 0
    ENCODER = enum.auto()
    PREFILL = enum.auto()
    DECODE = enum.auto()
    LANGUAGE = PREFILL | DECODE  # either of them runs the language model
    ALL = ENCODER | LANGUAGE

    @classmethod
    def from_initials(cls, initials: str) -> "Roles":
        return cls(sum(role.value for role in cls if role.initials in initials))

    @property
    def names(self) -> list[str]:
        return [str(role.name).lower() for role in self]

    @property
    def initials(self) -> str:
        """As `--roles` and `--topology` spell them: "pd"."""
        return "".join(name[0] for name in self.names)

    @property
    def label(self) -> str:
        """As logs and metrics spell them: "prefill+decode"."""
        return "+".join(self.names)
