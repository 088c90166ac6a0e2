"""What a chaos run found."""

from collections import Counter
from dataclasses import dataclass, field

_PROBLEMS_SHOWN = 20


@dataclass
class Report:
    requests: int
    tokens: int = 0
    identical: int = 0
    # Outputs that were all alike would stay equal whatever went wrong.
    distinct_outputs: int = 0
    distinct_token_ids: int = 0
    faults: Counter[tuple[str, str]] = field(default_factory=Counter)  # By target and kind.
    in_flight: list[int] = field(default_factory=list)  # Requests, as each fault struck.
    busy_victims: int = 0
    failovers: int = 0
    migrations: int = 0
    reused: dict[str, int] = field(default_factory=dict)  # Prompt tokens, by where they were cached.
    seconds: dict[str, float] = field(default_factory=dict)
    problems: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        lines = [
            f"requests: {self.identical} of {self.requests} identical to the undisturbed run "
            f"({self.tokens} tokens)",
            f"distinct outputs: {self.distinct_outputs}, distinct token ids: {self.distinct_token_ids}",
            f"faults: {self.faults.total()}, of which {self.busy_victims} struck a victim seen at work; "
            f"at least {min(self.in_flight, default=0)} request(s) in flight at each",
        ]
        for target in sorted({target for target, _ in self.faults}, reverse=True):
            counts = [f"{kind} {n}" for (whose, kind), n in sorted(self.faults.items()) if whose == target]
            lines.append(f"  {target}: {', '.join(counts)}")
        lines.append(f"failovers: {self.failovers}, migrations: {self.migrations}")
        lines.append("tokens from: " + ", ".join(f"{tier} {count}" for tier, count in self.reused.items()))
        lines.append("time: " + ", ".join(f"{phase} {time:.0f} s" for phase, time in self.seconds.items()))
        lines += self.problems[:_PROBLEMS_SHOWN]
        return "\n".join([*lines, f"FAILED: {len(self.problems)} problem(s)" if self.problems else "PASSED"])
