"""Prints the table of docs/findings/calibration.md, after a line for each design."""

from argparse import ArgumentParser

import pandas as pd
import torch

from tests.calibration.claims import CLAIMS
from tests.calibration.measuring import measured

parser = ArgumentParser(description=__doc__)
parser.add_argument("claims", nargs="*", help=f"Any of {', '.join(claim.__name__ for claim in CLAIMS)}.")
parser.add_argument("--tables", type=int, default=500)
parser.add_argument("--seed", type=int, default=1)
given = parser.parse_args()
torch.set_num_threads(1)

summary = []
for claim, tested in CLAIMS.items():
    if given.claims and claim.__name__ not in given.claims:
        continue
    lines = []
    for design in tested.designs:
        lines.append(design._asdict() | measured(claim, design, given.tables, given.seed)._asdict())
        print(claim.__name__, *(f"{name} {value:.3g}" for name, value in lines[-1].items()), flush=True)
    rates = pd.DataFrame(lines)
    found = (f"{part.mean():.0%} ({part.min():.0%})" for _, part in rates.groupby("pictures")["found"])
    coverage = f"{rates.coverage.mean():.1%} ({rates.coverage.min():.1%})".replace("nan% (nan%)", "no interval")
    false_claims = f"{rates.false_claims.mean():.1%} ({rates.false_claims.max():.1%})"
    summary.append(f"| {' | '.join([tested.name, coverage, false_claims, f'{tested.stated_rate:.1%}', *found])} |")
print(*summary, sep="\n")
