"""CLIP tuned on one domain with and without Effective Degree, and tested on the others.

python -m benchmarks.clip_shift PACS photo docs/figures/clip_pacs.png
"""

import argparse
from pathlib import Path

import torch
from lightning.pytorch import seed_everything

import nflkit
from benchmarks.common import create_quiet_trainer
from nflkit.config.recipe import Recipe
from nflkit.tasks.wise import plot_interpolation_curves


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("domains", type=Path, help="a directory of domains, each with class directories")
    parser.add_argument("source", help="the domain to train on")
    parser.add_argument("figure", type=Path)
    parser.add_argument("--shift-size", type=int, default=1000)
    parser.add_argument("--seeds", type=int, default=1)
    arguments = parser.parse_args()

    recipe = Recipe.read("clip_finetune").resolve_stages()["main"]
    shifts = {
        path.name: path for path in sorted(arguments.domains.glob("*/")) if path.name != arguments.source
    }
    options = recipe["data"]["init_args"] | {"path": arguments.domains / arguments.source, "val_fraction": 0}
    data = nflkit.ShiftedImageData(shifts=shifts, shift_size=arguments.shift_size, **options)
    print(data.summary)

    # All runs share one model, so that the frozen blocks process each image once.
    model = nflkit.CLIPFinetuner(data.classes, **recipe["model"]["init_args"])
    curves = {}
    with model.interpolated(0):
        initial_weights = {
            name: weights.detach().clone()
            for name, weights in model.named_parameters()
            if weights.requires_grad
        }
    for seed in range(arguments.seeds):
        for name, callbacks in [("without ED", []), ("with ED", [nflkit.EDRegularizer(0.8)])]:
            seed_everything(seed, verbose=False)
            with torch.no_grad():
                for key, weights in initial_weights.items():
                    model.get_parameter(key).copy_(weights)
            label = f"{name}, seed {seed}" if arguments.seeds > 1 else name
            print(label, flush=True)
            trainer = create_quiet_trainer(callbacks=callbacks, **recipe["trainer"])
            trainer.fit(model, data)
            trainer.test(model, data, verbose=False)
            curves[label] = model.curve
    plot_interpolation_curves(curves).savefig(arguments.figure, dpi=150)


if __name__ == "__main__":
    main()
