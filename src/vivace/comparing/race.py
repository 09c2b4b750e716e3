"""Training what a comparison still lacks: in turns, so that a drift in the machine's speed hits all sides alike."""

import itertools
import shutil
from collections.abc import Callable, Sequence
from pathlib import Path

from vivace.comparing import children, lengths
from vivace.comparing.budget import Budget
from vivace.comparing.fairness import Facts, common_metric
from vivace.comparing.plan import RacePlan
from vivace.comparing.search import LR_FACTORS, search_lr, search_share
from vivace.comparing.sides import Run, Side, public
from vivace.comparing.survey import survey_all
from vivace.comparing.terms import Terms
from vivace.comparing.words import span
from vivace.duration import parse
from vivace.errors import check
from vivace.run_folder import RunFolder

# A resumed run has set up twice, which only a long one can ignore.
SECONDS_WORTH_RESUMING = 300


class Race:
    def __init__(self, sides: Sequence[Side], terms: Terms, say: Callable[[str], None]) -> None:
        self.sides, self.terms, self.say, self.budget = sides, terms, say, Budget(terms, len(sides))
        self.notes: list[str] = []
        self.surveys = survey_all(sides, say)
        self.racers = [side for side in sides if side.letter in self.surveys]
        facts = [Facts(str(run.path), run.record, run.result) for side in sides for run in side.finished()]
        for side in self.racers:
            survey = self.surveys[side.letter]
            facts.append(Facts(side.name, survey["record"], survey["result"]))
        failures = [f"{side.name}: {run.error}" for side in sides for run in side.runs if run.error]
        check(facts, "\n".join(["No side has a run that works.", *failures]))
        self.metric = common_metric(facts, terms)
        given = sorted({run.seed for side in sides if not side.target for run in side.runs})
        fresh = (seed for seed in itertools.count(1) if seed not in given)
        self.seeds = list(itertools.islice(itertools.chain(given, fresh), terms.seeds))

    def open(self, out: Path, lock: int) -> None:
        self.out, self.lock, self.plan = out, lock, RacePlan(out, self.racers, self.surveys, self.budget)

    def expected(self, side: Side, share: float) -> float:
        """Seconds for one run, by the side's finished runs once it has some."""
        survey, (amount, unit) = self.surveys[side.letter], parse(self.plan[side]["full"])
        full = amount if unit == "s" else survey["seconds"]
        if unit != "s" and (runs := side.longest()):
            full = runs[0].result["train_seconds"] * amount / parse(runs[0].length)[0]
        return survey["overhead"] + full * share

    def run_at(self, side: Side, share: float, seed: int, trial: str = "") -> Run:
        length = lengths.scaled(self.plan[side]["full"], share)
        name = f"searches/{side.letter}/{trial}" if trial else f"runs/{side.letter}/{length}-seed{seed}"
        return Run(self.out / name, length, seed)

    def train(self, side: Side, run: Run, seconds: float, flags: Sequence[str]) -> Run:
        """Train the run, unless an earlier start has."""
        folder, diverged = RunFolder(run.path), self.plan[side]["diverged"]
        own = ["--duration", run.length, "--seed", str(run.seed), "--eval-every", "100dur", "--out", str(run.path)]
        command = side.command(*flags, *own)
        run.command, run.error = public(["python", *command]), diverged.get(run.path.name)
        if run.error or folder.result.exists():
            return run if run.error else run.load()
        if seconds < SECONDS_WORTH_RESUMING:
            shutil.rmtree(run.path, ignore_errors=True)
        run.error, output = children.python(command, [self.lock])
        run.path.mkdir(parents=True, exist_ok=True)
        (run.path / "output.txt").write_text(output, errors="replace")
        if not run.error:
            shutil.rmtree(folder.checkpoints, ignore_errors=True)
            score = run.load().score(self.metric.name)
            run.error = "Training diverged: its score is not finite." if score is None else None
        if run.error and "diverged" in run.error:  # it would again, where other failures may pass
            diverged[run.path.name] = run.error
        self.plan.save()
        outcome = f"failed: {run.error}" if run.error else f"{score:.4f} in {span(run.result['train_seconds'])}"
        self.say(f"  {side.letter}  {run.path.name:20} {outcome}")
        return run

    def tune(self, side: Side) -> list[str]:
        """The flags of the best of three rates. They are tried with a seed of their own."""
        share = search_share(self.terms)

        def train(trial: str, flags: list[str]) -> Run:
            return self.train(side, self.run_at(side, share, 0, trial), self.expected(side, share), flags)

        best, tried = search_lr(self.surveys[side.letter]["record"], self.metric, train)
        self.notes.append(f"{side.letter} {tried}")
        chosen = self.plan[side].setdefault("tuned", best)
        check(chosen == best, f"{self.out} was tuned for another --metric. Give another --out.")
        return best

    def missing(self, seeds: Sequence[int]) -> list[tuple[Side, float, Run]]:
        found = []
        for turn, seed in enumerate(seeds):
            shares = sorted({share for side in self.racers for share in self.plan[side]["shares"]})
            for place, share in enumerate(shares):
                for side in self.racers[:: -1 if (turn + place) % 2 else 1]:
                    run = self.run_at(side, share, seed)
                    if share in self.plan[side]["shares"] and all(run.path != other.path for other in side.runs):
                        found.append((side, share, run))
        return found

    def announce(self) -> None:
        runs = self.missing(self.seeds)
        if self.terms.search_lr and not any(self.out.glob("runs/*")):
            share = search_share(self.terms)
            runs += [(side, share, self.run_at(side, share, 0)) for side in self.racers for _ in LR_FACTORS]
        seconds = [self.expected(side, share) for side, share, run in runs if not RunFolder(run.path).result.exists()]
        if seconds:
            self.say(
                f"Training {len(seconds)} runs in {self.out}. This should take about {span(sum(seconds))}, "
                "and a little more if the curves need other lengths to meet."
            )

    def extend(self) -> bool:
        """Add one length to a side whose curve needs it, if the budget allows."""
        owed = sum(self.expected(side, share) for side, share, _ in self.missing(self.seeds))
        for side, factor in lengths.wanted(self.sides, self.metric, self.terms.target):
            if side in self.racers:
                shares = self.plan[side]["shares"]
                share = factor * (min(shares) if factor < 1 else max(shares))
                fits = owed + len(self.seeds) * self.expected(side, share) < self.budget.left(self.surveys)
                if lengths.SHORTEST <= share <= lengths.LONGEST and fits:
                    self.plan[side]["shares"] = sorted([*shares, share])
                    return True
        return False

    def run(self) -> None:
        self.announce()
        tuned = {side.letter: self.tune(side) if self.terms.search_lr else [] for side in self.racers}
        for count in range(1, len(self.seeds) + 1):
            while (runs := self.missing(self.seeds[:count])) or self.extend():
                for side, share, run in runs:
                    seconds = self.expected(side, share)
                    if (
                        count > 1
                        and seconds > self.budget.left(self.surveys)
                        and not RunFolder(run.path).result.exists()
                    ):
                        self.notes.append(f"The budget ran out after {count - 1} of {len(self.seeds)} seeds.")
                        return
                    side.runs.append(self.train(side, run, seconds, tuned[side.letter]))
