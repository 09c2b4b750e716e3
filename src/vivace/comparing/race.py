"""Training what a comparison still lacks: in turns, so that a drift in the machine's speed hits all sides alike."""

import hashlib
import itertools
import shutil
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from vivace import files, settings
from vivace.comparing import children, lengths
from vivace.comparing.fairness import Facts, common_metric
from vivace.comparing.sides import Run, Side, public
from vivace.comparing.terms import Terms
from vivace.comparing.words import span
from vivace.duration import parse
from vivace.errors import VivaceError, check
from vivace.run_folder import RunFolder, run_record

LR_FACTORS = (1, 1 / 3, 3)
# A resumed run has set up twice, which only a long one can ignore.
SECONDS_WORTH_RESUMING = 300
SPARE_SHARE = 0.15  # of a budget, for added lengths and slow moments


def rate_flags(own: dict[str, Any], factor: float) -> list[str]:
    return ["--lr", f"{own['lr'] * factor:.6g}", "--batch-size", str(own["batch_size"])]


class Race:
    def __init__(self, sides: Sequence[Side], terms: Terms, say: Callable[[str], None]) -> None:
        self.sides, self.terms, self.say, self.began = sides, terms, say, time.monotonic()
        self.notes: list[str] = []
        self.surveys: dict[str, dict[str, Any]] = {}
        facts = [Facts(str(run.path), run.record, run.result) for side in sides for run in side.finished()]
        self.racers = [side for side in sides if side.target and self.rehearse(side)]
        self.fetch_alike()
        for side in self.racers:
            survey = self.surveys[side.letter]
            facts.append(Facts(side.name, survey["record"], survey["result"]))
        failures = [f"{side.name}: {run.error}" for side in sides for run in side.runs if run.error]
        check(facts, "\n".join(["No side has a run that works.", *failures]))
        self.metric = common_metric(facts, terms)
        given = sorted({run.seed for side in sides if not side.target for run in side.runs})
        fresh = (seed for seed in itertools.count(1) if seed not in given)
        self.seeds = list(itertools.islice(itertools.chain(given, fresh), terms.seeds))

    def rehearse(self, side: Side) -> bool:
        self.say(f"Trying {side.name}")
        began = time.monotonic()
        (answer,) = children.measure("rehearsal", [(side.target, side.words)])
        if answer.get("bad_input"):
            raise VivaceError(f"{side.name}: {answer['error']}")
        if "error" in answer:
            side.runs.append(Run(Path(), "its rehearsal", 0, error=answer["error"]))
            return False
        survey = answer["value"]
        starting = time.monotonic() - began - survey["rehearsal_seconds"] - survey["setup_seconds"]
        # The first set-up may have filled caches, so it says little about the later ones.
        survey["overhead"] = starting + min(survey["setup_seconds"], 5) + survey["scoring_seconds"]
        self.surveys[side.letter] = survey
        return True

    def fetch_alike(self) -> None:
        """Streamed text is fetched as far as a run needs it, and validated on a part of that. All must get the same."""
        fetched = {}
        for side in self.racers:
            data = self.surveys[side.letter]["record"]["data"]
            if data["info"].get("stream_tokens") and not (data["builtin"] or Path(data["source"]).exists()):
                fetched[side.letter] = data["info"]["stream_tokens"]
        for side in (side for side in self.racers if side.letter in fetched):
            side.words = [*side.words, "--stream-tokens", str(max(fetched.values()))]
            if fetched[side.letter] < max(fetched.values()):
                self.rehearse(side)

    def identity(self, side: Side) -> dict[str, Any]:
        record, file = self.surveys[side.letter]["record"], Path(side.target or "")
        code = hashlib.sha256(file.read_bytes()).hexdigest()[:16] if file.suffix == ".py" else None
        about = {"command": public(side.command()), "data": record["data"]["fingerprint"], "the file's hash": code}
        hardware = {key: value for key, value in record["hardware"].items() if key != "memory_gib"}
        return about | record["settings"] | hardware

    def open(self, out: Path, lock: int) -> None:
        """Take up the folder's plan, or make one. Whatever decides which runs there are is kept in it."""
        self.out, self.lock, self.path = out, lock, out / "plan.json"
        terms = {name: getattr(self.terms, name) for name in ("budget", "search_lr")} | {
            "lengths": sorted(set(self.terms.lengths))
        }
        new: dict[str, Any] = {"terms": terms, "spent": 0, "sides": {}}
        self.plan = files.read_json(self.path) if self.path.exists() else new
        found = settings.differences(self.plan["terms"], terms)
        for side in self.racers:
            fresh: dict[str, Any] = {"identity": self.identity(side), "shares": terms["lengths"], "diverged": {}}
            found += settings.differences(
                self.plan["sides"].setdefault(side.letter, fresh)["identity"], fresh["identity"]
            )
        check(not found, f"{out} holds another comparison: {'; '.join(found[:6])}. Give another --out.")
        self.began -= self.plan["spent"]
        if unplanned := [side for side in self.racers if "full" not in self.state(side)]:
            seconds = self.seconds_within_budget()
            for side in unplanned:
                own = self.surveys[side.letter]["record"]["settings"]["duration"]
                self.state(side)["full"] = f"{seconds:.3g}s" if seconds else own
        self.save()

    def state(self, side: Side) -> dict[str, Any]:
        return self.plan["sides"][side.letter]

    def save(self) -> None:
        files.write_json(self.path, self.plan | {"spent": time.monotonic() - self.began})

    def search_share(self) -> float:
        return sorted(self.terms.lengths)[len(self.terms.lengths) // 2]

    def seconds_left(self) -> float:
        if not self.terms.budget:
            return float("inf")
        # Timing the trained networks takes one more process.
        last = max(survey["overhead"] for survey in self.surveys.values()) + len(self.sides)
        return parse(self.terms.budget)[0] - (time.monotonic() - self.began) - last

    def seconds_within_budget(self) -> float | None:
        """The wall time of a full-length run, or None where the recipes' own lengths fit."""
        shares = [*set(self.terms.lengths)] * len(self.seeds)
        shares += [self.search_share()] * len(LR_FACTORS) * self.terms.search_lr
        overhead = len(shares) * sum(survey["overhead"] for survey in self.surveys.values())
        room = self.seconds_left() * (1 - SPARE_SHARE) - overhead
        if room > sum(shares) * sum(survey["seconds"] for survey in self.surveys.values()):
            return None
        seconds = room / sum(shares) / len(self.racers)
        check(
            seconds * min(shares) >= 0.25,
            f"--budget {self.terms.budget} is too small: starting and scoring {len(shares) * len(self.racers)} runs "
            f"takes about {span(overhead)}. Raise it, or give fewer --seeds or --lengths.",
        )
        return seconds

    def expected(self, side: Side, share: float) -> float:
        """Seconds for one run, by the side's finished runs once it has some."""
        survey, (amount, unit) = self.surveys[side.letter], parse(self.state(side)["full"])
        full = amount if unit == "s" else survey["seconds"]
        if unit != "s" and (runs := side.longest()):
            full = runs[0].result["train_seconds"] * amount / parse(runs[0].length)[0]
        return survey["overhead"] + full * share

    def run_at(self, side: Side, share: float, seed: int, trial: str = "") -> Run:
        length = lengths.scaled(self.state(side)["full"], share)
        name = f"searches/{side.letter}/{trial}" if trial else f"runs/{side.letter}/{length}-seed{seed}"
        return Run(self.out / name, length, seed)

    def train(self, side: Side, run: Run, seconds: float, flags: Sequence[str]) -> Run:
        """Train the run, unless an earlier start has."""
        folder, diverged = RunFolder(run.path), self.state(side)["diverged"]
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
        self.save()
        outcome = f"failed: {run.error}" if run.error else f"{score:.4f} in {span(run.result['train_seconds'])}"
        self.say(f"  {side.letter}  {run.path.name:20} {outcome}")
        return run

    def search_lr(self, side: Side) -> list[str]:
        """The flags of the best of three rates. They are tried with a seed of their own, and on held-out data."""
        share, trials = self.search_share(), list[tuple[list[str], float | None]]()
        record = self.surveys[side.letter]["record"]
        # Where the validation split is itself cut from the training data, --holdout would cut the same pictures.
        cuts = record["settings"].get("holdout", 1) is None and not record["data"]["info"].get("held_out")
        held_out, own = ["--holdout", "0.1"] * cuts, record["settings"]
        for factor in LR_FACTORS:
            run = self.run_at(side, share, 0, f"lr-times-{factor:.2g}")
            # The first trial's rate and batch follow its length. They are then fixed, so that they stay suited.
            flags = rate_flags(own, factor) if factor != 1 else []
            run = self.train(side, run, self.expected(side, share), [*flags, *held_out])
            if factor == 1:
                own = (run_record(str(run.path)) or record)["settings"]
            trials.append((flags or rate_flags(own, 1), run.score(self.metric.name)))
        scored = [(self.metric.sign * score, flags) for flags, score in trials if score is not None]
        best = max(scored, key=lambda trial: trial[0])[1] if scored else []
        listed = ", ".join(f"{flags[1]}: {'failed' if score is None else f'{score:.4f}'}" for flags, score in trials)
        split = "a tenth of the training data" if held_out else "the validation data, with a seed of its own"
        self.notes.append(f"{side.letter} tried these learning rates on {split}, and kept the best: {listed}.")
        chosen = self.state(side).setdefault("tuned", best)
        check(chosen == best, f"{self.out} was tuned for another --metric. Give another --out.")
        return best

    def missing(self, seeds: Sequence[int]) -> list[tuple[Side, float, Run]]:
        found = []
        for turn, seed in enumerate(seeds):
            shares = sorted({share for side in self.racers for share in self.state(side)["shares"]})
            for place, share in enumerate(shares):
                for side in self.racers[:: -1 if (turn + place) % 2 else 1]:
                    run = self.run_at(side, share, seed)
                    if share in self.state(side)["shares"] and all(run.path != other.path for other in side.runs):
                        found.append((side, share, run))
        return found

    def announce(self) -> None:
        runs = self.missing(self.seeds)
        if self.terms.search_lr and not any(self.out.glob("runs/*")):
            share = self.search_share()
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
                shares = self.state(side)["shares"]
                share = factor * (min(shares) if factor < 1 else max(shares))
                fits = owed + len(self.seeds) * self.expected(side, share) < self.seconds_left()
                if lengths.SHORTEST <= share <= lengths.LONGEST and fits:
                    self.state(side)["shares"] = sorted([*shares, share])
                    return True
        return False

    def run(self) -> None:
        self.announce()
        tuned = {side.letter: self.search_lr(side) if self.terms.search_lr else [] for side in self.racers}
        for count in range(1, len(self.seeds) + 1):
            while (runs := self.missing(self.seeds[:count])) or self.extend():
                for side, share, run in runs:
                    seconds = self.expected(side, share)
                    if count > 1 and seconds > self.seconds_left() and not RunFolder(run.path).result.exists():
                        self.notes.append(f"The budget ran out after {count - 1} of {len(self.seeds)} seeds.")
                        return
                    side.runs.append(self.train(side, run, seconds, tuned[side.letter]))
