"""Has workers carry a plan out: who they are, which to ask, the calls, and trying again."""
