"""Measure llama-bisect against its baselines: python benchmarks/run.py FOLDER [NAME...]

Each measurement is kept in FOLDER, so an interrupted run resumes. Naming measurements makes
only those, afresh. Needs ccache and the `bench` extra, and an otherwise idle machine.
"""

import json
import math
import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parent.parent / "tests"))  # for the inputs that tests make

import bindings_speed
import bisect_speed
import scaling
import sensitivity
import under_noise

MEASUREMENTS = {
    "kept-folder": bisect_speed.kept_folder,
    "fresh-build": bisect_speed.fresh_build,
    "bisect": bisect_speed.cold_then_warm,
    "outside": bisect_speed.outside,
    "converter": bisect_speed.converter,
    "long": bisect_speed.long,
    "bindings": bindings_speed.measure,
    "scaling": scaling.measure,
    "sensitivity": sensitivity.measure,
    "noise": under_noise.measure,
}


def main(work: Path, chosen: list[str]) -> None:
    work.mkdir(parents=True, exist_ok=True)
    results = {}
    for name, measure in MEASUREMENTS.items():
        path = work / f"{name}.json"
        if name in chosen or not (chosen or path.exists()):
            print(f"Measuring {name}", file=sys.stderr)
            path.write_text(json.dumps(measure(work)))
        if path.exists():
            results[name] = json.loads(path.read_text())
            print(f"{name}:")
            for key, value in results[name].items():
                print(f"  {key:<58}{value:>10.3f}".rstrip("0").rstrip("."))
    if results.keys() >= {"kept-folder", "fresh-build", "bisect"}:
        ours, steps = results["bisect"]["cold: seconds"], math.ceil(math.log2(bisect_speed.COMMITS))
        fresh, kept = results["fresh-build"]["seconds"] * steps, results["kept-folder"]["seconds"]
        print(f"Against fresh builds (one measured build times {steps} steps): {fresh / ours:.1f}x")
        print(f"Against a kept folder with Ninja and ccache: {kept / ours:.1f}x")


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve(), sys.argv[2:]) if sys.argv[1:] else sys.exit(__doc__)
