"""Times each feature for a user's own network, through the API or the command line, on small and large inputs.

python benchmarks/features.py [--cpu-time] [--commands] [CASE...]

The first run on a machine also compiles kernels, so use the figures from the second.
"""

from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import harness
import numpy as np
import torch
from commands import measure_command
from spikingjelly.activation_based import functional
from user_networks import CASES

import neurowave

EXAMPLE_SIZE, BATCH_SIZE, FINETUNE_STEP_COUNT = 16, 64, 10
COMMANDS = [
    "export net.py:build --example example.npy --target {target} --out bundle",
    "inspect bundle",
    "eval net.py:build --data data.npz",
    "eval bundle --data data.npz",
    "run bundle data.npz --out results",
    "report bundle --data data.npz --out report",
    f"train finetune --from net.py:build --target {{target}} --data data.npz --steps {FINETUNE_STEP_COUNT} --out run",
]


@torch.no_grad()
def run_in_library(model, x):
    for batch in x.split(BATCH_SIZE, dim=1):
        functional.reset_net(model)
        model(batch.float())


def stream_sample(bundle, x):
    state = None
    for step in x[:, :1].split(1):
        state = bundle.run(step, state=state).state


def time_api(case, directory, clock):
    def measure(label, function):
        start = clock()
        result = function()
        print(f"{clock() - start:7.2f}  {label}", flush=True)
        return result

    model, (x, labels) = case.create_model(), case.create_data()
    example, data = x[:, :EXAMPLE_SIZE].float(), (x, labels)
    measure("the library's own forward pass over the data", partial(run_in_library, case.create_model(), x))
    bundle = measure(
        "export", partial(neurowave.export, model, example=example, target=case.target, out=directory / "b")
    )
    measure("evaluate the module", partial(neurowave.evaluate, model, data))
    measure("evaluate the bundle", partial(neurowave.evaluate, bundle, data))
    measure("stream one sample, a step at a time", partial(stream_sample, bundle, x))
    measure("record the example", partial(bundle.record, example))
    measure("create_report and save", lambda: neurowave.create_report(bundle, data).save(directory / "report"))
    options = {"target": case.target, "steps": FINETUNE_STEP_COUNT, "out": directory / "run"}
    measure("finetune", partial(neurowave.finetune, model, data, **options))


def time_commands(name, directory):
    x, labels = (tensor.numpy() for tensor in CASES[name].create_data())
    np.save(directory / "example.npy", x[:, :EXAMPLE_SIZE].astype(np.float32))
    np.savez(directory / "data.npz", x=x, labels=labels)
    source = Path(__file__).with_name("user_networks.py").read_text()
    (directory / "net.py").write_text(f"{source}\n\ndef build():\n    return CASES[{name!r}].create_model()\n")
    print(f"{'Wall s':>7}{'CPU s':>7}  neurowave ...")
    for command in (template.format(target=CASES[name].target) for template in COMMANDS):
        wall_seconds, cpu_seconds, _ = measure_command(command, directory)  # its memory would be this process's
        print(f"{wall_seconds:7.2f}{cpu_seconds:7.2f}  {command}", flush=True)


if __name__ == "__main__":
    parser = harness.create_parser(__doc__, CASES)
    parser.add_argument("--commands", action="store_true", help="time the command line, start-up included")
    options = parser.parse_args()
    for name in options.cases or CASES:
        print(f"\n{name}: {CASES[name].target}, data of {list(CASES[name].shape)}", flush=True)
        with TemporaryDirectory() as temporary_directory:
            if options.commands:
                time_commands(name, Path(temporary_directory))
            else:
                time_api(CASES[name], Path(temporary_directory), options.clock)
