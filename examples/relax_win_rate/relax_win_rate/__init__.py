from relax_core import Component, hookimpl


@hookimpl
def relax_advantage_estimators() -> list[Component]:
    return [Component("win_rate", "relax_win_rate.estimator:WinRate", "Wins minus losses against the group's others")]
