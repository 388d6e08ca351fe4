"""A scaling study of any family: design the runs, train the ladder, seal a prediction, test it."""

from scaling_study.driver import list_runs, run_study
from scaling_study.planned import write_planned_config
from scaling_study.recipes.study import open_study
from scaling_study.settings import default_settings
from scaling_study.stages import Study

__all__ = [
    "Study",
    "default_settings",
    "list_runs",
    "open_study",
    "run_study",
    "write_planned_config",
]
