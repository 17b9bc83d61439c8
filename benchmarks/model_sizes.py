"""Plots the quality of image models against their parameter count and their estimated energy, and prints the figures.

python benchmarks/model_sizes.py --data DIR [--out quality-against-size.png] MODEL...
"""

import argparse

from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

import neurowave

CHIP, GPU = "loihi2", "orin-nano"
COLORS = {CHIP: "#0b6e99", GPU: "#b8690b"}

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("models", nargs="+", help="runs or shipped models, from the smallest")
parser.add_argument("--data", required=True)
parser.add_argument("--out", default="quality-against-size.png")
options = parser.parse_args()

parameter_counts = [sum(x.numel() for x in neurowave.load(model).parameters()) for model in options.models]
report = neurowave.create_report(options.models, options.data, [CHIP, GPU])
rows = {profile: [row for row in report.rows if row["profile"] == profile] for profile in COLORS}
print(report)
for count, row in zip(parameter_counts, rows[CHIP], strict=True):
    print(f"{row['model']}: {count:,} parameters, {row['cores_needed']:,} cores, {row['sops'] / 1e9:.3g} G SOPs")

figure = Figure(figsize=(8, 3.4), dpi=120, layout="constrained")
size_axes, energy_axes = figure.subplots(1, 2, sharey=True)
size_axes.plot(parameter_counts, [row["psnr"] for row in rows[CHIP]], "o-", color=COLORS[CHIP])
for profile, color in COLORS.items():
    energies, scores = ([row["energy_mj"]["total"] / 1e3 for row in rows[profile]], [x["psnr"] for x in rows[profile]])
    energy_axes.plot(energies, scores, "o-", color=color, label=profile)
    low, high = ([row[key] / 1e3 for row in rows[profile]] for key in ("energy_low_mj", "energy_high_mj"))
    energy_axes.hlines(scores, low, high, color=color, alpha=0.3)
size_axes.set(xlabel="Parameters", ylabel="PSNR, dB")
energy_axes.set(xlabel="Estimated energy of an image, with its range, J")
energy_axes.legend()
for axes in (size_axes, energy_axes):
    axes.set_xscale("log", subs=(2, 5))
    axes.xaxis.set_major_formatter(formatter := EngFormatter(sep="") if axes is size_axes else "{x:g}")
    axes.xaxis.set_minor_formatter(formatter)
    axes.grid(alpha=0.2, which="both")
figure.savefig(options.out)
