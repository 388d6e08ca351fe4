"""Logs the loss that a known law gives. `faults/NAME` in its folder spoils the run NAME."""

import json
import math
import os
import random
import sys
import time
from pathlib import Path

given = dict(argument.split("=", 1) for argument in sys.argv[1:])
out, steps = Path(given["out"]), int(given["steps"])
params = float(given["params"]) * float(given.get("experts", 1)) ** 0.3
fault = Path("faults", out.parent.name)
fault = fault.read_text() if fault.exists() else ""
with Path("starts").open("a") as starts:
    print(out.parent.name, os.getpid(), os.environ.get("CUDA_VISIBLE_DEVICES"), file=starts)
is_first = Path("starts").read_text().count(f"{out.parent.name} ") == 1
if fault == "crash" or (fault == "crash once" and is_first):
    sys.exit("CUDA out of memory")
time.sleep(60 if fault == "hang" else float(given.get("seconds", 0)))

random.seed(int(given.get("seed", 0)))
factor = float(given.get("factor", 1)) * math.exp(random.gauss(0, 0.002))
factor *= 1 + 0.01 * math.log(float(given.get("lr", 2e-3)) / 2e-3) ** 2
for tenth in range(1, 6 if fault == "short" else 11):
    step = steps * tenth // 10
    loss = factor * (1.8 + 480 / params**0.35 + 2100 / (65536 * step) ** 0.37)
    loss = math.nan if fault == "nan" and tenth > 4 else loss
    if given.get("prints"):
        print(f"[rank 0] step {step}, train loss: {loss + 0.1:.5f}, val loss: {loss:.5f}")
    else:
        with (out / "log.jsonl").open("a") as log:
            more = {"val_loss_code": 1.0} if given.get("two") else {}
            name = "val_loss_web" if more else "val_loss"
            print(json.dumps({"step": step, name: loss, **more}), file=log)
with Path("ends").open("a") as ends:
    print(out.parent.name, file=ends)
