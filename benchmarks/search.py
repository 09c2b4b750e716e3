"""Find each rival's best settings, on a split of the training data: python -m benchmarks.search [ROW...]"""

import sys

from benchmarks import running, sources
from benchmarks.rows import ROWS


def search(name: str) -> None:
    row, scores, best = ROWS[name], {}, []
    flags = [*sources.tuning_flags(row.data), "--duration", row.lengths[0], "--seed", "0"]
    for trial in row.trials:
        out = sources.WORK / name / "search" / running.folder_name(trial)
        result = running.train(row, f"{row.rival} {trial}", flags, out)
        scores[trial] = score = running.quality(result)
        if result and score is not None:
            best.append((score if result["monitor"]["higher_is_better"] else -score, trial, out))
    _, trial, out = max(best)
    running.save("search", name, {"rival": row.rival, "scores": scores, "best": trial, **running.about(out)})


if __name__ == "__main__":
    for name in sys.argv[1:] or ROWS:
        search(name)
