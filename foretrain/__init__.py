"""Predict the outcome of a training run before paying for it.

Each command is a call here, with the same options. A name is imported when it is first used.
"""

from foretrain.lazy import exports

__version__ = "0.2.0"

_NAMES = {
    "fitting": "Law compare fit read_recipes read_runs read_sweep tune",
    "fitting.tables.collecting": "collect",
    "fitting.verbs": "backtest plan predict",
    "foretrain.io": "InputError",
    "foretrain.logs": "read_log",
    "loss_curves": "forecast_loss watch",
    "neuneu_jax": "compute_losses evaluate forecast rank",
    "particlevit_jax": "embed finetune score",
    "scaling_study": "list_runs open_study run_study",
    "launch.config_files": "load_config",
    "launch.dry_run": "dry_run",
    "launch.experiments": "export train",
    "launch.inspection": "inspect",
}
_MODULES = {name: module for module, names in _NAMES.items() for name in names.split()}
__getattr__, __dir__ = exports(__name__, _MODULES)
__all__ = ["__version__", *sorted(_MODULES)]
